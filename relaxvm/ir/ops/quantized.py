"""Conversions between floats and the integers that stand for them: `real = (integer - zero_point) * scale`."""

from __future__ import annotations

from typing import Any

from relaxvm import dtypes
from relaxvm.errors import Error, format_shape
from relaxvm.ir import dims, scalar
from relaxvm.ir.axes import replaced
from relaxvm.ir.builder import emit
from relaxvm.ir.graph import Value
from relaxvm.ir.opcodes import Opcode
from relaxvm.ir.ops.elementwise import cast
from relaxvm.ir.primitive import Kind, Primitive, Site, Typing, common_dtype
from relaxvm.ir.scalar import Const, Expr, Op, Reader
from relaxvm.ir.types import TensorType

_NARROW, _REAL = (*dtypes.BYTES, "int16", "uint16"), (*dtypes.HALVES, "float32")


def _check_parameters(typing: Typing, x: TensorType, *parameters: TensorType) -> None:
    for item in parameters:
        if item.rank > x.rank:
            raise Error(f"a scale or a zero point of shape {format_shape(item.shape)} does not fit {x}")
        for size, full in zip(item.shape[::-1], x.shape[::-1], strict=False):
            typing.broadcasts(size, full, "a scale or a zero point of shape {} does not fit {}", item.shape, x.shape)


def _elements(site: Site, *operands: Reader) -> list[Expr]:
    return [operand.broadcast(site.index, site.type.shape) for operand in operands]


def _converted(value: Expr, dtype: str) -> Expr:
    return Const(dtype, value.value) if isinstance(value, Const) else scalar.cast(value, dtype)


def _is(value: Expr, number: int) -> bool:
    return isinstance(value, Const) and value.value == number


def _infer_quantize(typing: Typing, x: TensorType, scale: TensorType, zero_point: TensorType) -> TensorType:
    common_dtype("quantization", [x, scale], _REAL)
    _check_parameters(typing, x, scale, zero_point)
    return TensorType(common_dtype("quantization", [zero_point], _NARROW), x.shape)


def _define_quantize(site: Site, *operands: Reader) -> Expr:
    """Ties go to the even number before the zero point is added. NaN becomes the least integer."""
    x, scale, zero_point = _elements(site, *operands)
    ratio = x if _is(scale, 1) else scalar.cast(scalar.cast(x / scale, operands[0].dtype), "float32")
    low, high = (limit - _converted(zero_point, "float32") for limit in dtypes.limits(site.type.dtype))
    above = scalar.where(low < ratio, ratio, low)
    nearest = scalar.apply(Opcode.ROUND_TO_INT32, scalar.where(above < high, above, high))
    return scalar.cast(nearest + _converted(zero_point, "int32"), site.type.dtype)


def _infer_dequantize(typing: Typing, x: TensorType, scale: TensorType, zero_point: TensorType) -> TensorType:
    common_dtype("dequantization", [x, zero_point], (*_NARROW, "int32"))
    _check_parameters(typing, x, scale, zero_point)
    return TensorType(common_dtype("a scale", [scale], _REAL), x.shape)


def _unnarrowed(x: Expr) -> Expr:
    """As int32. What was quantized in the same kernel is in range, so it need not be narrowed first."""
    match x:
        case Op(opcode=Opcode.CAST, args=(Op(opcode=Opcode.ADD, args=(Op(opcode=Opcode.ROUND_TO_INT32), _)) as wide,)):
            return wide
    return scalar.cast(x, "int32")


def _define_dequantize(site: Site, *operands: Reader) -> Expr:
    x, scale, zero_point = _elements(site, *operands)
    centred = _unnarrowed(x) - _converted(zero_point, "int32")
    return scalar.cast(centred, "float32") * scale


QUANTIZE = Primitive("quantize", Kind.ELEMENTWISE, _infer_quantize, _define_quantize)
DEQUANTIZE = Primitive("dequantize", Kind.ELEMENTWISE, _infer_dequantize, _define_dequantize)


def quantize(x: Value, scale: Value, zero_point: Value) -> Value:
    return emit(QUANTIZE, x, scale, zero_point)


def dequantize(x: Value, scale: Value, zero_point: Value) -> Value:
    return emit(DEQUANTIZE, x, scale, zero_point)


def _infer_blocks(
    typing: Typing, codes: TensorType, *parameters: TensorType, axis: int, block: int, dtype: str, **_: Any
) -> TensorType:
    common_dtype("dequantization", [codes], dtypes.BYTES)
    needed = replaced(codes.shape, axis, dims.ceildiv(codes.shape[axis], block))
    for item in (item for item in parameters if item.rank):
        details = "scales or zero points of shape {} do not fit {} blocks", item.shape, needed
        typing.equal(item.rank, len(needed), *details)
        for size, wanted in zip(item.shape, needed, strict=True):
            typing.equal(size, wanted, *details)
    return TensorType(dtype, codes.shape)


def _define_blocks(
    site: Site, codes: Reader, scales: Reader, zeros: Reader, *, axis: int, block: int, **attrs: Any
) -> Expr:
    at = replaced(site.index, axis, site.index[axis] // block)
    weight = (scalar.cast(codes[site.index], "float32") - zeros[at[: len(zeros.shape)]]) * scales[
        at[: len(scales.shape)]
    ]
    return scalar.cast(scalar.cast(weight, attrs["dtype"]), dtypes.compute_type(attrs["dtype"]))


# `(codes - zero_points) * scales`, where `block` codes along `axis` share one float32 of each; a scalar serves all.
# With `allows_int8`, a product with these weights may round its other operand to 8 bits, in blocks as long.
DEQUANTIZE_BLOCKS = Primitive("dequantize_blocks", Kind.ANCHOR, _infer_blocks, _define_blocks)


def dequantize_blocks(
    codes: Value, scales: Value, zero_points: Value, *, axis: int, block: int, dtype: str, allows_int8: bool = False
) -> Value:
    parameters = (cast(item, "float32") for item in (scales, zero_points))
    return emit(DEQUANTIZE_BLOCKS, codes, *parameters, axis=axis, block=block, dtype=dtype, allows_int8=allows_int8)
