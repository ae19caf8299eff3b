"""Wraps a kernel in the calling convention, and has LLVM make an object file of it."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from relaxvm.codegen.cpu.isa import Cpu
from relaxvm.codegen.cpu.llvm import backend
from relaxvm.codegen.cpu.llvm.assembly import Function, Module
from relaxvm.codegen.cpu.llvm.emitter import CURSOR_THREAD, Emitter
from relaxvm.codegen.cpu.llvm.indices import Indices
from relaxvm.codegen.cpu.llvm.values import I8, I64, POINTER, VOID, Builder, LLVMValue, int64
from relaxvm.codegen.tir.builder import scratch_bytes
from relaxvm.codegen.tir.nodes import THREADS, For, Kernel, Products
from relaxvm.errors import Error

_FRAME = _BUFFERS, _DIMS, _WORKSPACE, _POOL, _STATUS = range(5)
_POOL_LAUNCH, _POOL_THREADS = range(2)
_setup_lock = threading.Lock()


class Compiler:
    """Any number of threads may use it at once. `optimization` is the backend's level, and at 0 no pass runs."""

    def __init__(self, cpu: Cpu, optimization: int = 2) -> None:
        self.cpu, self.optimization = cpu, optimization
        self._idle_machines: list[Any] = []
        with self._machine() as machine:
            self._data_layout = str(machine.target_data)

    @contextmanager
    def _machine(self) -> Iterator[Any]:
        """A target machine for this thread alone. They are kept, since the first use of one builds large tables."""
        try:
            machine = self._idle_machines.pop()
        except IndexError:
            machine = _new_machine(self.cpu, self.optimization)
        yield machine
        self._idle_machines.append(machine)

    def source(self, kernel: Kernel) -> str:
        """The kernel in LLVM's assembly language."""
        module = Module(self.cpu.triple, self._data_layout)
        _emit_entry(module, kernel, _emit_job(module, kernel, _emit_body(module, kernel, self.cpu)))
        return str(module)

    def optimized_module(self, source: str) -> Any:
        module = llvm.parse_assembly(source, llvm.create_context())
        module.verify()
        if self.optimization == 0:
            return module
        # Templates chose the vectors and the unrolling, and the emitter hoisted the index arithmetic.
        # LLVM's standard pipeline would double the compile time, and find nothing more.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        with self._machine() as machine:
            passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        return module

    def object_code(self, module: Any) -> bytes:
        with self._machine() as machine:
            return backend.emit_object(machine, module)

    def assembly(self, module: Any) -> str:
        with self._machine() as machine:
            return str(machine.emit_assembly(module.clone()))


compiler_for = cache(Compiler)


def _new_machine(cpu: Cpu, optimization: int) -> Any:
    with _setup_lock:
        _register_targets()
    try:
        target = llvm.Target.from_triple(cpu.triple)
    except RuntimeError as error:
        raise Error(f"LLVM cannot compile for '{cpu.triple}': {error}") from None
    extensions = () if cpu.emulates_extensions else cpu.extensions
    features = ",".join(f"+{name}" for item in extensions for name in (*item.features, *item.tuning_flags))
    return target.create_target_machine(
        cpu=cpu.llvm_cpu, features=features, opt=optimization, reloc="pic", codemodel="small"
    )


@cache
def _register_targets() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _read_dims(builder: Builder, kernel: Kernel, dims: LLVMValue, pool: LLVMValue) -> Indices:
    indices = Indices(builder, {})
    for slot, symbol in enumerate(kernel.dims):
        indices.bind(symbol, builder.read(dims, slot, I64))
    indices.bind(THREADS, builder.read(pool, _POOL_THREADS, I64))
    return indices


def _emit_body(module: Module, kernel: Kernel, cpu: Cpu) -> Function:
    """Takes each buffer as a parameter of its own, which is how LLVM learns that they do not overlap."""
    buffers = [*kernel.buffers, *kernel.scratch]
    names = [f"{buffer.name}.{number}" for number, buffer in enumerate(buffers)]
    function = Function("body", [*names, "dims", "pool", "status", "cursor"], is_internal=True, distinct=len(buffers))
    builder = Builder(module, function)
    *pointers, dims, pool, status, cursor = function.args
    indices = _read_dims(builder, kernel, dims, pool)
    indices.pointers.update(zip(buffers, pointers, strict=True))
    emitter = Emitter(indices, cpu, cursor, status)
    with emitter.tiles.configured() if Products.TILES in kernel.products else nullcontext():
        emitter.block(kernel.body)
    builder.ret_void()
    return function


def _emit_job(module: Module, kernel: Kernel, body: Function) -> Function:
    """What each thread calls: it finds the thread's scratch buffers, and enters the body."""
    function = Function("job", ["frame", "cursor"], is_internal=True)
    builder = Builder(module, function)
    frame, cursor = function.args
    buffers, dims, workspace, pool, status = (builder.read(frame, slot, POINTER) for slot in _FRAME)
    indices = _read_dims(builder, kernel, dims, pool)
    skipped = builder.mul(builder.read(cursor, CURSOR_THREAD, I64), indices.value(scratch_bytes(kernel.scratch)))
    pointers = [builder.read(buffers, slot, POINTER) for slot in range(len(kernel.buffers))]
    for number in range(len(kernel.scratch)):
        start = builder.add(skipped, indices.value(scratch_bytes(kernel.scratch[:number])))
        pointers.append(builder.offset(workspace, start, I8))
    builder.call(body, [*pointers, dims, pool, status, cursor])
    builder.ret_void()
    return function


def _emit_entry(module: Module, kernel: Kernel, job: Function) -> None:
    """void kernel(void **buffers, int64 *dims, void *workspace, Pool *pool, int64 *status)"""
    function = Function(kernel.symbol, ["buffers", "dims", "workspace", "pool", "status"], is_internal=False)
    builder = Builder(module, function)
    frame = builder.stack_slot(ir.ArrayType(POINTER, len(_FRAME)))
    for slot, argument in enumerate(function.args):
        builder.store(argument, builder.offset(frame, int64(slot), I64))
    pool, loop = function.args[_POOL], kernel.body[-1]
    assert isinstance(loop, For) and loop.parallel
    indices = _read_dims(builder, kernel, function.args[_DIMS], pool)
    launch_type = ir.FunctionType(VOID, [POINTER, POINTER, POINTER, I64, I64])
    launch = builder.read(pool, _POOL_LAUNCH, launch_type.as_pointer())
    builder.call(launch, [pool, job, frame, indices.value(loop.stop), indices.value(kernel.cycles)])
    builder.ret_void()
