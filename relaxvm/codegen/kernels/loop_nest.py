"""The loops over a kernel's elements, on any target. They follow from the strides of its loads and stores."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

from relaxvm.codegen.kernels.workload import Element, Workload
from relaxvm.codegen.tir.nodes import Load
from relaxvm.ir import dims, scalar
from relaxvm.ir.dims import Apply, Dim, Shape, Symbol
from relaxvm.ir.scalar import Expr, Lookup, Reduce

_MOST_SPLITS = 8


class Axes:
    """The fewest loops over a shape in which some expressions' indices are as linear as they can be.

    An axis is split where an index divides it, as after a reshape. Neighbours are merged where every index steps over
    both evenly. The expressions are traced at symbols whose bounds are known, and positions are put in their place
    afterwards, so no loop has a division that the trace did not.
    """

    def __init__(self, shape: Shape, trace: Callable[[Shape], tuple[Expr, ...]], may_split: bool = True) -> None:
        factors = [[Symbol("i", size)] if size != 1 else [] for size in shape]
        for remaining in reversed(range(_MOST_SPLITS if may_split else 1)):
            self.index = tuple(dims.flatten(group, _sizes(group)) for group in factors)
            self.traced = trace(self.index)
            indices = {dim for root in self.traced for part in scalar.walk(root) for dim in part.indices()}
            if not (remaining and any(_split(group, indices) for group in factors)):
                break
        self._groups: list[list[Symbol]] = []
        for symbol in (symbol for group in factors for symbol in group):
            if self._groups and all(is_even(dim, self._groups[-1][-1], symbol) for dim in indices):
                self._groups[-1].append(symbol)
            else:
                self._groups.append([symbol])
        self.shape = tuple(dims.product(_sizes(group)) for group in self._groups)

    def values(self, index: Iterable[Dim]) -> dict[Symbol, Dim]:
        """What to substitute in the traced expressions. The last of some merged axes steps over them all."""
        pairs = zip(self._groups, index, strict=True)
        return {symbol: position if symbol is group[-1] else 0 for group, position in pairs for symbol in group}


class LoopNest:
    """The loops over the output of a kernel that evaluates each element by its definition. There are at least two."""

    def __init__(self, workload: Workload) -> None:
        self._axes = Axes(workload.result.shape, lambda index: tuple(workload.element(index)))
        self._added = max(2 - len(self._axes.shape), 0)
        self.shape = (1,) * self._added + self._axes.shape
        *others, last = self.probe = [Symbol("i", size) for size in self.shape]
        self.sample = self.element(self.probe)
        # The axis along which the loads are contiguous, if that is not the last.
        self.across = next((axis for axis, i in enumerate(others) if is_transposing(self.sample.value, i, last)), None)

    def element(self, index: Sequence[Dim]) -> Element:
        destination, value = scalar.substitute(self._axes.traced, self._axes.values(index[self._added :]))
        assert isinstance(destination, Load)
        return Element(destination, value)


def is_transposing(sample: Expr, row: Symbol, column: Symbol) -> bool:
    """Whether more of the loads are contiguous down a column than along a row."""
    parts = list(scalar.walk(sample))
    strides = [[stride_if_not_broadcast(part, i) for i in (row, column)] for part in parts if isinstance(part, Load)]
    down, along = (sum(pair[side] == 1 for pair in strides if 0 not in pair) for side in (0, 1))
    return down > along and not any(isinstance(part, Reduce) for part in parts)


def load_strides(value: Expr, symbol: Symbol) -> set[Dim | None]:
    """Of all its loads. None stands for uneven ones, such as those at positions that are looked up for each step."""
    parts = list(scalar.walk(value))
    looked_up = {part.symbol for part in parts if isinstance(part, Lookup) and symbol in part.position.symbols}
    loads = (part for part in parts if isinstance(part, Load))
    return {stride_if_not_broadcast(load, symbol) if looked_up.isdisjoint(load.symbols) else None for load in loads}


def stride_if_not_broadcast(load: Load, symbol: Symbol) -> Dim | None:
    """Its stride, without the factors of 0 or 1 that a broadcast between unknown sizes chooses at run time."""
    if (stride := load.stride(symbol)) is None:
        return None
    terms = dims.terms(stride).items()
    return sum(factor * dims.product(atom for atom in atoms if atom.bounds != (0, 1)) for atoms, factor in terms)


def _size(symbol: Symbol) -> Dim:
    assert symbol.limit is not None
    return symbol.limit


def _sizes(symbols: Sequence[Symbol]) -> Shape:
    return tuple(map(_size, symbols))


def is_even(dim: Dim, outer: Symbol, inner: Symbol) -> bool:
    """Whether an index steps over two axes as if they were one."""
    stride = dims.stride_of(dim, inner)
    return stride is not None and dims.stride_of(dim, outer) == stride * _size(inner)


def divisions_in(dim: Dim) -> Iterator[Apply]:
    for atom in (atom for monomial in dims.terms(dim) for atom in monomial if isinstance(atom, Apply)):
        for arg in atom.args:
            yield from divisions_in(arg)
        if atom.function in ("floordiv", "mod"):
            yield atom


def _split(factors: list[Symbol], indices: Iterable[Dim]) -> bool:
    """Splits one of an axis's factors in two, if an index divides it evenly. Returns whether it did."""
    divisions = sorted({division for dim in indices for division in divisions_in(dim)}, key=lambda atom: atom.key)
    for place, symbol in enumerate(factors):
        for dividend, divisor in (division.args for division in divisions):
            stride = dims.stride_of(dividend, symbol)
            if stride in (None, 0) or divisor % stride != 0:
                continue
            size, inner = _size(symbol), divisor // stride
            if dims.lower(inner) >= 0 and inner not in (0, 1, size) and size % inner == 0:
                factors[place : place + 1] = Symbol("i", size // inner), Symbol("i", inner)
                return True
    return False
