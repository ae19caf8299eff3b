"""What a template is free to choose. A user or a tuning database may choose for it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from relaxvm.errors import Error
from relaxvm.ir.graph import Node

T = TypeVar("T", int, str)


class Tuned(dict[str, Any]):
    """A node's config that came from a tuning database, not from the user."""


def forced(node: Node | None) -> Mapping[str, Any]:
    return (node and node.config) or {}


class Settings:
    """Notes each choice made for one kernel, and the values worth trying instead, which are the tuner's space."""

    def __init__(self, node: Node | None) -> None:
        self._node = node
        self.chosen: dict[str, Any] = {}
        self.options: dict[str, list[Any]] = {}

    def pick(self, name: str, default: T, allowed: Sequence[T], promising: Sequence[T] | None = None) -> T:
        value: T = forced(self._node).get(name, default)
        if name in forced(self._node) and (type(value) is not type(default) or value not in allowed):
            values = f"{allowed[0]} to {allowed[-1]}" if isinstance(allowed, range) else ", ".join(map(str, allowed))
            raise self._error(f"{name} must be one of {values}, not {value!r}")
        self.chosen[name] = value
        self.options[name] = sorted({value, default, *(allowed if promising is None else promising)})
        return value

    def pick_size(self, name: str, default: int, most: int) -> int:
        """A block's size, which may be tried from a quarter of its default to four times it."""
        scaled = (round(default * 2 ** (power / 2)) for power in range(-4, 5))
        return self.pick(name, default, range(1, 2**20 + 1), [min(max(size, 1), max(most, 1)) for size in scaled])

    def check_honoured(self, template: str) -> None:
        actual = {"template": template, **self.chosen}
        for name, value in forced(self._node).items():
            if name not in actual:
                raise self._error(f"the template '{template}' has no '{name}'; it has {', '.join(actual)}")
            if actual[name] != value:
                raise self._error(f"its {name} cannot be {value!r}; it is {actual[name]!r}")

    def _error(self, fault: str) -> Error:
        assert self._node is not None
        label = self._node.sources[0] if self._node.sources else self._node.op.name
        return Error(f"cannot force the config of {label}: {fault}")
