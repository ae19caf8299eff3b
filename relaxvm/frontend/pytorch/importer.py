"""Translates an exported program to ONNX with its modules' names, and imports that."""

from __future__ import annotations

import logging
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import onnx
import torch

from relaxvm.errors import Error
from relaxvm.frontend.onnx.model_file import all_nodes
from relaxvm.frontend.onnx.names import scopes_of
from relaxvm.frontend.pytorch.decompositions import decomposed, dropped_argument
from relaxvm.frontend.pytorch.guards import add_guards
from relaxvm.frontend.pytorch.program import TorchProgram, module_name
from relaxvm.ir.module import Module


def import_program(program: TorchProgram, import_onnx: Callable[[onnx.ModelProto], Module]) -> Module:
    with _quietly():
        translation = _translated(program.export())
    nodes = _nodes_by_name(translation.exported_program)
    _check_meaning(translation.exported_program, nodes)
    model = translation.model_proto
    _name_nodes(model, nodes)
    _name_dimensions(model.graph)
    module = import_onnx(model)
    function = module.functions["main"]
    add_guards(function, [nodes[param.name].meta["val"] for param in function.body.params])
    return module


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own deprecations, and of packages whose operators the program does not use."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def _nodes_by_name(exported: Any) -> dict[str, Any]:
    graphs = [item.graph for item in exported.graph_module.modules() if hasattr(item, "graph")]
    return {node.name: node for graph in reversed(graphs) for node in graph.nodes}


def _translated(exported: Any) -> Any:
    try:
        exported = decomposed(exported, _nodes_by_name(exported).values())
        return torch.onnx.export(exported, dynamo=True, optimize=False, verbose=False)
    except Exception as error:  # PyTorch raises many kinds
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = f"{type(cause).__name__}: {str(cause).strip():.300}"
        if not (failed := re.search(r"translating node .*?target=torch\.ops\.([\w.]+)", str(error.__cause__))):
            raise Error(f"PyTorch cannot translate the program to ONNX: {reason}") from error
        users = (node for node in _nodes_by_name(exported).values() if str(node.target) == failed[1])
        operator = next(map(_described, users), f"the operator {failed[1]}")
        raise Error(f"{operator} is not supported: {reason}") from error


def _described(node: Any) -> str:
    return f"the operator {node.target}" + (f", in the module '{module_name(node)}'," if module_name(node) else "")


def _check_meaning(exported: Any, nodes: dict[str, Any]) -> None:
    """Refuses what the translation would silently drop or change."""
    for spec in exported.graph_signature.output_specs:
        if spec.kind.name != "USER_OUTPUT" and spec.target:
            raise Error(
                f"the program changes '{spec.target}' in place, but an executable's inputs and weights never change; "
                "call model.eval() before exporting, or return the new value"
            )
    for node in nodes.values():
        if argument := dropped_argument(node):
            raise Error(f"{_described(node)} is not supported with that value of {argument}")
        if "as_strided" in str(node.target):
            base = node.args[0].meta["val"]
            if not base.is_contiguous() or base.storage_offset() != 0:
                raise Error(f"{_described(node)} is supported only on a contiguous tensor")


def _name_nodes(model: onnx.ModelProto, nodes: dict[str, Any]) -> None:
    """A node goes by its module. Where that has modules inside it, the name of the operator follows."""
    modules = {name: module_name(node) for name, node in nodes.items() if node.op == "call_function"}
    parents = {"", *(module[:dot] for module in modules.values() for dot, char in enumerate(module) if char == ".")}
    for node in all_nodes([*model.graph.node, *(node for function in model.functions for node in function.node)]):
        if (module := modules.get(origin := "".join(scopes_of(node)[-1:]))) is not None:
            node.name = f"{module}.{origin}".removeprefix(".") if module in parents else module


def _name_dimensions(graph: onnx.GraphProto) -> None:
    """PyTorch's symbols are numbered at random, so each goes by the first axis that has it."""
    names: dict[str, str] = {}
    for info in graph.input:
        for axis, dim in enumerate(info.type.tensor_type.shape.dim):
            if dim.dim_param:
                dim.dim_param = names.setdefault(dim.dim_param, f"{info.name}_{axis}")
