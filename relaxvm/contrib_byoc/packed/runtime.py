"""The table of registered functions, and calls of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from relaxvm import plugins
from relaxvm.errors import Error
from relaxvm.vm.device import Device

_FUNCTIONS: dict[str, Callable[..., Any]] = {}


def register_function(name: str, function: Callable[..., Any]) -> None:
    """For `ir.call_packed(name, …)`. It takes NumPy arrays and returns one, and replaces any earlier of that name."""
    if not isinstance(name, str) or not name:
        raise Error(f"a function's name must be a string that is not empty, not {name!r}")
    if not callable(function):
        raise Error(f"cannot register a {type(function).__name__} as the function '{name}': it is not callable")
    _FUNCTIONS[name] = function


class Runtime:
    def __init__(self, device: Device) -> None:
        pass

    def evaluate(self, name: str, arrays: Sequence[np.ndarray]) -> list[Any]:
        """Arrays are copied both ways, since the function may keep or change them, and the VM reuses its memory."""
        failures = [] if name in _FUNCTIONS else plugins.load_operators()
        if name not in _FUNCTIONS:
            advice = "give it to relaxvm.register_function, or install the package that does"
            raise Error("; ".join([f"the function '{name}' is not registered", advice, *failures]))
        result = _FUNCTIONS[name](*(array.copy() for array in arrays))
        return [np.asarray(result).copy() if hasattr(result, "__array__") else result]
