"""A series of calls, with state that stays in the VM between them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np

from relaxvm.errors import Error
from relaxvm.vm import arguments
from relaxvm.vm.bytecode import TensorSpec
from relaxvm.vm.context_pool import ContextPool
from relaxvm.vm.interpreter import Observer
from relaxvm.vm.profiling import timing
from relaxvm.vm.profiling.report import Report
from relaxvm.vm.sessions.held import Held
from relaxvm.vm.sessions.memory import GpuMemory, HostMemory


class Session:
    """What `vm.session()` returns. Its calls take turns, and those of different sessions run at the same time."""

    def __init__(self, contexts: ContextPool, observer: Callable[[], Observer | None]) -> None:
        self._contexts, self._observer = contexts, observer
        self._step, self._outputs = contexts.program.step, contexts.program.session_outputs
        self._positions, self._inputs = [*contexts.program.session_inputs], [*contexts.program.session_inputs.values()]
        self._memory_kind = GpuMemory if contexts.program.platform.is_cuda else HostMemory
        self._lock = threading.RLock()
        self._held: Held | None = None

    @property
    def inputs(self) -> list[TensorSpec]:
        """Those of the model, less the state."""
        return list(self._inputs)

    @property
    def outputs(self) -> list[TensorSpec]:
        return list(self._outputs)

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        """Like `vm.run`, and it moves the state on. A call that fails leaves the state as it was."""
        with self._memory() as memory:
            held, args = self._prepare(memory, inputs)

            def commit(results: Sequence[Any]) -> None:
                for state in self._step.state:
                    args[state.input] = None  # or a buffer that is outgrown would stay
                self._held = held.after(memory, results)

            try:
                outputs: list[Any] = memory.call(self._step, args, self._observer(), len(self._outputs), commit)
            except Error as error:
                raise self._explained(error, held, args) from error.__cause__
        for labels in self._step.labels:
            outputs[labels.output] = labels.applied(self._step.outputs[labels.output].name, outputs[labels.output])
        return outputs

    def profile(self, inputs: Mapping[str, Any], *, repeat: int = 10, warmup: int = 2) -> Report:
        """Like `vm.profile`, of the step that `run` would take. The state does not move on."""
        from relaxvm.vm.profiling import profiler  # running a model does not need it

        repeat, warmup = timing.check_count("repeat", repeat, 1), timing.check_count("warmup", warmup, 0)
        with self._memory() as memory:
            _, args = self._prepare(memory, inputs)
            return profiler.profile(memory.context, self._step, args, repeat, warmup, self._contexts.name)

    def reset(self) -> None:
        """Goes back to the first state, and frees this one."""
        with self._lock:
            self._held = None

    def fork(self) -> Session:
        """Another session, with a copy of this one's state."""
        copy = Session(self._contexts, self._observer)
        with self._memory() as memory:
            copy._held = self._held and self._held.copy(memory)
        return copy

    def __reduce__(self) -> NoReturn:
        raise Error("a session cannot be pickled or copied; use its fork()")

    @contextmanager
    def _memory(self) -> Iterator[HostMemory]:
        with self._lock, self._contexts.lend(self._step.name) as context, context.active():
            yield self._memory_kind(context)

    def _prepare(self, memory: HostMemory, inputs: Mapping[str, Any]) -> tuple[Held, list[Any]]:
        """The state, and the step's arguments."""
        args: list[Any] = [None] * len(self._step.inputs)
        for position, arg in zip(self._positions, arguments.in_order(self._inputs, inputs), strict=True):
            args[position] = arg
        if (held := self._held) is None:
            axes = {size for state in self._step.state for size in state.initial if isinstance(size, tuple)}
            held = Held.initial(memory, self._step, {axis: self._size(args, *axis) for axis in axes})
        held.fill_in(memory, args)
        return held, args

    def _size(self, args: Sequence[Any], position: int, axis: int) -> int:
        """If the input has no such axis, the call will say so."""
        arg = args[position]
        shape = arg.shape if hasattr(arg, "shape") else arguments.as_array(self._step.inputs[position], arg).shape
        return int(shape[axis]) if axis < len(shape) else 1

    def _explained(self, error: Error, held: Held, args: Sequence[Any]) -> Error:
        for (position, axis), size in held.sizes.items():
            spec = self._step.inputs[position]
            if (given := self._size(args, position, axis)) != size and np.ndim(args[position]) == len(spec.shape):
                fault = f"input '{spec.name}' has {given} on axis {axis}"
                return Error(f"{fault}, but the session's state is for {size}; reset it, or use another session")
        length = max((caches.length for caches in held.caches if caches.states[0].initial[0] == 0), default=0)
        return Error(f"{error}; the session's context is {length} long before this call") if length else error


def next_step(session: Session, inputs: Mapping[str, Any]) -> tuple[ContextPool, str, tuple[Any, ...]]:
    """For the tools: the function that `run` would call, and its arguments."""
    with session._memory() as memory:
        return session._contexts, session._step.name, tuple(session._prepare(memory, inputs)[1])
