"""What keeps a call from its roofline, in words, and what a user can do about it."""

from __future__ import annotations

import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from relaxvm import plugins
from relaxvm.codegen.cuda.builder import PROCESSORS
from relaxvm.tools.explain.memory_trace import TracedCall
from relaxvm.vm.format import debug_info
from relaxvm.vm.format.debug_info import KernelInfo
from relaxvm.vm.format.program import Program

GATHERS, DIVISIONS, IDLE_LANES = "gathers", "divisions", "idle lanes"
FEW_ITEMS, PYTHON = "too few parallel items", "a call into Python"

_SAMPLES = 12
_DIVISION_COST, _GATHERED_LANE_COST = 40, 12  # in simple instructions, of which a core does a few at once
_LARGE_SHARE, _FEW_LANES, _FEW_BUSY = 0.3, 0.5, 0.7
_SMALL_BYTES, _WORTH_SHARING = 1 << 13, 1 << 20  # a smaller call is all overhead, or is best left to one thread


class Bottleneck(NamedTuple):
    name: str
    explanation: str


class Bottlenecks:
    """They depend on a call's sizes, and never on its time, so two profiles of one build agree."""

    def __init__(self, program: Program, threads: int) -> None:
        self._program, self._threads = program, threads
        self._known: dict[tuple[Any, ...], list[Bottleneck]] = {}

    def of(self, traced: TracedCall) -> list[Bottleneck]:
        key = traced.call.callee, traced.bytes_moved, *traced.numbers
        if key not in self._known:
            self._known[key] = [*self._in_python(traced), *self._in_loops(traced), *self._in_sharing(traced)]
        return self._known[key]

    def items(self, traced: TracedCall) -> int | None:
        formula = self._program.debug_info.items.get(traced.call.callee)
        return None if formula is None else debug_info.evaluate(formula, [*traced.numbers[:-1], self._threads])

    def _in_python(self, traced: TracedCall) -> Iterator[Bottleneck]:
        call = traced.call
        if call.kind == plugins.PACKED:
            cause = f"it calls '{self._program.offloads[call.callee].spec}' in Python, which copies its tensors"
            yield Bottleneck(PYTHON, f"{cause}; written with ir.compute, it would be a kernel and could fuse")
        elif call.is_offloaded and not call.writes_output:
            cause = f"it calls {call.kind} through Python, which copies its results"
            yield Bottleneck(PYTHON, f"{cause}; relaxvm.onnx_op can make the operator a kernel")
        elif call.is_offloaded and traced.bytes_moved < _WORTH_SHARING and not self._program.platform.is_cuda:
            cause = f"it calls {call.kind} through Python, which is slow for so little work"
            yield Bottleneck(PYTHON, f"{cause}; try it without that offload")

    def _in_loops(self, traced: TracedCall) -> Iterator[Bottleneck]:
        info = self._program.debug_info
        outline = info.outlines.get(traced.call.callee)
        if not outline or traced.bytes_moved < _SMALL_BYTES:
            return
        costs = _sampled(outline, [*traced.numbers[:-1], self._threads])
        total = sum(costs[key] for key in ("plain", GATHERS, "lookups", DIVISIONS)) or 1
        moves = " and ".join(info.rearrangements.get(traced.call.callee, ()))
        fused = f"because it reads through the {moves} fused into it" if moves else "because its data is strided"
        apart = "make the rearranged tensor an output (outputs=), so that it is computed once" if moves else ""
        is_alone = info.kernels[traced.call.callee].choice == "generic"
        reorder = "order the model's axes so that the last one stays last" if is_alone or not moves else apart
        if (share := (costs[GATHERS] + costs["lookups"]) / total) >= _LARGE_SHARE:
            cause = f"about {share:.0%} of its work is gathering single elements"
            by_data = "at positions that come from data; look up along an earlier axis, so that each takes a whole row"
            yield Bottleneck(
                GATHERS, f"{cause}, {by_data if costs['lookups'] > costs[GATHERS] else f'{fused}; {reorder}'}"
            )
        if (share := costs[DIVISIONS] / total) >= _LARGE_SHARE:
            cause = f"about {share:.0%} of its work is dividing indices{f', {fused}' if moves else ''}"
            yield Bottleneck(DIVISIONS, f"{cause}; pin its dynamic sizes (shapes=), or {reorder}")
        if (share := costs["active"] / (costs["lanes"] or 1)) < _FEW_LANES and costs["lanes"]:
            advice = "give it a longer last axis or a larger batch, and pin dynamic sizes that are short (shapes=)"
            if info.kernels[traced.call.callee].choice == "forced":
                advice = "its template or config was forced, so try the default"
            yield Bottleneck(IDLE_LANES, f"its arithmetic uses only about {share:.0%} of the vectors' lanes; {advice}")

    def _in_sharing(self, traced: TracedCall) -> Iterator[Bottleneck]:
        info = self._program.debug_info.kernels.get(traced.call.callee, KernelInfo())
        items = self.items(traced)
        if not items or max(traced.bytes_moved, debug_info.evaluate(info.flops, traced.numbers)) < _WORTH_SHARING:
            return
        if self._program.platform.is_cuda:
            if items < _FEW_BUSY * PROCESSORS:
                cause = f"its {items} blocks leave most of a large GPU's processors idle"
                yield Bottleneck(FEW_ITEMS, f"{cause}; use a larger batch")
        elif items < _FEW_BUSY * self._threads * -(-items // self._threads):
            cause = f"its work comes in {items} piece{'s' * (items > 1)} for {self._threads} threads"
            yield Bottleneck(FEW_ITEMS, f"{cause}; compile with threads={self._threads}, or use a larger batch")


def _sampled(outline: Sequence[Any], sizes: Sequence[int]) -> Counter[str]:
    """Estimates a call's costs by following one iteration of each loop, drawn at random, a few times over."""
    costs: Any = Counter()
    draw, numbers = random.Random(0), defaultdict[int, int](lambda: 1, enumerate(sizes))

    def value(formula: debug_info.Formula) -> int:
        return debug_info.evaluate(formula, numbers)

    def follow(entries: Sequence[Any], weight: float) -> None:
        for entry in entries:
            match entry:
                case ["let", (_, symbol), formula]:
                    numbers[symbol] = value(formula)
                case ["for", (_, symbol), start, stop, body] if trips := range(value(start), value(stop)):
                    numbers[symbol] = draw.choice(trips)
                    follow(body, weight * len(trips))
                case ["if", condition, body] if condition is None or value(condition) > 0:
                    follow(body, weight / 2 if condition is None else weight)
                case ["run", width, active, arithmetic, loads, gathers, lookups, divisions]:
                    costs["plain"] += weight * (arithmetic + loads)
                    costs["lanes"] += weight * arithmetic * width
                    costs["active"] += weight * arithmetic * min(value(active), width)
                    costs[GATHERS] += weight * gathers * _GATHERED_LANE_COST * width
                    costs["lookups"] += weight * lookups * _GATHERED_LANE_COST * width
                    costs[DIVISIONS] += weight * divisions * _DIVISION_COST

    for _ in range(_SAMPLES):
        follow(outline, 1)
    return Counter(costs)
