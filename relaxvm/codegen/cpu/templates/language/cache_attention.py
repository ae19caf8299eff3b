"""Attention over a cache. A few queries read it in place, a piece at a time, and a prompt's take the ordinary tiles.

Both skip the keys that the mask hides before and after those that it shows.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from relaxvm import dtypes
from relaxvm.codegen.cpu.builder import CpuBuilder
from relaxvm.codegen.cpu.lines.row import reduce_along
from relaxvm.codegen.cpu.templates.attention import Attention, emit_tiles
from relaxvm.codegen.cpu.templates.prefetch import LINE_BYTES
from relaxvm.codegen.cpu.versions import emit_versions
from relaxvm.codegen.kernels.template import Template
from relaxvm.codegen.kernels.workload import Element, Workload, matrix_at
from relaxvm.codegen.tir.nodes import Horizontal, Lane, Load, Prefetch, Shuffle, Var
from relaxvm.ir import dims, ops, scalar
from relaxvm.ir.dims import Dim, Shape
from relaxvm.ir.opcodes import Opcode
from relaxvm.ir.ops.attention import KEYS_PER_PIECE, biased_score, has_few_rows, normalized
from relaxvm.ir.scalar import Const, Expr, Reader

_LEAST_FLOAT = -3.4028234663852886e38  # the peak of a piece whose keys are all hidden, so that their weights are 0
_VECTORS_AT_ONCE, _KEYS_AT_ONCE = 4, 2  # of the weighted sum: eight chains hide the latency of an addition


class _Operands:
    """A row is one query of one of the heads that share keys. Those of a token are neighbours."""

    def __init__(self, workload: Workload) -> None:
        node = workload.anchor
        assert node is not None
        self.query, *rest = map(workload.traced_operand, node.inputs)
        count, self.scale, self.keys = (node.attrs[name] for name in ("parts", "scale", "keys"))
        self.key_parts, self.value_parts, mask = rest[:count], rest[count : 2 * count], rest[2 * count :]
        self.bias, self.range = mask[:1], mask[1:]
        self.batch, heads, tokens, self.depth = self.query.shape
        self.heads, self.features = rest[0].shape[1], self.value_parts[0].shape[3]
        self.group, self.rows = heads // self.heads, heads // self.heads * tokens
        self.edges: list[Dim] = [0, *itertools.accumulate(part.shape[2] for part in self.key_parts)]
        self._output, self.shape = workload.output, node.output.shape

    def query_index(self, index: Shape) -> Shape:
        image, head, row = index
        return image, head * self.group + row % self.group, row // self.group

    def biased(self, index: Shape, key: Dim, dot: Expr) -> Expr:
        shape = *self.query.shape[:3], self.keys
        return biased_score(dot, self.scale, self.bias, (*self.query_index(index), key), shape)

    def output(self, index: Shape, piece: Dim, column: Dim) -> Load:
        return self._output[dims.flatten((*self.query_index(index), piece, column), self.shape)]

    def visible(self, k: CpuBuilder, head: Shape, top: Dim, rows: Dim) -> tuple[Dim, Dim]:
        """The keys that some rows need. One that sees none gives them all the same weight."""
        if not self.range:
            return 0, self.keys
        keys = scalar.index_value(self.keys)
        first, end = k.var("first", keys), k.var("end", scalar.index_value(0))
        for row in k.range("row", rows):
            index, shape = (*self.query_index((*head, top + row)), 0), (*self.query.shape[:3], 1)
            low, high = (scalar.cast(bound.broadcast(index, shape), "int64") for bound in self.range)
            k.assign(first, scalar.apply(Opcode.MINIMUM, first, scalar.where(low < high, low, 0)))
            k.assign(end, scalar.apply(Opcode.MAXIMUM, end, scalar.where(low < high, high, keys)))
        return k.index("first", first), k.index("end", scalar.apply(Opcode.MINIMUM, end, keys))

    def joined(self, parts: Sequence[Reader], head: Shape, key: Dim, feature: Dim, number: int = 0) -> Expr:
        def own() -> Expr:
            return parts[number][*head, key - self.edges[number], feature]

        if number + 1 == len(parts):
            return own()
        later = partial(self.joined, parts, head, key, feature, number + 1)
        return scalar.guard([self.edges[number + 1] - 1 - key], own, later)


def cache_attention(k: CpuBuilder, workload: Workload) -> None:
    operands = _Operands(workload)
    has_many_rows = 1 - has_few_rows(operands.query.shape, operands.heads)
    emit_versions(k, [(has_many_rows, lambda k: _Pieces(k, operands).emit()), (0, partial(_emit_tiles, operands))])


def _emit_tiles(of: _Operands, k: CpuBuilder) -> None:
    def reader(shape: Shape, element: Callable[[Shape], Expr]) -> Reader:
        return Reader("float32", (of.batch, of.heads, *shape), element)

    def keep_sum(index: Shape, total: Expr) -> None:
        k.assign(of.output(index, 0, of.features), Const("float32", 0))  # a single piece's peak makes no difference
        k.assign(of.output(index, 0, of.features + 1), total)

    problem = Attention(
        reader((of.rows, of.depth), lambda at: of.query[*of.query_index(at[:3]), at[3]]),
        reader((of.depth, of.keys), lambda at: of.joined(of.key_parts, at[:2], at[3], at[2])),
        reader((of.keys, of.features), lambda at: of.joined(of.value_parts, at[:2], at[2], at[3])),
        of.biased,
        lambda index, feature, weighted, total: Element(of.output(index, 0, feature), weighted),
        partial(of.visible, k) if of.range else None,
        keep_sum,
    )
    emit_tiles(k, problem, *problem.tiles(k.cpu))


class _Pieces:
    """An item is one head's piece of the keys. Its first row brings that into L1, where the others find it."""

    def __init__(self, k: CpuBuilder, operands: _Operands) -> None:
        self.k, self.of, self.lanes = k, operands, k.cpu.lanes("float32")
        self.queries = matrix_at(k.scratch("queries", "float32", operands.depth)[0], operands.depth)
        self.scores = matrix_at(k.scratch("scores", "float32", operands.rows * KEYS_PER_PIECE)[0], KEYS_PER_PIECE)

    def emit(self) -> None:
        k, of = self.k, self.of
        cycles = of.batch * of.heads * of.keys * (of.rows + 4) * (of.depth + of.features) // self.lanes
        # The heads come last, since a cache holds their rows side by side.
        with k.parallel([of.batch, of.shape[3], of.heads], cycles) as (image, self.piece, head):
            self.head, start = (image, head), self.piece * KEYS_PER_PIECE
            first, end = of.visible(k, self.head, 0, of.rows)
            self.first = k.let("first", dims.maximum(first, start))
            count = dims.minimum(dims.minimum(end, start + KEYS_PER_PIECE), of.keys) - self.first
            self.count = k.let("count", dims.clamp(count, 0, KEYS_PER_PIECE))
            for step in (self._score, self._exponentiate, self._weigh):
                for row in k.range("row", of.rows):
                    step(row)

    def _runs(self) -> Iterator[tuple[int, Dim, Dim, Dim]]:
        """For each part of the cache: its number, and the piece's first key in it, as counted by each, and how many."""
        k = self.k
        for number, (low, high) in enumerate(itertools.pairwise(self.of.edges)):
            skipped = k.let("skipped", dims.clamp(low - self.first, 0, KEYS_PER_PIECE))
            count = k.let("run", dims.maximum(dims.minimum(high - self.first, self.count) - skipped, 0))
            yield number, k.let("row", dims.maximum(self.first - low, 0)), skipped, count

    def _prefetch(self, part: Reader, head: Shape, key: Dim) -> None:
        for feature in range(0, dims.estimate(part.shape[3]), LINE_BYTES // dtypes.ITEM_SIZE[part.dtype]):
            for load in (item for item in scalar.walk(part[*head, key, feature]) if isinstance(item, Load)):
                self.k.add(Prefetch(load))

    def _score(self, row: Dim) -> None:
        k, of, lanes, whole = self.k, self.of, self.lanes, Lane(self.lanes)
        for step, _ in k.vectors(of.depth, lanes):
            k.assign(self.queries(0, step), of.query[*of.query_index((*self.head, row)), step])
        vectors = list(_vectors(of.depth, lanes))
        query = [k.var("query", self.queries(0, step), lane) for step, lane in vectors]

        def products(number: int, first: Dim, key: Dim) -> Var:
            """Their sum over the lanes is the dot product."""
            key += first
            if number == 0:
                self._prefetch(of.value_parts[0], self.head, key)
            total = k.var("products", Const("float32", 0), whole)
            for factor, (step, _) in zip(query, vectors, strict=True):
                k.assign(total, scalar.apply(Opcode.FMA, factor, of.key_parts[number][*self.head, key, step], total))
            return total

        for number, first, skipped, count in self._runs():
            is_short = number == 1  # the new rows
            groups = 0 if is_short else count // lanes
            for group in k.range("keys", groups):
                sums = _lane_sums(k, partial(products, number, first + group * lanes), whole)
                k.assign(self.scores(row, skipped + group * lanes + whole), sums)
            for key in k.range("key", count, start=groups * lanes):
                dot = Horizontal("float32", Opcode.ADD, products(number, first, key))
                k.assign(self.scores(row, skipped + key), dot)

    def _exponentiate(self, row: Dim) -> None:
        k, of, index, scores = self.k, self.of, (*self.head, row), partial(self.scores, row)
        along = partial(reduce_along, k, dtype="float32", length=self.count, keep=scores)
        greatest = along(Opcode.FAST_MAXIMUM, term=lambda at: of.biased(index, self.first + at, scores(at)))
        peak = k.var("peak", scalar.apply(Opcode.FAST_MAXIMUM, greatest, _LEAST_FLOAT))
        total = along(Opcode.ADD, term=lambda at: scalar.apply(Opcode.EXP_NONPOSITIVE, scores(at) - peak))
        k.assign(of.output(index, self.piece, of.features), peak)
        k.assign(of.output(index, self.piece, of.features + 1), total)

    def _weigh(self, row: Dim) -> None:
        k, of, vectors = self.k, self.of, list(_vectors(self.of.features, self.lanes))
        image, head = self.head
        next_head = k.let("head", (head + 1) % of.heads)
        ahead = (head + 1) // of.heads * KEYS_PER_PIECE  # to the next item's keys
        for start in range(0, len(vectors), _VECTORS_AT_ONCE):
            some = vectors[start : start + _VECTORS_AT_ONCE]
            zero = Const("float32", 0)
            chains = [[k.var("total", zero, lane) for _, lane in some] for _ in range(_KEYS_AT_ONCE)]
            for number, first, skipped, count in self._runs():
                for chain, key in _unrolled(k, count, _KEYS_AT_ONCE):
                    if number == start == 0:
                        self._prefetch(of.key_parts[0], (image, next_head), first + key + ahead)
                    weight = k.var("weight", self.scores(row, skipped + key))
                    for total, (feature, _) in zip(chains[chain], some, strict=True):
                        value = of.value_parts[number][*self.head, first + key, feature]
                        k.assign(total, scalar.apply(Opcode.FMA, weight, value, total))
            for (feature, _), *totals in zip(some, *chains, strict=True):
                k.assign(of.output((*self.head, row), self.piece, feature), sum(totals[1:], totals[0]))


def _vectors(size: Dim, lanes: int) -> Iterator[tuple[Dim, Lane]]:
    """Covers a fixed size, with no loop."""
    for start in range(0, dims.estimate(size), lanes):
        lane = Lane(lanes, min(lanes, dims.estimate(size) - start))
        yield start + lane, lane


def _unrolled(k: CpuBuilder, count: Dim, unroll: int) -> Iterator[tuple[int, Dim]]:
    """A loop that yields each position with its place in the iteration."""
    for outer in k.range("key", count // unroll):
        yield from ((place, outer * unroll + place) for place in range(unroll))
    for position in k.range("key", count, start=count // unroll * unroll):
        yield 0, position


def _lane_sums(k: CpuBuilder, vector: Callable[[int], Var], lane: Lane, first: int = 0, count: int = 0) -> Var:
    """Lane i of the result is the sum of the lanes of `vector(i)`. Each level of the tree adds neighbouring lanes."""
    count = count or lane.width
    if count == 1:
        return vector(first)
    low, high = (_lane_sums(k, vector, lane, first + skipped, count // 2) for skipped in (0, count // 2))
    even, odd = (Shuffle("float32", low, high, tuple(range(start, 2 * lane.width, 2))) for start in (0, 1))
    return k.var("sums", even + odd, lane)


def merge_attention(k: CpuBuilder, workload: Workload) -> None:
    node = workload.anchor
    assert node is not None
    (pieces,), (*rows, features) = workload.operands(), node.output.shape
    count = pieces.shape[3]
    factors = k.scratch("factors", "float32", count)

    def term(row: Shape, feature: Dim, piece: Shape) -> Expr:
        return pieces[*row, *piece, feature] * factors[piece[0]]

    with k.parallel(rows, node.flops // 8) as row:
        peak = k.var("peak", scalar.reduce(Opcode.FAST_MAXIMUM, [count], lambda at: pieces[*row, *at, features]))
        total = k.var("total", Const("float32", 0))
        for piece in k.range("piece", count):
            factor = k.var("factor", scalar.apply(Opcode.EXP_NONPOSITIVE, pieces[*row, piece, features] - peak))
            k.assign(factors[piece], factor)
            k.assign(total, total + factor * pieces[*row, piece, features + 1])
        scale = k.var("scale", normalized(Const("float32", 1), total, count, node.attrs["nan_to_zero"]))
        is_defined = total > 0 if node.attrs["nan_to_zero"] else None
        for feature, _ in k.vectors(features, k.cpu.lanes("float32")):
            weighted = scalar.reduce(Opcode.ADD, [count], partial(term, row, feature))
            result = weighted * scale if is_defined is None else scalar.where(is_defined, weighted * scale, 0)
            k.assign(*workload.finish((*row, feature), result))


TEMPLATES = (
    Template("cache_attention", cache_attention, (ops.CACHE_ATTENTION,)),
    Template("merge_attention", merge_attention, (ops.MERGE_ATTENTION,)),
)
