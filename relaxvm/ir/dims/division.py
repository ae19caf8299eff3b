"""Quotients and remainders, simplified as far as can be proved."""

from __future__ import annotations

import math
from collections.abc import Iterator

from relaxvm.ir.dims.polynomials import (
    OVERLOADS,
    Apply,
    Dim,
    Symbolic,
    applied,
    exact_quotient,
    in_order,
    lower,
    memoized,
    mentions_index,
    product,
    split_multiples,
    symbols_of,
    terms,
    upper,
)
from relaxvm.ir.dims.proofs import at_most, is_positive


def floordiv(a: Dim, b: Dim) -> Dim:
    """`a // b`, where division by zero gives zero."""
    return divide(a, b)[0]


def mod(a: Dim, b: Dim) -> Dim:
    return divide(a, b)[1]


def ceildiv(a: Dim, b: Dim) -> Dim:
    return floordiv(a + b - 1, b)


def round_up(a: Dim, multiple: Dim) -> Dim:
    return ceildiv(a, multiple) * multiple


@memoized
def divide(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """The quotient and the remainder."""
    if b == 0:
        return 0, a
    if isinstance(a, int) and isinstance(b, int):
        return divmod(a, b)
    if upper(b) < 0:
        quotient, remainder = divide(-a, -b)
        return quotient, -remainder
    whole, rest = split_multiples(a, b)
    if rest == 0 or _is_below(rest, b):
        return whole, rest
    if not isinstance(b, int):
        if not mentions_index(a) or lower(b) < 0:
            return _opaque_division(a, b)
        if not is_positive(b, a) or lower(rest) < 0 <= lower(a):
            whole, rest = 0, a
    # With 0 <= low < g, (g*high + low) // (g*n) is high // n: a vector's lanes stay in one row.
    for common, count in _factorings(b, rest):
        high, low = split_multiples(rest, common)
        if high != 0 and (
            _is_below(low, common) if mentions_index(a) else lower(low) >= 0 and upper(low) < lower(common)
        ):
            quotient, remainder = divide(high, count)
            return whole + quotient, remainder * common + low
    if isinstance(rest, Apply) and rest.function == "mod" and rest.is_index:
        # x % (b*n) has the same last digit as x.
        x, period = rest.args
        if (periods := exact_quotient(period, b)) is not None and lower(periods) >= 0:
            quotient, remainder = divide(x, b)
            return whole + mod(quotient, periods), remainder
    quotient, remainder = _opaque_division(rest, b)
    merged = _merged_quotient(rest, b)
    return whole + (quotient if merged is None else merged), remainder


def _is_below(value: Dim, limit: Dim) -> bool:
    return lower(value) >= 0 and at_most(value, limit - 1)


def _factorings(b: Dim, a: Dim) -> Iterator[tuple[Dim, Dim]]:
    """The ways to write `b` as `common * count`, in which some of the terms of `a` may be multiples of `common`."""
    content = math.gcd(*terms(b).values())
    numbers = sorted({math.gcd(content, factor) for factor in terms(a).values()}, reverse=True)
    commons: list[Dim] = [*numbers]
    if not isinstance(b, int):
        shared = [atom for atom in next(iter(terms(b))) if all(atom in monomial for monomial in terms(b))]
        strides = [
            math.gcd(content, factor) * product(atom for atom in monomial if atom in shared)
            for monomial, factor in terms(a).items()
        ]
        limits = [symbol.limit for symbol in in_order(symbols_of([a])) if isinstance(symbol.limit, Symbolic)]
        commons = [*dict.fromkeys([*strides, *limits, *numbers])]
    for common in commons:
        if common != 1 and (count := exact_quotient(b, common)) is not None and lower(count) >= 0:
            yield common, count


def _opaque_division(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    if isinstance(b, int):
        low, high = (bound if math.isinf(bound) else bound // b for bound in (lower(a), upper(a)))
        return int(low) if low == high else applied("floordiv", (a, b), (low, high)), applied("mod", (a, b), (0, b - 1))
    bounds = (0, upper(a)) if lower(a) >= 0 and lower(b) >= 0 else (-math.inf, math.inf)
    return applied("floordiv", (a, b), bounds), applied("mod", (a, b), bounds)


def _merged_quotient(a: Dim, b: Dim) -> Dim | None:
    """`(x // c + k) // b` is `(x + k*c) // (c*b)`."""
    constant = terms(a).get((), 0)
    inner = a - constant
    if isinstance(inner, Apply) and inner.function == "floordiv":
        x, c = inner.args
        if isinstance(c, int) or (mentions_index(x) and lower(c) >= 0 and (constant == 0 or is_positive(c, x))):
            return floordiv(x + constant * c, c * b)
    return None


OVERLOADS["divide"] = divide
