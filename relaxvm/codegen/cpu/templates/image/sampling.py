"""Interpolation at points from data. Their taps are worked out once, and then applied to vectors of channels."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from relaxvm.codegen.cpu.builder import INTERLEAVE, CpuBuilder
from relaxvm.codegen.cpu.planes import fill_plane
from relaxvm.codegen.cpu.versions import NARROW_SIZES, emit_for_sizes
from relaxvm.codegen.kernels.template import Template
from relaxvm.codegen.kernels.workload import Element, Workload
from relaxvm.codegen.tir.nodes import Lane, Load
from relaxvm.ir import dims, ops, scalar
from relaxvm.ir.dims import Dim, Symbol
from relaxvm.ir.opcodes import Opcode
from relaxvm.ir.ops.image.resampling import weighted
from relaxvm.ir.ops.image.sampling import Tap, axis_taps, bin_taps, finish_bin, joint_taps
from relaxvm.ir.ops.indexing import lookup
from relaxvm.ir.primitive import Site
from relaxvm.ir.scalar import Expr

_POINTS_PER_ITEM = 128
_CHANNELS_AT_ONCE = 64
_MOST_UNROLLED_TAPS = 4


def _write_points(
    k: CpuBuilder,
    workload: Workload,
    origin: tuple[Dim, Dim],
    count: Dim,
    capacity: Dim,
    interpolate: Callable[[Dim, Sequence[Dim], Lane], Sequence[Expr]],
) -> None:
    """Writes `count` points from `origin`. `interpolate(point, channels, lane)` gives a vector for each channel."""
    node = workload.anchor
    assert node is not None
    x, channels, probe = workload.operand(node.inputs[0]), node.output.shape[-1], Symbol("c")
    pitch = int(min(dims.upper(channels), _CHANNELS_AT_ONCE))
    # A channels-first image is read a scalar at a time, which is faster than gathering.
    is_adjacent = all(part.stride(probe) == 1 for part in scalar.walk(x[0, 0, probe]) if isinstance(part, Load))
    lanes = min(k.cpu.lanes(x.dtype), 1 << max(pitch - 1, 0).bit_length()) if is_adjacent else 1
    totals = k.scratch("totals", x.dtype, capacity * pitch)
    for block in k.range("block", dims.ceildiv(channels, _CHANNELS_AT_ONCE)):
        first = block * _CHANNELS_AT_ONCE
        width = k.let("channels", dims.minimum(_CHANNELS_AT_ONCE, channels - first))
        unroll = max(min(pitch // lanes, INTERLEAVE), 1)
        for places, lane in k.vector_groups(width, lanes, like=channels, unroll=unroll):
            for point in k.range("point", count):
                for place, value in zip(places, interpolate(point, [first + at for at in places], lane), strict=True):
                    k.assign(totals[point * pitch + place], value)

        def element(point: Dim, channel: Dim, first: Dim = first) -> Element:
            return workload.finish((origin[0], origin[1] + point, first + channel), totals[point * pitch + channel])

        if workload.is_transposed:
            fill_plane(k, width, count, lambda channel, point: element(point, channel))
        else:
            fill_plane(k, count, width, element)


def sample(k: CpuBuilder, workload: Workload) -> None:
    node = workload.anchor
    assert node is not None
    x, *positions = map(workload.operand, node.inputs)
    (batch, points, _), method = node.output.shape, dict(node.attrs)
    sizes = method.pop("sizes")

    def taps_of(image: Dim, point: Dim, held: Callable[[Expr], Expr]) -> list[Tap]:
        axes = (
            axis_taps(held(axis[image, point]), size, **method) for axis, size in zip(positions, sizes, strict=True)
        )
        return joint_taps([[Tap(*map(held, tap)) for tap in taps] for taps in axes], sizes)

    taps = len(taps_of(0, 0, lambda value: value))
    pixels = k.scratch("pixels", "int32", taps * _POINTS_PER_ITEM)
    weights = k.scratch("weights", x.dtype, taps * _POINTS_PER_ITEM)
    cycles = (node.output.tensor.size // 8 + 2 * batch * points) * taps
    with k.parallel([batch, dims.ceildiv(points, _POINTS_PER_ITEM)], cycles) as (image, block):
        first = block * _POINTS_PER_ITEM
        count = k.let("count", dims.minimum(_POINTS_PER_ITEM, points - first))
        for point, lane in k.vectors(count, k.cpu.lanes(x.dtype), like=points):
            for number, tap in enumerate(taps_of(image, first + point, partial(k.var, "part", lane=lane))):
                k.assign(pixels[number * _POINTS_PER_ITEM + point], tap.pixel)
                k.assign(weights[number * _POINTS_PER_ITEM + point], tap.weight)

        def interpolate(point: Dim, channels: Sequence[Dim], lane: Lane) -> Sequence[Expr]:
            totals = [k.var("total", scalar.Const(x.dtype, 0), lane) for _ in channels]
            unrolled = min(taps, _MOST_UNROLLED_TAPS)
            for group in k.range("taps", taps // unrolled):
                for slot in ((group * unrolled + tap) * _POINTS_PER_ITEM + point for tap in range(unrolled)):
                    pixel, weight = k.index("pixel", pixels[slot]), k.var("weight", weights[slot], lane)
                    for total, channel in zip(totals, channels, strict=True):
                        k.assign(total, total + weighted(x[image, pixel, channel], weight))
            return totals

        _write_points(k, workload, (image, first), count, _POINTS_PER_ITEM, interpolate)


class _BinTaps:
    """The taps of all of one box's bins along one axis, two for each sample."""

    def __init__(self, k: CpuBuilder, workload: Workload, box: Dim, axis: int) -> None:
        node = workload.anchor
        assert node is not None
        start, bin_size, self.count = (k.var("box", workload.operand(part)[box, axis]) for part in node.inputs[2:])
        bins, size, most = node.attrs["bins"][axis], node.attrs["sizes"][axis], node.attrs["samples"]
        samples = scalar.apply(Opcode.MINIMUM, scalar.cast(self.count, "int64"), scalar.index_value(most))
        self._k, self._samples = k, k.index("samples", scalar.apply(Opcode.MAXIMUM, samples, 0))
        self._pixels = k.scratch("pixels", "int32", bins * most * 2)
        self._weights = k.scratch("weights", start.dtype, bins * most * 2)
        for number, sample in k.grid("s", [bins, self._samples]):
            for side, tap in enumerate(bin_taps(start, bin_size, self.count, number, sample, size)):
                k.assign(self._pixels[(number * self._samples + sample) * 2 + side], tap.pixel)
                k.assign(self._weights[(number * self._samples + sample) * 2 + side], tap.weight)

    def of_bin(self, number: Dim) -> Iterator[tuple[Dim, Expr]]:
        """Loops over its taps' pixels and weights."""
        for sample in self._k.range("sample", self._samples):
            for slot in ((number * self._samples + sample) * 2 + side for side in range(2)):
                yield self._k.index("pixel", self._pixels[slot]), self._k.var("weight", self._weights[slot])


def roi_align(k: CpuBuilder, workload: Workload) -> None:
    node = workload.anchor
    assert node is not None
    x, images = map(workload.operand, node.inputs[:2])
    (boxes, bins, _), method = node.output.shape, node.attrs["method"]
    combiner = Opcode.MAXIMUM if method == "max" else Opcode.ADD
    with k.parallel([boxes], cycles=2 * node.output.tensor.size + 64 * boxes * bins) as (box,):
        site = Site((box,), node.output.tensor, workload.number_of(node))
        image = k.index("image", lookup(site, images[box,], x.shape[0], scalar.index_value))
        rows, columns = (_BinTaps(k, workload, box, axis) for axis in range(2))

        def interpolate(point: Dim, channels: Sequence[Dim], lane: Lane) -> Sequence[Expr]:
            totals = [k.var("total", scalar.identity(combiner, x.dtype), lane) for _ in channels]
            bin_row, bin_column = dims.unflatten(point, node.attrs["bins"])
            for row, row_weight in rows.of_bin(bin_row):
                for column, column_weight in columns.of_bin(bin_column):
                    weight = k.var("weight", row_weight * column_weight, lane)
                    for total, channel in zip(totals, channels, strict=True):
                        value = x[image, row * node.attrs["sizes"][1] + column, channel]
                        k.assign(total, scalar.apply(combiner, total, weighted(value, weight)))
            return [finish_bin(total, rows.count * columns.count, method) for total in totals]

        with k.if_positive(x.shape[0]):  # or the failed lookup's image 0 would be read
            _write_points(k, workload, (box, 0), bins, bins, interpolate)


def _emit(emit: Callable[[CpuBuilder, Workload], None], k: CpuBuilder, workload: Workload) -> None:
    """Channels that turn out to be few get narrower vectors."""
    assert workload.anchor is not None
    channels = workload.anchor.output.shape[-1]
    few = [{channels: size} for size in NARROW_SIZES] if isinstance(channels, Symbol) else []
    emit_for_sizes(k, workload, emit, [*few, {}])


TEMPLATES = (
    Template("points", partial(_emit, sample), (ops.SAMPLE,)),
    Template("points", partial(_emit, roi_align), (ops.ROI_ALIGN,)),
)
