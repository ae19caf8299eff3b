"""Weights stored in the order in which a kernel reads them: [group, panel, depth, column within the panel].

An `unpack` node shows them in their original shape. Convolution and matmul therefore keep one
definition, while their templates read the panels directly.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from relaxvm.ir import dims, scalar
from relaxvm.ir.dims import Dim, Shape
from relaxvm.ir.graph import Node
from relaxvm.ir.primitive import Kind, Primitive, Site
from relaxvm.ir.scalar import Expr, Reader
from relaxvm.ir.types import TensorType

# Winograd's F(4, 3) evaluates three taps as a polynomial at 0, ±NEAR, ±FAR and infinity, each with a scale.
# These round several times less than the textbook's 1 and 2.
NEAR, FAR = 0.625, 1.5
_FINITE_POINTS = np.array([0, NEAR, -NEAR, FAR, -FAR])
_SCALES = np.prod(_FINITE_POINTS[:, None] - _FINITE_POINTS + np.eye(5), axis=1)
_TAPS_TO_POINTS = np.vstack([np.vander(_FINITE_POINTS, 3, increasing=True) / _SCALES[:, None], [0, 0, 1]])
WINOGRAD_POINTS = len(_TAPS_TO_POINTS)


class Packing(NamedTuple):
    width: int  # of a panel
    winograd: bool = False  # each 3x3 window is stored as its 6x6 transform
    across_groups: bool = False  # a panel holds neighbouring filters, whatever their groups


def pack(weights: np.ndarray, column_axis: int, groups: int, packing: Packing) -> np.ndarray:
    if packing.winograd:
        both_axes = np.kron(_TAPS_TO_POINTS, _TAPS_TO_POINTS)
        weights = (both_axes @ weights.reshape(len(weights), 9, -1).astype(np.float64)).astype(weights.dtype)
    columns = weights.shape[column_axis] // groups
    by_column = np.moveaxis(weights, column_axis, 0).reshape(groups, columns, -1)
    padded = np.pad(by_column, [(0, 0), (0, -columns % packing.width), (0, 0)])
    return np.ascontiguousarray(padded.reshape(groups, -1, packing.width, padded.shape[-1]).swapaxes(2, 3))


def _tap_from_points(tap: Dim, point: Callable[[int], Expr]) -> Expr:
    number = scalar.index_value(tap)
    first, middle = point(0) * float(_SCALES[0]), (point(1) - point(2)) * float(_SCALES[1] / (2 * NEAR))
    return scalar.where(number < 1, first, scalar.where(number < 2, middle, point(5)))


def _define_unpack(site: Site, packed: Reader, *, shape: Shape, column_axis: int, winograd: bool) -> Expr:
    groups, _, _, width = packed.shape
    group, column = dims.unflatten(site.index[column_axis], [groups, shape[column_axis] // groups])
    index, sizes = ([item for axis, item in enumerate(items) if axis != column_axis] for items in (site.index, shape))

    def stored(index: Shape, sizes: Shape) -> Expr:
        return packed[group, column // width, dims.flatten(index, sizes), column % width]

    if not winograd:
        return stored(tuple(index), tuple(sizes))
    points = (WINOGRAD_POINTS, WINOGRAD_POINTS, sizes[2])
    return _tap_from_points(index[0], lambda i: _tap_from_points(index[1], lambda j: stored((i, j, index[2]), points)))


UNPACK = Primitive(
    "unpack", Kind.MOVEMENT, lambda typing, packed, *, shape, **_: TensorType(packed.dtype, shape), _define_unpack
)


def is_packed_across_groups(node: Node) -> bool:
    unpack = node.inputs[-1].producer(UNPACK)
    return unpack is not None and unpack.inputs[0].shape[0] != node.attrs.get("groups", 1)


def is_winograd(node: Node) -> bool:
    return any((unpack := value.producer(UNPACK)) and unpack.attrs["winograd"] for value in node.inputs)
