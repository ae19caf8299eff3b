"""The one place that orders the passes."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from relaxvm import dtypes, files, limits, plugins
from relaxvm.cache import cached
from relaxvm.codegen.generate import generate
from relaxvm.codegen.kernels.table import KernelTable
from relaxvm.codegen.kernels.target import Pass, Progress, Target
from relaxvm.codegen.kernels.template import Template
from relaxvm.codegen.target import parse_target
from relaxvm.codegen.tuning.apply import Tuning
from relaxvm.codegen.tuning.forcing import Configs, default_calls, force_configs
from relaxvm.errors import Error, refusing_deep_recursion, reporting_out_of_memory
from relaxvm.frontend.models import identity_of, import_any
from relaxvm.ir import Function, Module, provenance, verify
from relaxvm.ir.graph import Region
from relaxvm.ir.ops import CACHE_ATTENTION
from relaxvm.partition.backend import Backend
from relaxvm.partition.fusion import fuse
from relaxvm.partition.offload import offload
from relaxvm.state import STEP
from relaxvm.transform.block_weights import find_block_weights, kept_small
from relaxvm.transform.cleanup import clone, cse, remove_dead_code, separate_results
from relaxvm.transform.fold import dequantizations, fold_constants
from relaxvm.transform.in_place import copy_updated_tensors, remove_needless_copies
from relaxvm.transform.layout import settle_layout
from relaxvm.transform.lower_qdq import lower_qdq
from relaxvm.transform.packing import pack_weights
from relaxvm.transform.precision import use_half, use_half_weights
from relaxvm.transform.projections import merge_projections
from relaxvm.transform.recognize_ops import (
    recognize_cached_attention,
    recognize_ops,
    recognize_rms_norm,
    recognize_tanh_gelu,
)
from relaxvm.transform.scans import place_scan_results
from relaxvm.transform.simplify import simplify
from relaxvm.transform.state.attention import attend_to_caches
from relaxvm.transform.state.pairs import state_pairs
from relaxvm.transform.state.step import keep_state
from relaxvm.transform.weights import fold_into_weights
from relaxvm.vm.bytecode import OWN_KINDS
from relaxvm.vm.executable import Executable, named_after
from relaxvm.vm.format import verifier
from relaxvm.vm.format.program import Refusal, sharing_constants
from relaxvm.vm.host.loader import with_host_code
from relaxvm.vm.machine import VirtualMachine
from relaxvm.vm.profiling.timing import check_count

_LOWERING: list[Pass] = [
    ("dead_code", remove_dead_code),
    ("scans", place_scan_results),
    ("separate_results", separate_results),
    ("copy_updated", copy_updated_tensors),
    ("provenance", provenance.spread_forward),
]
_SELECT = "select_templates"
_FALLBACK = "onnxruntime"  # it has no patterns, and takes its nodes from the importer


@dataclass(frozen=True)
class Recipe:
    """The options that decide which kernels a model becomes."""

    target: Target
    winograd: bool = True
    half: str | None = None  # a 16-bit float to compute in
    backends: Mapping[str, Backend] = field(default_factory=dict)
    has_fallback: bool = False
    int8_activations: bool = False

    @staticmethod
    def of(
        target: Any,
        offload: Any,
        dtype: Any,
        winograd: bool,
        int8_activations: bool = False,
        threads: int | None = None,
    ) -> Recipe:
        machine, names, half = parse_target(target), _backend_names(offload), _half_type(dtype)
        machine = machine if threads is None else machine.for_threads(tuning_threads(machine, threads))
        backends = {name: _load_backend(name, machine) for name in names if name != _FALLBACK}
        machine.check_toolchain()
        return Recipe(machine, winograd, half, backends, _FALLBACK in names, int8_activations)

    @property
    def identity(self) -> object:
        """As plain data, for the cache."""
        backends = [(name, plugins.version_of(name)) for name in self.backends]
        return self.target.identity, self.winograd, self.half, backends, self.has_fallback, self.int8_activations

    def module_of(
        self,
        model: Any,
        shapes: Mapping[str, Sequence[int | str]] | None,
        state: Any = None,
        outputs: Sequence[str] | None = None,
    ) -> Module:
        if isinstance(model, Module):
            if outputs is not None:
                raise Error("outputs= applies to ONNX models; a module's functions return their own")
            if shapes:
                raise Error("shapes= applies to ONNX models; a module's inputs already have their shapes")
            verify(model)
            return model
        from relaxvm.contrib_byoc.onnxruntime.fallback import Fallback  # onnx is slow to import

        return import_any(model, shapes or {}, Fallback if self.has_fallback else None, state, outputs)

    def graph_passes(self, refusals: list[Refusal], has_state: bool = False) -> list[Pass]:
        quantized_weights = None if self.backends else kept_small  # libraries take floats
        passes: list[Pass] = [
            ("fold_constants", partial(fold_constants, evaluate=_evaluate, sparing=dequantizations)),
            ("cse", cse),
            ("simplify", simplify),
            ("recognize_ops", recognize_ops),
            *([("cached_attention", recognize_cached_attention)] if has_state else []),
            ("layout", settle_layout),
            ("cse", cse),
            ("lower_qdq", partial(lower_qdq, operand_type=self.target.byte_type)),
            ("block_weights", partial(find_block_weights, allows_int8=self.int8_activations)),
            ("fold_constants", partial(fold_constants, evaluate=_evaluate, sparing=quantized_weights)),
            ("fold_into_weights", fold_into_weights),
        ]
        if "cublas" in self.backends:  # while it is still all in one type
            passes += [("tanh_gelu", recognize_tanh_gelu)]
        if self.half:  # after weights have taken in their scales at full precision
            is_worth_converting = self.half == "float16" or self.target.multiplies_bfloat16
            narrow = partial(use_half if is_worth_converting else use_half_weights, dtype=self.half)
            passes += [(self.half, narrow), ("block_weights", find_block_weights), ("cse", cse)]
        return [*passes, *self._offloading_passes(refusals), *self.target.passes_before_templates()]

    def _offloading_passes(self, refusals: list[Refusal]) -> list[Pass]:
        """They come before weights are packed for our own kernels. A GPU's libraries take merged projections."""

        def offloading(body: Region) -> None:
            offload(body, self.backends, self.target.description, lambda *why: refusals.append(Refusal(*why)))
            remove_dead_code(body)

        projections: Pass = "projections", merge_projections
        if not self.backends:
            return [projections]
        if self.target.device == "cuda":  # after cse, layers share what was made for them, such as a padded mask
            return [projections, ("offload", offloading), ("cse", cse)]
        return [("offload", offloading), projections]

    def kernel_passes(self, chains: bool = True, as_released: bool = False) -> list[Pass]:
        """These heed the nodes' configs. `as_released` gives the kernels that released tuning records are for."""
        target, avoid = self.target, () if self.winograd else ("winograd",)
        return [
            *([] if as_released else [("rms_norm", recognize_rms_norm)]),
            (_SELECT, partial(target.select_templates, avoid=avoid, as_released=as_released)),
            ("pack_weights", partial(pack_weights, choose_format=target.weight_format)),
            *target.passes_before_fusion(as_released),
            *_LOWERING,
            ("fuse", partial(fuse, as_released=as_released)),
            *(target.passes_after_fusion(as_released) if chains else []),
            ("in_place", remove_needless_copies),
        ]

    def keep_state(self, module: Module, pairs: Mapping[int, int]) -> None:
        """It comes after the graph passes, which would move or merge its views of the caches."""
        if pairs:
            keep_state(module, pairs)
            if self.target.has_template_for(CACHE_ATTENTION):
                attend_to_caches(module.functions[STEP].body)

    def minimal_passes(self) -> list[Pass]:
        """They leave the weights unpacked, which Winograd's algorithm cannot work with."""
        return [(_SELECT, partial(self.target.select_templates, avoid=("winograd",))), *_LOWERING, ("fuse", fuse)]

    def build(self, module: Module, **options: Any) -> Executable:
        choices = {name: getattr(self, name) for name in ("winograd", "half", "backends", "int8_activations")}
        return build(module, self.target, **choices, **options)

    def lowered(self, module: Module) -> Module:
        return _after(self.graph_passes([]) + self.kernel_passes(), module)


def tuning_threads(target: Target, threads: int | None) -> int:
    """The number that a database's records are kept under."""
    return target.tuning_threads(limits.usable_cores() if threads is None else check_count("threads", threads, 1))


@refusing_deep_recursion()
@reporting_out_of_memory("compiling")
@files.tracking_inputs()
def compile(
    model: Any,
    target: str | Sequence[str] = "llvm",
    *,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    state: Mapping[str, str] | str | None = None,
    offload: Sequence[str] = (),
    dtype: str | None = None,
    tuning: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    winograd: bool = True,
    int8_activations: bool = False,
    configs: Configs | None = None,
    dump: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
    outputs: Sequence[str] | None = None,
    cache: str | os.PathLike[str] | None = None,
) -> Executable:
    """Compiles an ONNX model (a path, bytes or an `onnx.ModelProto`), a `torch.export.ExportedProgram` or its `.pt2`
    file, or a `relaxvm.ir.Module`.

    With a list of CPUs as `target`, it holds a variant for each, and a machine runs the best that it can.
    `shapes` pins inputs; dimensions left unpinned stay dynamic. `offload` names backends, in order of priority.
    `dtype="float16"` or `"bfloat16"` computes a float32 model in half precision. `tuning` is a database from
    `relaxvm.tune`. `threads` picks its records and shapes the kernels; the code runs on any number.
    `winograd=False` keeps every convolution direct.
    `state` names the output that feeds each input which `vm.session()` is to keep; "auto" pairs the usual names.
    `int8_activations` lets products with quantized weights round their other operand to 8 bits.
    `configs` forces the template or its config for the kernels or nodes that it names. `dump` is a folder for the graph
    after each pass, and each kernel's TIR and code. `progress(what, done, total)` is called before each step.
    `outputs` names the tensors to return, inner ones too. `cache` is a folder that keeps builds for later calls.
    """
    names = target if isinstance(target, list | tuple) and target else [target]
    every_recipe = [Recipe.of(name, offload, dtype, winograd, int8_activations, threads) for name in names]
    recipes = list({recipe.target: recipe for recipe in every_recipe}.values())  # one for each distinct target
    if len(recipes) > 1 and any(recipe.target.device != "cpu" for recipe in recipes):
        raise Error("only CPUs can share an executable; compile each GPU target by itself")
    count = tuning_threads(recipes[0].target, threads)
    tunings = [
        None if tuning is None else Tuning(tuning, item.target.tuning_description, count, winograd) for item in recipes
    ]

    imported = functools.cache(lambda: recipes[0].module_of(model, shapes, state, outputs))

    def build_all() -> Executable:
        if progress:
            progress("import", 0, 1)
        variants = []
        with recipes[0].target.warming_up():
            module = imported()
            for number, (recipe, tuned) in enumerate(zip(recipes, tunings, strict=True), 1):
                folder = dump if dump is None or len(recipes) == 1 else Path(dump, f"variant-{number}")
                attempt = partial(
                    recipe.build, module, state=state, tuning=tuned, configs=configs, dump=folder, progress=progress
                )
                executable = attempt()
                if tuned and tuned.drop_unhonoured():
                    executable = attempt()
                variants.append(executable.program)
        return Executable(sharing_constants([with_host_code(program) for program in variants]))

    if cache is None or dump is not None:
        return named_after(model, build_all())
    if isinstance(model, Module):
        raise Error("cache= applies to ONNX models; save a module's executable instead")
    choices = (
        [recipe.identity for recipe in recipes],
        shapes or None,
        state,
        configs,
        outputs,
        [item and item.identity for item in tunings],
    )
    return named_after(model, cached(cache, lambda: (identity_of(model, imported), choices), build_all))


def _backend_names(offload: Any) -> list[str]:
    if offload is None:
        return []
    names = [offload] if isinstance(offload, str) else offload
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise Error(f"offload must be a list of backends' names, in order of priority, not {offload!r}")
    return list(names)


def _half_type(dtype: Any) -> str | None:
    try:
        name = "float32" if dtype is None else dtypes.check(dtype)
        return {"float16": name, "bfloat16": name, "float32": None}[name]
    except (Error, ValueError, SyntaxError, KeyError):
        choices = "'float16', 'bfloat16', or 'float32' to leave the model as it is"
        raise Error(f"dtype must be {choices}, not {dtype!r}") from None


def _load_backend(name: str, target: Target) -> Backend:
    backend = plugins.load(plugins.BACKENDS, name)
    if not isinstance(backend, Backend) or name in OWN_KINDS:
        raise Error(f"the entry point '{name}' must be a relaxvm.byoc.Backend, under a name that relaxvm does not use")
    if backend.device != target.device:
        wanted = "cuda" if backend.device == "cuda" else "llvm"
        raise Error(f"the backend '{name}' needs the target '{wanted}', not '{target.description}'")
    return backend


def build(
    module: Module,
    target: Target,
    *,
    optimize: bool = True,
    only_template: Template | None = None,
    winograd: bool = True,
    half: str | None = None,
    int8_activations: bool = False,
    backends: Mapping[str, Backend] | None = None,
    state: Mapping[str, str] | str | None = None,
    configs: Configs | None = None,
    tuning: Tuning | None = None,
    dump: files.PathLike | None = None,
    progress: Progress | None = None,
) -> Executable:
    """Without `optimize` the graph is not rewritten. `only_template` writes every kernel."""
    if not module.functions:
        raise Error("the module has no functions")
    report = progress or (lambda *_: None)
    write = partial(_dump, dump)
    module = _copy(module)
    refusals: list[Refusal] = []
    recipe = Recipe(target, winograd, half, backends or {}, int8_activations=int8_activations)
    pairs = {} if state is None else state_pairs(module, state)
    graph_passes = recipe.graph_passes(refusals, bool(pairs)) if optimize else []
    passes = graph_passes + (recipe.kernel_passes(not only_template) if optimize else recipe.minimal_passes())
    write("00-import.txt", module.__str__)
    for number, (name, run) in enumerate(passes):
        report(name, number, len(passes))
        if number == len(graph_passes):
            recipe.keep_state(module, pairs)
            _configure(module, recipe, configs, tuning)
        for function in module.functions.values():
            run(function.body)
        write(f"{number + 1:02}-{name}.txt", module.__str__)
        if os.environ.get("RELAXVM_VERIFY"):
            verify(module)

    executable = generate(module, KernelTable(target, only_template), dict.fromkeys(refusals), write, report)
    if os.environ.get("RELAXVM_VERIFY"):
        verifier.verify(executable.program)
    return executable


def build_kernels(module: Module, target: Target, winograd: bool) -> Executable:
    """For a module that has been through the graph passes, and whose nodes have their configs."""
    lowered = _after(Recipe(target, winograd).kernel_passes(), module)
    return generate(lowered, KernelTable(target), [], lambda *_: None, lambda *_: None)


def _configure(module: Module, recipe: Recipe, configs: Configs | None, tuning: Tuning | None) -> None:
    if configs is None and tuning is None:
        return
    calls = default_calls(module, _copy(module), partial(_run, recipe.kernel_passes()))
    if tuning:
        earlier = recipe.kernel_passes(as_released=True)
        tuning.apply([*default_calls(module, _copy(module), partial(_run, earlier)), *calls])
    if configs is not None:
        unchained = default_calls(module, _copy(module), partial(_run, recipe.kernel_passes(chains=False)))
        force_configs(configs, calls, unchained, partial(KernelTable, recipe.target))


def _copy(module: Module) -> Module:
    return Module([replace(function, body=clone(function.body)) for function in module.functions.values()])


def _run(passes: Sequence[Pass], module: Module) -> None:
    for _, run in passes:
        for function in module.functions.values():
            run(function.body)


def _after(passes: Sequence[Pass], module: Module) -> Module:
    copy = _copy(module)
    _run(passes, copy)
    return copy


def _evaluate(region: Region) -> list[np.ndarray]:
    module = Module([Function("main", region, [str(number) for number in range(len(region.results))])])
    return VirtualMachine(build(module, parse_target("llvm"), optimize=False), threads=1, mode="bytecode").run({})


def _dump(folder: files.PathLike | None, name: str, text: Callable[[], str]) -> None:
    if folder is not None:
        path = Path(folder, name)
        files.make_folder(path.parent)
        files.write_text(path, text() + "\n")
