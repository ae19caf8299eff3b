"""Times each call that a function makes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from time import perf_counter_ns
from typing import Any

import numpy as np

from relaxvm.vm import report
from relaxvm.vm.builtins import PREFIX
from relaxvm.vm.bytecode import Call
from relaxvm.vm.memory import Tensor
from relaxvm.vm.replay import Context, Plan
from relaxvm.vm.report import Count, Duration, Percent, Report

DEVICE = "cpu0"

# The calls that these make have rows of their own; the rest only pass registers around.
_NO_ROW = {PREFIX + name for name in ("invoke_closure", "move", "tensor_dim")}


class _Stopwatch:
    """An observer that times the kernels, and the builtins that take tensors."""

    def __init__(self) -> None:
        self.rows: list[tuple[Call, str]] = []
        self.nanoseconds: list[int] = []

    def __call__(self, call: Call, args: list[Any], perform: Callable[[], Any]) -> Any:
        shapes = ", ".join(str(arg) for arg in args if isinstance(arg, Tensor))
        if not shapes or call.kind == "function" or call.callee in _NO_ROW:
            return perform()
        start = perf_counter_ns()
        result = perform()
        self.nanoseconds.append(perf_counter_ns() - start)
        self.rows.append((call, shapes))
        return result


def profile(
    context: Context, name: str, arrays: list[np.ndarray], replayable: bool, repeat: int, warmup: int
) -> Report:
    watches = [_Stopwatch() for _ in range(warmup + repeat)]
    totals = (_time_replays if replayable else _time_interpretations)(context, name, arrays, watches)
    rows = watches[-1].rows
    samples = np.array([[*watch.nanoseconds, total] for watch, total in zip(watches, totals, strict=True)]) / 1e3
    low, median, high = np.percentile(samples[warmup:], [25, 50, 75], axis=0)
    total = max(median[-1], median[:-1].sum())  # medians do not quite add up

    def metrics(row_name: str, duration: float, spread: float) -> dict[str, report.Metric]:
        return {
            report.NAME: row_name,
            report.DURATION: Duration(duration),
            report.DEVICE: DEVICE,
            report.COUNT: Count(1),
            report.SPREAD: Duration(spread),
        }

    calls = [metrics(row[0].callee, *times) for row, *times in zip(rows, median, high - low, strict=False)]
    for (call, shapes), row, duration in zip(rows, calls, median, strict=False):
        row[report.PERCENT] = Percent(100 * duration / total)
        row[report.SHAPES] = shapes
        row[report.NODES] = report.join_names(node.name for node in call.nodes)
    configuration: dict[str, report.Metric] = {
        "Number of threads": Count(context.launcher.threads),
        "Executor": "VM",
        "Repeats": Count(repeat),
        report.FORMAT: Count(report.VERSION),
    }
    return Report(calls, {DEVICE: metrics("Total", total, high[-1] - low[-1])}, configuration)


def _time_interpretations(
    context: Context, name: str, arrays: list[np.ndarray], watches: Sequence[_Stopwatch]
) -> list[int]:
    totals = []
    for watch in watches:
        start = perf_counter_ns()
        context.interpret(name, arrays, watch)
        totals.append(perf_counter_ns() - start)
    return totals


def _time_replays(context: Context, name: str, arrays: list[np.ndarray], watches: Sequence[_Stopwatch]) -> list[int]:
    """Builtins are timed while recording, and kernels back to back in the arena, as an ordinary call runs them."""
    recording = [context.record(name, arrays, watch) for watch in watches][-1]
    plans = [Plan(context, recording, [call]) for call in recording.calls]
    outputs = plans[0].new_outputs() if plans else []
    for plan in plans:
        plan.bind(arrays + outputs)
    kernel_rows = [row for row, (call, _) in enumerate(watches[0].rows) if call.is_kernel]
    totals = []
    for watch in watches:
        previous = perf_counter_ns()
        for row, plan in zip(kernel_rows, plans, strict=True):
            plan.batch.run()
            now = perf_counter_ns()
            watch.nanoseconds[row], previous = now - previous, now
        totals.append(sum(watch.nanoseconds))
    return totals
