"""Index arithmetic and memory access in LLVM."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce

from llvmlite import ir

from relaxvm import dtypes
from relaxvm.codegen.llvm.values import (
    I8,
    I64,
    POINTER,
    VOID,
    Builder,
    LLVMValue,
    int64,
    memory_type,
    register_type,
    widened,
    width_of,
)
from relaxvm.codegen.tir import Buffer, Lane, Load
from relaxvm.ir import dims
from relaxvm.ir.dims import Apply, Dim, Monomial, Symbol


class Indices:
    """Evaluates dimensions, remembering each result for as long as its block dominates what follows."""

    def __init__(self, builder: Builder, pointers: dict[Buffer, LLVMValue]) -> None:
        self.builder = builder
        self.pointers = pointers
        self.known: ChainMap[object, LLVMValue] = ChainMap()

    @contextmanager
    def scope(self) -> Iterator[None]:
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents

    def value(self, dim: Dim) -> LLVMValue:
        if isinstance(dim, int):
            return int64(dim)
        if isinstance(dim, Lane):
            return ir.Constant(ir.VectorType(I64, dim.width), list(range(dim.width)))
        if dim not in self.known:
            assert not isinstance(dim, Symbol), f"the symbol {dim} is not bound"
            if isinstance(dim, Apply):
                self.known[dim] = self._apply(dim)
            else:
                self.known[dim] = reduce(self._add, (self._term(*term) for term in _outermost_first(dim)))
        return self.known[dim]

    def varying(self, symbols: frozenset[Symbol]) -> list[Symbol]:
        """Those that differ from lane to lane."""
        return [s for s in symbols if isinstance(s, Lane) or (s in self.known and width_of(self.known[s]))]

    def width(self, symbols: frozenset[Symbol]) -> int | None:
        return next((width_of(self.value(symbol)) for symbol in self.varying(symbols)), None)

    def compare(self, relation: str, a: LLVMValue, b: LLVMValue) -> LLVMValue:
        return self.builder.icmp_signed(relation, *self.builder.alike(a, b))

    def address(self, buffer: Buffer, offset: Dim) -> LLVMValue:
        """Adds the terms from the outermost loop's inward, so that LLVM can hoist each partial sum."""
        pointer = self.pointers[buffer]
        for term in _outermost_first(offset):
            if (pointer, term) not in self.known:
                self.known[pointer, term] = self.builder.offset(pointer, self._term(*term), memory_type(buffer.dtype))
            pointer = self.known[pointer, term]
        return pointer

    def load(self, location: Load, mask: LLVMValue | None) -> LLVMValue:
        builder, size = self.builder, dtypes.ITEM_SIZE[location.dtype]
        pointer, width = self._locate(location)
        type = widened(memory_type(location.dtype), width)
        if width is None or (mask is None and width_of(pointer) is None):
            value = builder.load(pointer, typ=type, align=size)
        else:
            name = "masked.gather" if width_of(pointer) else "masked.load"
            args = pointer, self._or_all(mask, width), ir.Constant(type, None)
            value = builder.intrinsic(name, *args, result=type, overloads=[type, pointer.type])
        return builder.icmp_unsigned("!=", value, ir.Constant(type, None)) if location.dtype == "bool" else value

    def store(self, location: Load, value: LLVMValue, mask: LLVMValue | None) -> None:
        builder = self.builder
        pointer, width = self._locate(location)
        value = builder.splat(value, width)
        if location.dtype == "bool":
            value = builder.zext(value, widened(I8, width))
        if width is None or (mask is None and width_of(pointer) is None):
            builder.store(value, pointer, align=dtypes.ITEM_SIZE[location.dtype])
        else:
            name = "masked.scatter" if width_of(pointer) else "masked.store"
            builder.intrinsic(
                name, value, pointer, self._or_all(mask, width), result=VOID, overloads=[value.type, pointer.type]
            )

    def _or_all(self, mask: LLVMValue | None, width: int) -> LLVMValue:
        return self.builder.splat(mask or ir.Constant(register_type("bool"), 1), width)

    def _locate(self, location: Load) -> tuple[LLVMValue, int | None]:
        """A pointer to adjacent elements, or a vector of pointers, and the number of elements."""
        offset, varying = location.offset, self.varying(location.symbols)
        if not varying:
            return self.address(location.buffer, offset), None
        width = self.width(location.symbols)
        if len(varying) == 1 and isinstance(varying[0], Lane) and dims.stride_of(offset, varying[0]) == 1:
            return self.address(location.buffer, offset - varying[0]), width
        pointers = self.builder.offset(self.pointers[location.buffer], self.value(offset), memory_type(location.dtype))
        assert pointers.type == widened(POINTER, width)
        return pointers, width

    def _add(self, a: LLVMValue, b: LLVMValue) -> LLVMValue:
        return self.builder.add(*self.builder.alike(a, b))

    def _term(self, monomial: Monomial, factor: int) -> LLVMValue:
        if (monomial, factor) not in self.known:
            factors = [*map(self.value, monomial), *[int64(factor)] * (factor != 1 or not monomial)]
            self.known[monomial, factor] = reduce(lambda a, b: self.builder.mul(*self.builder.alike(a, b)), factors)
        return self.known[monomial, factor]

    def _apply(self, dim: Apply) -> LLVMValue:
        builder = self.builder
        zero, one, *args = builder.alike(int64(0), int64(1), *map(self.value, dim.args))
        if dim.function == "broadcast":
            return reduce(lambda a, b: builder.select(builder.icmp_signed("==", a, one), b, a), args)
        if dim.function in ("min", "max"):
            return builder.intrinsic("s" + dim.function, *args)
        a, b = args
        if not isinstance(dim.args[1], int):
            b = builder.intrinsic("smax", b, one)  # sizes may be zero, and nothing may trap
        if dims.lower(dim.args[0]) >= 0:
            return builder.udiv(a, b) if dim.function == "floordiv" else builder.urem(a, b)
        # Flipping a negative dividend's bits, and then the quotient's, rounds down.
        flip = builder.sext(builder.icmp_signed("<", a, zero), a.type)
        quotient = builder.xor(builder.udiv(builder.xor(a, flip), b), flip)
        return quotient if dim.function == "floordiv" else builder.sub(a, builder.mul(quotient, b))


def _outermost_first(dim: Dim) -> list[tuple[Monomial, int]]:
    """Inner loops' symbols are made later. The constant comes last, to be folded into the instruction."""

    def depth(term: tuple[Monomial, int]) -> float:
        return max((symbol.order for symbol in dims.symbols_of(term[0])), default=float("inf"))

    return sorted(dims.terms(dim).items(), key=depth)
