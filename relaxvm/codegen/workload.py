"""A fused group as templates see it: an anchor, loaders for its operands, and an epilogue."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from relaxvm import dtypes
from relaxvm.codegen.tir import Buffer, Load
from relaxvm.ir import dims, ops, scalar
from relaxvm.ir.axes import permuted
from relaxvm.ir.dims import Dim, Shape
from relaxvm.ir.graph import Region, Value
from relaxvm.ir.primitive import Kind, Site
from relaxvm.ir.scalar import Expr, Reader


class Element(NamedTuple):
    """A value, and where it is to be stored."""

    destination: Load
    value: Expr


class Panels(NamedTuple):
    """Weights packed as [group, panel, depth, column]."""

    buffer: Buffer
    shape: Shape

    def start(self, group: Dim, panel: Dim) -> Load:
        return self.buffer[dims.flatten((group, panel, 0, 0), self.shape)]


class Workload:
    def __init__(self, group: Region) -> None:
        self._numbers = {node: number for number, node in enumerate(group.nodes)}
        self._buffers = {
            param: Buffer(f"in{number}", param.dtype, param.tensor.size) for number, param in enumerate(group.params)
        }
        (self.result,) = group.results
        self.output = Buffer("out", self.result.dtype, self.result.tensor.size)
        self.buffers = [*self._buffers.values(), self.output]
        self.anchor = next((node for node in group.nodes if node.op.kind is Kind.ANCHOR), None)

    @property
    def is_transposed(self) -> bool:
        """Whether the epilogue moves the anchor's last axis."""
        return self.result.node is not None and ops.moves_last_axis(self.result.node)

    def operand(self, value: Value) -> Reader:
        """Reads a value of the group, computing whatever was fused in front of it."""
        return Reader(value.dtype, value.shape, lambda index: self._element(value, {}, index))

    def panels(self, value: Value) -> Panels | None:
        unpack = value.producer(ops.UNPACK)
        return Panels(self._buffers[unpack.inputs[0]], unpack.inputs[0].shape) if unpack else None

    def element(self, index: Shape) -> Element:
        """An element of the output, by the primitives' own definitions."""
        return self._stored(index, self._element(self.result, {}, index))

    def finish(self, index: Shape, value: Expr) -> Element:
        """Applies the epilogue to the anchor's element at `index`."""
        assert self.anchor is not None
        known = {(self.anchor.output, index): value}
        if transpose := self.result.producer(ops.TRANSPOSE):
            return self._stored(
                permuted(index, transpose.attrs["perm"]), self._element(transpose.inputs[0], known, index)
            )
        return self._stored(index, self._element(self.result, known, index))

    def _stored(self, index: Shape, value: Expr) -> Element:
        return Element(self.output[dims.flatten(index, self.result.shape)], value)

    def _element(self, value: Value, known: dict[tuple[Value, Shape], Expr], index: Shape) -> Expr:
        dtype = dtypes.compute_type(value.dtype)
        if value.data is not None:
            return scalar.Const(dtype, value.data.item())
        if (value, index) not in known:
            if node := value.node:
                assert node.op.define is not None
                readers = [Reader(item.dtype, item.shape, partial(self._element, item, known)) for item in node.inputs]
                element = node.op.define(Site(index, value.tensor, self._numbers[node]), *readers, **node.attrs)
            else:
                element = scalar.cast(self._buffers[value][dims.flatten(index, value.shape)], dtype)
            known[value, index] = element
        return known[value, index]
