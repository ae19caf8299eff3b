"""Templates: functions that turn a workload and a configuration into TIR."""

from __future__ import annotations

from functools import partial

from relaxvm.codegen.choice import GENERIC, Choice
from relaxvm.codegen.settings import Settings, forced
from relaxvm.codegen.target import Target
from relaxvm.codegen.templates import attention, bands, conv, loops, matmul, rows, windows, winograd
from relaxvm.codegen.templates.tiling import Tile, pick_tile
from relaxvm.codegen.workload import Workload
from relaxvm.ir import ops
from relaxvm.ir.dims import Dim
from relaxvm.ir.graph import Node

_GENERIC = Choice(GENERIC, loops.generic)
_PRODUCTS = {
    "matmul": (matmul.matmul, matmul.choose_tile),
    "conv": (conv.conv, conv.choose_tile),
    "bands": (bands.bands, conv.choose_tile),
    "winograd": (winograd.winograd, winograd.choose_tile),
}


def choose_template(workload: Workload, target: Target) -> Choice:
    """The template for a workload's anchor, with its configuration bound."""
    anchor = workload.anchor
    if anchor is None or forced(anchor).get("template") == GENERIC:
        return _GENERIC
    if anchor.op is ops.ATTENTION:
        scores, output = (pick_tile(workload.settings, tile) for tile in attention.choose_tiles(anchor, target))
        return Choice("attention", partial(attention.attention, tiles=(scores, output)))
    if anchor.op is ops.POOL or ops.is_depthwise(anchor) or ops.is_packed_across_groups(anchor):
        return Choice("windows", windows.per_channel) if windows.suits(anchor) else _GENERIC
    if anchor.op.name in _PRODUCTS:
        name = "bands" if workload.anchors[1:] else "winograd" if ops.is_winograd(anchor) else anchor.op.name
        panels = workload.panels(anchor.inputs[1])
        tile = _product_tile(name, anchor, workload.settings, target, panels.shape[-1] if panels else None)
        return Choice(name, partial(_PRODUCTS[name][0], tile=tile))
    if anchor.op is ops.REDUCE:
        return Choice("rows", rows.reduce) if rows.suits_reduction(anchor) else _GENERIC
    return Choice(
        "rows", {ops.SOFTMAX: rows.softmax, ops.LAYER_NORM: rows.layer_norm, ops.CUMSUM: rows.cumsum}[anchor.op]
    )


def choose_packing(node: Node, target: Target, allow_winograd: bool) -> ops.Packing:
    """How a convolution's or matmul's template wants its constant weights."""
    if ops.is_depthwise(node):
        return ops.Packing(target.lanes(node.output.dtype))
    wanted = forced(node)
    if windows.suits_groups(node, target) and wanted.get("template", "conv" if wanted.keys() - {"columns"} else "windows") == "windows":
        return ops.Packing(target.lanes(node.output.dtype), across_groups=True)
    name = node.op.name
    if winograd.suits(node):
        default = "winograd" if allow_winograd and winograd.pays_off(node, target) else name
        name = "winograd" if forced(node).get("template", default) == "winograd" else name
    return ops.Packing(_product_tile(name, node, Settings(node), target, None).width, winograd=name == "winograd")


def _product_tile(template: str, node: Node, settings: Settings, target: Target, width: Dim | None) -> Tile:
    return pick_tile(settings, _PRODUCTS[template][1](node, target, None if "vectors" in forced(node) else width))
