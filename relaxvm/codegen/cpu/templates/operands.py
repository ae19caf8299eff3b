"""Which instruction a CPU's GEMM multiplies with, and so in what form it takes its operands."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from relaxvm import dtypes
from relaxvm.codegen.cpu.isa import Cpu
from relaxvm.codegen.kernels.dot_instruction import DotInstruction
from relaxvm.codegen.tir.nodes import Load, Products
from relaxvm.ir import dims, ops
from relaxvm.ir.dims import Dim, Symbol
from relaxvm.ir.graph import Node
from relaxvm.ir.scalar import Expr
from relaxvm.ir.weight_formats.dot_panels import Bfloat16Panels, DotPanels
from relaxvm.ir.weight_formats.narrow_panels import smallest_format
from relaxvm.ir.weight_formats.panels import WeightFormat
from relaxvm.ir.weight_formats.split_panels import MOST_STEPS, saturating_steps, split_where_needed
from relaxvm.transform.weights import column_axis_of

BFLOAT16_PAIRS = DotInstruction("bfloat16", 2)
PAIRS = DotInstruction("int16", 2)  # exact on every CPU
# Of a dot product of pairs that the CPU has no instruction for.
_PORTABLE_CYCLES, _PORTABLE_SPARE_REGISTERS = 0.7, 1
_NEVER_SATURATING = 64  # the largest such weight
_MOST_SPLIT, _SAMPLED_COLUMNS = 0.25, 64  # bytes take three instructions where int16 takes four


def dot_for(node: Node, cpu: Cpu) -> DotInstruction:
    """Integers go four bytes at a time if the CPU can do that exactly, and otherwise as two int16."""
    x, weights = node.inputs
    if not ops.is_widening(node):
        return float_dot(cpu, x.dtype, ops.matmul_depth(node) if node.op is ops.MATMUL else weights.shape[-1])
    if weight_format := ops.format_of(weights):
        takes_bytes = weight_format.weights_per_step == 4
    elif (native := cpu.native_dot(x.dtype)) and native.can_saturate:
        takes_bytes = _seldom_saturates(node, cpu)
    else:
        takes_bytes = native is not None
    return DotInstruction(x.dtype, 4) if takes_bytes else PAIRS


def float_dot(cpu: Cpu, dtype: str, depth: Dim) -> DotInstruction:
    takes_pairs = dtype == "bfloat16" and cpu.native_dot(dtype) and isinstance(depth, int) and depth > 0
    return BFLOAT16_PAIRS if takes_pairs else DotInstruction(dtypes.compute_type(dtype))


def _columns_of(node: Node) -> np.ndarray:
    return np.moveaxis(np.asarray(node.inputs[1].data), column_axis_of(node) or 0, 0)


def _seldom_saturates(node: Node, cpu: Cpu) -> bool:
    """Whether no step would, or so few that splitting them pays, judging by some of the columns."""
    weights, lanes = node.inputs[1].data, cpu.lanes("int32")
    if weights is None or weights.size == 0:
        return False
    can_split = column_axis_of(node) is not None and node.attrs.get("groups", 1) == 1 and not cpu.has(Products.TILES)
    if not can_split or (columns := _columns_of(node))[0].size > MOST_STEPS:
        return max(-int(weights.min()), int(weights.max())) <= _NEVER_SATURATING
    sample = columns[:: -(-len(columns) // _SAMPLED_COLUMNS)]
    words = DotPanels(lanes, 4, sample[0].size).encode(sample)
    return bool(saturating_steps(words, lanes).mean() <= _MOST_SPLIT)


def gemm_format(node: Node, cpu: Cpu, width: int, run: Dim) -> WeightFormat:
    """For a direct convolution's or a matmul's weights. `run` elements of the left operand are contiguous."""
    if (dot := dot_for(node, cpu)).size == 1:
        return smallest_format(node.inputs[1].data, width) if node.op is ops.MATMUL else WeightFormat(width)
    panels = (Bfloat16Panels if dot.is_float_pair else DotPanels)(width, dot.size, dims.estimate(run))
    if (native := cpu.native_dot(dot.dtype)) and native.can_saturate:
        return split_where_needed(panels, _columns_of(node), cpu.lanes("int32"))
    return panels


def without_spare_registers(cpu: Cpu, dot: DotInstruction) -> Cpu:
    """The CPU as a tile sees it, if a dot product takes several instructions and needs registers of its own."""
    if dot.size == 1:
        return cpu
    native = cpu.native_dot(dot.dtype)
    return replace(cpu, registers=cpu.registers - (native.spare_registers if native else _PORTABLE_SPARE_REGISTERS))


def step_cycles(cpu: Cpu, dot: DotInstruction) -> float:
    """For one vector of totals."""
    if dot.size == 1:
        return 0.5
    native = cpu.native_dot(dot.dtype)
    return native.cycles if native else _PORTABLE_CYCLES


def word_of(dot: DotInstruction, element: Callable[[Dim], Expr], step: Dim, run: Dim) -> Expr:
    """One step of a right operand that is packed at run time."""
    if dot.is_float_pair and is_contiguous(element, run, dot):
        return dot.word_at(element(step * dot.size))
    return dot.gather_word(element, step, run)


def is_contiguous(element: Callable[[Dim], Expr], steps: Dim, dot: DotInstruction | None = None) -> bool:
    """Whether a run of elements is contiguous in memory, so that packing it would gain nothing."""
    step = Symbol("step", steps)
    sample = dot.narrowed(element(step)) if dot else element(step)
    if dot and (sample.dtype != dot.dtype or steps % dot.size != 0):
        return False
    return isinstance(sample, Load) and (steps == 1 or dims.stride_of(sample.offset, step) == 1)
