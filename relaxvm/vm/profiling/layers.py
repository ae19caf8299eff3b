"""Time by the model's own hierarchy, as its nodes' names spell it: `/encoder/layer.3/attention` or `layer3.0.conv1`."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from relaxvm.errors import Source
from relaxvm.vm.profiling import metrics
from relaxvm.vm.profiling.metrics import Row

Path = tuple[str, ...]

_DEEPEST = 32
_PRODUCTS = re.compile("Conv|MatMul|Gemm|Attention|LSTM|GRU|RNN")


def _path_of(name: str) -> Path:
    """A name with slashes ends with its operator. In one with dots, a number stays with the word before it."""
    if "/" in name:
        parts = [*filter(None, name.split("/"))]
        return tuple(parts[:-1] or parts)
    return tuple(re.findall(r"[^.]+(?:\.\d+(?![^.]))*", name))


def _shared_path(names: Iterable[str]) -> Path:
    """The innermost layer that holds most of them. A kernel often takes in a few nodes from outside its own layer."""
    paths, found = [*dict.fromkeys(map(_path_of, names))], Path()
    paths = [path for path in paths if len(path) > 1] or paths
    while (votes := Counter(path[len(found)] for path in paths if len(path) > len(found))) and len(found) < _DEEPEST:
        ((part, count),) = votes.most_common(1)
        if 2 * count <= len(paths) and found:
            break
        found = (*found, part)
        paths = [path for path in paths if path[: len(found)] == found]
    return found


def layer_name(nodes: Sequence[Source], known: Mapping[str, str]) -> str:
    """Of a call. A product decides it, rather than the nodes around it. `known` is `DebugInfo.layers`."""
    deciding = [node for node in nodes if _PRODUCTS.search(node.op_type)] or nodes
    return "/".join(_shared_path(known.get(node.name, node.name) for node in deciding))


def layer_of(call: Row) -> Path:
    if metrics.is_builtin(call):
        return ("(the VM)",)
    if call.get(metrics.LAYER):
        return tuple(str(call[metrics.LAYER]).split("/")[:_DEEPEST])
    return _shared_path(metrics.nodes_of(call)) or (str(call.get(metrics.NAME, "")),)


@dataclass
class Layer:
    name: str
    microseconds: float = 0
    calls: list[int] = field(default_factory=list)  # their positions, with those of the layers inside it
    children: dict[str, Layer] = field(default_factory=dict)  # in the order of their first calls


def hierarchy(calls: Sequence[Row]) -> Layer:
    root = Layer("Total")
    for position, call in enumerate(calls):
        layers = [root]
        for part in layer_of(call):
            layers.append(layers[-1].children.setdefault(part, Layer(part)))
        for layer in layers:
            layer.microseconds += metrics.duration(call)
            layer.calls.append(position)
    for child in root.children.values():
        _join_only_children(child)
    return root


def _join_only_children(layer: Layer) -> None:
    while len(layer.children) == 1 and (only := next(iter(layer.children.values()))).calls == layer.calls:
        layer.name, layer.children = f"{layer.name}/{only.name}", only.children
    for child in layer.children.values():
        _join_only_children(child)
