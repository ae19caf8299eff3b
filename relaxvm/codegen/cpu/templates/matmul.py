"""Matrix multiplication, as a blocked GEMM, or as dot products if there are few columns."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce

from relaxvm import dtypes
from relaxvm.codegen.cpu.builder import INTERLEAVE, CpuBuilder
from relaxvm.codegen.cpu.isa import Cpu
from relaxvm.codegen.cpu.lines.line import combined
from relaxvm.codegen.cpu.planes import fill_plane
from relaxvm.codegen.cpu.templates import tiling
from relaxvm.codegen.cpu.templates.gemm import Block, Gemm, emit_gemm
from relaxvm.codegen.cpu.templates.microkernel import TILES_WORTH_WIDENING
from relaxvm.codegen.cpu.templates.operands import dot_for, gemm_format, is_contiguous, without_spare_registers
from relaxvm.codegen.cpu.templates.small_products import batches, deep
from relaxvm.codegen.cpu.versions import Version, emit_versions
from relaxvm.codegen.kernels.loop_nest import Axes, load_strides
from relaxvm.codegen.kernels.settings import Settings, forced
from relaxvm.codegen.kernels.template import Template, has_weights
from relaxvm.codegen.kernels.workload import Element, Panels, Workload, matrix_at
from relaxvm.codegen.tir import long_sums
from relaxvm.codegen.tir.nodes import Horizontal, Lane, Load
from relaxvm.ir import dims, ops, scalar
from relaxvm.ir.dims import Dim, Shape, Symbol
from relaxvm.ir.graph import Node
from relaxvm.ir.opcodes import Opcode
from relaxvm.ir.ops.linear import matmul_operands
from relaxvm.ir.scalar import Expr
from relaxvm.ir.weight_formats.panels import WeightFormat

_TILES_WORTH_PACKING = 32
_PANELS_WORTH_A_COPY = 8  # strided rows crowd into a few cache sets, so with this many panels they are packed
_SHALLOW, _LARGE_SIDE = 32, 256  # a product's depth, and its rows and columns
_FEW_COLUMNS, _LONG_DEPTH, _ROWS_WORTH_A_GATHER = 4, 64, 16


def _tile(node: Node, cpu: Cpu, settings: Settings) -> tiling.Tile:
    *outer, columns = node.output.shape
    rows = dims.product(outer) if node.inputs[1].rank == 2 else outer[-1]
    cpu = without_spare_registers(cpu, dot_for(node, cpu))
    return tiling.pick_tile(
        settings,
        tiling.choose_tile(
            cpu, node.output.dtype, rows, columns, tiling.packed_width(node), is_shared_out=node.inputs[1].rank == 2
        ),
    )


def weight_format(node: Node, cpu: Cpu) -> WeightFormat:
    return gemm_format(node, cpu, _tile(node, cpu, Settings(node)).width, node.inputs[1].shape[0])


def matmul(k: CpuBuilder, workload: Workload) -> None:
    node = workload.anchor
    assert node is not None
    tile, columns = _tile(node, k.cpu, workload.settings), node.output.shape[-1]
    versions: list[Version] = [(0, partial(emit_matmul, workload=workload, tile=tile))]
    if not isinstance(columns, int) and not forced(node):
        # The last panel is padded, so which width wastes least depends on the columns.
        others = tiling.other_widths(without_spare_registers(k.cpu, dot_for(node, k.cpu)), tile)
        costs = [tiling.relative_cost(k.cpu, item, columns) for item in (*others, tile)]
        versions[:0] = [
            (
                dims.is_less(reduce(dims.minimum, costs[number + 1 :]), costs[number]),
                partial(emit_matmul, workload=workload, tile=item),
            )
            for number, item in enumerate(others)
        ]
        versions[:0] = batches.versions(workload, k.cpu)
    if not forced(node):
        versions[:0] = deep.versions(workload, k.cpu)
        if not isinstance(columns, int) and _can_take_dots(node):
            versions.insert(0, (_against_dots(node), lambda k: dots(k, workload)))
    if (panels := workload.panels(node.inputs[1])) and panels.buffer.dtype in dtypes.HALVES:
        many_rows = dims.is_less(TILES_WORTH_WIDENING * tile.rows - 1, dims.product(node.output.shape[:-1]))
        versions.insert(0, (many_rows, partial(emit_matmul, workload=workload, tile=tile, has_few_rows=True)))
    emit_versions(k, versions)


def emit_matmul(k: CpuBuilder, workload: Workload, tile: tiling.Tile, has_few_rows: bool = False) -> None:
    node = workload.anchor
    assert node is not None
    a, b = map(workload.operand, node.inputs)
    shape, panels = node.output.shape, workload.panels(node.inputs[1])
    # Batches that share one right operand are just more rows.
    split = 0 if len(b.shape) == 2 else len(shape) - 2
    left, right = matmul_operands(shape, a, b)
    emit_rows_gemm(
        k,
        workload,
        tile,
        shape[:split],
        shape[split:-1],
        ops.matmul_depth(node),
        left=lambda index, step: left(index[:-1], index[-1], step),
        right=lambda batch, step, column: right(batch, step, column) if batch else b[step, column],
        panels=panels,
        has_few_rows=has_few_rows,
    )


def emit_rows_gemm(
    k: CpuBuilder,
    workload: Workload,
    tile: tiling.Tile,
    batch_shape: Shape,
    row_shape: Shape,
    depth: Dim,
    *,
    left: Callable[[Shape, Dim], Expr],
    right: Callable[[Shape, Dim, Dim], Expr],
    panels: Panels | None,
    has_gaps: bool = False,
    has_few_rows: bool = False,
) -> None:
    """A product of shape [*batch, *rows, columns], of `left(batch and row, step)` and `right(batch, step, column)`"""
    assert workload.anchor is not None
    dot, columns = dot_for(workload.anchor, k.cpu), workload.anchor.output.shape[-1]
    total_rows, row_bytes = dims.product(row_shape), depth * dtypes.ITEM_SIZE[dot.dtype]
    weight_bytes = row_bytes * columns if panels else k.cpu.l2_bytes
    limit = tiling.rows_per_block(k.cpu, tile, row_bytes, weight_bytes, workload.is_transposed)
    if not panels or panels.buffer.dtype in dtypes.HALVES:  # it is packed, or widened, again for each block
        limit = max(limit, _TILES_WORTH_PACKING * tile.rows)
    is_streamed, few = _is_bound_by_stores(workload, depth), 2 * tile.rows
    most: Dim = workload.settings.pick_size("block", few if is_streamed == 1 else limit, *tiling.BLOCK_BOUNDS)
    if not isinstance(is_streamed, int) and "block" not in forced(workload.anchor):
        most = dims.maximum(limit * (1 - is_streamed), few)
    height = tiling.even_block(total_rows, most, tile.rows)
    probe = tuple(Symbol("i", size) for size in batch_shape + row_shape)
    is_read_in_place = is_contiguous(lambda step: left(probe, step), depth, dot)
    if is_read_in_place:
        is_worth_copying = has_gaps and dims.estimate(columns) >= _PANELS_WORTH_A_COPY * tile.width
        is_read_in_place = not workload.settings.pick("copy", int(is_worth_copying), (0, 1))
    staged = None if is_read_in_place else k.scratch("left", dot.dtype, height * depth + dot.size - 1)

    def block(position: Shape) -> Block:
        batch, top = position[:-1], k.let("top", position[-1] * height)
        rows = k.let("rows", dims.minimum(height, total_rows - top))

        def index(row: Dim) -> Shape:
            return batch + dims.unflatten(top + row, row_shape)

        def stage() -> None:
            assert staged is not None
            _stage(k, matrix_at(staged[0], depth), lambda at, step: left(batch + at, step), row_shape, top, rows, depth)

        return Block(
            rows,
            stage if staged else None,
            lambda row, _, step: staged[row * depth + step] if staged else left(index(row), step),
            lambda step, column: right(batch, step, column),
            panels,
            lambda row, column, total: workload.finish((*index(row), column), total),
            0 if panels else dims.flatten(batch, batch_shape),
        )

    grid = (*batch_shape, dims.ceildiv(total_rows, height))
    gemm = Gemm(tile, height, {total_rows}, columns, 1, depth, dot, has_few_rows, tiling.may_be_gemv(total_rows))
    gemm.takes_whole_rows = is_streamed
    emit_gemm(k, workload, gemm, grid, block)


def _is_bound_by_stores(workload: Workload, depth: Dim) -> Dim:
    """1 for a shallow product with a large result. It writes a few whole rows at a time, which stream to memory."""
    assert workload.anchor is not None
    *outer, columns = workload.anchor.output.shape
    is_large = dims.is_less(_LARGE_SIDE - 1, dims.minimum(dims.product(outer), columns))
    return 0 if workload.is_transposed else dims.is_less(depth, _SHALLOW + 1) * is_large


def _stage(
    k: CpuBuilder,
    place: Callable[[Dim, Dim], Load],
    left: Callable[[Shape, Dim], Expr],
    row_shape: Shape,
    top: Dim,
    rows: Dim,
    depth: Dim,
) -> None:
    """Copies `rows` rows from `top`. If vectors must run down them, it takes one evenly spaced run at a time."""
    step = Symbol("step", depth)
    axes = Axes(row_shape, lambda index: (left(index, step),))
    *outer, length = axes.shape or (1,)

    def element(skipped: Dim, index: Callable[[Dim], Shape], row: Dim, position: Dim) -> Element:
        values = axes.values(index(row)[: len(axes.shape)]) | {step: position}
        return Element(place(skipped + row, position), scalar.substitute(axes.traced[0], values))

    if not outer or load_strides(axes.traced[0], step) <= {0, 1}:
        fill_plane(k, rows, depth, partial(element, 0, lambda row: dims.unflatten(top + row, (*outer, length))))
        return
    for run in k.range("run", dims.ceildiv(top + rows, length), start=top // length):
        first = k.let("first", dims.maximum(top - run * length, 0))
        count = k.let("count", dims.maximum(dims.minimum(top + rows - run * length, length) - first, 0))

        def index(row: Dim, run: Dim = run, first: Dim = first) -> Shape:
            return *dims.unflatten(run, outer), first + row

        fill_plane(k, count, depth, partial(element, run * length + first - top, index))


def dots(k: CpuBuilder, workload: Workload) -> None:
    """For a few long columns: vectors run along the depth, and each total is then summed across its lanes."""
    node = workload.anchor
    assert node is not None
    a, b = map(workload.operand, node.inputs)
    (*outer, columns), depth, dtype = node.output.shape, ops.matmul_depth(node), dtypes.compute_type(a.dtype)
    left, right = matmul_operands(node.output.shape, a, b)
    count, lanes = int(min(dims.upper(columns), _FEW_COLUMNS)), k.cpu.lanes(dtype)
    turned = matrix_at(k.scratch("columns", dtype, count * depth)[0], depth)
    staged, zero = k.var("staged", scalar.index_value(-1)), scalar.identity(Opcode.ADD, dtype)
    piece_size = long_sums.PIECE * lanes
    with k.parallel(outer, dims.product(outer) * depth * count // lanes) as (*batch, row):
        with k.if_changed(staged, dims.flatten(batch, outer[:-1]) if len(b.shape) > 2 else 0):
            for column in range(count):  # past a dynamic number of columns, the last is repeated
                for step, _ in k.vectors(depth, lanes):
                    k.assign(turned(column, step), right(tuple(batch), step, dims.minimum(column, columns - 1)))
        totals = [k.var("total", zero) for _ in range(count)]
        for piece in k.range("piece", dims.ceildiv(depth, piece_size)):
            first = piece * piece_size
            subtotals = [k.var("subtotals", zero, Lane(lanes)) for _ in totals]
            length = k.let("length", dims.minimum(piece_size, depth - first))
            for steps, lane in k.vector_groups(length, lanes, like=depth, unroll=max(INTERLEAVE // count, 1)):
                factors = {first + step: k.var("left", left(tuple(batch), row, first + step), lane) for step in steps}
                for column, subtotal in enumerate(subtotals):
                    products = [factor * turned(column, step) for step, factor in factors.items()]
                    k.assign(subtotal, subtotal + combined(Opcode.ADD, products))
            for total, subtotal in zip(totals, subtotals, strict=True):
                k.assign(total, total + Horizontal(dtype, Opcode.ADD, subtotal))
        for column, total in enumerate(totals):
            with k.if_positive(columns - column):
                k.assign(*workload.finish((*batch, row, column), total))


def _can_take_dots(node: Node) -> bool:
    """Whether both operands are likely to be contiguous along the depth. Weights are copied only once."""
    a, b = node.inputs
    is_turned_a, is_turned_b = (value.node is not None and ops.moves_last_axis(value.node) for value in (a, b))
    return not ops.is_widening(node) and not is_turned_a and (is_turned_b or b.shape[-1] == 1 or has_weights(node))


def _against_dots(node: Node) -> Dim:
    """Zero for the sizes at which they are faster than a GEMM. Copying a strided column takes a few rows' time."""
    *outer, columns = node.output.shape
    too_few_rows = dims.is_less(dims.product(outer), _ROWS_WORTH_A_GATHER) if has_weights(node) else 0
    return dims.is_less(_FEW_COLUMNS, columns) + dims.is_less(ops.matmul_depth(node), _LONG_DEPTH) + too_few_rows


DOTS = Template(
    "dots",
    dots,
    (ops.MATMUL,),
    supports=lambda node, cpu: not ops.is_widening(node) and node.output.shape[-1] in range(1, _FEW_COLUMNS + 1),
    pays_off=lambda node, cpu: not forced(node) and _can_take_dots(node) and dims.estimate(_against_dots(node)) == 0,
    weight_format=weight_format,
    rivals=("matmul",),
)
TEMPLATE = Template("matmul", matmul, (ops.MATMUL,), weight_format=weight_format)
