"""The types of graph values."""

from __future__ import annotations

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
