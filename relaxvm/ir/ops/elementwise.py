"""Elementwise primitives. Operands broadcast as in NumPy, and are never promoted to another type."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from relaxvm import dtypes
from relaxvm.dtypes import ALL, FLOATS, NUMBERS, STORED
from relaxvm.errors import Error
from relaxvm.ir import dims, scalar
from relaxvm.ir.builder import as_value, emit, formula_shape
from relaxvm.ir.dims import Dim
from relaxvm.ir.graph import Node, Value
from relaxvm.ir.opcodes import COMPARISONS, Opcode
from relaxvm.ir.primitive import Kind, Precision, Primitive, Site, Typing, common_dtype
from relaxvm.ir.scalar import Expr, Reader
from relaxvm.ir.types import TensorType

_LARGEST_FACTOR = 256  # in float16, a larger one would leave the other operand too little range


class Elementwise:
    """An operator function together with its primitive."""

    def __init__(
        self,
        name: str,
        arity: int,
        allowed: Sequence[str],
        fold: Callable[..., Any] | None = None,
        on_dims: Callable[..., Dim | None] | None = None,
        formula: Callable[..., Expr] | None = None,
        **facts: Any,
    ) -> None:
        """Without a `formula` it is the scalar operation of its name. `facts` are fields of the primitive."""
        compute = formula or partial(scalar.apply, Opcode(name))

        def infer(typing: Typing, *operands: TensorType) -> TensorType:
            if len(operands) != arity:
                raise Error(f"{name} takes {arity} operands, not {len(operands)}")
            dtype = common_dtype(name, operands, allowed)
            shape = typing.broadcast_shapes([operand.shape for operand in operands])
            return TensorType("bool" if name in COMPARISONS else dtype, shape)

        def define(site: Site, *operands: Reader) -> Expr:
            elements = [operand.broadcast(site.index, site.type.shape) for operand in operands]
            return compute(*elements)

        fold_dims = np.frompyfunc(on_dims, arity, 1) if on_dims else None
        self.op = Primitive(name, Kind.ELEMENTWISE, infer, define, fold, fold_dims, **facts)

    def __call__(self, *operands: Any) -> Value:
        return emit(self.op, *_as_values(operands))


def _as_values(operands: Sequence[Any]) -> list[Value]:
    """Python numbers take the type of the tensors beside them."""
    dtype = next((str(item.dtype) for item in operands if isinstance(item, Value | np.ndarray | np.generic)), None)
    return [as_value(operand, dtype) for operand in operands]


def _fold_divide(a: np.ndarray, b: np.ndarray) -> Any:
    return a / b if a.dtype.name in FLOATS else (a - np.fmod(a, b)) // b


def _divide_dims(a: Dim, b: Dim) -> Dim | None:
    if dims.lower(b) < 0:
        return None
    return dims.maximum(a, 0) // b - dims.maximum(-a, 0) // b  # truncates toward zero


def _decide(holds: bool, fails: bool) -> Dim | None:
    return 1 if holds else 0 if fails else None


def _equal_dims(a: Dim, b: Dim) -> Dim | None:
    return _decide(a == b, dims.at_most(a + 1, b) or dims.at_most(b + 1, a))


def _less_dims(a: Dim, b: Dim) -> Dim | None:
    return _decide(dims.at_most(a + 1, b), dims.at_most(b, a))


def _mod_dims(a: Dim, b: Dim) -> Dim | None:
    return a % b if dims.lower(b) > 0 else None


def _floored_mod(a: Expr, b: Expr) -> Expr:
    rest = scalar.apply(Opcode.FMOD, a, b)
    wrong_sign = scalar.where(b < 0, rest > 0, rest < 0)
    rest = scalar.where(wrong_sign, rest + b, rest)
    return scalar.apply(Opcode.COPYSIGN, rest, b) if a.dtype in FLOATS else rest


def _gelu_tanh(x: Expr) -> Expr:
    """Uses (1 + tanh(u)) / 2 = sigmoid(2u)."""
    return x * scalar.apply(Opcode.SIGMOID, (x + x * x * x * 0.044715) * math.sqrt(8 / math.pi))


def _clip(x: Expr, low: Expr, high: Expr) -> Expr:
    return scalar.apply(Opcode.MINIMUM, scalar.apply(Opcode.MAXIMUM, x, low), high)


def _is_mild_product(node: Node) -> bool:
    a, b = node.inputs
    return a is not b and all(item.data is None or largest_finite(item.data) <= _LARGEST_FACTOR for item in (a, b))


def _is_mild_quotient(node: Node) -> bool:
    divisor = node.inputs[1].data
    return divisor is not None and bool(np.all(np.abs(divisor) >= 1 / _LARGEST_FACTOR))


def largest_finite(constant: np.ndarray) -> float:
    return float(np.abs(constant[np.isfinite(constant)]).max(initial=0))


# Facts that several primitives share.
_KEEPS_RANGE: dict[str, Any] = {"precision": Precision.FOLLOWS_INPUTS}
_HOMOGENEOUS: dict[str, Any] = {"is_homogeneous": True, **_KEEPS_RANGE}

add = Elementwise("add", 2, NUMBERS, np.add, operator.add, is_commutative=True, **_HOMOGENEOUS)
subtract = Elementwise("subtract", 2, NUMBERS, np.subtract, operator.sub, **_HOMOGENEOUS)
multiply = Elementwise(
    "multiply",
    2,
    NUMBERS,
    np.multiply,
    operator.mul,
    is_commutative=True,
    stays_in_range=_is_mild_product,
    **_KEEPS_RANGE,
)
# Integer division truncates toward zero, and gives zero for a zero divisor.
divide = Elementwise("divide", 2, NUMBERS, _fold_divide, _divide_dims, stays_in_range=_is_mild_quotient, **_KEEPS_RANGE)
fmod = Elementwise("fmod", 2, NUMBERS, np.fmod)
mod = Elementwise("mod", 2, NUMBERS, np.mod, _mod_dims, _floored_mod)
floor_divide = Elementwise("floor_divide", 2, dtypes.INTEGERS, formula=lambda a, b: (a - _floored_mod(a, b)) / b)
power = Elementwise("power", 2, FLOATS)
maximum = Elementwise("maximum", 2, NUMBERS, np.maximum, dims.maximum, **_HOMOGENEOUS)
minimum = Elementwise("minimum", 2, NUMBERS, np.minimum, dims.minimum, **_HOMOGENEOUS)
clip = Elementwise("clip", 3, NUMBERS, formula=_clip, **_HOMOGENEOUS)

equal = Elementwise("equal", 2, ALL, np.equal, _equal_dims)
less = Elementwise("less", 2, NUMBERS, np.less, _less_dims)
less_equal = Elementwise("less_equal", 2, NUMBERS, np.less_equal, lambda a, b: _less_dims(a, b + 1))
logical_and = Elementwise("and", 2, ["bool"], np.logical_and)
logical_or = Elementwise("or", 2, ["bool"], np.logical_or)
logical_not = Elementwise("not", 1, ["bool"], np.logical_not)

negative = Elementwise("negative", 1, NUMBERS, np.negative, operator.neg, **_KEEPS_RANGE)
absolute = Elementwise("abs", 1, NUMBERS, np.abs, **_KEEPS_RANGE)
floor = Elementwise("floor", 1, FLOATS, np.floor)
ceil = Elementwise("ceil", 1, FLOATS, np.ceil)
rint = Elementwise("rint", 1, FLOATS, np.rint)
sqrt = Elementwise("sqrt", 1, FLOATS, np.sqrt)
exp = Elementwise("exp", 1, FLOATS)
log = Elementwise("log", 1, FLOATS)
log1p = Elementwise("log1p", 1, FLOATS, formula=scalar.log1p)
sin = Elementwise("sin", 1, FLOATS)
cos = Elementwise("cos", 1, FLOATS)
tan, asin, acos, atan, sinh, cosh, asinh, acosh, atanh, expm1 = (
    Elementwise(name, 1, FLOATS)
    for name in ("tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "expm1")
)
tanh = Elementwise("tanh", 1, FLOATS, **_KEEPS_RANGE)
erf = Elementwise("erf", 1, FLOATS, **_KEEPS_RANGE)
gelu = Elementwise("gelu", 1, FLOATS, **_KEEPS_RANGE)
gelu_tanh = Elementwise("gelu_tanh", 1, FLOATS, formula=_gelu_tanh, **_KEEPS_RANGE)
relu = Elementwise("relu", 1, NUMBERS, formula=lambda x: scalar.apply(Opcode.MAXIMUM, x, 0), **_HOMOGENEOUS)
sigmoid = Elementwise("sigmoid", 1, FLOATS, **_KEEPS_RANGE)


def _infer_where(typing: Typing, condition: TensorType, *choices: TensorType) -> TensorType:
    common_dtype("a condition", [condition], ["bool"])
    shape = typing.broadcast_shapes([operand.shape for operand in (condition, *choices)])
    return TensorType(common_dtype("where", choices, STORED), shape)


def _define_where(site: Site, *operands: Reader) -> Expr:
    return scalar.where(*(operand.broadcast(site.index, site.type.shape) for operand in operands))


WHERE = Primitive("where", Kind.ELEMENTWISE, _infer_where, _define_where, np.where, np.where, **_KEEPS_RANGE)


def where(condition: Any, if_true: Any, if_false: Any) -> Value:
    if isinstance(condition, bool) and formula_shape.get() is not None:
        raise Error("the condition is a Python bool; `==` and `!=` do not compare elements, so use ir.equal")
    return emit(WHERE, condition, *_as_values([if_true, if_false]))


def _define_cast(site: Site, x: Reader, *, dtype: str) -> Expr:
    return scalar.cast(scalar.cast(x[site.index], dtype), dtypes.compute_type(dtype))


def _fold_cast(x: np.ndarray, *, dtype: str) -> np.ndarray | None:
    if x.dtype.name in FLOATS and dtype in dtypes.INTEGERS:
        least, greatest = dtypes.limits(dtype)
        if not np.all((x.astype(np.float64) >= least) & (x.astype(np.float64) < greatest)):
            return None  # kernels saturate, and NumPy does not
    return x.astype(dtype)


def _infer_cast(typing: Typing, x: TensorType, *, dtype: str) -> TensorType:
    common_dtype("cast", [x], ALL)
    return TensorType(common_dtype("cast", [TensorType(dtype, ())], ALL), x.shape)


CAST = Primitive(
    "cast",
    Kind.ELEMENTWISE,
    _infer_cast,
    _define_cast,
    _fold_cast,
    lambda x, *, dtype: None if dtype == "bool" else x,
    flops=lambda node: 0,
)


def cast(x: Any, dtype: Any) -> Value:
    """Floats become integers by truncation, saturating at the type's limits; NaN becomes zero."""
    value, name = as_value(x), dtypes.check(dtype)
    return value if value.dtype == name else emit(CAST, value, dtype=name)
