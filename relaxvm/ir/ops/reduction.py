"""Reductions, and the normalizations built around one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from relaxvm import dtypes
from relaxvm.ir import dims, scalar
from relaxvm.ir.axes import inverse, moved_last, normalize_axes, permuted, replaced
from relaxvm.ir.builder import emit
from relaxvm.ir.dims import Dim, Shape
from relaxvm.ir.graph import Node, Value
from relaxvm.ir.opcodes import Opcode
from relaxvm.ir.ops.movement import squeeze, transpose
from relaxvm.ir.primitive import Kind, Precision, Primitive, Site, Typing, common_dtype
from relaxvm.ir.scalar import Expr, Reader
from relaxvm.ir.types import TensorType

NORMALIZATION_FLOPS = 5  # for each element of a softmax or a layer normalization
COMBINERS = {
    "sum": Opcode.ADD,
    "mean": Opcode.ADD,
    "prod": Opcode.MULTIPLY,
    "max": Opcode.MAXIMUM,
    "min": Opcode.MINIMUM,
}


def _infer_reduce(typing: Typing, x: TensorType, *, method: str, axes: tuple[int, ...]) -> TensorType:
    dtype = common_dtype(method, [x], dtypes.ALL if method in ("max", "min") else dtypes.NUMBERS)
    return TensorType(dtype, tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)))


def finish_reduction(total: Expr, method: str, extents: Shape) -> Expr:
    return total / scalar.index_value(dims.product(extents), total.dtype) if method == "mean" else total


def reduced_index(index: Shape, axes: Sequence[int], positions: Shape) -> Shape:
    for axis, position in zip(axes, positions, strict=True):
        index = replaced(index, axis, position)
    return index


def _define_reduce(site: Site, x: Reader, *, method: str, axes: tuple[int, ...]) -> Expr:
    extents = permuted(x.shape, axes)
    total = scalar.reduce(COMBINERS[method], extents, lambda at: x[reduced_index(site.index, axes, at)])
    return finish_reduction(total, method, extents)


def _fold_reduce(x: np.ndarray, *, method: str, axes: tuple[int, ...]) -> Any:
    # Exporters count elements as the product of a shape, and a zero point needs the sums of weights.
    is_exact = method in ("prod", "sum") and x.dtype.name not in dtypes.FLOATS
    return getattr(x, method)(axes, keepdims=True, dtype=x.dtype) if is_exact else None


# Reduced axes stay, with size 1, so that layouts pass through unchanged.
REDUCE = Primitive(
    "reduce",
    Kind.ANCHOR,
    _infer_reduce,
    _define_reduce,
    _fold_reduce,
    _fold_reduce,
    label=lambda node: node.attrs["method"],
    flops=lambda node: node.inputs[0].tensor.size,
    permute_attrs=lambda perm, *, method, axes: {"axes": tuple(sorted(permuted(perm, axes)))},
    precision=Precision.FOLLOWS_INPUTS,
    stays_in_range=lambda node: node.attrs["method"] in ("max", "min", "mean"),
)


class Reduction:
    def __init__(self, method: str) -> None:
        self.method = method

    def __call__(self, x: Value, axes: int | Sequence[int] | None = None, keepdims: bool = False) -> Value:
        positions = tuple(sorted(normalize_axes(axes, x.rank)))
        result = emit(REDUCE, x, method=self.method, axes=positions) if positions else x
        return result if keepdims else squeeze(result, positions)


reduce_sum, reduce_mean, reduce_prod, reduce_max, reduce_min = map(Reduction, COMBINERS)


def _infer_along_last_axis(typing: Typing, x: TensorType, **attrs: Any) -> TensorType:
    return TensorType(common_dtype("this normalization", [x], dtypes.FLOATS), x.shape)


def _normalization_flops(node: Node) -> Dim:
    return NORMALIZATION_FLOPS * node.output.tensor.size


def _along_last_axis(op: Primitive, x: Value, axis: int, **attrs: Any) -> Value:
    perm = moved_last(axis, x.rank)
    return transpose(emit(op, transpose(x, perm), **attrs), inverse(perm))


def _line(site: Site, x: Reader, axis: int) -> tuple[Shape, Callable[[Shape], Expr]]:
    """The extent and the elements of the line through a site. Only a CPU's last passes give these nodes an `axis`."""
    axis %= len(x.shape)
    return (x.shape[axis],), lambda at: x[replaced(site.index, axis, *at)]


def log_sum_exp(sum_over_row: Callable[[Callable[[Expr], Expr]], Expr], peak: Expr) -> Expr:
    """log(sum(exp(x - peak))). The maximum's term of 1 goes to log1p, since it would swamp the small terms."""
    ties = sum_over_row(lambda x: scalar.cast(scalar.apply(Opcode.EQUAL, x - peak, 0), x.dtype))
    rest = sum_over_row(
        lambda x: scalar.where(
            scalar.apply(Opcode.EQUAL, x - peak, 0), 0, scalar.apply(Opcode.EXP_NONPOSITIVE, x - peak)
        )
    )
    return scalar.log1p(rest + (ties - 1))


def _define_softmax(site: Site, x: Reader, *, log: bool, axis: int = -1) -> Expr:
    extent, line = _line(site, x, axis)
    peak = scalar.reduce(Opcode.MAXIMUM, extent, line)

    def sum_over_row(term: Callable[[Expr], Expr]) -> Expr:
        return scalar.reduce(Opcode.ADD, extent, lambda at: term(line(at)))

    if log:
        return x[site.index] - peak - log_sum_exp(sum_over_row, peak)
    return scalar.apply(Opcode.EXP, x[site.index] - peak) / sum_over_row(
        lambda item: scalar.apply(Opcode.EXP, item - peak)
    )


SOFTMAX = Primitive(
    "softmax",
    Kind.ANCHOR,
    _infer_along_last_axis,
    _define_softmax,
    flops=_normalization_flops,
    precision=Precision.FOLLOWS_INPUTS,
    stays_in_range=lambda node: not node.attrs["log"],
)


def softmax(x: Value, axis: int = -1, log: bool = False) -> Value:
    return _along_last_axis(SOFTMAX, x, axis, log=log)


def _define_layer_norm(site: Site, x: Reader, *, epsilon: float, axis: int = -1, is_rms: bool = False) -> Expr:
    extent, line = _line(site, x, axis)
    mean = 0 if is_rms else finish_reduction(scalar.reduce(Opcode.ADD, extent, line), "mean", extent)
    squares = scalar.reduce(Opcode.ADD, extent, lambda at: (line(at) - mean) * (line(at) - mean))
    return (x[site.index] - mean) / scalar.apply(Opcode.SQRT, finish_reduction(squares, "mean", extent) + epsilon)


# With `is_rms`, the mean is taken to be zero.
LAYER_NORM = Primitive(
    "layer_norm",
    Kind.ANCHOR,
    _infer_along_last_axis,
    _define_layer_norm,
    label=lambda node: "rms_norm" if "is_rms" in node.attrs else "layer_norm",
    flops=_normalization_flops,
    precision=Precision.BOUNDED,
)


def layer_norm(x: Value, axis: int = -1, epsilon: float = 1e-5) -> Value:
    """Zero mean and unit variance along one axis. Multiply and add for a scale and a bias; they fuse."""
    return _along_last_axis(LAYER_NORM, x, axis, epsilon=float(epsilon))


def running_combiner(attrs: Mapping[str, Any]) -> Opcode:
    return COMBINERS[attrs.get("method", "sum")]


def _define_cumsum(site: Site, x: Reader, *, axis: int = -1, **attrs: Any) -> Expr:
    return scalar.reduce(running_combiner(attrs), [site.index[axis] + 1], _line(site, x, axis)[1])


# With `method="prod"` it is a running product.
CUMSUM = Primitive(
    "cumsum",
    Kind.ANCHOR,
    lambda typing, x, **_: TensorType(common_dtype("cumsum", [x], dtypes.NUMBERS), x.shape),
    _define_cumsum,
    label=lambda node: "cum" + node.attrs.get("method", "sum"),
)


def cumsum(x: Value, axis: int) -> Value:
    return _along_last_axis(CUMSUM, x, axis)


def cumprod(x: Value, axis: int) -> Value:
    return _along_last_axis(CUMSUM, x, axis, method="prod")


ALONG_AN_AXIS = (SOFTMAX, LAYER_NORM, CUMSUM)  # each gives a whole line from a line of its operand
