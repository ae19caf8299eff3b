"""Nearest and linear resizing, as a gather along each axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from relaxvm import dtypes
from relaxvm.errors import Error
from relaxvm.frontend.registry import along_axis, one_of, onnx_op
from relaxvm.ir import dims, ops
from relaxvm.ir.axes import normalize_axes
from relaxvm.ir.builder import as_value, constant
from relaxvm.ir.dims import Dim
from relaxvm.ir.graph import Value
from relaxvm.ir.patterns import scalar_constant


def _half_pixel(position: Value, scale: Value, old: Value, new: Value) -> Value:
    return (position + 0.5) / scale - 0.5


# (output position, scale, old size, new size) -> input position
_COORDINATES: dict[str, Callable[[Value, Value, Value, Value], Value]] = {
    "half_pixel": _half_pixel,
    "pytorch_half_pixel": lambda at, scale, old, new: ops.where(new > 1, _half_pixel(at, scale, old, new), 0),
    "half_pixel_symmetric": lambda at, scale, old, new: _half_pixel(at, scale, old, new) + (old - new / scale) / 2,
    "align_corners": lambda at, scale, old, new: at * (old - 1) / ops.maximum(new - 1, 1),
    "asymmetric": lambda at, scale, old, new: at / scale,
    "tf_half_pixel_for_nn": lambda at, scale, old, new: (at + 0.5) / scale,
}
_ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "round_prefer_floor": lambda x: ops.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: ops.floor(x + 0.5),
    "floor": ops.floor,
    "ceil": ops.ceil,
}


def _as_float(size: Dim) -> Value:
    return ops.cast(as_value(size, "int64"), "float32")


def _scaled_size(size: Dim, scale: Value) -> Dim:
    factor = scalar_constant(scale)
    if factor is not None and factor >= 1 and float(factor).is_integer():
        return size * int(factor)
    return dims.maximum(ops.read_dims(ops.cast(_as_float(size) * scale, "int64"))[0], 0)


def _sample(x: Value, axis: int, positions: Value) -> Value:
    return ops.gather(x, ops.cast(ops.clip(positions, 0, _as_float(x.shape[axis] - 1)), "int64"), axis)


def _interpolate(x: Value, axis: int, positions: Value) -> Value:
    below = ops.floor(positions)
    weight = along_axis(ops.cast(positions - below, x.dtype), axis, x.rank)
    return _sample(x, axis, below) * (1 - weight) + _sample(x, axis, below + 1) * weight


# `roi`, `cubic_coeff_a` and `extrapolation_value` apply only to modes that are refused.
# `exclude_outside` changes nothing in the others.
@onnx_op("Resize", since=11)
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    if antialias or keep_aspect_ratio_policy != "stretch":
        raise Error("antialiasing and keeping the aspect ratio are not supported")
    locate = one_of("the coordinate transformation", coordinate_transformation_mode, _COORDINATES)
    rounding = one_of("nearest_mode", nearest_mode, _ROUNDINGS)
    read = one_of(
        "the mode", mode, {"nearest": lambda x, axis, at: _sample(x, axis, rounding(at)), "linear": _interpolate}
    )
    chosen = normalize_axes(axes, x.rank)
    if sizes is not None and sizes.tensor.size != 0:
        lengths = list(ops.read_dims(sizes))
        factors = [_as_float(new) / _as_float(x.shape[axis]) for axis, new in zip(chosen, lengths, strict=True)]
    elif scales is not None and scales.shape == (len(chosen),):
        factors = [ops.gather(scales, number) for number in range(len(chosen))]
        lengths = [_scaled_size(x.shape[axis], factor) for axis, factor in zip(chosen, factors, strict=True)]
    else:
        raise Error(f"it needs {len(chosen)} scales or sizes")
    result = x if mode == "nearest" or x.dtype in dtypes.FLOATS else ops.cast(x, "float32")
    for axis, new, factor in zip(chosen, lengths, factors, strict=True):
        old = x.shape[axis]
        if new != old or scalar_constant(factor) not in (1, None):
            positions = locate(ops.cast(ops.iota(new), "float32"), factor, _as_float(old), _as_float(new))
            result = read(result, axis, positions)
    return ops.cast(result, x.dtype)


@onnx_op("Resize", since=10)
@onnx_op("Upsample", since=9)
def upsample(x: Value, scales: Value, *, mode: str = "nearest") -> Any:
    if mode == "nearest" and scales.data is not None and (scales.data < 1).any():
        raise Error("shrinking by nearest neighbours is ambiguous before opset 11; convert the model to a later opset")
    return resize(x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


onnx_op("Upsample", since=7)(lambda x, *, scales, mode="nearest": upsample(x, constant(scales, "float32"), mode=mode))
