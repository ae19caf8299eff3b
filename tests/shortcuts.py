"""What makes a run of the tests shorter. Nothing here outlives the run."""

import functools
import gc
import hashlib
import operator
import os
import sys
import weakref
from unittest import mock

from relaxvm import files, pipeline
from relaxvm.codegen.cpu.llvm.compiler import Compiler
from relaxvm.codegen.cuda import compiler as cuda_compiler
from relaxvm.codegen.tir.printer import format_kernel
from relaxvm.ir.verifier import verify
from relaxvm.vm.host import compiler as host_compiler

_OPTIMIZED_MODULE, _OBJECT_CODE = Compiler.optimized_module, Compiler.object_code
_FUNCTIONS_OBJECT = host_compiler.functions_object
_SOURCES = {}
_IS_ALL_OPTIMIZED = bool(os.environ.get("RELAXVM_TEST_OPTIMIZED"))
_QUICK_COMPILER_FOR = functools.cache(functools.partial(Compiler, optimization=0))

# At -O0, LLVM's backend takes the same IR in a fifth of the time. Dumps of assembly are always optimized.
takes_quick_backend = False


def quick_backend():
    """For a part of a test that is marked `optimized`."""
    return mock.patch(f"{__name__}.takes_quick_backend", True)


def collect_garbage_rarely():
    """The compiler makes millions of objects. At Python's thresholds, a fifth of its time goes into finding cycles."""
    gc.freeze()
    gc.set_threshold(500_000)


class _LazyModule:
    """It is parsed and optimized only if its object code is not at hand, or if it is dumped."""

    def __init__(self, compiler, source):
        self.compiler, self.source = compiler, source

    def clone(self):
        return _OPTIMIZED_MODULE(self.compiler, self.source)

    def __str__(self):
        return str(self.clone())


def reuse_object_code(monkeypatch, folder):
    """LLVM runs once for each distinct module. The whole of the IR is the key, so no change is missed."""
    folder.mkdir(exist_ok=True)

    def reusing(compiler, module):
        cpu = compiler.cpu
        compiler = _QUICK_COMPILER_FOR(cpu) if takes_quick_backend and not _IS_ALL_OPTIMIZED else compiler
        machine = cpu.llvm_cpu, cpu.extensions, cpu.emulates_extensions, compiler.optimization
        path = folder / hashlib.sha256(f"{machine}{module.source}".encode()).hexdigest()
        if not path.exists():
            with files.replacing(path) as file:
                file.write(_OBJECT_CODE(compiler, _OPTIMIZED_MODULE(compiler, module.source)))
        return path.read_bytes()

    monkeypatch.setattr(Compiler, "optimized_module", functools.partialmethod(_LazyModule))
    monkeypatch.setattr(Compiler, "object_code", reusing)
    monkeypatch.setattr(host_compiler, "functions_object", functools.lru_cache(256)(_FUNCTIONS_OBJECT))


def stop_reusing_object_code(monkeypatch):
    monkeypatch.setattr(Compiler, "optimized_module", _OPTIMIZED_MODULE)
    monkeypatch.setattr(Compiler, "object_code", _OBJECT_CODE)
    monkeypatch.setattr(host_compiler, "functions_object", _FUNCTIONS_OBJECT)


def reuse_llvm_modules(monkeypatch):
    """Kernels whose TIR prints alike are translated to LLVM once.

    The printer rounds constants and leaves out the bounds of indices, so tests of code generation must not use this.
    """
    source = Compiler.source

    def reusing(compiler, kernel):
        key = compiler.cpu, format_kernel(kernel), str(kernel.cycles)
        if key not in _SOURCES:
            _SOURCES[key] = source(compiler, kernel)
        return _SOURCES[key]

    monkeypatch.setattr(Compiler, "source", reusing)


def _parts(region):
    """Every object that the graph's verifier looks at."""
    parts = [region.defines, *region.params, *(value.type for value in region.params)]
    for node in region.nodes:
        parts += node, node.op, node.defines, *node.attrs, *node.attrs.values()
        for value in (*node.inputs, *node.outputs):
            parts += value, value.type, value.node, value.data
        for inner in node.regions:
            parts += _parts(inner)
    return [*parts, region, *region.results]


def verify_only_changed_graphs(monkeypatch):
    """Most passes leave most graphs as they were."""
    verified = weakref.WeakKeyDictionary()

    def verifying(module):
        parts = [part for function in module.functions.values() for part in _parts(function.body)]
        earlier = verified.get(module, ())
        if len(parts) != len(earlier) or not all(map(operator.is_, parts, earlier)):
            verify(module)
            verified[module] = parts

    monkeypatch.setattr(pipeline, "verify", verifying)


def share_bytecode_between_children(monkeypatch, folder):
    """Where Python may not write beside the sources, each new process would compile all of relaxvm again."""
    if sys.dont_write_bytecode:
        monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(folder))


def stop_at_ptx(monkeypatch):
    """NVRTC compiles to unoptimized PTX, which stands in for the cubin too.

    The double runs a kernel's source, never its machine code, and itself enforces the assembler's limits.
    """
    nvrtc = cuda_compiler.nvrtc()
    compile_program = nvrtc.nvrtcCompileProgram

    def to_ptx(program, count, options):
        options = [option.replace(b"=sm_", b"=compute_") for option in options]
        return compile_program(program, count + 2, [*options, b"--Ofast-compile=max", b"--minimal"])

    if nvrtc.nvrtcVersion()[1] >= 13:
        monkeypatch.setattr(nvrtc, "nvrtcCompileProgram", to_ptx)
        monkeypatch.setattr(nvrtc, "nvrtcGetCUBINSize", nvrtc.nvrtcGetPTXSize)
        monkeypatch.setattr(nvrtc, "nvrtcGetCUBIN", nvrtc.nvrtcGetPTX)
