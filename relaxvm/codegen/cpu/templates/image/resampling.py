"""Resampling. Input rows are blended into scratch first, so only the pass along a row has to pick among lanes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from relaxvm import dtypes
from relaxvm.codegen.cpu.builder import INTERLEAVE, CpuBuilder
from relaxvm.codegen.cpu.isa import Cpu
from relaxvm.codegen.kernels.template import Template
from relaxvm.codegen.kernels.workload import Workload
from relaxvm.codegen.tir.nodes import Buffer, Horizontal, Lane, Permute, Shuffle
from relaxvm.ir import dims, ops, scalar
from relaxvm.ir.axes import replaced
from relaxvm.ir.dims import Dim, Shape
from relaxvm.ir.graph import Node
from relaxvm.ir.opcodes import Opcode
from relaxvm.ir.ops.image.resampling import Filter, filters_of, tap_source, weighted
from relaxvm.ir.scalar import Expr, Reader

Vectors = Callable[[Dim], Sequence[Expr]]  # loads one from each of a few lines, at the same position

_ROWS_PER_ITEM = 16
_ELEMENTS_PER_ITEM = 1024  # of a row


def resample(k: CpuBuilder, workload: Workload) -> None:
    plan = _Resampling(k, workload)
    if dims.estimate(plan.run) < max(plan.lanes if plan.horizontal.weights is None else plan.lanes // 2, 4):
        plan.by_permutes()
    elif plan.vertical:
        plan.by_pixels()
    else:
        plan.by_rows()


def _sum_over_taps(
    k: CpuBuilder, along: Filter[Reader], lane: Lane, count: int, tap_at: Callable[[Dim], tuple[Sequence[Expr], Expr]]
) -> Sequence[Expr]:
    """`count` vectors. `tap_at` gives each one's pixel for a tap, and their weight."""
    assert along.weights is not None
    totals = [k.var("total", scalar.Const(along.weights.dtype, 0), lane) for _ in range(count)]
    for tap in k.range("tap", along.weights.shape[0]):
        values, weight = tap_at(tap)
        for total, value in zip(totals, values, strict=True):
            k.assign(total, total + weighted(value, weight))
    return totals


class _Resampling:
    """The later of the resized axes is called horizontal. A pixel is the `run` of elements in the axes after it."""

    def __init__(self, k: CpuBuilder, workload: Workload) -> None:
        node = workload.anchor
        assert node is not None
        self.k, self.workload, self.shape = k, workload, node.output.shape
        self.x, *tables = map(workload.operand, node.inputs)
        *others, self.horizontal = sorted(filters_of(tables, node.attrs["axes"]), key=lambda along: along.axis)
        self.vertical, self.axis = others[0] if others else None, self.horizontal.axis
        self.run = dims.product(self.shape[self.axis + 1 :])
        self.result_type = dtypes.compute_type(node.output.dtype)
        self.dtype = self.result_type if dtypes.ITEM_SIZE[self.result_type] >= 4 else "int32"  # of scratch
        self.lanes = k.cpu.lanes(self.dtype)
        self.cycles = (node.output.tensor.size + node.inputs[0].tensor.size) * len(tables) // 4

    def by_rows(self) -> None:
        """One axis with long pixels, which are read in place."""
        k, outputs = self.k, self.shape[self.axis]
        blocks = dims.ceildiv(outputs, _ROWS_PER_ITEM), dims.ceildiv(self.run, _ELEMENTS_PER_ITEM)
        with k.parallel([*self.shape[: self.axis], *blocks], self.cycles) as (*outer, row_block, column_block):
            top, left = row_block * _ROWS_PER_ITEM, column_block * _ELEMENTS_PER_ITEM
            length = k.let("length", dims.minimum(_ELEMENTS_PER_ITEM, self.run - left))
            for output in k.range("y", dims.minimum(top + _ROWS_PER_ITEM, outputs), start=top):
                self._write_pixel((*outer, output), left, length, lambda at, j: self.x[*outer, at, *self._inner(j)])

    def by_pixels(self) -> None:
        """Two axes with long pixels, as in a channels-last image."""
        k = self.k
        line = k.scratch("line", self.dtype, self.x.shape[self.axis] * self.run)
        with k.parallel(self.shape[: self.axis], self.cycles) as row:
            self._blend_rows(row, line, 0)
            for output in k.range("x", self.shape[self.axis]):
                self._write_pixel((*row, output), 0, self.run, lambda at, j: line[at * self.run + j])

    def by_permutes(self) -> None:
        """Short pixels. A vector of outputs picks its lanes from a few adjacent vectors, for several rows at once."""
        k, outer = self.k, self.shape[: self.axis]
        grid, row_axis = (outer, self.vertical.axis) if self.vertical else ((dims.product(outer),), 0)
        rows = grid[row_axis]
        may_be_batch = not self.vertical and not isinstance(rows, int) and rows == outer[0]  # and so probably 1
        together = 1 if may_be_batch else int(max(min(dims.upper(rows), INTERLEAVE), 1))
        pitch = dims.round_up(self.x.shape[self.axis] * self.run, self.lanes) + self.lanes  # room to read past the end
        is_blended = self.vertical is not None and self.vertical.weights is not None
        is_staged = is_blended or not k.cpu.has_masked_loads(self.x.dtype)
        lines, picks = k.scratch("lines", self.dtype, together * pitch * is_staged), _Picks(self)
        with k.parallel(replaced(grid, row_axis, dims.ceildiv(rows, _ROWS_PER_ITEM)), self.cycles) as item:
            top = item[row_axis] * _ROWS_PER_ITEM
            for group in k.range("group", dims.ceildiv(dims.minimum(_ROWS_PER_ITEM, rows - top), together)):

                def row_of(line: Dim, first: Dim = top + group * together) -> Shape:
                    """Past the end, the last row is done again."""
                    row = k.let("y", dims.clamp(rows - 1, 0, first + line))
                    return replaced(item, row_axis, row) if self.vertical else dims.unflatten(row, outer)

                for line in k.range("line", together * is_staged):
                    self._blend_rows(row_of(line), lines, line * pitch)
                outputs = [row_of(line) for line in range(together)]
                if is_staged:
                    self._write_lines(outputs, partial(self._staged, lines, pitch, together), picks)
                else:
                    self._write_lines(outputs, partial(self._in_place, list(map(self._source_row, outputs))), picks)

    def _source_row(self, row: Shape) -> Shape:
        if (along := self.vertical) is None:
            return row
        source = tap_source(along.first[row[along.axis],], 0, self.x.shape[along.axis])
        return replaced(row, along.axis, self.k.index("source", source))

    def _staged(self, lines: Buffer, pitch: Dim, count: int, start: Dim) -> list[Expr]:
        return [lines[line * pitch + start + Lane(self.lanes)] for line in range(count)]

    def _in_place(self, rows: Sequence[Shape], start: Dim) -> list[Expr]:
        tail = self.x.shape[self.axis :]
        inside = Lane(self.lanes, self.k.let("inside", dims.clamp(dims.product(tail) - start, 0, self.lanes)))
        elements = (self.x[*row, *dims.unflatten(start + inside, tail)] for row in rows)
        return [self.k.var("inputs", scalar.cast(element, self.dtype), Lane(self.lanes)) for element in elements]

    def _inner(self, position: Dim) -> Shape:
        return dims.unflatten(position, self.shape[self.axis + 1 :])

    def _blend(
        self, along: Filter[Reader], output: Dim, lane: Lane, places: Sequence[Dim], read: Callable[[Dim, Dim], Expr]
    ) -> Sequence[Expr]:
        """A vector for each place, from `read(input, place)`. All their lanes have the same taps."""
        size, weights = self.x.shape[along.axis], along.weights

        def pixels(tap: Dim) -> list[Expr]:
            source = self.k.index("source", tap_source(along.first[output,], tap, size))
            return [read(source, place) for place in places]

        if weights is None:
            return pixels(0)
        return _sum_over_taps(self.k, along, lane, len(places), lambda tap: (pixels(tap), weights[tap, output]))

    def _blend_rows(self, row: Shape, lines: Buffer, start: Dim) -> None:
        """The vertical pass, for one output row."""
        k, along, tail = self.k, self.vertical, self.x.shape[self.axis :]

        def read(source: Dim, place: Dim) -> Expr:
            return self.x[*(replaced(row, along.axis, source) if along else row), *dims.unflatten(place, tail)]

        for places, lane in k.vector_groups(dims.product(tail), self.lanes, unroll=INTERLEAVE):
            values = self._blend(along, row[along.axis], lane, places, read) if along else [read(0, j) for j in places]
            for place, value in zip(places, values, strict=True):
                k.assign(lines[start + place], value)

    def _write_pixel(self, pixel: Shape, left: Dim, length: Dim, read: Callable[[Dim, Dim], Expr]) -> None:
        for places, lane in self.k.vector_groups(length, self.lanes, like=self.run, unroll=INTERLEAVE):
            values = self._blend(self.horizontal, pixel[-1], lane, [left + place for place in places], read)
            self._store([(*pixel, *self._inner(left + place)) for place in places], values, lane)

    def _write_lines(self, rows: Sequence[Shape], load: Vectors, picks: _Picks) -> None:
        for place, lane in self.k.vectors(self.shape[self.axis] * self.run, self.lanes):
            values = picks.resampled((place - lane) // self.lanes, len(rows), load)
            self._store([(*row, place // self.run, *self._inner(place % self.run)) for row in rows], values, lane)

    def _store(self, indices: Sequence[Shape], values: Sequence[Expr], lane: Lane) -> None:
        pairs = zip(indices, values, strict=True)
        self.k.store_all([self.workload.finish(at, scalar.cast(value, self.result_type)) for at, value in pairs], lane)


class _Picks:
    """For each vector of a row and each tap: the span of the line that it reads, its lanes' places there, and their
    weights. Every thread works these out once."""

    def __init__(self, plan: _Resampling) -> None:
        k, along, lanes, run = plan.k, plan.horizontal, plan.lanes, plan.run
        self.k, self.along, self.lane = k, along, Lane(lanes)
        self.taps, length = along.weights.shape[0] if along.weights else 1, plan.shape[along.axis] * run
        slots = dims.ceildiv(length, lanes) * self.taps
        self.starts, self.spans = k.scratch("starts", "int64", slots), k.scratch("spans", "int32", slots)
        self.places = k.scratch("places", "int32", slots * lanes)
        self.weights = k.scratch("weights", plan.dtype, slots * lanes if along.weights else 0)

        def source(place: Dim, tap: Dim) -> Expr:
            pixel = tap_source(along.first[place // run,], tap, plan.x.shape[along.axis])
            return scalar.cast(pixel, "int64") * scalar.index_value(run) + scalar.index_value(place % run)

        for place, lane in k.vectors(length, lanes):
            for tap in k.range("tap", self.taps):
                slot = (place - lane) // lanes * self.taps + tap
                sources = k.var("sources", source(place - lane, tap), self.lane)  # for the lanes past the end
                k.assign(sources, source(place, tap))
                start = k.var("start", Horizontal("int64", Opcode.MINIMUM, sources))
                places = k.var("places", scalar.cast(sources - start, "int32"), self.lane)
                k.assign(self.starts[slot], start)
                k.assign(self.spans[slot], Horizontal("int32", Opcode.MAXIMUM, places))
                k.assign(self.places[slot * lanes + self.lane], places)
                if along.weights:
                    weights = k.var("weights", scalar.Const(plan.dtype, 0), self.lane)
                    k.assign(weights, along.weights[tap, place // run])
                    k.assign(self.weights[slot * lanes + self.lane], weights)

    def resampled(self, vector: Dim, lines: int, load: Vectors) -> Sequence[Expr]:
        """One vector of outputs, from each of the lines."""
        if self.along.weights is None:
            return self._picked(vector, load)

        def tap_at(tap: Dim) -> tuple[Sequence[Expr], Expr]:
            slot = vector * self.taps + tap
            return self._picked(slot, load), self.weights[slot * self.lane.width + self.lane]

        return _sum_over_taps(self.k, self.along, self.lane, lines, tap_at)

    def _picked(self, slot: Dim, load: Vectors) -> Sequence[Expr]:
        k, lane, width = self.k, self.lane, self.lane.width
        start, places = k.index("start", self.starts[slot]), k.var("places", self.places[slot * width + lane], lane)

        values = [k.var("picked", Permute(vector.dtype, vector, places), lane) for vector in load(start)]
        for further in k.range("further", k.index("span", self.spans[slot]) // width):
            skipped = (further + 1) * width
            is_before = k.var("is_before", places < scalar.index_value(skipped, "int32"), lane)
            for value, vector in zip(values, load(start + skipped), strict=True):
                k.assign(value, scalar.where(is_before, value, Permute(vector.dtype, vector, places)))
        return values


def _repeats_within_vectors(node: Node, cpu: Cpu) -> bool:
    count = node.attrs["counts"][-1]
    return node.output.rank > 1 and count > 1 and cpu.lanes(node.output.dtype) % count == 0


def _repeated(k: CpuBuilder, x: Reader, row: Shape, place: Dim, lane: Lane, count: int) -> Expr:
    if lane.active == lane.width:
        return x[*row, place // count]
    # A masked load is not shuffled by itself if its lanes repeat.
    source = (place - lane) // count + Lane(lane.width, lane.active // count)
    inputs = k.var("inputs", x[*row, source], Lane(lane.width))
    return Shuffle(inputs.dtype, inputs, inputs, tuple(at // count for at in range(lane.width)))


def repeat(k: CpuBuilder, workload: Workload) -> None:
    """Each vector of outputs is the same shuffle of a few inputs, and is stored to all the rows that repeat it."""
    node = workload.anchor
    assert node is not None
    x, (*outer_counts, row_count, count) = workload.operand(node.inputs[0]), node.attrs["counts"]
    *outer_sizes, _, width = node.output.shape
    whole, rows = Lane(k.cpu.lanes(x.dtype)), x.shape[-2]
    grid = [*outer_sizes, dims.ceildiv(rows, _ROWS_PER_ITEM)]
    with k.parallel(grid, cycles=node.output.tensor.size // 8) as (*outer, block):
        source, top = [at // times for at, times in zip(outer, outer_counts, strict=True)], block * _ROWS_PER_ITEM
        for row in k.range("y", dims.minimum(top + _ROWS_PER_ITEM, rows), start=top):
            for place, lane in k.vectors(width, whole.width):
                value = k.var("value", _repeated(k, x, (*source, row), place, lane, count), whole)
                indices = [(*outer, row * row_count + at, place) for at in range(row_count)]
                k.store_all([workload.finish(index, value) for index in indices], lane)


TEMPLATES = (
    Template("resample", resample, (ops.RESAMPLE,)),
    Template("resample", repeat, (ops.REPEAT,), supports=_repeats_within_vectors),
)
