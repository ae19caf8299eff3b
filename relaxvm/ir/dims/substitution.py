"""Evaluates a dimension with other values for its symbols, or other functions."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from relaxvm.ir.dims.division import floordiv, mod
from relaxvm.ir.dims.functions import broadcast, maximum, minimum, pooled
from relaxvm.ir.dims.polynomials import (
    ON_INTEGERS,
    Apply,
    Dim,
    Symbol,
    memoized,
    product,
    terms,
)

_FUNCTIONS: dict[str, Callable[..., Dim]] = {
    "floordiv": floordiv,
    "mod": mod,
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
    "pooled": pooled,
}


def rebuilt(dim: Dim, functions: Mapping[str, Callable[..., Dim]]) -> Dim:
    """With `functions` applied in place of the ones of those names."""
    if isinstance(dim, int | Symbol):
        return dim
    if isinstance(dim, Apply):
        args = tuple(rebuilt(arg, functions) for arg in dim.args)
        if dim.function in functions:
            return functions[dim.function](*args)
        if args == dim.args:
            return dim
        # A constant sorts first, but `maximum` merges with an inner maximum only if it comes second.
        return maximum(*args[::-1]) if dim.function == "max" else _FUNCTIONS[dim.function](*args)
    atoms = {atom: rebuilt(atom, functions) for monomial in terms(dim) for atom in monomial}
    if all(new is old for old, new in atoms.items()):
        return dim
    return sum(factor * product(atoms[atom] for atom in monomial) for monomial, factor in terms(dim).items())


def substitute(dim: Dim, values: Mapping[Symbol, Dim]) -> Dim:
    if isinstance(dim, int) or values.keys().isdisjoint(dim.symbols):
        return dim
    if isinstance(dim, Symbol):
        return values[dim]
    if isinstance(dim, Apply):
        return _FUNCTIONS[dim.function](*(substitute(arg, values) for arg in dim.args))
    return sum(
        factor * product(substitute(atom, values) for atom in monomial) for monomial, factor in terms(dim).items()
    )


@memoized
def estimate(dim: Dim, typical: int = 64) -> int:
    """A plausible value, for heuristics only."""
    if isinstance(dim, int | Symbol):
        return dim if isinstance(dim, int) else typical
    if isinstance(dim, Apply):
        return ON_INTEGERS[dim.function](*(estimate(arg, typical) for arg in dim.args))
    return sum(n * math.prod(estimate(atom, typical) for atom in atoms) for atoms, n in dim.terms.items())
