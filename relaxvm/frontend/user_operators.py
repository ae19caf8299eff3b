"""Users' own converters. They come before ours, and whatever they raise or return is checked."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from relaxvm.errors import Error
from relaxvm.frontend.registry import USER_OPERATORS, C, Converter
from relaxvm.ir.graph import Value


def onnx_op(name: str, domain: str = "", since: int = 1) -> Callable[[C], C]:
    """Registers a function that builds the operator from `relaxvm.ir`, for its domain's opsets from `since` on.

    Its positional parameters are the node's inputs, and its keyword-only ones the attributes.
    """
    if not isinstance(name, str) or not name or "." in name or not isinstance(domain, str):
        raise Error(f"onnx_op takes an operator's type, such as 'Lag', and its domain, not {name!r} and {domain!r}")
    if not isinstance(since, int) or since < 1:
        raise Error(f"since must be an opset's version, not {since!r}")

    def register(converter: C) -> C:
        if not callable(converter):
            raise Error(f"the converter of '{name}' must be a function, not a {type(converter).__name__}")
        USER_OPERATORS[name if domain in ("", "ai.onnx") else f"{domain}.{name}"][since] = _checked(converter)
        return converter

    return register


def _checked(converter: Converter) -> Converter:
    @functools.wraps(converter)
    def convert(*inputs: Any, **attributes: Any) -> Any:
        try:
            returned = converter(*inputs, **attributes)
        except (Error, RecursionError, MemoryError):
            raise
        except Exception as error:  # a user's code may fail in any way
            raise Error(f"its converter raised {type(error).__name__}: {error}") from error
        results = returned if isinstance(returned, tuple | list) else [returned]
        if returned is None or not all(isinstance(result, Value | None) for result in results):
            kinds = ", ".join(type(result).__name__ for result in results)
            raise Error(f"its converter must return values of relaxvm.ir, but returned {kinds}")
        return returned

    signature = inspect.signature(converter)
    with suppress(NameError):  # an annotation that only a type checker can resolve says nothing
        signature = inspect.signature(converter, eval_str=True)
    convert.__signature__ = signature  # type: ignore[attr-defined]
    return convert
