"""One line at a time, with vectors along it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from relaxvm.codegen.cpu.builder import INTERLEAVE, CpuBuilder, is_long_latency
from relaxvm.codegen.cpu.lines.line import Line, Lines, Term, combined, cycles, is_small
from relaxvm.codegen.tir import long_sums
from relaxvm.codegen.tir.nodes import Buffer, Horizontal, Lane, Load, Prefetch, Var
from relaxvm.ir import dims, scalar
from relaxvm.ir.dims import Dim, Shape, Symbol
from relaxvm.ir.opcodes import Opcode
from relaxvm.ir.scalar import Expr

_SHORT_ROWS_PER_ITEM, _SHORT_RUNS_PER_PIECE = 16, 256
_LEAST_ITEM = 512  # elements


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
        with k.parallel([*outer_shape, dims.ceildiv(count, together)], cycles(lines)) as (*outer, block):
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
        only_computes = self.lines.needs_copy and is_long_latency(term((Symbol("j", extent),)))

        def reduce_part(outer: Sequence[Dim], start: Dim, length: Dim, like: Dim | None) -> Var:
            copy = (lambda at: self.copy((start + at,))) if keep else None
            hint = (lambda at: self._prefetch(start + at)) if only_computes else None
            return reduce_along(
                k, combiner, self.dtype, length, lambda at: term((*outer, start + at)), like, copy, hint
            )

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

    def _prefetch(self, position: Dim) -> None:
        """Fetches where this line's results go, and the next line, while memory would be idle."""
        *outer, number = self.index
        destination, _ = self.lines.finish(self.index, (position,), scalar.Const(self.dtype, 0))
        for place in (destination, self.lines.read((*outer, number + 1), (position,))):
            if isinstance(place, Load):
                self.k.add(Prefetch(place))

    def _reduce_short_runs(self, combiner: Opcode, term: Term) -> Expr:
        """Many runs share one vector of subtotals, since combining its lanes takes longer than a run."""
        k, (*outer_extents, runs, extent) = self.k, self.lines.extents
        is_wide = self.is_long_sum(combiner)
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


def reduce_along(
    k: CpuBuilder,
    combiner: Opcode,
    dtype: str,
    length: Dim,
    term: Callable[[Dim], Expr],
    like: Dim | None = None,
    keep: Callable[[Dim], Load] | None = None,
    hint: Callable[[Dim], None] | None = None,
) -> Var:
    """`keep` is where to store each term too. `hint` is called with where each vector starts."""
    lanes, unroll = k.cpu.lanes(dtype), INTERLEAVE if is_small(term(Symbol("j", length))) else 1
    subtotals = k.var("subtotals", scalar.identity(combiner, dtype), Lane(lanes))
    for positions, lane in k.vector_groups(length, lanes, like=like, unroll=unroll):
        # Held in vectors even if they are the same in every lane, so that the tail's mask applies.
        terms = [k.var("term", term(position), lane) for position in positions]
        for position, value in zip(positions, terms, strict=True):
            if keep:
                k.assign(keep(position), value)
            if hint:
                hint(position - lane)
        k.assign(subtotals, scalar.apply(combiner, subtotals, combined(combiner, terms)))
    return k.var("total", Horizontal(dtype, combiner, subtotals))
