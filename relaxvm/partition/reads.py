"""Fusion's cost model: where a product's kernel would read an operand, with more nodes fused in front of it.

Such a kernel loads vectors along the operand's last axis, or along the one before it and transposes them. If neither
has adjacent elements it must gather each one, which takes longer than a kernel that rearranges them first.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from relaxvm import dtypes
from relaxvm.ir import dims, ops
from relaxvm.ir.dims import Shape, Symbol
from relaxvm.ir.graph import Node, Value
from relaxvm.ir.primitive import Site
from relaxvm.ir.scalar import Const, Expr, Reader

LANES = 16  # of the widest vector


class Reads(NamedTuple):
    """The indices at which a value is read. Each of `lanes` counts the lanes of a vector in one direction."""

    indices: Sequence[Shape]
    lanes: Sequence[Symbol]

    @staticmethod
    def of_operand(shape: Shape) -> Reads:
        index: list[dims.Dim] = [0 if size == 1 else Symbol("i", size) for size in shape]
        lanes = []
        for axis in [axis for axis, size in enumerate(shape) if size != 1][-2:]:
            is_whole = shape[axis] % LANES == 0
            lanes.append(Symbol("lane", LANES if is_whole else shape[axis]))
            index[axis] = lanes[-1] + (Symbol("i", shape[axis] // LANES) * LANES if is_whole else 0)
        return Reads([tuple(index)], lanes)

    def through(self, node: Node, operand: Value) -> Reads:
        """Of an injective node's operand, if these are the reads of its result."""
        found: dict[Shape, None] = {}

        def element(value: Value, index: Shape) -> Expr:
            if value is operand:
                found[index] = None
            return Const(dtypes.compute_type(value.dtype), 0)

        assert node.op.define is not None
        readers = [Reader(value.dtype, value.shape, partial(element, value)) for value in node.inputs]
        for index in self.indices:
            node.op.define(Site(index, node.output.tensor, 0), *readers, **node.attrs)
        return Reads(list(found), self.lanes)

    def become_gathers(self, node: Node) -> bool:
        """Whether they would, if they are of this node's result and it were fused."""
        repeats_border = node.op is ops.PAD and node.attrs["mode"] != "constant"
        if not (node.op.is_strided_view or repeats_border) or self._are_gathers(node.output.shape):
            return False
        x = node.inputs[0]
        reads = self.through(node, x)
        if node.op is ops.RESHAPE:  # which is fused only for the sake of the node before it
            return x.node is not None and reads.become_gathers(x.node)
        return reads._are_gathers(x.shape)

    def _are_gathers(self, shape: Shape) -> bool:
        """If the value, of this shape, is stored."""
        offsets = [dims.flatten(index, shape) for index in self.indices]
        are_adjacent = (all(dims.stride_of(offset, lane) in (0, 1) for offset in offsets) for lane in self.lanes)
        return bool(self.lanes) and not any(are_adjacent)
