"""What the small products share: their operands, and tiles whose width is chosen at run time."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from relaxvm.codegen.cpu.builder import CpuBuilder
from relaxvm.codegen.cpu.templates import tiling
from relaxvm.codegen.cpu.templates.tiling import Tile
from relaxvm.codegen.kernels.workload import Element, Workload, matrix_at
from relaxvm.codegen.tir.nodes import Lane, Load
from relaxvm.ir import dims, ops, scalar
from relaxvm.ir.dims import Dim, Shape, Symbol
from relaxvm.ir.opcodes import Opcode
from relaxvm.ir.ops.linear import matmul_operands

Stored = Callable[[Dim, Dim], Load]  # a matrix in memory

LONGEST_SIDE = 128  # of a result
ROWS, _MOST_VECTORS = 4, 4  # of a tile
DTYPE = "float32"


class Product:
    def __init__(self, workload: Workload) -> None:
        node = workload.anchor
        assert node is not None
        self.workload, self.shape, self.depth = workload, node.output.shape, ops.matmul_depth(node)
        self.left, self.right = matmul_operands(self.shape, *map(workload.operand, node.inputs))
        self.shares_right = node.inputs[1].rank == 2

    @staticmethod
    def of(workload: Workload) -> Product | None:
        """There is none unless the left operand can be read in place, and the right is not packed already."""
        node = workload.anchor
        assert node is not None
        if node.output.dtype != DTYPE or workload.panels(node.inputs[1]):
            return None
        product = Product(workload)
        *batch, row = (Symbol("i", size) for size in product.shape[:-1])
        return product if isinstance(product.left(tuple(batch), row, Symbol("step", product.depth)), Load) else None

    def panels(self, k: CpuBuilder, steps: Dim, is_padded: bool = True) -> Stored:
        """Scratch for some steps of the right operand, in whole vectors."""
        lanes = k.lanes(DTYPE)
        pitch = dims.round_up(dims.clamp(self.shape[-1], 1, LONGEST_SIDE), lanes)
        packed = matrix_at(k.scratch("right", DTYPE, steps * pitch)[0], pitch)
        # Leftovers in the unused columns could be denormal, and so slow.
        for step in k.range("step", steps if is_padded else 0):
            k.assign(packed(step, pitch - lanes + Lane(lanes)), scalar.Const(DTYPE, 0))
        return packed

    def packing(self, packed: Stored, batch: Shape, start: Dim, step: Dim, column: Dim) -> Element:
        return Element(packed(step, column), self.right(batch, start + step, column))


def tiles_across(k: CpuBuilder, columns: Dim, is_padded: bool) -> Iterator[tuple[Dim, Tile]]:
    """Loops over the widest that fit the registers, and then one for the vectors left. Yields their first columns."""
    lanes = k.lanes(DTYPE)
    widest = max(size for size in range(1, _MOST_VECTORS + 1) if tiling.fits(k.cpu, Tile(ROWS, size, lanes)))
    is_narrow = 0 if is_padded else dims.is_less(columns, lanes)
    vectors = dims.ceildiv(columns, lanes) * (1 - is_narrow)
    for panel in k.range("panel", vectors // widest):
        yield panel * widest * lanes, Tile(ROWS, widest, lanes)
    for size in range(1, widest):
        if dims.lower(vectors % widest) <= size <= dims.upper(vectors % widest):
            with k.if_(scalar.apply(Opcode.EQUAL, scalar.index_value(vectors % widest), size)):
                yield vectors // widest * widest * lanes, Tile(ROWS, size, lanes)
    if is_narrow != 0:
        with k.if_positive(is_narrow):
            yield 0, Tile(ROWS, 2, lanes // 2)
