"""A compiled model: bytecode, constants and object code."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from relaxvm.errors import Error, Source
from relaxvm.vm.bytecode import Function, TensorSpec, disassemble
from relaxvm.vm.notes import Notes
from relaxvm.vm.platform import Platform


class Kernel(NamedTuple):
    """An object file that defines one kernel, under `symbol`. A CUDA kernel's code is in the executable's images."""

    symbol: str
    code: bytes


class Offload(NamedTuple):
    """What a backend compiled a subgraph to."""

    backend: str
    spec: Any  # bytes, or any JSON value


class Refusal(NamedTuple):
    """Why a node that fitted one of a backend's patterns was not offloaded."""

    node: Source
    backend: str
    reason: str


@dataclass(frozen=True, eq=False, repr=False)
class Executable:
    """What `relaxvm.compile` and `relaxvm.load` return. It holds native code: trust it like a shared library."""

    _platform: Platform
    _functions: dict[str, Function]
    _kernels: dict[str, Kernel]
    _constants: list[np.ndarray]
    _images: dict[str, bytes] = field(default_factory=dict)  # "cubin" and "ptx"
    _offloads: dict[str, Offload] = field(default_factory=dict)
    _refusals: list[Refusal] = field(default_factory=list)
    _notes: bytes = b""  # packed, since few users of an executable read them
    _variants: tuple[Executable, ...] = ()  # if it has several; the other fields are those of the best for this CPU

    @property
    def inputs(self) -> list[TensorSpec]:
        """The name, dtype and shape of each input of `main`."""
        return list(self._function("main").inputs)

    @property
    def outputs(self) -> list[TensorSpec]:
        return list(self._function("main").outputs)

    def save(self, path: str | os.PathLike[str]) -> None:
        from relaxvm.vm import file_format

        file_format.save(self, path)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the file, so it is versioned and checked like one, and picks its variant where it lands."""
        from relaxvm.vm import file_format

        return file_format.from_image, (file_format.to_image(self),)

    def as_text(self) -> str:
        """The bytecode, disassembled."""
        return "\n\n".join(disassemble(function) for function in self._functions.values())

    def stats(self) -> str:
        """A summary: target, signatures, planned memory, constants and kernels."""
        lines = [f"Target:    {self._platform.description} ({self._platform.triple})"]
        others = [variant._platform for variant in self._variants if variant._platform != self._platform]
        lines += [f"Also for:  {other.description} ({other.triple})" for other in others]
        for function in self._functions.values():
            calls = sum(call.is_kernel for call in function.calls())
            fixed = sum(size for size in function.storages if isinstance(size, int))
            dynamic = "".join(f" + {size}" for size in function.storages if isinstance(size, str))
            lines += [
                f"Function:  {function.signature()}",
                f"           {len(function.code)} instructions, {calls} kernel calls",
                f"           {len(function.storages)} intermediate storages, of {fixed}{dynamic} bytes",
            ]
        code_size = sum(len(kernel.code) for kernel in self._kernels.values()) + sum(map(len, self._images.values()))
        lines += [
            f"Constants: {len(self._constants)}, of {sum(array.nbytes for array in self._constants)} bytes",
            f"Kernels:   {len(self._kernels)}, of {code_size} bytes",
        ]
        if tuned := self._tuned_count():
            lines.append(f"Tuned:     {tuned} of {len(self._kernels)} kernels")
        for backend, count in Counter(offload.backend for offload in self._offloads.values()).items():
            lines.append(f"Offloaded: {count} distinct subgraphs, to {backend}")
        return "\n".join(lines)

    def _tuned_count(self) -> int:
        return sum(note.choice == "tuned" for note in Notes.unpack(self._notes).kernels.values())

    def __repr__(self) -> str:
        return f"<Executable {'; '.join(function.signature() for function in self._functions.values())}>"

    def _function(self, name: str) -> Function:
        if name not in self._functions:
            raise Error(f"the executable has no function '{name}'; it has {', '.join(map(repr, self._functions))}")
        return self._functions[name]


def best_of(variants: Sequence[Executable]) -> Executable:
    """One that holds them all, and acts as the one that uses the most of this CPU's features."""
    if len(variants) == 1:
        return variants[0]
    best = max(variants, key=lambda item: -1 if item._platform.obstacle() else len(item._platform.features))
    return replace(best, _variants=tuple(variants))
