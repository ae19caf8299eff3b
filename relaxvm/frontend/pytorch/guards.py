"""What PyTorch assumed of the inputs' sizes while tracing, as run-time checks. The translation to ONNX drops it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from relaxvm.ir import dims
from relaxvm.ir.builder import checking, collecting
from relaxvm.ir.dims import Dim
from relaxvm.ir.graph import Function

OTHER_SIZES = "the program was exported for other sizes"


def _differs(a: Dim, b: Dim) -> Dim:
    return dims.is_less(a, b) + dims.is_less(b, a)


# By the name of SymPy's class. A condition is 1 where it holds, and otherwise 0.
_FUNCTIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), dims.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), dims.mod),
    **dict.fromkeys(("Min", "And"), dims.minimum),
    **dict.fromkeys(("Max", "Or"), dims.maximum),
    "Equality": lambda a, b: 1 - _differs(a, b),
    "Unequality": _differs,
    "StrictLessThan": dims.is_less,
    "LessThan": lambda a, b: dims.is_less(a, b + 1),
    "StrictGreaterThan": lambda a, b: dims.is_less(b, a),
    "GreaterThan": lambda a, b: dims.is_less(b, a + 1),
}


def add_guards(function: Function, examples: Sequence[Any]) -> None:
    """`examples` are the inputs as PyTorch traced them."""
    axes = [
        (traced.node, size)
        for param, example in zip(function.body.params, examples, strict=True)
        for traced, size in zip(getattr(example, "shape", ()), param.shape, strict=False)
        if not isinstance(traced, int)
    ]
    if not axes:
        return
    sizes = _solved([(traced.expr, size) for traced, size in axes])
    with collecting() as nodes, checking() as check:
        for traced, size in axes:
            with suppress(KeyError):
                needed = _as_dim(traced.expr, sizes)
                check.equal(size, needed, f"{OTHER_SIZES}: an axis of {{}} must be {{}}", size, needed)
        for condition in _conditions(axes[0][0].shape_env, sizes):
            with suppress(KeyError):  # it is about data, or floats
                holds = _as_dim(condition, sizes)
                named = {symbol: type(symbol)(str(sizes[symbol])) for symbol in condition.free_symbols}
                text = str(condition.xreplace(named)).replace("{", "{{").replace("}", "}}")
                check.at_most(1, holds, f"{OTHER_SIZES}: it needs {text}")
    function.body.nodes[:0] = nodes


def _solved(axes: Sequence[tuple[Any, Dim]]) -> dict[Any, Dim]:
    """Each symbol's value, from an axis that is that symbol, or else a multiple of it plus a constant."""
    sizes: dict[Any, Dim] = {}
    for expr, size in sorted(axes, key=lambda axis: not axis[0].is_Symbol):
        offset, term = expr.as_coeff_Add()
        factor, symbol = term.as_coeff_Mul()
        if symbol.is_Symbol:
            sizes.setdefault(symbol, (size - int(offset)) // int(factor))
    return sizes


def _conditions(environment: Any, symbols: Mapping[Any, Dim]) -> Iterator[Any]:
    for symbol in symbols:
        bounds = environment.var_to_range[symbol]
        if bounds.lower.is_Integer and bounds.lower > 2:  # PyTorch takes every size for at least 2, and lets 0 and 1 in
            yield symbol >= bounds.lower
        if bounds.upper.is_Integer:
            yield symbol <= bounds.upper
    deferred = (item for items in environment.deferred_runtime_asserts.values() for item in items)
    yield from dict.fromkeys(environment.replace(item.expr) for item in (*environment.guards, *deferred))


def _as_dim(expr: Any, sizes: Mapping[Any, Dim]) -> Dim:
    if expr.is_Integer:
        return int(expr)
    if expr.is_Symbol:
        return sizes[expr]
    name, args = type(expr).__name__, [_as_dim(arg, sizes) for arg in expr.args]
    if name == "Not":
        return 1 - args[0]
    if name in ("Pow", "PowByNatural") and isinstance(args[1], int) and args[1] >= 0:
        return dims.product([args[0]] * args[1])
    return functools.reduce(_FUNCTIONS[name], args)
