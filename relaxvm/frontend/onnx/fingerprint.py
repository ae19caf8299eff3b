"""Identifies a model by its contents, for the cache."""

from __future__ import annotations

import hashlib
import os
import re
from typing import Any

import numpy as np
import onnx
from onnx.external_data_helper import uses_external_data

from relaxvm import files
from relaxvm.errors import Error
from relaxvm.frontend.onnx.model_file import all_nodes, read_model, tensors_inside
from relaxvm.frontend.onnx.order import graphs_of
from relaxvm.frontend.onnx.tensors import TensorReader
from relaxvm.frontend.registry import USER_OPERATORS


def fingerprint(source: Any) -> str | None:
    """A hash of the model, of its external data, and of the version of the operators' definitions.

    None if it may have a user's operator, whose converter could depend on anything.
    """
    contents = _contents(source)
    if any(re.search(re.escape(name.rpartition(".")[2].encode()), contents) for name in USER_OPERATORS):
        return None
    digest = hashlib.sha256(onnx.__version__.encode() + hashlib.sha256(contents).digest())
    if re.search(b"location", contents):  # every external tensor has that key, and parsing takes longer than looking
        for data in _external_data(source):
            digest.update(hashlib.sha256(data.data).digest())
    return digest.hexdigest()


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
    model, path = read_model(source)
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
