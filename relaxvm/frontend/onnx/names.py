"""The model's own names for its tensors, sizes and layers, which the tools show to people."""

from __future__ import annotations

import re
from collections.abc import Mapping, Set

import onnx

from relaxvm.frontend.onnx.model_file import all_nodes
from relaxvm.frontend.onnx.order import source_of
from relaxvm.ir import dims, provenance
from relaxvm.ir.dims import Symbol
from relaxvm.ir.graph import Provenance, Value
from relaxvm.ir.types import TensorType

_MADE_UP = re.compile(r"\?|None|-1|unk__\d+|[su]\d+|.*_dim_\d+")  # what exporters call a size that has no name


def name_values(values: Mapping[str, object]) -> None:
    """Records which of the model's tensors they are, for `verify`."""
    for name, value in values.items():
        if isinstance(value, Value):
            provenance.add(value, [Provenance(str(name))])


def prefix_for(owner: onnx.NodeProto, attribute: str) -> str:
    """Of the tensors in one of a node's graphs, since two graphs may use the same names."""
    return f"{next(filter(None, owner.output), '')}.{attribute}/"


def name_results(prefix: str, graph: onnx.GraphProto, scope: Mapping[str, object]) -> None:
    name_values({f"{prefix}{name}": scope[name] for node in graph.node for name in node.output if name in scope})


def label_sizes(name: str, value: Value, inputs: Set[Symbol]) -> None:
    """A size that is known only at run time goes by the first axis that has it."""
    for axis, size in enumerate(value.shape if isinstance(value.type, TensorType) else ()):
        new = (item for item in dims.symbols_of([size]) if item.label == "size" and item not in inputs)
        for number, symbol in enumerate(dims.in_order(new)):
            symbol.label = f"{name}_{axis}" + "'" * number


def declared_sizes(info: onnx.ValueInfoProto) -> list[str]:
    names = (str(dim.dim_param) for dim in info.type.tensor_type.shape.dim)
    return [name if name.isidentifier() and not _MADE_UP.fullmatch(name) else "" for name in names]


def scopes_of(node: onnx.NodeProto) -> list[str]:
    """As PyTorch's exporter notes them: the modules around the node from the outermost in, and then its FX node."""
    text = next((item.value for item in node.metadata_props if item.key == "pkg.torch.onnx.name_scopes"), "")
    return re.findall("'([^']*)'", str(text))


def layers_of(graph: onnx.GraphProto) -> dict[str, str]:
    """For the nodes that PyTorch's exporter has named after their operators alone."""
    modules = {source_of(node).name: scopes_of(node)[-2:-1] for node in all_nodes(graph.node) if node.metadata_props}
    return {name: module[0] for name, module in modules.items() if any(module) and name.startswith("node_")}
