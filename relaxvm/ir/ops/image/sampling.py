"""Interpolation at points that come from data. Images are [batch, pixels, channels], and `sizes` an attribute."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

from relaxvm.ir import dims, scalar
from relaxvm.ir.dims import Dim, Shape
from relaxvm.ir.graph import Node
from relaxvm.ir.opcodes import Opcode
from relaxvm.ir.ops.image.resampling import weighted
from relaxvm.ir.ops.indexing import lookup
from relaxvm.ir.primitive import Kind, Primitive, Site, Typing, always, common_dtype
from relaxvm.ir.scalar import Const, Expr, Reader, apply, where
from relaxvm.ir.types import TensorType

_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
_CUBIC_COEFFICIENT = -0.75


class Tap(NamedTuple):
    """A pixel inside the image, as int32, and its weight. That is zero if the tap is to be left out."""

    pixel: Expr
    weight: Expr


def _clipped(position: Expr, last: Expr) -> Expr:
    return apply(Opcode.MINIMUM, apply(Opcode.MAXIMUM, position, 0), last)


def _reflected(position: Expr, size: Expr, align_corners: bool) -> Expr:
    low, span = (0, size - 1) if align_corners else (-0.5, size)
    folded = apply(Opcode.FMOD, abs(position - low), apply(Opcode.MAXIMUM, 2 * span, 1))
    return where(span > 0, apply(Opcode.MINIMUM, folded, 2 * span - folded) + low, 0)


def _cubic(distance: Expr, is_near: bool) -> Expr:
    """Keys' kernel, for one of the two nearer taps or the two farther ones."""
    a = _CUBIC_COEFFICIENT
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return where(distance < 1, near, 0) if is_near else where(distance < 2, far, 0)


def axis_taps(
    position: Expr, length: Dim, mode: str = "linear", padding: str = "zeros", align_corners: bool = False
) -> list[Tap]:
    size = scalar.index_value(length, position.dtype)

    def padded(position: Expr) -> Expr:
        if padding == "reflection":
            position = _reflected(position, size, align_corners)
        return position if padding == "zeros" else _clipped(position, size - 1)

    def tap(pixel: Expr, weight: Expr) -> Tap:
        is_outside = apply(Opcode.OR, pixel < 0, pixel > size - 1)
        whole = apply(Opcode.MINIMUM, scalar.cast(pixel, "int32"), scalar.index_value(length - 1, "int32"))
        return Tap(apply(Opcode.MAXIMUM, whole, 0), where(is_outside, 0, weight))

    if mode == "nearest":
        return [tap(apply(Opcode.RINT, padded(position)), Const(position.dtype, 1))]
    if mode == "linear":
        position = padded(position)
        below = apply(Opcode.FLOOR, position)
        return [tap(pixel, apply(Opcode.MAXIMUM, 1 - abs(pixel - position), 0)) for pixel in (below, below + 1)]
    below = apply(Opcode.FLOOR, position)
    return [tap(padded(below + step), _cubic(abs(below + step - position), step in (0, 1))) for step in range(-1, 3)]


def joint_weight(a: Expr, b: Expr) -> Expr:
    """Zero if either is, though the other be NaN."""
    return where(apply(Opcode.OR, apply(Opcode.EQUAL, a, 0), apply(Opcode.EQUAL, b, 0)), 0, a * b)


def joint_taps(axes: Sequence[Sequence[Tap]], sizes: Shape) -> list[Tap]:
    """Every combination of one tap on each axis."""
    taps = []
    for parts in itertools.product(*axes):
        pixel = parts[0].pixel
        for part, size in zip(parts[1:], sizes[1:], strict=True):
            pixel = pixel * scalar.index_value(size, "int32") + part.pixel
        taps.append(Tap(pixel, reduce(joint_weight, (part.weight for part in parts))))
    return taps


def _check_image(typing: Typing, x: TensorType, sizes: Shape, points: Dim) -> None:
    typing.equal(x.shape[1], dims.product(sizes), "{} pixels are not an image of size {}", x.shape[1], sizes)
    typing.at_most(dims.minimum(points, 1), x.shape[1], "cannot sample an empty image of size {}", sizes)
    typing.at_most(x.shape[1], 2**31 - 1, "an image of size {} has too many pixels to sample", sizes)


def _infer_sample(typing: Typing, x: TensorType, *positions: TensorType, sizes: Shape, **_: Any) -> TensorType:
    _check_image(typing, x, sizes, positions[0].size)
    return TensorType(
        common_dtype("sampling", [x, *positions], ["float32", "float64"]), (*positions[0].shape, x.shape[2])
    )


def _define_sample(site: Site, x: Reader, *positions: Reader, sizes: Shape, **method: Any) -> Expr:
    image, point, channel = site.index
    axes = [axis_taps(axis[image, point], size, **method) for axis, size in zip(positions, sizes, strict=True)]
    terms = [
        weighted(lookup(site, pixel, x.shape[1], lambda at: x[image, at, channel]), weight)
        for pixel, weight in joint_taps(axes, sizes)
    ]
    return sum(terms[1:], terms[0])


def _sample_taps(node: Node) -> int:
    return int(_TAPS[node.attrs["mode"]] ** len(node.attrs["sizes"]))


def _reads_few_pixels(node: Node, taps: Dim) -> bool:
    """Dynamic sizes count as large in a photo, which has a few channels, and as small in a feature map."""
    image = node.inputs[0].tensor
    side = 1024 if dims.upper(image.shape[-1]) <= 4 else 16
    return dims.estimate(node.output.tensor.size * taps, side) < dims.estimate(image.size, side)


# After the image come the points' positions along each of its axes, in pixels, as [batch, points].
SAMPLE = Primitive(
    "sample",
    Kind.ANCHOR,
    _infer_sample,
    _define_sample,
    flops=lambda node: 2 * node.output.tensor.size * _sample_taps(node),
    is_lookup=True,
    rereads_input=always,
    reads_sparsely=lambda node: _reads_few_pixels(node, _sample_taps(node)),
    stores_channels_first=True,
)


def bin_taps(start: Expr, bin_size: Expr, count: Expr, bin_number: Dim, sample: Dim, length: Dim) -> list[Tap]:
    """Along one axis, for one of the `count` samples of a box's bin. One that is far from the image has no weight."""
    size, bin_index, step = (scalar.index_value(dim, start.dtype) for dim in (length, bin_number, sample))
    position = start + bin_index * bin_size + (step + 0.5) * bin_size / apply(Opcode.MAXIMUM, count, 1)
    is_near = apply(Opcode.AND, apply(Opcode.LESS_EQUAL, -1, position), apply(Opcode.LESS_EQUAL, position, size))
    return [Tap(pixel, where(is_near, weight, 0)) for pixel, weight in axis_taps(_clipped(position, size - 1), length)]


def finish_bin(total: Expr, count: Expr, method: str) -> Expr:
    return where(count > 0, total, 0) if method == "max" else total / apply(Opcode.MAXIMUM, count, 1)


def _infer_roi_align(
    typing: Typing, x: TensorType, images: TensorType, *boxes: TensorType, sizes: Shape, bins: Shape, **_: Any
) -> TensorType:
    _check_image(typing, x, sizes, images.size)
    dtype = common_dtype("sampling", [x, *boxes], ["float32", "float64"])
    return TensorType(dtype, (images.size, dims.product(bins), x.shape[2]))


def _define_roi_align(
    site: Site, x: Reader, images: Reader, *boxes: Reader, sizes: Shape, bins: Shape, samples: Dim, method: str
) -> Expr:
    (box, bin_number, channel), combiner = site.index, Opcode.MAXIMUM if method == "max" else Opcode.ADD
    starts, bin_sizes, per_bin = boxes
    counts = [per_bin[box, axis] for axis in range(2)]

    def sample_of(image: Dim, sample: Shape) -> Expr:
        places = enumerate(zip(dims.unflatten(bin_number, bins), sample, sizes, strict=True))
        axes = [bin_taps(starts[box, axis], bin_sizes[box, axis], counts[axis], *place) for axis, place in places]
        terms = (
            weighted(lookup(site, pixel, x.shape[1], lambda at: x[image, at, channel]), weight)
            for pixel, weight in joint_taps(axes, sizes)
        )
        is_used = (scalar.index_value(at, count.dtype) < count for at, count in zip(sample, counts, strict=True))
        value = reduce(lambda a, b: apply(combiner, a, b), terms)
        return where(apply(Opcode.AND, *is_used), value, scalar.identity(combiner, value.dtype))

    def bin_of(image: Dim) -> Expr:
        return scalar.reduce(combiner, [samples, samples], lambda sample: sample_of(image, sample))

    return finish_bin(lookup(site, images[box,], x.shape[0], bin_of), counts[0] * counts[1], method)


def _roi_taps(node: Node) -> Dim:
    samples = node.attrs["samples"]
    return 4 * (samples * samples if isinstance(samples, int) else 4)  # a typical number, if the boxes decide it


# After the images come each box's image, and then as [boxes, 2] its start, its bins' size and its samples in a bin,
# which are at most `samples`. The result is [boxes, bins, channels].
ROI_ALIGN = Primitive(
    "roi_align",
    Kind.ANCHOR,
    _infer_roi_align,
    _define_roi_align,
    flops=lambda node: 2 * node.output.tensor.size * _roi_taps(node),
    is_lookup=True,
    rereads_input=always,
    reads_sparsely=lambda node: _reads_few_pixels(node, _roi_taps(node)),
    stores_channels_first=True,
)
