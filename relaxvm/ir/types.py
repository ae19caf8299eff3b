"""The types of graph values."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import TypeAlias

from relaxvm import dtypes
from relaxvm.errors import format_shape
from relaxvm.ir import dims
from relaxvm.ir.dims import Dim, Shape, Symbol, Symbolic

Type: TypeAlias = "TensorType | TupleType | ClosureType"


@dataclass(frozen=True)
class TensorType:
    dtype: str
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    @property
    def nbytes(self) -> Dim:
        return self.size * dtypes.ITEM_SIZE[self.dtype]

    def __str__(self) -> str:
        return self.dtype + format_shape(self.shape)


@dataclass(frozen=True)
class TupleType:
    fields: tuple[Type, ...]

    def __str__(self) -> str:
        return "(" + ", ".join(map(str, self.fields)) + ")"


@dataclass(frozen=True)
class Signature:
    """A function's type. Its symbols are its own: each call binds them anew."""

    params: tuple[TensorType, ...]
    results: tuple[TensorType, ...]

    @staticmethod
    def of(params: Sequence[TensorType], results: Sequence[TensorType]) -> Signature:
        """With symbols renamed in order of appearance, so that functions of the same type compare equal."""
        found = [s for type in (*params, *results) for size in type.shape for s in dims.in_order(symbols_in(size))]
        names = {symbol: _signature_symbol(n, dims.lower(symbol) < 0) for n, symbol in enumerate(dict.fromkeys(found))}

        def renamed(type: TensorType) -> TensorType:
            return TensorType(type.dtype, tuple(dims.substitute(size, names) for size in type.shape))

        return Signature(tuple(map(renamed, params)), tuple(map(renamed, results)))


@functools.cache
def _signature_symbol(number: int, signed: bool) -> Symbol:
    return Symbol(f"d{number}", signed=signed)


@dataclass(frozen=True)
class ClosureType:
    """A function whose first arguments, of the types `bound`, have been given."""

    signature: Signature
    bound: tuple[TensorType, ...]

    def __str__(self) -> str:
        return f"closure{TupleType(self.signature.params[len(self.bound) :])} -> {TupleType(self.signature.results)}"


def symbols_in(item: object) -> frozenset[Symbol]:
    """The free symbols of a type, an attribute, or a tuple of them."""
    if isinstance(item, Symbolic):
        return item.symbols
    if isinstance(item, tuple | list):
        return frozenset().union(*(symbols_in(part) for part in item if not isinstance(part, int)))
    if is_dataclass(item) and not isinstance(item, Signature):
        return symbols_in([getattr(item, field.name) for field in fields(item)])
    return frozenset()
