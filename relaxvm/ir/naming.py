"""What a group of nodes is called in profiles."""

from __future__ import annotations

from collections.abc import Sequence

from relaxvm.ir import ops
from relaxvm.ir.graph import Node
from relaxvm.ir.primitive import Kind

_MAX_PARTS = 6
_INDEXING_ONLY = (ops.TRANSPOSE, ops.RESHAPE, ops.UNPACK, ops.PLACE)  # left out if there is anything else


def name_of(nodes: Sequence[Node]) -> str:
    reads_projections = any(node.op is ops.ATTENTION for node in nodes)
    hidden = (*_INDEXING_ONLY, *[ops.SLICE] * reads_projections)
    shown = [node for node in nodes if node.op not in hidden] or nodes
    shown = [*(node for node in shown[:-1] if node.op not in (ops.QUANTIZE, ops.DEQUANTIZE)), shown[-1]]
    anchor = next((number for number, node in enumerate(shown) if node.op.kind is Kind.ANCHOR), 0)
    first = max(min(anchor - 2, len(shown) - _MAX_PARTS), 0)
    return joined([_label(node) for node in shown[first:]])


def joined(labels: Sequence[str]) -> str:
    return labels[0] if len(labels) == 1 else "_".join(["fused", *labels[:_MAX_PARTS]])


def _label(node: Node) -> str:
    if node.op in (ops.CONV, ops.POOL):
        return f"{node.attrs.get('method', '')}_{node.op.name}{len(node.attrs['window'])}d".lstrip("_")
    if node.op is ops.CUMSUM:
        return f"cum{node.attrs.get('method', 'sum')}"
    return str(node.attrs["method"] if node.op is ops.REDUCE else node.op.name)
