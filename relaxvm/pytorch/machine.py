"""A graph as one executable, with tensors passed to and from its VM without copies."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from relaxvm import pipeline
from relaxvm.cache import chosen_folder
from relaxvm.codegen.garbage import collecting_garbage_rarely
from relaxvm.errors import Error
from relaxvm.pytorch.exporting import program_of
from relaxvm.pytorch.signature import Signature
from relaxvm.tools.explain.explain import explain
from relaxvm.vm.machine import VirtualMachine
from relaxvm.vm.profiling.report import Report

collected_reports: ContextVar[list[Report] | None] = ContextVar("collected_reports", default=None)

_IN_NUMPY = {torch.float32, torch.float64, torch.float16, torch.int64, torch.int32, torch.uint8, torch.bool}


class Machine:
    def __init__(
        self,
        module: torch.fx.GraphModule,
        names: Sequence[str],
        weights: Sequence[int],
        args: Sequence[Any],
        options: Mapping[str, Any],
    ) -> None:
        self.signature = signature = Signature(module.graph, weights, args)
        self._traced = [node.meta["val"] for node in signature.outputs]
        if not self._traced:
            return
        target, device = placement([*args, *self._traced])
        options = {"target": target, "cache": True, "threads": torch.get_num_threads(), **options}
        options["cache"] = chosen_folder(options["cache"])
        # The caller's modes, and those in which AOTAutograd makes a first call, would disturb the tracing.
        with _disable_current_modes(), torch.inference_mode(False), torch.no_grad(), collecting_garbage_rarely():
            executable = pipeline.compile(program_of(module, names, signature, args), **options)
        self._vm = VirtualMachine(executable, device, threads=options["threads"])
        self._names = [spec.name for spec in executable.inputs]

    def run(self, args: Sequence[Any]) -> list[Any]:
        if not self._traced:
            return self.signature.results(args, [])
        inputs = [*map(_to_array, self.signature.inputs(args))]
        outputs = self._vm.run(dict(zip(self._names, inputs, strict=True)))
        if (reports := collected_reports.get()) is not None:
            reports.append(explain(self._vm, "main", *inputs))
        return self.signature.results(args, [*map(_from_array, outputs, self._traced)])


def placement(values: Sequence[Any]) -> tuple[str, str | None]:
    """The target and the device. Beside a GPU's tensors, those on the CPU are copied there."""
    devices = {value.device for value in values if isinstance(value, torch.Tensor)} - {torch.device("cpu")}
    if not devices:
        return "llvm", None
    device, *others = sorted(devices, key=str)
    if others or device.type != "cuda":
        names = " and ".join(map(str, [device, *others]))
        raise Error(f"the graph has tensors on {names}, but relaxvm runs on the CPU or on one CUDA device")
    return "cuda -arch=sm_{}{}".format(*torch.cuda.get_device_capability(device)), str(device)


def _to_array(tensor: torch.Tensor) -> Any:
    if tensor.is_cpu and tensor.dtype in _IN_NUMPY:
        return tensor.numpy(force=True)  # quicker than DLPack
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).detach().contiguous()


def _from_array(array: Any, traced: Any) -> Any:
    if not isinstance(traced, torch.Tensor):
        return array.item()
    if not isinstance(array, np.ndarray):
        tensor = torch.from_dlpack(array)
    elif array.dtype.isbuiltin == 1:
        tensor = torch.from_numpy(array)
    else:  # PyTorch does not know ml_dtypes
        tensor = torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
    if traced.dtype.is_complex:
        tensor = torch.view_as_complex(tensor)
    return tensor.to(traced.device, traced.dtype)
