"""Notices that weights have changed since they were packed."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

_RUNS, _RUN_BYTES = 3, 64


class Snapshot:
    """Of the arguments at the positions `weights` and `numbers`.

    A tensor counts its changes, except for those made through `.data` or NumPy, or in inference mode. So a few runs of
    its bytes are compared too, which catches any update of the whole tensor.
    """

    def __init__(self, args: Sequence[Any], weights: Sequence[int], numbers: Sequence[int]) -> None:
        self.constants = [*weights, *numbers]
        self._numbers = {at: repr(args[at].item()) for at in numbers}
        self._addresses = {at: args[at].data_ptr() for at in weights}
        self._versions = {at: args[at]._version for at in weights if not args[at].is_inference()}
        self._runs = [(at, run, bytes(run)) for at in weights for run in _runs_of(args[at])]
        self._views = [run for _, run, _ in self._runs]
        self._bytes = b"".join(self._views)
        self._storages = [args[at].untyped_storage() for at in weights]  # so that no other tensor gets an address

    def changed(self, args: Sequence[Any]) -> set[int]:
        found = {at for at, address in self._addresses.items() if args[at].data_ptr() != address}
        if found or b"".join(self._views) != self._bytes:
            found.update([at for at, run, old in self._runs if at not in found and bytes(run) != old])
        found.update([at for at, version in self._versions.items() if at not in found and args[at]._version != version])
        return found.union([at for at, number in self._numbers.items() if repr(args[at].item()) != number])


def _runs_of(tensor: Any) -> list[memoryview]:
    """They may be read only while the tensor is at the same address. Reading a GPU's would wait for it."""
    if not tensor.is_cpu or not tensor.numel():
        return []
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    memory = memoryview((ctypes.c_char * ((last + 1) * tensor.element_size())).from_address(tensor.data_ptr()))
    starts = {max(len(memory) - _RUN_BYTES, 0) * number // (_RUNS - 1) for number in range(_RUNS)}
    return [memory[start : start + _RUN_BYTES] for start in starts]
