"""Finds the first level at which two executables' kernels differ: graph, config, TIR or machine code."""

from __future__ import annotations

import difflib
import re
import shutil
import subprocess
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import llvmlite.binding as llvm

from relaxvm.tools.diff.matching import Pairing
from relaxvm.vm.format.program import Program
from relaxvm.vm.profiling.metrics import CONFIG, NAME, TEMPLATE
from relaxvm.vm.profiling.report import Report

IDENTICAL = "identical"


class Build:
    """One side's kernels, at each level."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._infos = program.debug_info.kernels

    def has_debug_info(self) -> bool:
        return bool(self._infos)

    def defines(self, name: str) -> bool:
        return name in self._program.kernels or name in self._program.offloads

    def levels(self, names: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
        infos = [self._infos[name] for name in names if name in self._infos]
        yield "graph", [info.graph for info in infos]
        yield "config", [_config(info.template, info.settings) for info in infos]
        yield "TIR", [_unnamed(info.tir) for info in infos]

    def code(self, name: str) -> list[bytes]:
        """A kernel's code and constants, but not its symbols, whose names depend on the other kernels."""
        kernel = self._program.kernels.get(name)
        if kernel is None or self._program.platform.is_cuda:
            return [self.listing(name).encode()]
        object_file: Any = llvm.ObjectFileRef.from_data(kernel.code)
        return [
            part.data()
            for part in object_file.sections()
            if part.is_text() or re.search(b"rodata|const|literal", part.name() or b"")
        ]

    def listing(self, name: str) -> str:
        kernel = self._program.kernels.get(name)
        if kernel is None:
            return ""
        if self._program.platform.is_cuda:
            ptx = self._program.images["ptx"].decode()
            body = ptx.partition(f".entry {kernel.symbol}(")[2].partition("\n}\n")[0]
            return re.sub(r"BB\d+_", "BB_", body.replace(kernel.symbol, "kernel"))
        if not shutil.which("objdump"):
            code = b"".join(self.code(name))
            return f"{len(code)} bytes with the checksum {zlib.crc32(code):08x}; install objdump to see them"
        with tempfile.NamedTemporaryFile() as file:
            file.write(kernel.code)
            file.flush()
            command = ["objdump", "--disassemble", "--no-show-raw-insn", file.name]
            text = subprocess.run(command, capture_output=True, text=True, check=False).stdout
        # Addresses shift with every change, and would make every line differ.
        return "\n".join(
            re.sub(r"\s+(# )?[0-9a-f]+ <.*", "", line) for line in re.findall(r"(?m)^ *[0-9a-f]+:\s+(.*)", text)
        )


def first_difference(
    before: Build, after: Build, old_names: Sequence[str], new_names: Sequence[str]
) -> tuple[str, str]:
    """The level, and the difference there as a unified diff."""
    if before.has_debug_info() and after.has_debug_info():
        for (level, old), (_, new) in zip(before.levels(old_names), after.levels(new_names), strict=True):
            if old != new:
                return level, _unified(old, new)
    if [*map(before.code, old_names)] == [*map(after.code, new_names)]:
        return IDENTICAL, ""
    listings = _unified([*map(before.listing, old_names)], [*map(after.listing, new_names)])
    return "machine code", listings or "Only constants or addresses differ."


def first_reported_difference(before: Report, after: Report, pairing: Pairing) -> tuple[str | None, str]:
    """Likewise, as far as two explained profiles say."""

    def levels(report: Report, positions: Sequence[int]) -> dict[str, list[str]]:
        kernels = {str(call.get(NAME)): call for call in map(report.calls.__getitem__, positions) if TEMPLATE in call}
        configs = [_config(call[TEMPLATE], call.get(CONFIG, "")) for call in kernels.values()]
        return {"config": configs, "TIR": [_unnamed(report.tir[name]) for name in kernels if name in report.tir]}

    old, new = levels(before, pairing.before), levels(after, pairing.after)
    level = next((level for level in old if old[level] and new[level] and old[level] != new[level]), None)
    return level, _unified(old[level], new[level]) if level else ""


def _config(template: object, settings: object) -> str:
    return f"template={template},{settings}".rstrip(",")


def _unnamed(tir: str) -> str:
    return re.sub(r"^def \w+", "def kernel", tir)


def _unified(old: Sequence[str], new: Sequence[str]) -> str:
    old_lines, new_lines = ("\n\n".join(texts).splitlines() for texts in (old, new))
    return "\n".join(difflib.unified_diff(old_lines, new_lines, "before", "after", lineterm=""))
