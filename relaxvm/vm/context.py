"""What one call at a time runs in: a device, the libraries' state, an arena, and the plans that point into it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from relaxvm.vm import arguments
from relaxvm.vm.bytecode import Function
from relaxvm.vm.device import Device
from relaxvm.vm.executable import Executable
from relaxvm.vm.interpreter import Interpreter, Observer
from relaxvm.vm.libraries import Libraries
from relaxvm.vm.memory import Storage, Tensor, address_of
from relaxvm.vm.replay import Plan, Recording, is_replayable

MAX_PLANS = 256


class Context:
    """As it stands, it serves a device that reads and writes the caller's arrays."""

    def __init__(self, executable: Executable, device: Device) -> None:
        self.executable, self.device = executable, device
        self.libraries = Libraries(executable, device)
        self.replayable = {name for name in executable._functions if is_replayable(executable, name)}
        self.arena = Storage(0)
        self._plans: dict[tuple[Any, ...], Plan] = {}

    def call(self, function: Function, args: Sequence[Any], observer: Observer | None) -> list[Any]:
        name, arrays = function.name, arguments.as_arrays(function.inputs, args)
        if observer or name not in self.replayable:
            return [tensor.numpy() for tensor in self.interpret(name, [*map(Tensor.of, arrays)], observer)]
        plan = self._plans.get((name, *[array.shape for array in arrays])) or self.plan(name, [*map(Tensor.of, arrays)])
        outputs = plan.new_host_outputs()
        plan.bind(map(address_of, arrays + outputs))
        plan.batch.run()
        return outputs

    @contextmanager
    def receiving(self, function: Function, args: Sequence[Any]) -> Iterator[list[Tensor]]:
        """The arguments as tensors on the device, which is ready for use inside the block."""
        yield [*map(Tensor.of, arguments.as_arrays(function.inputs, args))]

    def interpret(self, name: str, inputs: Sequence[Tensor], observer: Observer | None) -> tuple[Tensor, ...]:
        return Interpreter(self, observer).invoke(name, inputs)

    def make_room(self, recording: Recording) -> None:
        if recording.arena_size > self.arena.size:
            self._plans.clear()
            self.arena = Storage(0)  # first, so that the old arena and the new need not both fit
            self.arena = self.device.allocate(recording.arena_size)

    def plan(self, name: str, inputs: Sequence[Tensor]) -> Plan:
        key = (name, *[tensor.shape for tensor in inputs])
        if key not in self._plans:
            plan = self._new_plan(Recording(self, name, inputs, None))
            if len(self._plans) >= MAX_PLANS:
                del self._plans[next(iter(self._plans))]
            self._plans[key] = plan
        return self._plans[key]

    def _new_plan(self, recording: Recording) -> Plan:
        self.make_room(recording)
        return Plan(self, recording, recording.calls)
