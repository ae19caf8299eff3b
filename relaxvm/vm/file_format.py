"""The `.rvm` file, as docs/formats.md describes it."""

from __future__ import annotations

import json
import os
import struct
import zlib
from typing import Any

import numpy as np

from relaxvm import dtypes, files
from relaxvm.errors import Error, Source
from relaxvm.vm import memory
from relaxvm.vm.bytecode import (
    Call,
    Constant,
    Function,
    Goto,
    If,
    Instruction,
    Literal,
    Operand,
    Register,
    Ret,
    TensorSpec,
)
from relaxvm.vm.executable import Executable, Kernel, Offload, Platform, Refusal

MAGIC = b"\x89RVM\r\n\x1a\n"
VERSION = 4

# The magic, the version, the CRC-32 of all that follows, the manifest's size and the data's size.
_HEADER = struct.Struct("<8sIIQQ")
_OPERAND_TAGS: dict[str, Any] = {"register": Register, "constant": Constant, "literal": Literal}


def save(executable: Executable, path: files.PathLike) -> None:
    sections: list[Any] = []
    data_size = 0

    def place(data: bytes | np.ndarray) -> dict[str, int]:
        nonlocal data_size
        offset, padding = data_size, -len(data) % memory.ALIGNMENT
        sections.extend([data, bytes(padding)])
        data_size += len(data) + padding
        return {"offset": offset, "size": len(data)}

    manifest = {
        "platform": executable._platform._asdict(),
        "functions": [_encode_function(function) for function in executable._functions.values()],
        "kernels": [
            {"name": name, "symbol": kernel.symbol, **place(kernel.code)}
            for name, kernel in executable._kernels.items()
        ],
        "constants": [
            {"dtype": array.dtype.name, "shape": array.shape, **place(array.reshape(-1).view(np.uint8))}
            for array in executable._constants
        ],
        "images": {kind: place(image) for kind, image in executable._images.items()},
        "offloads": [
            {"name": name, "backend": backend, **(place(spec) if isinstance(spec, bytes) else {"spec": spec})}
            for name, (backend, spec) in executable._offloads.items()
        ],
        "refusals": executable._refusals,
        "notes": place(executable._notes),
    }
    text = json.dumps(manifest, separators=(",", ":")).encode()
    text += b" " * (-(_HEADER.size + len(text)) % memory.ALIGNMENT)
    checksum = zlib.crc32(text)
    for section in sections:
        checksum = zlib.crc32(section, checksum)
    with files.replacing(path) as file:
        file.writelines([_HEADER.pack(MAGIC, VERSION, checksum, len(text), data_size), text, *sections])


def is_executable(path: files.PathLike) -> bool:
    with files.reading(path) as file:
        return os.fspath(path).endswith(".rvm") or file.read(len(MAGIC)) == MAGIC


def load(path: str | os.PathLike[str]) -> Executable:
    """Reads an executable that `Executable.save` wrote."""
    with files.reading(path) as file:
        header = file.read(_HEADER.size)
        if not MAGIC.startswith(header[: len(MAGIC)]):
            raise Error(f"'{path}' is not a relaxvm executable; make one with `relaxvm compile`")
        if len(header) < _HEADER.size:
            raise Error(f"'{path}' is truncated: it has only {len(header)} bytes")
        _, version, checksum, manifest_size, data_size = _HEADER.unpack(header)
        if not 1 <= version <= VERSION:
            raise Error(f"'{path}' has format version {version}, but this relaxvm reads 1 to {VERSION}; upgrade it")
        expected, actual = _HEADER.size + manifest_size + data_size, os.fstat(file.fileno()).st_size
        if actual != expected:
            fault = "truncated" if actual < expected else "damaged"
            raise Error(f"'{path}' is {fault}: it has {actual} bytes, but should have {expected}")
        text = file.read(manifest_size)
        # Read, not mapped: a mapped file that is later overwritten would kill the process.
        data = memory.aligned_bytes(data_size)
        file.readinto(data)  # type: ignore[attr-defined]
    if zlib.crc32(data.data, zlib.crc32(text)) != checksum:
        raise Error(f"'{path}' is damaged: its checksum does not match")
    data.flags.writeable = False
    try:
        return _decode(_upgraded(json.loads(text), version), data)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise Error(f"'{path}' is damaged: its manifest is malformed ({error!r})") from None


def _upgraded(manifest: dict[str, Any], version: int) -> dict[str, Any]:
    if version > 1:
        return manifest
    added: dict[str, Any] = {"images": {}, "offloads": [], "refusals": [], "notes": {"offset": 0, "size": 0}}
    if added.keys() & manifest.keys():  # the checksum does not cover the version
        raise ValueError("it is newer than its header says")
    return manifest | added


def _decode(manifest: dict[str, Any], data: np.ndarray) -> Executable:
    def section(entry: dict[str, Any]) -> np.ndarray:
        return data[entry["offset"] : entry["offset"] + entry["size"]]

    platform = manifest["platform"]
    return Executable(
        Platform(platform["description"], platform["triple"], tuple(platform["features"])),
        {entry["name"]: _decode_function(entry) for entry in manifest["functions"]},
        {entry["name"]: Kernel(entry["symbol"], section(entry).tobytes()) for entry in manifest["kernels"]},
        [
            section(entry).view(dtypes.numpy_type(entry["dtype"])).reshape(entry["shape"])
            for entry in manifest["constants"]
        ],
        {kind: section(entry).tobytes() for kind, entry in manifest["images"].items()},
        {
            entry["name"]: Offload(entry["backend"], entry["spec"] if "spec" in entry else section(entry).tobytes())
            for entry in manifest["offloads"]
        },
        [Refusal(Source(*node), backend, reason) for node, backend, reason in manifest["refusals"]],
        section(manifest["notes"]).tobytes(),
    )


def _encode_function(function: Function) -> dict[str, Any]:
    return vars(function) | {"code": [_encode_instruction(instruction) for instruction in function.code]}


def _decode_function(entry: dict[str, Any]) -> Function:
    inputs, outputs = (
        tuple(TensorSpec(name, dtype, tuple(shape)) for name, dtype, shape in entry[key])
        for key in ("inputs", "outputs")
    )
    code = tuple(map(_decode_instruction, entry["code"]))
    return Function(entry["name"], inputs, outputs, entry["registers"], code, tuple(entry["storages"]))


def _encode_instruction(instruction: Instruction) -> list[Any]:
    def operands(items: tuple[Operand, ...]) -> list[Any]:
        return [[type(item).__name__.lower(), item[0]] for item in items]

    match instruction:
        case Call(kind, callee, args, result, nodes, lookups):
            return ["call", kind, callee, operands(args), result and result.number, nodes, lookups]
        case Ret(values):
            return ["ret", operands(values)]
        case If(condition, offset):
            return ["if", condition.number, offset]
        case Goto(offset):
            return ["goto", offset]


def _decode_instruction(entry: list[Any]) -> Instruction:
    def operands(items: list[Any]) -> tuple[Operand, ...]:
        return tuple(_OPERAND_TAGS[tag](value) for tag, value in items)

    match entry:
        case ["call", kind, callee, args, result, nodes, lookups]:
            register = None if result is None else Register(result)
            blamed = tuple(item and Source(*item) for item in lookups)
            return Call(kind, callee, operands(args), register, tuple(Source(*item) for item in nodes), blamed)
        case ["ret", values]:
            return Ret(operands(values))
        case ["if", condition, offset]:
            return If(Register(condition), offset)
        case ["goto", offset]:
            return Goto(offset)
    raise ValueError(f"unknown instruction {entry}")
