"""Dot products within 32-bit words, by the target's own instructions."""

from __future__ import annotations

from llvmlite import ir

from relaxvm import dtypes
from relaxvm.codegen.cpu.dot_instructions import Form
from relaxvm.codegen.cpu.isa import Cpu
from relaxvm.codegen.cpu.llvm import bfloat16
from relaxvm.codegen.cpu.llvm.values import I8, I32, Builder, LLVMValue, constant, widened, width_of

_I16 = ir.IntType(16)


def widen_pair(builder: Builder, pairs: LLVMValue) -> LLVMValue:
    """Sign-extends each pair of int8 to a pair of int16."""
    count = 2 * (width_of(pairs) or 1)
    halves = builder.sext(builder.bitcast(pairs, widened(I8, count)), widened(_I16, count))
    return builder.bitcast(halves, widened(I32, width_of(pairs)))


def dot(builder: Builder, cpu: Cpu, dtype: str, left: LLVMValue, right: LLVMValue, total: LLVMValue) -> LLVMValue:
    """`left` holds elements of `dtype`, and `right` signed ones as wide."""
    if dtype == "bfloat16":
        return bfloat16.dot(builder, cpu, left, right, total)
    lanes, bits = width_of(total) or 1, 8 * dtypes.ITEM_SIZE[dtype]
    operands = [builder.bitcast(word, widened(ir.IntType(bits), lanes * 32 // bits)) for word in (left, right)]
    native = cpu.native_dot(dtype)
    if native is None or native.lanes != lanes or (native.feature and cpu.emulates_extensions):
        return _portable_dot(builder, dtype, operands[0], operands[1], total)
    if native.form is Form.ACCUMULATES:
        return builder.external(native.intrinsic, total.type, [total, *operands])
    if native.form is Form.SUMS_TO_INT32:
        return _accumulated(builder, total, builder.external(native.intrinsic, total.type, operands))
    halves = builder.external(native.intrinsic, widened(_I16, 2 * lanes), operands)
    return dot(builder, cpu, "int16", halves, builder.splat(constant("int16", 1), 2 * lanes), total)


def half_dot(builder: Builder, cpu: Cpu, dtype: str, left: LLVMValue, right: LLVMValue, total: LLVMValue) -> LLVMValue:
    native = cpu.native_dot(dtype)
    assert native is not None and native.form is Form.SUMS_TO_INT16
    operands, halves = (
        [builder.bitcast(word, widened(I8, 4 * native.lanes)) for word in (left, right)],
        widened(_I16, 2 * native.lanes),
    )
    sums = _accumulated(builder, builder.bitcast(total, halves), builder.external(native.intrinsic, halves, operands))
    return builder.bitcast(sums, total.type)


def _accumulated(builder: Builder, total: LLVMValue, term: LLVMValue) -> LLVMValue:
    """LLVM would make a tree of an unrolled loop's additions, whose partial sums do not fit the registers."""
    return builder.opaque_vector(builder.add(total, term))


def _portable_dot(builder: Builder, dtype: str, left: LLVMValue, right: LLVMValue, total: LLVMValue) -> LLVMValue:
    """The reference definition of every such instruction for integers."""
    wide = widened(I32, width_of(left))
    extend = builder.zext if dtype in dtypes.UNSIGNED else builder.sext
    terms = builder.mul(extend(left, wide), builder.sext(right, wide))
    while (count := width_of(terms) or 1) > (width_of(total) or 1):
        terms = builder.add(*(builder.permute(terms, terms, range(at, count, 2)) for at in (0, 1)))
    return builder.add(total, builder.bitcast(terms, total.type))
