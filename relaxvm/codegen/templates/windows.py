"""Depthwise convolution and pooling: vectors across channels, and a tile of outputs along the last spatial axis."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from relaxvm import dtypes
from relaxvm.codegen.tir import Lane
from relaxvm.codegen.tir_builder import KernelBuilder
from relaxvm.codegen.workload import Workload
from relaxvm.ir import dims, ops, scalar
from relaxvm.ir.dims import Dim, Shape
from relaxvm.ir.graph import Node
from relaxvm.ir.ops.linear import finish_pooling
from relaxvm.ir.ops.reduction import COMBINERS
from relaxvm.ir.window import Window

_MAX_UNROLLED_TAPS = 32
_SMALL_IMAGE = 256  # pixels; with no more than these, rows alone are too few to share among threads
_CHANNEL_BLOCK = 128


def suits(node: Node) -> bool:
    return bool(node.attrs["window"][-1].size <= _MAX_UNROLLED_TAPS)


def per_channel(k: KernelBuilder, workload: Workload) -> None:
    node = workload.anchor
    assert node is not None
    window: Window = node.attrs["window"]
    batch, *outer_sizes, width, channels = node.output.shape
    lanes, last = k.target.lanes(node.output.dtype), window[-1]
    # The windows of the outputs from `first` to `end` lie wholly inside the image.
    first = dims.minimum(dims.ceildiv(last.before, last.stride), width)
    end = dims.clamp((node.inputs[0].shape[-2] + last.before - last.span) // last.stride + 1, first, width)
    tile = _tile_size(end - first, last.size)
    is_small = dims.upper(dims.product([*outer_sizes, width])) <= _SMALL_IMAGE or not outer_sizes
    block = _CHANNEL_BLOCK if is_small else channels
    cycles = node.output.tensor.size * dims.product(axis.size for axis in window) // 4
    with k.parallel([batch, dims.ceildiv(channels, block), *outer_sizes], cycles) as (image, block_number, *outer):
        first_channel = block_number * block
        block_size = k.let("channels", dims.minimum(block, channels - first_channel)) if is_small else channels

        def emit(start: Dim, count: int, is_interior: bool) -> None:
            for position, lane in k.vectors(block_size, lanes, like=channels):
                _emit_tile(k, workload, (image, *outer, start, first_channel + position), lane, count, is_interior)

        first, tiles = k.let("first", first), k.let("tiles", (end - first) // tile)
        for number in k.range("tile", tiles):
            emit(first + number * tile, tile, is_interior=True)
        for number in k.range("edge", width - tiles * tile):
            emit(k.let("x", number + tiles * tile * dims.is_less(first - 1, number)), 1, is_interior=False)


def _tile_size(interior: Dim, taps: int) -> int:
    """The tile that leaves least to be done one output at a time."""
    if not isinstance(interior, int):
        return 4
    return min(
        range(8 if taps <= 7 else 4, 0, -1), key=lambda size: interior // size * (size + 2) + interior % size * 4
    )


def _taps_inside(k: KernelBuilder, window: Window, outputs: Sequence[Dim], sizes: Shape) -> Iterator[Shape]:
    if not window:
        yield ()
        return
    first, end = window[0].taps_between(outputs[0], 0, sizes[0]) if _may_overhang(window) else (0, window[0].size)
    for tap in k.range("tap", end, start=first):
        for rest in _taps_inside(k, window[1:], outputs[1:], sizes[1:]):
            yield (tap, *rest)


def _may_overhang(window: Window) -> bool:
    return window[0].is_padded or window[0].ceil_mode


def _emit_tile(k: KernelBuilder, workload: Workload, index: Shape, lane: Lane, count: int, is_interior: bool) -> None:
    """Computes `count` neighbouring outputs from `index`, loading each input that they share once."""
    node = workload.anchor
    assert node is not None
    x, *weights = map(workload.operand, node.inputs)
    window: Window = node.attrs["window"]
    image, *outer, start, channel = index
    last = window[-1]
    combiner = "add" if node.op is ops.CONV else COMBINERS[node.attrs["method"]]
    identity = partial(scalar.identity, combiner, dtypes.compute_type(x.dtype))
    input_channel = (
        channel // (node.output.shape[-1] // x.shape[-1]) if node.output.shape[-1] != x.shape[-1] else channel
    )
    uses: dict[int, list[tuple[int, int]]] = {}
    for output in range(count):
        for tap in range(last.size):
            uses.setdefault(output * last.stride + tap * last.dilation, []).append((output, tap))

    totals = [k.var("total", identity(), lane) for _ in range(count)]
    for taps in _taps_inside(k, window[:-1], outer, x.shape[1:-2]):
        line = [axis.source(*pair) for axis, *pair in zip(window[:-1], outer, taps, strict=True)]
        factors = [
            k.var("weight", weight[channel, *taps, tap, 0], lane) for weight in weights for tap in range(last.size)
        ]
        for distance in sorted(uses):
            position = last.source(start, 0) + distance
            margins = [] if is_interior else scalar.margins_within([position], x.shape[-2:-1])
            element = partial(x.element, (image, *line, position, input_channel))
            value = k.var("value", scalar.guard(margins, element, identity), lane)
            for output, tap in uses[distance]:
                operands = ("fma", value, factors[tap]) if factors else (combiner, value)
                k.assign(totals[output], scalar.apply(*operands, totals[output]))
    for output, total in enumerate(totals):
        at = (image, *outer, start + output, channel)
        k.assign(*workload.finish(at, total if weights else finish_pooling(total, at, x, **node.attrs)))
