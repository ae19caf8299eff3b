"""Loop nests that evaluate each element by its definition."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from relaxvm.codegen.cpu.builder import CpuBuilder
from relaxvm.codegen.cpu.planes import MOST_INTERLEAVED, MOST_UNROLLED, fill_plane, turned_parts
from relaxvm.codegen.cpu.versions import emit_for_likely_sizes
from relaxvm.codegen.kernels.loop_nest import LoopNest, load_strides
from relaxvm.codegen.kernels.workload import Element, Workload
from relaxvm.codegen.tir.nodes import Load
from relaxvm.ir import dims, scalar
from relaxvm.ir.dims import Dim, Shape, Symbol
from relaxvm.ir.scalar import Expr, Guard, Reduce

CYCLES_PER_ITEM = 4096  # of the parallel loop: enough to hide the cost of locating it
_MOST_PLANES_PER_ITEM = 32
_MOST_PHASES = 4  # of a short axis between the planes and their rows, as in a pixel shuffle


def naive(k: CpuBuilder, workload: Workload) -> None:
    """One scalar at a time: the oracle for every other template."""
    with k.parallel(workload.result.shape, cycles=0) as index:
        k.assign(*workload.element(index))


def generic(k: CpuBuilder, workload: Workload) -> None:
    emit_for_likely_sizes(k, workload, _fill_blocks, _inner_extents)


def _inner_extents(workload: Workload) -> Shape:
    """Or the strides at which it would gather, since a small fixed one is a few loads and shuffles."""
    nest = LoopNest(workload)
    across = _axis_to_turn(nest)
    if across is not None:
        return nest.shape[-1], nest.shape[across]
    along = -2 if dims.upper(nest.shape[-1]) <= MOST_INTERLEAVED else -1  # the axis that vectors run along
    strides = sorted(filter(None, load_strides(nest.sample.value, nest.probe[along])), key=str)
    gathered = tuple(stride for stride in strides if isinstance(stride, Symbol))
    return gathered or (nest.shape[-1:] if nest.shape[-2] != 1 else ())


def _fill_blocks(k: CpuBuilder, workload: Workload) -> None:
    """In parallel blocks of a plane: the last axis, and the one along which the loads are contiguous."""
    nest, lanes = LoopNest(workload), k.cpu.lanes(workload.result.dtype)
    narrow = _narrow_axes(nest.shape)
    if _is_interleaved_from_afar(nest, len(narrow)):
        narrow = nest.shape[-len(narrow) - 1 :]
    shape, columns = list(nest.shape[: -len(narrow)]), dims.product(narrow)
    is_few = dims.upper(columns) <= (MOST_INTERLEAVED if len(narrow) == 1 else MOST_UNROLLED)
    across = None if is_few else _axis_to_turn(nest)
    row_axis = len(shape) - 1 if across is None else across
    rows = shape.pop(row_axis)
    cost = _operation_count(nest.sample.value)
    budget = dims.round_up(max(CYCLES_PER_ITEM * lanes // dims.estimate(cost + 1), 1), lanes)
    if across is None:
        width: Dim = budget
        height = dims.maximum(dims.round_up(budget // dims.clamp(columns, 1, budget), lanes if is_few else 1), 1)
    else:
        # A block of a plane that is narrow one way is longer the other way.
        height = 4 * lanes * (1 + 7 * dims.is_less(columns, 2 * lanes + 1))
        width = 16 * lanes * (1 + 3 * dims.is_less(rows, 2 * lanes + 1))
    if is_few and dims.upper(rows) <= CYCLES_PER_ITEM:
        height = dims.maximum(rows, 1)  # so that their bounds can settle which part of a concatenation each is in
    # Locating an item takes as long as filling a small plane, so an item takes several of those.
    has_phases = len(shape) > 1 and dims.upper(shape[-1]) <= _MOST_PHASES and not isinstance(rows, int)
    phases = [shape.pop()] if has_phases else []
    *shape, planes = shape or [1]
    size = dims.maximum(dims.product([*phases, rows, columns]), 1)
    together = dims.clamp(budget // size, 1, _MOST_PLANES_PER_ITEM) if planes != 1 else 1
    keeps_rows = across is None and _is_padded_image(nest)
    column_blocks = 1 if keeps_rows else dims.ceildiv(columns, width)
    grid = [*shape, dims.ceildiv(planes, together), dims.ceildiv(rows, height), column_blocks]
    cycles = workload.result.tensor.size * (cost + 4) // lanes
    with k.parallel(grid, cycles) as (*others, plane_block, row_block, column_block):
        top, left = k.let("top", row_block * height), column_block * width

        def element(plane: Shape, row: Dim, column: Dim) -> Element:
            outer, last = [*others, *plane][: len(nest.shape) - len(narrow) - 1], dims.unflatten(left + column, narrow)
            return nest.element([*outer[:row_axis], top + row, *outer[row_axis:], *last])

        count = k.let("rows", dims.clamp(rows - top, 0, height))
        length = columns if keeps_rows else k.let("columns", dims.clamp(columns - left, 0, width))
        first = k.let("first", plane_block * together)
        extent = 1 if together == 1 else k.let("planes", dims.clamp(planes - first, 1, together))
        for plane, *phase in k.grid("plane", [extent, *phases]):
            fill_plane(k, count, length, partial(element, (first + plane, *phase)), like=columns)


def _is_padded_image(nest: LoopNest) -> bool:
    """Its rows are not cut into blocks, so that their borders have fixed widths, and rows with none can merge."""
    margins = [margin for part in scalar.walk(nest.sample.value) if isinstance(part, Guard) for margin in part.margins]
    is_bordered = not dims.symbols_of(margins).isdisjoint(nest.probe[-2:])
    return is_bordered and len(nest.shape) > 2 and not any(isinstance(size, int) for size in nest.shape[-2:])


def _narrow_axes(shape: Sequence[Dim]) -> Sequence[Dim]:
    """The last axis, and those before it if together they are still few enough to be unrolled."""
    count = 1
    while count + 1 < len(shape) and dims.upper(dims.product(shape[-count - 1 :])) <= MOST_UNROLLED:
        count += 1
    return shape[-count:] if all(isinstance(size, int) for size in shape[-count:]) else shape[-1:]


def _is_interleaved_from_afar(nest: LoopNest, narrow_axes: int) -> bool:
    """Whether the last few axes are short, and the loads run along neither them nor the axis before them.

    So it is when a pixel shuffle makes a channels-first image of a channels-last one. Whole rows are then transposed.
    """
    if dims.upper(dims.product(nest.shape[-narrow_axes:])) > MOST_INTERLEAVED:
        return False
    across, rows = _axis_to_turn(nest), len(nest.shape) - narrow_axes - 1
    is_long = across is not None and dims.lower(nest.shape[across]) > MOST_INTERLEAVED
    return is_long and across in range(rows) and not dims.at_most(dims.product(nest.shape[rows:]), MOST_INTERLEAVED)


def _axis_to_turn(nest: LoopNest) -> int | None:
    """The one along which the most loads are contiguous, of those that are not along the last."""
    *others, last = nest.probe

    def loads_served(axis: int) -> int:
        parts = turned_parts(nest.sample.value, others[axis], last) if nest.shape[axis] != 1 else []
        return sum(isinstance(item, Load) for part in parts for item in scalar.walk(part))

    best = max(range(len(others)), key=loads_served)
    return best if loads_served(best) else None


def _operation_count(expr: Expr) -> Dim:
    parts = list(scalar.walk(expr))
    return len(parts) + max(
        (part.extent * _operation_count(part.body) for part in parts if isinstance(part, Reduce)),
        key=dims.estimate,
        default=0,
    )
