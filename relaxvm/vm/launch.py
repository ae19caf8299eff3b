"""The kernel calling convention, from the caller's side."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from relaxvm.errors import Error
from relaxvm.vm import memory, native
from relaxvm.vm.bytecode import Call
from relaxvm.vm.memory import Storage, Tensor

_HEAD_WORDS, _STEP_WORDS = 4, 3  # of runtime.ll's %Replay and %Step


class KernelCall(NamedTuple):
    """A kernel's arguments in bytecode are its tensors (the output last), its dimensions, and its scratch size."""

    call: Call
    tensors: list[Tensor]
    dims: list[int]
    scratch: int  # bytes for each thread

    @staticmethod
    def of(call: Call, args: Sequence[Any]) -> KernelCall:
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        return KernelCall(call, tensors, list(args[len(tensors) : -1]), args[-1])

    @property
    def is_empty(self) -> bool:
        """Kernels may assume that their output has elements."""
        return 0 in self.tensors[-1].shape


class Launcher:
    """What one caller at a time needs for running kernels: code, threads, a workspace and a status."""

    def __init__(self, library: native.Library, threads: int) -> None:
        self.library = library
        self.threads = threads
        self.pool = native.thread_pool(threads)
        self.status = (ctypes.c_int64 * 3)()  # the failed lookup's number from 1, the index, the axis's size
        self.workspace = Storage(0, memory.aligned_bytes(0))

    def reserve(self, calls: Sequence[KernelCall]) -> bool:
        """Makes the workspace large enough, and returns whether it moved."""
        size = self.threads * max((call.scratch for call in calls), default=0)
        if size <= self.workspace.size:
            return False
        self.workspace = Storage(size, memory.aligned_bytes(size))
        return True


class Batch:
    """Kernel calls laid out in memory, so that one native call runs them all."""

    def __init__(self, launcher: Launcher, calls: Sequence[KernelCall], address: Callable[[Storage], int]) -> None:
        self._calls = [call for call in calls if not call.is_empty]
        self._status = launcher.status
        self._replay = native.runtime().replay
        self.slots: dict[Storage, list[int]] = {}  # where in `words` each storage's address stands
        first_argument = _HEAD_WORDS + _STEP_WORDS * len(self._calls)
        count = first_argument + sum(len(call.tensors) + len(call.dims) for call in self._calls)
        self.words = (ctypes.c_int64 * count)()
        self._address = ctypes.addressof(self.words)
        steps = [len(self._calls), launcher.workspace.address, launcher.pool, ctypes.addressof(launcher.status)]
        arguments: list[int] = []
        for call in self._calls:
            buffers = self._address + 8 * (first_argument + len(arguments))
            steps += [launcher.library.addresses[call.call.callee], buffers, buffers + 8 * len(call.tensors)]
            for tensor in call.tensors:
                self.slots.setdefault(tensor.storage, []).append(first_argument + len(arguments))
                arguments.append(address(tensor.storage))
            arguments += call.dims
        self.words[:] = [*steps, *arguments]

    def run(self) -> None:
        if failed := self._replay(self._address):
            call = self._calls[failed - 1].call
            lookup, index, size = self._status
            raise Error(f"{call.lookups[lookup - 1] or call.callee}: index {index} is outside an axis of size {size}")
