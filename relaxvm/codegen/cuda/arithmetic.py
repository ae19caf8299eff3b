"""Each scalar operation and constant in CUDA C. Nothing here is undefined behaviour, and nothing is fast-math."""

from __future__ import annotations

import numpy as np

from relaxvm import dtypes
from relaxvm.ir.scalar import Op

_INFIX = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}
_ANY_TYPE = {
    "where": "{} ? {} : {}",
    "equal": "{} == {}",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "nearest": "(int32)rintf({})",
    "dot_uint8": "dp4a_unsigned({}, {}, {})",
    "dot_int8": "dp4a_signed({}, {}, {})",
}
_LOGICAL = {"and": "{} && {}", "or": "{} || {}", "not": "!{}"}
_UNSIGNED = {"and": "{} & {}", "or": "{} | {}", "xor": "{} ^ {}", "not": "~{}", "shift_left": "{} << {}"}
_UNSIGNED |= {"negative": "0 - {}"} | {name: f"{{}} {symbol} {{}}" for name, symbol in _INFIX.items()}
_LIBRARY_NAMES = {"abs": "fabs", "power": "pow"}


def memory_type(dtype: str) -> str:
    """Any byte but zero is true."""
    return "uint8" if dtype == "bool" else dtype


def constant(dtype: str, value: float) -> str:
    if dtype == "bool":
        return "true" if value else "false"
    if dtype in dtypes.INTEGERS:
        return f"({dtype}){int(value)}" if abs(value) < 2**31 else f"({dtype}){int(value) % 2**64}ULL"
    with np.errstate(over="ignore"):
        number = np.dtype(dtype).type(value)
    if not np.isfinite(number):
        return f"({dtype})__uint_as_float({np.float32(number).view(np.uint32):#x}U)"
    text = str(number) + "f" * (dtype == "float32")
    return f"({text})" if text.startswith("-") else text


def has_instruction(op: Op) -> bool:
    """Whether the prelude does better than the expansion that other targets use."""
    return op.name in ("maximum", "minimum") and op.dtype == "float32"


def spell(op: Op, args: list[str]) -> str:
    """`args` are names or constants, so they need no parentheses."""
    name, dtype = op.name, op.args[-1].dtype
    if name in _ANY_TYPE:
        return _ANY_TYPE[name].format(*args)
    if name == "cast":
        return _convert(args[0], dtype, op.dtype)
    if name == "reinterpret":
        return f"reinterpret<{op.dtype}, {dtype}>({args[0]})"
    if dtype == "bool":
        return _LOGICAL[name].format(*args)
    if name == "shift_right":
        return f"({dtype})({args[0]} >> {args[1]})"
    if dtype in dtypes.FLOATS:
        if name in _INFIX:
            return f" {_INFIX[name]} ".join(args)
        if name == "negative":
            return f"-{args[0]}"
        return f"{_LIBRARY_NAMES.get(name, name)}{'f' * (dtype == 'float32')}({', '.join(args)})"
    if name in ("divide", "fmod"):
        return f"{'divide' if name == 'divide' else 'remainder_of'}<{dtype}>({', '.join(args)})"
    # Unsigned arithmetic wraps around, as NumPy's integers do.
    unsigned = [f"({'uint64' if dtypes.ITEM_SIZE[dtype] == 8 else 'uint32'}){arg}" for arg in args]
    return f"({dtype})({_UNSIGNED[name].format(*unsigned)})"


def _convert(value: str, source: str, dtype: str) -> str:
    if "float16" in (source, dtype):
        return f"{'widen' if source == 'float16' else 'narrow'}({value})"
    if source in dtypes.FLOATS and dtype in dtypes.INTEGERS:
        return f"saturate({value}, {', '.join(constant(dtype, limit) for limit in dtypes.limits(dtype))})"
    return f"({dtype}){value}"
