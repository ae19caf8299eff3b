"""Runs a function without interpreting it again, when its input shapes have been seen before.

A function whose calls depend on shapes alone is interpreted once per set of input shapes, with its
kernels recorded instead of run. From then on a call is one native loop over the recorded kernels.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from relaxvm import dtypes
from relaxvm.vm import memory, native
from relaxvm.vm.builtins import BUILTINS
from relaxvm.vm.bytecode import Call, Ret
from relaxvm.vm.executable import Executable
from relaxvm.vm.interpreter import Interpreter, Observer
from relaxvm.vm.launch import Batch, KernelCall, Launcher
from relaxvm.vm.memory import Storage, Tensor, address_of

MAX_PLANS = 256
_WORTH_ALIGNING = 1 << 16  # bytes; for less, aligning an output costs more than it saves


def is_replayable(executable: Executable, name: str) -> bool:
    def allows(call: Call) -> bool:
        if call.kind == "function":
            return is_replayable(executable, call.callee)
        return call.is_kernel or BUILTINS[call.callee].replayable

    code = executable._function(name).code
    return all(allows(item) if isinstance(item, Call) else isinstance(item, Ret) for item in code)


class Recording(Interpreter):
    """The kernel calls that a function makes for some input shapes, on storages that have no memory yet."""

    def __init__(self, context: Context, name: str, arrays: Sequence[np.ndarray], observer: Observer | None) -> None:
        super().__init__(context.executable, context.constants, context.launcher, observer)
        self.calls: list[KernelCall] = []
        self._storages: list[Storage] = []
        self.inputs = [Tensor(Storage(array.nbytes), array.dtype.name, array.shape) for array in arrays]
        self.outputs = self.invoke(name, self.inputs)
        self.arena_offsets: dict[Storage, int] = {}
        self.arena_size = 0
        returned = {tensor.storage for tensor in self.outputs}
        for storage in self._storages:
            if storage not in returned:
                self.arena_offsets[storage] = self.arena_size
                self.arena_size += storage.size + -storage.size % memory.ALIGNMENT

    def allocate(self, size: int) -> Storage:
        self._storages.append(Storage(size))
        return self._storages[-1]

    def prepare_kernel(self, call: KernelCall) -> Callable[[], None]:
        return lambda: self.calls.append(call)


class Plan:
    """Recorded calls, bound to an arena. Only the addresses of the inputs and outputs change between runs."""

    def __init__(self, context: Context, recording: Recording, calls: Sequence[KernelCall]) -> None:
        offsets, arena = recording.arena_offsets, context.arena.address
        self.batch = Batch(
            context.launcher, calls, lambda item: arena + offsets[item] if item in offsets else item.address
        )
        self._outputs = [(_allocator(tensor), tensor.shape, np.dtype(tensor.dtype)) for tensor in recording.outputs]
        self._slots = [self.batch.slots.get(tensor.storage, []) for tensor in (*recording.inputs, *recording.outputs)]

    def new_outputs(self) -> list[np.ndarray]:
        return [allocate(shape, dtype) for allocate, shape, dtype in self._outputs]

    def bind(self, inputs_and_outputs: list[np.ndarray]) -> None:
        words = self.batch.words
        for array, slots in zip(inputs_and_outputs, self._slots, strict=True):
            address = address_of(array)
            for slot in slots:
                words[slot] = address


def _allocator(tensor: Tensor) -> Callable[..., np.ndarray]:
    size = math.prod(tensor.shape) * dtypes.ITEM_SIZE[tensor.dtype]
    if 0 < size < _WORTH_ALIGNING:
        return np.empty
    return lambda shape, dtype: memory.as_array(memory.aligned_bytes(size), dtype, shape)


class Context:
    """The memory of one call at a time: an arena, a workspace, and the plans that point into them."""

    def __init__(
        self, executable: Executable, constants: Sequence[Tensor], library: native.Library, threads: int
    ) -> None:
        self.executable = executable
        self.constants = constants
        self.launcher = Launcher(library, threads)
        self.arena = Storage(0, memory.aligned_bytes(0))
        self._plans: dict[tuple[Any, ...], Plan] = {}

    def interpret(self, name: str, arrays: Sequence[np.ndarray], observer: Observer | None) -> list[np.ndarray]:
        workspace = self.launcher.workspace
        try:
            interpreter = Interpreter(self.executable, self.constants, self.launcher, observer)
            return [tensor.numpy() for tensor in interpreter.invoke(name, [Tensor.of(array) for array in arrays])]
        finally:
            if self.launcher.workspace is not workspace:
                self._plans.clear()

    def record(self, name: str, arrays: Sequence[np.ndarray], observer: Observer | None = None) -> Recording:
        """Records a call, and makes room for it."""
        recording = Recording(self, name, arrays, observer)
        if self.launcher.reserve(recording.calls):
            self._plans.clear()
        if recording.arena_size > self.arena.size:
            self._plans.clear()
            self.arena = Storage(recording.arena_size, memory.aligned_bytes(recording.arena_size))
        return recording

    def replay(self, name: str, arrays: list[np.ndarray]) -> list[np.ndarray]:
        key = (name, *[array.shape for array in arrays])
        plan = self._plans.get(key)
        if plan is None:
            recording = self.record(name, arrays)
            if len(self._plans) >= MAX_PLANS:
                del self._plans[next(iter(self._plans))]
            plan = self._plans[key] = Plan(self, recording, recording.calls)
        outputs = plan.new_outputs()
        plan.bind(arrays + outputs)
        plan.batch.run()
        return outputs
