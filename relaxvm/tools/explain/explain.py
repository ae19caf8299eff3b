"""A profile that says how much work each call does, how it was made, and how near it comes to the machine's limits."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from relaxvm.errors import Error, reporting_out_of_memory
from relaxvm.tools.explain import roofline
from relaxvm.tools.explain.bottlenecks import Bottleneck, Bottlenecks
from relaxvm.tools.explain.memory_trace import MemoryTrace, TracedCall
from relaxvm.vm.context_pool import ContextPool
from relaxvm.vm.device import Device
from relaxvm.vm.format import debug_info
from relaxvm.vm.format.debug_info import KernelInfo
from relaxvm.vm.machine import VirtualMachine, contexts_of
from relaxvm.vm.profiling import metrics
from relaxvm.vm.profiling.metrics import Count, Ratio, Row
from relaxvm.vm.profiling.report import Report
from relaxvm.vm.sessions.session import Session, next_step

# A kernel gets a warning if it takes this much of the time, and this long for each call, but runs below this share of
# its roofline. With a known cause, a smaller loss is worth one.
_WARN_PERCENT_OF_TIME = 5
_WARN_MICROSECONDS = 50
_WARN_PERCENT_OF_ROOFLINE, _WARN_PERCENT_WITH_A_CAUSE = 30, 60


@reporting_out_of_memory("profiling")
def explain(vm: VirtualMachine | Session, name: Any, *args: Any, repeat: int = 10, warmup: int = 2) -> Report:
    """Like `vm.profile`, with more columns, the memory used, and warnings. It first measures the machine.

    `explain(session, inputs)` is likewise `session.profile(inputs)`.
    """
    if isinstance(vm, Session) and not args:
        profile = vm.profile(name, repeat=repeat, warmup=warmup)
        contexts, name, args = next_step(vm, name)
    elif isinstance(vm, VirtualMachine):
        profile, contexts = vm.profile(name, *args, repeat=repeat, warmup=warmup), contexts_of(vm)
    else:
        raise Error(f"expected a VirtualMachine, or a session and its inputs by name, but got {type(vm).__name__}")
    program = contexts.program
    kernels = program.debug_info.kernels
    trace, device = _traced(contexts, name, args)
    constants = sum(array.nbytes for array in program.constants)
    roof = roofline.measure(program.platform, device.name, device.threads, constants + trace.peak())
    bottlenecks, causes = Bottlenecks(program, device.threads), dict[Hashable, list[Bottleneck]]()
    for row, traced in _kernel_rows(profile, trace):
        call, numbers, bytes_moved = traced
        info = kernels.get(call.callee, KernelInfo())
        row |= {metrics.TEMPLATE: info.template, metrics.CONFIG: info.settings, "Choice": info.choice}
        if call.writes_output and call.callee in kernels:
            flops = debug_info.evaluate(info.flops, numbers)
            row |= _roofline_columns(metrics.duration(row), flops, bytes_moved, info, roof)
        if (items := bottlenecks.items(traced)) is not None:
            row[metrics.ITEMS] = Count(items)
        causes[metrics.aggregation_key(row)] = found = bottlenecks.of(traced)
        row[metrics.LIMITS] = ", ".join(item.name for item in found)
        if info.tir:
            profile.tir[call.callee] = info.tir
    total_ns = 1e3 * max(*map(metrics.duration, profile.device_metrics.values()), 1e-3)
    least_ns = sum(call.bytes_moved for call in trace.calls) / roof.gigabytes_per_second
    profile.configuration |= {
        metrics.PEAK: Ratio(roof.gflops),
        metrics.BANDWIDTH: Ratio(roof.gigabytes_per_second),
        metrics.BANDWIDTH_USED: Ratio(100 * least_ns / total_ns),
        "Constants (bytes)": Count(constants),
        "Planned memory (bytes)": Count(trace.most_allocated + device.scratch.size),
        "Peak live memory (bytes)": Count(trace.peak()),
    }
    profile.warnings += _warnings(profile, causes)
    return profile


def with_bottlenecks(profile: Report, vm: VirtualMachine, name: str, args: Sequence[Any]) -> Report:
    """Adds only the column that says what limits each call, which needs no measuring."""
    trace, device = _traced(contexts := contexts_of(vm), name, args)
    bottlenecks = Bottlenecks(contexts.program, device.threads)
    for row, traced in _kernel_rows(profile, trace) if contexts.program.debug_info.items else ():
        row[metrics.LIMITS] = ", ".join(item.name for item in bottlenecks.of(traced))
    return profile


def _traced(contexts: ContextPool, name: str, args: Sequence[Any]) -> tuple[MemoryTrace, Device]:
    trace = MemoryTrace(contexts.program.debug_info.kernels)
    with contexts.acquire_with_inputs(name, args) as (context, inputs):
        context.interpret(name, inputs, trace)
        return trace, context.device


def _kernel_rows(profile: Report, trace: MemoryTrace) -> list[tuple[Row, TracedCall]]:
    """Random numbers may have taken the two runs down different paths."""
    pairs = zip((row for row in profile.calls if not metrics.is_builtin(row)), trace.calls, strict=False)
    return [(row, traced) for row, traced in pairs if row[metrics.NAME] == traced.call.callee]


def _roofline_columns(microseconds: float, flops: int, size: int, info: KernelInfo, roof: roofline.Roofline) -> Row:
    nanoseconds = max(microseconds * 1e3, 1)
    arithmetic_ns = flops / info.saving / roof.gflops
    memory_ns = size / roof.gigabytes_per_second
    return {
        metrics.FLOPS: Count(flops),
        metrics.BYTES: Count(size),
        metrics.SPEED: Ratio(flops / nanoseconds),
        metrics.ROOFLINE: Ratio(100 * max(arithmetic_ns, memory_ns) / nanoseconds),
        "Bound by": "arithmetic" if arithmetic_ns > memory_ns else "memory",
    }


def _warnings(profile: Report, causes: Mapping[Hashable, Sequence[Bottleneck]]) -> Iterator[str]:
    for row in sorted(metrics.aggregated(profile.calls), key=metrics.duration, reverse=True):
        percent, found = float(row[metrics.PERCENT]), causes.get(metrics.aggregation_key(row))
        if percent < _WARN_PERCENT_OF_TIME or metrics.duration(row) / float(row[metrics.COUNT]) < _WARN_MICROSECONDS:
            continue
        text, share = f"{row[metrics.NAME]} takes {percent:.0f}% of the time", row.get(metrics.ROOFLINE)
        if share is not None:
            text += f", but runs at {share:.0f}% of its roofline"
        if found and float(share or 0) < _WARN_PERCENT_WITH_A_CAUSE:
            yield ". ".join([text, *(f"Limited by {name}: {explanation}" for name, explanation in found)])
        elif share is not None and float(share) < _WARN_PERCENT_OF_ROOFLINE:
            words = [str(row[key]) for key in ("Choice", metrics.TEMPLATE, metrics.CONFIG) if row[key]]
            yield f"{text} ({' '.join(dict.fromkeys(words))})"
