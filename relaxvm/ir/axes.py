"""The one place that normalizes axes and slice bounds."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from relaxvm.errors import Error
from relaxvm.ir import dims
from relaxvm.ir.dims import Dim

T = TypeVar("T")

_BEYOND_ANY_SIZE = 2**62


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Error(f"axis {axis} is outside a tensor of rank {rank}")
    return int(axis) % rank


def normalize_axes(axes: int | Iterable[int] | None, rank: int) -> tuple[int, ...]:
    """Axes counted from the front, in the order given. None means all of them."""
    if axes is None:
        return tuple(range(rank))
    given = list(axes) if isinstance(axes, Iterable) else [axes]
    result = tuple(normalize_axis(axis, rank) for axis in given)
    if len(set(result)) < len(result):
        raise Error(f"the axes {given} name one axis twice")
    return result


def slice_range(size: Dim, start: Dim, stop: Dim, step: Dim) -> tuple[Dim, Dim]:
    """The first position and the length of a slice. Negative bounds wrap, and all are clamped."""
    if step == 0:
        raise Error("a slice's step cannot be zero")
    if not isinstance(step, int):
        is_forward = dims.is_less(0, step)
        both = zip(slice_range(size, start, stop, 1), slice_range(size, start, stop, -1), strict=True)
        first, span = (forward * is_forward + backward * (1 - is_forward) for forward, backward in both)
        return first, dims.ceildiv(dims.maximum(span, 0), dims.maximum(dims.maximum(step, -step), 1))

    def resolve(bound: Dim, low: Dim, high: Dim) -> Dim:
        if isinstance(bound, int) and abs(bound) >= _BEYOND_ANY_SIZE:
            return high if bound > 0 else dims.minimum(low, high)
        return dims.clamp(bound + size * dims.is_less(bound, 0), low, high)

    if step > 0:
        first, end = resolve(start, 0, size), resolve(stop, 0, size)
        if isinstance(start, int) and isinstance(stop, int) and 0 <= start < _BEYOND_ANY_SIZE:
            # The same length, but spelled so that it does not grow with each slice of a slice.
            span = (size + stop if -_BEYOND_ANY_SIZE < stop < 0 else end) - start
            return first, dims.ceildiv(dims.maximum(span, 0), step)
        return first, dims.ceildiv(dims.maximum(end - first, 0), step)
    first, end = resolve(start, 0, size - 1), resolve(stop, -1, size - 1)
    return first, dims.ceildiv(dims.maximum(first - end, 0), -step)


def permuted(items: Sequence[T], perm: Sequence[int]) -> tuple[T, ...]:
    return tuple(items[axis] for axis in perm)


def inverse(perm: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


def moved_last(axis: int, rank: int) -> tuple[int, ...]:
    """The permutation that makes this axis the last."""
    axis = normalize_axis(axis, rank)
    return (*range(axis), *range(axis + 1, rank), axis)


def channels_first(rank: int) -> tuple[int, ...]:
    """The permutation that turns a channels-last image into a channels-first one."""
    return (0, rank - 1, *range(1, rank - 1))


def replaced(items: Sequence[T], axis: int, item: T) -> tuple[T, ...]:
    return (*items[:axis], item, *items[axis + 1 :])
