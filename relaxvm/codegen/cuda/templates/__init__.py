"""Templates for GPUs: functions that turn a workload into TIR for blocks of threads."""

from __future__ import annotations

from collections.abc import Callable

from relaxvm.codegen.cuda.builder import GpuBuilder, lanes_for
from relaxvm.codegen.cuda.templates import attention, columns, elementwise, product, rows, tiles
from relaxvm.codegen.workload import Workload
from relaxvm.ir import ops
from relaxvm.ir.graph import Node

Template = Callable[[GpuBuilder, Workload], None]

_ALWAYS: dict[object, Template] = {
    ops.ATTENTION: attention.attention,
    ops.SOFTMAX: rows.softmax,
    ops.LAYER_NORM: rows.layer_norm,
    ops.CUMSUM: rows.cumsum,
}


def choose_template(workload: Workload) -> Template:
    anchor = workload.anchor
    if anchor is None:
        return elementwise.without_anchor
    if anchor.op is ops.MATMUL:
        return columns.matmul if columns.suits_matmul(anchor) else product.matmul
    if anchor.op is ops.CONV and product.suits_conv(anchor):
        return product.conv
    if anchor.op is ops.REDUCE and rows.suits_reduction(anchor):
        return rows.reduce
    if anchor.op is ops.REDUCE and columns.suits_reduction(anchor):
        return columns.reduce
    return _ALWAYS.get(anchor.op, elementwise.by_definition)


def choose_packing(node: Node) -> ops.Packing:
    """Panels as wide as what neighbouring threads, or one thread's lanes, read together."""
    if node.op is ops.CONV and not product.suits_conv(node):
        return ops.Packing(lanes_for(node.output.dtype))
    return ops.Packing(tiles.choose_tile(node.output.dtype, *product.sizes(node)).columns)
