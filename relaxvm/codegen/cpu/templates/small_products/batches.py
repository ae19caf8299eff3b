"""A batch of matrices that turn out to be small, for which the GEMM's blocks and edges cost more than its arithmetic.

An item takes several whole matrices. A matrix's last tile overlaps the one above it, and its last vector is masked or
overlaps too. The sums are in the GEMM's order, so they have the same bits.
"""

from __future__ import annotations

from functools import partial

from relaxvm.codegen.cpu.builder import CpuBuilder
from relaxvm.codegen.cpu.isa import Cpu
from relaxvm.codegen.cpu.planes import fill_plane
from relaxvm.codegen.cpu.templates.gemm import is_light
from relaxvm.codegen.cpu.templates.microkernel import Matrix, Microkernel
from relaxvm.codegen.cpu.templates.small_products.product import DTYPE, LONGEST_SIDE, ROWS, Product, tiles_across
from relaxvm.codegen.cpu.templates.tiling import Tile
from relaxvm.codegen.cpu.versions import Version
from relaxvm.codegen.kernels.workload import Workload
from relaxvm.codegen.tir.nodes import Lane
from relaxvm.ir import dims, scalar
from relaxvm.ir.dims import Dim, Shape, Symbol

_LONGEST_DEPTH = 64
_PRODUCTS_PER_ITEM = 1 << 16


def versions(workload: Workload, cpu: Cpu) -> list[Version]:
    """There is none unless the epilogue can be repeated for each of the totals."""
    product = Product.of(workload)
    if product is None or product.shares_right:
        return []
    *batch, rows, columns = product.shape
    index = tuple(Symbol("i", size) for size in (*batch, rows))
    if not is_light(workload.finish((*index, 0), scalar.Const(DTYPE, 0)).value):
        return []
    fewest_columns = 1 if cpu.has_fast_masked_stores else cpu.lanes(DTYPE) // 2
    penalties = [
        dims.is_less(LONGEST_SIDE, dims.maximum(rows, columns)),
        dims.is_less(_LONGEST_DEPTH, product.depth),
        dims.is_less(rows, ROWS),
        dims.is_less(columns, fewest_columns),
        dims.is_less(dims.product(batch), 2 * max(cpu.threads, 2)),  # threads cannot share a matrix
    ]
    return [(sum(penalties), partial(_emit, product))]


def _steps(product: Product) -> Dim:
    """The depth, with its bound."""
    return dims.minimum(product.depth, _LONGEST_DEPTH)


def _emit(product: Product, k: CpuBuilder) -> None:
    (*outer, count, rows, columns), is_padded = product.shape, k.cpu.has_fast_masked_stores
    packed = product.panels(k, _steps(product), is_padded)
    work = rows * columns * (_steps(product) + 8)
    together = dims.maximum(_PRODUCTS_PER_ITEM // dims.maximum(work, 1), 1)
    cycles = dims.product([*outer, count]) * work // (2 * k.lanes(DTYPE))
    with k.parallel([*outer, dims.ceildiv(count, together)], cycles) as (*position, group):
        for number in k.range("matrix", dims.minimum(count, (group + 1) * together), start=group * together):
            batch = (*position, number)
            fill_plane(k, product.depth, columns, partial(product.packing, packed, batch, 0))
            for top in k.overlapping(rows, ROWS, ROWS):
                for first, tile in tiles_across(k, columns, is_padded):
                    _multiply(k, product, packed, batch, top, first, tile)


def _multiply(k: CpuBuilder, product: Product, packed: Matrix, batch: Shape, top: Dim, first: Dim, tile: Tile) -> None:
    registers, columns = Microkernel(k, tile, DTYPE), product.shape[-1]
    loaded = {column: first + column for column in registers.columns}
    stored, last, start = dict(loaded), registers.columns[-1], first + tile.width - tile.lanes
    if k.cpu.has_fast_masked_stores:
        stored[last] = start + Lane(tile.lanes, k.let("rest", dims.clamp(columns - start, 0, tile.lanes)))
    else:
        loaded[last] = stored[last] = k.let("at", dims.clamp(columns - tile.lanes, 0, start)) + registers.lane
    registers.accumulate(
        _steps(product),
        lambda row, step: product.left(batch, top + row, step),
        lambda step, column: packed(step, loaded[column]),
        unrolled=False,
    )
    for (row, column), total in registers.totals.items():
        k.assign(*product.workload.finish((*batch, top + row, stored[column]), total))
