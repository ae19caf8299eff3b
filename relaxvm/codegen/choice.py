"""The template and the config that a kernel gets, and a user's say in them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from relaxvm.codegen.workload import Workload
from relaxvm.errors import Error
from relaxvm.ir.graph import Node

GENERIC = "generic"  # evaluates each element by its definition, so it suits every kernel


class Choice(NamedTuple):
    template: str
    emit: Callable[[Any, Workload], None]  # takes the target's builder
    config: Mapping[str, int] = {}


def forced(node: Node | None) -> Mapping[str, Any]:
    return (node and node.config) or {}


def setting(node: Node, name: str, default: int, allowed: Collection[int]) -> int:
    value = forced(node).get(name, default)
    if name in forced(node) and (type(value) is not int or value not in allowed):
        raise Error(f"{_label(node)}: {name} must be one of {', '.join(map(str, allowed))}, not {value!r}")
    return int(value)


def check_honoured(choice: Choice, node: Node) -> None:
    actual = {"template": choice.template, **choice.config}
    for name, value in forced(node).items():
        if name not in actual:
            raise Error(f"{_label(node)}: the template '{choice.template}' has no '{name}'; it has {', '.join(actual)}")
        if actual[name] != value:
            raise Error(f"{_label(node)}: its {name} cannot be {value!r}; it is {actual[name]!r}")


def _label(node: Node) -> str:
    return f"cannot force the config of {node.sources[0] if node.sources else node.op.name}"
