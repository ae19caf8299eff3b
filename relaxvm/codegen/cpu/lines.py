"""The lines of elements that a reduction, a normalization or a running sum combines, and the ways to vectorize them.

A `Row` is one line, with vectors along it. `Columns` are a block of neighbouring lines, with vectors across them.
A `ColumnVector` is as many as fit a vector. `NarrowColumns` are so few that a vector holds several positions of each.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import TypeVar

from relaxvm import dtypes
from relaxvm.codegen.cpu.builder import INTERLEAVE, CpuBuilder
from relaxvm.codegen.cpu.isa import Cpu
from relaxvm.codegen.cpu.planes import fill_plane
from relaxvm.codegen.kernels.loop_nest import Axes, load_strides
from relaxvm.codegen.kernels.workload import Element, Workload
from relaxvm.codegen.tir import long_sums
from relaxvm.codegen.tir.nodes import Buffer, Horizontal, Lane, Load, Shuffle, Var
from relaxvm.ir import dims, ops, scalar
from relaxvm.ir.axes import permuted
from relaxvm.ir.dims import Dim, Shape, Symbol
from relaxvm.ir.opcodes import Opcode
from relaxvm.ir.ops.reduction import reduced_index
from relaxvm.ir.scalar import Expr

Term = Callable[[Shape], Expr]  # of a position along a line

E = TypeVar("E", bound=Expr)

_SMALL_TERM = 16  # expressions; a larger one has work enough to hide the latency of the sum
_SHORT_LINE = 8  # elements, which are all combined in one expression
_HORIZONTAL_COST = 8  # of combining a vector's lanes, in loads
_SHORT_ROWS_PER_ITEM, _SHORT_RUNS_PER_PIECE = 16, 256
_LEAST_ITEM = 512  # elements
_BLOCK_ELEMENTS, _WIDEST_BLOCK, _WIDEST_STREAM = 1 << 13, 1 << 10, 1 << 12


class Lines:
    """The anchor's operand and epilogue, as functions of which line and of the position along it."""

    def __init__(self, workload: Workload) -> None:
        node = workload.anchor
        assert node is not None
        x, self.is_reduction = workload.operand(node.inputs[0]), node.op is ops.REDUCE
        axes = node.attrs["axes"] if self.is_reduction else (node.attrs.get("axis", len(x.shape) - 1),)
        self.attrs, self.dtype = node.attrs, dtypes.compute_type(x.dtype)
        self._hole = Buffer("result", self.dtype, 1)[Symbol("hole")]  # stands for the anchor's result

        def trace(line: Shape, position: Shape) -> tuple[Expr, ...]:
            index = reduced_index(line, axes, position)
            return x[index], *workload.finish(line if self.is_reduction else index, self._hole)

        kept = reduced_index(x.shape, axes, (1,) * len(axes))
        probe = tuple(Symbol("i", size) if size != 1 else 0 for size in kept)
        self._along = Axes(permuted(x.shape, axes), partial(trace, probe), may_split=self.is_reduction)
        self._across = Axes(kept, lambda line: trace(line, self._along.index))
        self.extents, self.shape = self._along.shape or (1,), self._across.shape or (1,)
        self.length = dims.product(self.extents)
        self.is_running = node.op is ops.CUMSUM
        self.needs_copy = not self.is_reduction and not (self.is_running and self._streams_across())

    def read(self, line: Shape, position: Shape) -> Expr:
        return scalar.substitute(self._across.traced[0], self._values(line, position))

    def finish(self, line: Shape, position: Shape, result: Expr) -> Element:
        values = self._values(line, position) | dict.fromkeys(self._hole.symbols, 0)
        destination, value = scalar.substitute(self._across.traced[1:], values, {self._hole: result})
        assert isinstance(destination, Load)
        return Element(destination, value)

    def _values(self, line: Shape, position: Shape) -> dict[Symbol, Dim]:
        return self._across.values(line[: len(self._across.shape)]) | self._along.values(
            position[: len(self._along.shape)]
        )

    def _load_costs(self, cpu: Cpu) -> tuple[int, int]:
        """How many loads it takes to fill a vector along a line, and across lines."""
        line, position = self._probes()
        sample, lanes = self.read(line, position), cpu.lanes(self.dtype)

        def cost(stride: Dim | None) -> int:
            is_shuffled = isinstance(stride, int) and abs(stride) <= cpu.longest_shuffled_stride(lanes)
            return abs(dims.estimate(stride or 1)) if is_shuffled else 2 * lanes

        along, across = (max(map(cost, load_strides(sample, index[-1])), default=1) for index in (position, line))
        return along, across

    def is_contiguous(self) -> bool:
        """Whether a line's elements are adjacent in the operand."""
        line, position = self._probes()
        return load_strides(self.read(line, position), position[-1]) - {0} == {1}

    def _streams_across(self) -> bool:
        """Whether neighbouring lines are adjacent in the operand and in the result."""
        line, position = self._probes()
        roots = self.read(line, position), *self.finish(line, position, scalar.Const(self.dtype, 0))
        return all(load_strides(root, line[-1]) <= {0, 1} for root in roots)

    def suits_columns(self, cpu: Cpu) -> bool:
        lanes, (along, across) = cpu.lanes(self.dtype), self._load_costs(cpu)
        length, count = (max(dims.estimate(size, 256), 1) for size in (self.extents[-1], self.shape[-1]))
        return length * across * -(-count // lanes) / count < -(-length // lanes) * along + _HORIZONTAL_COST

    def _probes(self) -> tuple[tuple[Symbol, ...], ...]:
        return tuple(tuple(Symbol("i", size) for size in shape) for shape in (self.shape, self.extents))


class Line(ABC):
    """What the templates are written in. An expression has a value for each line, whether there is one or a block."""

    def __init__(self, k: CpuBuilder, lines: Lines, index: Shape) -> None:
        self.k, self.lines, self.index = k, lines, index
        self.attrs, self.dtype, self.length = lines.attrs, lines.dtype, lines.length
        self.lanes = k.cpu.lanes(self.dtype)

    def read(self, position: Shape) -> Expr:
        return self.lines.read(self.index, position)

    @abstractmethod
    def copy(self, position: Shape) -> Load:
        """In a scratch copy of the line, which keeps whatever was fused in from being recomputed."""

    @abstractmethod
    def load(self) -> None:
        """Fills the copy."""

    @abstractmethod
    def var(self, name: str, value: Expr) -> Var | Load: ...

    @abstractmethod
    def assign(self, *pairs: tuple[Var | Load, Expr]) -> None:
        """Evaluates all the values, and then stores them."""

    @abstractmethod
    def reduce(self, combiner: Opcode, term: Term, keep: bool = False) -> Expr:
        """With `keep`, the terms are also stored in the copy."""

    def load_and_reduce(self, combiner: Opcode) -> Expr:
        self.load()
        return self.reduce(combiner, self.copy)

    @contextmanager
    def in_order(self) -> Iterator[tuple[Term, Callable[[Shape, Expr], Element]]]:
        """Yields what reads each element and where its result goes, for a pass that takes them one after another."""
        self.load()
        yield self.copy, lambda position, value: Element(self.copy(position), value)
        self.write(lambda x: x)

    @abstractmethod
    def write(self, value: Callable[[Expr], Expr]) -> None:
        """Applies the epilogue to a function of each element of the copy."""

    @abstractmethod
    def write_total(self, value: Expr) -> None:
        """Applies the epilogue to a reduction's result."""


class Row(Line):
    @cached_property
    def _copy(self) -> Buffer:
        return self.k.scratch("row", self.dtype, self.length)

    @classmethod
    @contextmanager
    def each(cls, k: CpuBuilder, lines: Lines) -> Iterator[Line]:
        *outer_shape, count = lines.shape
        # Locating an item takes as long as a short line does.
        together = (
            dims.clamp(_LEAST_ITEM // dims.maximum(lines.length, 1), 1, _SHORT_ROWS_PER_ITEM) if count != 1 else 1
        )
        with k.parallel([*outer_shape, dims.ceildiv(count, together)], _cycles(lines)) as (*outer, block):
            size = 1 if together == 1 else k.let("rows", dims.clamp(count - block * together, 1, together))
            for row in k.range("row", size):
                yield cls(k, lines, (*outer, block * together + row))

    def copy(self, position: Shape) -> Load:
        return self._copy[position[0]]

    def load(self) -> None:
        for position in self._vectors():
            self.k.assign(self.copy(position), self.read(position))

    def load_and_reduce(self, combiner: Opcode) -> Expr:
        return self.reduce(combiner, self.read, keep=True)

    def _vectors(self) -> Iterator[Shape]:
        return iter([(0,)]) if self.length == 1 else ((at,) for at, _ in self.k.vectors(self.length, self.lanes))

    def var(self, name: str, value: Expr) -> Var:
        return self.k.var(name, value)

    def assign(self, *pairs: tuple[Var | Load, Expr]) -> None:
        values = {value: self.k.var("value", value) for value in dict.fromkeys(value for _, value in pairs)}
        for place, value in pairs:
            self.k.assign(place, values[value])

    def reduce(self, combiner: Opcode, term: Term, keep: bool = False) -> Expr:
        k, (*outer_extents, extent) = self.k, self.lines.extents

        def reduce_part(outer: Sequence[Dim], start: Dim, length: Dim, like: Dim | None) -> Var:
            copy = (lambda at: self.copy((start + at,))) if keep else None
            return reduce_along(k, combiner, self.dtype, length, lambda at: term((*outer, start + at)), like, copy)

        is_split = long_sums.may_be_long(combiner, self.dtype, extent)
        if not is_split and not outer_extents:
            return reduce_part((), 0, extent, None)
        if dims.upper(extent) <= 4 * self.lanes:
            return self._reduce_short_runs(combiner, term)
        size = long_sums.PIECE * self.lanes
        pieces = [*outer_extents, dims.ceildiv(extent, size) if is_split else 1]
        # One scalar addition for each piece costs no more in float64.
        is_wide = outer_extents and long_sums.may_be_long(combiner, self.dtype, dims.product(pieces))
        total = k.var("total", scalar.identity(combiner, "float64" if is_wide else self.dtype))
        for *outer, piece in k.grid("piece", pieces):
            length = k.let("length", dims.minimum(size, extent - piece * size)) if is_split else extent
            subtotal = scalar.cast(reduce_part(outer, piece * size, length, extent), total.dtype)
            k.assign(total, scalar.apply(combiner, total, subtotal))
        return scalar.cast(total, self.dtype)

    def _reduce_short_runs(self, combiner: Opcode, term: Term) -> Expr:
        """Many runs share one vector of subtotals, since combining its lanes takes longer than a run."""
        k, (*outer_extents, runs, extent) = self.k, self.lines.extents
        is_wide = long_sums.may_be_long(combiner, self.dtype, self.length)
        total = k.var("total", scalar.identity(combiner, "float64" if is_wide else self.dtype))
        for *outer, piece in k.grid("piece", [*outer_extents, dims.ceildiv(runs, _SHORT_RUNS_PER_PIECE)]):
            subtotals = k.var("subtotals", scalar.identity(combiner, self.dtype), Lane(self.lanes))
            first = piece * _SHORT_RUNS_PER_PIECE
            for run in k.range("run", dims.minimum(runs, first + _SHORT_RUNS_PER_PIECE), start=first):
                for at, lane in k.vectors(extent, self.lanes):
                    k.assign(subtotals, scalar.apply(combiner, subtotals, k.var("term", term((*outer, run, at)), lane)))
            subtotal = scalar.cast(Horizontal(self.dtype, combiner, subtotals), total.dtype)
            k.assign(total, scalar.apply(combiner, total, subtotal))
        return scalar.cast(total, self.dtype)

    def write(self, value: Callable[[Expr], Expr]) -> None:
        for position in self._vectors():
            self.k.assign(*self.lines.finish(self.index, position, value(self.copy(position))))

    def write_total(self, value: Expr) -> None:
        self.k.assign(*self.lines.finish(self.index, (0,) * len(self.lines.extents), value))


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
        with k.parallel([*outer_shape, dims.ceildiv(count, most)], _cycles(lines)) as (*outer, block):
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
                column = at - lane + whole if place.buffer in k.kernel.scratch else at
                k.assign(scalar.substitute(place, {self._column: column}), values[value])

    def reduce(self, combiner: Opcode, term: Term, keep: bool = False) -> Expr:
        k, (*outer_extents, extent) = self.k, self.lines.extents
        total_type = "float64" if long_sums.may_be_long(combiner, self.dtype, self.length) else self.dtype
        total = self.var("total", scalar.identity(combiner, total_type))

        def add(positions: Sequence[Shape]) -> None:
            terms = [term(position) for position in positions]
            subtotal = scalar.cast(combined(combiner, terms), total_type)
            kept = zip(map(self.copy, positions), terms, strict=True) if keep else ()
            self.assign(*kept, (total, scalar.apply(combiner, total, subtotal)))

        unroll = INTERLEAVE if _is_small(term(tuple(Symbol("j", size) for size in self.lines.extents))) else 1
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
    """The copy is dense, and what is found for each line is repeated for each position in a vector."""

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
        total_type = "float64" if long_sums.may_be_long(combiner, self.dtype, self.length) else self.dtype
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


def _cycles(lines: Lines) -> Dim:
    size = dims.product(lines.shape) * lines.length
    return size // 2 if lines.is_reduction else size


def _is_small(term: Expr) -> bool:
    return len([*scalar.walk(term)]) <= _SMALL_TERM


def combined(combiner: Opcode, terms: Sequence[Expr]) -> Expr:
    """As a tree, whose latency is less than a chain's."""
    while len(terms) > 1:
        terms = [*terms[2:], scalar.apply(combiner, *terms[:2])]
    return terms[0]


def reduce_along(
    k: CpuBuilder,
    combiner: Opcode,
    dtype: str,
    length: Dim,
    term: Callable[[Dim], Expr],
    like: Dim | None = None,
    keep: Callable[[Dim], Load] | None = None,
) -> Var:
    """`keep` is where to store each term too."""
    lanes, unroll = k.cpu.lanes(dtype), INTERLEAVE if _is_small(term(Symbol("j", length))) else 1
    subtotals = k.var("subtotals", scalar.identity(combiner, dtype), Lane(lanes))
    for positions, lane in k.vector_groups(length, lanes, like=like, unroll=unroll):
        # Held in vectors even if they are the same in every lane, so that the tail's mask applies.
        terms = [k.var("term", term(position), lane) for position in positions]
        for position, value in zip(positions, terms, strict=True):
            if keep:
                k.assign(keep(position), value)
        k.assign(subtotals, scalar.apply(combiner, subtotals, combined(combiner, terms)))
    return k.var("total", Horizontal(dtype, combiner, subtotals))
