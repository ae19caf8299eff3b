"""A compiled model, as users see it."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from relaxvm.errors import printable
from relaxvm.vm.bytecode import TensorSpec, disassemble
from relaxvm.vm.format import file
from relaxvm.vm.format.program import Program

_SIZES_SHOWN = 4


class Executable:
    """What `relaxvm.compile` and `relaxvm.load` return. It holds native code: trust it like a shared library."""

    def __init__(self, variants: Sequence[Program]) -> None:
        self.variants = tuple(variants)
        self.name = ""  # of the file that it was compiled or loaded from, for profiles; it is not saved
        # The best variant for this machine: the one that the other methods describe, and that a VM runs.
        self.program = max(variants, key=_usable_features) if len(variants) > 1 else variants[0]

    @property
    def inputs(self) -> list[TensorSpec]:
        """The name, dtype and shape of each input of `main`."""
        return list(self.program.function("main").inputs)

    @property
    def outputs(self) -> list[TensorSpec]:
        return list(self.program.function("main").labelled_outputs)

    def save(self, path: str | os.PathLike[str]) -> None:
        file.write(self.variants, path)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the file, so it is versioned and checked like one, and its variant is chosen on unpickling."""
        return from_image, (file.to_image(self.variants),)

    def as_text(self) -> str:
        """The bytecode, disassembled."""
        return "\n\n".join(disassemble(function) for function in self.program.functions.values())

    def stats(self) -> str:
        """A summary: target, signatures, planned memory, constants and kernels."""
        program = self.program
        lines = [f"Target:    {program.platform.description} ({program.platform.triple})"]
        others = [variant.platform for variant in self.variants if variant.platform != program.platform]
        lines += [f"Also for:  {other.description} ({other.triple})" for other in others]
        for function in program.functions.values():
            calls = sum(call.is_kernel for call in function.calls())
            fixed = sum(size for size in function.storages if isinstance(size, int))
            formulas = Counter(size for size in function.storages if isinstance(size, str)).most_common()
            sizes = [str(fixed)] if fixed or not formulas else []
            sizes += [f"{count} x {size}" if count > 1 else size for size, count in formulas]
            planned = " + ".join(sizes if len(sizes) <= _SIZES_SHOWN else [*sizes[:_SIZES_SHOWN], "..."])
            lines += [
                f"Function:  {function.signature()}",
                f"           {len(function.code)} instructions, {calls} kernel calls",
                f"           {len(function.storages)} intermediate storages, of {planned} bytes",
            ]
        code_size = sum(len(kernel.code) for kernel in program.kernels.values())
        code_size += sum(len(image) for image in program.images.values())
        lines += [
            f"Constants: {len(program.constants)}, of {sum(array.nbytes for array in program.constants)} bytes",
            f"Kernels:   {len(program.kernels)}, of {code_size} bytes",
        ]
        if count := sum(len(function.state) for function in program.functions.values()):
            lines.append(f"State:     {count} tensors, which a session keeps")
        if tuned := program.tuned_kernels:
            lines.append(f"Tuned:     {tuned} of {len(program.kernels)} kernels")
        for backend, count in Counter(offload.backend for offload in program.offloads.values()).items():
            lines.append(f"Offloaded: {count} distinct subgraphs, to {backend}")
        return "\n".join(map(printable, lines))

    def __repr__(self) -> str:
        signatures = "; ".join(function.signature() for function in self.program.functions.values())
        return f"<Executable {printable(signatures)}>"


def _usable_features(program: Program) -> int:
    """Ranks variants: one that needs more CPU features is faster, if this machine can run it at all."""
    return -1 if program.platform.obstacle() else len(program.platform.features)


def load(path: str | os.PathLike[str], *, mmap: bool = False) -> Executable:
    """Reads an executable that `Executable.save` wrote.

    With `mmap`, processes share its weights. The file may then be replaced, as `save` does, but not written to.
    """
    return named_after(path, Executable(file.mapped(path) if mmap else file.read(path)))


def named_after(source: object, executable: Executable) -> Executable:
    executable.name = os.path.basename(os.fsdecode(source)) if isinstance(source, str | os.PathLike) else ""
    return executable


def from_image(image: np.ndarray) -> Executable:
    return Executable(file.from_image(image))


from_image.__module__ = "relaxvm.vm.file_format"  # the name under which pickles look for it
