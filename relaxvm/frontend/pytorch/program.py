"""Recognizes PyTorch's programs, and identifies them for the cache. Importing this does not import PyTorch."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterable
from importlib import metadata
from importlib.util import find_spec
from typing import Any, NamedTuple

from relaxvm import file_kinds, files
from relaxvm.errors import Error
from relaxvm.frontend.hashing import hash_buffers

SUFFIX = ".pt2"
MODULE_KEY = "relaxvm.module"  # of a node's annotation that names its module, after another tracing
_OWN_NAMESPACES = ("aten", "prims", "higher_order")
_SPELLING = ("L", "G", "getattr", "_modules", "_parameters", "_buffers", "_orig_mod", "kwargs")


class TorchProgram(NamedTuple):
    """Each step is slow, and is taken only if it is needed."""

    export: Callable[[], Any]  # gives the torch.export.ExportedProgram
    contents: Callable[[], str | None]  # a hash of all that it depends on, if that is known

    def fingerprint(self) -> object | None:
        versions = [
            item.version for name in ("torch", "onnx", "onnxscript") for item in metadata.distributions(name=name)
        ]
        return (contents, versions) if (contents := self.contents()) else None


def as_program(model: Any) -> TorchProgram | None:
    if isinstance(model, TorchProgram):
        return model
    if isinstance(model, str | os.PathLike) and os.fspath(model).lower().endswith(SUFFIX):
        return TorchProgram(lambda: _load(model), lambda: hash_buffers([files.mapped(model)]))
    if (torch := sys.modules.get("torch")) is None:
        return None
    if isinstance(model, torch.nn.Module):
        raise Error(
            f"cannot compile a {type(model).__name__} without example inputs; give it to torch.export.export first, "
            "or use torch.compile(model, backend='relaxvm')"
        )
    if not isinstance(model, torch.export.ExportedProgram):
        return None
    facts = model.graph_signature, model.range_constraints, getattr(model, "_guards_code", None)
    tensors = [*model.state_dict.values(), *model.constants.values()]
    return TorchProgram(lambda: model, lambda: hash_graph(model.graph_module, tensors, facts))


def require_pytorch() -> Any:
    """onnxscript is only looked for, since it is slow to import and a start from the cache does without it."""
    for name in ("onnxscript", "torch"):
        if find_spec(name) is None:
            extra = "relaxvm's extra pytorch (`pip install '.[pytorch]'`)"
            raise Error(f"cannot import {name}, which PyTorch's programs need; install {extra}")
    import torch

    return torch


def _load(path: files.PathLike) -> Any:
    with files.reading(path) as file:
        head = file.read(file_kinds.HEAD_SIZE)
        if not head.startswith(b"PK\x03\x04"):
            file_kinds.refuse_known(head, f"'{path}'", "an exported program")
        file.seek(0)
        load = require_pytorch().export.load
        try:
            return load(file)
        except Exception as error:  # PyTorch raises many kinds
            raise Error(f"'{path}' is not a program from torch.export.save, or is damaged: {error!r:.300}") from error


def hash_graph(module: Any, tensors: Iterable[Any], facts: object) -> str | None:
    """None if the graph has another library's operator, whose definition may change."""
    torch = sys.modules["torch"]
    graphs = [item for item in module.modules() if isinstance(item, torch.fx.GraphModule)]
    nodes = [node for item in graphs for node in item.graph.nodes]
    if any(getattr(node.target, "namespace", "aten") not in _OWN_NAMESPACES for node in nodes):
        return None
    types = [(item.dtype, item.shape) for node in nodes if isinstance(item := node.meta.get("val"), torch.Tensor)]
    described = [item.code for item in graphs], types, [*map(module_name, nodes)], facts, torch.get_default_dtype()
    buffers = [repr(described).encode()]
    for tensor in tensors:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_meta or tensor.layout != torch.strided:
            return None
        dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        buffers += [repr((dense.dtype, dense.shape)).encode(), dense.reshape(-1).view(torch.uint8).numpy()]
    return hash_buffers(buffers)


def module_name(node: Any) -> str:
    """Of the innermost module that an FX node came from, such as `layer3.0.conv1`."""
    if MODULE_KEY in (custom := node.meta.get("custom", {})):
        return str(custom[MODULE_KEY])
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values() if "__import_" not in path]
    return plain_name(paths[-1]) if paths else ""


def plain_name(path: str) -> str:
    """Dynamo spells `layer.0.conv` like `L['self']._modules['layer'][0].conv`, or from `L['fn']` or `L['args'][0]`."""
    if "[" not in path:
        return path
    words = re.findall(r"[\w-]+", re.sub(r"L\['(self|fn)'\]|L\['args'\]\[0\]", "", path))
    return ".".join(word for word in words if word not in _SPELLING)
