"""The blocked GEMM behind matmul and convolution: the loops around the microkernel.

The right operand comes in panels of [depth, tile width]. The left is read in place, an element at a
time, in blocks of rows. One item of the parallel loop multiplies one block by one panel, or by all.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from relaxvm import dtypes
from relaxvm.codegen.cpu.builder import INTERLEAVE, CpuBuilder, is_long_latency
from relaxvm.codegen.cpu.planes import fill_plane
from relaxvm.codegen.cpu.templates.amx_microkernel import AMX_TILE, AmxMicrokernel
from relaxvm.codegen.cpu.templates.microkernel import (
    TILES_WORTH_WIDENING,
    Matrix,
    Microkernel,
    pack_panel,
    panel_columns,
    widen_panel,
)
from relaxvm.codegen.cpu.templates.operands import word_of
from relaxvm.codegen.cpu.templates.prefetch import LINE_BYTES, is_large, prefetch_loads, prefetcher
from relaxvm.codegen.cpu.templates.tiling import Tile, slice_depth
from relaxvm.codegen.kernels.dot_instruction import DotInstruction
from relaxvm.codegen.kernels.workload import Element, Panels, Workload, matrix_at
from relaxvm.codegen.tir import long_sums
from relaxvm.codegen.tir.nodes import Load
from relaxvm.ir import dims, scalar
from relaxvm.ir.dims import Dim, Shape
from relaxvm.ir.opcodes import Opcode
from relaxvm.ir.scalar import Expr
from relaxvm.ir.weight_formats.split_panels import SplitPanels, second_half, split_step

_ITEMS_PER_THREAD = 8
_SHORT_DEPTH = 160  # steps
_SHORT_ROW = 32  # columns
_SHORT_EPILOGUE = 16  # expressions


@dataclass
class Block:
    """Some rows of the result."""

    rows: Dim
    stage: Callable[[], None] | None  # copies the left operand to scratch, once for all of the block's panels
    left: Callable[[Dim, Dim, Dim], Expr]  # (row, segment, step)
    right: Callable[[Dim, Dim], Expr] | None  # (depth, column)
    panels: Panels | None  # if `right` was packed at compile time
    finish: Callable[[Dim, Dim, Expr], Element]  # (row, column, total)
    group: Dim = 0  # which of several right operands it takes


@dataclass
class Gemm:
    """The depth is `segments` runs of `run` steps; within a run, the left operand's addresses are evenly spaced."""

    tile: Tile
    max_rows: Dim
    row_counts: set[Dim]  # the values that a block's `rows` can take
    columns: Dim
    segments: int
    run: Dim
    dot: DotInstruction
    has_few_rows: bool = False  # though `max_rows` does not show it
    may_be_gemv: bool = True  # a tile of one row is then summed in parts, which rounds otherwise
    takes_whole_rows: Dim = 0  # 1 if an item multiplies its block by every panel


def emit_gemm(k: CpuBuilder, workload: Workload, gemm: Gemm, grid: Shape, block_at: Callable[[Shape], Block]) -> None:
    tile = gemm.tile
    panels = dims.ceildiv(gemm.columns, tile.width)
    together = dims.maximum(panels * gemm.takes_whole_rows, 1)  # panels in an item
    across = dims.maximum(panels * (1 - gemm.takes_whole_rows), gemm.takes_whole_rows)
    items = dims.product(grid) * across
    is_one_tile = dims.upper(gemm.max_rows) <= tile.rows
    parts = 1 if is_one_tile else parts_of_items(k, items, dims.ceildiv(gemm.max_rows, tile.rows))
    amx = AmxMicrokernel(k, gemm.dot, gemm.max_rows, gemm.segments, gemm.run) if tile == AMX_TILE else None
    steps = gemm.segments * gemm.dot.steps(gemm.run)
    cycles = dims.product(grid) * panels * gemm.max_rows * (steps + 8) * tile.vectors // 2
    staged, packed = (k.var(name, scalar.index_value(-1)) for name in ("staged", "packed"))
    with k.parallel([*grid, across, parts], cycles) as (*position, first, part):
        block = block_at(tuple(position))
        if block.stage or amx:
            with k.if_changed(staged, dims.flatten(position, grid)):
                if block.stage:
                    block.stage()
                if amx:
                    amx.stage(block.rows, block.left)
        scratch = None
        if not block.panels:
            scratch = k.scratch("panels", gemm.dot.word_type, together * steps * tile.width)
            with k.if_changed(packed, block.group * across + first):
                for slot in k.range("slot", together):
                    _pack(k, gemm, block, first + slot, scratch[slot * steps * tile.width])
        for slot in k.range("slot", together):
            start = scratch[slot * steps * tile.width] if scratch else None
            PanelGemm(k, workload, gemm, block, first + slot, amx, start).emit(part, parts)


def is_light(epilogue: Expr) -> bool:
    return len([*scalar.walk(epilogue)]) <= _SHORT_EPILOGUE and not is_long_latency(epilogue)


def _pack(k: CpuBuilder, gemm: Gemm, block: Block, panel: Dim, start: Load) -> None:
    right, run, dot = block.right, gemm.run, gemm.dot
    assert right is not None

    def word(depth: Dim, column: Dim) -> Expr:
        segment, step = dims.unflatten(depth, (gemm.segments, dot.steps(run)))
        return word_of(dot, lambda position: right(segment * run + position, column), step, run)

    pack_panel(k, gemm.tile, start, word, gemm.segments * dot.steps(run), gemm.columns, panel)


def parts_of_items(k: CpuBuilder, items: Dim, tiles: Dim) -> Dim:
    """When a few items do not divide among the threads, each is cut between its tiles."""
    is_uneven = dims.is_less(0, items % k.threads)
    enough = dims.ceildiv(_ITEMS_PER_THREAD * k.threads, dims.maximum(items, 1))
    return dims.maximum(dims.minimum(dims.minimum(k.threads * is_uneven, enough), tiles), 1)


class PanelGemm:
    """One block times one panel, which is `packed` in scratch if the block has no panels of its own."""

    def __init__(
        self,
        k: CpuBuilder,
        workload: Workload,
        gemm: Gemm,
        block: Block,
        panel: Dim,
        amx: AmxMicrokernel | None = None,
        packed: Load | None = None,
    ) -> None:
        self.k, self.gemm, self.block, self.tile, self.amx = k, gemm, block, gemm.tile, amx
        assert workload.anchor is not None
        self.dtype, self.is_transposed = dtypes.compute_type(workload.anchor.output.dtype), workload.is_transposed
        self.output_bytes = dtypes.ITEM_SIZE[workload.result.dtype]
        self.first_column = panel * self.tile.width
        self.columns = panel_columns(k, self.tile, panel, gemm.columns)
        steps = gemm.dot.steps(gemm.run)
        depth = gemm.segments * steps
        self.stride = block.panels.format.width if block.panels else self.tile.width  # a tile may take part of a panel
        if block.panels:
            start = block.panels.start(block.group, self.first_column // self.stride)
            self.panel = start.buffer[start.offset + self.first_column % self.stride]
        else:
            assert packed is not None
            self.panel = packed
        # Cache blocking along the depth: a slice of the panel takes an eighth of L2.
        is_tall = not gemm.has_few_rows and dims.upper(gemm.max_rows) >= TILES_WORTH_WIDENING * self.tile.rows
        widens = is_tall and self.panel.dtype in dtypes.HALVES
        read_type = self.dtype if widens else self.panel.dtype
        fitting = max(k.cpu.l2_bytes // 8 // (self.tile.width * dtypes.ITEM_SIZE[read_type]), 1)
        if amx:  # its tiles stay in registers for the whole depth
            fitting = dims.estimate(depth)
        elif isinstance(depth, int) and depth > fitting // 4:
            fitting = workload.settings.pick_size("slice", min(fitting, depth), depth, least=128)
        self.cuts, self.segments_per_slice = slice_depth(gemm.segments, steps, fitting)
        self.run = steps // self.cuts
        self.slices = gemm.segments * self.cuts // self.segments_per_slice
        self.slice_steps = self.segments_per_slice * self.run
        self.wide = k.scratch("wide", self.dtype, self.slice_steps * self.tile.width) if widens else None
        self.sums_slices_apart = long_sums.may_be_long(Opcode.ADD, self.dtype, depth)
        # Whether all of the block's totals wait in scratch, rather than one tile's.
        self.spills_block = self.slices > 1 or self.is_transposed
        kept_rows = dims.round_up(gemm.max_rows, self.tile.rows) if self.spills_block else self.tile.rows
        self.totals = k.scratch("totals", self.dtype, kept_rows * self.tile.width)
        self.tiles = k.let("tiles", dims.ceildiv(block.rows, self.tile.rows))
        # Whole or short rows are one stream, which the hardware prefetches.
        self.stores_stream = dims.maximum(gemm.takes_whole_rows, dims.is_less(gemm.columns, _SHORT_ROW + 1))
        # Finishing straight from the registers repeats the epilogue's code, which only a short product repays.
        self.sample = block.finish(0, 0, scalar.identity(Opcode.ADD, self.dtype)).value
        is_short = dims.upper(depth) <= _SHORT_DEPTH or (not isinstance(depth, int) and not self.sample.children())
        is_whole_panel = dims.is_less(self.tile.width - 1, self.columns)
        can_finish = is_short and is_light(self.sample) and not self.spills_block
        self.finishes_in_registers = is_whole_panel if can_finish else 0

    def emit(self, part: Dim = 0, parts: Dim = 1) -> None:
        """Does one of `parts` equal shares of the block's tiles."""
        k, height = self.k, self.tile.rows
        first_tile = k.let("first", self.tiles * part // parts)
        end_tile = k.let("end", self.tiles * (part + 1) // parts)
        leftovers = {count % height for count in self.gemm.row_counts} - {0}
        # A tile of one vector waits for its additions, so it takes as long with fewer rows.
        repeats_last_row = self.tile.vectors == 1 and not self.block.panels and bool(dims.symbols_of(leftovers))
        has_edges = not (repeats_last_row or self.amx)
        self.finishes_in_registers *= int(has_edges)
        for depth_slice in k.range("slice", self.slices):
            if self.wide:
                widen_panel(k, self.tile, matrix_at(self._slice_start(depth_slice), self.stride), self.wide)
            for number in k.range("tile", end_tile, start=first_tile):
                top = number * height
                rows = k.let("rows", dims.minimum(height, self.block.rows - top)) if leftovers else height
                slot = top if self.spills_block else 0
                is_last = 0 if self.is_transposed else depth_slice - self.slices + 2  # positive in the last slice
                with k.if_positive(is_last - self.stores_stream):
                    self._prefetch_epilogue(top)
                with k.if_positive(rows - height + 1 if has_edges else 1):
                    self._multiply(top, slot, height, depth_slice, rows - 1 if repeats_last_row else None)
                for size, skipped, is_needed in _edge_tiles(rows, height, leftovers) if has_edges else []:
                    with k.if_(is_needed):
                        self._multiply(top + skipped, slot + skipped, size, depth_slice)
                with k.if_positive(is_last - self.finishes_in_registers * dims.is_less(height - 1, rows)):
                    self._finish(top, slot, rows)
        if self.is_transposed:
            self._finish_transposed(first_tile * height, dims.minimum(end_tile * height, self.block.rows))

    def _slice_start(self, depth_slice: Dim) -> Load:
        return self.panel.buffer[self.panel.offset + depth_slice * self.slice_steps * self.stride]

    def _multiply(self, top: Dim, slot: Dim, rows: int, depth_slice: Dim, last_row: Dim | None = None) -> None:
        """Multiplies `rows` rows from `top` over one slice of the depth, adding to `totals` from row `slot`."""
        k, width, is_whole = self.k, self.tile.width, rows == self.tile.rows
        if self.amx:
            self.amx.multiply(top, self.panel, self.totals[slot * width])
            return
        registers = Microkernel(k, self.tile._replace(rows=rows), self.dtype, self.gemm.dot)
        kept = matrix_at(self.totals[slot * width], width)
        if not self.sums_slices_apart:
            with k.if_positive(depth_slice):
                registers.load(kept)
        steps, slice_start = self.slice_steps, self._slice_start(depth_slice)
        is_ragged = self.gemm.dot.is_float_pair and self.gemm.run % 2 != 0
        prefetches = (
            is_whole and self.block.panels is not None and self.stride == width and is_large(k, self.panel.buffer)
        )
        for local in k.range("segment", self.segments_per_slice):
            segment = depth_slice * self.segments_per_slice + local
            progress = top // rows * steps + local * self.run
            left = partial(self._left, top, last_row, segment)
            right = partial(self._load_right, (local if self.wide else segment) * self.run)
            registers.accumulate(
                self.run - is_ragged,
                left,
                right,
                unrolled=is_whole,
                hint=prefetcher(k, self.tile, slice_start, steps, progress, self.tiles) if prefetches else None,
                registers=k.cpu.registers * 3 // 4 if self.gemm.may_be_gemv else 0,
            )
            if is_ragged:  # a run's last word has only one element
                mask = scalar.index_value(65536 * dims.is_less(self.cuts - 2, segment % self.cuts) - 1, "int32")
                registers.step(self.run - 1, partial(_masked, left, mask), right)
        if self.block.panels and isinstance(self.block.panels.format, SplitPanels):
            with k.if_positive(1 - depth_slice):
                self._add_second_halves(registers, top)
        if self.sums_slices_apart:
            with k.if_positive(depth_slice):
                registers.add(kept)
        finishes = self.finishes_in_registers if is_whole else 0
        with k.if_positive(1 - finishes):
            registers.store(kept)
        if finishes != 0:
            with k.if_positive(finishes):
                for (row, column), total in registers.totals.items():
                    k.assign(*self.block.finish(top + row, self.first_column + column, total))

    def _add_second_halves(self, registers: Microkernel, top: Dim) -> None:
        """Of the steps that were split so as not to saturate. Each vector of columns has its own."""
        k, dot, stored = self.k, self.gemm.dot, matrix_at(self.panel, self.stride)
        shape = self.gemm.segments, dot.steps(self.gemm.run)
        depth = dims.product(shape)

        for vector, column in enumerate(registers.columns):
            first = vector * self.tile.lanes
            for half in k.range("half", depth + 1 + k.index("splits", stored(depth, first)), start=depth + 1):
                segment, step = dims.unflatten(k.index("step", split_step(stored(half, first))), shape)
                factor = k.var("right", second_half(stored(half, column)), registers.lane)
                for row in range(registers.tile.rows):
                    left, total = self.block.left(top + row, segment, step * dot.size), registers.totals[row, column]
                    k.assign(total, dot.multiply_add(k.var("left", dot.word_at(left), registers.lane), factor, total))

    def _left(self, top: Dim, last_row: Dim | None, segment: Dim, row: Dim, step: Dim) -> Expr:
        dot, row = self.gemm.dot, row if last_row is None else dims.clamp(last_row, 0, row)
        position = (segment % self.cuts * self.run + step) * dot.size
        return dot.word_at(self.block.left(top + row, segment // self.cuts, position))

    def _load_right(self, first_step: Dim, step: Dim, column: Dim) -> Expr:
        panel = matrix_at(self.wide[0], self.tile.width) if self.wide else matrix_at(self.panel, self.stride)
        if self.block.panels:
            return self.block.panels.format.load(panel, first_step + step, column)
        return panel(first_step + step, column)

    def _prefetch_epilogue(self, top: Dim) -> None:
        """A tile's outputs and residuals lie a row apart, where the hardware does not look ahead."""
        nothing = scalar.identity(Opcode.ADD, self.dtype)
        for row in self.k.range("row", self.tile.rows):
            for column in range(0, self.tile.width, LINE_BYTES // self.output_bytes):
                element = self.block.finish(top + row, self.first_column + column, nothing)
                prefetch_loads(self.k, *element, moving_with=row)

    def _finish(self, top: Dim, slot: Dim, rows: Dim) -> None:
        """Applies the epilogue to `rows` rows of `totals` from `slot`, and stores them."""
        if isinstance(self.gemm.columns, int):
            self._finish_columns(top, slot, rows, self.columns)
            return
        with self.k.if_positive(self.columns - self.tile.width + 1):  # a whole panel needs no loop along its rows
            self._finish_columns(top, slot, rows, self.tile.width)
        with self.k.if_positive(self.tile.width - self.columns):
            for column in self.k.covering(self.columns, self.tile.lanes):
                for row in self.k.range("row", rows):
                    total = self.totals[(slot + row) * self.tile.width + column]
                    self.k.assign(*self.block.finish(top + row, self.first_column + column, total))

    def _finish_columns(self, top: Dim, slot: Dim, rows: Dim, count: Dim) -> None:
        k, tile = self.k, self.tile
        unroll = tile.vectors if count == tile.width else 1
        together = -(-INTERLEAVE // unroll) if is_long_latency(self.sample) else 1
        for number in k.range("row", dims.ceildiv(rows, together)):
            # Past the end, the last row is done again.
            group = [
                number * together,
                *(k.let("row", dims.clamp(rows - 1, 0, number * together + row)) for row in range(1, together)),
            ]
            for columns, lane in k.vector_groups(count, tile.lanes, like=self.gemm.columns, unroll=unroll):
                cells = [
                    (row, column, self.totals[(slot + row) * tile.width + column])
                    for row in group
                    for column in columns
                ]
                k.store_all(
                    [self.block.finish(top + row, self.first_column + at, total) for row, at, total in cells], lane
                )

    def _finish_transposed(self, top: Dim, bottom: Dim) -> None:
        def element(column: Dim, row: Dim) -> Element:
            total = self.totals[(top + row) * self.tile.width + column]
            return self.block.finish(top + row, self.first_column + column, total)

        fill_plane(self.k, self.columns, self.k.let("rows", dims.maximum(bottom - top, 0)), element)


def _masked(left: Matrix, mask: Expr, row: Dim, step: Dim) -> Expr:
    return scalar.apply(Opcode.AND, left(row, step), mask)


def _edge_tiles(rows: Dim, height: int, leftovers: set[Dim]) -> list[tuple[int, Dim, Expr]]:
    """The shorter tiles that make up the end of a block: (their rows, the rows before them, when they run)."""
    if all(isinstance(size, int) for size in leftovers):
        sizes = sorted(dims.estimate(size) for size in leftovers)
        return [(size, 0, scalar.apply(Opcode.EQUAL, scalar.index_value(rows), size)) for size in sizes]
    rest = rows % height
    # With 196 pixels in each of any number of images, say, no odd number of rows is ever left.
    unit = math.gcd(height, *(factor for size in leftovers for factor in dims.terms(size).values()))
    powers = [1 << bit for bit in reversed(range((height - 1).bit_length()))]
    powers = [size for size in powers if any(count & size for count in range(unit, height, unit))]
    return [(size, rest // (2 * size) * 2 * size, scalar.index_value(rest // size % 2) > 0) for size in powers]
