"""Asks early for memory that the hardware would not fetch ahead by itself."""

from __future__ import annotations

from collections.abc import Callable

from relaxvm import dtypes
from relaxvm.codegen.templates.tiling import Tile
from relaxvm.codegen.tir import Load, Prefetch
from relaxvm.codegen.tir_builder import KernelBuilder
from relaxvm.codegen.workload import Element
from relaxvm.ir import dims, scalar
from relaxvm.ir.dims import Dim

LINE_BYTES = 64
_TILES_TO_FETCH_ALL = 4  # with fewer, the prefetches skip some lines


def prefetcher(
    k: KernelBuilder, tile: Tile, start: Load, steps: Dim, progress: Dim, tiles: Dim
) -> Callable[[Dim, int], None]:
    """Weights come from main memory, so while `tiles` tiles pass over the `steps` from `start`, they fetch the next.

    `progress` counts the steps that they have made so far.
    """
    stride = dims.ceildiv(tile.width, tiles)
    period = max(_TILES_TO_FETCH_ALL * LINE_BYTES // (tile.width * dtypes.ITEM_SIZE[start.dtype]), 1)

    def hint(step: Dim, place: int) -> None:
        if place % period == 0:
            k.add(Prefetch(start.buffer[start.offset + steps * tile.width + (progress + step) * stride]))

    return hint


def fetch_operands(k: KernelBuilder, element: Element, loop: Dim) -> None:
    """Fetches an element's destination, and what it reads, where they move with `loop` and are too large to be cached."""
    parts = [element.destination, *scalar.walk(element.value)]
    if any(isinstance(part, scalar.Lookup | scalar.Reduce) for part in parts):
        return  # they bind indices of their own
    for load in (part for part in parts if isinstance(part, Load) and load_moves(part, loop)):
        if dims.estimate(load.buffer.size) * dtypes.ITEM_SIZE[load.dtype] > k.target.l2_bytes // 4:
            k.add(Prefetch(load))


def load_moves(load: Load, loop: Dim) -> bool:
    return bool(load.symbols & dims.symbols_of([loop]))
