"""Reductions, and the normalizations built around one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from relaxvm import dtypes
from relaxvm.ir import dims, scalar
from relaxvm.ir.axes import inverse, moved_last, normalize_axes, permuted, replaced
from relaxvm.ir.builder import emit
from relaxvm.ir.dims import Shape
from relaxvm.ir.graph import Value
from relaxvm.ir.ops.movement import squeeze, transpose
from relaxvm.ir.primitive import Kind, Primitive, Site, Typing, common_dtype
from relaxvm.ir.scalar import Expr, Reader
from relaxvm.ir.types import TensorType

COMBINERS = {"sum": "add", "mean": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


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
REDUCE = Primitive("reduce", Kind.ANCHOR, _infer_reduce, _define_reduce, _fold_reduce, _fold_reduce)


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


def _along_last_axis(op: Primitive, x: Value, axis: int, **attrs: Any) -> Value:
    perm = moved_last(axis, x.rank)
    return transpose(emit(op, transpose(x, perm), **attrs), inverse(perm))


def log_sum_of_powers(sum_over_row: Callable[[Callable[[Expr], Expr]], Expr], peak: Expr) -> Expr:
    """log(sum(exp(x - peak))). The peak's own 1 is kept out of the sum, where it would swamp the small terms."""
    ties = sum_over_row(lambda x: scalar.cast(scalar.apply("equal", x - peak, 0), x.dtype))
    rest = sum_over_row(lambda x: scalar.where(scalar.apply("equal", x - peak, 0), 0, scalar.apply("exp", x - peak)))
    return scalar.log1p(rest + (ties - 1))


def _define_softmax(site: Site, x: Reader, *, log: bool) -> Expr:
    row = site.index[:-1]
    peak = scalar.reduce("maximum", x.shape[-1:], lambda at: x[row + at])

    def sum_over_row(term: Callable[[Expr], Expr]) -> Expr:
        return scalar.reduce("add", x.shape[-1:], lambda at: term(x[row + at]))

    if log:
        return x[site.index] - peak - log_sum_of_powers(sum_over_row, peak)
    return scalar.apply("exp", x[site.index] - peak) / sum_over_row(lambda item: scalar.apply("exp", item - peak))


SOFTMAX = Primitive("softmax", Kind.ANCHOR, _infer_along_last_axis, _define_softmax)


def softmax(x: Value, axis: int = -1, log: bool = False) -> Value:
    return _along_last_axis(SOFTMAX, x, axis, log=log)


def _define_layer_norm(site: Site, x: Reader, *, epsilon: float) -> Expr:
    row, extent = site.index[:-1], x.shape[-1:]
    mean = finish_reduction(scalar.reduce("add", extent, lambda at: x[row + at]), "mean", extent)
    squares = scalar.reduce("add", extent, lambda at: (x[row + at] - mean) * (x[row + at] - mean))
    return (x[site.index] - mean) / scalar.apply("sqrt", finish_reduction(squares, "mean", extent) + epsilon)


LAYER_NORM = Primitive("layer_norm", Kind.ANCHOR, _infer_along_last_axis, _define_layer_norm)


def layer_norm(x: Value, axis: int = -1, epsilon: float = 1e-5) -> Value:
    """Zero mean and unit variance along one axis. Multiply and add for a scale and a bias; they fuse."""
    return _along_last_axis(LAYER_NORM, x, axis, epsilon=float(epsilon))


def running_combiner(attrs: Mapping[str, Any]) -> str:
    return COMBINERS[attrs.get("method", "sum")]


def _define_cumsum(site: Site, x: Reader, **attrs: Any) -> Expr:
    return scalar.reduce(running_combiner(attrs), [site.index[-1] + 1], lambda at: x[site.index[:-1] + at])


# With `method="prod"` it is a running product.
CUMSUM = Primitive(
    "cumsum",
    Kind.ANCHOR,
    lambda typing, x, **_: TensorType(common_dtype("cumsum", [x], dtypes.NUMBERS), x.shape),
    _define_cumsum,
)


def cumsum(x: Value, axis: int) -> Value:
    return _along_last_axis(CUMSUM, x, axis)


def cumprod(x: Value, axis: int) -> Value:
    return _along_last_axis(CUMSUM, x, axis, method="prod")
