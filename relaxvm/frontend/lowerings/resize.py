"""Resizing, as a table of taps for each axis."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial, reduce

from relaxvm import dtypes
from relaxvm.errors import Error
from relaxvm.frontend.lowerings.helpers import along_axis, one_of, real, with_length
from relaxvm.frontend.registry import onnx_op
from relaxvm.ir import dims, ops
from relaxvm.ir.axes import normalize_axes, permuted
from relaxvm.ir.builder import constant, emit
from relaxvm.ir.dims import Dim, Shape
from relaxvm.ir.graph import Value
from relaxvm.ir.patterns import scalar_constant

# (output positions, scale, old size, new size) -> input positions
Transformation = Callable[[Value, Value, Value, Value], Value]

# Positions are float32, so an exact tie may come out slightly off. ONNX Runtime allows the same margin.
_TIE_MARGIN = 1e-6


def _half_pixel(at: Value, scale: Value, old: Value, new: Value) -> Value:
    return (at + 0.5) / scale - 0.5


def _half_pixel_symmetric(at: Value, scale: Value, old: Value, new: Value) -> Value:
    # As ONNX Runtime rounds it, so that nearest neighbours agree.
    offset = old / 2 * (1 - new / (scale * old))
    wide_at, wide_scale, wide_offset = (ops.cast(value, "float64") for value in (at, scale, offset))
    return ops.cast(wide_offset + (wide_at + 0.5) / wide_scale - 0.5, "float32")


def _round_up_above(threshold: float, positions: Value) -> Value:
    below = ops.floor(positions)
    return ops.where(positions - below > threshold, below + 1, below)


def _round_as_in_opset_10(positions: Value, scale: Value) -> Value:
    """That opset does not say how to round. This is what ONNX Runtime does."""
    factor = scalar_constant(scale)
    if factor is None:
        return ops.where(scale < 1, ops.ceil(positions), ops.floor(positions))
    return ops.ceil(positions) if factor < 1 else ops.floor(positions)


_TRANSFORMATIONS: dict[str, Transformation] = {
    "half_pixel": _half_pixel,
    "pytorch_half_pixel": lambda at, scale, old, new: ops.where(new > 1, _half_pixel(at, scale, old, new), 0),
    "half_pixel_symmetric": _half_pixel_symmetric,
    "align_corners": lambda at, scale, old, new: at * (old - 1) / ops.maximum(new - 1, 1),
    "asymmetric": lambda at, scale, old, new: at / scale,
    "tf_half_pixel_for_nn": lambda at, scale, old, new: (at + 0.5) / scale,
}
_CROP_AND_RESIZE = "tf_crop_and_resize"
_ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "round_prefer_floor": partial(_round_up_above, 0.5 + _TIE_MARGIN),
    "round_prefer_ceil": partial(_round_up_above, 0.5 - _TIE_MARGIN),
    "floor": ops.floor,
    "ceil": ops.ceil,
}
_REPEAT_AT_WHOLE_SCALES = {
    ("asymmetric", "floor"),
    *itertools.product(("half_pixel", "pytorch_half_pixel"), ("round_prefer_floor", "round_prefer_ceil")),
}


def _scaled_sizes(old: Sequence[Dim], scales: Sequence[Value]) -> list[Dim]:
    """The dynamic ones that need floats are read together, since `known_sizes` treats an image's sides as shorter."""
    new, dynamic = list(old), {}
    for axis, (size, scale) in enumerate(zip(old, scales, strict=True)):
        factor = scalar_constant(scale)
        if factor is not None and factor >= 1 and float(factor).is_integer():
            new[axis] = size * int(factor)
        elif factor is not None and isinstance(size, int):
            (new[axis],) = ops.read_dims(ops.cast(real(size) * scale, "int64"))
        else:
            dynamic[axis] = ops.unsqueeze(ops.cast(real(size) * scale, "int64"), 0)
    for axis, size in zip(dynamic, ops.read_dims(ops.concat([*dynamic.values()], 0)) if dynamic else (), strict=True):
        new[axis] = size
    return [dims.maximum(size, 0) for size in new]


def _outputs(count: Dim) -> Value:
    """0, 1, 2... as floats. AVX2 converts only 32-bit integers a vector at a time."""
    return ops.cast(ops.cast(ops.iota(count), "int32"), "float32")


def _nearest(axis: int, size: Dim, positions: Value) -> ops.Filter[Value]:
    """The positions are whole, though floats."""
    return ops.Filter(axis, ops.cast(ops.clip(positions, 0, real(size - 1)), "int32"))


def _linear(axis: int, positions: Value, dtype: str) -> ops.Filter[Value]:
    below = ops.floor(positions)
    weight = ops.cast(positions - below, dtype)
    is_first = ops.equal(ops.unsqueeze(ops.iota(2), 1), 0)
    return ops.Filter(axis, ops.cast(below, "int32"), ops.where(is_first, 1 - weight, weight))


def _triangle(distance: Value) -> Value:
    """The kernel of linear interpolation."""
    return ops.maximum(1 - distance, 0)


def _cubic(distance: Value, a: float) -> Value:
    """Keys' kernel for cubic interpolation."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return ops.where(distance < 1, near, ops.where(distance < 2, far, 0))


def _filter(
    axis: int,
    size: Dim | None,
    positions: Value,
    kernel: Callable[[Value], Value],
    radius: int,
    scale: Value,
    dtype: str,
) -> ops.Filter[Value]:
    """Weighs the pixels around each position, but if given the axis's `size`, not those outside it.

    A `scale` under 1 stretches the kernel, which then takes more taps.
    """
    (taps_per_side,) = ops.read_dims(ops.cast(ops.ceil(radius / scale), "int64"))
    first = ops.floor(positions) + real(1 - taps_per_side)
    pixels = first + ops.unsqueeze(ops.cast(ops.iota(2 * taps_per_side), "float32"), 1)
    weights = kernel(ops.cast(abs(pixels - positions) * scale, dtype))
    if size is not None:
        weights = ops.where((pixels >= 0) & (pixels < real(size)), weights, 0)
    return ops.Filter(axis, ops.cast(first, "int32"), weights / ops.reduce_sum(weights, 0, True))


def _read_sizes(sizes: Value) -> Shape:
    """Exporters join the input's own batch and channels to run-time sizes. Reading the parts keeps those known."""
    concat = sizes.producer(ops.CONCAT)
    if concat is None or sizes.rank != 1:
        return ops.read_dims(sizes)
    return tuple(size for part in concat.inputs for size in _read_sizes(part))


def _sizes_and_scales(
    old: Sequence[Dim], scales: Value | None, sizes: Value | None, policy: str
) -> tuple[Sequence[Dim], list[Value]]:
    """The new size and the scale of each resized axis, from whichever of the two was given."""
    if sizes is None or sizes.tensor.size == 0:
        if scales is None or not dims.lower(scales.tensor.size) <= len(old) <= dims.upper(scales.tensor.size):
            raise Error(f"it needs {len(old)} scales or sizes")
        factors = [ops.gather(ops.reshape(scales, [len(old)]), number) for number in range(len(old))]
        return _scaled_sizes(old, factors), factors
    new = _read_sizes(with_length(sizes, len(old)))
    factors = [real(after) / real(before) for before, after in zip(old, new, strict=True)]
    choose = one_of("the policy", policy, {"stretch": None, "not_larger": ops.minimum, "not_smaller": ops.maximum})
    if choose is None:
        return new, factors
    common = reduce(choose, factors)
    return [ops.read_dims(ops.cast(real(size) * common + 0.5, "int64"))[0] for size in old], [common] * len(old)


def _transformed(transformation: Transformation, scale: Value, old: Dim, new: Dim) -> Value:
    """The input position of each output along one axis."""
    at = _outputs(new)
    positions = transformation(at, scale, real(old), real(new))
    if scalar_constant(scale) is not None:
        return positions
    # An axis that turns out not to be resized must be copied exactly, as it would be if that were known now.
    return ops.where(ops.equal(scale, 1), at, positions)


def _repeated(x: Value, axes: Sequence[int], sizes: Sequence[Dim], scales: Sequence[Value]) -> Value | None:
    """The nearest neighbours, if every scale is one of the few whole ones that have a kernel."""
    counts = [1] * x.rank
    for axis, new, scale in zip(axes, sizes, scales, strict=True):
        count = next((count for count in (1, 2, 4) if new == x.shape[axis] * count), None)
        if count is None or scalar_constant(scale) not in (count, None):
            return None
        counts[axis] = count
    return emit(ops.REPEAT, x, counts=tuple(counts)) if max(counts, default=1) > 1 else x


def _positions_in_region(roi: Value, number: int, old: Value, new: Dim) -> Value:
    """Likewise for a crop. `roi` has a row of starts and a row of ends, as fractions of each axis."""
    at, count = _outputs(new), real(new)
    start, end = (ops.gather(ops.gather(ops.cast(roi, "float32"), side), number) for side in range(2))
    evenly_spaced = start * (old - 1) + at * (end - start) * (old - 1) / (count - 1)
    return ops.where(count > 1, evenly_spaced, (start + end) * (old - 1) / 2)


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
    transformations = _TRANSFORMATIONS | {_CROP_AND_RESIZE: None}
    transformation = one_of("the coordinate transformation", coordinate_transformation_mode, transformations)
    rounding = one_of("nearest_mode", nearest_mode, _ROUNDINGS)
    kernels = {"nearest": (None, 0), "linear": (_triangle, 1), "cubic": (partial(_cubic, a=cubic_coeff_a), 2)}
    kernel, radius = one_of("the mode", mode, kernels)
    resized_axes = normalize_axes(axes, x.rank)
    new_sizes, factors = _sizes_and_scales(permuted(x.shape, resized_axes), scales, sizes, keep_aspect_ratio_policy)
    is_plain = mode == "nearest" and (coordinate_transformation_mode, nearest_mode) in _REPEAT_AT_WHOLE_SCALES
    if is_plain and (repeated := _repeated(x, resized_axes, new_sizes, factors)) is not None:
        return repeated
    if roi is None or roi.tensor.size == 0:
        roi = constant([0] * len(resized_axes) + [1] * len(resized_axes), "float32")
    dtype = "float64" if x.dtype == "float64" else "float32"  # of the weights
    filters, is_outside = [], None
    for number, (axis, new, factor) in enumerate(zip(resized_axes, new_sizes, factors, strict=True)):
        old = x.shape[axis]
        if transformation is None:
            positions = _positions_in_region(ops.reshape(roi, (2, len(resized_axes))), number, real(old), new)
            is_beyond = along_axis((positions < 0) | (positions > real(old - 1)), axis, x.rank)
            is_outside = is_beyond if is_outside is None else is_outside | is_beyond
        elif new == old and scalar_constant(factor) in (1, None):
            continue
        else:
            positions = _transformed(transformation, factor, old, new)
        if mode == "nearest":
            filters.append(_nearest(axis, old, rounding(positions)))
        elif mode == "linear" and not antialias:
            filters.append(_linear(axis, positions, dtype))
        else:
            scale = ops.where(real(new) > 0, ops.minimum(factor, 1), 1) if antialias else real(1)
            filters.append(_filter(axis, old if exclude_outside else None, positions, kernel, radius, scale, dtype))
    result = ops.resample(x, filters)
    if is_outside is not None:
        result = ops.where(is_outside, ops.cast(extrapolation_value, result.dtype), result)
    # Plain linear interpolation truncates integers, as in ONNX Runtime.
    if filters and x.dtype in dtypes.INTEGERS and (mode == "cubic" or (mode == "linear" and antialias)):
        result = ops.rint(result)
    return ops.cast(result, x.dtype)


@onnx_op("Resize", since=10)
@onnx_op("Upsample", since=9)
def upsample(x: Value, scales: Value, *, mode: str = "nearest") -> Value:
    if mode != "nearest":
        return resize(x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric")
    new_sizes, factors = _sizes_and_scales(x.shape, scales, None, "stretch")
    if (repeated := _repeated(x, range(x.rank), new_sizes, factors)) is not None:
        return repeated
    filters = []
    for axis, (new, factor) in enumerate(zip(new_sizes, factors, strict=True)):
        if scalar_constant(factor) != 1:
            positions = _round_as_in_opset_10(_outputs(new) / factor, factor)
            filters.append(_nearest(axis, x.shape[axis], positions))
    return ops.resample(x, filters)


onnx_op("Upsample", since=7)(lambda x, *, scales, mode="nearest": upsample(x, constant(scales, "float32"), mode=mode))
