"""Runs a graph from AOTAutograd under the exporter's tracing, and keeps each node's module."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from relaxvm.frontend.pytorch.program import MODULE_KEY, module_name

aten = torch.ops.aten
_VIEWS = aten.view.default, aten._unsafe_view.default


class Replay(torch.fx.Interpreter):  # type: ignore[misc]
    def __init__(self, module: torch.fx.GraphModule) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.extra_traceback = False
        self._module_name = ""

    def run_node(self, node: Node) -> Any:
        if node.stack_trace or module_name(node):  # or one of PyTorch's passes added it
            self._module_name = module_name(node)
        with torch.fx.traceback.annotate({MODULE_KEY: self._module_name}):
            args, kwargs = self.fetch_args_kwargs_from_env(node)
            if node.target in _VIEWS:  # the graph is pure, so a view may as well copy, whatever the strides
                product = self._product_of_batches(node.args[0])
                x, sizes = args[0] if product is None else product, args[1]
                is_same = x.ndim == len(sizes) and statically_known_true(sym_eq(tuple(x.shape), tuple(sizes)))
                return x if is_same else x.reshape(sizes)
            return getattr(self, node.op)(node.target, args, kwargs)

    def _product_of_batches(self, node: Node) -> Any:
        """A product whose batches are flattened, as GPT-2's are, would keep the nodes after it from fusing."""
        if node.target not in (aten.addmm.default, aten.mm.default) or node.kwargs or len(node.users) > 1:
            return None
        *biases, rows, weight = node.args
        if rows.target not in _VIEWS or any(self.env[bias].ndim > 1 for bias in biases):
            return None
        x, weight = self.env[rows.args[0]], self.env[weight]
        if x.ndim < 2 or not statically_known_true(x.shape[-1] == weight.shape[0]):
            return None
        return x @ weight + self.env[biases[0]] if biases else x @ weight
