"""If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from relaxvm.errors import Error
from relaxvm.frontend.decisions import decide
from relaxvm.frontend.lowerings.helpers import flipped
from relaxvm.frontend.registry import onnx_op
from relaxvm.ir import dims, ops
from relaxvm.ir.axes import inverse, normalize_axis
from relaxvm.ir.builder import as_value, checking, trace_region
from relaxvm.ir.dims import Dim
from relaxvm.ir.graph import Value
from relaxvm.ir.types import TensorType

_MOST_PEELED = 2  # iterations of a loop whose state changes its rank


@dataclass(frozen=True)
class Subgraph:
    """A graph attribute. Calling it converts its nodes. A converter that returns it is replaced by its nodes."""

    graph: onnx.GraphProto
    prefix: str  # of its tensors' names, for `verify`
    convert: Callable[..., list[Value]]

    def __call__(self, *args: Any) -> list[Value]:
        return self.convert(*args)

    def declared_rank(self, position: int) -> int | None:
        if position < len(self.graph.input) and (type := self.graph.input[position].type.tensor_type).HasField("shape"):
            return len(type.shape.dim)
        return None


@onnx_op("If")
def if_else(condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> Subgraph:
    with checking() as check:
        ops.check_single(check, "a condition", condition.type, ["bool"])
    return then_branch if decide(condition) else else_branch


class _RankChanges(Exception):
    """An iteration gave a value of the loop's state another rank."""

    def __init__(self, old: Value, new: Value) -> None:
        super().__init__(f"a value of its state is {old.type} before an iteration, but {new.type} after it")


@onnx_op("Loop")
def loop(trips: Value | None, condition: Value | None, *state: Value, body: Subgraph) -> list[Value]:
    go_on = as_value(True) if condition is None else condition
    # As in ONNX Runtime, the counter and the condition are vectors of one element if the body declares them so.
    counter_shape = (1,) if body.declared_rank(0) else ()
    condition_rank = body.declared_rank(1)
    condition_shape = (1,) if (go_on.rank if condition_rank is None else condition_rank) else ()

    def step(iteration: Dim, *values: Value) -> list[Value]:
        counter = ops.reshape(as_value(iteration, "int64"), counter_shape)
        results = body(counter, ops.broadcast(True, condition_shape), *values)
        if len(results) <= len(values):
            raise Error(f"its body must return a condition and {len(values)} values of state")
        return results

    return _loop_from(0, step, trips, go_on, state)


def _loop_from(
    start: int, step: Callable[..., list[Value]], trips: Value | None, go_on: Value, state: Sequence[Value]
) -> list[Value]:
    """The iterations from `start` on. One that changes a rank, as adding a vector to a scalar does, is peeled off."""

    def steady_step(iteration: Dim, *values: Value) -> list[Value]:
        results = step(iteration + start, *values)
        for old, new in zip(values, results[1:], strict=False):
            if isinstance(old.type, TensorType) and isinstance(new.type, TensorType) and old.rank != new.rank:
                raise _RankChanges(old, new)
        return results

    try:
        remaining = trips - start if trips is not None and start else trips
        results = ops.loop(steady_step, state, trips=remaining, condition=go_on)
        return list(results) if isinstance(results, tuple) else [results]
    except _RankChanges as change:
        if start == _MOST_PEELED:
            raise Error(f"{change}, and its rank does not settle") from None
    has_trips_left = trips is None or decide(dims.is_less(start, ops.read_dims(trips)[0]))
    if not (has_trips_left and decide(ops.read_dims(ops.cast(go_on, "int64"))[0])):
        collected = trace_region(lambda: step(start, *state)).results[1 + len(state) :]
        return [*state, *map(_empty_stack, collected)]
    go_on, *first = step(start, *state)
    count = len(state)
    rest = _loop_from(start + 1, step, trips, go_on, first[:count])
    stacks = zip(first[count:], rest[count:], strict=True)
    return [*rest[:count], *(_prepended(item, stack) for item, stack in stacks)]


def _empty_stack(item: Value) -> Value:
    sizes = [size if isinstance(size, int) else 0 for size in item.shape]
    return ops.broadcast(as_value(0, item.dtype), [0, *sizes])


def _prepended(item: Value, stack: Value) -> Value:
    """A stack of no items may have other sizes than the item."""
    return ops.concat([ops.unsqueeze(item, 0), ops.reshape(stack, [stack.shape[0], *item.shape])], 0)


def _axis_first(axis: int, rank: int) -> list[int]:
    axis = normalize_axis(axis, rank)
    return [axis, *range(axis), *range(axis + 1, rank)]


@onnx_op("Scan", since=9)
def scan(
    *inputs: Value,
    body: Callable[..., list[Value]],
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    if not 0 < num_scan_inputs <= len(inputs):
        raise Error(f"it cannot scan {num_scan_inputs} of {len(inputs)} inputs")

    def each(values: Sequence[Value], *settings: Sequence[int]) -> Any:
        """Each value with its settings, which are 0 by default."""
        return zip(values, *(given or [0] * len(values) for given in settings), strict=True)

    state = inputs[:-num_scan_inputs]
    series = [
        ops.transpose(flipped(x, axis) if backward else x, _axis_first(axis, x.rank))
        for x, axis, backward in each(inputs[len(state) :], scan_input_axes, scan_input_directions)
    ]
    steps = series[0].shape[0]
    with checking() as check:
        for x in series:
            check.equal(x.shape[0], steps, "it cannot scan axes of sizes {} and {} together", steps, x.shape[0])
    results = ops.loop(lambda at, *old: [True, *body(*old, *(ops.item_at(x, at) for x in series))], state, trips=steps)
    results = results if isinstance(results, tuple) else (results,)
    return [
        *results[: len(state)],
        *(
            ops.transpose(flipped(y, 0) if backward else y, inverse(_axis_first(axis, y.rank)))
            for y, axis, backward in each(results[len(state) :], scan_output_axes, scan_output_directions)
        ),
    ]


@onnx_op("Scan")
def batched_scan(
    lengths: Value | None, *inputs: Value, body: Subgraph, num_scan_inputs: int, directions: Sequence[int] = ()
) -> Any:
    if lengths is not None:
        raise Error("sequence_lens is not supported")

    def one(*items: Value) -> list[Value]:
        return scan(*items, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions)

    return scan(*inputs, body=one, num_scan_inputs=len(inputs))
