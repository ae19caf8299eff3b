"""The table of ONNX operators, and the helpers that their converters share.

A converter's positional parameters are the operator's inputs, and its keyword-only parameters are its
attributes. Whatever a node has beyond them is refused, so nothing can go unread; a converter with `**`
passes those on to a function that is as strict. A parameter named `outputs` receives the node's number of
outputs. An operator of another domain goes by `domain.Name`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import onnx

from relaxvm import dtypes
from relaxvm.errors import Error
from relaxvm.ir import ops
from relaxvm.ir.builder import as_value, from_dims
from relaxvm.ir.dims import Dim
from relaxvm.ir.graph import Value

Converter = Callable[..., Any]
C = TypeVar("C", bound=Converter)

OPERATORS: dict[str, dict[int, Converter]] = defaultdict(dict)


def onnx_op(name: str, since: int = 1) -> Callable[[C], C]:
    def register(converter: C) -> C:
        OPERATORS[name][since] = converter
        return converter

    return register


def find_converter(name: str, opset: int) -> Converter | None:
    versions = OPERATORS.get(name, {})
    return versions.get(max((since for since in versions if since <= opset), default=0))


def dtype_of(element_type: int) -> str:
    if element_type not in onnx.helper.get_all_tensor_dtypes():
        raise Error(f"the element type {element_type} is unknown")
    name = onnx.helper.tensor_dtype_to_np_dtype(element_type).name
    return dtypes.check("string" if name == "object" else name)


def is_supported(element_type: int) -> bool:
    try:
        return bool(dtype_of(element_type))
    except Error:
        return False


def widened(x: Value) -> Value:
    """16-bit floats as float32, so that what is computed in several steps is rounded once."""
    return ops.cast(x, "float32") if x.dtype in dtypes.HALVES else x


def real(size: Dim, dtype: str = "float32") -> Value:
    return ops.cast(as_value(size, "int64"), dtype)


def flat(x: Value) -> Value:
    return ops.reshape(x, [x.tensor.size])


def flipped(x: Value, axis: int) -> Value:
    return ops.slice_axis(x, axis, 2**63, -(2**63), -1)


def as_scalar(value: Value) -> Value:
    return ops.reshape(value, ())


def ints(numbers: Sequence[int] | None) -> Any:
    """An old operator's attribute, as the input that took its place."""
    return None if numbers is None else from_dims(numbers, [len(numbers)])


def along_axis(vector: Value, axis: int, rank: int) -> Value:
    """Shaped to broadcast along one axis of a tensor of this rank."""
    return ops.reshape(vector, [vector.tensor.size] + [1] * (rank - axis - 1))


def one_of(what: str, given: Any, choices: dict[Any, Any]) -> Any:
    if given not in choices:
        raise Error(f"{what} {given!r} is not supported; it may be {', '.join(map(repr, choices))}")
    return choices[given]
