"""Writes the debug information that an executable keeps about its kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from relaxvm import dtypes
from relaxvm.ir import dims, ops
from relaxvm.ir.dims import Apply, Dim, Symbol
from relaxvm.ir.graph import Node, Region, Value
from relaxvm.ir.primitive import Kind
from relaxvm.ir.printer import format_attribute
from relaxvm.ir.types import TensorType
from relaxvm.vm.format.debug_info import QUANTIZED, Formula


def formula(dim: Dim, symbols: Sequence[Symbol]) -> Formula:
    if isinstance(dim, int):
        return dim
    if isinstance(dim, Symbol):
        return ["size", symbols.index(dim)]
    if isinstance(dim, Apply):
        return [dim.function, *(formula(arg, symbols) for arg in dim.args)]
    terms = dims.terms(dim).items()
    return ["add", *(["mul", factor, *(formula(atom, symbols) for atom in atoms)] for atoms, factor in terms)]


def tensors_held(value: Value, symbols: Sequence[Symbol]) -> list[Any]:
    """The model's tensors that a value holds, if their layout can be worked out from these symbols."""
    return [
        [name, [[step, [formula(size, symbols) for size in sizes]] for step, sizes in steps]]
        for name, steps in value.provenance
        if dims.symbols_of(size for _, sizes in steps for size in sizes) <= {*symbols}
    ]


def rearrangements(group: Region) -> list[str]:
    moves = (node for node in group.nodes if node.op.kind is Kind.INJECTIVE and node.inputs)
    return list(dict.fromkeys(node.label for node in moves if node.op not in (ops.UNPACK, ops.PLACE)))


def kernel_precisions(group: Region) -> list[str]:
    nodes = [node for node in group.nodes if node.op is not ops.UNPACK]  # how weights are packed does not count
    precisions = _half_precisions(_dtypes_of(nodes))
    if any(node.op in (ops.QUANTIZE, ops.DEQUANTIZE) or ops.is_widening(node) for node in nodes):
        precisions.append(QUANTIZED)
    elif any(getattr(node.attrs.get("format"), "allows_int8", False) for node in group.nodes[:-1]):
        precisions.append(QUANTIZED)  # the product may round its input
    return precisions


def offload_precisions(node: Node) -> list[str]:
    """Only the types at its boundary are known. An operator that ONNX Runtime runs is exact on 8-bit operands."""
    types = _dtypes_of([node])
    precisions = _half_precisions(types)
    if node.op is ops.OFFLOADED and types.intersection(dtypes.BYTES):
        precisions.append(QUANTIZED)
    return precisions


def _dtypes_of(nodes: Sequence[Node]) -> set[str]:
    values = [value for node in nodes for value in (*node.inputs, *node.outputs)]
    return {value.dtype for value in values if isinstance(value.type, TensorType)}


def _half_precisions(types: set[str]) -> list[str]:
    return [dtype for dtype in dtypes.HALVES if dtype in types]


def describe(group: Region) -> str:
    """A kernel's graph for people to read. It depends neither on the model's names nor on how weights are packed."""
    names: dict[Value, str] = {}
    lines = []

    def use(value: Value) -> str:
        if value.data is not None:
            return f"{value.dtype}({value.data.item()})"
        if value not in names:
            names[value] = f"%{len(names)}"
            lines.append(f"{names[value]}: {value.type} = input")
        return names[value]

    for node in group.nodes:
        if node.op is not ops.UNPACK:
            args = [*map(use, node.inputs), *(format_attribute(*item) for item in node.attrs.items())]
            names[node.output] = f"%{len(names)}"
            lines.append(f"{names[node.output]}: {node.output.type} = {node.op.name}({', '.join(args)})")
    return "\n".join(lines)
