"""Takes graphs from Dynamo, and keeps each one's executables in step with its weights and its sizes.

AOTAutograd makes a graph pure first, and itself applies mutations, aliases and autocast around each call.
"""

from __future__ import annotations

import inspect
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._export.utils import _special_op_to_preserve_cia
from torch.export.exported_program import _override_composite_implicit_decomp

from relaxvm import pipeline
from relaxvm.errors import Error
from relaxvm.frontend.pytorch.guards import OTHER_SIZES
from relaxvm.frontend.pytorch.program import plain_name
from relaxvm.pytorch.machine import Machine, collected_reports
from relaxvm.pytorch.weights import Snapshot
from relaxvm.vm.profiling.metrics import MODEL
from relaxvm.vm.profiling.report import Report, concatenated

_OPTIONS = sorted(inspect.signature(pipeline.compile).parameters.keys() - {"model", "shapes", "state", "outputs"})
_RESIZES = "nearest1d", "nearest2d", "nearest3d", "linear1d", "bilinear2d", "bicubic2d", "trilinear3d"
# AOTAutograd would turn these into a device's own kernels, or into pieces that fuse less well.
_KEPT_WHOLE = [
    *(getattr(torch.ops.aten, name).default for name in ("linear", "matmul", "scaled_dot_product_attention")),
    *(getattr(torch.ops.aten, f"upsample_{name}").vec for name in _RESIZES),
]
_MOST_MACHINES = 8  # for one graph and its weights; each holds a packed copy of them
_NEEDS_GRADIENTS = (
    "the model's outputs need gradients, and relaxvm is for inference only; "
    "call it under torch.no_grad() or torch.inference_mode()"
)


def backend(
    module: torch.fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None, mode: Any = None
) -> Callable[..., Any]:
    """`options` are those of `relaxvm.compile`. `mode` only tunes PyTorch's own compiler, and is ignored.

    Errors are raised by the first call rather than here, where Dynamo would wrap them or fall back to eager PyTorch.
    """
    if unknown := (options or {}).keys() - _OPTIONS:
        return _refusing(f"there is no option {min(unknown)!r} for torch.compile; there are {', '.join(_OPTIONS)}")
    results = (node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes)
    if any(getattr(result, "grad_fn", None) for result in results):
        return _refusing(_NEEDS_GRADIENTS)
    params = [node.meta["grapharg"] for node in module.graph.find_nodes(op="placeholder")]

    def for_inference(pure: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        facts = torch._guards.TracingContext.get().fw_metadata
        static = {*facts.static_input_indices} - {*facts.mutated_inp_runtime_indices}
        weights = [at for at in sorted(static) if all(isinstance(size, int) for size in inputs[at].shape)]
        if len(params) != len(inputs):  # it has merged arguments that alias
            return _Graph(pure, ["input"] * len(inputs), weights, [], options or {})
        numbers = [at for at, param in enumerate(params) if param.pass_arg_as_tensor]
        return _Graph(
            pure, [plain_name(param.source.name) or "input" for param in params], weights, numbers, options or {}
        )

    compiler = aot_autograd(fw_compiler=lambda *_: _refusing(_NEEDS_GRADIENTS), inference_compiler=for_inference)
    with _override_composite_implicit_decomp(dict.fromkeys(_KEPT_WHOLE, _special_op_to_preserve_cia)):
        compiled: Callable[..., Any] = compiler(module, examples)
    return compiled


def _refusing(message: str) -> Callable[..., Any]:
    def refuse(*args: Any) -> Any:
        raise Error(message)

    refuse._boxed_call = False  # type: ignore[attr-defined]
    return refuse


@dataclass
class _Instance:
    """A graph with one model's weights. Dynamo gives all models of a class the same graph."""

    snapshot: Snapshot
    watchers: list[weakref.ref[Any]]
    machines: list[Machine] = field(default_factory=list)


class _Graph:
    _boxed_call = True  # AOTAutograd then passes the arguments as one list

    def __init__(
        self,
        module: torch.fx.GraphModule,
        names: Sequence[str],
        weights: Sequence[int],
        numbers: Sequence[int],
        options: Mapping[str, Any],
    ) -> None:
        """`numbers` are Python's floats, which Dynamo passes as tensors. They are constants until they change."""
        self._module, self._names, self._weights, self._options = module, names, weights, dict(options)
        self._numbers = numbers
        self._parameters: list[int] | None = None
        self._instances: dict[tuple[int, ...], _Instance] = {}
        self._lock = threading.RLock()

    def __call__(self, args: list[Any]) -> list[Any]:
        instance = self._instance(args)
        for machine in instance.machines:
            try:
                if machine.signature.takes(args):
                    return machine.run(args)
            except Error as error:
                if OTHER_SIZES not in str(error) and not str(error).startswith(("input '", "the inputs disagree")):
                    raise
        with self._lock:
            machine = Machine(self._module, self._names, instance.snapshot.constants, args, self._options)
            instance.machines = [machine, *instance.machines[: _MOST_MACHINES - 1]]
        return machine.run(args)

    def _instance(self, args: Sequence[Any]) -> _Instance:
        if self._parameters is None:
            self._parameters = [at for at in self._weights if isinstance(args[at], torch.nn.Parameter)]
        key = tuple([id(args[at]) for at in self._parameters])
        old = self._instances.get(key)
        changed = old.snapshot.changed(args) if old else set()
        if old and not changed:
            return old
        constants = {*(old.snapshot.constants if old else [*self._weights, *self._numbers])}
        if changed.isdisjoint(self._parameters):
            constants -= changed  # buffers and numbers that change by themselves become inputs
        weights, numbers = ([at for at in part if at in constants] for part in (self._weights, self._numbers))
        watchers = [weakref.ref(args[at], lambda _: self._instances.pop(key, None)) for at in self._parameters]
        self._instances[key] = new = _Instance(Snapshot(args, weights, numbers), watchers)
        return new


def profile(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Calls a model from `torch.compile`, and explains each graph that relaxvm runs for it, in order."""
    token = collected_reports.set(reports := list[Report]())
    try:
        model(*args, **kwargs)
    finally:
        collected_reports.reset(token)
    if not reports:
        raise Error("the call ran no graph on relaxvm; pass the result of torch.compile(model, backend='relaxvm')")
    report, original = concatenated(reports), getattr(model, "_orig_mod", model)
    report.configuration[MODEL] = getattr(original, "__name__", type(original).__name__)
    return report
