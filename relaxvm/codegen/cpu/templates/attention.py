"""Attention, a tile of queries at a time, so that its scores never leave the cache."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from relaxvm import dtypes
from relaxvm.codegen.cpu.builder import CpuBuilder
from relaxvm.codegen.cpu.isa import Cpu
from relaxvm.codegen.cpu.lines.row import reduce_along
from relaxvm.codegen.cpu.planes import fill_plane
from relaxvm.codegen.cpu.templates import tiling
from relaxvm.codegen.cpu.templates.microkernel import Matrix, Microkernel, pack_panel, panel_columns
from relaxvm.codegen.cpu.templates.operands import float_dot, word_of
from relaxvm.codegen.cpu.templates.tiling import Tile
from relaxvm.codegen.kernels.dot_instruction import DotInstruction
from relaxvm.codegen.kernels.template import Template
from relaxvm.codegen.kernels.workload import Element, Workload, matrix_at
from relaxvm.codegen.tir.nodes import Load
from relaxvm.ir import dims, ops, scalar
from relaxvm.ir.dims import Dim, Shape
from relaxvm.ir.opcodes import Opcode
from relaxvm.ir.ops.attention import biased_score, normalized
from relaxvm.ir.scalar import Expr, Reader


@dataclass
class Attention:
    """An index is a head's, and then a query's."""

    query: Reader
    key: Reader  # [*heads, depth, keys]
    value: Reader
    biased: Callable[[Shape, Dim, Expr], Expr]  # (index, key, dot product) -> its score
    result: Callable[[Shape, Dim, Expr, Expr], Element]  # (index, feature, weighted sum, sum of weights)
    # (a head, its first query, a count) -> the first key that any of them sees, and the one after the last
    visible: Callable[[Shape, Dim, Dim], tuple[Dim, Dim]] | None = None
    keep_sum: Callable[[Shape, Expr], None] | None = None  # is given each query's sum of weights

    def tiles(self, cpu: Cpu) -> tuple[Tile, Tile]:
        """For the scores and for the output. They cover the same queries."""
        sizes = self.key.shape[-1], self.value.shape[-1]
        tiles = [tiling.choose_tile(cpu, self.query.dtype, self.query.shape[-2], size) for size in sizes]
        rows = min(tile.rows for tile in tiles)
        return tiles[0]._replace(rows=rows), tiles[1]._replace(rows=rows)


def attention(k: CpuBuilder, workload: Workload) -> None:
    node = workload.anchor
    assert node is not None
    query, key, value, *bias = map(workload.operand, node.inputs)
    keys = key.shape[-1]

    def biased(index: Shape, column: Dim, dot: Expr) -> Expr:
        return biased_score(dot, node.attrs["scale"], bias, (*index, column), (*query.shape[:-1], keys))

    def result(index: Shape, feature: Dim, weighted: Expr, total: Expr) -> Element:
        return workload.finish((*index, feature), normalized(weighted, total, keys, node.attrs["nan_to_zero"]))

    problem = Attention(query, key, value, biased, result)
    emit_tiles(k, problem, *(tiling.pick_tile(workload.settings, tile) for tile in problem.tiles(k.cpu)))


def emit_tiles(k: CpuBuilder, problem: Attention, score_tile: Tile, output_tile: Tile) -> None:
    query, key, value = problem.query, problem.key, problem.value
    (*heads, queries, _), features = query.shape, value.shape[-1]
    (depth, keys), dtype = key.shape[-2:], dtypes.compute_type(query.dtype)
    height, lanes = score_tile.rows, score_tile.lanes
    padded_keys = dims.round_up(keys, score_tile.width)
    takes_pairs = depth % 2 == 0 and not problem.visible  # whose range could begin inside a pair
    dot = float_dot(k.cpu, query.dtype, depth) if takes_pairs else DotInstruction(dtype)
    depth_steps, key_steps = dot.steps(depth), dot.steps(keys)
    key_panels = k.scratch("keys", dot.word_type, padded_keys * depth_steps)
    value_panels = k.scratch("values", dot.word_type, dims.round_up(features, output_tile.width) * key_steps)
    staged_query = matrix_at(k.scratch("queries", dot.dtype, height * depth)[0], depth)
    scores = weights = matrix_at(k.scratch("scores", dtype, height * padded_keys)[0], padded_keys)
    if dot.is_float_pair:  # one more in each row is the zero that completes its last pair
        weights = matrix_at(k.scratch("weights", dot.dtype, height * (padded_keys + 2))[0], padded_keys + 2)
    totals = matrix_at(k.scratch("totals", dtype, height * output_tile.width)[0], output_tile.width)
    peaks, sums = k.scratch("peaks", dtype, height), k.scratch("sums", dtype, height)

    def key_panel(panel: Dim) -> Load:
        return key_panels[panel * depth_steps * score_tile.width]

    def value_panel(panel: Dim, first_key: Dim = 0) -> Load:
        return value_panels[(panel * key_steps + first_key) * output_tile.width]

    def pack(tile: Tile, start: Callable[[Dim], Load], source: Matrix, shape: Shape) -> None:
        def word(step: Dim, column: Dim) -> Expr:
            return word_of(dot, lambda at: source(at, column), step, shape[-2])

        for panel in k.range("panel", dims.ceildiv(shape[-1], tile.width)):
            pack_panel(k, tile, start(panel), word, dot.steps(shape[-2]), shape[-1], panel)

    def words(matrix: Matrix) -> Matrix:
        return lambda row, step: dot.word_at(matrix(row, step * dot.size))

    staged = k.var("staged", scalar.index_value(-1))
    cycles = dims.product(heads) * queries * keys * (depth + features + 24) // (2 * lanes)
    with k.parallel([*heads, dims.ceildiv(queries, height)], cycles) as (*head, number):
        with k.if_changed(staged, dims.flatten(head, heads)):
            pack(score_tile, key_panel, lambda step, column: key[*head, step, column], (depth, keys))
            pack(output_tile, value_panel, lambda step, column: value[*head, step, column], (keys, features))
        top = number * height
        rows = k.let("rows", dims.minimum(height, queries - top))
        first, end = problem.visible(tuple(head), top, rows) if problem.visible else (0, keys)
        count = k.let("count", dims.maximum(end - first, 0)) if problem.visible else keys

        def query_element(row: Dim, step: Dim) -> Element:
            # The last tile repeats its last query rather than need code of its own.
            return Element(staged_query(row, step), query[*head, top + dims.minimum(row, rows - 1), step])

        fill_plane(k, height, depth, query_element)
        for panel in k.range("panel", dims.ceildiv(end, score_tile.width), start=first // score_tile.width):
            registers = Microkernel(k, score_tile, dtype, dot)
            registers.accumulate(depth_steps, words(staged_query), matrix_at(key_panel(panel), score_tile.width))
            registers.store(matrix_at(scores(0, panel * score_tile.width), padded_keys))
        seen = matrix_at(scores(0, first), padded_keys)
        powers = weights if dot.is_float_pair else seen

        def biased(row: Dim, column: Dim) -> Expr:
            return problem.biased((*head, top + row), first + column, seen(row, column))

        def exponential(row: Dim, column: Dim) -> Expr:
            return scalar.apply(Opcode.EXP_NONPOSITIVE, seen(row, column) - peaks[row])

        # Softmax. Each pass loops over all rows, so that one row's latency hides behind the next row's work.
        passes = (peaks, Opcode.FAST_MAXIMUM, biased, seen), (sums, Opcode.ADD, exponential, powers)
        for results, combiner, term, kept in passes:
            for row in k.range("row", rows):
                total = reduce_along(k, combiner, dtype, count, partial(term, row), keep=partial(kept, row))
                k.assign(results[row], total)
                if problem.keep_sum and results is sums:
                    problem.keep_sum((*head, top + row), total)
        for row in k.range("row", height if count % dot.size != 0 else 0):
            k.assign(powers(row, count), scalar.Const(dtype, 0))

        for panel in k.range("panel", dims.ceildiv(features, output_tile.width)):
            registers = Microkernel(k, output_tile, dtype, dot)
            registers.accumulate(
                dot.steps(count), words(powers), matrix_at(value_panel(panel, first), output_tile.width)
            )
            registers.store(totals)
            columns = panel_columns(k, output_tile, panel, features)
            for row in k.range("row", rows):
                for column, _ in k.vectors(columns, lanes, like=features):
                    feature = panel * output_tile.width + column
                    k.assign(*problem.result((*head, top + row), feature, totals(row, column), sums[row]))


TEMPLATE = Template("attention", attention, (ops.ATTENTION,))
