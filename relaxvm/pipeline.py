"""The one place that orders the passes."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from relaxvm import files
from relaxvm.codegen import tir
from relaxvm.codegen.bytecode_emitter import ConstantPool, emit_function
from relaxvm.codegen.kernels import KernelTable
from relaxvm.codegen.llvm.compiler import Compiler, symbol_of
from relaxvm.codegen.target import Target, parse_target
from relaxvm.codegen.templates import choose_packing
from relaxvm.codegen.tir_printer import format_kernel
from relaxvm.errors import Error
from relaxvm.ir import Function, Module, verify
from relaxvm.ir.graph import Region
from relaxvm.partition.fusion import fuse
from relaxvm.transform.cleanup import clone, merge_duplicates, remove_dead_code, separate_results
from relaxvm.transform.fold import fold_constants
from relaxvm.transform.layout import settle_layout
from relaxvm.transform.reform import reform
from relaxvm.transform.simplify import simplify
from relaxvm.transform.weights import fold_into_weights, pack_weights
from relaxvm.vm.executable import Executable, Kernel
from relaxvm.vm.machine import VirtualMachine
from relaxvm.vm.timing import check_count

Pass = tuple[str, Callable[[Region], None]]
Progress = Callable[[str, int, int], object]  # (what is starting, steps done, steps in all)

_LOWERING: list[Pass] = [("dead_code", remove_dead_code), ("separate_results", separate_results), ("fuse", fuse)]


def _optimizations(target: Target, winograd: bool) -> list[Pass]:
    return [
        ("fold_constants", partial(fold_constants, evaluate=_evaluate)),
        ("merge_duplicates", merge_duplicates),
        ("simplify", simplify),
        ("reform", reform),
        ("layout", settle_layout),
        ("merge_duplicates", merge_duplicates),
        ("fold_into_weights", fold_into_weights),
        ("pack_weights", partial(pack_weights, choose_packing=lambda node: choose_packing(node, target, winograd))),
    ]


def compile(
    model: Any,
    target: str = "llvm",
    *,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    threads: int | None = None,
    winograd: bool = True,
    dump: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
) -> Executable:
    """Compiles an ONNX model (a path, bytes or an `onnx.ModelProto`) or a `relaxvm.ir.Module`.

    `shapes` pins inputs; dimensions left unpinned stay dynamic. `threads` does not change the code, which
    suits any number. `winograd=False` keeps every convolution direct. `dump` is a folder for the graph
    after each pass, and each kernel's TIR, LLVM IR and assembly. `progress(what, done, total)` is called
    before each step.
    """
    machine = parse_target(target)
    if threads is not None:
        check_count("threads", threads, 1)
    if isinstance(model, Module):
        if shapes:
            raise Error("shapes= applies to ONNX models; a module's inputs already have their shapes")
        verify(model)
        module = model
    else:
        if progress:
            progress("import", 0, 1)
        from relaxvm.frontend import import_model  # onnx is slow to import

        module = import_model(model, shapes or {})
    return build(module, machine, winograd=winograd, dump=dump, progress=progress)


def build(
    module: Module,
    target: Target,
    *,
    optimize: bool = True,
    use_templates: bool = True,
    winograd: bool = True,
    dump: files.PathLike | None = None,
    progress: Progress | None = None,
) -> Executable:
    """Without `optimize` the graph is not rewritten. Without `use_templates` kernels are naive definitions."""
    if not module.functions:
        raise Error("the module has no functions")
    report = progress or (lambda *_: None)
    write = partial(_dump, dump)
    module = Module([replace(function, body=clone(function.body)) for function in module.functions.values()])
    passes = (_optimizations(target, winograd) if optimize else []) + _LOWERING
    write("00-import.txt", module.__str__)
    for number, (name, run) in enumerate(passes):
        report(name, number, len(passes))
        for function in module.functions.values():
            run(function.body)
        write(f"{number + 1:02}-{name}.txt", module.__str__)
        if os.environ.get("RELAXVM_VERIFY"):
            verify(module)

    table, constants = KernelTable(target, use_templates), ConstantPool()
    functions = {name: emit_function(function, table, constants) for name, function in module.functions.items()}
    kernels = _compile_kernels(list(table.kernels.values()), Compiler(target), write, report)
    executable = Executable(target.platform, functions, kernels, constants.arrays)
    write("bytecode.txt", executable.as_text)
    return executable


def _compile_kernels(
    kernels: Sequence[tir.Kernel], compiler: Compiler, write: Callable[..., None], report: Progress
) -> dict[str, Kernel]:
    # LLVM makes one kernel's machine code while Python writes the next one's IR.
    with ThreadPoolExecutor(max_workers=1) as backend:
        pending = []
        for number, kernel in enumerate(kernels):
            report(kernel.name, number, len(kernels))
            write(f"kernels/{kernel.name}.tir", partial(format_kernel, kernel))
            optimized = compiler.optimized_module(kernel)
            write(f"kernels/{kernel.name}.ll", optimized.__str__)
            write(f"kernels/{kernel.name}.s", partial(compiler.assembly, optimized))
            pending.append((kernel, backend.submit(compiler.object_code, optimized)))
        return {kernel.name: Kernel(symbol_of(kernel), code.result()) for kernel, code in pending}


def _evaluate(region: Region) -> list[np.ndarray]:
    module = Module([Function("main", region, [str(number) for number in range(len(region.results))])])
    return VirtualMachine(build(module, parse_target("llvm"), optimize=False), threads=1).run({})


def _dump(folder: files.PathLike | None, name: str, text: Callable[[], str]) -> None:
    if folder is not None:
        path = Path(folder, name)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise Error(f"cannot make the folder '{path.parent}': {error.strerror}") from None
        files.write_text(path, text() + "\n")
