"""Softmax and the normalizations."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from relaxvm import dtypes
from relaxvm.errors import Error
from relaxvm.frontend.registry import along_axis, one_of, onnx_op
from relaxvm.ir import dims, ops
from relaxvm.ir.axes import normalize_axis
from relaxvm.ir.graph import Value


def _over_trailing_axes(function: Callable[[Value], Value], x: Value, axis: int) -> Value:
    axis = normalize_axis(axis, x.rank)
    return ops.reshape(function(ops.reshape(x, (*x.shape[:axis], dims.product(x.shape[axis:])))), x.shape)


def _widened(x: Value) -> Value:
    """Statistics are kept in at least float32, whatever an operator's `stash_type` says."""
    return ops.cast(x, dtypes.compute_type(x.dtype))


def _moments(x: Value, axes: Sequence[int], epsilon: float) -> tuple[Value, Value]:
    """The mean, and the reciprocal of the standard deviation."""
    mean = ops.reduce_mean(x, axes, True)
    return mean, 1 / ops.sqrt(ops.reduce_mean((x - mean) * (x - mean), axes, True) + epsilon)


def _per_channel(vector: Value, x: Value) -> Value:
    return along_axis(ops.cast(vector, x.dtype), 1, x.rank)


onnx_op("Softmax")(lambda x, *, axis=1: _over_trailing_axes(ops.softmax, x, axis))
onnx_op("Softmax", since=13)(lambda x, *, axis=-1: ops.softmax(x, axis))
onnx_op("LogSoftmax")(lambda x, *, axis=1: _over_trailing_axes(functools.partial(ops.softmax, log=True), x, axis))
onnx_op("LogSoftmax", since=13)(lambda x, *, axis=-1: ops.softmax(x, axis, log=True))


@onnx_op("BatchNormalization")
def batch_norm(
    x: Value, *statistics: Value, epsilon: float = 1e-5, momentum: float = 0.9, spatial: int = 1, training_mode: int = 0
) -> Value:
    if training_mode or not spatial:
        raise Error("only per-channel inference is supported")
    wide = _widened(x)
    scale, bias, mean, variance = (_per_channel(vector, wide) for vector in statistics)
    factor = scale / ops.sqrt(variance + epsilon)
    return ops.cast(wide * factor + (bias - mean * factor), x.dtype)


@onnx_op("InstanceNormalization")
def instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    wide = _widened(x)
    mean, factor = _moments(wide, range(2, x.rank), epsilon)
    return ops.cast((wide - mean) * (factor * _per_channel(scale, wide)) + _per_channel(bias, wide), x.dtype)


@onnx_op("GroupNormalization", since=21)
def group_norm(
    x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    groups = ops.reshape(_widened(x), (x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]))
    mean, factor = _moments(groups, range(2, groups.rank), epsilon)
    return ops.cast(ops.reshape((groups - mean) * factor, x.shape), x.dtype) * _per_channel(scale, x) + _per_channel(
        bias, x
    )


@onnx_op("LayerNormalization")
def layer_norm(
    x: Value, scale: Value, bias: Value | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    result = _over_trailing_axes(functools.partial(ops.layer_norm, epsilon=epsilon), x, axis) * scale
    moments = _moments(ops.cast(x, "float32"), range(normalize_axis(axis, x.rank), x.rank), epsilon)
    return (result if bias is None else result + bias), *moments


@onnx_op("RMSNormalization")
def rms_norm(x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Value:
    wide = _widened(x)
    mean_square = ops.reduce_mean(wide * wide, range(normalize_axis(axis, x.rank), x.rank), True)
    return ops.cast(wide / ops.sqrt(mean_square + epsilon), scale.dtype) * scale


@onnx_op("LpNormalization")
def lp_norm(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    wide = _widened(x)
    total = ops.reduce_sum(one_of("the order", p, {1: abs(wide), 2: wide * wide}), axis, True)
    norm = total if p == 1 else ops.sqrt(total)
    return ops.cast(ops.where(ops.equal(norm, 0), 0, wide / norm), x.dtype)


@onnx_op("LRN")
def local_response_norm(x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    wide = _widened(x)
    padded = ops.pad(wide * wide, [((size - 1) // 2, size // 2) if axis == 1 else (0, 0) for axis in range(x.rank)])
    total = functools.reduce(ops.add, [ops.slice_axis(padded, 1, shift, shift + x.shape[1]) for shift in range(size)])
    return ops.cast(wide * ops.exp(ops.log(total * (alpha / size) + bias) * -beta), x.dtype)
