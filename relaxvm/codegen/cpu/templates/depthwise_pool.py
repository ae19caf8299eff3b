"""Pooling, depthwise convolution, and convolution in groups no wider than a vector.

Vectors run across channels, and a tile of outputs along the last spatial axis.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial

from relaxvm import dtypes
from relaxvm.codegen.cpu.builder import CpuBuilder
from relaxvm.codegen.cpu.isa import Cpu
from relaxvm.codegen.cpu.templates.operands import PAIRS
from relaxvm.codegen.cpu.templates.prefetch import prefetch_loads
from relaxvm.codegen.kernels.dot_instruction import DotInstruction
from relaxvm.codegen.kernels.settings import forced
from relaxvm.codegen.kernels.template import Template, has_weights
from relaxvm.codegen.kernels.workload import Workload
from relaxvm.codegen.tir import long_sums
from relaxvm.codegen.tir.nodes import Lane, Shuffle
from relaxvm.ir import dims, ops, scalar
from relaxvm.ir.dims import Dim, Shape
from relaxvm.ir.graph import Node
from relaxvm.ir.opcodes import Opcode
from relaxvm.ir.ops.linear import finish_pooling
from relaxvm.ir.ops.reduction import COMBINERS
from relaxvm.ir.scalar import Expr, Reader
from relaxvm.ir.weight_formats.panels import WeightFormat
from relaxvm.ir.window import Window

_MAX_UNROLLED_TAPS = 32
_SMALL_IMAGE = 256  # pixels; with no more than these, rows alone are too few to share among threads
_CHANNEL_BLOCK = 128
_LARGE_WINDOW = 4  # taps each way


def _is_per_channel(node: Node, cpu: Cpu) -> bool:
    taps = [axis.size for axis in node.attrs["window"]]
    is_small = taps[-1] <= _MAX_UNROLLED_TAPS and math.prod(taps) <= long_sums.LONGEST_UNSPLIT
    return (node.op is ops.POOL or ops.is_depthwise(node)) and is_small


def _has_narrow_groups(node: Node, cpu: Cpu) -> bool:
    """Whether whole groups of a convolution fill a vector, each with as many outputs as inputs."""
    if node.attrs["groups"] == 1 or not has_weights(node):
        return False
    filters, *_, taps, channels = node.inputs[1].shape
    fills_vectors = channels != 0 and cpu.lanes(node.output.dtype) % channels == 0
    return fills_vectors and filters == channels * node.attrs["groups"] and dims.upper(taps) <= 7


def weight_format(node: Node, cpu: Cpu) -> WeightFormat:
    return WeightFormat(cpu.lanes(node.output.dtype), across_groups=True)


def per_channel(k: CpuBuilder, workload: Workload) -> None:
    node = workload.anchor
    assert node is not None
    batch, *outer_sizes, width, channels = node.output.shape
    is_small = dims.upper(dims.product([*outer_sizes, width])) <= _SMALL_IMAGE or not outer_sizes
    block = _CHANNEL_BLOCK if is_small else channels
    depth = node.inputs[1].shape[-1] if node.op is ops.CONV else 1
    cycles = node.output.tensor.size * dims.product(axis.size for axis in node.attrs["window"]) * depth // 4
    with k.parallel([batch, dims.ceildiv(channels, block), *outer_sizes], cycles) as (image, block_number, *outer):
        first_channel = block_number * block
        block_size = k.let("channels", dims.minimum(block, channels - first_channel)) if is_small else channels
        emit_row(k, workload, (image, *outer), first_channel, block_size)


def emit_row(k: CpuBuilder, workload: Workload, row: Shape, first_channel: Dim, channel_count: Dim) -> None:
    """Some channels of the outputs along the last spatial axis."""
    node = workload.anchor
    assert node is not None
    *_, width, channels = node.output.shape
    lanes, last = k.cpu.lanes(node.output.dtype), node.attrs["window"][-1]

    def emit(start: Dim, count: int, is_interior: bool) -> None:
        for position, lane in k.vectors(channel_count, lanes, like=channels):
            _emit_tile(k, workload, (*row, start, first_channel + position), lane, count, is_interior)

    if isinstance(width, int):
        # The last tile overlaps the one before it. Only the inputs that can lie outside the image are guarded.
        even = [size for size in range(2, 15) if -width % size <= width // 8]
        tile = min(workload.settings.pick("columns", _tile_size(node, width), range(1, 15), even), width)
        for number in k.range("tile", dims.ceildiv(width, tile)):
            start = number * tile if width % tile == 0 else k.let("x", dims.minimum(number * tile, width - tile))
            emit(start, tile, is_interior=False)
        return
    tile = workload.settings.pick("columns", 4, range(1, 15))
    for number in k.range("tile", dims.ceildiv(width, tile)):
        start = number * tile
        room = dims.minimum(node.inputs[0].shape[-2] - last.source(start, 0) - last.extent(tile), width - start - tile)
        margin = dims.minimum(last.source(start, 0), room)
        with k.if_positive(margin + 1):
            emit(start, tile, is_interior=True)
        with k.if_positive(-margin):
            emit(start, tile, is_interior=False)


def _tile_size(node: Node, width: int) -> int:
    widest = 8 if node.attrs["window"][-1].size <= 7 or _is_separated(node) else 4
    return min(range(widest, 0, -1), key=lambda size: -(-width // size) * (size + 2))


def _is_separated(node: Node) -> bool:
    """Whether a pool goes down each column first, which pays if neighbouring windows share most of theirs."""
    *outer, last = node.attrs["window"]
    is_tall = math.prod(axis.size for axis in outer) >= _LARGE_WINDOW
    return node.op is ops.POOL and is_tall and last.size >= _LARGE_WINDOW * last.stride and last.dilation == 1


def _taps_inside(k: CpuBuilder, window: Window, outputs: Sequence[Dim], sizes: Shape) -> Iterator[Shape]:
    if not window:
        yield ()
        return
    first, end = window[0].taps_between(outputs[0], 0, sizes[0]) if _may_overhang(window) else (0, window[0].size)
    for tap in k.range("tap", end, start=first):
        for rest in _taps_inside(k, window[1:], outputs[1:], sizes[1:]):
            yield (tap, *rest)


def _may_overhang(window: Window) -> bool:
    return window[0].is_padded or window[0].ceil_mode


def _without_branch(k: CpuBuilder, element: Expr, x: Reader, index: Shape, lane: Lane) -> Expr:
    """A guarded load as a clamped load and a select. LLVM would sink all arithmetic below the branches, and spill."""
    (*row, position, channel), width = index, x.shape[-2]
    if not isinstance(element, scalar.Guard) or dims.lower(width) < 1:
        return element
    nearest = dims.clamp(position, 0, width - 1)
    is_inside = k.var("is_inside", scalar.apply(Opcode.EQUAL, scalar.index_value(nearest - position), 0), lane)
    return scalar.where(is_inside, x[*row, nearest, channel], element.outside)


def _widened(k: CpuBuilder, x: Reader, weight: Reader, fill: int) -> tuple[Reader, list[Reader], DotInstruction]:
    """Bytes as int32. A dot product of int16 pairs is faster than a multiply, if each weight's upper half is zero."""
    through, dot = ("uint16", PAIRS) if k.cpu.native_dot("int16") else ("int32", DotInstruction("int32"))
    centred = Reader("int32", x.shape, lambda index: scalar.cast(x[index], "int32") - fill)
    factors = Reader("int32", weight.shape, lambda index: scalar.cast(scalar.cast(weight[index], through), "int32"))
    return centred, [factors], dot


def _emit_tile(k: CpuBuilder, workload: Workload, index: Shape, lane: Lane, count: int, is_interior: bool) -> None:
    """Computes `count` neighbouring outputs from `index`, loading each input that they share once."""
    node = workload.anchor
    assert node is not None
    x, *weights = map(workload.operand, node.inputs)
    window: Window = node.attrs["window"]
    image, *outer, start, channel = index
    last, group = window[-1], dims.estimate(weights[0].shape[-1]) if weights else 1
    combiner = Opcode.ADD if node.op is ops.CONV else COMBINERS[node.attrs["method"]]
    identity = partial(scalar.identity, combiner, dtypes.compute_type(node.output.dtype))
    dot, fill = DotInstruction(dtypes.compute_type(x.dtype)), node.attrs.get("fill", 0)
    if ops.is_widening(node):
        x, weights, dot = _widened(k, x, weights[0], fill)
    input_channel = (
        channel // (node.output.shape[-1] // x.shape[-1]) if node.output.shape[-1] != x.shape[-1] else channel
    )
    # For each input along the row, by its distance from the first: the (output, tap) pairs that read it.
    uses: dict[int, list[tuple[int, int]]] = {}
    for output in range(count):
        for tap in range(last.size):
            uses.setdefault(output * last.stride + tap * last.dilation, []).append((output, tap))

    def accumulate(line: Shape, taps: Shape, member: Dim) -> None:
        """For one row of taps, and one input channel of each group."""
        factors = [
            k.var("weight", weight[channel, *taps, tap, member], lane) for weight in weights for tap in range(last.size)
        ]
        read = input_channel - lane + member if group == lane.width else input_channel
        for distance in sorted(uses):
            position = last.source(start, 0) + distance
            margins = [] if is_interior else scalar.margins_within([position], x.shape[-2:-1])
            element = scalar.guard(margins, partial(x.element, (image, *line, position, read)), identity)
            if not 1 < group < lane.width:
                value = k.var("value", element, lane)
            else:
                value = k.var("value", _without_branch(k, element, x, (image, *line, position, read), lane), lane)
                picks = tuple(at // group * group + dims.estimate(member) for at in range(lane.width))
                value = k.var("value", Shuffle(value.dtype, value, value, picks), lane)
            if columns:
                k.assign(columns[distance], scalar.apply(combiner, value, columns[distance]))
                continue
            for output, tap in uses[distance]:
                total = totals[output]
                k.assign(
                    total,
                    dot.multiply_add(value, factors[tap], total) if factors else scalar.apply(combiner, value, total),
                )

    def prefetch_new_row(line: Shape, tap: Dim) -> None:
        """The hardware does not follow this many strided streams, so rows not read before are fetched a tile ahead."""
        with k.if_positive(tap - window[-2].size + window[-2].stride + 1):
            first_channel = dims.substitute(input_channel, {lane: 0})
            ahead = range(count * last.stride, 2 * count * last.stride)
            prefetch_loads(k, *(x[image, *line, last.source(start, 0) + at, first_channel] for at in ahead))

    image_bytes = dims.estimate(dims.product(x.shape[1:])) * dtypes.ITEM_SIZE[node.inputs[0].dtype]
    exceeds_cache = len(workload.anchors) == 1 and outer and image_bytes > k.cpu.l2_bytes
    initial: Expr = identity()
    if fill:  # it was subtracted from every element, so that padding is zero; this adds it back
        weight = workload.operand(node.inputs[1])
        everywhere = scalar.reduce(Opcode.ADD, weight.shape[1:], lambda at: scalar.cast(weight[channel, *at], "int32"))
        initial = k.var("initial", everywhere * fill, lane)
    totals = [k.var("total", initial, lane) for _ in range(count)]
    columns = {distance: k.var("column", initial, lane) for distance in sorted(uses) if _is_separated(node)}
    for taps in _taps_inside(k, window[:-1], outer, x.shape[1:-2]):
        line = tuple(axis.source(*pair) for axis, *pair in zip(window[:-1], outer, taps, strict=True))
        if exceeds_cache:
            prefetch_new_row(line, taps[-1])
        for member in k.range("member", group) if group == lane.width else range(group):
            accumulate(line, taps, member)
    for distance, column in columns.items():
        for output, _ in uses[distance]:
            k.assign(totals[output], scalar.apply(combiner, column, totals[output]))
    places = [(image, *outer, start + output, channel) for output in range(count)]
    results = (
        totals
        if weights
        else [finish_pooling(total, at, x, **node.attrs) for total, at in zip(totals, places, strict=True)]
    )
    elements, width = [workload.finish(*pair) for pair in zip(places, results, strict=True)], node.output.shape[-2]
    if is_interior or isinstance(width, int):
        k.store_all(elements, lane)
        return
    for output, element in enumerate(elements):  # the last tile may overhang the row
        with k.if_positive(width - start - output):
            k.assign(*element)


PER_CHANNEL = Template(
    "windows", per_channel, (ops.POOL, ops.CONV), supports=_is_per_channel, weight_format=weight_format
)
NARROW_GROUPS = Template(
    "windows",
    per_channel,
    (ops.CONV,),
    supports=_has_narrow_groups,
    pays_off=lambda node, cpu: not forced(node).keys() & {"rows", "vectors"},  # those ask for a GEMM
    weight_format=weight_format,
    rivals=("conv",),
)
