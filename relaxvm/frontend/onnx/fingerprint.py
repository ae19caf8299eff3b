"""Identifies a model by its contents, for the cache."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
import onnx
from onnx.external_data_helper import uses_external_data

from relaxvm import files
from relaxvm.errors import Error
from relaxvm.frontend.hashing import hash_buffers
from relaxvm.frontend.onnx.model_file import all_nodes, read_model, tensors_inside
from relaxvm.frontend.onnx.order import graphs_of
from relaxvm.frontend.onnx.tensors import TensorReader
from relaxvm.frontend.onnx.wire import without_weights
from relaxvm.frontend.registry import USER_OPERATORS


def fingerprint(source: Any) -> str | None:
    """A hash of the model, of its external data, and of the version of the operators' definitions.

    None if it may have a user's operator, whose converter could depend on anything.
    """
    contents = _contents(source)
    graph = without_weights(memoryview(contents))
    if any(name.rpartition(".")[2].encode() in graph for name in USER_OPERATORS):
        return None
    # Every external tensor has that key, and parsing takes longer than looking.
    external = _external_data(source) if b"location" in graph else []
    return hash_buffers([onnx.__version__.encode(), contents, *external])


def _contents(source: Any) -> Any:
    if isinstance(source, str | os.PathLike) and os.path.isfile(source):
        return files.mapped(source).data
    if isinstance(source, bytes):
        return source
    model, _ = read_model(source)
    try:
        return model.SerializeToString(deterministic=True)
    except Exception as error:  # each of protobuf's implementations has its own
        raise Error(f"cannot cache the model ({error}); save it with external data, and give its path") from None


def _external_data(source: Any) -> list[np.ndarray]:
    model, path = read_model(source, needs_weights=False)
    reader = TensorReader(path)
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    graphs = [model.graph, *(graph for node in all_nodes(nodes) for graph in graphs_of(node))]
    sparse = [item for graph in graphs for item in graph.sparse_initializer]
    sparse += [attribute.sparse_tensor for node in all_nodes(nodes) for attribute in node.attribute]
    defaults = (attribute.t for function in model.functions for attribute in function.attribute_proto)
    parts = (part for item in sparse for part in (item.values, item.indices))
    for tensor in filter(uses_external_data, [*model.graph.initializer, *tensors_inside(nodes), *defaults, *parts]):
        reader.open_data(tensor)
    return reader.data_files()
