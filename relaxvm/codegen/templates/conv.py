"""Direct convolution, as a register-tiled product whose rows are output pixels.

A block is a band of output rows. Its input is copied to scratch with the padding written out, so the
inner loop has no bounds to check, and whatever was fused in front (a transpose, say) happens in the copy.
"""

from __future__ import annotations

import math
from functools import partial

from relaxvm import dtypes
from relaxvm.codegen.target import Target
from relaxvm.codegen.templates import tiling
from relaxvm.codegen.templates.loops import fill_plane
from relaxvm.codegen.templates.matmul import emit_rows_product
from relaxvm.codegen.templates.product import Block, Product, emit_product
from relaxvm.codegen.tir import Buffer
from relaxvm.codegen.tir_builder import KernelBuilder
from relaxvm.codegen.workload import Element, Workload
from relaxvm.ir import dims, scalar
from relaxvm.ir.dims import Dim, Shape
from relaxvm.ir.graph import Node
from relaxvm.ir.scalar import Expr, Reader
from relaxvm.ir.window import Window


def _is_pointwise(node: Node) -> bool:
    return node.attrs["groups"] == 1 and all(axis.size == 1 and not axis.is_padded for axis in node.attrs["window"])


def choose_tile(node: Node, target: Target, width: Dim | None) -> tiling.Tile:
    shape = node.output.shape
    rows = dims.product(shape[:-1] if _is_pointwise(node) else shape[1:-1])
    return tiling.choose_tile(target, node.output.dtype, rows, shape[-1] // node.attrs["groups"], width)


def conv(k: KernelBuilder, workload: Workload, tile: tiling.Tile) -> None:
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

    if _is_pointwise(node):
        split = 1 if workload.is_transposed else 0  # channels-first pixels are adjacent only within an image
        emit_rows_product(
            k,
            workload,
            tile,
            (batch, *sizes)[:split],
            (batch, *sizes)[split:],
            channels,
            left=lambda index, step: x[index[0], *sources(index[1:], (0,) * len(window)), step],
            right=lambda _, step, column: weight_at(0, step, column),
            panels=panels,
        )
        return

    dtype = dtypes.compute_type(x.dtype)
    pixel_bytes, pixels_per_row = channels * dtypes.ITEM_SIZE[dtype], dims.product(sizes[1:])
    pixels = tiling.rows_per_block(
        k.target,
        tile,
        pixel_bytes * dims.product(axis.stride for axis in window),
        pixel_bytes * dims.product(axis.size for axis in window) * columns,
    )
    # Neighbouring bands copy their overlap twice, so a band is several times as tall as that.
    overlap = max(window[0].span - window[0].stride, 0)
    tallest = dims.maximum(pixels // pixels_per_row, max(3 * overlap // window[0].stride, 1))
    height = tiling.even_block(sizes[0], tallest)
    band_shape = (*(axis.extent(size) for axis, size in zip(window, (height, *sizes[1:]), strict=True)), channels)
    band = k.scratch("band", dtype, dims.product(band_shape))
    # Undilated taps along the last axis are adjacent in the band, so they join the channels in one run.
    taps_per_run = window[-1].size if window[-1].dilation == 1 else 1
    segment_shape = [*(axis.size for axis in window[:-1]), window[-1].size // taps_per_run]

    def block(position: Shape) -> Block:
        image, group, top = position[0], position[1], position[2] * height
        rows = k.let("band_rows", dims.minimum(height, sizes[0] - top))
        origin = sources((top, *[0] * len(sizes[1:])), (0,) * len(window))

        def left(row: Dim, segment: Dim, step: Dim) -> Expr:
            read = sources(dims.unflatten(row, (height, *sizes[1:])), dims.unflatten(segment, segment_shape))
            padded = [at + axis.before for at, axis in zip(read, window, strict=True)]
            return band[dims.flatten([*padded, step], band_shape)]

        def finish(row: Dim, column: Dim, total: Expr) -> Element:
            first, *rest = dims.unflatten(row, (height, *sizes[1:]))
            return workload.finish((image, top + first, *rest, group * columns + column), total)

        extents = (window[0].extent(rows), *band_shape[1:])
        return Block(
            rows * pixels_per_row,
            partial(_stage_band, k, x, (image, *origin, group * channels), extents, band, band_shape),
            left,
            partial(weight_at, group),
            partial(panels.start, group) if panels else None,
            finish,
        )

    grid = (batch, node.attrs["groups"], dims.ceildiv(sizes[0], height))
    row_counts = {height * pixels_per_row, sizes[0] % height * pixels_per_row}
    segments, run = math.prod(segment_shape), taps_per_run * channels
    emit_product(k, workload, Product(tile, grid, height * pixels_per_row, row_counts, columns, segments, run, block))


def _stage_band(k: KernelBuilder, x: Reader, origin: Shape, extents: Shape, band: Buffer, band_shape: Shape) -> None:
    """Copies the box of `x` that starts at `origin`, with zeros wherever it lies outside the image."""
    image, *outer_origin, left, first_channel = origin
    *outer_extents, width, channels = extents

    def stage_line(outer: Shape) -> None:
        source = [start + offset for start, offset in zip(outer_origin, outer, strict=True)]
        margins = scalar.margins_within(source, x.shape[1:-2])
        is_inside = k.let("is_inside", dims.product(dims.is_less(-1, margin) for margin in margins))
        first = k.let("first", dims.clamp(-left, 0, width))
        count = k.let("count", dims.maximum(dims.minimum(x.shape[-2] - left, width) - first, 0))
        line = dims.flatten((*outer, 0, 0), band_shape)
        for start, stop in ((0, first), (first + count * is_inside, width)):
            for position, _ in k.vectors((stop - start) * channels, k.target.lanes(band.dtype)):
                k.assign(band[line + start * channels + position], scalar.identity("add", band.dtype))

        def element(pixel: Dim, channel: Dim) -> Element:
            value = x[image, *source, left + first + pixel, first_channel + channel]
            return Element(band[line + (first + pixel) * channels + channel], value)

        for _ in k.only_if_positive(is_inside):
            fill_plane(k, count, channels, element)

    for outer in k.grid("y", outer_extents):
        stage_line(outer)
