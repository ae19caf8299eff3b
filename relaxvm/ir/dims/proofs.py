"""Proves that one dimension is at most another, with bounded work."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Iterator

from relaxvm.ir.dims.polynomials import (
    INFIX,
    ON_INTEGERS,
    Apply,
    Atom,
    Dim,
    Symbol,
    Symbolic,
    coefficient,
    exact_quotient,
    from_terms,
    lower,
    memoized,
    mentions_index,
    product,
    replace_atom,
    symbols_of,
    terms,
    upper,
    without,
)

_PROOF_DEPTH = 3
_PROOF_BUDGET = 2000  # terms written, over all the steps of one proof


def at_most(a: Dim, b: Dim) -> bool:
    """Whether `a <= b` provably holds. False means "not known"."""
    if upper(a) <= lower(b):
        return True
    return lower(a) <= upper(b) and _is_provable(a, b)


def is_positive(size: Dim, index: Dim) -> bool:
    """Whether `size > 0` wherever `index` has a value: a factor of an index's limit is not 0."""
    if lower(size) != 0:
        return lower(size) > 0
    limits = [symbol.limit for symbol in symbols_of([index]) if isinstance(symbol.limit, Symbolic)]
    (monomial, _), *others = terms(size).items()
    factors = [size] if others else monomial
    return all(any(exact_quotient(limit, factor) is not None for limit in limits) for factor in factors)


@memoized
def _is_provable(a: Dim, b: Dim) -> bool:
    if any(map(operator.gt, _samples(a), _samples(b))):
        return False
    slack = b - a
    if lower(slack) >= 0:
        return True
    least = _least_over_indices(slack) if mentions_index(slack) else None
    return (least is not None and _never_negative(least)) or _never_negative(slack)


def _never_negative(dim: Dim) -> bool:
    """Tries to prove `dim >= 0`, by replacing a few atoms with their symbolic bounds, within a budget."""
    if lower(dim) >= 0:
        return True
    budget, seen, level = _PROOF_BUDGET, {dim}, [dim]
    for _ in range(_PROOF_DEPTH):
        earlier, level = level, []
        for candidate in itertools.chain.from_iterable(map(_lower_bounds, earlier)):
            if lower(candidate) >= 0:
                return True
            if (budget := budget - len(terms(candidate))) < 0:
                return False
            if candidate not in seen and upper(candidate) >= 0 and min(_samples(candidate), default=0) >= 0:
                seen.add(candidate)
                level.append(candidate)
    return False


def _lower_bounds(dim: Dim) -> Iterator[Dim]:
    """Each has one atom of one term replaced."""
    for monomial, factor in terms(dim).items():
        for atom in monomial:
            rest = without(monomial, (atom,)) or ()
            if all(lower(other) >= 0 for other in rest):
                for bound in _symbolic_bounds(atom, from_above=factor < 0):
                    yield dim + factor * product(rest) * (bound - atom)


def _samples(dim: Dim) -> tuple[int, ...]:
    """Its values at a few points, or none if an index has no value at one. They refute most false claims at once."""
    if isinstance(dim, int):
        return (dim,) * 3
    if dim.samples is None:
        values: Iterable[int]
        if isinstance(dim, Symbol):
            values = _symbol_samples(dim)
        elif isinstance(dim, Apply):
            low, high = dim.bounds
            results = (ON_INTEGERS[dim.function](*args) for args in zip(*map(_samples, dim.args), strict=False))
            values = (int(min(max(result, low), high)) for result in results)
        else:
            products = [
                map(math.prod, zip(_samples(factor), *map(_samples, monomial), strict=False))
                for monomial, factor in dim.terms.items()
            ]
            values = map(sum, zip(*products, strict=False))
        dim.samples = tuple(values)
    return dim.samples


def _symbol_samples(symbol: Symbol) -> tuple[int, ...]:
    """Large sizes with indices at their ends; then small sizes with indices at their starts, and at their ends."""
    low, high = symbol.bounds
    if low < 0:
        return 1001, -3, 2
    if symbol.limit is None:
        return tuple(int(low) + step for step in ((100_003, 0, 77) if symbol.is_index else (1013, 1, 34)))
    lasts = [int(min(limit - 1, high)) for limit in _samples(symbol.limit)]
    return (lasts[0], int(low), lasts[2]) if lasts and min(lasts) >= low else ()


@memoized
def _least_over_indices(dim: Dim) -> Dim | None:
    """A lower bound in terms of sizes alone, if one is found. It takes each index to one end of its range."""
    if not mentions_index(dim):
        return dim
    # The newest goes first, since its limit may mention the others.
    atoms = [atom for monomial in terms(dim) for atom in monomial if atom.is_index]
    atom = max(atoms, key=lambda atom: max(symbol.order for symbol in atom.symbols))
    slope = from_terms(coefficient(terms(dim), atom))
    if lower(slope) < 0 < upper(slope) or any(atom in monomial for monomial in terms(slope)):
        return None
    from_above = lower(slope) < 0
    number = atom.bounds[from_above]
    bound = next(_symbolic_bounds(atom, from_above), None if math.isinf(number) else int(number))
    if bound is None:
        return None
    return _least_over_indices(from_terms(replace_atom(terms(dim), atom, terms(bound))))


def _symbolic_bounds(atom: Atom, from_above: bool) -> Iterator[Dim]:
    if isinstance(atom, Symbol) and from_above and isinstance(atom.limit, Symbolic):
        yield atom.limit - 1
    elif isinstance(atom, Symbol) and not from_above and lower(atom) > 0:
        yield int(lower(atom))
    elif isinstance(atom, Apply):
        if atom.function == ("min" if from_above else "max"):
            yield from reversed(atom.args)  # a constant sorts first, and says the least
        elif from_above and atom.function in INFIX:
            a, b = atom.args
            if mentions_index(a) and (bound := _greatest_result(atom)) is not None:
                yield bound
            if atom.function == "floordiv" and lower(a) >= 0 and lower(b) >= 0:
                yield a


def _greatest_result(division: Apply) -> Dim | None:
    """With `i < h*w`, `i // w` is at most `h - 1`, and `i % w` at most `w - 1`."""
    a, b = division.args
    if division.function == "mod":
        return b - 1 if is_positive(b, a) else None
    if mentions_index(b) or lower(b) < 0 or (least := _least_over_indices(-a)) is None:
        return None
    if isinstance(b, int):
        return -least // b
    count = exact_quotient(1 - least, b)
    return count - 1 if count is not None and lower(a) >= 0 else None
