"""If and Loop. A graph attribute arrives as a function from the graph's inputs to its outputs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from relaxvm.frontend.registry import onnx_op
from relaxvm.ir import ops
from relaxvm.ir.dims import Dim
from relaxvm.ir.graph import Value

Subgraph = Callable[..., list[Value]]


@onnx_op("If")
def if_else(condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> Any:
    return ops.if_else(condition, then_branch, else_branch)


@onnx_op("Loop")
def loop(trips: Value | None, condition: Value | None, *state: Value, body: Subgraph) -> Any:
    def step(iteration: Dim, *values: Value) -> list[Value]:
        return body(iteration, ops.broadcast(True, () if condition is None else condition.shape), *values)

    return ops.loop(step, state, trips=trips, condition=True if condition is None else condition)
