"""Pooling and convolution with vectors along the width: for channels-first images, and for those with few channels.

A thread copies a block of some input planes to scratch, with the padding written out. So the arithmetic has no bounds
to check, and the copy and the epilogue are all that depend on the layout.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial

from relaxvm import dtypes
from relaxvm.codegen.cpu.builder import CpuBuilder
from relaxvm.codegen.cpu.isa import Cpu
from relaxvm.codegen.cpu.lines.line import combined
from relaxvm.codegen.cpu.lines.row import reduce_along
from relaxvm.codegen.cpu.planes import fill_plane
from relaxvm.codegen.cpu.templates import conv, depthwise_pool
from relaxvm.codegen.cpu.versions import Version, emit_versions
from relaxvm.codegen.kernels.settings import forced
from relaxvm.codegen.kernels.template import Template
from relaxvm.codegen.kernels.workload import Element, Workload
from relaxvm.codegen.tir import long_sums
from relaxvm.codegen.tir.nodes import Lane, Load
from relaxvm.ir import dims, ops, scalar
from relaxvm.ir.axes import channels_first, inverse, permuted
from relaxvm.ir.dims import Dim, Shape, Symbol
from relaxvm.ir.graph import Node
from relaxvm.ir.opcodes import Opcode
from relaxvm.ir.ops.reduction import COMBINERS
from relaxvm.ir.scalar import Expr
from relaxvm.ir.weight_formats.panels import WeightFormat
from relaxvm.ir.window import Window, WindowAxis

_BLOCK_BYTES = 16 << 10  # of the staged input, where the channels allow it
_WIDEST_BLOCK, _LONGEST_BLOCK = 512, 2048  # outputs, of an image and of a signal
_MAX_UNROLLED_TAPS = 16
_TALLEST_FILTER = 32
_LONGEST_STRIDE = 4  # of a convolution along the width

Scratch = Callable[..., Load]  # takes an index


class _Block:
    """One item of the parallel loop: some rows and columns of some groups' planes. A signal is an image of one row."""

    def __init__(
        self, k: CpuBuilder, workload: Workload, widest: int, tile_rows: int = 1, tile_vectors: int = 1
    ) -> None:
        node = workload.anchor
        assert node is not None
        self.k, self.workload, self.x = k, workload, workload.operand(node.inputs[0])
        self.dtype = dtypes.compute_type(self.x.dtype)
        self.lanes, rank = k.cpu.lanes(self.dtype), node.output.rank
        self.is_channels_last = node.op in ops.CHANNELS_FIRST
        self._order = channels_first(rank) if self.is_channels_last else tuple(range(rank))
        self.is_signal = rank == 3
        self.window: Window = (WindowAxis(1),) * self.is_signal + node.attrs["window"]
        self.batch, channels, *self.sizes = self._planar(self.x.shape)
        _, filters, *self.outputs = self._planar(node.output.shape)
        is_pool = len(node.inputs) == 1
        self.groups: Dim = channels if is_pool else node.attrs["groups"]
        self.depth: Dim = 1 if is_pool else node.inputs[1].shape[-1]  # a group's input planes
        self.filters: Dim = 1 if is_pool else filters // self.groups  # and its output planes

        *self.outer_window, self.down, self.across = self.window
        *_, height, width = self.outputs
        self.tile_width = tile_vectors * self.lanes
        room = _BLOCK_BYTES // dtypes.ITEM_SIZE[self.dtype]
        planes = self.depth * math.prod(axis.size for axis in self.outer_window)
        if self.is_channels_last:
            planes *= self.groups  # a pixel's channels are read and written together
        fitting = k.cpu.l2_bytes // 16 // dims.maximum(planes * self.across.stride * self.down.span, 1)
        self.width = self.widest = dims.round_up(dims.clamp(fitting, 1, widest), self.tile_width)
        if widest > 2 * self.lanes:
            self.width = dims.clamp(dims.round_up(width, self.tile_width), self.tile_width, self.widest)
        self.pitch = dims.round_up(self.across.extent(self.width), self.lanes)
        # Neighbouring blocks copy their overlap twice, so a block is several times as tall as that.
        fewest = max(3 * (self.down.span - self.down.stride) // self.down.stride, 1)
        tallest = dims.maximum(room // dims.maximum(planes * self.pitch * self.down.stride, 1), fewest)
        self.height = dims.round_up(dims.maximum(dims.minimum(height, tallest), 1), tile_rows)
        self.plane_shape = (*(axis.size for axis in self.outer_window), self.down.extent(self.height), self.pitch)
        fitting = room // dims.maximum(self.depth * dims.product(self.plane_shape), 1)
        self.together = dims.maximum(self.groups if self.is_channels_last else dims.minimum(fitting, self.groups), 1)
        self.cycles = node.flops // (2 * self.lanes) + node.output.tensor.size // 2
        # Planes come last, so that a thread's next block is likely to have the same padding.
        self.grid = [
            *self.outputs[:-2],
            dims.ceildiv(height, self.height),
            dims.ceildiv(width, self.widest),
            self.batch,
            dims.ceildiv(self.groups, self.together),
        ]
        self._padded_for = k.var("padded_for", scalar.index_value(-1))

    def _planar(self, shape: Shape) -> Shape:
        batch, channels, *sizes = permuted(shape, self._order)
        return batch, channels, *[1] * self.is_signal, *sizes

    def _index(self, channel: Dim, pixel: Sequence[Dim]) -> Shape:
        return permuted((self.image, channel, *pixel[self.is_signal :]), inverse(self._order))

    def locate(self, position: Shape) -> None:
        k, (*self.outer, row_block, column_block, self.image, group_block) = self.k, position
        self.first_group = k.let("first_group", group_block * self.together)
        self.top, self.left = k.let("top", row_block * self.height), k.let("left", column_block * self.widest)
        self.group_count = k.let("groups", dims.clamp(self.groups - self.first_group, 0, self.together))
        self.rows = k.let("rows", dims.clamp(self.outputs[-2] - self.top, 0, self.height))
        self.columns = k.let("columns", dims.clamp(self.outputs[-1] - self.left, 0, self.widest))

    def scratch(self, name: str, *shape: Dim) -> Scratch:
        buffer = self.k.scratch(name, self.dtype, dims.product(shape))
        # Named, since their formulas are long when the sizes are dynamic.
        sizes = [self.k.let("size", size) for size in shape[1:]]
        return lambda *index: buffer[dims.flatten(index, (shape[0], *sizes))]

    def stage(self, fill: Expr) -> Scratch:
        """Copies the input. The result takes a plane, the outer axes' taps, a row and a column."""
        k, shape = self.k, (self.together * self.depth, *self.plane_shape)
        staged, (*_, height, pitch) = self.scratch("staged", *shape), shape
        top, left = self.down.source(self.top, 0), self.across.source(self.left, 0)
        first_row, rows = self._overlap(top, self.down.extent(self.rows), self.sizes[-2])
        first_column, columns = self._overlap(left, self.across.extent(self.columns), self.sizes[-1])
        box = dims.flatten(
            (*self.outer, first_row, rows, first_column, columns),
            (*self.outputs[:-2], *(k.let("size", size + 1) for size in (height, height, pitch, pitch))),
        )
        with k.if_changed(self._padded_for, box):
            for vector in k.range("v", dims.product(shape) // self.lanes):
                k.assign(staged(*[0] * (len(shape) - 1), vector * self.lanes + Lane(self.lanes)), fill)
        for taps in k.grid("tap", self.plane_shape[:-2]):
            outer = [axis.source(*pair) for axis, *pair in zip(self.outer_window, self.outer, taps, strict=True)]
            margins = scalar.margins_within(outer, self.sizes[:-2])

            def element(plane: Dim, row: Dim, column: Dim, taps: Shape = taps, outer: Sequence[Dim] = outer) -> Element:
                row, column = first_row + row, first_column + column
                index = self._index(self.first_group * self.depth + plane, (*outer, top + row, left + column))
                return Element(staged(plane, *taps, row, column), self.x[index])

            with k.if_positive(dims.product(dims.is_less(-1, margin) for margin in margins)):
                self._fill(self.group_count * self.depth, rows, columns, element)
        return staged

    def _overlap(self, origin: Dim, extent: Dim, size: Dim) -> tuple[Dim, Dim]:
        """The first and the count of the positions from `origin` that lie in the image."""
        first = self.k.let("first", dims.clamp(-origin, 0, extent))
        return first, self.k.let("count", dims.maximum(dims.minimum(size - origin, extent) - first, 0))

    def finish(self, value: Callable[[Dim, Dim, Dim], Expr]) -> None:
        """Applies the epilogue to `value(plane, row, column)`."""

        def element(plane: Dim, row: Dim, column: Dim) -> Element:
            pixel = *self.outer, self.top + row, self.left + column
            index = self._index(self.first_group * self.filters + plane, pixel)
            return self.workload.finish(index, value(plane, row, column))

        self._fill(self.group_count * self.filters, self.rows, self.columns, element)

    def _fill(self, planes: Dim, rows: Dim, columns: Dim, element: Callable[[Dim, Dim, Dim], Element]) -> None:
        """Stores a box, by the planes in which its loads and its stores are contiguous."""
        extents = planes, rows, columns
        probe = [Symbol("i", size) for size in extents]
        destination, value = element(*probe)
        strides = {part.stride(probe[2]) for part in scalar.walk(value) if isinstance(part, Load)}
        order = 0, 1, 2  # the loop, and then the rows and the columns of a plane
        if planes != 1 and destination.stride(probe[0]) == 1:
            order = 1, 2, 0
        elif self.is_channels_last and not strides <= {0, 1}:
            order = 1, 0, 2

        def in_order(*index: Dim) -> Element:
            return element(*permuted(index, inverse(order)))

        count, *plane = permuted(extents, order)
        for position in self.k.range("i", count):
            fill_plane(self.k, plane[0], plane[1], partial(in_order, position))


def _emit(emit: Callable[[CpuBuilder, Workload, int], None], k: CpuBuilder, workload: Workload) -> None:
    """Images that turn out to be narrow get blocks of a fixed width, whose rows are then at constant offsets."""
    node = workload.anchor
    assert node is not None
    *outer, width = node.output.shape[1:-1] if node.op in ops.CHANNELS_FIRST else node.output.shape[2:]
    is_flat, lanes = outer[-1:] in ([], [1]), k.cpu.lanes(dtypes.compute_type(node.output.dtype))
    narrow = [] if isinstance(width, int) else [2 * lanes] if is_flat else [lanes, 2 * lanes]

    def version(penalty: Dim, widest: int) -> Version:
        return penalty, lambda k: emit(k, workload, widest)

    general = version(0, _LONGEST_BLOCK if is_flat else _WIDEST_BLOCK)
    emit_versions(k, [*(version(dims.is_less(most, width), most) for most in narrow), general])


def pool(k: CpuBuilder, workload: Workload, widest: int) -> None:
    """A large window is separable: it is first combined down each column, and then along each row."""
    assert workload.anchor is not None
    block, attrs = _Block(k, workload, widest), workload.anchor.attrs
    combiner, down, across, lane = COMBINERS[attrs["method"]], block.down, block.across, Lane(block.lanes)
    outer_taps = [axis.size for axis in block.window[:-1]]
    with k.parallel(block.grid, block.cycles) as position:
        block.locate(position)
        staged = block.stage(scalar.identity(combiner, block.dtype))

        def vertical(plane: Dim, row: Dim, column: Dim) -> Expr:
            def term(*taps: Dim) -> Expr:
                return staged(plane, *taps[:-1], row * down.stride + taps[-1] * down.dilation, column)

            return _over_taps(combiner, outer_taps, term)

        line: Callable[[Dim, Dim, Dim], Expr] = vertical
        if math.prod(outer_taps) > 1 and across.size > 1:
            line = lines = block.scratch("lines", block.together, block.height, block.pitch)
            vectors = k.let(
                "vectors", dims.ceildiv(across.extent(dims.round_up(block.columns, block.lanes)), block.lanes)
            )
            for plane, vector, row in k.grid("i", [block.group_count, vectors, block.rows]):
                column = vector * block.lanes + lane
                k.assign(lines(plane, row, column), vertical(plane, row, column))

        def horizontal(index: Shape, tap: Dim) -> Expr:
            plane, row, column = index
            return line(plane, row, column * across.stride + tap * across.dilation)

        totals = block.scratch("totals", block.together, block.height, block.width)
        is_sparse = across.stride > k.cpu.longest_shuffled_stride(block.lanes) or block.outputs[-1] == 1
        if is_sparse and across.dilation == 1:  # each window is then better taken by itself
            for index in k.grid("i", [block.group_count, block.rows, block.columns]):
                k.assign(
                    totals(*index), reduce_along(k, combiner, block.dtype, across.size, partial(horizontal, index))
                )
        else:
            vectors = dims.ceildiv(block.columns, block.lanes)
            for plane, vector, row in k.grid("i", [block.group_count, vectors, block.rows]):
                index = plane, row, vector * block.lanes + lane
                k.assign(totals(*index), _over_taps(combiner, [across.size], partial(horizontal, index)))
        block.finish(_averaged(block, totals, attrs["count_padding"]) if attrs["method"] == "mean" else totals)


def _over_taps(combiner: Opcode, sizes: Sequence[int], term: Callable[..., Expr]) -> Expr:
    """A few taps are unrolled, and more are a loop over such groups."""
    *outer, last = sizes
    if math.prod(sizes) <= _MAX_UNROLLED_TAPS:
        return combined(combiner, [term(*taps) for taps in itertools.product(*map(range, sizes))])
    if outer:
        return scalar.reduce(combiner, outer, lambda at: _over_taps(combiner, [last], partial(term, *at)))
    size = _MAX_UNROLLED_TAPS // 2
    groups = scalar.reduce(
        combiner, [last // size], lambda at: combined(combiner, [term(at[0] * size + tap) for tap in range(size)])
    )
    return combined(combiner, [groups, *map(term, range(last // size * size, last))])


def _averaged(block: _Block, totals: Scratch, count_padding: bool) -> Callable[[Dim, Dim, Dim], Expr]:
    """The number of taps that count is the product of a column's, which are worked out once, and of a row's."""

    def count(axis: int, output: Dim) -> Dim:
        window, size = block.window[axis], block.sizes[axis]
        first, end = window.taps_between(
            output, *((-window.before, size + window.after) if count_padding else (0, size))
        )
        return end - first

    counts = block.scratch("counts", block.width)
    for vector in block.k.range("v", dims.ceildiv(block.columns, block.lanes)):
        column = vector * block.lanes + Lane(block.lanes)
        narrow = scalar.index_value(count(-1, block.left + column), "int32")
        block.k.assign(counts(column), narrow)

    def mean(plane: Dim, row: Dim, column: Dim) -> Expr:
        others = dims.product(count(axis, output) for axis, output in enumerate((*block.outer, block.top + row)))
        return totals(plane, row, column) / (counts(column) * scalar.index_value(others, block.dtype))

    return mean


def convolve(k: CpuBuilder, workload: Workload, widest: int) -> None:
    """A tile of totals has a few filters, each for a few rows, which share their loads, or for a few vectors."""
    node = workload.anchor
    assert node is not None
    weight = workload.operand(node.inputs[1])
    filters = dims.estimate(weight.shape[0] // node.attrs["groups"])
    tile_filters = _even_part(filters, k.cpu.registers // 8 + 2)
    count = min(max(k.cpu.registers // 2 // tile_filters, 2), 8)
    is_flat = node.output.rank == 3 or node.output.shape[-3 if node.op is ops.CONV else -2] == 1
    width = dims.upper(node.output.shape[-2 if node.op is ops.CONV else -1])
    vectors = max(math.ceil(min(width, widest) / k.cpu.lanes(dtypes.compute_type(node.output.dtype))), 1)
    tile_rows, tile_vectors = (1, min(count, vectors)) if is_flat else (min(count, 4 if filters > 1 else 8), 1)
    block = _Block(k, workload, widest, tile_rows, tile_vectors)
    down, across, lane = block.down, block.across, Lane(block.lanes)
    cells = [(row, vector * block.lanes) for row in range(tile_rows) for vector in range(tile_vectors)]
    # For each input of a column of taps, by its place in the tile: the (cell, tap) pairs that read it.
    uses: dict[tuple[int, int], list[tuple[tuple[int, int], int]]] = {}
    for (row, column), tap in itertools.product(cells, range(down.size)):
        uses.setdefault((row * down.stride + tap * down.dilation, column), []).append(((row, column), tap))

    def emit_tile(group: Dim, first_filter: Dim, top: Dim, left: Dim) -> None:
        zero, numbers = scalar.identity(Opcode.ADD, block.dtype), range(tile_filters)
        totals = {(number, cell): k.var("total", zero, lane) for number in numbers for cell in cells}
        first = (block.first_group + group) * filters + first_filter
        for channel, *outer, step in k.grid("tap", [block.depth, *block.plane_shape[:-2], across.size]):
            factors = {
                (number, tap): k.var(
                    "weight", weight[first + number, *(*outer, tap, step)[block.is_signal :], channel], lane
                )
                for number in numbers
                for tap in range(down.size)
            }
            for (row, column), readers in sorted(uses.items()):
                at = top * down.stride + row, (left + column + lane) * across.stride + step * across.dilation
                value = k.var("value", staged(group * block.depth + channel, *outer, *at), lane)
                for (cell, tap), number in itertools.product(readers, numbers):
                    total = totals[number, cell]
                    k.assign(total, scalar.apply(Opcode.FMA, value, factors[number, tap], total))
        for (number, (row, column)), total in totals.items():
            k.assign(results(group * filters + first_filter + number, top + row, left + column + lane), total)

    with k.parallel(block.grid, block.cycles) as position:
        block.locate(position)
        staged = block.stage(scalar.identity(Opcode.ADD, block.dtype))
        results = block.scratch("results", block.together * filters, block.height, block.width)
        tiles = dims.ceildiv(block.rows, tile_rows), dims.ceildiv(block.columns, block.tile_width)
        for group, part, down_tile, across_tile in k.grid(
            "tile", [block.group_count, -(-filters // tile_filters), *tiles]
        ):
            first_filter = k.let("filter", dims.minimum(part * tile_filters, filters - tile_filters))
            emit_tile(group, first_filter, down_tile * tile_rows, across_tile * block.tile_width)
        block.finish(results)


def _even_part(total: int, most: int) -> int:
    return -(-total // -(-total // most))


def _supports(node: Node, cpu: Cpu) -> bool:
    window = node.attrs["window"]
    if math.prod(axis.size for axis in window) > long_sums.LONGEST_UNSPLIT:
        return False
    if len(node.inputs) == 1:
        return True
    weight = node.inputs[1]
    if ops.is_widening(node) or weight.tensor.symbols or weight.tensor.size == 0:
        return False
    is_short = not long_sums.may_be_long(Opcode.ADD, "float32", dims.product(weight.shape[1:]))
    return is_short and all(axis.size <= _TALLEST_FILTER for axis in window[-2:-1])


def _has_few_channels(node: Node, cpu: Cpu) -> bool:
    """Whether more lanes are of use along the width than across the channels."""
    if node.op not in ops.CHANNELS_FIRST:
        return True
    lanes, (*_, width, channels) = cpu.lanes(node.output.dtype), node.output.shape
    if forced(node) or _has_long_stride(node):
        return False
    return dims.upper(channels) <= lanes * 3 // 8 and dims.upper(width) > 2 * dims.upper(channels)


def if_channels_first(node: Node, cpu: Cpu) -> Template | None:
    """The template for a channels-last pool or convolution once it is made channels-first, if that suits it."""
    template = POOL if node.op is ops.POOL else CONVOLUTION
    if not _supports(node, cpu) or forced(node) not in ({}, {"template": template.name}):
        return None
    if node.op is ops.CONV and not ops.is_depthwise(node):
        return None  # its own templates transpose as they read and write
    return template if forced(node) or not (_has_small_planes(node, cpu) or _has_long_stride(node)) else None


def _has_long_stride(node: Node) -> bool:
    return node.op is ops.CONV and node.attrs["window"][-1].stride > _LONGEST_STRIDE


def _has_small_planes(node: Node, cpu: Cpu) -> bool:
    """Rows that leave much of a vector empty are better transposed."""
    (*_, width, channels), lanes = node.output.shape, cpu.lanes(node.output.dtype)
    return isinstance(channels, int) and dims.upper(width) < lanes * 3 // 4 and lanes <= channels


def _weight_format(node: Node, cpu: Cpu) -> WeightFormat:
    """As for the templates that it stands in for, since a chain may take the node after all."""
    is_dense = node.op is ops.CONV and not ops.is_depthwise(node)
    return conv.weight_format(node, cpu) if is_dense else depthwise_pool.weight_format(node, cpu)


POOL = Template(
    "planar",
    partial(_emit, pool),
    (ops.POOL, ops.CHANNELS_FIRST[ops.POOL]),
    supports=_supports,
    pays_off=_has_few_channels,
)
CONVOLUTION = Template(
    "planar",
    partial(_emit, convolve),
    (ops.CONV, ops.CHANNELS_FIRST[ops.CONV]),
    supports=_supports,
    pays_off=_has_few_channels,
    weight_format=_weight_format,
)
