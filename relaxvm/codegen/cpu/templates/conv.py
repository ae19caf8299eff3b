"""Direct convolution, as a GEMM whose rows are output pixels. A block is a band of output rows."""

from __future__ import annotations

from functools import partial

from relaxvm import dtypes
from relaxvm.codegen.cpu.builder import CpuBuilder
from relaxvm.codegen.cpu.isa import Cpu
from relaxvm.codegen.cpu.templates import tiling
from relaxvm.codegen.cpu.templates.gemm import Block, Gemm, emit_gemm
from relaxvm.codegen.cpu.templates.im2col import Im2col, taps_per_run
from relaxvm.codegen.cpu.templates.matmul import emit_rows_gemm
from relaxvm.codegen.cpu.templates.operands import dot_for, gemm_format, without_spare_registers
from relaxvm.codegen.kernels.settings import Settings
from relaxvm.codegen.kernels.template import Template
from relaxvm.codegen.kernels.workload import Element, Workload
from relaxvm.ir import dims, ops
from relaxvm.ir.dims import Dim, Shape
from relaxvm.ir.graph import Node
from relaxvm.ir.scalar import Expr
from relaxvm.ir.weight_formats.panels import WeightFormat
from relaxvm.ir.window import Window


def is_pointwise(node: Node) -> bool:
    return node.attrs["groups"] == 1 and all(axis.size == 1 and not axis.is_padded for axis in node.attrs["window"])


def pick_tile(node: Node, cpu: Cpu, settings: Settings) -> tiling.Tile:
    shape = node.output.shape
    rows, columns = dims.product(shape[:-1] if is_pointwise(node) else shape[1:-1]), shape[-1] // node.attrs["groups"]
    cpu = without_spare_registers(cpu, dot_for(node, cpu))
    return tiling.pick_tile(
        settings,
        tiling.choose_tile(cpu, node.output.dtype, rows, columns, tiling.packed_width(node), is_shared_out=True),
    )


def weight_format(node: Node, cpu: Cpu) -> WeightFormat:
    run = taps_per_run(node.attrs["window"]) * node.inputs[1].shape[-1]
    return gemm_format(node, cpu, pick_tile(node, cpu, Settings(node)).width, run)


def conv(k: CpuBuilder, workload: Workload) -> None:
    assert workload.anchor is not None
    emit_conv(k, workload, pick_tile(workload.anchor, k.cpu, workload.settings))


def emit_conv(k: CpuBuilder, workload: Workload, tile: tiling.Tile) -> None:
    node = workload.anchor
    assert node is not None
    x, weight = map(workload.operand, node.inputs)
    window: Window = node.attrs["window"]
    panels = workload.panels(node.inputs[1])
    batch, *sizes, filters = node.output.shape
    channels, columns = weight.shape[-1], filters // node.attrs["groups"]

    def weight_at(group: Dim, depth: Dim, column: Dim) -> Expr:
        return weight[group * columns + column, *dims.unflatten(depth, weight.shape[1:])]

    def sources(outputs: Shape, taps: Shape) -> list[Dim]:
        return [axis.source(*pair) for axis, *pair in zip(window, outputs, taps, strict=True)]

    if is_pointwise(node):
        split = 1 if workload.is_transposed else 0  # channels-first pixels are adjacent only within an image
        emit_rows_gemm(
            k,
            workload,
            tile,
            (batch, *sizes)[:split],
            (batch, *sizes)[split:],
            channels,
            left=lambda index, step: x[index[0], *sources(index[1:], (0,) * len(window)), step],
            right=lambda _, step, column: weight_at(0, step, column),
            panels=panels,
            has_gaps=window[-1].stride > 1,
        )
        return

    staged_type = x.dtype if ops.is_widening(node) else dot_for(node, k.cpu).dtype
    pixel_bytes, pixels_per_row = channels * dtypes.ITEM_SIZE[staged_type], dims.product(sizes[1:])
    pixels = tiling.rows_per_block(
        k.cpu,
        tile,
        pixel_bytes * dims.product(axis.stride for axis in window),
        pixel_bytes * dims.product(axis.size for axis in window) * columns,
        workload.is_transposed and len(window) == 1,  # an image's bands are whole rows anyway
    )
    pixels = workload.settings.pick_size("block", pixels, *tiling.BLOCK_BOUNDS)
    # Neighbouring bands copy their overlap twice, so a band is several times as tall as that.
    overlap = max(window[0].span - window[0].stride, 0)
    tallest = dims.maximum(pixels // pixels_per_row, max(3 * overlap // window[0].stride, 1))
    height = tiling.even_block(sizes[0], tallest)
    im2col = Im2col(k, workload, height)

    def block(position: Shape) -> Block:
        image, group, top = position[0], position[1], position[2] * height
        rows = k.let("band_rows", dims.minimum(height, sizes[0] - top))

        def finish(row: Dim, column: Dim, total: Expr) -> Element:
            first, *rest = dims.unflatten(row, (height, *sizes[1:]))
            return workload.finish((image, top + first, *rest, group * columns + column), total)

        return Block(
            rows * pixels_per_row,
            partial(im2col.stage, image, group, top, rows),
            im2col.left,
            partial(weight_at, group),
            panels,
            finish,
            group,
        )

    grid = (batch, node.attrs["groups"], dims.ceildiv(sizes[0], height))
    row_counts = {height * pixels_per_row, sizes[0] % height * pixels_per_row}
    gemm = Gemm(tile, height * pixels_per_row, row_counts, columns, im2col.segments, im2col.run, im2col.dot)
    gemm.may_be_gemv = tiling.may_be_gemv(dims.product(sizes))
    emit_gemm(k, workload, gemm, grid, block)


TEMPLATE = Template(
    "conv",
    conv,
    (ops.CONV,),
    supports=lambda node, cpu: not ops.is_depthwise(node),
    weight_format=weight_format,
    rivals=("winograd",),
)
