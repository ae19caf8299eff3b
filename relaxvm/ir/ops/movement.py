"""Primitives that move elements to positions known from the shapes alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from relaxvm import dtypes
from relaxvm.errors import Error, format_shape
from relaxvm.ir import dims, scalar
from relaxvm.ir.axes import inverse, normalize_axes, normalize_axis, permuted, replaced, slice_range
from relaxvm.ir.builder import as_dim, as_shape, as_value, checking, emit
from relaxvm.ir.dims import Dim, Shape, Symbol
from relaxvm.ir.graph import Node, Value
from relaxvm.ir.primitive import Kind, Primitive, Site, Typing, always, common_dtype
from relaxvm.ir.scalar import Expr, Reader
from relaxvm.ir.types import TensorType


def _injective(name: str, infer: Any, define: Any, fold: Any, **facts: Any) -> Primitive:
    """Moving elements works on dimensions just as on numbers."""
    return Primitive(name, Kind.INJECTIVE, infer, define, fold, fold_dims=fold, **facts)


def permute_axis(perm: Sequence[int], *, axis: int, **_: Any) -> dict[str, Any]:
    return {"axis": perm[axis]}


def checked_sizes(typing: Typing, shape: Shape) -> Shape:
    for size in shape:
        typing.at_most(0, size, "the shape {} has a negative size", shape)
    return tuple(dims.maximum(size, 0) for size in shape)


COPY = Primitive("copy", Kind.INJECTIVE, lambda typing, x: x, lambda site, x: x[site.index])


def _infer_reshape(typing: Typing, x: TensorType, *, shape: Shape) -> TensorType:
    result = TensorType(x.dtype, checked_sizes(typing, shape))
    typing.equal(x.size, result.size, "cannot reshape {} to {}", x.shape, shape)
    return result


def _as_divided(old: Shape, new: Shape) -> Shape | None:
    """The old shape, with `h` spelled `h // 2 * 2` if the new has `h // 2`. If `h` were odd, the sizes would differ."""
    atoms = [atom for size in new for monomial in dims.terms(size) for atom in monomial if isinstance(atom, dims.Apply)]
    divisors = [atom.args[1] for atom in atoms if atom.function == "floordiv" and dims.lower(atom.args[1]) > 0]

    def rounded(size: Dim) -> Dim:
        multiples = (size // divisor * divisor for divisor in divisors if size // divisor in new)
        return size if isinstance(size, int) or size in new else next(multiples, size)

    shape = tuple(map(rounded, old))
    return shape if shape != old and dims.product(shape) == dims.product(new) else None


def _define_reshape(site: Site, x: Reader, *, shape: Shape) -> Expr:
    """Each run of axes that is split or merged is reshaped by itself, so the other axes' indices stay as they are."""
    divided, index = _as_divided(x.shape, shape), list[Dim]()
    old_shape, new_shape = (divided, shape) if divided else (x.shape, site.type.shape)
    cuts = {dims.product(new_shape[:axis]): axis for axis in range(len(new_shape))}
    start = 0
    for end in range(1, len(x.shape) + 1):
        stop = len(new_shape) if end == len(x.shape) else cuts.get(dims.product(old_shape[:end]), -1)
        if stop >= start:
            offset = dims.flatten(site.index[start:stop], new_shape[start:stop])
            index += dims.unflatten(offset, old_shape[len(index) : end])
            start = stop
    return x[index]


RESHAPE = _injective(
    "reshape",
    _infer_reshape,
    _define_reshape,
    lambda x, *, shape: x.reshape(shape),
    only_selects=always,
    is_strided_view=True,
    grows_index=True,
)


def _infer_rename_sizes(typing: Typing, x: TensorType, *, shape: Shape) -> TensorType:
    details = "expected the shape {}, but got {}", shape, x.shape
    typing.equal(x.rank, len(shape), *details)
    for own, size in zip(x.shape, shape, strict=True):
        typing.equal(own, size, *details)
    return TensorType(x.dtype, shape)


RENAME_SIZES = Primitive(
    "rename_sizes", Kind.INJECTIVE, _infer_rename_sizes, lambda site, x, *, shape: x[site.index], is_strided_view=True
)


def reshape(x: Any, shape: Sequence[Dim]) -> Value:
    """One size may be -1, which takes what is left."""
    x, sizes = as_value(x), as_shape(shape)
    if sizes.count(-1) == 1:
        known = dims.product(size for size in sizes if size != -1)
        if known == 0 or (isinstance(rest := x.tensor.size % known, int) and rest != 0):
            raise Error(f"cannot reshape {format_shape(x.shape)} to {format_shape(sizes)}")
        sizes = replaced(sizes, sizes.index(-1), x.tensor.size // known)
    return x if sizes == x.shape else emit(RESHAPE, x, shape=sizes)


def rename_sizes(x: Value, shape: Shape) -> Value:
    """Checks that `x` has this shape, and spells its sizes so. Unlike a reshape's, its indices stay as they are."""
    return x if shape == x.shape else emit(RENAME_SIZES, x, shape=shape)


def viewed(x: Value) -> Value:
    """The value that owns the storage of `x`, through any reshapes."""
    while view := x.producer(RESHAPE):
        x = view.inputs[0]
    return x


def unsqueeze(x: Value, axes: int | Sequence[int]) -> Value:
    added = [axes] if isinstance(axes, int) else axes
    rank = x.rank + len(added)
    positions, sizes = normalize_axes(added, rank), iter(x.shape)
    return reshape(x, [1 if axis in positions else next(sizes) for axis in range(rank)])


def squeeze(x: Value, axes: int | Sequence[int]) -> Value:
    positions = normalize_axes(axes, x.rank)
    with checking() as check:
        for axis in positions:
            check.equal(x.shape[axis], 1, f"cannot squeeze axis {axis} of {{}}", x.shape)
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in positions])


TRANSPOSE = _injective(
    "transpose",
    lambda typing, x, *, perm: TensorType(x.dtype, permuted(x.shape, perm)),
    lambda site, x, *, perm: x[permuted(site.index, inverse(perm))],
    lambda x, *, perm: x.transpose(perm),
    only_selects=always,
    is_strided_view=True,
)


def transpose(x: Any, perm: Sequence[int]) -> Value:
    x = as_value(x)
    axes = normalize_axes(perm, x.rank)
    if len(axes) != x.rank:
        raise Error(f"{list(perm)} is not a permutation of {x.rank} axes")
    return x if axes == tuple(range(x.rank)) else emit(TRANSPOSE, x, perm=axes)


def moves_last_axis(node: Node) -> bool:
    return node.op is TRANSPOSE and node.attrs["perm"][-1] != node.output.rank - 1


BROADCAST = _injective(
    "broadcast",
    lambda typing, x, *, shape: TensorType(x.dtype, typing.broadcast_shapes([x.shape, checked_sizes(typing, shape)])),
    lambda site, x, *, shape: x.broadcast(site.index, site.type.shape),
    lambda x, *, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, shape)),
    repeats_elements=True,
)


def broadcast(x: Any, shape: Sequence[Dim]) -> Value:
    """`x` broadcast against `shape`; as between two operands, either side may have the 1."""
    x, sizes = as_value(x), as_shape(shape)
    return x if sizes == x.shape else emit(BROADCAST, x, shape=sizes)


def _define_slice(site: Site, x: Reader, *, axis: int, first: Dim, length: Dim, step: Dim) -> Expr:
    return x[replaced(site.index, axis, first + site.index[axis] * step)]


SLICE = _injective(
    "slice",
    lambda typing, x, *, axis, first, length, step: TensorType(x.dtype, replaced(x.shape, axis, length)),
    _define_slice,
    lambda x, *, axis, first, length, step: x.take(first + np.arange(length) * step, axis),
    only_selects=always,
    permute_attrs=permute_axis,
    is_strided_view=True,
)


def slice_axis(x: Value, axis: int, start: Dim, stop: Dim, step: Dim = 1) -> Value:
    axis = normalize_axis(axis, x.rank)
    first, length = slice_range(x.shape[axis], as_dim(start), as_dim(stop), step)
    if (first, length, step) == (0, x.shape[axis], 1):
        return x
    return emit(SLICE, x, axis=axis, first=first, length=length, step=step if length not in (0, 1) else 1)


def rows_of(x: Value, axis: int, first: Dim, length: Dim) -> Value:
    """A slice whose bounds the caller knows to be inside the axis."""
    return x if (first, length) == (0, x.shape[axis]) else emit(SLICE, x, axis=axis, first=first, length=length, step=1)


# Overlapping runs of the second axis: x[batch, samples, parts] as [batch, count, length, parts].
FRAMES = Primitive(
    "frames",
    Kind.INJECTIVE,
    lambda typing, x, *, count, length, step: TensorType(x.dtype, (x.shape[0], count, length, x.shape[2])),
    lambda site, x, *, count, length, step: x[site.index[0], site.index[1] * step + site.index[2], site.index[3]],
    repeats_elements=True,
)


def _infer_concat(typing: Typing, *parts: TensorType, axis: int) -> TensorType:
    shape = list(parts[0].shape)
    message = f"cannot concatenate {{}} and {{}} along axis {axis}"
    for part in parts[1:]:
        typing.equal(part.rank, len(shape), message, parts[0].shape, part.shape)
        for other, size in enumerate(part.shape):
            if other == axis:
                shape[axis] += size
            else:
                shape[other] = typing.equal(shape[other], size, message, parts[0].shape, part.shape)
    return TensorType(common_dtype("concat", parts, dtypes.STORED), tuple(shape))


def _define_concat(site: Site, *parts: Reader, axis: int) -> Expr:
    def pick(among: Sequence[Reader], position: Dim) -> Expr:
        if len(among) == 1:
            return among[0][replaced(site.index, axis, position)]
        front, back = among[: len(among) // 2], among[len(among) // 2 :]
        split = sum(part.shape[axis] for part in front)
        return scalar.guard(
            [split - 1 - position], partial(pick, front, position), partial(pick, back, position - split)
        )

    return pick(parts, site.index[axis])


CONCAT = _injective(
    "concat",
    _infer_concat,
    _define_concat,
    lambda *parts, axis: np.concatenate(parts, axis),
    is_variadic=True,
    only_selects=always,
    permute_attrs=permute_axis,
    grows_index=True,
)


def concat(parts: Sequence[Any], axis: int) -> Value:
    values = [as_value(part) for part in parts]
    if not values:
        raise Error("there is nothing to concatenate")
    axis = normalize_axis(axis, values[0].rank)
    return values[0] if len(values) == 1 else emit(CONCAT, *values, axis=axis)


Pads = tuple[tuple[Dim, Dim], ...]
_SHORT_RUN = 16  # adjacent elements; with fewer, a vector spans several positions of the axis before them


def _infer_pad(typing: Typing, x: TensorType, fill: TensorType, *, pads: Pads, mode: str) -> TensorType:
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise Error(f"unknown padding mode '{mode}'")
    if len(pads) != x.rank or fill.shape:
        raise Error(f"padding {x} needs {x.rank} pairs of sizes and a scalar to fill with")
    shape = tuple(size + before + after for size, (before, after) in zip(x.shape, pads, strict=True))
    for size, pair in zip(x.shape, pads, strict=True):
        if mode != "constant" and pair != (0, 0):
            typing.at_most(1, _kept(size, *pair), f"cannot pad an empty axis of {{}} in {mode} mode", x.shape)
    return TensorType(common_dtype("pad", [x, fill], dtypes.STORED), checked_sizes(typing, shape))


def _kept(size: Dim, before: Dim, after: Dim) -> Dim:
    """What negative pads leave of an axis."""
    return size + dims.minimum(before, 0) + dims.minimum(after, 0)


def _define_pad(site: Site, x: Reader, fill: Reader, *, pads: Pads, mode: str) -> Expr:
    index = [position - before for position, (before, _) in zip(site.index, pads, strict=True)]
    padded = [axis for axis, pair in enumerate(pads) if pair != (0, 0)]
    if not padded:
        return x[index]
    if mode == "constant":
        *others, last = padded
        # A margin that counts a short pixel's elements too lets vectors run on from one pixel into the next.
        run = dims.product(x.shape[last + 1 :])
        axes = slice(last, None if isinstance(run, int) and run < _SHORT_RUN else last + 1)
        position, size = dims.flatten(index[axes], x.shape[axes]), dims.product(x.shape[axes])
        margins = scalar.margins_within([*permuted(index, others), position], [*permuted(x.shape, others), size])
        return scalar.guard(margins, lambda: x[index], lambda: fill[()])
    if min(dims.lower(size) for pair in pads for size in pair) < 0:
        return _folded(x, index, pads, mode)
    room = reduce(dims.minimum, (x.shape[axis] - 1 - size for axis in padded for size in pads[axis]))
    margins = [] if mode == "edge" else [room]
    return scalar.guard(
        margins, partial(_folded_once, x, index, padded, mode), partial(_folded_often, site, x, pads, mode)
    )


def _folded_once(x: Reader, index: Sequence[Dim], padded: Sequence[int], mode: str) -> Expr:
    """For padding that is shorter than its axis, which needs no division."""

    def sides(axis: int) -> tuple[Dim, Dim]:
        at, size = index[axis], x.shape[axis]
        return {"edge": (0, size - 1), "reflect": (-at, 2 * size - 2 - at), "wrap": (at + size, at - size)}[mode]

    *others, last = padded
    source = list(index)
    for axis in others:
        at, size, (front, back) = index[axis], x.shape[axis], sides(axis)
        wrapped = at + size * (dims.is_less(at, 0) - dims.is_less(size - 1, at))
        folded = wrapped if mode == "wrap" else dims.minimum(dims.maximum(at, front), back)
        source[axis] = dims.clamp(folded, 0, size - 1)  # which only makes its bounds known

    def read(position: Dim) -> Callable[[], Expr]:
        return lambda: x[replaced(source, last, position)]

    # Along the innermost padded axis each side gets a linear index of its own, so that nothing is gathered.
    at, (front, back) = index[last], sides(last)
    inside = scalar.margins_within([at], [x.shape[last]])
    return scalar.guard(inside, read(at), partial(scalar.guard, [at], read(back), read(front)))


def _folded_often(site: Site, x: Reader, pads: Pads, mode: str) -> Expr:
    """The lookups cannot fail. They bind the positions anew, so that their divisions stay in this rare branch."""
    symbols = {axis: Symbol("at", site.type.shape[axis]) for axis, pair in enumerate(pads) if pair != (0, 0)}
    body = _folded(x, [symbols.get(axis, at) - pads[axis][0] for axis, at in enumerate(site.index)], pads, mode)
    for axis, at in symbols.items():
        given = scalar.index_value(site.index[axis])
        body = scalar.Lookup(body.dtype, at, given, site.type.shape[axis], body, site.number)
    return body


def _folded(x: Reader, index: Sequence[Dim], pads: Pads, mode: str) -> Expr:
    axes = zip(index, x.shape, pads, strict=True)
    return x[[at if pair == (0, 0) else _padded_source(at, size, *pair, mode) for at, size, pair in axes]]


def _padded_source(position: Dim, size: Dim, before: Dim, after: Dim, mode: str) -> Dim:
    """The element that a position repeats, however far outside the axis that lies."""
    cropped, kept = dims.maximum(-before, 0), _kept(size, before, after)
    position -= cropped
    if mode == "edge":
        return dims.clamp(position, 0, kept - 1) + cropped
    if mode == "wrap":
        return position % kept + cropped
    period = dims.maximum(2 * kept - 2, 1)
    return dims.minimum(position % period, period - position % period) + cropped


def _fold_pad(x: np.ndarray, fill: np.ndarray, *, pads: Any, mode: str) -> np.ndarray | None:
    only_adds = mode == "constant" and x.ndim > 0 and all(size >= 0 for pair in pads for size in pair)
    return np.pad(x, pads, constant_values=fill) if only_adds else None


def _pads_with_zeros_or_data(node: Node) -> bool:
    fill = node.inputs[1].data
    return node.attrs["mode"] != "constant" or (fill is not None and fill.item() == 0)


PAD = Primitive(
    "pad",
    Kind.INJECTIVE,
    _infer_pad,
    _define_pad,
    _fold_pad,
    only_selects=_pads_with_zeros_or_data,
    permute_attrs=lambda perm, *, pads, mode: {"pads": permuted(pads, inverse(perm))},
    grows_index=True,
)


def pad(x: Value, pads: Sequence[tuple[Dim, Dim]], mode: str = "constant", fill: Any = 0) -> Value:
    """Adds `(before, after)` elements on each axis; a negative size crops."""
    pairs = tuple((as_dim(before), as_dim(after)) for before, after in pads)
    return emit(PAD, x, as_value(fill, x.dtype), pads=pairs, mode=mode)


IOTA = Primitive(
    "iota",
    Kind.INJECTIVE,
    lambda typing, *, length: TensorType("int64", checked_sizes(typing, (length,))),
    lambda site, *, length: scalar.index_value(site.index[0]),
    lambda *, length: np.arange(length),
)


def iota(length: Dim) -> Value:
    """The int64 vector 0, 1, ..., length - 1."""
    return emit(IOTA, length=as_dim(length))
