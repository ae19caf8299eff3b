"""The virtual machine, as users see it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from relaxvm.errors import Error
from relaxvm.vm import arguments, native, profiler, timing
from relaxvm.vm.builtins import BUILTINS
from relaxvm.vm.bytecode import Call, Function
from relaxvm.vm.executable import Executable
from relaxvm.vm.interpreter import Observer
from relaxvm.vm.memory import Tensor
from relaxvm.vm.replay import Context, is_replayable
from relaxvm.vm.report import Report

Instrument = Callable[[str, bool, tuple[Any, ...], Any], object]


class VirtualMachine:
    """Runs an executable's functions. Inputs are NumPy arrays or DLPack tensors; outputs belong to the caller."""

    def __init__(self, exe: Executable, device: str | None = None, *, threads: int | None = None) -> None:
        if not isinstance(exe, Executable):
            raise Error(f"expected an Executable from relaxvm.compile or relaxvm.load, but got {type(exe).__name__}")
        if device not in (None, "cpu", profiler.DEVICE):
            raise Error(f"the executable was compiled for the CPU, and cannot run on the device {device!r}")
        self._threads = native.usable_cores() if threads is None else timing.check_count("threads", threads, 1)
        if self._threads > native.MAX_THREADS:
            raise Error(f"threads must be at most {native.MAX_THREADS}, not {threads}")
        for function in exe._functions.values():
            for call in function.calls():
                if call.kind == "builtin" and call.callee not in BUILTINS:
                    raise Error(f"the executable calls {call.callee}, which this relaxvm lacks; upgrade it")
        self._executable = exe
        self._replayable = {name for name in exe._functions if is_replayable(exe, name)}
        self._observer: Observer | None = None
        constants = [Tensor.of(array) for array in exe._constants]
        library = native.Library(exe._platform, exe._kernels)
        self._new_context = functools.partial(Context, exe, constants, library, self._threads)
        self._idle_contexts = [self._new_context()]

    def run(self, inputs: Mapping[str, Any]) -> list[np.ndarray]:
        """Calls `main` with inputs by name, and returns its outputs in order."""
        function = self._executable._function("main")
        return self._call(function, arguments.in_order(function.inputs, inputs))

    def __getitem__(self, name: str) -> Callable[..., Any]:
        """A function that takes inputs by position. One output comes bare, and several as a tuple."""
        function = self._executable._function(name)

        def call(*args: Any) -> Any:
            outputs = self._call(function, args)
            return outputs[0] if len(outputs) == 1 else tuple(outputs)

        return call

    def profile(self, name: str, *args: Any, repeat: int = 10, warmup: int = 2) -> Report:
        """Times each call that the function makes: the median of `repeat` runs, after `warmup` more."""
        counts = timing.check_count("repeat", repeat, 1), timing.check_count("warmup", warmup, 0)
        arrays = arguments.as_arrays(self._executable._function(name).inputs, args)
        context = self._take_context()
        try:
            return profiler.profile(context, name, arrays, name in self._replayable, *counts)
        finally:
            self._idle_contexts.append(context)

    def time_evaluator(
        self, name: str, *, number: int = 1, repeat: int = 10, warmup: int = 1
    ) -> Callable[..., timing.Timing]:
        """A function that times whole calls. Each of its `repeat` results is the mean of `number` calls."""
        function = self[name]
        counts = map(timing.check_count, ("number", "repeat", "warmup"), (number, repeat, warmup), (1, 1, 0))
        number, repeat, warmup = counts
        return lambda *args: timing.measure(functools.partial(function, *args), number, repeat, warmup)

    def set_instrument(self, callback: Instrument | None) -> None:
        """Has `callback(name, before, args, result)` called before and after each call. None removes it.

        Tensors come as read-only arrays, which are valid until the callback returns. A kernel's last
        argument is its output, which is also its result; before any call the result is None.
        """
        if callback is not None and not callable(callback):
            raise Error(f"an instrument must be callable, but got {type(callback).__name__}")
        self._observer = None if callback is None else functools.partial(_call_instrumented, callback)

    def _take_context(self) -> Context:
        try:
            return self._idle_contexts.pop()
        except IndexError:  # other threads are using them all
            return self._new_context()

    def _call(self, function: Function, args: Sequence[Any]) -> list[np.ndarray]:
        arrays = arguments.as_arrays(function.inputs, args)
        context = self._take_context()
        try:
            if self._observer is None and function.name in self._replayable:
                return context.replay(function.name, arrays)
            return context.interpret(function.name, arrays, self._observer)
        finally:
            self._idle_contexts.append(context)


def _call_instrumented(callback: Instrument, call: Call, args: list[Any], perform: Callable[[], Any]) -> Any:
    shown = _for_instrument(tuple(arg for arg in args if isinstance(arg, Tensor) or not call.is_kernel))
    callback(call.callee, True, shown, None)
    result = perform()
    callback(call.callee, False, shown, shown[-1] if call.is_kernel else _for_instrument(result))
    return result


def _for_instrument(value: Any) -> Any:
    if isinstance(value, Tensor):
        array = value.numpy()
        array.flags.writeable = False
        return array
    return tuple(map(_for_instrument, value)) if type(value) in (tuple, list) else value
