"""A kernel's outline: its loops, and what each block of statements costs. `explain` finds bottlenecks from it.

`DebugInfo.outlines` has the format.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from relaxvm.codegen.cpu.isa import Cpu
from relaxvm.codegen.kernels.debug_info import formula
from relaxvm.codegen.kernels.loop_nest import divisions_in, stride_if_not_broadcast
from relaxvm.codegen.tir.nodes import (
    THREADS,
    TILE_SIDE,
    Assign,
    DoWhile,
    For,
    If,
    Kernel,
    Lane,
    Let,
    Load,
    TileDot,
    Var,
)
from relaxvm.ir import dims
from relaxvm.ir.dims import Dim, Symbol
from relaxvm.ir.opcodes import Opcode
from relaxvm.ir.scalar import Const, Expr, Guard, IndexValue, Lookup, Op, Reduce

_ARITHMETIC, _LOADS, _GATHERS, _LOOKUPS, _DIVISIONS = range(5)
_OUTSIDE_GUARD = 0.25  # how often that side is assumed to run


def outline(kernel: Kernel, cpu: Cpu) -> list[Any]:
    return _Outliner(kernel, cpu).block(kernel.body, None)


class _Outliner:
    def __init__(self, kernel: Kernel, cpu: Cpu) -> None:
        self._cpu = cpu
        self._symbols = [*kernel.dims, THREADS]
        self._needed: set[Symbol] = set()
        self._divisions: set[Dim] = set()  # each is computed once

    def _formula(self, dim: Dim) -> Any:
        symbols = dims.symbols_of([dim])
        self._symbols += dims.in_order(symbols.difference(self._symbols))
        self._needed |= symbols
        return formula(dim, self._symbols)

    def block(self, statements: Sequence[Any], counter: Symbol | None) -> list[Any]:
        """It goes backwards, so as to leave out each index that no loop's bounds depend on."""
        entries, costs = list[Any](), defaultdict[tuple[int, Dim], list[float]](lambda: [0] * 5)
        lanes = self._cpu.lanes("float32")
        for item in statements:
            if isinstance(item, Assign):
                self._count(item, counter, costs)
            elif isinstance(item, TileDot):
                costs[lanes, lanes][_ARITHMETIC] += TILE_SIDE
            elif isinstance(item, Let) and not isinstance(item.value, Expr) and counter:
                costs[lanes, 1][_DIVISIONS] += self._divided(item.value, counter, None)
        for (width, active), counts in costs.items():
            entries += (
                [["run", width, self._formula(active), *(round(count, 2) for count in counts)]] if any(counts) else []
            )
        for item in reversed(statements):
            if isinstance(item, For) and (body := self.block(item.body, item.symbol)):
                entries.append(["for", *map(self._formula, (item.symbol, item.start, item.stop)), body])
            elif isinstance(item, If | DoWhile) and (body := self.block(item.body, counter)):
                value = _positive_when(item.condition) if isinstance(item, If) else 1
                entries.append(["if", None if value is None else self._formula(value), body])
            elif isinstance(item, Let) and item.symbol in self._needed and not isinstance(item.value, Expr):
                entries.append(["let", self._formula(item.symbol), self._formula(item.value)])
        return entries[::-1]

    def _count(self, statement: Assign, counter: Symbol | None, costs: dict[tuple[int, Dim], list[float]]) -> None:
        place, value = statement.destination, statement.value
        own = [item for item in place.symbols | value.symbols if isinstance(item, Lane)]
        lane = min(own, key=lambda item: (item.active == item.width, item.order), default=None)
        full = self._cpu.lanes(value.dtype)
        counts = costs[(max(lane.width, full), lane.active) if lane else (full, 1)]
        counts[_ARITHMETIC] += isinstance(place, Load)
        pending: list[tuple[Expr, float]] = [(place, 1), (value, 1)]
        seen, looked_up = set[Expr](), set[Symbol]()
        while pending:
            expr, weight = pending.pop()
            if isinstance(expr, Var | Const) or expr in seen:
                continue
            seen.add(expr)
            if isinstance(expr, Load):
                counts[_LOADS] += weight
                counts[_DIVISIONS] += weight * self._divided(expr.offset, counter, lane)
                if not looked_up.isdisjoint(expr.symbols):
                    counts[_LOOKUPS] += weight
                elif lane in expr.symbols and lane and self._is_gathered(expr, lane):
                    counts[_GATHERS] += weight
            elif isinstance(expr, Guard):
                pending += [(expr.outside, weight * _OUTSIDE_GUARD), (expr.inside, weight)]
            else:
                if isinstance(expr, Lookup) and lane in expr.position.symbols:
                    looked_up.add(expr.symbol)
                weight *= dims.estimate(expr.extent) if isinstance(expr, Reduce) else 1
                counts[_ARITHMETIC] += weight
                pending += [(child, weight) for child in expr.children()]

    def _is_gathered(self, load: Load, lane: Lane) -> bool:
        """As the emitter decides: lanes at small fixed distances are loaded in a few pieces and shuffled."""
        most = self._cpu.longest_shuffled_stride(lane.width)
        if (stride := stride_if_not_broadcast(load, lane)) is not None:
            return not isinstance(stride, int) or abs(stride) * dims.upper(lane) >= most * lane.width
        terms = [(n, atoms) for atoms, n in dims.terms(load.offset).items() if lane in dims.symbols_of(atoms)]
        pattern = sum(factor * dims.product(atoms) for factor, atoms in terms)
        return dims.symbols_of([pattern]) != {lane} or dims.upper(pattern) - dims.lower(pattern) > most * lane.width

    def _divided(self, index: Dim, counter: Symbol | None, lane: Lane | None) -> int:
        """How many scalar divisions it adds to each iteration. One by a constant is a multiplication."""
        count = 0
        for division in divisions_in(index):
            if division not in self._divisions:
                self._divisions.add(division)
                if lane in division.symbols and lane and len(division.symbols) > 1:
                    count += lane.width // 4
                elif counter in division.symbols and not isinstance(division.args[1], int):
                    count += 1
        return count


def _positive_when(condition: Expr) -> Dim | None:
    match condition:
        case Op(opcode=Opcode.LESS, args=(Const(value=0), IndexValue(dim=dim))):
            return dim
    return None
