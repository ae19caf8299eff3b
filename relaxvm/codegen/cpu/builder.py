"""Writes TIR for a CPU: one parallel loop, and loops over vectors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from relaxvm.codegen.cpu.isa import Cpu
from relaxvm.codegen.tir.builder import StatementBuilder
from relaxvm.codegen.tir.nodes import THREADS, For, Kernel, Lane, Let, Load, Var
from relaxvm.ir import dims, scalar
from relaxvm.ir.dims import Dim, Shape, Symbol
from relaxvm.ir.opcodes import Opcode
from relaxvm.ir.scalar import Expr

INTERLEAVE = 4  # independent dependency chains: enough to fill a core's pipelines, and few enough for its registers
_LONG_LATENCY = {Opcode.EXP, Opcode.EXP_NONPOSITIVE, Opcode.LOG, Opcode.TANH, Opcode.ERF, Opcode.GELU, Opcode.SIGMOID}
_LONG_LATENCY |= {Opcode.SIN, Opcode.COS, Opcode.ATAN, Opcode.EXPM1}
_TRANSCENDENTAL = _LONG_LATENCY | {Opcode.POWER, Opcode.ERFC, Opcode.TAN, Opcode.ASIN, Opcode.ACOS}
_TRANSCENDENTAL |= {Opcode.SINH, Opcode.COSH, Opcode.ASINH, Opcode.ACOSH, Opcode.ATANH}


def _opcodes(value: Expr) -> Iterator[Opcode]:
    return (part.opcode for part in scalar.walk(value) if isinstance(part, scalar.Op))


def is_transcendental(value: Expr) -> bool:
    return not _TRANSCENDENTAL.isdisjoint(_opcodes(value))


def is_long_latency(value: Expr) -> bool:
    """Whether its dependency chain is longer than a core's out-of-order window can hide."""
    return not _LONG_LATENCY.isdisjoint(_opcodes(value))


class CpuBuilder(StatementBuilder):
    def __init__(self, kernel: Kernel, cpu: Cpu) -> None:
        super().__init__(kernel)
        self.cpu = cpu
        self.threads = dims.maximum(THREADS, cpu.threads) if cpu.has_many_threads else THREADS  # to offer work to

    @contextmanager
    def if_changed(self, last: Var, current: Dim) -> Iterator[None]:
        """Runs the block unless this thread last ran it for the same number."""
        with self.if_(scalar.apply(Opcode.NOT, scalar.apply(Opcode.EQUAL, last, scalar.index_value(current)))):
            yield
            self.assign(last, scalar.index_value(current))

    @contextmanager
    def parallel(self, extents: Sequence[Dim], cycles: Dim) -> Iterator[Shape]:
        """The kernel's parallel loop, over a grid."""
        self.kernel.cycles = cycles
        item = Symbol("item", dims.product(extents))
        with self.nested(For(item, 0, dims.product(extents), [], parallel=True)):
            index = [Symbol("p", extent) if extent != 1 else 0 for extent in extents]
            for symbol, value in zip(index, self._located(item, extents), strict=True):
                if isinstance(symbol, Symbol):
                    self.add(Let(symbol, value))
            yield tuple(index)

    def _located(self, item: Dim, extents: Sequence[Dim]) -> Shape:
        """Dividing by one dynamic extent after another takes half the divisions, which matters to small items."""
        if len(extents) < 3 or not dims.symbols_of(extents[1:]):
            return dims.unflatten(item, extents)
        *outer, last = extents
        quotient = self.let("outer", item // last)
        return *self._located(quotient, outer), item - quotient * last

    def each_item(self, extents: Sequence[Dim], cycles: Dim) -> AbstractContextManager[Shape]:
        return self.parallel(extents, cycles)

    def lanes(self, dtype: str) -> int:
        return self.cpu.lanes(dtype)

    def sweep(self, extent: Dim, dtype: str) -> Iterator[tuple[Dim, Lane]]:
        return self.vectors(extent, self.lanes(dtype))

    def vectors(
        self, extent: Dim, width: int, *, like: Dim | None = None, unroll: int = 1
    ) -> Iterator[tuple[Dim, Lane]]:
        """Covers `extent` elements with whole vectors, then a masked one. Yields (position, its lane).

        If `extent` is a piece of a longer axis that was cut at whole vectors, `like` is that axis's size.
        """
        for positions, lane in self.vector_groups(extent, width, like=like, unroll=unroll):
            for position in positions:
                yield position, lane

    def vector_groups(
        self, extent: Dim, width: int, *, like: Dim | None = None, unroll: int = 1
    ) -> Iterator[tuple[list[Dim], Lane]]:
        """Like `vectors`, but with the positions of an unrolled iteration together."""
        lane = Lane(width)
        whole = self.let("vectors", extent // width)
        for outer in self.range("v", whole // unroll):
            yield [(outer * unroll + inner) * width + lane for inner in range(unroll)], lane
        if unroll > 1:
            for vector in self.range("v", whole, start=whole // unroll * unroll):
                yield [vector * width + lane], lane
        if extent % width != 0 and (like is None or like % width != 0):
            rest = self.let("rest", extent % width)
            with self.if_positive(rest):
                tail = Lane(width, like % width if isinstance(like, int) else rest)
                yield [whole * width + tail], tail

    def overlapping(self, extent: Dim, length: Dim, step: int) -> Iterator[Dim]:
        """The starts of pieces of `length` that cover an extent, which is no shorter. The last overlaps."""
        for number in self.range("i", dims.ceildiv(extent, step)):
            is_whole = length == step and extent % step == 0
            yield number * step if is_whole else self.let("at", dims.clamp(extent - length, 0, number * step))

    def covering(self, extent: Dim, width: int, like: Dim | None = None) -> Iterator[Dim]:
        """Like `vectors`, for work that may be done twice: where a mask would be slow, vectors overlap instead."""
        if dims.upper(extent) <= 1:
            yield from self.range("j", extent)
            return
        if self.cpu.has_fast_masked_stores or isinstance(extent, int) or (like is not None and like % width == 0):
            yield from (at for at, _ in self.vectors(extent, width, like=like))
            return
        half = max(width // 2, 2)
        with self.if_positive(extent - width + 1):
            yield from (at + Lane(width) for at in self.overlapping(extent, width, width))
        with self.if_positive(dims.minimum(extent - half + 1, width - extent)):
            yield from (at + Lane(half) for at in (0, self.let("at", dims.maximum(extent - half, 0))))
        with self.if_positive(half - extent):
            yield from self.range("j", extent)

    def store_all(self, elements: Sequence[tuple[Load, Expr]], lane: Lane) -> None:
        """Computes a few vectors before storing any, so that long chains of arithmetic can be interleaved."""
        for start in range(0, len(elements), INTERLEAVE):
            group = elements[start : start + INTERLEAVE]
            values = [self.var("value", value, lane) if is_long_latency(value) else value for _, value in group]
            for (destination, _), value in zip(group, values, strict=True):
                self.assign(destination, value)
