"""Reference values of a model's tensors, from ONNX Runtime with its optimizer off."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx.numpy_helper import to_array

from relaxvm import limits
from relaxvm.contrib_byoc.onnxruntime import runtime
from relaxvm.errors import Error
from relaxvm.frontend.onnx.ml.labels import with_labels_as_numbers
from relaxvm.frontend.onnx.model_file import self_contained
from relaxvm.tools.verify.subgraphs import Scope, Subgraphs, bodies_of
from relaxvm.tools.verify.unsigned_weights import make_weights_unsigned


class Reference(NamedTuple):
    tensors: dict[str, np.ndarray]
    inner: dict[str, list[Scope]]  # for a tensor inside a branch or a loop, each scope in which it was computed
    in_outer_loops: set[str]  # of those, the ones that a loop of the main graph computes in every iteration
    is_quantized: bool


def run_reference(
    source: Any, inputs: Mapping[str, np.ndarray], names: Collection[str], outputs: Sequence[str]
) -> Reference:
    """Computes those of the named tensors that the reference has. Outputs named differently are matched by position."""
    model, _ = with_labels_as_numbers(self_contained(source))
    graph = model.graph
    produced = {name for node in graph.node for name in node.output}
    theirs = {name: name for name in names if name in produced}  # from our names to the reference's
    if len(graph.output) == len(outputs):
        theirs = {ours: info.name for ours, info in zip(outputs, graph.output, strict=True)} | theirs
    declared = {info.name for info in graph.output}
    subgraphs = Subgraphs(model, {*names} - produced)
    needed = dict.fromkeys([*theirs.values(), *(name for name in subgraphs.reads(graph) if name in produced)])
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in needed if name not in declared)
    runtime.library()  # outside the `try`, so that a missing package is reported as such
    try:
        make_weights_unsigned(graph)
        session = runtime.open_session(model.SerializeToString(), limits.usable_cores())
        feeds = _feeds(graph, session, inputs)
        results = dict(zip((info.name for info in graph.output), runtime.run(session, feeds), strict=True))
    except MemoryError:
        raise
    except Exception as error:  # its exceptions share no other base
        raise Error(f"ONNX Runtime cannot run the reference: {error}") from None
    tensors = {ours: results[name] for ours, name in theirs.items() if isinstance(results[name], np.ndarray)}
    is_quantized = any(re.search("uantizeLinear$|^QLinear|Integer$", node.op_type) for node in graph.node)
    results |= zip((info.name for info in session.get_inputs()), feeds, strict=True)
    read = set(subgraphs.reads(graph))
    subgraphs.follow(graph, results | {item.name: to_array(item) for item in graph.initializer if item.name in read})
    loops = (bodies_of(node).get("body") for node in graph.node)
    in_loops = {name for body in loops if body for name in body.tensors()}
    return Reference({**inputs, **tensors}, dict(subgraphs.scopes), in_loops, is_quantized)


def _feeds(graph: onnx.GraphProto, session: Any, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """The reference's inputs, matched by name or else by position, and cast to its own types."""
    wanted = [info.name for info in session.get_inputs()]
    if len(wanted) != len(inputs):
        raise Error(f"it takes {len(wanted)} inputs, and the model {len(inputs)}")
    arrays = [inputs[name] for name in wanted] if inputs.keys() == {*wanted} else [*inputs.values()]
    types = {info.name: info.type.tensor_type.elem_type for info in graph.input}
    return [
        array.astype(onnx.helper.tensor_dtype_to_np_dtype(types[name]), copy=False)
        for name, array in zip(wanted, arrays, strict=True)
    ]
