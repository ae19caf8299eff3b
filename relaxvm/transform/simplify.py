"""Algebra that is exact, and the re-forming of operators that exporters spell out."""

from __future__ import annotations

import math

from relaxvm import dtypes
from relaxvm.ir import ops
from relaxvm.ir.graph import Node, Region, Value
from relaxvm.ir.patterns import Match, Pattern, Scalar, scalar_constant
from relaxvm.transform.rewrite import Rules, Uses, rewrite


def simplify(body: Region) -> None:
    rewrite(body, _RULES)


def merge_reshapes(node: Node, uses: Uses) -> Value | None:
    (x,) = node.inputs
    if x.type == node.output.type:
        return x
    inner = x.producer(ops.RESHAPE)
    return ops.reshape(inner.inputs[0], node.output.shape) if inner else None


def _drop_factor_of_one(node: Node, uses: Uses) -> Value | None:
    a, b = node.inputs
    return a if scalar_constant(b) == 1 else b if scalar_constant(a) == 1 and node.op is ops.multiply.op else None


def _divide_by_power_of_two(node: Node, uses: Uses) -> Value | None:
    x, divisor = node.inputs
    number = scalar_constant(divisor)
    if x.dtype in dtypes.FLOATS and number and 2**-14 <= number <= 2**14 and math.frexp(number)[0] == 0.5:
        return x * (1 / divisor)
    return None


def _expand_small_power(node: Node, uses: Uses) -> Value | None:
    x, exponent = node.inputs[0], scalar_constant(node.inputs[1])
    return x if exponent == 1 else x * x if exponent == 2 else x * x * x if exponent == 3 else None


_X = Pattern()
_GELUS = [
    arrangement
    for scaled in (_X / math.sqrt(2), _X * math.sqrt(0.5))
    for gate in [Match(ops.erf.op, scaled) + 1]
    for arrangement in (_X * gate * 0.5, _X * 0.5 * gate, _X * (gate * 0.5))
]


def _reform_gelu(node: Node, uses: Uses) -> Value | None:
    found = next(filter(None, (pattern.match(node.output) for pattern in _GELUS)), None)
    return ops.gelu(found[_X]) if found else None


_EPSILON = Scalar()
_MEAN = Match(ops.REDUCE, _X, method="mean")
_CENTRED = _X - _MEAN
_VARIANCE = Match(ops.REDUCE, _CENTRED * _CENTRED, method="mean")
_LAYER_NORM = _CENTRED / Match(ops.sqrt.op, _VARIANCE + _EPSILON)


def _reform_layer_norm(node: Node, uses: Uses) -> Value | None:
    found = _LAYER_NORM.match(node.output)
    if found is None:
        return None
    x, epsilon = found[_X], scalar_constant(found[_EPSILON])
    axes = {mean.attrs["axes"] for part in (_MEAN, _VARIANCE) if (mean := found[part].node)}
    return ops.layer_norm(x, epsilon=epsilon) if axes == {(x.rank - 1,)} and epsilon is not None else None


_RULES: Rules = {
    ops.RESHAPE: [merge_reshapes],
    ops.multiply.op: [_drop_factor_of_one, _reform_gelu],
    ops.divide.op: [_drop_factor_of_one, _divide_by_power_of_two, _reform_layer_norm],
    ops.power.op: [_expand_small_power],
}
