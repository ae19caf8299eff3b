"""Writes object code, weights, and the C sources and Makefile that make a library of them."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from relaxvm import files, plugins
from relaxvm.buffers import ALIGNMENT
from relaxvm.errors import Error, printable
from relaxvm.tools.export import tables
from relaxvm.vm import arguments
from relaxvm.vm.format.program import HostCode, Program
from relaxvm.vm.host import compiler
from relaxvm.vm.host.frame import Untranslatable
from relaxvm.vm.platform import system_of

_TEMPLATES = Path(__file__).with_name("templates")
_RESERVED_NAMES = ("example", "c", "m", "pthread", "rvm", "relaxvm")  # their files or symbols would clash
_WEIGHTS_HEADER = b"relaxvm weights\n".ljust(ALIGNMENT, b"\0")


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise Error(
            f"the name {name!r} must be a C identifier that starts with a letter, since it starts each function's"
        )
    if name in _RESERVED_NAMES:
        raise Error(f"the name '{name}' is taken by a part of the export or by a system library; choose another")


def export(program: Program, folder: Path, name: str) -> None:
    check_name(name)
    main, code = program.function("main"), _host_code(program)
    files.make_folder(folder / "objects")
    kernels = {f"objects/kernel_{number}.o": kernel.code for number, kernel in enumerate(program.kernels.values())}
    for path, data in {"objects/runtime.o": code.runtime, "objects/functions.o": code.functions, **kernels}.items():
        with files.replacing(folder / path) as file:
            file.write(data)
    values = {
        "NAME": name,
        "TARGET": _comment_text(program.platform.description),
        "ARCHITECTURE": system_of(program.platform.triple)[0],
        "SIGNATURE": "\n".join(f" * {_comment_text(line)}" for line in _signature(program)),
        "INPUT_COUNT": len(main.inputs),
        "OUTPUT_COUNT": len(main.outputs),
        "SESSION_INPUT_COUNT": len(main.inputs) - len(program.step.state),
        "SESSION_OUTPUT_COUNT": len(main.outputs) - len(program.step.state),
        "KERNEL_OBJECTS": "".join(f"\\\n  {path} " for path in kernels).rstrip(),
        "TABLES": tables.declarations(program, name, *_write_weights(program.constants, folder / f"{name}.weights")),
    }
    for parts in (["model.h"], ["model.c", "session.c", "functions.c"], ["example.c"], ["Makefile"]):
        template = "".join((_TEMPLATES / part).read_text() for part in parts)
        text = re.sub(r"@([A-Z_]+)@", lambda match: str(values[match[1]]), template)
        files.write_text(folder / parts[0].replace("model", name), text)


def _host_code(program: Program) -> HostCode:
    for call in (call for function in program.functions.values() for call in function.calls()):
        if call.kind == "cuda" or (call.is_offloaded and call.kind != plugins.PACKED):
            needs = "runs on a GPU" if program.platform.is_cuda else f"is offloaded to {call.kind} through Python"
            origin = f", for {call.nodes[0]}," if call.nodes else ""
            advice = "compile the model for a CPU, with no offload"
            raise Error(f"cannot export it: the call of {call.callee}{origin} {needs}; {advice}")
    if system_of(program.platform.triple)[1] != "linux":
        raise Error(f"cannot export it: it was compiled for {program.platform.triple}, and not for a CPU with Linux")
    main = program.function("main")
    try:
        code = compiler.host_code(program)
        arguments.require_tensors(main.inputs + main.outputs)
    except (Untranslatable, Error) as error:
        raise Error(f"cannot export it: {error}") from None
    return code


def _signature(program: Program) -> Iterator[str]:
    main = program.function("main")
    yield from (f"Input {number}: {spec}" for number, spec in enumerate(main.inputs))
    yield from (f"Output {number}: {spec}" for number, spec in enumerate(main.outputs))
    if program.step.state:
        yield from (
            f"A session's input {number}: {spec}" for number, spec in enumerate(program.session_inputs.values())
        )
        yield from (f"A session's output {number}: {spec}" for number, spec in enumerate(program.session_outputs))
    yield from (f"It calls the function '{name}'." for name in tables.function_names(program))
    for labels in main.labels:
        relation = "holds positions among" if labels.kind == "string" else "has a column for each of"
        yield f"Output {labels.output} {relation} these labels: {', '.join(map(repr, labels.values))}"


def _comment_text(text: str) -> str:
    """A model's names must not end the comment, start one, or join it to the next line."""
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", printable(text)).removesuffix("\\")


def _write_weights(constants: Iterable[np.ndarray], path: Path) -> tuple[list[int], int, int]:
    """Returns each constant's offset, and the file's size and CRC-32."""
    pieces: list[Any] = [_WEIGHTS_HEADER]
    offsets, size, checksum = [], len(_WEIGHTS_HEADER), 0
    for array in constants:
        offsets.append(size)
        pieces += [array.reshape(-1).view(np.uint8), bytes(-array.nbytes % ALIGNMENT)]
        size += array.nbytes + len(pieces[-1])
    with files.replacing(path) as file:
        for piece in pieces:
            file.write(piece)
            checksum = zlib.crc32(piece, checksum)
    return offsets, size, checksum
