"""Templates: functions that turn a workload and a configuration into TIR."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from relaxvm.codegen.target import Target
from relaxvm.codegen.templates import attention, conv, loops, matmul, rows, windows, winograd
from relaxvm.codegen.tir_builder import KernelBuilder
from relaxvm.codegen.workload import Workload
from relaxvm.ir import ops
from relaxvm.ir.graph import Node

Template = Callable[[KernelBuilder, Workload], None]

_PRODUCTS = {ops.MATMUL: (matmul.matmul, matmul.choose_tile), ops.CONV: (conv.conv, conv.choose_tile)}


def choose_template(workload: Workload, target: Target) -> Template:
    """The template for a workload's anchor, with its default configuration bound."""
    anchor = workload.anchor
    if anchor is None:
        return loops.generic
    if anchor.op is ops.ATTENTION:
        return partial(attention.attention, tiles=attention.choose_tiles(anchor, target))
    if anchor.op is ops.POOL or ops.is_depthwise(anchor):
        return windows.per_channel if windows.suits(anchor) else loops.generic
    if anchor.op in _PRODUCTS:
        template, choose_tile = (
            (winograd.winograd, winograd.choose_tile) if ops.is_winograd(anchor) else _PRODUCTS[anchor.op]
        )
        panels = workload.panels(anchor.inputs[1])
        return partial(template, tile=choose_tile(anchor, target, panels.shape[-1] if panels else None))
    if anchor.op is ops.REDUCE:
        return rows.reduce if rows.suits_reduction(anchor) else loops.generic
    return {ops.SOFTMAX: rows.softmax, ops.LAYER_NORM: rows.layer_norm, ops.CUMSUM: rows.cumsum}[anchor.op]


def choose_packing(node: Node, target: Target, allow_winograd: bool) -> ops.Packing:
    """How a convolution's or matmul's template wants its constant weights."""
    if ops.is_depthwise(node):
        return ops.Packing(target.lanes(node.output.dtype))
    if allow_winograd and winograd.suits(node) and winograd.pays_off(node, target):
        return ops.Packing(winograd.choose_tile(node, target, None).width, winograd=True)
    _, choose_tile = _PRODUCTS[node.op]
    return ops.Packing(choose_tile(node, target, None).width)
