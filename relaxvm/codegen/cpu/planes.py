"""Stores a rectangle of elements with whole vectors, whichever way its loads and stores run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import islice

from relaxvm import dtypes
from relaxvm.codegen.cpu.builder import INTERLEAVE, CpuBuilder, is_long_latency, is_transcendental
from relaxvm.codegen.kernels.loop_nest import is_even, load_strides
from relaxvm.codegen.kernels.workload import Element
from relaxvm.codegen.tir.nodes import Lane, Shuffle, Var
from relaxvm.ir import dims, scalar
from relaxvm.ir.dims import Dim, Symbol
from relaxvm.ir.scalar import Expr, Follow, Guard, Lookup, Op, Reduce

Segment = tuple[Dim, Dim, Expr]  # its start, its stop and the value of an element between them

MOST_INTERLEAVED = 8  # columns
MOST_UNROLLED = 15  # columns that are made of several short axes, along none of which a vector could run
_TOO_NARROW_FOR_VECTORS = 3
_NARROWEST_VECTOR = 4
_SHORT_ROW, _ROWS_IN_CACHE = 4, 32  # vectors, and how many such rows stay in L1
_LONGEST_TURNED_STRIDE = 4
_MOST_SEGMENTS, _LARGEST_SEGMENTED = 6, 48  # each segment of a row repeats some of these expressions
_MOST_DEINTERLEAVED = 4  # columns; a masked vector for each row is faster than shuffling more of them apart


def fill_plane(
    k: CpuBuilder, rows: Dim, columns: Dim, element: Callable[[Dim, Dim], Element], like: Dim | None = None
) -> None:
    """The destinations are contiguous along a row. `like` is as for `CpuBuilder.vectors`, of the columns."""
    if 0 in (rows, columns):
        return
    plane = _Plane(k, rows, columns, element)
    if cases := plane.cases():
        for applies, value in cases:
            with k.if_positive(applies):
                fill_plane(k, rows, columns, partial(plane.element_of, value), like)
    elif bands := plane.bands():
        for start, stop, value in bands:
            plane.fill_band(start, stop, value)
    elif plane.can_interleave():
        plane.fill_interleaved()
    elif isinstance(columns, int) and columns <= _TOO_NARROW_FOR_VECTORS and not plane.suits_masked_rows():
        plane.fill_scalars()
    elif rows != 1 and (parts := plane.parts_to_turn()):
        plane.fill_tiles(parts)
    else:
        plane.fill_rows(like)


def turned_parts(value: Expr, row: Symbol, column: Symbol) -> list[Expr]:
    """The largest parts of an element whose loads are close together down a column, but not adjacent along a row."""
    parts: list[Expr] = []
    pending, seen = [value], {value}
    while pending:
        part = pending.pop()
        if _is_contiguous(part, column) or any(isinstance(item, Reduce) for item in scalar.walk(part)):
            continue
        if _is_contiguous(part, row, _LONGEST_TURNED_STRIDE):
            parts.append(part)
        elif isinstance(part, Op):
            pending += [arg for arg in dict.fromkeys(part.args) if arg not in seen]
            seen.update(part.args)
    return parts


def _is_contiguous(value: Expr, symbol: Symbol, longest: int = 1) -> bool:
    """Whether its loads step by at most `longest`, either way."""
    return all(isinstance(stride, int) and abs(stride) <= longest for stride in load_strides(value, symbol))


class _Plane:
    def __init__(self, k: CpuBuilder, rows: Dim, columns: Dim, element: Callable[[Dim, Dim], Element]) -> None:
        self.k, self.rows, self.columns = k, rows, columns
        self.row, self.column = Symbol("i", rows), Symbol("j", columns)
        self.sample = element(self.row, self.column)
        self.lanes = k.cpu.lanes(self.sample.value.dtype)

    def element(self, row: Dim, column: Dim, parts: Mapping[Expr, Expr] | None = None) -> Element:
        return Element(*scalar.substitute(self.sample, {self.row: row, self.column: column}, parts))

    def element_of(self, value: Expr, row: Dim, column: Dim) -> Element:
        return Element(*scalar.substitute((self.sample.destination, value), {self.row: row, self.column: column}))

    def cases(self) -> list[tuple[Dim, Expr]]:
        """The sides of a guard that the sizes alone decide, each after what is positive if it applies."""
        parts = list(scalar.walk(self.sample.value))
        for guard in (part for part in parts if isinstance(part, Guard) and len(parts) <= _LARGEST_SEGMENTED):
            if not any(symbol.is_index for symbol in dims.symbols_of(guard.margins)):
                margin, same = reduce(dims.minimum, guard.margins), {symbol: symbol for symbol in guard.symbols}
                sides = (margin + 1, guard.inside), (-margin, guard.outside)
                return [(applies, scalar.substitute(self.sample.value, same, {guard: side})) for applies, side in sides]
        return []

    def fill_rows(self, like: Dim | None) -> None:
        k, lanes, (destination, value) = self.k, self.lanes, self.sample
        if like is None:
            widest = max(dtypes.ITEM_SIZE[part.dtype] for part in (destination, *scalar.walk(value)))
            while 2 * lanes * widest <= k.cpu.vector_bytes and self.columns % (2 * lanes) == 0:
                lanes *= 2
        if segments := self._few_segments(self.column, self.columns):
            self._fill_segments(segments, lanes)
        elif self.rows == 1 or isinstance(self.columns if like is None else like, int):
            self._fill_long_rows(lanes, like)
        else:
            with k.if_positive(_SHORT_ROW * lanes + 1 - self.columns):
                self._fill_short_rows(lanes, like)
            with k.if_positive(self.columns - _SHORT_ROW * lanes):
                self._fill_long_rows(lanes, like, may_overlap=True)

    def _fill_long_rows(self, lanes: int, like: Dim | None, may_overlap: bool = False) -> None:
        """With `may_overlap`, a row of unknown length ends with a whole vector, which needs no mask."""
        k, unroll = self.k, INTERLEAVE if is_long_latency(self.sample.value) else 1
        overlaps = may_overlap and (like is None or like % lanes != 0)
        extent = dims.maximum(self.columns - 1, 0) // lanes * lanes if overlaps else self.columns
        for row in k.range("i", self.rows):
            for columns, lane in k.vector_groups(extent, lanes, like=lanes if overlaps else like, unroll=unroll):
                k.store_all([self.element(row, column) for column in columns], lane)
            if overlaps:
                k.assign(*self.element(row, k.let("last", dims.maximum(self.columns - lanes, 0)) + Lane(lanes)))

    def _fill_short_rows(self, lanes: int, like: Dim | None) -> None:
        """They go down the plane, since a loop of unknown length takes longer to start than one of them does."""
        k = self.k
        for group in k.range("group", dims.ceildiv(self.rows, _ROWS_IN_CACHE)):
            top = group * _ROWS_IN_CACHE
            for column in k.covering(self.columns, lanes, like):
                for row in k.range("i", dims.minimum(self.rows, top + _ROWS_IN_CACHE), start=top):
                    k.assign(*self.element(row, column))

    def _fill_segments(self, segments: Sequence[Segment], lanes: int) -> None:
        k = self.k
        spans = [(k.let("start", start), k.let("count", dims.maximum(stop - start, 0))) for start, stop, _ in segments]
        for row in k.range("i", self.rows):
            for (start, count), (_, _, value) in zip(spans, segments, strict=True):
                # A mirrored border is a few columns, which take longer to reverse as a vector.
                is_border = not isinstance(count, int) and -1 in load_strides(value, self.column)
                for column in k.range("j", count) if is_border else k.covering(count, lanes):
                    k.assign(*self.element_of(value, row, start + column))

    def bands(self) -> list[Segment]:
        """It is cut between rows where vectors are to span several: if it is narrow, or if its bands are dense."""
        bands = self._few_segments(self.row, self.rows) if self.rows != 1 else []
        is_narrow = isinstance(self.columns, int) and self.columns < self.lanes
        return bands if is_narrow or all(self._is_dense(value) for _, _, value in bands) else []

    def _is_dense(self, value: Expr) -> bool:
        parts = (part for root in (self.sample.destination, value) for part in scalar.walk(root))
        return all(is_even(dim, self.row, self.column) for part in parts for dim in part.indices())

    def fill_band(self, start: Dim, stop: Dim, value: Expr) -> None:
        k = self.k
        top, rows = k.let("top", start), k.let("rows", dims.maximum(stop - start, 0))

        def element(row: Dim, column: Dim) -> Element:
            return self.element_of(value, top + row, column)

        if self._is_dense(value):
            fill_plane(k, 1, rows * self.columns, element)
        else:
            fill_plane(k, rows, self.columns, element)

    def _few_segments(self, along: Symbol, extent: Dim) -> list[Segment]:
        value = self.sample.value
        if len([*scalar.walk(value)]) > _LARGEST_SEGMENTED:
            return []
        segments = list(islice(self._segments(along, 0, extent, value), _MOST_SEGMENTS + 1))
        return segments if 1 < len(segments) <= _MOST_SEGMENTS else []

    def _segments(self, along: Symbol, start: Dim, stop: Dim, value: Expr) -> Iterator[Segment]:
        """Cuts an axis where a guard changes sides, as between the parts of a concatenation, so that none is masked."""
        parts = list(scalar.walk(value))
        moving = {self.row, self.column} - {along}
        moving.update(part.symbol for part in parts if isinstance(part, Reduce | Lookup | Follow))
        for guard in (part for part in parts if isinstance(part, Guard)):
            for margin in guard.margins:
                step, symbols = dims.stride_of(margin, along), dims.symbols_of([margin])
                if step not in (1, -1) or not moving.isdisjoint(symbols):
                    continue
                others = tuple(other for other in guard.margins if other != margin)
                inside = replace(guard, margins=others) if others else guard.inside
                edge = dims.clamp(along - margin if step == 1 else margin + along + 1, start, stop)
                sides = (guard.outside, inside) if step == 1 else (inside, guard.outside)
                for first, end, side in zip((start, edge), (edge, stop), sides, strict=True):
                    if first != end:
                        decided = scalar.substitute(value, {along: along}, {guard: side})
                        yield from self._segments(along, first, end, decided)
                return
        yield start, stop, value

    def suits_masked_rows(self) -> bool:
        is_dense = _is_contiguous(self.sample.value, self.column)
        return self.columns != 1 and is_dense and self.k.cpu.has_fast_masked_stores

    def fill_scalars(self, first_row: Dim = 0) -> None:
        assert isinstance(self.columns, int)
        for row in self.k.range("i", self.rows, start=first_row):
            for column in range(self.columns):
                self.k.assign(*self.element(row, column))

    def can_interleave(self) -> bool:
        """Whether it is narrow and stored densely, and each of its columns can be loaded as vectors."""
        is_even_along = None not in load_strides(self.sample.value, self.column)
        most = min(MOST_INTERLEAVED, self.lanes - 1) if is_even_along else MOST_UNROLLED
        if not isinstance(self.columns, int) or not 0 < self.columns <= most:
            return False
        if self.sample.destination.stride(self.row) != self.columns:
            return False
        if any(isinstance(part, Reduce) for part in scalar.walk(self.sample.value)):
            return False
        if self.columns <= _TOO_NARROW_FOR_VECTORS and is_transcendental(self.sample.value):
            return True  # even with gathers, it is faster than scalars
        must_shuffle = self.columns <= _MOST_DEINTERLEAVED or not _is_contiguous(self.sample.value, self.column)
        longest = self.k.cpu.longest_shuffled_stride(self.lanes) if must_shuffle else 1
        values = (self.element(self.row, column).value for column in range(self.columns))
        return all(_is_contiguous(value, self.row, longest) for value in values)

    def fill_interleaved(self) -> None:
        """Computes a vector down each column, and interleaves their lanes with shuffles."""
        k, sizes = self.k, [self.lanes] if self.lanes <= _NARROWEST_VECTOR else [self.lanes, _NARROWEST_VECTOR]
        assert isinstance(self.columns, int)
        for size in sizes:
            lane, enough = Lane(size), self.rows - size + 1
            with k.if_positive(enough if size == self.lanes else dims.minimum(enough, self.lanes - self.rows)):
                for top in k.overlapping(self.rows, size, size):
                    start, columns = self.element(top, 0).destination, range(self.columns)
                    vectors = [k.var("column", self.element(top + lane, column).value, lane) for column in columns]
                    for number, vector in enumerate(_interleaved(k, vectors, lane)):
                        k.assign(start.buffer[start.offset + number * size + lane], vector)
        self.fill_scalars(self.rows * dims.is_less(sizes[-1] - 1, self.rows))

    def parts_to_turn(self) -> list[Expr]:
        """Those whose loads are too far apart along a row for shuffles."""
        longest = min(self.k.cpu.longest_shuffled_stride(self.lanes), self.lanes - 1)
        parts = turned_parts(self.sample.value, self.row, self.column)
        return [part for part in parts if not _is_contiguous(part, self.column, longest)]

    def fill_tiles(self, parts: Sequence[Expr]) -> None:
        k, size, extents = self.k, self.lanes, (self.rows, self.columns)
        height, width = (min(extent, size) if isinstance(extent, int) else size for extent in extents)
        shortfall = dims.maximum(height - self.rows, width - self.columns)
        with k.if_positive(1 - shortfall):
            self._fill_tiles(parts, height, width)
        with k.if_positive(shortfall):
            self._fill_tiles(parts, *(k.let("side", dims.minimum(extent, size)) for extent in extents))

    def _fill_tiles(self, parts: Sequence[Expr], height: Dim, width: Dim) -> None:
        """Computes `parts` down the columns of a tile, transposes them in registers, and does the rest by rows."""
        k, size, lane = self.k, self.lanes, Lane(self.lanes)
        down, along = Lane(size, height), Lane(size, width)
        for top in k.overlapping(self.rows, height, size):
            for left in k.overlapping(self.columns, width, size):
                last, turned = min(dims.upper(width), size), {}
                places = [
                    {self.row: top + down, self.column: left + dims.minimum(at, width - 1)} for at in range(int(last))
                ]
                for part in parts:
                    columns = [k.var("column", scalar.substitute(part, place), lane) for place in places]
                    turned[part] = _transposed(k, columns + columns[-1:] * (size - len(columns)), lane)
                for row in range(size):
                    with k.if_positive(height - row):
                        k.assign(*self.element(top + row, left + along, {part: turned[part][row] for part in parts}))


def _interleaved(k: CpuBuilder, vectors: Sequence[Var], lane: Lane) -> Iterator[Var]:
    """As many vectors again, which hold the first lane of each of these, then the second, and so on."""
    size, count = lane.width, len(vectors)
    for part in range(count):
        sources = [divmod(part * size + at, count) for at in range(size)]
        dealt = vectors[0]
        for column in range(1, count):
            picks = (
                size + row if own == column else row if column == 1 else at for at, (row, own) in enumerate(sources)
            )
            dealt = k.var("dealt", Shuffle(dealt.dtype, dealt, vectors[column], tuple(picks)), lane)
        yield dealt


def _transposed(k: CpuBuilder, square: Sequence[Var], lane: Lane) -> list[Var]:
    vectors, size = list(square), lane.width
    distance = size // 2
    while distance:
        low = tuple(i + size - distance if i & distance else i for i in range(size))
        high = tuple(pick + distance for pick in low)
        for first in (i for i in range(size) if not i & distance):
            pair = vectors[first], vectors[first + distance]
            vectors[first] = k.var("turned", Shuffle(pair[0].dtype, *pair, low), lane)
            vectors[first + distance] = k.var("turned", Shuffle(pair[0].dtype, *pair, high), lane)
        distance //= 2
    return vectors
