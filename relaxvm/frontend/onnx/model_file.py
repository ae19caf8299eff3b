"""Reads an ONNX model, and refuses one that is too large or too deep before any work is done on it."""

from __future__ import annotations

import graphlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx.external_data_helper import uses_external_data

from relaxvm import file_kinds, files, limits
from relaxvm.errors import Error
from relaxvm.frontend.onnx.order import graphs_of, names_read, sort_in_place
from relaxvm.frontend.onnx.tensors import TensorReader
from relaxvm.frontend.onnx.wire import without_weights

_LOOPS = ("Loop", "Scan", "SequenceMap")
_TOO_DEEP = f"its graphs and functions nest more than {limits.MAX_NESTING} deep"

FunctionId = tuple[str, str, str]


class _Extent(NamedTuple):
    nodes: int = 0
    depth: int = 0  # of graphs and calls of functions inside each other
    loops: int = 0  # of loops inside each other


def read_model(model: Any, *, needs_weights: bool = True) -> tuple[onnx.ModelProto, Path | None]:
    """The model, and its path if it came from a file."""
    path, name = None, "the model"
    if isinstance(model, str | os.PathLike):
        path, name = Path(model), f"'{model}'"
        if (path / "saved_model.pb").is_file() if os.path.isdir(path) else path.name == "saved_model.pb":
            raise Error(f"{name} is not an ONNX model: it is a TensorFlow SavedModel; convert it with tf2onnx")
        if os.path.isfile(path):
            model = files.mapped(path).data  # reading it would take as long as parsing it does
        else:
            with files.reading(model) as file:
                model = file.read(onnx.checker.MAXIMUM_PROTOBUF)
    if isinstance(model, bytes | bytearray | memoryview):
        model = _parsed(memoryview(model), name, needs_weights)
    if not isinstance(model, onnx.ModelProto):
        raise Error(f"cannot compile a {type(model).__name__}; give a path, bytes, an onnx.ModelProto or an ir.Module")
    if not model.graph.output or not model.opset_import:
        raise Error(f"{name} is not a whole ONNX model: it has no {'opset' if model.graph.output else 'outputs'}")
    for info in (*model.graph.input, *model.graph.output):
        if isinstance(info.name, bytes):  # as protobuf gives a string that it cannot decode
            raise Error(f"{name} is damaged: the name {info.name!r} is not UTF-8")
    try:
        _check_extent(model)
    except Error as error:
        raise Error(f"{name} cannot be compiled: {error}") from None
    return model, path


def _parsed(data: memoryview, name: str, needs_weights: bool) -> onnx.ModelProto:
    try:
        model: onnx.ModelProto | None = onnx.ModelProto.FromString(data if needs_weights else without_weights(data))
    except DecodeError:
        model = None
    if model is None or not model.graph.output:
        file_kinds.refuse_known(bytes(data), name, "an ONNX model")
    if model is None:
        raise Error(f"{name} is not an ONNX model, or is truncated or damaged, or nests its graphs too deeply")
    return model


def all_nodes(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    pending = [iter(nodes)]
    while pending:
        if (node := next(pending[-1], None)) is None:
            pending.pop()
        else:
            yield node
            pending += [iter(graph.node) for graph in graphs_of(node)][::-1]


def plain_domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _callee(node: onnx.NodeProto) -> FunctionId:
    return plain_domain(node.domain), node.op_type, node.overload


def _check_extent(model: onnx.ModelProto) -> None:
    bodies = {(plain_domain(item.domain), item.name, item.overload): item.node for item in model.functions}
    callees = {name: {*map(_callee, all_nodes(body))} & bodies.keys() for name, body in bodies.items()}
    functions: dict[FunctionId, _Extent] = {}
    try:
        for name in graphlib.TopologicalSorter(callees).static_order():
            functions[name] = _extent(bodies[name], functions)
    except graphlib.CycleError as error:
        raise Error(f"its function '{error.args[1][0][1]}' calls itself") from None
    _extent(model.graph.node, functions)


def _extent(nodes: Sequence[onnx.NodeProto], functions: Mapping[FunctionId, _Extent], level: int = 0) -> _Extent:
    count, depth, loops = len(nodes), 0, 0
    if level > limits.MAX_NESTING:  # before the recursion goes any deeper
        raise Error(_TOO_DEEP)
    for node in nodes:
        inner = [_extent(graph.node, functions, level + 1) for graph in graphs_of(node)]
        if functions and _callee(node) in functions:
            inner.append(functions[_callee(node)])
        for item in inner:
            count, depth = count + item.nodes, max(depth, item.depth + 1)
            loops = max(loops, item.loops + 1 if node.op_type in _LOOPS else item.loops)
    if level + depth > limits.MAX_NESTING:
        raise Error(_TOO_DEEP)
    if loops > limits.MAX_LOOP_NESTING:
        raise Error(f"its loops nest more than {limits.MAX_LOOP_NESTING} deep")
    if count > limits.MAX_NODES:
        raise Error(f"it has more than {limits.MAX_NODES} nodes, counting each call of a function in full")
    return _Extent(count, depth, loops)


def with_functions_inlined(given: onnx.ModelProto) -> onnx.ModelProto:
    """As in ONNX Runtime, a function's nodes are read at the model's opsets, whichever the function itself names."""
    if not given.functions:
        return given
    model = onnx.ModelProto()
    model.CopyFrom(given)
    versions = {plain_domain(entry.domain): entry.version for entry in model.opset_import}
    for function in model.functions:
        sort_in_place(function)  # the inliner would take a name that is read before it is written for an outer one
        for entry in function.opset_import:
            if plain_domain(entry.domain) not in versions:
                versions[plain_domain(entry.domain)] = entry.version
                model.opset_import.append(entry)
            entry.version = versions[plain_domain(entry.domain)]
    try:
        return onnx.inliner.inline_local_functions(model)
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise Error(f"cannot inline the model's functions: {error}") from None


def cut_to(given: onnx.ModelProto, outputs: Any) -> onnx.ModelProto:
    """A copy with these tensors as its outputs, and only the nodes that they need."""
    if not isinstance(outputs, list | tuple) or not outputs or not all(isinstance(name, str) for name in outputs):
        raise Error(f"outputs must be a list of the names of the model's tensors, not {outputs!r}")
    graph = given.graph
    makers = {name: position for position, node in enumerate(graph.node) for name in node.output if name}
    if unknown := {*outputs} - makers.keys() - {item.name for item in (*graph.input, *graph.initializer)}:
        raise Error(
            f"cannot make {min(unknown)!r} an output: the model has no such tensor outside its branches and loops"
        )
    needed, pending = set[int](), list(outputs)
    while pending:
        if (position := makers.get(pending.pop())) is not None and position not in needed:
            needed.add(position)
            pending += names_read(graph.node[position])
    model, declared = onnx.ModelProto(), {info.name: info for info in graph.output}
    model.CopyFrom(given)
    del model.graph.node[:], model.graph.output[:]
    model.graph.node.extend(graph.node[position] for position in sorted(needed))
    model.graph.output.extend(declared.get(name, onnx.ValueInfoProto(name=name)) for name in outputs)
    return model


def self_contained(source: Any) -> onnx.ModelProto:
    """A copy, with its functions inlined, its nodes in order, and all of its tensors' data in it."""
    given, path = read_model(source)
    model, reader = onnx.ModelProto(), TensorReader(path)
    model.CopyFrom(with_functions_inlined(given))
    sort_in_place(model.graph)
    reader.fill_in([*model.graph.initializer, *tensors_inside(model.graph.node)])
    return model


def tensors_inside(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
    for node in all_nodes(nodes):
        yield from (tensor for graph in graphs_of(node) for tensor in graph.initializer)
        yield from (tensor for attribute in node.attribute for tensor in (attribute.t, *attribute.tensors))


def external_data(source: Any) -> list[np.ndarray]:
    """The bytes of each file that its tensors are kept in."""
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
