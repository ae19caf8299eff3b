"""Turns fused groups into TIR kernels. Identical groups share one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import fields, is_dataclass
from typing import NamedTuple

from relaxvm.codegen import templates
from relaxvm.codegen.target import Target
from relaxvm.codegen.templates import loops
from relaxvm.codegen.tir import Kernel
from relaxvm.codegen.tir_builder import KernelBuilder, scratch_bytes
from relaxvm.codegen.workload import Workload
from relaxvm.ir import dims, ops
from relaxvm.ir.dims import Dim, Symbol, Symbolic
from relaxvm.ir.graph import Node, Region, Value
from relaxvm.ir.primitive import Kind
from relaxvm.ir.types import symbols_in

_MAX_NAME_PARTS = 6
_INDEXING_ONLY = (ops.TRANSPOSE, ops.RESHAPE, ops.UNPACK)  # left out of a name that has anything else


class KernelUse(NamedTuple):
    """How to call a kernel for one group."""

    name: str
    dims: list[Symbol]
    scratch_bytes: Dim


class KernelTable:
    def __init__(self, target: Target, use_templates: bool = True) -> None:
        self.target = target
        self.use_templates = use_templates
        self.kernels: dict[Hashable, Kernel] = {}
        self._name_counts: Counter[str] = Counter()

    def use(self, group: Region) -> KernelUse:
        symbols = dims.in_order(group.free_symbols() | symbols_in([param.type for param in group.params]))
        key = _structure(group, symbols)
        if key not in self.kernels:
            self.kernels[key] = self._build(group, symbols)
        kernel = self.kernels[key]
        scratch = dims.substitute(scratch_bytes(kernel.scratch), dict(zip(kernel.dims, symbols, strict=True)))
        return KernelUse(kernel.name, symbols, scratch)

    def _build(self, group: Region, symbols: list[Symbol]) -> Kernel:
        name = _name_of(group)
        self._name_counts[name] += 1
        if self._name_counts[name] > 1:
            name += f"_{self._name_counts[name] - 1}"
        workload = Workload(group)
        kernel = Kernel(name, workload.buffers, symbols)
        template = templates.choose_template(workload, self.target) if self.use_templates else loops.naive
        template(KernelBuilder(kernel, self.target), workload)
        return kernel


def _name_of(group: Region) -> str:
    def label(node: Node) -> str:
        if node.op in (ops.CONV, ops.POOL):
            return f"{node.attrs.get('method', '')}_{node.op.name}{len(node.attrs['window'])}d".lstrip("_")
        return str(node.attrs["method"] if node.op is ops.REDUCE else node.op.name)

    shown = [node for node in group.nodes if node.op not in _INDEXING_ONLY] or group.nodes
    anchor = next((number for number, node in enumerate(shown) if node.op.kind is Kind.ANCHOR), 0)
    first = max(min(anchor - 2, len(shown) - _MAX_NAME_PARTS), 0)
    labels = [label(node) for node in shown[first : first + _MAX_NAME_PARTS]]
    if len(labels) == 1:
        return labels[0]
    return "_".join(["fused", *labels])


def _structure(group: Region, symbols: list[Symbol]) -> Hashable:
    """Equal for two groups exactly when they differ only in the identity of their values and symbols."""
    symbol_names = {symbol: f"s{number}" + "?" * (dims.lower(symbol) < 0) for number, symbol in enumerate(symbols)}
    numbers = {value: number for number, value in enumerate([*group.params, *(node.output for node in group.nodes)])}

    def describe(item: object) -> Hashable:
        if isinstance(item, Value):
            return numbers[item] if item.data is None else (item.type, item.data.tobytes())
        if isinstance(item, Symbolic):
            return dims.format_dim(item, symbol_names)
        if isinstance(item, tuple | list):
            return tuple(map(describe, item))
        if is_dataclass(item):
            return describe([getattr(item, field.name) for field in fields(item)])
        return repr(item)

    nodes = [(node.op.name, node.inputs, sorted(node.attrs.items()), node.output.type) for node in group.nodes]
    return describe([[param.type for param in group.params], nodes])
