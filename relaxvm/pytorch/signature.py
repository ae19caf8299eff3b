"""How the arguments and results of a graph from AOTAutograd correspond to those of its executable."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.multiprocessing.reductions import StorageWeakRef


class Signature:
    """The graph takes its weights and its dynamic sizes as arguments too. All of these are positions among them."""

    def __init__(self, graph: torch.fx.Graph, weights: Sequence[int], args: Sequence[Any]) -> None:
        self._params = graph.find_nodes(op="placeholder")
        traced = [node.meta.get("val") for node in self._params]
        self.weights = weights
        self.tensors = [at for at, arg in enumerate(args) if isinstance(arg, torch.Tensor) and at not in weights]
        self.dynamic = {
            at: {axis: size.node.expr for axis, size in enumerate(traced[at].shape) if not isinstance(size, int)}
            for at in self.tensors
        }
        axes = {expr: (at, axis) for at, sizes in self.dynamic.items() for axis, expr in sizes.items()}
        symbols = {at: item.node.expr for at, item in enumerate(traced) if isinstance(item, torch.SymInt)}
        used = {at for at, node in enumerate(self._params) if node.users}
        self.sizes = {at: axes[expr] for at, expr in symbols.items() if expr in axes}
        # Any other integer passes as the length of an empty tensor, so that it too is a dynamic size.
        self.lengths = [at for at in symbols if at in used and at not in self.sizes and args[at] > 1]
        self.fixed = {at: args[at] for at in sorted(used - {*weights, *self.tensors, *self.sizes, *self.lengths})}
        self._output = graph.output_node()
        self.outputs = _computed(self._output, self._params)
        # Later code may view a result, and so relies on its strides. It is computed in the order of its memory.
        self.orders = [_memory_order(node.meta["val"]) for node in self.outputs]

    def inputs(self, args: Sequence[Any]) -> list[torch.Tensor]:
        return [args[at] for at in self.tensors] + [torch.empty(args[at], 0) for at in self.lengths]

    def takes(self, args: Sequence[Any]) -> bool:
        """Whether the arguments that are not tensors suit it. The executable itself checks the sizes."""
        return all(args[at] == value for at, value in self.fixed.items()) and all(args[at] >= 0 for at in self.lengths)

    def results(self, args: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        known = dict(zip(self._params, args, strict=True))
        for node, output, order in zip(self.outputs, outputs, self.orders, strict=True):
            known[node] = output.permute(*map(order.index, range(len(order)))) if order else output
        return [_viewed(item, known) if isinstance(item, Node) else item for item in self._output.args[0]]


def _viewed(node: Node, known: dict[Node, Any]) -> Any:
    if node not in known:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda item: _viewed(item, known))
        known[node] = node.target(*args, **kwargs)
    return known[node]


def _storage(node: Node) -> StorageWeakRef | None:
    value = node.meta.get("val")
    value = value[0] if isinstance(value, list | tuple) and value else value  # as a split gives
    return StorageWeakRef(value.untyped_storage()) if isinstance(value, torch.Tensor) else None


def _computed(output: Node, params: Sequence[Node]) -> list[Node]:
    """The executable's outputs. A result that shares memory with another, or with an argument, is viewed afterwards."""
    users = Counter(filter(None, map(_storage, {*output.all_input_nodes, *params})))

    def needed(node: Node) -> list[Node]:
        if node.op == "placeholder":
            return []
        inputs, storage = node.all_input_nodes, _storage(node)
        is_shared_view = storage and users[storage] > 1 and inputs and _storage(inputs[0]) == storage
        return [item for source in inputs for item in needed(source)] if is_shared_view else [node]

    return list(dict.fromkeys(item for result in output.all_input_nodes for item in needed(result)))


def _memory_order(tensor: Any) -> list[int] | None:
    """None if it is the usual one."""
    if not isinstance(tensor, torch.Tensor):
        return None
    sizes, strides = (
        [n if isinstance(n, int) else n.node.hint for n in part] for part in (tensor.shape, tensor.stride())
    )
    if None in (*sizes, *strides):
        return None
    long = [axis for axis, size in enumerate(sizes) if size > 1 and strides[axis]]
    by_stride = iter(sorted(long, key=lambda axis: -strides[axis]))
    order = [next(by_stride) if axis in long else axis for axis in range(tensor.ndim)]
    return None if order == sorted(order) else order
