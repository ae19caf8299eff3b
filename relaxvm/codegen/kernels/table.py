"""Turns fused groups into TIR kernels, and names them and the offloaded subgraphs. Identical ones share a name."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

from relaxvm.codegen.kernels import debug_info
from relaxvm.codegen.kernels.settings import forced
from relaxvm.codegen.kernels.target import Dump, Progress, Target
from relaxvm.codegen.kernels.template import GENERIC, Template
from relaxvm.codegen.kernels.workload import Workload
from relaxvm.codegen.tir import verifier
from relaxvm.codegen.tir.nodes import THREADS, For, Kernel, Products
from relaxvm.codegen.tir.printer import format_kernel
from relaxvm.ir import dims, ops
from relaxvm.ir.dims import Dim, Symbol, Symbolic
from relaxvm.ir.graph import Node, Region, Value, total_flops
from relaxvm.ir.module import Module
from relaxvm.ir.primitive import Precision
from relaxvm.ir.printer import format_attribute
from relaxvm.ir.types import symbols_in
from relaxvm.partition.naming import name_of
from relaxvm.vm.format.debug_info import DebugInfo, KernelInfo
from relaxvm.vm.format.program import Offload


class KernelUse(NamedTuple):
    """How to call a kernel or a library for one node."""

    kind: str
    name: str
    symbols: list[Symbol]
    launch: Sequence[Dim] = ()  # a CPU's scratch bytes, or a GPU's grid


class KernelTable:
    def __init__(self, target: Target, only_template: Template | None = None) -> None:
        self.target, self._only_template = target, only_template
        self._launches: dict[
            str, tuple[list[Symbol], Sequence[Dim]]
        ] = {}  # a kernel's symbols, and its operands in them
        self.offloads: dict[str, Offload] = {}
        self.debug_info = DebugInfo()
        self._names: dict[Hashable, str] = {}
        self._groups: dict[Region, tuple[str, list[Symbol]]] = {}
        self._offload_names: dict[Hashable, str] = {}
        self._name_counts: Counter[tuple[str, str]] = Counter()

    def name(self, group: Region) -> str:
        if group not in self._groups:
            symbols = symbols_of(group)
            key = _structural_key(group, symbols)
            if key not in self._names:
                self._names[key] = self._numbered(name_of(group.nodes))
            self._groups[group] = self._names[key], symbols
        return self._groups[group][0]

    def build(self, module: Module, write: Dump, report: Progress) -> Iterator[Kernel]:
        """Writes each distinct kernel of a fused module. It keeps none, since their TIR takes much memory."""
        distinct: dict[str, Region] = {}
        for node in (node for function in module.functions.values() for node in function.body.walk()):
            if node.op is ops.FUSED and node.output.tensor.size != 0:
                distinct.setdefault(self.name(*node.regions), *node.regions)
        for number, (name, group) in enumerate(distinct.items()):
            report(name, number, len(distinct))
            kernel = self._build(group, self._groups[group][1])
            self._launches[name] = kernel.dims, self.target.launch_operands(kernel)
            write(f"kernels/{name}.tir", self.debug_info.kernels[name].tir.__str__)
            yield kernel

    def use(self, group: Region) -> KernelUse:
        """For a group whose kernel has been built."""
        name, symbols = self._groups[group]
        kernel_symbols, launch = self._launches[name]
        own = dict(zip(kernel_symbols, symbols, strict=True))
        return KernelUse(self.target.kind, name, symbols, [dims.substitute(size, own) for size in launch])

    def use_offload(self, node: Node) -> KernelUse:
        label, backend, spec = (node.attrs[key] for key in ("name", "backend", "spec"))
        types, flops = tuple(value.type for value in node.inputs), node.attrs.get("flops", 0)
        symbols = dims.in_order(symbols_in([flops, node.attrs.get("type")]))
        key = label, backend, spec if isinstance(spec, bytes) else repr(spec), types, flops, *symbols
        if key not in self._offload_names:
            name = self._offload_names[key] = f"{self._numbered(label, backend)}_{backend}"
            self.offloads[name] = Offload(backend, spec)
            summary = f"{label}({', '.join(map(str, types))}) on {backend}"
            graph = f"{summary}\n{format_attribute('spec', spec)}"
            self.debug_info.kernels[name] = KernelInfo(
                backend, {}, "library", debug_info.formula(flops, symbols), graph
            )
            self.debug_info.precisions[name] = debug_info.offload_precisions(node)
        return KernelUse(backend, self._offload_names[key], symbols)

    def _numbered(self, name: str, backend: str = "") -> str:
        earlier = self._name_counts[name, backend]
        self._name_counts[name, backend] += 1
        return f"{name}_{earlier}" if earlier else name

    def _build(self, group: Region, symbols: list[Symbol]) -> Kernel:
        workload = Workload(group).with_checked_sizes()
        kernel = Kernel(self.name(group), workload.buffers, symbols)
        kernel.products = set(filter(None, map(_products_of, workload.anchors)))
        template = workload.anchor.template if workload.anchor else self.target.templates[-1]
        if self._only_template and all(anchor.op.define for anchor in workload.anchors):
            template = self._only_template
        template.emit(self.target.builder(kernel), workload)
        if os.environ.get("RELAXVM_VERIFY"):
            verifier.verify(kernel)
        self.debug_info.kernels[kernel.name] = KernelInfo(
            template.name,
            self._close_settings(workload, template),
            _how_chosen(workload, template),
            debug_info.formula(total_flops(group.nodes), symbols),
            debug_info.describe(group),
            format_kernel(kernel),
            [debug_info.formula(size, symbols) for size in workload.part],
            _saving(workload.anchor),
        )
        self.debug_info.precisions[kernel.name] = debug_info.kernel_precisions(group)
        self.debug_info.outlines[kernel.name] = self.target.outline(kernel)
        self.debug_info.rearrangements[kernel.name] = debug_info.rearrangements(group)
        loop = kernel.body[-1]
        assert isinstance(loop, For)
        self.debug_info.items[kernel.name] = debug_info.formula(loop.stop, [*symbols, THREADS])
        return kernel

    def _close_settings(self, workload: Workload, template: Template) -> dict[str, Any]:
        """Returns the kernel's config. The settings of a chain's later stages are numbered from 2."""
        first, *later = workload.all_settings
        first.close(template.name, self.target.rivals_of(workload.anchor) if workload.anchor else ())
        config = dict(first.chosen)
        for number, (settings, anchor) in enumerate(zip(later, workload.anchors[1:], strict=True), 2):
            settings.close(anchor.template.name, ())
            config |= {f"{name}{number}": value for name, value in settings.chosen.items()}
        return config


def _products_of(anchor: Node) -> Products | None:
    if ops.is_widening(anchor):
        return Products.BYTES
    is_bfloat16 = anchor.op.precision is Precision.PRODUCT and anchor.output.dtype == "bfloat16"
    return Products.BFLOAT16 if is_bfloat16 else None


def _how_chosen(workload: Workload, template: Template) -> str:
    if workload.settings.is_tuned:
        return "tuned"
    if any(map(forced, workload.anchors)):
        return "forced"
    return "generic" if template.name == GENERIC else "default"


def _saving(anchor: Node | None) -> float:
    if anchor is None or not anchor.inputs or (weight_format := ops.format_of(anchor.inputs[-1])) is None:
        return 1
    return weight_format.saving(anchor.attrs.get("window", ()))


def symbols_of(group: Region) -> list[Symbol]:
    return dims.in_order(group.free_symbols() | symbols_in([param.type for param in group.params]))


def _structural_key(group: Region, symbols: list[Symbol]) -> Hashable:
    """Equal for two groups exactly when they differ only in the identity of their values and symbols."""
    symbol_names = {symbol: f"s{number}>={dims.lower(symbol)}" for number, symbol in enumerate(symbols)}
    numbers = {value: number for number, value in enumerate([*group.params, *(node.output for node in group.nodes)])}

    def describe(item: object) -> Hashable:
        if isinstance(item, Value):
            return numbers[item] if item.data is None else (item.type, item.data.tobytes())
        if isinstance(item, Symbolic):
            return dims.format_dim(item, symbol_names)
        if isinstance(item, tuple | list):
            return tuple(map(describe, item))
        if is_dataclass(item):
            return describe([type(item).__name__, *(getattr(item, field.name) for field in fields(item))])
        return repr(item)

    nodes = [(node.op.name, node.inputs, sorted(node.attrs.items()), node.output.type) for node in group.nodes]
    schedules = [(node.template.name, dict(forced(node))) for node in group.nodes if node.template]
    return describe([[param.type for param in group.params], nodes, schedules])
