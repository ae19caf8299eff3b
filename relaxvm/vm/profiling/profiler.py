"""Times each call that a function makes, by the clock of the device that runs it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import datetime
from time import perf_counter_ns
from typing import Any, NamedTuple

import numpy as np

from relaxvm.errors import format_shape
from relaxvm.vm.bytecode import Call, Function
from relaxvm.vm.context import Context
from relaxvm.vm.cuda.context import GpuContext
from relaxvm.vm.cuda.replay import Plan, Recording, RecordingTooLong
from relaxvm.vm.device import HOST, Clock
from relaxvm.vm.host.context import NativeContext
from relaxvm.vm.memory import Tensor
from relaxvm.vm.profiling import metrics
from relaxvm.vm.profiling.layers import layer_name
from relaxvm.vm.profiling.metrics import Count, Duration, Percent
from relaxvm.vm.profiling.report import VERSION, Report


class _Run(NamedTuple):
    rows: list[tuple[Call, str]]  # each call, and its arguments' shapes
    microseconds: list[float]
    host_total: float = 0  # the wall-clock time, which includes the gaps between rows


class _Stopwatch:
    """An observer that times the kernels, and the builtins that take tensors."""

    def __init__(self, kernel_clock: Clock) -> None:
        self._rows: list[tuple[Call, str]] = []
        self._kernel_clock = kernel_clock
        self._host_clock = Clock()

    def __call__(self, call: Call, args: list[Any], perform: Callable[[], Any]) -> Any:
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        if not (tensors or call.is_kernel) or not call.may_be_profiled:
            return perform()
        clock = self._kernel_clock if call.writes_output else self._host_clock
        clock.mark()
        result = perform()
        clock.mark()
        if call.is_kernel and not call.writes_output:
            tensors += result
        self._rows.append((call, ", ".join(map(str, tensors))))
        return result

    def stop(self, host_total: float = 0) -> _Run:
        # Every other interval is the gap between two calls.
        on_device = iter(self._kernel_clock.intervals()[::2])
        on_host = iter(self._host_clock.intervals()[::2])
        microseconds = [next(on_device if call.writes_output else on_host) for call, _ in self._rows]
        return _Run(self._rows, microseconds, host_total)


def profile(context: Context, function: Function, args: Sequence[Any], repeat: int, warmup: int, model: str) -> Report:
    runs = _measure(context, function, args, warmup + repeat)[warmup:]
    rows = runs[-1].rows
    runs = [run for run in runs if run.rows == rows]  # random numbers may take a run down another path
    samples = np.array([run.microseconds for run in runs])
    devices = np.array([context.device.name if call.writes_output else HOST for call, _ in rows], str)
    calls = _rows([call.callee for call, _ in rows], devices, samples)
    layers = {nodes: layer_name(nodes, context.program.debug_info.layers) for nodes in {call.nodes for call, _ in rows}}
    for (call, shapes), row in zip(rows, calls, strict=True):
        row[metrics.LAYER] = layers[call.nodes]
        row[metrics.SHAPES] = shapes
        row[metrics.NODES] = metrics.join_names(dict.fromkeys(node.name for node in call.nodes))
    if any(run.host_total for run in runs):
        gaps = np.maximum([run.host_total for run in runs] - samples[:, devices == HOST].sum(axis=1), 0)
        calls.append(
            _rows([metrics.OVERHEAD], [HOST], gaps[:, None])[0]
            | dict.fromkeys((metrics.SHAPES, metrics.LAYER, metrics.NODES), "")
        )
        samples, devices = np.column_stack([samples, gaps]), np.append(devices, HOST)
    totals = {}
    for device in dict.fromkeys([context.device.name, HOST]):
        own = samples[:, devices == device]
        (totals[device],) = _rows(["Total"], [device], own.sum(axis=1, keepdims=True))
        # The sum of the medians, rather than the median of the sums, so that the rows add up to it.
        totals[device][metrics.DURATION] = Duration(np.median(own, axis=0).sum())
    longest = max(float(total[metrics.DURATION]) for total in totals.values())
    for row in calls:
        row[metrics.PERCENT] = Percent(100 * float(row[metrics.DURATION]) / longest)
    configuration: metrics.Row = {
        "Number of threads": Count(context.device.threads),
        "Executor": "VM",
        "Repeats": Count(len(runs)),
        metrics.MODEL: model or f"{function.name}({', '.join(spec.name for spec in function.inputs[:4])})",
        metrics.TARGET: context.program.platform.description,
        metrics.DATE: datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
        metrics.FORMAT: Count(VERSION),
    }
    return Report(calls, totals, configuration)


def _rows(names: Sequence[str], devices: Any, microseconds: np.ndarray) -> list[metrics.Row]:
    """`microseconds` has a row for each run, and a column for each name."""
    quartiles = np.percentile(microseconds, [25, 50, 75], axis=0).T
    return [
        {
            metrics.NAME: name,
            metrics.DURATION: Duration(median),
            metrics.DEVICE: str(device),
            metrics.COUNT: Count(1),
            metrics.SPREAD: Duration(high - low),
        }
        for name, device, (low, median, high) in zip(names, devices, quartiles, strict=True)
    ]


def _measure(context: Context, function: Function, args: Sequence[Any], count: int) -> list[_Run]:
    if isinstance(context, NativeContext):
        return _time_host_code(context, function, args, count)
    with context.receiving(function, args) as inputs:
        try:
            if isinstance(context, GpuContext) and function.name in context.replayable:
                return _time_replays(context, function.name, inputs, count)
        except RecordingTooLong:
            pass
        return _time_interpretations(context, function.name, inputs, count)


def _time_host_code(context: NativeContext, function: Function, args: Sequence[Any], count: int) -> list[_Run]:
    """The traces are decoded afterwards, so that the runs follow each other as closely as ordinary calls do."""
    runs = []
    for total, calls in context.trace(function, args, count):
        shown = [(call, time, tensors) for call, time, tensors in calls if tensors or call.is_kernel]
        rows = [(call, ", ".join(dtype + format_shape(shape) for dtype, shape in types)) for call, _, types in shown]
        runs.append(_Run(rows, [time for _, time, _ in shown], total))
    return runs


def _time_interpretations(context: Context, name: str, inputs: Sequence[Tensor], count: int) -> list[_Run]:
    runs = []
    clock = context.device.clock()
    for _ in range(count):
        watch = _Stopwatch(clock)
        start = perf_counter_ns()
        context.interpret(name, inputs, watch)
        context.device.finish()
        runs.append(watch.stop((perf_counter_ns() - start) / 1e3))
    return runs


def _time_replays(context: GpuContext, name: str, inputs: Sequence[Tensor], count: int) -> list[_Run]:
    """Builtins are timed while recording, and kernels back to back in the arena, as an ordinary call runs them."""
    device = context.device
    runs = []
    for _ in range(count):
        watch = _Stopwatch(Clock())
        recording = Recording(context, name, inputs, watch)
        runs.append(watch.stop())
    context.grow_arena(recording)
    plans = [Plan(recording, [call], context.arena) for call in recording.calls]
    outputs = [device.allocate(tensor.nbytes) for tensor in recording.outputs]
    addresses = [tensor.storage.address for tensor in inputs] + [storage.address for storage in outputs]
    for plan in plans:
        plan.bind(addresses)
    kernel_rows = [row for row, (call, _) in enumerate(runs[0].rows) if call.is_kernel]
    clock = device.clock()
    for run in runs:
        clock.mark()
        for plan in plans:
            plan.commands.run()
            clock.mark()
        device.finish()
        for row, duration in zip(kernel_rows, clock.intervals(), strict=True):
            run.microseconds[row] = duration
    return runs
