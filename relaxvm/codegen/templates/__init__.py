"""Templates: functions that turn a workload into TIR."""

from __future__ import annotations

from collections.abc import Callable

from relaxvm.codegen.templates import conv, loops, matmul, rows, windows
from relaxvm.codegen.tir_builder import KernelBuilder
from relaxvm.codegen.workload import Workload
from relaxvm.ir import ops
from relaxvm.ir.graph import Node

Template = Callable[[KernelBuilder, Workload], None]


def choose_template(anchor: Node | None) -> Template:
    if anchor is None:
        return loops.generic
    if anchor.op is ops.MATMUL:
        return matmul.matmul
    if anchor.op is ops.CONV and not ops.is_depthwise(anchor):
        return conv.conv
    if anchor.op in (ops.CONV, ops.POOL):
        return windows.per_channel if windows.suits(anchor) else loops.generic
    if anchor.op is ops.REDUCE:
        return rows.reduce if rows.suits_reduction(anchor) else loops.generic
    return {ops.SOFTMAX: rows.softmax, ops.LAYER_NORM: rows.layer_norm, ops.CUMSUM: rows.cumsum}[anchor.op]
