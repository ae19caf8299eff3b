"""`x[i, j]`, where each index is a tensor of integers, and all broadcast together as in NumPy.

An index that is arithmetic on axes and sizes becomes an attribute, whose bounds are checked once, before the kernel.
Loops can then follow its strides. Any other index is an operand, and is checked for each element.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from relaxvm.errors import Error
from relaxvm.ir import dims, ops, scalar
from relaxvm.ir.builder import as_value, checking, contents, emit
from relaxvm.ir.dims import Dim, Shape, Symbol
from relaxvm.ir.graph import OVERLOADS, Value
from relaxvm.ir.primitive import Kind, Primitive, Site, Typing, common_dtype
from relaxvm.ir.scalar import Expr, Reader
from relaxvm.ir.types import TensorType

# A size; ("axis", n) for the position along an axis of the result, counted from the end; ("operand", n) for a position
# that comes from data; or the name of a function, and its arguments.
Index: TypeAlias = "Dim | tuple[Any, ...]"

_FUNCTIONS: dict[str, Callable[..., Dim]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "floor_divide": dims.floordiv,
    "mod": dims.mod,
    "minimum": dims.minimum,
    "maximum": dims.maximum,
}
_DEEPEST = 8


def _evaluate(index: Index, position: Sequence[Dim]) -> Dim:
    if not isinstance(index, tuple):
        return index
    name, *args = index
    return position[int(args[0])] if name == "axis" else _FUNCTIONS[name](*(_evaluate(arg, position) for arg in args))


def _define(site: Site, x: Reader, *operands: Reader, indices: tuple[Index, ...], shape: Shape) -> Expr:
    def descend(found: Shape) -> Expr:
        if len(found) == len(indices):
            return x[found]
        index, size = indices[len(found)], x.shape[len(found)]
        match index:
            case ("operand", number):
                position = operands[number].broadcast(site.index, site.type.shape)
                return ops.lookup(site, position, size, lambda at: descend((*found, at)))
            case ("rotate", inner, shift, period):  # each side of the seam is linear, so neither is gathered
                at = _evaluate(inner, site.index) + shift
                sides = partial(descend, (*found, at)), partial(descend, (*found, at - period))
                return scalar.guard([period - 1 - at], *sides)
        return descend((*found, _evaluate(index, site.index)))

    return descend(())


def _infer(typing: Typing, x: TensorType, *operands: TensorType, indices: Any, shape: Shape) -> TensorType:
    return TensorType(x.dtype, typing.broadcast_shapes([shape, *(operand.shape for operand in operands)]))


REINDEX = Primitive("reindex", Kind.INJECTIVE, _infer, _define, repeats_elements=True, grows_index=True)
LOOKUP = Primitive("lookup", Kind.INJECTIVE, _infer, _define, repeats_elements=True, is_lookup=True)
# The position along its first axis. Unlike `iota` it is never folded as it is built, so that it can be recognized.
AXIS = Primitive(
    "axis",
    Kind.INJECTIVE,
    lambda typing, *, shape: TensorType("int64", ops.checked_sizes(typing, shape)),
    lambda site, *, shape: scalar.index_value(site.index[0]),
)


def _arithmetic(value: Value, extents: dict[int, Dim], depth: int = 0) -> Index | None:
    """How it follows from axes and sizes, if it does. `extents` gathers the axes' lengths."""
    if value.rank == 0 and (known := contents(value)) is not None:
        size: Dim = known.item()
        return size
    if (node := value.node) is None or depth > _DEEPEST:
        return None
    if node.op is AXIS:
        return ("axis", -value.rank) if extents.setdefault(-value.rank, value.shape[0]) == value.shape[0] else None
    args = [_arithmetic(item, extents, depth + 1) for item in node.inputs] if node.op.name in _FUNCTIONS else [None]
    if None in args:
        return None
    divisor = args[1] if node.op.name in ("mod", "floor_divide") else 1
    return None if isinstance(divisor, tuple) or dims.lower(divisor or -1) < 0 else (node.op.name, *args)


def _within(index: Index, size: Dim, shape: Shape, message: str) -> Index | None:
    """An equivalent index that is never outside the axis, after checks on sizes. None if those cannot tell."""
    axes = [Symbol("i", extent) for extent in shape]
    at = _evaluate(index, axes)
    is_used = dims.minimum(dims.product(shape), 1)
    with checking() as check:
        if isinstance(index, tuple) and index[0] == "mod" and dims.at_most(period := index[2], size):
            check.at_most(is_used, period, message, 0, size)
            return _wrapped(index[1], period, axes)
        if _is_inside(at, size):
            return index
        strides = [dims.stride_of(at, axis) for axis in axes]
        if any(stride is None or not dims.symbols_of([stride]).isdisjoint(axes) for stride in strides):
            return None
        least = greatest = dims.substitute(at, dict.fromkeys(axes, 0))
        for stride, extent in zip(strides, shape, strict=True):
            span = (stride or 0) * dims.maximum(extent - 1, 0)
            least, greatest = least + dims.minimum(span, 0), greatest + dims.maximum(span, 0)
        check.at_most(is_used * (greatest + 1), size, message, greatest, size)
        check.at_most(is_used * -least, size, message, least, size)
    return index if dims.at_most(0, at) else _wrapped(index, size, axes)


def _is_inside(at: Dim, size: Dim) -> bool:
    return dims.at_most(0, at) and dims.at_most(at, size - 1)


def _wrapped(index: Index, period: Dim, axes: Sequence[Symbol]) -> Index:
    at = _evaluate(index, axes)
    start = dims.substitute(at, dict.fromkeys(axes, 0))
    if at != start and _is_inside(at - start, period):
        return "rotate", ("subtract", index, start), dims.mod(start, period), period
    return "mod", index, period


def index(x: Value, key: Any) -> Value:
    given = key if isinstance(key, tuple) else (key,)
    if len(given) != x.rank or any(item is None or item is ... or isinstance(item, slice) for item in given):
        raise Error(f"{x.type} takes {x.rank} indices, each an integer or a tensor of them; to slice, use slice_axis")
    positions = [item if isinstance(item, Value) else as_value(item) for item in given]
    for position in positions:
        common_dtype("an index", [position.tensor], ["int32", "int64"])
    extents: dict[int, Dim] = {}
    found = [_arithmetic(position, extents) for position in positions]
    shape = tuple(extents.get(axis, 1) for axis in range(min(extents, default=0), 0))
    if _is_view(x, found, shape):
        return ops.reshape(x, shape)
    indices, operands = list[Index](), list[Value]()
    for axis, (item, position) in enumerate(zip(found, positions, strict=True)):
        message = f"the index {{}} is outside axis {axis}, which has {{}} elements"
        if item is None or (item := _within(item, x.shape[axis], shape, message)) is None:
            item = "operand", len(operands)
            operands.append(position)
        indices.append(item)
    return emit(LOOKUP if operands else REINDEX, x, *operands, indices=tuple(indices), shape=shape)


def _is_view(x: Value, indices: Sequence[Index | None], shape: Shape) -> bool:
    """Whether each index is a whole axis of its own, in order."""
    axes = [item[1] for item in indices if isinstance(item, tuple) and item[0] == "axis"]
    return axes == sorted({*axes}) and tuple(shape[axis] for axis in axes) == x.shape


OVERLOADS["index"] = index
