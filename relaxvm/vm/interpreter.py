"""Executes bytecode, one instruction at a time."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from relaxvm.errors import Error
from relaxvm.vm.builtins import BUILTINS
from relaxvm.vm.bytecode import Call, Goto, If, Literal, Operand, Register
from relaxvm.vm.device import KernelCall
from relaxvm.vm.launch import Batch
from relaxvm.vm.memory import Storage, Tensor

if TYPE_CHECKING:
    from relaxvm.vm.context import Context

# Stands in for each call: (the instruction, its arguments, a thunk that performs it) -> its result.
Observer = Callable[[Call, list[Any], Callable[[], Any]], Any]


class Interpreter:
    def __init__(self, context: Context, observer: Observer | None = None) -> None:
        self.executable, self.device, self.libraries = context.executable, context.device, context.libraries
        self.observer = observer

    def allocate(self, size: int) -> Storage:
        return self.device.allocate(size)

    def prepare_kernel(self, call: KernelCall) -> Callable[[], None]:
        batch = Batch(self.device, self.libraries, [call], operator.attrgetter("address"))

        def run_and_check() -> None:
            batch.run()
            self.device.finish()  # no branch may be taken on what a bad index gave

        return run_and_check if call.call.lookups else batch.run

    def invoke(self, name: str, args: Sequence[Any]) -> tuple[Tensor, ...]:
        function = self.executable._function(name)
        registers: list[Any] = [*args, *[None] * (function.registers - len(args))]
        constants = self.device.constants

        def read(operands: Sequence[Operand]) -> list[Any]:
            return [
                registers[item[0]]
                if type(item) is Register
                else item[0]
                if type(item) is Literal
                else constants[item[0]]
                for item in operands
            ]

        position = 0
        while True:
            instruction = function.code[position]
            if isinstance(instruction, Call):
                result = self._call(instruction, read(instruction.args))
                if instruction.result is not None:
                    registers[instruction.result.number] = result
                position += 1
            elif isinstance(instruction, If):
                position += 1 if registers[instruction.condition.number] else instruction.offset
            elif isinstance(instruction, Goto):
                position += instruction.offset
            else:
                return tuple(read(instruction.values))

    def _call(self, call: Call, args: list[Any]) -> Any:
        perform: Callable[[], Any]
        if call.writes_output:
            perform = self.prepare_kernel(KernelCall.of(call, args))
        elif call.is_offloaded:
            perform = partial(self.libraries.evaluate, call, args)
        elif self.observer is None:
            return self._call_in_python(call, args)
        else:
            perform = partial(self._call_in_python, call, args)
        return self.observer(call, args, perform) if self.observer else perform()

    def _call_in_python(self, call: Call, args: list[Any]) -> Any:
        try:
            if call.kind == "function":
                return self.invoke(call.callee, args)
            function, takes_machine, _ = BUILTINS[call.callee]
            return function(self, *args) if takes_machine else function(*args)
        except Error as error:
            raise (Error(f"{call.nodes[0]}: {error}") if call.nodes else error) from None
