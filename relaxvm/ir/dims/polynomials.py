"""The normal form of a dimension, and its sums and products."""

from __future__ import annotations

import itertools
import math
import operator
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any, TypeAlias, TypeVar, cast
from weakref import WeakValueDictionary

Dim: TypeAlias = "int | Symbolic"
Shape: TypeAlias = "tuple[Dim, ...]"
Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "dict[Monomial, int]"

INFIX = {"floordiv": " // ", "mod": " % "}

# What `//`, `%` and `repr` call. Their own modules fill this in, since they are built on polynomials.
OVERLOADS: dict[str, Callable[..., Any]] = {}
# The functions that an `Apply` may name.
ON_INTEGERS: dict[str, Callable[..., int]] = {
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else a,
    "min": min,
    "max": max,
    "broadcast": lambda *sizes: min({*sizes} - {1}, default=1),
    "pooled": lambda slack, stride: slack // stride + 1 if slack >= 0 else int(slack > -stride),
}

_LONGEST = 100
_creation_order = itertools.count()
_interned: WeakValueDictionary[object, Any] = WeakValueDictionary()
_interning = threading.Lock()
_caches: list[Any] = []

F = TypeVar("F", bound=Callable[..., Any])


def memoized(function: F) -> F:
    """Unrolled templates ask the same questions many times over."""
    _caches.append(cached := lru_cache(maxsize=1 << 11)(function))
    return cast(F, cached)


def clear_caches() -> None:
    """What they remember of one model is of no use for the next, and would only be work for the garbage collector."""
    for cached in _caches:
        cached.cache_clear()


class Symbolic:
    """An integer that is known only at run time."""

    __slots__ = "__weakref__", "bounds", "has_remainder", "is_index", "key", "length", "samples", "symbols", "terms"

    key: tuple[Any, ...]  # sorts the same way in every build
    terms: Terms
    symbols: frozenset[Symbol]
    bounds: tuple[float, float]
    length: int  # its number of atoms; a divisor that nears the limits of int64 counts as very long
    is_index: bool  # whether it mentions an index, rather than sizes alone
    has_remainder: bool  # among its own terms' factors
    samples: tuple[int, ...] | None  # its values at a few points, which proofs fill in

    def __deepcopy__(self, memo: object) -> Symbolic:
        return self

    def __repr__(self) -> str:
        return str(OVERLOADS["format"](self))

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, _DIM_TYPES):
            return NotImplemented
        return _add(self, other, 1) if other else self

    def __sub__(self, other: Dim) -> Dim:
        if not isinstance(other, _DIM_TYPES):
            return self + -other
        return _add(self, other, -1) if other else self

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, _DIM_TYPES):
            return NotImplemented
        return self if other == 1 else _multiply(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _divided(self, other)[0] if isinstance(other, _DIM_TYPES) else NotImplemented

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _divided(other, self)[0]

    def __mod__(self, other: Dim) -> Dim:
        return _divided(self, other)[1] if isinstance(other, _DIM_TYPES) else NotImplemented

    def __rmod__(self, other: Dim) -> Dim:
        return _divided(other, self)[1]


_DIM_TYPES = int, Symbolic


def _divided(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    result: tuple[Dim, Dim] = OVERLOADS["divide"](a, b)
    return result


class Atom(Symbolic):
    """A factor of a polynomial's term."""

    __slots__ = ()


class Symbol(Atom):
    """A variable with `least <= value < limit`, unless it is `signed`. Its name is part of tuning keys, and its label
    is what people see.

    One with a limit is an index. It has a value only where that limit is positive.
    """

    def __init__(
        self, name: str, limit: Dim | None = None, *, signed: bool = False, least: int = 0, is_index: bool = False
    ) -> None:
        self.name = self.label = name
        self.limit = limit
        self.is_index = is_index or limit is not None
        self.order = next(_creation_order)
        self.key = (0, self.order)
        self.symbols = frozenset([self])
        self.bounds = (-math.inf if signed else least, math.inf if limit is None else max(upper(limit) - 1, 0))
        self.terms, self.length, self.has_remainder, self.samples = {(self,): 1}, 1, False, None


class Apply(Atom):
    """A function of dimensions that polynomials cannot express. Only `applied` makes one."""

    __slots__ = "args", "function"

    def __init__(self, function: str, args: Shape, bounds: tuple[float, float]) -> None:
        self.function = function
        self.args = args
        self.key = (1, function, tuple(map(sort_key, args)))
        self.symbols = symbols_of(args)
        self.bounds = bounds
        is_huge = function in INFIX and lower(args[1]) > 2**32
        self.length = 1 + _LONGEST * is_huge + sum(arg.length for arg in args if isinstance(arg, Symbolic))
        self.is_index = any(map(mentions_index, args))
        self.terms, self.has_remainder, self.samples = {(self,): 1}, function == "mod", None


class Polynomial(Symbolic):
    """Only `from_terms` makes one."""

    __slots__ = ()

    def __init__(self, unsorted: Terms) -> None:
        facts = sorted(map(_term_facts, unsorted.items()))
        keys, items, symbols, lengths, indices, remainders, lows, highs = zip(*facts, strict=True)
        self.terms = dict(items)
        self.key = (2, keys)
        self.symbols = frozenset().union(*symbols)
        self.bounds = (sum(lows), sum(highs))
        self.length, self.is_index, self.has_remainder = sum(lengths), True in indices, True in remainders
        self.samples = None


def terms(dim: Dim) -> Terms:
    if isinstance(dim, Symbolic):
        return dim.terms
    assert isinstance(dim, int), f"{dim!r} is not a dimension"
    return {(): dim} if dim else {}


def lower(dim: Dim) -> float:
    return dim if isinstance(dim, int) else dim.bounds[0]


def upper(dim: Dim) -> float:
    return dim if isinstance(dim, int) else dim.bounds[1]


def is_unwieldy(dim: Dim) -> bool:
    """Whether to replace it by a fresh symbol. Along a chain of nodes, a size's formula can double at each step."""
    return isinstance(dim, Symbolic) and dim.length > _LONGEST


def symbols_of(dims: Iterable[Dim]) -> frozenset[Symbol]:
    return frozenset().union(*[dim.symbols for dim in dims if not isinstance(dim, int)])


def in_order(symbols: Iterable[Symbol]) -> list[Symbol]:
    return sorted(symbols, key=operator.attrgetter("order"))


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def sort_key(dim: Dim) -> tuple[Any, ...]:
    return (-1, dim) if isinstance(dim, int) else dim.key


def mentions_index(dim: Dim) -> bool:
    return not isinstance(dim, int) and dim.is_index


def applied(function: str, args: Shape, bounds: tuple[float, float]) -> Dim:
    key = function, args
    return _interned.get(key) or _intern(key, Apply(function, args, bounds))


def _intern(key: object, new: Symbolic) -> Symbolic:
    with _interning:
        return _interned.setdefault(key, new)  # type: ignore[no-any-return]


@memoized
def _add(a: Symbolic, b: Dim, sign: int) -> Dim:
    total = _add_terms(a.terms, terms(b), sign)
    return normalize(total) if isinstance(b, Symbolic) and (a.has_remainder or b.has_remainder) else from_terms(total)


@memoized
def _multiply(a: Symbolic, b: Dim) -> Dim:
    if isinstance(b, int):
        return from_terms({monomial: factor * b for monomial, factor in a.terms.items()}) if b else 0
    total = _multiply_terms(a.terms, b.terms)
    return normalize(total) if a.has_remainder or b.has_remainder else from_terms(total)


def _add_terms(a: Terms, b: Terms, scale: int = 1) -> Terms:
    total = dict(a)
    for monomial, factor in b.items():
        total[monomial] = total.get(monomial, 0) + factor * scale
        if not total[monomial]:
            del total[monomial]
    return total


def _multiply_terms(a: Terms, b: Terms) -> Terms:
    total: Terms = {}
    for (left, left_factor), (right, right_factor) in itertools.product(a.items(), b.items()):
        monomial = _merged(left, right) if left and right else left + right
        total[monomial] = total.get(monomial, 0) + left_factor * right_factor
    return {monomial: factor for monomial, factor in total.items() if factor}


@memoized
def _merged(left: Monomial, right: Monomial) -> Monomial:
    return tuple(sorted(left + right, key=sort_key))


@memoized
def _term_facts(term: tuple[Monomial, int]) -> tuple[Any, ...]:
    """A term's sort key, the term itself, and what it adds to each of a polynomial's fields."""
    monomial, factor = term
    keys, *facts = _monomial_facts(monomial)
    return (keys, factor), term, *facts, *_term_bounds(monomial, factor)


@memoized
def _monomial_facts(monomial: Monomial) -> tuple[Any, ...]:
    keys, length = tuple(atom.key for atom in monomial), sum(atom.length for atom in monomial)
    return (
        keys,
        symbols_of(monomial),
        length,
        any(map(mentions_index, monomial)),
        any(x.has_remainder for x in monomial),
    )


def _term_bounds(monomial: Monomial, factor: int) -> tuple[float, float]:
    if len(monomial) == 1:
        least, greatest = monomial[0].bounds
        return (least * factor, greatest * factor) if factor > 0 else (greatest * factor, least * factor)
    low: float = factor
    high: float = factor
    for atom in monomial:
        corners = [a * b if a and b else 0 for a in (low, high) for b in atom.bounds]
        low, high = min(corners), max(corners)
    return low, high


def normalize(polynomial: Terms) -> Dim:
    return from_terms(_rejoin_remainders(polynomial))


def from_terms(polynomial: Terms) -> Dim:
    if not polynomial:
        return 0
    if len(polynomial) == 1:
        ((monomial, factor),) = polynomial.items()
        if not monomial:
            return factor
        if factor == 1 and len(monomial) == 1:
            return monomial[0]
    key = frozenset(polynomial.items())
    return _interned.get(key) or _intern(key, Polynomial(polynomial))


def _divisions(polynomial: Terms) -> list[Apply]:
    return [atom for monomial in polynomial for atom in monomial if isinstance(atom, Apply) and atom.function in INFIX]


def _rejoin_remainders(polynomial: Terms) -> Terms:
    """Turns `b*(a//b) + a%b` back into `a`, so that an unflattened index flattens to what it was."""
    divisions = _divisions(polynomial)
    if len(divisions) < 2:
        return polynomial
    remainders = [atom for atom in dict.fromkeys(divisions) if atom.function == "mod"]
    for atom in remainders:
        for spelling in _other_spellings(atom, remainders):
            candidate = replace_atom(polynomial, atom, spelling)
            if len(_divisions(candidate)) < len(divisions):
                return _rejoin_remainders(candidate)
    return polynomial


def _other_spellings(remainder: Apply, others: list[Apply]) -> Iterator[Terms]:
    """`a % b` is `a - b*(a//b)`. It is also `a % (b*c) - b*((a//b) % c)`, if that last remainder is among `others`."""
    a, b = remainder.args
    quotient = a // b
    yield _add_terms(terms(a), _multiply_terms(terms(-b), terms(quotient)))
    if remainder.is_index and lower(b) >= 0:
        for other in others:
            high, c = other.args
            if lower(c) >= 0 and terms(quotient).items() <= terms(high).items():
                _, both = _divided(a + b * (high - quotient), b * c)
                yield _add_terms(terms(both), _multiply_terms(terms(-b), terms(other)))


def replace_atom(polynomial: Terms, atom: Atom, replacement: Terms) -> Terms:
    others = {monomial: factor for monomial, factor in polynomial.items() if atom not in monomial}
    return _add_terms(others, _multiply_terms(coefficient(polynomial, atom), replacement))


def coefficient(polynomial: Terms, atom: Atom) -> Terms:
    return {without(monomial, (atom,)) or (): factor for monomial, factor in polynomial.items() if atom in monomial}


def without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    whole, rest = split_multiples(a, b)
    return whole if rest == 0 else None


@memoized
def split_multiples(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """Some `whole` and `rest` with `a == whole*b + rest`."""
    leading, divisor = max(terms(b).items(), key=lambda term: len(term[0]))
    multiples: Terms = {}
    for monomial, factor in terms(a).items():
        cofactor = without(monomial, leading)
        if cofactor is not None and (factor % divisor == 0 or not monomial) and factor // divisor:
            multiples[cofactor] = factor // divisor
    whole = normalize(multiples)
    return whole, a - whole * b
