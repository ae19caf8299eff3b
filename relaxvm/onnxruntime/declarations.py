"""Reads a model's interface from its declarations."""

from __future__ import annotations

import onnx

from relaxvm import files
from relaxvm.frontend.onnx.model_file import read_model
from relaxvm.onnxruntime.metadata import Interface, ModelMetadata, NodeArg


def read_interface(source: files.PathLike | bytes) -> Interface:
    model, _ = read_model(source, needs_weights=False)
    constants = {tensor.name for tensor in model.graph.initializer}
    inputs = [info for info in model.graph.input if info.name not in constants]
    unranked = [info.name for info in inputs if _lacks_rank(info)]
    return Interface([*map(_node_arg, inputs)], [*map(_node_arg, model.graph.output)], _metadata_of(model), unranked)


def _lacks_rank(info: onnx.ValueInfoProto) -> bool:
    return bool(info.type.HasField("tensor_type") and not info.type.tensor_type.HasField("shape"))


def _metadata_of(model: onnx.ModelProto) -> ModelMetadata:
    graph, custom = model.graph, {entry.key: entry.value for entry in model.metadata_props}
    version = model.model_version if model.HasField("model_version") else 2**63 - 1
    return ModelMetadata(
        model.producer_name, graph.name, model.domain, model.doc_string, graph.doc_string, version, custom
    )


def _node_arg(info: onnx.ValueInfoProto) -> NodeArg:
    shape: list[int | str | None] = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in info.type.tensor_type.shape.dim
    ]
    return NodeArg(info.name, _type_text(info.type), shape)


def _type_text(type: onnx.TypeProto) -> str:
    match type.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_text(type.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_text(type.optional_type.elem_type)})"
        case "map_type":
            return f"map({_element_text(type.map_type.key_type)},{_type_text(type.map_type.value_type)})"
    return f"tensor({_element_text(type.tensor_type.elem_type)})"


def _element_text(number: int) -> str:
    known = number in onnx.TensorProto.DataType.values()
    return str(onnx.TensorProto.DataType.Name(number)).lower() if known else "undefined"
