"""Chooses register tiles and cache blocks for GEMMs."""

from __future__ import annotations

from typing import NamedTuple

from relaxvm import dtypes
from relaxvm.codegen.cpu.isa import Cpu
from relaxvm.codegen.kernels.settings import Settings, forced
from relaxvm.ir import dims, ops
from relaxvm.ir.dims import Dim
from relaxvm.ir.graph import Node

BLOCK_BOUNDS = 1024, 32  # the most and the fewest rows worth trying
_MAX_TILE_ROWS = 8  # each row's address takes a general register
_SHORT_ROW_BYTES = 64
_UNKNOWN_SIZE = 840  # stands in for a dynamic size: every tile height divides it


class Tile(NamedTuple):
    """A block of accumulators: `rows` by `vectors` registers of `lanes` columns each."""

    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def with_vectors(self, count: int) -> Tile:
        """As many rows of that width as its accumulators make."""
        return Tile(min(self.rows * self.vectors // count, _MAX_TILE_ROWS), count, self.lanes)


def fits(cpu: Cpu, tile: Tile) -> bool:
    """Beside the accumulators: a row of the panel, a broadcast element, and a product where there is no FMA."""
    return (tile.rows + 1) * tile.vectors + (1 if cpu.has_fma else 2) <= cpu.registers


def choose_tile(
    cpu: Cpu, dtype: str, rows: Dim, columns: Dim, width: Dim | None = None, *, is_shared_out: bool = False
) -> Tile:
    """The tile that covers a rows by columns product in the fewest cycles. Packed weights fix its `width`.

    With `is_shared_out`, this product's tiles are all the work that there is for the threads.
    """
    lanes = cpu.lanes(dtypes.compute_type(dtype))
    row_count = rows if isinstance(rows, int) else _UNKNOWN_SIZE
    column_count = columns if isinstance(columns, int) else 128
    tiles = [
        Tile(height, vectors, lanes)
        for vectors in range(1, 7)
        for height in range(_MAX_TILE_ROWS, 0, -1)
        if fits(cpu, Tile(height, vectors, lanes)) and width in (None, vectors * lanes)
    ]

    def cycles(tile: Tile) -> float:
        whole, rest = divmod(row_count, tile.rows)
        per_panel = whole * step_cycles(cpu, tile.rows, tile.vectors)
        if rest:
            per_panel += step_cycles(cpu, rest, tile.vectors)
        panels = -(-column_count // tile.width)
        if not (is_shared_out and cpu.has_many_threads) or may_be_gemv(rows):
            return per_panel * panels
        pieces = panels * -(-dims.estimate(rows, 1) // tile.rows)
        return per_panel * panels * -(-pieces // cpu.threads) / pieces

    return min(tiles, key=cycles)


def may_be_gemv(rows: Dim) -> bool:
    """If so, the tile decides how a row is summed, so it must not depend on the number of threads."""
    return dims.estimate(rows, 1) <= 1


def other_widths(cpu: Cpu, tile: Tile) -> list[Tile]:
    """Narrower ones, and one that is a vector wider."""
    counts = [*range(1, min(tile.vectors, 4)), tile.vectors + 1]
    return [other for other in map(tile.with_vectors, counts) if other.rows and fits(cpu, other)]


def narrowed_for_threads(cpu: Cpu, tile: Tile, batch: int, columns: Dim) -> Tile:
    """The part of its width that finishes soonest, if threads can only share out images and panels."""

    def cycles(part: Tile) -> float:
        rounds = -(-batch * dims.estimate(dims.ceildiv(columns, part.width)) // cpu.threads)
        return rounds * step_cycles(cpu, part.rows, part.vectors) / part.rows

    counts = [count for count in range(tile.vectors - 1, 0, -1) if tile.vectors % count == 0]
    return min([tile, *map(tile.with_vectors, counts)], key=cycles)


def relative_cost(cpu: Cpu, tile: Tile, columns: Dim) -> Dim:
    """Of one step of one row, over all the panels."""
    return dims.ceildiv(columns, tile.width) * round(100 * step_cycles(cpu, tile.rows, tile.vectors) / tile.rows)


def step_cycles(cpu: Cpu, rows: int, vectors: int) -> float:
    """One step along the depth, on a core with two FMA units of latency four."""
    arithmetic = max(rows * vectors / 2, 4.5) + 1.5  # the loop itself costs a little
    loads = (rows + vectors) / 2
    panel_stream = vectors * cpu.vector_bytes / 32
    return max(arithmetic, loads, panel_stream) + 0.1 * loads + 0.1 * panel_stream


def packed_width(node: Node) -> int | None:
    """The width that a node's tile must have, once its weights are packed. A forced width needs no such limit."""
    weight_format = ops.format_of(node.inputs[1])
    return weight_format.width if weight_format and "vectors" not in forced(node) else None


def pick_tile(settings: Settings, default: Tile) -> Tile:
    rows = settings.pick("rows", default.rows, range(1, 17), range(2, 15))
    return Tile(rows, settings.pick("vectors", default.vectors, range(1, 9), range(1, 7)), default.lanes)


def rows_per_block(cpu: Cpu, tile: Tile, row_bytes: Dim, weight_bytes: Dim, is_transposed: bool = False) -> int:
    """How many rows to multiply by every panel before moving on. `row_bytes` is what one row adds to the block.

    A result that `is_transposed` is stored in runs only as long as a block is high, so its blocks are not small.
    """
    if isinstance(weight_bytes, int) and weight_bytes <= cpu.l2_bytes // 4 and not is_transposed:
        # The weights stay in cache, so small blocks cost nothing, and they read and write memory in order.
        # Locating one takes as long as a few very short rows do.
        return (32 if dims.upper(row_bytes) <= _SHORT_ROW_BYTES else 8) * tile.rows
    fitting = cpu.l2_bytes * 3 // 8 // max(dims.estimate(row_bytes, 256), 1)
    return min(max(fitting, 8 * tile.rows), 512)


def slice_depth(segments: int, run: Dim, fitting: int) -> tuple[int, int]:
    """Cuts a deep panel into slices of about `fitting` steps, which stay in cache while a block's tiles pass over them.

    Returns how many pieces each run is cut into, and how many pieces make a slice.
    """
    if not isinstance(run, int) or run == 0:
        return 1, segments
    piece = largest_divisor(run, fitting)
    cuts = run // piece if piece > fitting // 8 else 1
    return cuts, largest_divisor(segments * cuts, fitting * cuts // run)


def even_block(total: Dim, at_most: Dim, multiple: int = 1) -> Dim:
    """A block size that cuts `total` into as few blocks as `at_most` does, but evenly."""
    return dims.round_up(dims.ceildiv(total, dims.maximum(dims.ceildiv(total, at_most), 1)), multiple)


def largest_divisor(number: int, at_most: int) -> int:
    return next((divisor for divisor in range(min(number, at_most), 0, -1) if number % divisor == 0), 1)
