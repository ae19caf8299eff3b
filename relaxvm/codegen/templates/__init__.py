"""Templates: functions that turn a workload and a configuration into TIR."""

from __future__ import annotations

from functools import partial

from relaxvm.codegen.choice import GENERIC, Choice, forced, setting
from relaxvm.codegen.target import Target
from relaxvm.codegen.templates import attention, conv, loops, matmul, rows, windows, winograd
from relaxvm.codegen.templates.tiling import Tile
from relaxvm.codegen.workload import Workload
from relaxvm.ir import ops
from relaxvm.ir.dims import Dim
from relaxvm.ir.graph import Node

_ROWS, _VECTORS = range(1, 17), range(1, 9)  # that may be forced
_GENERIC = Choice(GENERIC, loops.generic)
_PRODUCTS = {
    "matmul": (matmul.matmul, matmul.choose_tile),
    "conv": (conv.conv, conv.choose_tile),
    "winograd": (winograd.winograd, winograd.choose_tile),
}


def choose_template(workload: Workload, target: Target) -> Choice:
    """The template for a workload's anchor, with its configuration bound."""
    anchor = workload.anchor
    if anchor is None or forced(anchor).get("template") == GENERIC:
        return _GENERIC
    if anchor.op is ops.ATTENTION:
        scores, output = (_forced_tile(anchor, tile) for tile in attention.choose_tiles(anchor, target))
        return Choice("attention", partial(attention.attention, tiles=(scores, output)), _config(scores))
    if anchor.op is ops.POOL or ops.is_depthwise(anchor):
        return Choice("windows", windows.per_channel) if windows.suits(anchor) else _GENERIC
    if anchor.op.name in _PRODUCTS:
        name, panels = "winograd" if ops.is_winograd(anchor) else anchor.op.name, workload.panels(anchor.inputs[1])
        tile = _product_tile(name, anchor, target, panels.shape[-1] if panels else None)
        return Choice(name, partial(_PRODUCTS[name][0], tile=tile), _config(tile))
    if anchor.op is ops.REDUCE:
        return Choice("rows", rows.reduce) if rows.suits_reduction(anchor) else _GENERIC
    return Choice(
        "rows", {ops.SOFTMAX: rows.softmax, ops.LAYER_NORM: rows.layer_norm, ops.CUMSUM: rows.cumsum}[anchor.op]
    )


def choose_packing(node: Node, target: Target, allow_winograd: bool) -> ops.Packing:
    """How a convolution's or matmul's template wants its constant weights."""
    if ops.is_depthwise(node):
        return ops.Packing(target.lanes(node.output.dtype))
    name = node.op.name
    if winograd.suits(node):
        default = "winograd" if allow_winograd and winograd.pays_off(node, target) else name
        name = "winograd" if forced(node).get("template", default) == "winograd" else name
    return ops.Packing(_product_tile(name, node, target, None).width, winograd=name == "winograd")


def _product_tile(template: str, node: Node, target: Target, width: Dim | None) -> Tile:
    return _forced_tile(node, _PRODUCTS[template][1](node, target, None if "vectors" in forced(node) else width))


def _forced_tile(node: Node, tile: Tile) -> Tile:
    return Tile(setting(node, "rows", tile.rows, _ROWS), setting(node, "vectors", tile.vectors, _VECTORS), tile.lanes)


def _config(tile: Tile) -> dict[str, int]:
    return {"rows": tile.rows, "vectors": tile.vectors}
