"""The functions of dimensions other than division: minimum, maximum, broadcast and pooled."""

from __future__ import annotations

import math
from collections.abc import Iterable

from relaxvm.ir.dims.polynomials import (
    Apply,
    Dim,
    Shape,
    applied,
    lower,
    sort_key,
    terms,
    upper,
)
from relaxvm.ir.dims.proofs import at_most


def minimum(a: Dim, b: Dim) -> Dim:
    if at_most(a, b):
        return a
    if at_most(b, a):
        return b
    return applied("min", _sorted((a, b)), (min(lower(a), lower(b)), min(upper(a), upper(b))))


def maximum(a: Dim, b: Dim) -> Dim:
    if at_most(b, a):
        return a
    if at_most(a, b):
        return b
    if isinstance(b, int) and isinstance(inner := a - (offset := terms(a).get((), 0)), Apply):
        floor, rest = inner.args[0], inner.args[-1]
        if inner.function == "max" and isinstance(floor, int) and floor + offset <= b:
            return maximum(rest + offset, b)
    return applied("max", _sorted((a, b)), (max(lower(a), lower(b)), max(upper(a), upper(b))))


def clamp(value: Dim, low: Dim, high: Dim) -> Dim:
    return minimum(maximum(value, low), high)


def is_less(a: Dim, b: Dim) -> Dim:
    """1 where `a < b`, otherwise 0."""
    return clamp(b - a, 0, 1)


def broadcast(*sizes: Dim) -> Dim:
    """The size that is not 1, among sizes that are checked elsewhere to broadcast together."""
    distinct: set[Dim] = set()
    for size in sizes:
        distinct.update(size.args if isinstance(size, Apply) and size.function == "broadcast" else [size])
    args = _sorted(distinct - {1})
    if len(args) <= 1 or isinstance(args[0], int):
        return args[0] if args else 1
    # broadcast(n, min(n, 512)) is n. Transformers slice their position tables this way.
    args = tuple(arg for arg in args if not _is_capped_copy(arg, args))
    return args[0] if len(args) == 1 else applied("broadcast", args, (0, max(upper(arg) for arg in args)))


def pooled(slack: Dim, stride: Dim) -> Dim:
    """`max(slack / stride + 1, 0)`, with the quotient rounded toward zero. The stride is a positive constant.

    Spelled with floordiv it would mention `slack` twice, and double in length at each of a network's pools.
    """
    assert isinstance(stride, int) and stride > 0
    if lower(slack) >= 0:
        return slack // stride + 1
    if isinstance(slack, int):
        return int(slack > -stride)
    most = upper(slack)
    return applied("pooled", (slack, stride), (0, most if math.isinf(most) else max(most // stride + 1, 1)))


def _sorted(dims: Iterable[Dim]) -> Shape:
    return tuple(sorted(dims, key=sort_key))


def _is_capped_copy(dim: Dim, others: Shape) -> bool:
    if not (isinstance(dim, Apply) and dim.function == "min"):
        return False
    cap, original = dim.args
    return lower(cap) > 1 and original in others
