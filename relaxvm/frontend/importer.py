"""Walks an ONNX graph, calling each node's converter."""

from __future__ import annotations

import functools
import inspect
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import onnx
from onnx import AttributeProto

from relaxvm.errors import Error, Source
from relaxvm.frontend.model_file import read_model, read_tensor, with_data, with_functions_inlined
from relaxvm.frontend.registry import Converter, dtype_of, find_converter, is_supported
from relaxvm.frontend.signature import input_types
from relaxvm.ir import aliases
from relaxvm.ir.builder import adopt, as_value, attributed_to, tentatively, trace_function
from relaxvm.ir.graph import Alias, Module, Value

OLDEST_OPSET = 7
_STANDARD_DOMAINS = ("", "ai.onnx")
_NAMES_SHOWN = 5

Scope = ChainMap[str, Any]  # values, and a fallback's stand-ins for what cannot be one


class Fallback(Protocol):
    """Takes the nodes and the initializers that the importer refuses."""

    def initializer(self, tensor: onnx.TensorProto) -> object: ...
    def convert(self, node: onnx.NodeProto, source: Source, inputs: Mapping[str, Any]) -> dict[str, object]: ...


def import_model(
    source: Any,
    shapes: Mapping[str, Sequence[int | str]],
    fallback: Callable[[onnx.ModelProto], Fallback] | None = None,
) -> Module:
    model, folder = read_model(source)
    newest = onnx.defs.onnx_opset_version()
    opset = next((entry.version for entry in model.opset_import if entry.domain in _STANDARD_DOMAINS), newest)
    if not OLDEST_OPSET <= opset <= newest:
        raise Error(f"the model uses opset {opset}, but only {OLDEST_OPSET} to {newest} are supported")
    model = with_functions_inlined(model)
    if fallback is None:
        _check_support(model.graph, opset)
    inputs = input_types(model.graph, shapes)
    importer = _Importer(model.graph, opset, folder, fallback(model) if fallback else None)
    function = trace_function("main", inputs, lambda *args: importer.graph(importer.main, ChainMap(), *args))
    function.result_names = [output.name for output in model.graph.output]
    for output, value in zip(model.graph.output, function.body.results, strict=True):
        if (declared := output.type.tensor_type.elem_type) and dtype_of(declared) != value.dtype:
            raise Error(f"output '{output.name}' is declared as {dtype_of(declared)}, but is computed as {value.dtype}")
    return Module([function])


def source_of(node: onnx.NodeProto) -> Source:
    """An unnamed node goes by its first output's name."""
    return Source(str(node.name or next(filter(None, node.output), "")), str(node.op_type))


def _all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH:
                yield from _all_nodes(attribute.g)


def names_read(node: onnx.NodeProto) -> Iterator[str]:
    """Its inputs, and every name that its graphs mention."""
    yield from node.input
    for attribute in node.attribute:
        if attribute.type == AttributeProto.GRAPH:
            yield from (name for inner in attribute.g.node for name in names_read(inner))
            yield from (output.name for output in attribute.g.output)


def _converter(node: onnx.NodeProto, opset: int) -> Converter | None:
    converter = find_converter(node.op_type, opset) if node.domain in _STANDARD_DOMAINS else None
    return converter if converter and onnx.defs.has(node.op_type, opset) else None


def _check_support(graph: onnx.GraphProto, opset: int) -> None:
    unsupported: dict[str, list[str]] = {}
    for node in _all_nodes(graph):
        if _converter(node, opset) is None:
            domain = "" if node.domain in _STANDARD_DOMAINS else f"{node.domain}."
            unsupported.setdefault(f"{domain}{node.op_type}", []).append(source_of(node).name)
    if unsupported:
        lines = [
            f"  {op_type}: {', '.join(map(repr, names[:_NAMES_SHOWN]))}"
            + f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
            for op_type, names in sorted(unsupported.items())
        ]
        heading = f"the model uses operators that are not supported (at opset {opset}):"
        raise Error("\n".join([heading, *lines, "offloading to 'onnxruntime' hands such nodes to ONNX Runtime"]))


@functools.cache
def _parameters(converter: Converter) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(converter).parameters


class _Importer:
    def __init__(self, main: onnx.GraphProto, opset: int, folder: Path | None, fallback: Fallback | None) -> None:
        self.main, self.opset, self.folder, self.fallback = main, opset, folder, fallback

    def graph(self, graph: onnx.GraphProto, outer: Scope, *args: Any) -> list[Value]:
        if graph.sparse_initializer:
            raise Error(f"the sparse initializer '{graph.sparse_initializer[0].values.name}' is not supported")
        scope = outer.new_child({tensor.name: self._initializer(tensor) for tensor in graph.initializer})
        names = [info.name for info in graph.input if info.name not in scope.maps[0]]
        if len(names) != len(args):
            raise Error(f"the graph '{graph.name}' has {len(names)} inputs, but is given {len(args)}")
        scope.update(zip(names, map(as_value, args), strict=True))
        for node in graph.node:
            try:
                self._node(node, scope)
            except Error as error:
                raise Error(f"{source_of(node)}: {error}") from error.__cause__
        for name, value in scope.maps[0].items() if graph is self.main else ():
            if isinstance(value, Value):
                aliases.add(value, [Alias(name)])
        return [_find(scope, output.name) for output in graph.output]

    def _initializer(self, tensor: onnx.TensorProto) -> object:
        if self.fallback and not is_supported(tensor.data_type):
            return self.fallback.initializer(with_data(tensor, self.folder))
        return adopt(read_tensor(tensor, self.folder))

    def _node(self, node: onnx.NodeProto, scope: Scope) -> None:
        try:
            with attributed_to(source_of(node)), tentatively():
                return self._convert(node, scope)
        except Error as error:
            refusal, cause = str(error), error.__cause__
        except (IndexError, ValueError, ZeroDivisionError) as error:
            # Converters take ranks and lengths on trust, and an invalid model trips them up.
            types = ", ".join(str(scope[name].type) for name in node.input if isinstance(scope.get(name), Value))
            refusal, cause = f"its attributes or its inputs ({types}) are not valid", error
        if self.fallback is None:
            raise Error(refusal) from cause
        inputs = {name: scope[name] for name in names_read(node) if name in scope and name not in node.output}
        try:
            scope.update(self.fallback.convert(node, source_of(node), inputs))
        except Error as error:
            raise Error(f"{refusal}; nor can ONNX Runtime run it: {error}") from None

    def _convert(self, node: onnx.NodeProto, scope: Scope) -> None:
        if (converter := _converter(node, self.opset)) is None:
            raise Error("the operator is not supported")
        schema = onnx.defs.get_schema(node.op_type, self.opset)
        inputs = [_find(scope, name) if name else None for name in node.input]
        while inputs and inputs[-1] is None and node.op_type != "Loop":
            inputs.pop()
        _check_against_schema(node, inputs, schema)
        attributes = {attribute.name: self._attribute(attribute, scope) for attribute in node.attribute}
        parameters = _parameters(converter)
        for name in attributes:
            if name not in parameters:
                raise Error(f"the attribute '{name}' is not supported")
        if "outputs" in parameters:
            attributes["outputs"] = len(node.output)
        try:
            inspect.Signature(list(parameters.values())).bind(*inputs, **attributes)
        except TypeError as error:
            raise Error(f"this form of the operator is not supported: {error}") from None
        returned = converter(*inputs, **attributes)
        results = list(returned) if isinstance(returned, tuple | list) else [returned]
        for position, name in enumerate(node.output):
            if name and position >= len(results):
                raise Error(f"its output '{name}' is not supported")
            if name:
                scope[name] = results[position]

    def _attribute(self, attribute: AttributeProto, scope: Scope) -> Any:
        if attribute.type == AttributeProto.GRAPH:
            return functools.partial(self.graph, attribute.g, scope)
        if attribute.type == AttributeProto.TENSOR:
            return adopt(read_tensor(attribute.t, self.folder))
        value = onnx.helper.get_attribute_value(attribute)
        return value.decode(errors="replace") if isinstance(value, bytes) else value


def _find(scope: Scope, name: str) -> Value:
    if name not in scope:
        raise Error(f"'{name}' is not an input, an initializer or an earlier node's output")
    if not isinstance(value := scope[name], Value):
        raise Error(f"'{name}' is of a type that is not supported")
    return value


def _check_against_schema(node: onnx.NodeProto, inputs: Sequence[Value | None], schema: Any) -> None:
    if not schema.min_input <= len(inputs) <= schema.max_input:
        raise Error(f"it cannot have {len(inputs)} inputs")
    formals = schema.inputs
    for position, value in enumerate(inputs):
        formal = formals[min(position, len(formals) - 1)]
        if value is None and formal.option != schema.FormalParameterOption.Optional:
            raise Error(f"its input '{formal.name}' is missing")
    declared = schema.attributes if node.attribute else {}
    for attribute in node.attribute:
        if attribute.name not in declared:
            raise Error(f"the attribute '{attribute.name}' does not exist at this opset")
        if attribute.type != int(declared[attribute.name].type):
            raise Error(f"the attribute '{attribute.name}' must be of type {declared[attribute.name].type.name}")
