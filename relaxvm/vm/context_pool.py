"""A loaded program, and the contexts in which concurrent calls of it run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from relaxvm import files, limits
from relaxvm.errors import Error, out_of_memory, reporting_out_of_memory
from relaxvm.vm import outputs
from relaxvm.vm.bytecode import Function
from relaxvm.vm.context import Context
from relaxvm.vm.device import HOST
from relaxvm.vm.executable import Executable
from relaxvm.vm.format.program import Program
from relaxvm.vm.host.binding import MAX_THREADS
from relaxvm.vm.host.context import NativeContext
from relaxvm.vm.host.loader import LoadedProgram
from relaxvm.vm.interpreter import Observer
from relaxvm.vm.memory import Tensor
from relaxvm.vm.profiling.timing import check_count
from relaxvm.vm.streams import Streams

MODES = COMPILED, BYTECODE = "compiled", "bytecode"


class ContextPool:
    """The inside of a `VirtualMachine`. Tools that watch single calls use it directly."""

    @reporting_out_of_memory("making a VM")
    def __init__(
        self,
        executable: Executable,
        device: str | None = None,
        threads: int | None = None,
        cuda_graph: bool = False,
        mode: str = COMPILED,
        plans: files.PathLike | None = None,
    ) -> None:
        threads = limits.usable_cores() if threads is None else check_count("threads", threads, 1)
        if threads > MAX_THREADS:
            raise Error(f"threads must be at most {MAX_THREADS}, not {threads}")
        if not isinstance(mode, str) or mode not in MODES:
            raise Error(f"mode must be '{COMPILED}' or '{BYTECODE}', not {mode!r}")
        self.program, self.name = executable.program, executable.name
        if self.program.platform.is_cuda:
            self._new_context = _gpu_context_factory(self.program, device, threads, cuda_graph, mode, plans)
        elif plans is not None:
            raise Error("the executable was compiled for the CPU, and plans= is for the libraries of a GPU")
        else:
            _check_runs_on_cpu(executable, device, cuda_graph)
            self._new_context = _cpu_context_factory(self.program, threads, mode)
        self.idle = [self._new_context()]

    def call(
        self, function: Function, args: Sequence[Any], observer: Observer | None, out: Any = None, stream: Any = None
    ) -> list[Any]:
        context = self._acquire()
        try:
            if stream is not None:
                if out is not None:
                    raise Error("out= takes arrays on the host, so a call with it must wait; leave out stream=")
                results = context.enqueue(function, args, observer, stream)
            elif out is None:
                results = context.call(function, args, observer)
            else:
                arrays = outputs.checked(function, args, out)
                results = outputs.written_to(arrays, function, context.call(function, args, observer, arrays))
            for labels in function.labels:
                results[labels.output] = labels.applied(function.outputs[labels.output].name, results[labels.output])
            return results
        except MemoryError as error:  # a context manager would slow every call
            raise out_of_memory(f"running '{function.name}'", error) from None
        finally:
            self.idle.append(context)

    @contextmanager
    def lend(self, name: str) -> Iterator[Context]:
        """A context for running that function."""
        context = self._acquire()
        try:
            with reporting_out_of_memory(f"running '{name}'"):
                yield context
        finally:
            self.idle.append(context)

    @contextmanager
    def acquire_with_inputs(self, name: str, args: Sequence[Any]) -> Iterator[tuple[Context, list[Tensor]]]:
        """Lends out a context, with a function's arguments as tensors on its device."""
        with self.lend(name) as context, context.receiving(self.program.function(name), args) as inputs:
            yield context, inputs

    def _acquire(self) -> Context:
        try:
            return self.idle.pop()
        except IndexError:  # other threads are using them all
            return self._new_context()


def _check_runs_on_cpu(executable: Executable, device: str | None, cuda_graph: bool) -> None:
    if device not in (None, "cpu", HOST):
        raise Error(f"the executable was compiled for the CPU, and cannot run on the device {device!r}")
    if cuda_graph:
        raise Error("the executable was compiled for the CPU, so it cannot be run as a CUDA graph")
    if executable.program.platform.obstacle():
        obstacles = "; and ".join(str(variant.platform.obstacle()) for variant in executable.variants)
        raise Error(f"the executable was compiled {obstacles}; compile it again on this machine")


def _cpu_context_factory(program: Program, threads: int, mode: str) -> Callable[[], Context]:
    """The contexts share the code, the constants, the thread pool and the random streams."""
    loaded = LoadedProgram(program, threads, is_interpreted=mode == BYTECODE)
    streams = Streams(program.random_streams)

    def new_context() -> Context:
        return NativeContext(loaded, streams) if loaded.is_native else Context(program, loaded.new_device(), streams)

    return new_context


def _gpu_context_factory(
    program: Program, device: str | None, threads: int, cuda_graph: bool, mode: str, plans: files.PathLike | None
) -> Callable[[], Context]:
    """All callers get the same context, whose lock serializes them."""
    from relaxvm.vm.cuda.context import GpuContext  # a CPU never needs it
    from relaxvm.vm.cuda.saved_plans import SavedPlans

    if cuda_graph and mode == BYTECODE:
        raise Error(f"a CUDA graph replays recorded calls, so it cannot be used with mode='{BYTECODE}'")
    context = GpuContext(program, device, threads, cuda_graph, replays=mode == COMPILED)
    context.device.saved_plans = None if plans is None else SavedPlans(plans)
    return lambda: context
