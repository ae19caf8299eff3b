"""Turns a graph from AOTAutograd, whose weights and sizes are all arguments, into an exported program."""

from __future__ import annotations

import inspect
import keyword
import re
from collections.abc import Sequence
from inspect import Parameter
from typing import Any

import torch

from relaxvm.errors import Error
from relaxvm.frontend.pytorch.program import TorchProgram, hash_graph
from relaxvm.pytorch.replay import Replay
from relaxvm.pytorch.signature import Signature


def program_of(
    module: torch.fx.GraphModule, names: Sequence[str], signature: Signature, args: Sequence[Any]
) -> TorchProgram:
    passed = [*signature.tensors, *signature.lengths]
    labels = _identifiers([names[at] for at in passed])
    dynamic = [dict.fromkeys(signature.dynamic.get(at, [0]), torch.export.Dim.AUTO) or None for at in passed]

    def export() -> Any:
        # Copies, since the exporter takes arguments that are one tensor for one input.
        examples = tuple(item.detach().clone() for item in signature.inputs(args))
        try:
            with torch.fx.traceback.preserve_node_meta():
                return torch.export.export(
                    _Traceable(module, labels, signature, args), examples, dynamic_shapes=dynamic
                )
        except Exception as error:  # PyTorch raises many kinds
            raise Error(f"PyTorch cannot export the graph: {type(error).__name__}: {error!s:.500}") from error

    def contents() -> str | None:
        attributes = [getattr(module, node.target) for node in module.graph.find_nodes(op="get_attr")]
        constants = [item for item in attributes if isinstance(item, torch.Tensor)]
        sizes = [item.shape for item in signature.inputs(args)]  # the exporter may specialize on them
        facts = labels, sizes, signature.weights, signature.sizes, signature.lengths, signature.fixed, signature.orders
        return hash_graph(module, [*constants, *(args[at] for at in signature.weights)], facts)

    return TorchProgram(export, contents)


def _identifiers(names: Sequence[str]) -> list[str]:
    words = [re.sub(r"\W|^(?=\d|$)", "_", name) for name in names]
    return [
        f"{word}_{number}" if word in words[:number] or keyword.iskeyword(word) else word
        for number, word in enumerate(words)
    ]


class _Traceable(torch.nn.Module):  # type: ignore[misc]
    def __init__(
        self, module: torch.fx.GraphModule, labels: Sequence[str], signature: Signature, args: Sequence[Any]
    ) -> None:
        super().__init__()
        self._replay, self._signature, self._count = Replay(module), signature, len(args)
        for at in signature.weights:
            self.register_buffer(f"weight_{at}", args[at].detach())
        forward: Any = lambda *inputs: self._run(inputs)  # noqa: E731
        forward.__signature__ = inspect.Signature([Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in labels])
        self.forward = forward  # its parameters give the inputs their names

    def _run(self, inputs: Sequence[torch.Tensor]) -> list[Any]:
        signature, given = self._signature, iter(inputs)
        args = signature.fixed | {at: getattr(self, f"weight_{at}") for at in signature.weights}
        args |= {at: next(given) for at in signature.tensors}
        args |= {at: next(given).shape[0] for at in signature.lengths}
        args |= {at: args[tensor].shape[axis] for at, (tensor, axis) in signature.sizes.items()}
        self._replay.run(*map(args.get, range(self._count)))
        outputs = (_as_tensor(self._replay.env[node], node.meta["val"]) for node in signature.outputs)
        return [item.permute(order) if order else item for item, order in zip(outputs, signature.orders, strict=True)]


def _as_tensor(result: Any, traced: Any) -> torch.Tensor:
    kinds = {torch.SymInt: torch.int64, torch.SymBool: torch.bool, int: torch.int64, bool: torch.bool}
    is_tensor = isinstance(result, torch.Tensor)
    return result if is_tensor else torch.scalar_tensor(result, dtype=kinds.get(type(traced), torch.float64))
