"""3x3 convolution by Winograd's F(4x4, 3x3), which takes a quarter of the multiplications.

Each 6x6 patch of the input is transformed; each of its 36 points is multiplied by that point's matrix
of weights; and the products are transformed back into 4x4 outputs. A block of patches stays in cache
through all three steps.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from relaxvm.codegen.target import Target
from relaxvm.codegen.templates import tiling
from relaxvm.codegen.templates.prefetch import prefetcher
from relaxvm.codegen.templates.register_tile import RegisterTile, matrix_at, panel_columns
from relaxvm.codegen.tir import Lane, Load
from relaxvm.codegen.tir_builder import KernelBuilder
from relaxvm.codegen.workload import Workload
from relaxvm.ir import dims, ops, scalar
from relaxvm.ir.dims import Dim, Shape
from relaxvm.ir.graph import Node
from relaxvm.ir.ops.packed import FAR, NEAR
from relaxvm.ir.ops.packed import WINOGRAD_POINTS as PATCH
from relaxvm.ir.scalar import Expr

_OUTPUTS = 4  # along each side of a patch
_PATCHES_PER_BLOCK = 24
_TRANSFORM_CYCLES = 200  # for one patch and one vector of channels
_MEMORY_BYTES_PER_CYCLE = 4
_TYPICAL_SIDE = 224


def _patch_grid(node: Node) -> Shape:
    return tuple(dims.ceildiv(size, _OUTPUTS) for size in node.output.shape[1:-1])


def suits(node: Node) -> bool:
    if node.op is not ops.CONV or node.attrs["groups"] > 1 or node.output.dtype != "float32":
        return False
    return [(axis.size, axis.stride, axis.dilation) for axis in node.attrs["window"]] == [(3, 1, 1)] * 2


def pays_off(node: Node, target: Target) -> bool:
    """Whether it clearly beats direct convolution, given that it has four times the weights to fetch."""
    filters, _, _, channels = map(dims.estimate, node.inputs[1].shape)
    pixels, patches = (
        dims.estimate(dims.product(shape), _TYPICAL_SIDE) for shape in (node.output.shape[1:-1], _patch_grid(node))
    )
    lanes = target.lanes("float32")
    per_product = channels * -(-filters // lanes) / 2
    products = PATCH**2 * max(patches * per_product, channels * filters * 4 / _MEMORY_BYTES_PER_CYCLE)
    transforms = patches * _TRANSFORM_CYCLES * (-(-channels // lanes) + -(-filters // lanes))
    return products + transforms < 0.8 * 9 * pixels * per_product


def _block_size(node: Node) -> Dim:
    """An even number of blocks shares well between two threads."""
    patches = dims.product(_patch_grid(node))
    blocks = dims.ceildiv(patches, _PATCHES_PER_BLOCK)
    return dims.ceildiv(patches, dims.maximum(blocks // 2 * 2, 1))


def choose_tile(node: Node, target: Target, width: Dim | None) -> tiling.Tile:
    tile = tiling.choose_tile(target, "float32", _block_size(node), node.output.shape[-1], width)
    return tile._replace(
        rows=dims.estimate(tiling.even_block(dims.estimate(_block_size(node), _TYPICAL_SIDE), tile.rows))
    )


def _fma(x: Expr, factor: float, y: Expr) -> Expr:
    return scalar.apply("fma", x, factor, y)


def _to_points(d: Sequence[Expr]) -> list[Expr]:
    zero, infinity = (_fma(d[at], (NEAR * FAR) ** 2, _fma(d[at + 2], -(NEAR**2 + FAR**2), d[at + 4])) for at in (0, 1))
    pairs = []
    for point, other in ((NEAR, FAR), (FAR, NEAR)):
        even, odd = _fma(d[2], -(other**2), d[4]), _fma(d[1], -(other**2), d[3])
        pairs += [_fma(odd, point, even), _fma(odd, -point, even)]
    return [zero, *pairs, infinity]


def _to_outputs(m: Sequence[Expr]) -> list[Expr]:
    near_sum, near_gap, far_sum, far_gap = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + near_sum + far_sum,
        _fma(far_gap, FAR, near_gap * NEAR),
        _fma(far_sum, FAR**2, near_sum * NEAR**2),
        _fma(far_gap, FAR**3, _fma(near_gap, NEAR**3, m[5])),
    ]


def _transformed(
    k: KernelBuilder, transform: Callable[..., list[Expr]], read: Callable[[int], Expr], lane: Lane
) -> list[Expr]:
    """Reads a line of a patch into registers first, so that it can be overwritten in place."""
    return transform([k.var("point", read(number), lane) for number in range(PATCH)])


def winograd(k: KernelBuilder, workload: Workload, tile: tiling.Tile) -> None:
    node = workload.anchor
    assert node is not None
    x, panels = workload.operand(node.inputs[0]), workload.panels(node.inputs[1])
    assert panels is not None
    batch, height, width, filters = node.output.shape
    channels, grid = node.inputs[1].shape[-1], _patch_grid(node)
    patches, block_size = dims.product(grid), dims.round_up(_block_size(node), tile.rows)
    # One more vector for each patch keeps a tile's rows out of each other's cache sets.
    input_stride, product_stride = PATCH**2 * channels + tile.lanes, PATCH**2 * tile.width
    inputs, products = (
        k.scratch("inputs", "float32", block_size * input_stride),
        k.scratch("products", "float32", block_size * product_stride),
    )

    def input_at(patch: Dim, i: Dim, j: Dim, channel: Dim) -> Load:
        return inputs[patch * input_stride + (i * PATCH + j) * channels + channel]

    def product_at(patch: Dim, i: Dim, j: Dim, column: Dim) -> Load:
        return products[patch * product_stride + (i * PATCH + j) * tile.width + column]

    def corner(number: Dim) -> list[Dim]:
        return [k.let("corner", position * _OUTPUTS) for position in dims.unflatten(number, grid)]

    def transform_input(image: Dim, number: Dim, patch: Dim) -> None:
        top, left = (at - axis.before for at, axis in zip(corner(number), node.attrs["window"], strict=True))

        def pixel(j: Dim, channel: Dim, i: int) -> Expr:
            margins = scalar.margins_within((top + i, left + j), x.shape[1:3])
            return scalar.guard(
                margins, lambda: x[image, top + i, left + j, channel], lambda: scalar.Const("float32", 0)
            )

        for j in k.range("j", PATCH):
            for channel, lane in k.vectors(channels, tile.lanes):
                for i, value in enumerate(_transformed(k, _to_points, partial(pixel, j, channel), lane)):
                    k.assign(input_at(patch, i, j, channel), value)
        for row in k.range("i", PATCH):
            for channel, lane in k.vectors(channels, tile.lanes):
                line = partial(input_at, patch, row, channel=channel)
                for column, value in enumerate(_transformed(k, _to_points, line, lane)):
                    k.assign(line(column), value)

    def transform_output(image: Dim, number: Dim, patch: Dim, panel: Dim, columns: Dim) -> None:
        top, left = corner(number)
        for j in k.range("j", PATCH):
            for column, lane in k.vectors(tile.width, tile.lanes):
                line = partial(product_at, patch, j=j, column=column)
                for i, value in enumerate(_transformed(k, _to_outputs, line, lane)):
                    k.assign(line(i), value)
        for row in k.range("i", dims.minimum(_OUTPUTS, height - top)):
            for column, lane in k.vectors(columns, tile.lanes, like=filters):
                outputs = _transformed(k, _to_outputs, partial(product_at, patch, row, column=column), lane)
                for offset, value in enumerate(outputs):
                    for _ in k.only_if_positive(width - left - offset if offset and width % _OUTPUTS != 0 else 1):
                        k.assign(
                            *workload.finish((image, top + row, left + offset, panel * tile.width + column), value)
                        )

    staged = k.var("staged", scalar.index_value(-1))
    blocks = dims.ceildiv(patches, block_size)
    cycles = batch * patches * PATCH**2 * channels * filters // (2 * tile.lanes)
    with k.parallel([batch, blocks, panels.shape[1]], cycles) as (image, block, panel):
        first = k.let("first", block * block_size)
        count = k.let("count", dims.minimum(block_size, patches - first))
        tiles = k.let("tiles", dims.ceildiv(count, tile.rows))
        with k.when_changed(staged, image * blocks + block):
            # The last tile repeats the last patch rather than need code of its own.
            for patch in k.range("patch", tiles * tile.rows):
                transform_input(image, first + dims.minimum(patch, count - 1), patch)
        for point in k.range("point", PATCH**2):
            weights = panels.buffer[panels.start(0, panel).offset + point * channels * tile.width]
            for number in k.range("tile", tiles):
                registers = RegisterTile(k, tile, "float32")
                registers.accumulate(
                    channels,
                    matrix_at(input_at(number * tile.rows, 0, point, 0), input_stride),
                    matrix_at(weights, tile.width),
                    hint=prefetcher(k, tile, weights, channels, number * channels, tiles),
                )
                registers.store(matrix_at(product_at(number * tile.rows, 0, point, 0), product_stride))
        columns = panel_columns(k, tile, panel, filters)
        for patch in k.range("patch", count):
            transform_output(image, first + patch, patch, panel, columns)
