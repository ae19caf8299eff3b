"""A batch of matrices that turn out to be small, for which the GEMM's blocks and edges cost more than its arithmetic.

An item takes several whole matrices. A matrix's last tile overlaps the one above it, and its last vector is masked or
overlaps too. The sums are in the GEMM's order, so they have the same bits.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from relaxvm.codegen.cpu.builder import CpuBuilder
from relaxvm.codegen.cpu.isa import Cpu
from relaxvm.codegen.cpu.planes import fill_plane
from relaxvm.codegen.cpu.templates import tiling
from relaxvm.codegen.cpu.templates.gemm import is_light
from relaxvm.codegen.cpu.templates.microkernel import Microkernel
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
    product = _Product(workload)
    *batch, rows, columns = product.shape
    index = tuple(Symbol("i", size) for size in (*batch, rows))
    sample = product.left(index[:-1], index[-1], Symbol("step", product.depth))
    if not product.is_batch_of_floats or not isinstance(sample, Load):
        return []
    if not is_light(workload.finish((*index, 0), scalar.Const(_DTYPE, 0)).value):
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
        self.is_batch_of_floats = node.output.dtype == _DTYPE and node.inputs[1].rank > 2

    def emit(self, k: CpuBuilder) -> None:
        (*outer, count, rows, columns), lanes = self.shape, k.lanes(_DTYPE)
        steps, pitch = (
            dims.minimum(self.depth, _LONGEST_DEPTH),
            dims.round_up(dims.minimum(columns, _LONGEST_SIDE), lanes),
        )
        packed = matrix_at(k.scratch("right", _DTYPE, steps * pitch)[0], pitch)
        # Leftovers in the unused columns could be denormal, and so slow.
        for step in k.range("step", steps if k.cpu.has_fast_masked_stores else 0):
            k.assign(packed(step, dims.maximum(pitch - lanes, 0) + Lane(lanes)), scalar.Const(_DTYPE, 0))

        def multiply(batch: Shape, top: Dim, first: Dim, tile: Tile) -> None:
            registers, last = Microkernel(k, tile, _DTYPE), (tile.vectors - 1) * tile.lanes
            loaded = {column: first + column for column in registers.columns}
            stored, end = dict(loaded), registers.columns[-1]
            if k.cpu.has_fast_masked_stores:
                rest = k.let("rest", dims.clamp(columns - first - last, 0, lanes))
                stored[end] = first + last + Lane(lanes, rest)
            else:
                start = k.let("at", dims.clamp(columns - tile.lanes, 0, first + last))
                loaded[end] = stored[end] = start + registers.lane
            registers.accumulate(
                steps,
                lambda row, step: self.left(batch, top + row, step),
                lambda step, column: packed(step, loaded[column]),
                unrolled=False,
            )
            for (row, column), total in registers.totals.items():
                k.assign(*self.workload.finish((*batch, top + row, stored[column]), total))

        widest = max(size for size in range(1, _MOST_VECTORS + 1) if tiling.fits(k.cpu, Tile(_ROWS, size, lanes)))
        is_narrow = 0 if k.cpu.has_fast_masked_stores else dims.is_less(columns, lanes)
        vectors = dims.ceildiv(columns, lanes) * (1 - is_narrow)
        together = dims.maximum(_PRODUCTS_PER_ITEM // dims.maximum(rows * columns * (steps + 8), 1), 1)
        cycles = dims.product(self.shape) * (steps + 8) // (2 * lanes)
        with k.parallel([*outer, dims.ceildiv(count, together)], cycles) as (*position, group):
            for number in k.range("matrix", dims.minimum(count, (group + 1) * together), start=group * together):
                batch = (*position, number)
                fill_plane(k, self.depth, columns, partial(self._packing, packed, batch))
                for top in k.overlapping(rows, _ROWS, _ROWS):
                    for panel in k.range("panel", vectors // widest):
                        multiply(batch, top, panel * widest * lanes, Tile(_ROWS, widest, lanes))
                    for size in range(1, widest):
                        with k.if_(scalar.apply(Opcode.EQUAL, scalar.index_value(vectors % widest), size)):
                            multiply(batch, top, vectors // widest * widest * lanes, Tile(_ROWS, size, lanes))
                    if is_narrow != 0:
                        with k.if_positive(is_narrow):
                            multiply(batch, top, 0, Tile(_ROWS, 2, lanes // 2))

    def _packing(self, packed: Callable[[Dim, Dim], Load], batch: Shape, step: Dim, column: Dim) -> Element:
        return Element(packed(step, column), self.right(batch, step, column))
