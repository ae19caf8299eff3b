"""Finds how a node's operator is defined, and checks the node against that definition."""

from __future__ import annotations

import functools
import inspect
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import onnx
from onnx import AttributeProto

from relaxvm.errors import Error
from relaxvm.frontend.onnx.functions import has_body
from relaxvm.frontend.onnx.model_file import plain_domain
from relaxvm.frontend.registry import Converter, find_converter
from relaxvm.ir.graph import Value

OLDEST_OPSET = 7
_NEWEST_OPSET = 2**31 - 1
# ONNX Runtime had these before the standard did, and still runs them at any earlier opset.
_FIRST_STANDARD_OPSET = {"LayerNormalization": 17, "ThresholdedRelu": 10}
# Engines disagree on what any other value of these would mean.
_SWITCHES = {
    *("allowzero", "antialias", "ceil_mode", "count_include_pad", "exclude_outside", "exclusive", "interleaved"),
    *("is_causal", "keepdims", "largest", "noop_with_empty_axes", "onesided", "periodic", "reverse"),
    *("select_last_index", "sorted", "training_mode", "scan_input_directions", "scan_output_directions"),
}
_ATTRIBUTE_TYPES: dict[Any, str] = {int: "INT", bool: "INT", float: "FLOAT", str: "STRING", Value: "TENSOR"}

Opsets = Mapping[str, int]  # by domain


class Definition(NamedTuple):
    schema: Any  # None if the onnx package has none; the converter's signature then stands in for it
    converter: Converter | None  # None if the node is expanded to its schema's function body
    opset: int


def opsets_of(entries: Sequence[onnx.OperatorSetIdProto]) -> Opsets:
    return {"": onnx.defs.onnx_opset_version()} | {plain_domain(entry.domain): entry.version for entry in entries}


def definition(node: onnx.NodeProto, opsets: Opsets) -> Definition | None:
    """None if the operator is not supported. As in ONNX Runtime, a domain with no opset is at its newest."""
    domain = plain_domain(node.domain)
    op_type, opset = node.op_type, opsets.get(domain, _NEWEST_OPSET)
    if not isinstance(op_type, str) or not isinstance(domain, str) or not 0 < opset <= _NEWEST_OPSET:
        return None
    if "." in op_type:  # it would pass for an operator of another domain
        return None
    if not domain:
        opset = max(opset, _FIRST_STANDARD_OPSET.get(op_type, 0))
    name = f"{domain}.{op_type}" if domain else op_type
    return _definition(name, domain, op_type, opset, find_converter(name, opset))


@functools.cache
def _definition(name: str, domain: str, op_type: str, opset: int, converter: Converter | None) -> Definition | None:
    if not onnx.defs.has(op_type, opset, domain):
        if converter is None or _is_for_a_later_schema(converter, name, op_type, domain):
            return None
        return Definition(None, converter, opset)
    schema = onnx.defs.get_schema(op_type, opset, domain)
    if not domain and opset < OLDEST_OPSET and onnx.defs.get_schema(op_type, OLDEST_OPSET).since_version > opset:
        return None  # an older opset is as good for an operator that did not change
    return Definition(schema, converter, opset) if converter or has_body(schema) else None


def _is_for_a_later_schema(converter: Converter, name: str, op_type: str, domain: str) -> bool:
    """Most converters are registered from opset 1, which does not make their operators exist there."""
    return any(find_converter(name, schema.since_version) is converter for schema in _schemas(domain, op_type))


def _schemas(domain: str, op_type: str) -> list[Any]:
    every = onnx.defs.get_all_schemas_with_history() if onnx.defs.has(op_type, domain) else []
    return [schema for schema in every if (schema.domain, schema.name) == (domain, op_type)]


def public_attributes(node: onnx.NodeProto) -> list[AttributeProto]:
    """Names that start with two underscores are tools' private notes, which ONNX tells engines to ignore."""
    return [attribute for attribute in node.attribute if not str(attribute.name).startswith("__")]


@functools.cache
def signature_of(converter: Converter) -> inspect.Signature:
    return inspect.signature(converter)


def check_node(node: onnx.NodeProto, inputs: Sequence[Value | None], found: Definition) -> None:
    attributes = public_attributes(node)
    if found.schema is not None:
        _check_against_schema(attributes, inputs, found.schema)
    elif found.converter is not None:
        _check_against_signature(attributes, inputs, found.converter)
    for attribute in attributes:
        if attribute.name in _SWITCHES and (others := {attribute.i, *attribute.ints} - {0, 1}):
            raise Error(f"the attribute '{attribute.name}' must be 0 or 1, not {min(others)}")


def _check_against_schema(attributes: Sequence[AttributeProto], inputs: Sequence[Value | None], schema: Any) -> None:
    if not schema.min_input <= len(inputs) <= schema.max_input:
        raise Error(f"it cannot have {len(inputs)} inputs")
    formals = schema.inputs
    for position, value in enumerate(inputs):
        formal = formals[min(position, len(formals) - 1)]
        if value is None and formal.option != schema.FormalParameterOption.Optional:
            raise Error(f"its input '{formal.name}' is missing")
    declared = schema.attributes if attributes else {}
    for attribute in attributes:
        if attribute.name not in declared:
            raise Error(f"the attribute '{attribute.name}' does not exist at this opset")
        if attribute.type != int(declared[attribute.name].type):
            raise Error(f"the attribute '{attribute.name}' must be of type {declared[attribute.name].type.name}")


def _check_against_signature(
    attributes: Sequence[AttributeProto], inputs: Sequence[Value | None], converter: Converter
) -> None:
    """Checks only types. Calling the converter finds inputs and attributes that are too many or too few."""
    parameters = _typed_parameters(converter)
    positional = [item for item in parameters.values() if item.kind not in (item.KEYWORD_ONLY, item.VAR_KEYWORD)]
    for position, value in enumerate(inputs):
        if value is None and positional:
            parameter = positional[min(position, len(positional) - 1)]
            if parameter.default is not None and parameter.annotation in (Value, parameter.empty):
                raise Error(f"its input '{parameter.name}' is missing")
    for attribute in attributes:
        if attribute.name in ("outputs", "has_optional_outputs") or any(
            item.name == attribute.name for item in positional
        ):
            raise Error(f"the attribute '{attribute.name}' does not exist")
        if attribute.name in parameters:
            parameter = parameters[attribute.name]
            annotation = type(parameter.default) if parameter.annotation is parameter.empty else parameter.annotation
            allowed = _attribute_types(annotation)
            if allowed and AttributeProto.AttributeType.Name(attribute.type) not in allowed:
                raise Error(f"the attribute '{attribute.name}' must be of type {' or '.join(allowed)}")


@functools.cache
def _typed_parameters(converter: Converter) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(converter, eval_str=True).parameters


def _attribute_types(annotation: Any) -> list[str]:
    """The names of the ONNX attribute types that an annotation allows. Empty if it says nothing, as Any does."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        return [name for argument in arguments for name in _attribute_types(argument)]
    if origin in (Sequence, list, tuple):
        return [f"{name}S" for name in _attribute_types(arguments[0])]
    return [_ATTRIBUTE_TYPES[annotation]] if annotation in _ATTRIBUTE_TYPES else []
