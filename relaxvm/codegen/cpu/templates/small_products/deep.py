"""A small result of a deep product, such as a covariance.

The GEMM packs a panel's whole depth before it multiplies, which leaves the cache, and only a few rows then read it.
This packs one slice of the depth at a time.
"""

from __future__ import annotations

from functools import partial

from relaxvm.codegen.cpu.builder import CpuBuilder
from relaxvm.codegen.cpu.isa import Cpu
from relaxvm.codegen.cpu.planes import fill_plane
from relaxvm.codegen.cpu.templates.gemm import parts_of_items
from relaxvm.codegen.cpu.templates.microkernel import Microkernel
from relaxvm.codegen.cpu.templates.small_products.product import (
    DTYPE,
    LONGEST_SIDE,
    ROWS,
    Product,
    Stored,
    tiles_across,
)
from relaxvm.codegen.cpu.versions import Version
from relaxvm.codegen.kernels.workload import Element, Workload, matrix_at
from relaxvm.ir import dims
from relaxvm.ir.dims import Dim, Shape
from relaxvm.ir.scalar import Expr

_SLICE, _DEEP = 256, 2048  # steps
_WIDEST = 12  # vectors, beyond which the GEMM's taller tiles win


def versions(workload: Workload, cpu: Cpu) -> list[Version]:
    product = Product.of(workload)
    if product is None:
        return []
    *batch, rows, columns = product.shape
    sharing = rows * dims.product(batch) if product.shares_right else rows
    penalties = [
        dims.is_less(min(LONGEST_SIDE, _WIDEST * cpu.lanes(DTYPE)), dims.maximum(sharing, columns)),
        dims.is_less(product.depth, _DEEP),
        dims.is_less(rows, 2),
    ]
    return [(sum(penalties), partial(_emit, product))]


def _emit(product: Product, k: CpuBuilder) -> None:
    (*outer, rows, columns), depth = product.shape, product.depth
    packed = product.panels(k, _SLICE)
    totals = matrix_at(k.scratch("totals", DTYPE, LONGEST_SIDE * LONGEST_SIDE)[0], LONGEST_SIDE)
    tiles = dims.ceildiv(dims.clamp(rows, 1, LONGEST_SIDE), ROWS)
    parts = parts_of_items(k, dims.product(outer), tiles)
    with k.parallel([*outer, parts], dims.product(product.shape) * depth // k.lanes(DTYPE)) as (*position, part):
        batch = tuple(position)
        first_tile, end_tile = (k.let("tile", tiles * number // parts) for number in (part, part + 1))
        for number in k.range("slice", dims.ceildiv(depth, _SLICE)):
            start = number * _SLICE
            steps = k.let("steps", dims.clamp(depth - start, 1, _SLICE))
            fill_plane(k, steps, columns, partial(product.packing, packed, batch, start))
            for tile in k.range("tile", end_tile, start=first_tile):
                for first, shape in tiles_across(k, columns, is_padded=True):
                    registers = Microkernel(k, shape, DTYPE)
                    left = partial(_left, product, batch, k.let("last", rows - 1), tile * ROWS, start)
                    registers.accumulate(steps, left, _from(packed, 0, first), unrolled=True)
                    with k.if_positive(number):
                        registers.add(_from(totals, tile * ROWS, first))
                    registers.store(_from(totals, tile * ROWS, first))
        top = first_tile * ROWS

        def result(row: Dim, column: Dim) -> Element:
            return product.workload.finish((*batch, top + row, column), totals(top + row, column))

        fill_plane(k, k.let("rows", dims.maximum(dims.minimum(end_tile * ROWS, rows) - top, 0)), columns, result)


def _left(product: Product, batch: Shape, last: Dim, top: Dim, start: Dim, row: Dim, step: Dim) -> Expr:
    """Past the end the last row is repeated, for totals that nothing reads."""
    return product.left(batch, dims.clamp(last, 0, top + row), start + step)


def _from(matrix: Stored, top: Dim, first: Dim) -> Stored:
    return lambda row, column: matrix(top + row, first + column)
