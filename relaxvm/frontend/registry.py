"""The table of converters, by the ONNX operator that each implements.

A converter's positional parameters are the operator's inputs, and its keyword-only parameters are its
attributes. Whatever a node has beyond them is refused, so nothing can go unread; a converter with `**`
passes those on to a function that is as strict. A parameter named `outputs` receives the node's number of
outputs, and one named `has_optional_outputs` whether any but the first has a name. An operator of another
domain goes by `domain.Name`.

An operator needs no schema in the onnx package. Without one, the annotations say what a node may have:
`Value | None` is an optional input, and `int`, `float`, `str`, `Value` and sequences of them are attribute types.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

Converter = Callable[..., Any]
C = TypeVar("C", bound=Converter)

OFFLOAD_ADVICE = "if ONNX Runtime runs the model, offloading to 'onnxruntime' (offload=, --offload) hands it such nodes"

OPERATORS: dict[str, dict[int, Converter | None]] = defaultdict(dict)
USER_OPERATORS: dict[str, dict[int, Converter | None]] = defaultdict(dict)


def onnx_op(name: str, since: int = 1, until: int | None = None) -> Callable[[C], C]:
    """`until` is the first opset at which the converter no longer applies, if no other takes over there."""

    def register(converter: C) -> C:
        OPERATORS[name][since] = converter
        if until is not None:
            OPERATORS[name].setdefault(until, None)
        return converter

    return register


def find_converter(name: str, opset: int) -> Converter | None:
    def newest(versions: dict[int, Converter | None]) -> Converter | None:
        return versions.get(max((since for since in versions if since <= opset), default=0))

    return newest(USER_OPERATORS.get(name, {})) or newest(OPERATORS.get(name, {}))
