"""Makes object files of the runtime and of a program's functions, for any supported CPU."""

from __future__ import annotations

import functools
from typing import Any

import llvmlite.binding as llvm

from relaxvm import limits
from relaxvm.vm.cpu.linker import LLVM_LOCK
from relaxvm.vm.format.program import HostCode, Program
from relaxvm.vm.host import layout, translator
from relaxvm.vm.host.frame import Untranslatable
from relaxvm.vm.host.runtime import embedding, pool, python, sequences, shapes  # noqa: F401
from relaxvm.vm.host.runtime.routine import Routine
from relaxvm.vm.host.text import Module


def host_code(program: Program, *, is_traced: bool = False) -> HostCode:
    """Raises `Untranslatable` for bytecode that only the interpreter can run."""
    triple = program.platform.triple
    source = Module(triple)
    translator.translate(program, source, is_traced=is_traced)
    functions = functions_object(str(source), triple)
    return HostCode(layout.ABI_VERSION, runtime_object(triple), functions)


def functions_object(source: str, triple: str) -> bytes:
    """The time is in the kernels, so this code is not optimized, and compiling it takes linear time."""
    try:
        module = _parsed(source, triple)
    except RuntimeError:  # a register is read on a path that does not write it
        raise Untranslatable("its bytecode was not written by relaxvm's compiler") from None
    return bytes(_target_machine(triple, 0).emit_object(module))


@functools.cache
def runtime_object(triple: str) -> bytes:
    source = Module(triple)
    for routine in Routine.ALL:
        routine.define_in(source)
    module, machine = _parsed(str(source), triple), _target_machine(triple, 1)
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return bytes(machine.emit_object(module))


def _parsed(source: str, triple: str) -> Any:
    limits.check_headroom()
    module = llvm.parse_assembly(source, llvm.create_context())
    module.data_layout = str(_target_machine(triple, 0).target_data)
    module.verify()
    return module


@functools.cache
def _target_machine(triple: str, optimization: int) -> Any:
    with LLVM_LOCK:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple).create_target_machine(opt=optimization, reloc="pic", codemodel="small")
