"""Loads and stores of scalars and vectors. A vector's elements are gathered only if nothing cheaper will do."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from llvmlite import ir

from relaxvm import dtypes
from relaxvm.codegen.cpu.isa import Cpu
from relaxvm.codegen.cpu.llvm.indices import Indices, unit_of
from relaxvm.codegen.cpu.llvm.values import I1, I8, VOID, LLVMValue, int64, memory_type, widened, width_of
from relaxvm.codegen.tir.nodes import Lane, Load
from relaxvm.ir import dims
from relaxvm.ir.dims import Dim


class _Piece(NamedTuple):
    """Adjacent elements, some of which belong to a vector."""

    start: Dim
    size: int
    places: dict[int, int]  # of those lanes, within the piece


class Memory:
    def __init__(self, indices: Indices, cpu: Cpu) -> None:
        self.indices, self.builder, self.cpu = indices, indices.builder, cpu

    def load(self, location: Load, mask: LLVMValue | None) -> LLVMValue:
        value = self._load(location, mask)
        if location.dtype == "bool":
            return self.builder.icmp_unsigned("!=", value, ir.Constant(value.type, None))
        return value

    def store(self, location: Load, value: LLVMValue, mask: LLVMValue | None, active: Dim | None = None) -> None:
        """With `active`, the number of leading lanes that the mask holds, adjacent elements are stored without it."""
        builder, width = self.builder, self.indices.width(location.symbols)
        value = builder.splat(value, width)
        if location.dtype == "bool":
            value = builder.zext(value, widened(I8, width))
        if self.cpu.has_fast_masked_stores and (pieces := self._pieces(location, is_masked=True)):
            for piece in pieces:
                pointer = self.indices.address(location, piece.start)
                self._store_masked(self._spread(value, piece), pointer, self._spread(self._or_all(mask, width), piece))
            return
        pointer = self._locate(location)
        if width is None or (mask is None and width_of(pointer) is None):
            builder.store(value, pointer, align=_alignment(location))
        elif active is not None and width_of(pointer) is None:
            self._store_leading(value, pointer, active, dtypes.ITEM_SIZE[location.dtype])
        else:
            self._store_masked(value, pointer, self._or_all(mask, width))

    def to_store_whole(self, choice: LLVMValue, dtype: str) -> LLVMValue:
        """LLVM turns the store of a choice between a new vector and the stored one into a masked store."""
        has_slow_masks = self.cpu.has_masked_loads(dtype) and not self.cpu.has_fast_masked_stores
        size = (width_of(choice) or 1) * dtypes.ITEM_SIZE[dtype]
        return self.builder.opaque_vector(choice) if has_slow_masks and size in (16, 32) else choice

    def _load(self, location: Load, mask: LLVMValue | None) -> LLVMValue:
        lane = self._only_lane(location)
        if lane and (switch := _zero_or_one_factor(location, lane)):
            return self._load_or_broadcast(location, mask, lane, switch)
        may_shuffle = mask is None or self.cpu.has_masked_loads(location.dtype)
        if lane and may_shuffle and (pieces := self._pieces(location, is_masked=mask is not None)):
            return self._load_pieces(location, mask, lane.width, pieces)
        return self._read(location, self._locate(location), self.indices.width(location.symbols), mask)

    def _read(self, location: Load, pointer: LLVMValue, width: int | None, mask: LLVMValue | None) -> LLVMValue:
        type = widened(memory_type(location.dtype), width)
        if width is None or (mask is None and width_of(pointer) is None):
            return self.builder.load(pointer, typ=type, align=_alignment(location))
        name = "masked.gather" if width_of(pointer) else "masked.load"
        args = pointer, self._or_all(mask, width), ir.Constant(type, None)
        return self.builder.intrinsic(name, *args, result=type, overloads=[type, pointer.type])

    def _load_or_broadcast(self, location: Load, mask: LLVMValue | None, lane: Lane, switch: Dim) -> LLVMValue:
        """For an axis that may turn out to be broadcast. The branch goes the same way throughout the kernel."""
        builder, stride = self.builder, dims.stride_of(location.offset, lane)
        assert stride is not None
        type, first = widened(memory_type(location.dtype), lane.width), location.offset - lane * stride
        slot, moves = builder.stack_slot(type), self.indices.compare(">", self.indices.value(switch), int64(0))
        for condition, offset in ((moves, first + lane * (stride // switch)), (builder.not_(moves), first)):
            with self.indices.scope(), builder.when(condition):
                builder.store(builder.splat(self._load(replace(location, offset=offset), mask), lane.width), slot)
        return builder.load(slot, typ=type)

    def _load_pieces(self, location: Load, mask: LLVMValue | None, width: int, pieces: list[_Piece]) -> LLVMValue:
        result = None
        for piece in pieces:
            pointer = self.indices.address(location, piece.start)
            loaded = self._read(location, pointer, piece.size, mask and self._spread(mask, piece))
            placed = self.builder.permute(loaded, loaded, [piece.places.get(at, 0) for at in range(width)])
            picks = [at + width * (at in piece.places) for at in range(width)]
            result = placed if result is None else self.builder.permute(result, placed, picks)
        return result

    def _pieces(self, location: Load, is_masked: bool) -> list[_Piece] | None:
        """The few runs of memory that hold a vector, if its lanes lie at small fixed distances other than 0, 1, 2...

        No run reaches beyond the vector's outermost elements.
        """
        lane = self._only_lane(location)
        if lane is None or location.span != 1 or location.stride(lane) == 1:
            return None
        terms = dims.terms(location.offset).items()
        pattern = sum(factor * dims.product(atoms) for atoms, factor in terms if lane in dims.symbols_of(atoms))
        if dims.symbols_of([pattern]) != {lane}:
            return None
        distances = [dims.estimate(pattern, at) for at in range(int(dims.upper(lane)) + 1)]
        if is_masked and len(set(distances)) < len(distances):
            return None
        low, high = min(distances), max(distances)
        size = lane.width if is_masked else min(lane.width, 1 << (high - low + 1).bit_length() - 1)
        places: dict[int, dict[int, int]] = {}
        for at, distance in enumerate(distances):
            start = max(min(distance - (distance - low) % size, high + 1 - size), low)
            places.setdefault(start, {})[at] = distance - start
        if len(places) > self.cpu.longest_shuffled_stride(lane.width):
            return None
        return [_Piece(location.offset - pattern + start, size, own) for start, own in places.items()]

    def _spread(self, vector: LLVMValue, piece: _Piece) -> LLVMValue:
        """Moves lanes to their places in a piece, with zeros between them."""
        lanes = {place: at for at, place in piece.places.items()}
        picks = [lanes.get(place, vector.type.count) for place in range(piece.size)]
        return self.builder.permute(vector, ir.Constant(vector.type, None), picks)

    def _store_masked(self, value: LLVMValue, pointer: LLVMValue, mask: LLVMValue) -> None:
        builder = self.builder
        if isinstance(value.type.element, ir.IntType):
            # LLVM 22 writes too many bytes when it narrows a value for a constant mask of one lane.
            mask = builder.and_(mask, builder.splat(builder.trunc(builder.opaque(int64(1)), I1), width_of(mask)))
        name = "masked.scatter" if width_of(pointer) else "masked.store"
        builder.intrinsic(name, value, pointer, mask, result=VOID, overloads=[value.type, pointer.type])

    def _store_leading(self, value: LLVMValue, pointer: LLVMValue, count: Dim, size: int) -> None:
        """Stores the first `count` lanes without a mask: half a vector, a quarter and so on, by the bits of `count`."""
        builder, half = self.builder, value.type.count // 2
        if dims.upper(count) >= value.type.count:
            with builder.when(builder.icmp_signed("==", self.indices.value(count), int64(value.type.count))):
                builder.store(value, pointer, align=size)
        while half:
            bit = builder.and_(self.indices.value(count), int64(half))
            is_set = builder.icmp_unsigned("!=", bit, int64(0))
            low, high = (builder.permute(value, value, range(at, at + half)) for at in (0, half))
            with builder.when(is_set):
                builder.store(low, pointer, align=size)
            value = builder.select(is_set, high, low)
            pointer = builder.offset(pointer, bit, value.type.element)
            half //= 2

    def _or_all(self, mask: LLVMValue | None, width: int | None) -> LLVMValue:
        return self.builder.splat(mask or ir.Constant(I1, 1), width)

    def _only_lane(self, location: Load) -> Lane | None:
        varying = self.indices.varying(location.symbols)
        return varying[0] if len(varying) == 1 and isinstance(varying[0], Lane) else None

    def _locate(self, location: Load) -> LLVMValue:
        """A pointer to adjacent elements, or a vector of pointers."""
        indices, offset, lane = self.indices, location.offset, self._only_lane(location)
        if not indices.varying(location.symbols):
            return indices.address(location, offset)
        if lane and location.stride(lane) == 1:
            return indices.address(location, offset - lane * location.span)
        return self.builder.offset(indices.pointers[location.buffer], indices.value(offset), unit_of(location))


def _alignment(location: Load) -> int:
    return dtypes.ITEM_SIZE[location.dtype] // location.span


def _zero_or_one_factor(location: Load, lane: Lane) -> Dim | None:
    """A factor of the lanes' stride that is 0 or 1, as the stride of a broadcast between unknown sizes is."""
    monomials = list(dims.terms(dims.stride_of(location.offset, lane) or 0))
    return next((atom for atom in monomials[0] if atom.bounds == (0, 1)), None) if len(monomials) == 1 else None
