"""The errors raised on purpose, and the words they share."""

from collections.abc import Iterable
from typing import NamedTuple


class Error(Exception):
    """The base of every error that relaxvm raises on purpose."""


class Source(NamedTuple):
    """A node of the user's model, as errors and reports name it."""

    name: str
    op_type: str

    def __str__(self) -> str:
        return f"node '{self.name}' ({self.op_type})"


def format_shape(shape: Iterable[object]) -> str:
    return "[" + ", ".join(str(dim) for dim in shape) + "]"
