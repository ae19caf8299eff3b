"""Turns fused groups into TIR kernels, and names them and the offloaded subgraphs. Identical ones share a name."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import fields, is_dataclass
from typing import NamedTuple

from relaxvm.codegen import templates
from relaxvm.codegen.cuda import templates as gpu_templates
from relaxvm.codegen.cuda.builder import GpuBuilder
from relaxvm.codegen.target import CudaTarget, Target
from relaxvm.codegen.templates import loops
from relaxvm.codegen.tir import Kernel
from relaxvm.codegen.tir_builder import KernelBuilder, scratch_bytes
from relaxvm.codegen.workload import Workload
from relaxvm.ir import dims
from relaxvm.ir.dims import Dim, Symbol, Symbolic
from relaxvm.ir.graph import Node, Region, Value
from relaxvm.ir.naming import name_of
from relaxvm.ir.types import symbols_in
from relaxvm.vm.executable import Offload


class KernelUse(NamedTuple):
    """How to call a kernel for one group."""

    kind: str
    name: str
    numbers: list[Dim]  # its dimensions, then a CPU's scratch bytes or a GPU's grid


class KernelTable:
    def __init__(self, target: Target | CudaTarget, use_templates: bool = True) -> None:
        self.target = target
        self.use_templates = use_templates
        self.kernels: dict[Hashable, Kernel] = {}
        self.offloads: dict[str, Offload] = {}
        self._offload_names: dict[Hashable, str] = {}
        self._name_counts: Counter[tuple[str, str]] = Counter()

    def use(self, group: Region) -> KernelUse:
        symbols = dims.in_order(group.free_symbols() | symbols_in([param.type for param in group.params]))
        key = _structure(group, symbols)
        if key not in self.kernels:
            self.kernels[key] = self._build(group, symbols)
        kernel = self.kernels[key]
        own_symbols = dict(zip(kernel.dims, symbols, strict=True))
        launch = [dims.substitute(size, own_symbols) for size in kernel.grid or [scratch_bytes(kernel.scratch)]]
        return KernelUse("cuda" if kernel.grid else "llvm", kernel.name, [*symbols, *launch])

    def use_offload(self, node: Node) -> str:
        name, backend, spec = (node.attrs[key] for key in ("name", "backend", "spec"))
        key = name, backend, spec if isinstance(spec, bytes) else repr(spec), tuple(value.type for value in node.inputs)
        if key not in self._offload_names:
            self._offload_names[key] = f"{self._numbered(name, backend)}_{backend}"
            self.offloads[self._offload_names[key]] = Offload(backend, spec)
        return self._offload_names[key]

    def _numbered(self, name: str, backend: str = "") -> str:
        earlier = self._name_counts[name, backend]
        self._name_counts[name, backend] += 1
        return f"{name}_{earlier}" if earlier else name

    def _build(self, group: Region, symbols: list[Symbol]) -> Kernel:
        workload = Workload(group)
        kernel = Kernel(self._numbered(name_of(group.nodes)), workload.buffers, symbols)
        if isinstance(self.target, CudaTarget):
            gpu_templates.choose_template(workload)(GpuBuilder(kernel), workload)
        else:
            template = templates.choose_template(workload, self.target) if self.use_templates else loops.naive
            template(KernelBuilder(kernel, self.target), workload)
        return kernel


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
