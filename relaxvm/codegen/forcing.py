"""Finds the nodes whose kernels a user's forced configs name."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from relaxvm.codegen.kernels import KernelTable
from relaxvm.errors import Error
from relaxvm.ir import ops
from relaxvm.ir.graph import Module
from relaxvm.ir.primitive import Kind

Configs = Mapping[str, Mapping[str, Any]]  # by a kernel's name in the default build, or the name of one of its nodes


def force_configs(
    module: Module, configs: Configs, lowered_copy: Callable[[Module], Module], table: KernelTable
) -> None:
    """A config decides how weights are packed,  before kernels have names. So a copy goes ahead for those."""
    if not isinstance(configs, Mapping) or not all(isinstance(config, Mapping) for config in configs.values()):
        raise Error(f"configs must be a dict from the names of kernels or nodes to dicts of settings, not {configs!r}")
    for function in module.functions.values():
        for node in function.body.walk():
            node.config = {} if node.op.kind is Kind.ANCHOR else None  # the copy shares these dicts
    calls = [
        ({table.use(*node.regions).name, *(source.name for source in node.sources)}, node.regions[0].nodes)
        for function in lowered_copy(module).functions.values()
        for node in function.body.walk()
        if node.op is ops.FUSED and node.output.tensor.size != 0
    ]
    for name, config in configs.items():
        members = [member for names, nodes in calls if name in names for member in nodes]
        settable = [member.config for member in members if member.config is not None]
        if not settable:
            fault = "its kernel has nothing to set" if members else "no generated kernel has that name or that node"
            raise Error(f"cannot force the config of {name!r}: {fault}; `relaxvm inspect` lists the kernels")
        for settings in settable:
            settings.update(config)
