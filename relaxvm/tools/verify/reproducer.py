"""Writes the culprit as a small ONNX model with its inputs."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from relaxvm import files
from relaxvm.frontend.onnx.model_file import self_contained
from relaxvm.frontend.onnx.order import in_order, names_read
from relaxvm.tools.verify.checker import Evidence
from relaxvm.tools.verify.subgraphs import Body, Scope, nestings

MODEL, REFERENCE, INPUTS = "model.onnx", "reference.onnx", "inputs.npz"


class NoReproducer(Exception):
    """The culprit cannot be cut out of the model."""


def write_reproducer(folder: Path, evidence: Evidence, known: Collection[str], model: Any, reference: Any) -> list[str]:
    """`known` are the tensors that other calls compute. Returns the words of a command that checks it.

    `model` is None if there is only its executable. The reference's nodes then stand for it.
    """
    name, scope = evidence.counterpart.name, evidence.counterpart.scope
    theirs, inputs = _cut(self_contained(reference), name, known, scope)
    ours = theirs if model is None or model is reference else _cut(self_contained(model), name, known, scope)[0]
    name = theirs.graph.output[0].name
    models = {MODEL: ours} if ours == theirs else {MODEL: ours, REFERENCE: theirs}
    files.make_folder(folder)
    for file_name, small in models.items():
        with files.replacing(folder / file_name) as file:
            file.write(small.SerializeToString())
    arrays = {
        INPUTS: inputs,
        "expected.npz": {name: evidence.counterpart.original},
        "actual.npz": {name: evidence.actual},
    }
    for file_name, named in arrays.items():
        with files.writing_arrays(folder / file_name) as save:
            for key, array in named.items():
                save(key, array)
    words = ["relaxvm", "verify", str(folder / MODEL), "--inputs", str(folder / INPUTS)]
    return [*words, "--reference", str(folder / REFERENCE)] if REFERENCE in models else words


def _cut(
    model: onnx.ModelProto, output: str, known: Collection[str], scope: Scope
) -> tuple[onnx.ModelProto, Mapping[str, np.ndarray]]:
    """The nodes from the nearest known tensors to the output."""
    main = Body("", model.graph)
    bodies = next(
        ([main, *inner] for inner in ([], *nestings(model.graph.node)) if output in [main, *inner][-1].tensors()), None
    )
    if bodies is None:
        raise NoReproducer(f"the model and the reference do not both have a tensor '{output}'")
    plain = {full_name: name for body in bodies for full_name, name in body.tensors().items()}
    output, known, chain = (
        plain[output],
        {plain[name] for name in known if name in plain},
        [body.graph for body in bodies],
    )
    makers = {name: node for graph in chain for node in graph.node for name in node.output}
    constants = {tensor.name: tensor for graph in chain for tensor in graph.initializer}
    nodes: dict[int, onnx.NodeProto] = {}
    inputs, weights, pending = {}, {}, [output]
    while pending:
        name = pending.pop()
        maker, value = makers.get(name), scope.get(name)
        is_boundary = maker is None or (name in known and name != output and maker.op_type != "DequantizeLinear")
        if name in constants:
            weights[name] = constants[name]
        elif is_boundary and isinstance(value, np.ndarray):
            inputs[name] = value
        elif maker is None:
            raise NoReproducer(f"the reference has no tensor '{name}'")
        elif id(maker) not in nodes:
            nodes[id(maker)] = maker
            pending += names_read(maker)
    typed = [
        helper.make_tensor_value_info(key, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for key, x in inputs.items()
    ]
    result = onnx.ValueInfoProto(name=output)
    graph = helper.make_graph(in_order([*nodes.values()]), "reproducer", typed, [result], [*weights.values()])
    small = helper.make_model(graph, ir_version=max(model.ir_version, 4), opset_imports=model.opset_import)
    return onnx.shape_inference.infer_shapes(small), inputs
