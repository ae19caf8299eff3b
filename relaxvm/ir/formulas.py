"""Tensors that are written as functions of their indices.

An index is a tensor that varies along one axis. The function is traced once on those, and so builds ordinary nodes,
which fuse into one kernel.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from relaxvm.errors import Error, format_shape
from relaxvm.ir import ops
from relaxvm.ir.builder import as_shape, as_value, checking, emit, formula_shape
from relaxvm.ir.dims import Dim, Shape
from relaxvm.ir.graph import Value
from relaxvm.ir.reindex import AXIS


def compute(shape: Sequence[Dim], element: Callable[..., Any]) -> Value:
    """The tensor whose element at `i, j, …` is `element(i, j, …)`."""
    if not isinstance(shape, tuple | list):
        raise Error(f"a shape must be a tuple of sizes, not {shape!r}")
    sizes = _checked(shape)
    return ops.reshape(_traced(sizes, len(sizes), element), sizes)


def _checked(shape: Sequence[Any]) -> Shape:
    with checking() as check:
        return ops.checked_sizes(check, as_shape(shape))


def _traced(shape: Shape, count: int, element: Callable[..., Any]) -> Value:
    """The function takes the indices of the first `count` axes. The result spans those, after any axes of size 1."""
    indices = [emit(AXIS, shape=(shape[axis], *[1] * (len(shape) - 1 - axis))) for axis in range(count)]
    try:
        inspect.signature(element).bind(*indices)
    except TypeError:
        raise Error(
            f"expected a function of {count} indices, one for each axis of {format_shape(shape[:count])}"
        ) from None
    token = formula_shape.set(shape)
    try:
        returned = element(*indices)
    finally:
        formula_shape.reset(token)
    value = as_value(returned, "float32" if isinstance(returned, float) else None)
    pairs = list(itertools.zip_longest(value.shape[::-1], shape[::-1], fillvalue=1))[::-1]
    if any(own not in (1, full) for own, full in pairs):
        raise Error(f"the function must give one element, but gives a tensor of shape {format_shape(value.shape)}")
    spanned = len(pairs) - len(shape) + count
    return ops.broadcast(value, [full if axis < spanned else own for axis, (own, full) in enumerate(pairs)])


def _over(reduction: ops.Reduction, extent: Dim, term: Callable[[Value], Any]) -> Value:
    """The new axis comes first, so that the values around it broadcast as they did.

    Within a formula it stays, with size 1, since a reshape would keep the nodes after it from being its epilogue.
    """
    outer = formula_shape.get()
    shape = (*_checked([extent]), *(outer or ()))
    total = reduction(_traced(shape, 1, term), -len(shape), keepdims=True)
    return ops.reshape(total, ()) if outer is None else total


def sum_over(extent: Dim, term: Callable[[Value], Any]) -> Value:
    """The sum of `term(k)` for `0 <= k < extent`."""
    return _over(ops.reduce_sum, extent, term)


def max_over(extent: Dim, term: Callable[[Value], Any]) -> Value:
    return _over(ops.reduce_max, extent, term)


def min_over(extent: Dim, term: Callable[[Value], Any]) -> Value:
    return _over(ops.reduce_min, extent, term)
