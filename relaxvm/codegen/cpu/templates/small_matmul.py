"""A batch of matrices that turn out to be small, for which the GEMM's blocks and edges cost more than its arithmetic.

An item takes several whole matrices. A matrix's last tile overlaps the one above it, and its last vector is masked or
overlaps too. The sums are in the GEMM's order, so they have the same bits.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from relaxvm.codegen.cpu.builder import CpuBuilder
from relaxvm.codegen.cpu.isa import Cpu
from relaxvm.codegen.cpu.planes import fill_plane
from relaxvm.codegen.cpu.templates import tiling
from relaxvm.codegen.cpu.templates.gemm import is_light
from relaxvm.codegen.cpu.templates.microkernel import Matrix, Microkernel
from relaxvm.codegen.cpu.templates.tiling import Tile
from relaxvm.codegen.cpu.versions import Version
from relaxvm.codegen.kernels.workload import Element, Workload, matrix_at
from relaxvm.codegen.tir.nodes import Lane, Load
from relaxvm.ir import dims, ops, scalar
from relaxvm.ir.dims import Dim, Shape, Symbol
from relaxvm.ir.opcodes import Opcode
from relaxvm.ir.ops.linear import matmul_operands

_LONGEST_SIDE, _LONGEST_DEPTH = 128, 64
_ROWS, _MOST_VECTORS = 4, 4  # of a tile
_PRODUCTS_PER_ITEM = 1 << 16
_DTYPE = "float32"


def versions(workload: Workload, cpu: Cpu) -> list[Version]:
    """There is none unless the left operand can be read in place, and the epilogue repeated for each of the totals."""
    node = workload.anchor
    assert node is not None
    if node.output.dtype != _DTYPE or node.inputs[1].rank == 2:
        return []
    product = _Product(workload)
    *batch, rows, columns = product.shape
    index = tuple(Symbol("i", size) for size in (*batch, rows))
    is_in_place = isinstance(product.left(index[:-1], index[-1], Symbol("step", product.depth)), Load)
    if not is_in_place or not is_light(workload.finish((*index, 0), scalar.Const(_DTYPE, 0)).value):
        return []
    fewest_columns = 1 if cpu.has_fast_masked_stores else cpu.lanes(_DTYPE) // 2
    penalties = [
        dims.is_less(_LONGEST_SIDE, dims.maximum(rows, columns)),
        dims.is_less(_LONGEST_DEPTH, product.depth),
        dims.is_less(rows, _ROWS),
        dims.is_less(columns, fewest_columns),
        dims.is_less(dims.product(batch), 2 * max(cpu.threads, 2)),  # threads cannot share a matrix
    ]
    return [(sum(penalties), product.emit)]


class _Product:
    def __init__(self, workload: Workload) -> None:
        node = workload.anchor
        assert node is not None
        self.workload, self.shape, self.depth = workload, node.output.shape, ops.matmul_depth(node)
        self.left, self.right = matmul_operands(self.shape, *map(workload.operand, node.inputs))
        self.steps = dims.minimum(self.depth, _LONGEST_DEPTH)  # the depth, with its bound

    def emit(self, k: CpuBuilder) -> None:
        (*outer, count, rows, columns), lanes = self.shape, k.lanes(_DTYPE)
        pitch = dims.round_up(dims.clamp(columns, 1, _LONGEST_SIDE), lanes)
        packed = matrix_at(k.scratch("right", _DTYPE, self.steps * pitch)[0], pitch)
        # Leftovers in the unused columns could be denormal, and so slow.
        for step in k.range("step", self.steps if k.cpu.has_fast_masked_stores else 0):
            k.assign(packed(step, pitch - lanes + Lane(lanes)), scalar.Const(_DTYPE, 0))

        def packing(batch: Shape, step: Dim, column: Dim) -> Element:
            return Element(packed(step, column), self.right(batch, step, column))

        work = rows * columns * (self.steps + 8)
        together = dims.maximum(_PRODUCTS_PER_ITEM // dims.maximum(work, 1), 1)
        cycles = dims.product([*outer, count]) * work // (2 * lanes)
        with k.parallel([*outer, dims.ceildiv(count, together)], cycles) as (*position, group):
            for number in k.range("matrix", dims.minimum(count, (group + 1) * together), start=group * together):
                batch = (*position, number)
                fill_plane(k, self.depth, columns, partial(packing, batch))
                for top in k.overlapping(rows, _ROWS, _ROWS):
                    for first, tile in _tiles_across(k, columns):
                        self._multiply(k, packed, batch, top, first, tile)

    def _multiply(self, k: CpuBuilder, packed: Matrix, batch: Shape, top: Dim, first: Dim, tile: Tile) -> None:
        registers, columns = Microkernel(k, tile, _DTYPE), self.shape[-1]
        loaded = {column: first + column for column in registers.columns}
        stored, last, start = dict(loaded), registers.columns[-1], first + tile.width - tile.lanes
        if k.cpu.has_fast_masked_stores:
            stored[last] = start + Lane(tile.lanes, k.let("rest", dims.clamp(columns - start, 0, tile.lanes)))
        else:
            loaded[last] = stored[last] = k.let("at", dims.clamp(columns - tile.lanes, 0, start)) + registers.lane
        registers.accumulate(
            self.steps,
            lambda row, step: self.left(batch, top + row, step),
            lambda step, column: packed(step, loaded[column]),
            unrolled=False,
        )
        for (row, column), total in registers.totals.items():
            k.assign(*self.workload.finish((*batch, top + row, stored[column]), total))


def _tiles_across(k: CpuBuilder, columns: Dim) -> Iterator[tuple[Dim, Tile]]:
    """Loops over the widest that fit the registers, and then one for the vectors left. Yields their first columns."""
    lanes = k.lanes(_DTYPE)
    widest = max(size for size in range(1, _MOST_VECTORS + 1) if tiling.fits(k.cpu, Tile(_ROWS, size, lanes)))
    is_narrow = 0 if k.cpu.has_fast_masked_stores else dims.is_less(columns, lanes)
    vectors = dims.ceildiv(columns, lanes) * (1 - is_narrow)
    for panel in k.range("panel", vectors // widest):
        yield panel * widest * lanes, Tile(_ROWS, widest, lanes)
    for size in range(1, widest):
        with k.if_(scalar.apply(Opcode.EQUAL, scalar.index_value(vectors % widest), size)):
            yield vectors // widest * widest * lanes, Tile(_ROWS, size, lanes)
    if is_narrow != 0:
        with k.if_positive(is_narrow):
            yield 0, Tile(_ROWS, 2, lanes // 2)
