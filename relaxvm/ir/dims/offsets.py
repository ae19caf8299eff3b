"""Indices, strides and row-major offsets."""

from __future__ import annotations

from collections.abc import Sequence

from relaxvm.ir.dims.division import divide
from relaxvm.ir.dims.polynomials import (
    Dim,
    Shape,
    Symbol,
    Terms,
    memoized,
    normalize,
    terms,
)


@memoized
def stride_of(dim: Dim, symbol: Symbol) -> Dim | None:
    """How much `dim` grows with each step of `symbol`, or None if it is not linear in it."""
    stride: Terms = {}
    for monomial, factor in terms(dim).items():
        varying = [atom for atom in monomial if symbol in atom.symbols]
        if varying == [symbol]:
            stride[tuple(atom for atom in monomial if atom is not symbol)] = factor
        elif varying:
            return None
    return normalize(stride)


def flatten(index: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    """The row-major offset of an element."""
    offset: Dim = 0
    for position, size in zip(index, shape, strict=True):
        offset = offset * size + position
    return offset


def unflatten(offset: Dim, shape: Sequence[Dim]) -> Shape:
    """The index of the element at a row-major offset, which is less than the number of elements."""
    outermost = next((axis for axis, size in enumerate(shape) if size != 1), None)
    index: list[Dim] = [0] * len(shape)
    if outermost is not None:
        for axis in range(len(shape) - 1, outermost, -1):
            offset, index[axis] = divide(offset, shape[axis])
        index[outermost] = offset
    return tuple(index)
