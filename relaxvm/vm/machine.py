"""The virtual machine, as users see it."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from relaxvm.errors import Error
from relaxvm.vm import arguments
from relaxvm.vm.builtins.containers import Items
from relaxvm.vm.bytecode import Call
from relaxvm.vm.context_pool import ContextPool
from relaxvm.vm.executable import Executable
from relaxvm.vm.format.debug_info import KernelInfo
from relaxvm.vm.interpreter import Observer
from relaxvm.vm.memory import Tensor
from relaxvm.vm.profiling import timing
from relaxvm.vm.profiling.report import Report
from relaxvm.vm.sessions.session import Session

Out = Sequence[np.ndarray | None] | None
Instrument = Callable[[str, bool, tuple[Any, ...], Any], object]


class VirtualMachine:
    """Runs an executable's functions. Inputs are NumPy arrays or DLPack tensors; outputs belong to the caller."""

    def __init__(
        self,
        exe: Executable,
        device: str | None = None,
        *,
        threads: int | None = None,
        cuda_graph: bool = False,
        mode: str = "compiled",
        plans: str | os.PathLike[str] | None = None,
    ) -> None:
        """With `mode="bytecode"`, Python interprets each call. The results and the errors are the same.

        `plans` is a file that keeps which of the GPU libraries' plans were the fastest, for later VMs to reuse.
        """
        if not isinstance(exe, Executable):
            raise Error(f"expected an Executable from relaxvm.compile or relaxvm.load, but got {type(exe).__name__}")
        self._contexts = ContextPool(exe, device, threads, cuda_graph, mode, plans)
        self._program = exe.program
        self._observer: Observer | None = None

    def run(self, inputs: Mapping[str, Any], *, out: Out = None, stream: Any = None) -> list[Any]:
        """Calls `main` with inputs by name, and returns its outputs in order.

        `out` has an array or None for each output. Those outputs are written there, and the same arrays are returned.
        With a CUDA `stream`, the call returns CuPy arrays as soon as its work is ordered on that stream.
        """
        function = self._program.function("main")
        return self._contexts.call(function, arguments.in_order(function.inputs, inputs), self._observer, out, stream)

    def __getitem__(self, name: str) -> Callable[..., Any]:
        """A function like `run` that takes inputs by position. It returns its one output, or a tuple of several."""
        function = self._program.function(name)

        def call(*args: Any, out: Out = None, stream: Any = None) -> Any:
            outputs = self._contexts.call(function, args, self._observer, out, stream)
            return outputs[0] if len(outputs) == 1 else tuple(outputs)

        return call

    def session(self) -> Session:
        """A series of calls whose state, as `compile(state=…)` named it, stays in the VM. It starts as zeros."""
        return Session(self._contexts, lambda: self._observer)

    def synchronize(self) -> None:
        """Waits for the calls that were queued on streams. If one of them met a bad index, raises that error."""
        with self._contexts.lend("synchronize") as context:
            context.synchronize()

    def profile(self, name: str, *args: Any, repeat: int = 10, warmup: int = 2) -> Report:
        """Times each call that the function makes: the median of `repeat` runs, after `warmup` more."""
        from relaxvm.vm.profiling import profiler  # running a model does not need it

        repeat = timing.check_count("repeat", repeat, 1)
        warmup = timing.check_count("warmup", warmup, 0)
        function = self._program.function(name)
        with self._contexts.lend(name) as context:
            return profiler.profile(context, function, args, repeat, warmup, self._contexts.name)

    def time_evaluator(
        self, name: str, *, number: int = 1, repeat: int = 10, warmup: int = 1
    ) -> Callable[..., timing.Timing]:
        """A function that times whole calls. Each of its `repeat` results is the mean of `number` calls."""
        function = self[name]
        number = timing.check_count("number", number, 1)
        repeat = timing.check_count("repeat", repeat, 1)
        warmup = timing.check_count("warmup", warmup, 0)
        return lambda *args: timing.measure(functools.partial(function, *args), number, repeat, warmup)

    def set_instrument(self, callback: Instrument | None) -> None:
        """Has `callback(name, before, args, result)` called before and after each call. None removes it.

        Tensors come as read-only arrays, which are valid until the callback returns. A kernel's last
        argument is its output, which is also its result; before any call the result is None. If a
        kernel writes one slice of a concatenation or a stack, only that slice is passed.
        """
        if callback is not None and not callable(callback):
            raise Error(f"an instrument must be callable, but got {type(callback).__name__}")
        kernels = self._program.debug_info.kernels
        self._observer = None if callback is None else functools.partial(_call_instrumented, callback, kernels)

    def __reduce__(self) -> NoReturn:
        raise Error("a VirtualMachine cannot be pickled; pickle its executable, and make a VM in each process")


def contexts_of(vm: VirtualMachine) -> ContextPool:
    """For the tools. It is not a method, since users should not rely on it."""
    return vm._contexts


def _call_instrumented(
    callback: Instrument, kernels: Mapping[str, KernelInfo], call: Call, args: list[Any], perform: Callable[[], Any]
) -> Any:
    # A kernel's integer operands, which follow its tensors, are not shown.
    visible = [arg for arg in args if isinstance(arg, Tensor)] if call.is_kernel else args
    shown: tuple[Any, ...] = _for_instrument(visible)

    def current_args() -> tuple[Any, ...]:
        if not call.writes_output:
            return shown
        output = _for_instrument(visible[-1])  # read again each time, since a GPU's tensors come as copies
        info = kernels.get(call.callee, KernelInfo())
        return *shown[:-1], info.written_slice(output, args[len(visible) :])

    callback(call.callee, True, current_args(), None)
    result = perform()
    after = current_args()
    callback(call.callee, False, after, after[-1] if call.writes_output else _for_instrument(result))
    return result


def _for_instrument(value: Any) -> Any:
    if isinstance(value, Tensor):
        array = value.numpy()
        array.flags.writeable = False
        return array
    return tuple(map(_for_instrument, value)) if type(value) in (tuple, list, Items) else value
