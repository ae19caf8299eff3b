"""The errors raised on purpose, and the words they share."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple


class Error(Exception):
    """The base of every error that relaxvm raises on purpose."""


class TuningWarning(UserWarning):
    """Part of a tuning database could not be used."""


class QuantizationWarning(UserWarning):
    """The calibration data is poor, or the quantized model has lost its accuracy."""


class Source(NamedTuple):
    """A node of the user's model, as errors and reports name it."""

    name: str
    op_type: str

    def __str__(self) -> str:
        return f"node '{self.name}' ({self.op_type})"


@contextmanager
def refusing_deep_recursion() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise Error("the model nests more deeply than Python's recursion limit allows") from None


def format_shape(shape: Iterable[object]) -> str:
    return "[" + ", ".join(str(dim) for dim in shape) + "]"


def printable(text: str) -> str:
    """With line breaks and control characters spelled out, so that a name from a model stays on its line."""
    return text if text.isprintable() else "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
