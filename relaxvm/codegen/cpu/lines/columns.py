"""A block of neighbouring lines at a time, with vectors across them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import TypeVar

from relaxvm.codegen.cpu.builder import INTERLEAVE, CpuBuilder
from relaxvm.codegen.cpu.lines.line import Line, Lines, Term, combined, cycles, is_small
from relaxvm.codegen.cpu.planes import fill_plane
from relaxvm.codegen.kernels.workload import Element
from relaxvm.codegen.tir.nodes import Buffer, Horizontal, Lane, Load, Prefetch, Shuffle, Var
from relaxvm.ir import dims, scalar
from relaxvm.ir.dims import Dim, Shape, Symbol
from relaxvm.ir.opcodes import Opcode
from relaxvm.ir.scalar import Expr

E = TypeVar("E", bound=Expr)

_MOST_PLANES = 16  # for one item
_SHORT_LINE = 8  # elements, which are all combined in one expression
_PREFETCH_DISTANCE = 256  # elements
_BLOCK_ELEMENTS, _WIDEST_BLOCK, _WIDEST_STREAM = 1 << 13, 1 << 10, 1 << 12


class Columns(Line):
    """Each pass streams through the block's part of every row. What it finds for each line waits in scratch."""

    def __init__(self, k: CpuBuilder, lines: Lines, outer: Sequence[Dim], first: Dim, most: Dim) -> None:
        self._count = k.let("columns", dims.clamp(lines.shape[-1] - first, 0, most))
        self._column = Symbol("column", self._count)
        super().__init__(k, lines, (*outer, first + self._column))
        self._pitch = dims.minimum(most, dims.round_up(lines.shape[-1], self.lanes))

    @cached_property
    def _copy(self) -> Buffer:
        return self.k.scratch("columns", self.dtype, self.length * self._pitch)

    @contextmanager
    def in_order(self) -> Iterator[tuple[Term, Callable[[Shape, Expr], Element]]]:
        if not self.lines.needs_copy:
            yield self.read, partial(self.lines.finish, self.index)
        else:
            with super().in_order() as ends:
                yield ends

    @classmethod
    @contextmanager
    def each(cls, k: CpuBuilder, lines: Lines) -> Iterator[Line]:
        lanes = k.cpu.lanes("float32")  # a block is whole vectors of any type, since the epilogue may change it
        narrowest = _WIDEST_BLOCK // (16 if lines.needs_copy else 4)
        fitting = _BLOCK_ELEMENTS // lanes // dims.maximum(lines.length, 1)
        most = dims.clamp(fitting, narrowest // lanes, _WIDEST_BLOCK // lanes) * lanes
        *outer_shape, count = lines.shape
        if lines.is_running and not lines.needs_copy:  # writing a short piece of each row in turn is slow
            share = dims.product(lines.shape) // (max(k.cpu.threads, 2) * lanes)
            most = dims.clamp(share, narrowest // lanes, _WIDEST_STREAM // lanes) * lanes
        with k.parallel([*outer_shape, dims.ceildiv(count, most)], cycles(lines)) as (*outer, block):
            yield cls(k, lines, outer, k.let("first", block * most), most)

    def copy(self, position: Shape) -> Load:
        return self._copy[position[0] * self._pitch + self._column]

    def load(self) -> None:
        self._fill(self.length, lambda at: Element(self.copy((at,)), self.read((at,))))

    def var(self, name: str, value: Expr) -> Var | Load:
        place = self.k.scratch(name, value.dtype, self._pitch)[self._column]
        self.assign((place, value))
        return place

    def assign(self, *pairs: tuple[Var | Load, Expr]) -> None:
        k, whole = self.k, Lane(self.lanes)
        for at, lane in k.vectors(self._count, self.lanes, like=self.lines.shape[-1]):
            values: dict[Expr, Expr] = {}
            for _, value in pairs:
                if value not in values:
                    known = {old: new for old, new in values.items() if self._column in old.symbols}
                    values[value] = k.var("value", scalar.substitute(value, {self._column: at}, known), whole)
            for place, value in pairs:
                assert isinstance(place, Load)
                # Scratch has room for whole vectors, since a load must wait for a masked store to retire.
                is_scratch = place.buffer in k.kernel.scratch
                column = at - lane + whole if is_scratch else at
                k.assign(scalar.substitute(place, {self._column: column}), values[value])
                if not is_scratch:  # stores that miss the cache wait one by one, if others come between them
                    k.add(Prefetch(scalar.substitute(place, {self._column: at - lane + _PREFETCH_DISTANCE})))

    def reduce(self, combiner: Opcode, term: Term, keep: bool = False) -> Expr:
        k, (*outer_extents, extent) = self.k, self.lines.extents
        total_type = "float64" if self.is_long_sum(combiner) else self.dtype
        total = self.var("total", scalar.identity(combiner, total_type))

        def add(positions: Sequence[Shape]) -> None:
            terms = [term(position) for position in positions]
            subtotal = scalar.cast(combined(combiner, terms), total_type)
            kept = zip(map(self.copy, positions), terms, strict=True) if keep else ()
            self.assign(*kept, (total, scalar.apply(combiner, total, subtotal)))

        unroll = INTERLEAVE if is_small(term(tuple(Symbol("j", size) for size in self.lines.extents))) else 1
        if isinstance(extent, int) and 0 < extent <= (_SHORT_LINE if unroll > 1 else 1):
            unroll = extent
        for outer in k.grid("r", outer_extents):
            for group in k.range("j", extent // unroll):
                add([(*outer, group * unroll + number) for number in range(unroll)])
            for position in k.range("j", extent, start=extent // unroll * unroll):
                add([(*outer, position)])
        return scalar.cast(total, self.dtype)

    def write(self, value: Callable[[Expr], Expr]) -> None:
        self._fill(self.length, lambda at: self.lines.finish(self.index, (at,), value(self.copy((at,)))))

    def write_total(self, value: Expr) -> None:
        self._fill(1, lambda _: self.lines.finish(self.index, (0,) * len(self.lines.extents), value))

    def _fill(self, length: Dim, element: Callable[[Dim], Element]) -> None:
        def at(position: Dim, column: Dim) -> Element:
            return Element(*scalar.substitute(element(position), {self._column: column}))

        if length != 1 and element(probe := Symbol("j", length)).destination.stride(probe) == 1:
            fill_plane(self.k, self._count, length, lambda column, position: at(position, column))
        else:
            fill_plane(self.k, length, self._count, at, like=self.lines.shape[-1])


class NarrowColumns(Columns):
    """So few that a vector holds several positions of each. The copy is dense, and totals are repeated to match."""

    def __init__(self, k: CpuBuilder, lines: Lines, outer: Sequence[Dim], first: Dim, most: Dim) -> None:
        super().__init__(k, lines, outer, 0, most)
        count = lines.shape[-1]
        assert isinstance(count, int)
        self._pitch, self._width, self._height = count, count, self.lanes // count

    def var(self, name: str, value: Expr) -> Load:
        buffer, lane = self.k.scratch(name, value.dtype, self.lanes), Lane(self.lanes)
        self.k.assign(buffer[lane], scalar.substitute(value, {self._column: lane}))
        return buffer[self._column]

    def reduce(self, combiner: Opcode, term: Term, keep: bool = False) -> Expr:
        k, lanes, whole = self.k, self.lanes, Lane(self.lanes)
        total_type = "float64" if self.is_long_sum(combiner) else self.dtype
        totals = k.var("totals", scalar.identity(combiner, total_type), whole)

        def add(positions: Sequence[Dim], height: Dim) -> None:
            lane = {self._column: Lane(lanes, height * self._width)}
            terms = [k.var("term", scalar.substitute(term((at,)), lane), lane[self._column]) for at in positions]
            for at, value in zip(positions, terms, strict=True) if keep else ():
                k.assign(scalar.substitute(self.copy((at,)), lane), value)
            k.assign(totals, scalar.apply(combiner, totals, scalar.cast(combined(combiner, terms), total_type)))

        step = INTERLEAVE * self._height
        for group in k.range("j", self.length // step):
            add([group * step + number * self._height for number in range(INTERLEAVE)], self._height)
        for part in k.range("j", dims.ceildiv(self.length, self._height), start=self.length // step * INTERLEAVE):
            add([part * self._height], k.let("height", dims.clamp(self.length - part * self._height, 0, self._height)))
        picks = ([row * self._width + at % self._width for at in range(lanes)] for row in range(self._height))
        repeated = [k.var("repeated", Shuffle(total_type, totals, totals, tuple(each)), whole) for each in picks]
        return self.var("total", scalar.cast(combined(combiner, repeated), self.dtype))


class ColumnVector(Columns):
    """They fit one vector, so what is found for each line stays in a register. There is no copy."""

    def var(self, name: str, value: Expr) -> Var:
        return self.k.var(name, self._in_lanes(value), Lane(self.lanes))

    def assign(self, *pairs: tuple[Var | Load, Expr]) -> None:
        values = {value: self.var("value", value) for value in dict.fromkeys(value for _, value in pairs)}
        for place, value in pairs:
            self.k.assign(self._in_lanes(place), values[value])

    def write_total(self, value: Expr) -> None:
        self.assign(self.lines.finish(self.index, (0,) * len(self.lines.extents), value))

    def _in_lanes(self, value: E) -> E:
        return scalar.substitute(value, {self._column: self._lane})

    @cached_property
    def _lane(self) -> Lane:
        return Lane(self.lanes, dims.minimum(self._count, self.lanes))


class ShortColumns(ColumnVector):
    """One whole vector of them after another, of which the last overlaps. An item takes several small planes."""

    @cached_property
    def _lane(self) -> Lane:
        return Lane(self.lanes)

    def is_long_sum(self, combiner: Opcode) -> bool:
        return False

    @classmethod
    @contextmanager
    def each(cls, k: CpuBuilder, lines: Lines) -> Iterator[Line]:
        (*outer_shape, planes, count), lanes = (1, *lines.shape), k.cpu.lanes(lines.dtype)
        size = dims.maximum(lines.length * dims.minimum(count, _WIDEST_BLOCK), 1)
        together = dims.clamp(_BLOCK_ELEMENTS // 4 // size, 1, _MOST_PLANES) if planes != 1 else 1
        grid = [*outer_shape, dims.ceildiv(planes, together), dims.ceildiv(count, _WIDEST_BLOCK)]
        with k.parallel(grid, cycles(lines)) as (*outer, group, block):
            top, left = k.let("top", group * together), block * _WIDEST_BLOCK
            height = k.let("planes", dims.clamp(planes - top, 1, together))
            vectors = k.let("vectors", dims.ceildiv(dims.clamp(count - left, 1, _WIDEST_BLOCK), lanes))
            for plane, vector in k.grid("v", [height, vectors]):
                first = k.let("first", dims.clamp(count - lanes, 0, left + vector * lanes))
                yield cls(k, lines, (*outer, top + plane)[1:], first, lanes)


class ShortRows(Columns):
    """A reduction takes vectors along a few lines at once, which share its loops. The epilogue goes across them."""

    def reduce(self, combiner: Opcode, term: Term, keep: bool = False) -> Expr:
        k, totals = self.k, self.k.scratch("totals", self.dtype, self._pitch)
        together = INTERLEAVE if is_small(term((Symbol("j", self.length),))) else 1
        for group in k.range("lines", dims.ceildiv(self._count, together)):
            # Past the end, the last line is done again.
            lines = [k.let("line", dims.clamp(self._count - 1, 0, group * together + at)) for at in range(together)]
            subtotals = [k.var("subtotals", scalar.identity(combiner, self.dtype), Lane(self.lanes)) for _ in lines]
            for position, lane in k.vectors(self.length, self.lanes):
                for line, subtotal in zip(lines, subtotals, strict=True):
                    value = k.var("term", scalar.substitute(term((position,)), {self._column: line}), lane)
                    k.assign(subtotal, scalar.apply(combiner, subtotal, value))
            for line, subtotal in zip(lines, subtotals, strict=True):
                k.assign(totals[line], Horizontal(self.dtype, combiner, subtotal))
        return totals[self._column]
