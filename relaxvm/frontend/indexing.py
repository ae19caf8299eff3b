"""Slices and gathers."""

from __future__ import annotations

from relaxvm.frontend.registry import as_scalar, fixed_ints, ints, onnx_op
from relaxvm.ir import ops
from relaxvm.ir.axes import normalize_axes, normalize_axis
from relaxvm.ir.builder import emit
from relaxvm.ir.graph import Value


@onnx_op("Slice", since=10)
def slice_axes(x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None) -> Value:
    bounds = list(zip(ops.read_dims(starts), ops.read_dims(ends), strict=True))
    chosen = normalize_axes(range(len(bounds)) if axes is None else fixed_ints(axes, "the axes"), x.rank)
    strides = [1] * len(bounds) if steps is None else fixed_ints(steps, "the steps")
    for axis, (start, end), step in zip(chosen, bounds, strides, strict=True):
        x = ops.slice_axis(x, axis, start, end, step)
    return x


onnx_op("Slice")(lambda x, *, starts, ends, axes=None: slice_axes(x, ints(starts), ints(ends), ints(axes)))
onnx_op("Gather")(lambda x, indices, *, axis=0: ops.gather(x, indices, axis))
onnx_op("GatherND")(lambda x, indices, *, batch_dims=0: emit(ops.GATHER_ND, x, indices, batch_rank=batch_dims))


@onnx_op("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return emit(ops.GATHER_ELEMENTS, x, indices, axis=normalize_axis(axis, x.rank))


@onnx_op("Trilu")
def trilu(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    diagonal = ops.iota(x.shape[-1]) - ops.unsqueeze(ops.iota(x.shape[-2]), 1)
    offset = 0 if k is None else as_scalar(k)
    return ops.where(diagonal >= offset if upper else diagonal <= offset, x, 0)
