"""Compiles a module's kernels as one NVRTC program. It needs no GPU and no driver."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from relaxvm.codegen.cuda.emitter import emit_kernel
from relaxvm.codegen.target import CudaTarget
from relaxvm.codegen.tir import Kernel
from relaxvm.errors import Error
from relaxvm.vm.cuda import driver

# Multiply-adds are fused only where a template says so, as on the CPU, so that the two round alike.
_OPTIONS = ("--std=c++17", "--fmad=false", "--ptxas-options=-v", "--diag-suppress=177,186,514,550")


class Program(NamedTuple):
    cubin: bytes
    ptx: bytes
    log: str  # with each kernel's registers, shared memory and spills


def source_of(kernels: Iterable[Kernel]) -> str:
    return "\n\n".join([Path(__file__).with_name("prelude.cuh").read_text(), *map(emit_kernel, kernels)])


def nvrtc() -> Any:
    driver.load_library("nvrtc")
    return driver.import_optional("cuda.bindings.nvrtc")


def check_supported(target: CudaTarget) -> None:
    supported = _call("nvrtcGetSupportedArchs")
    if target.architecture not in supported:
        names = ", ".join(f"sm_{number}" for number in supported)
        raise Error(f"this NVRTC cannot compile for sm_{target.architecture}; it knows {names}")


def compile_source(source: str, target: CudaTarget) -> Program:
    program = _call("nvrtcCreateProgram", source.encode(), b"kernels.cu", 0, [], [])

    def fetch(what: str) -> bytes:
        data = bytes(bytearray(_call(f"nvrtcGet{what}Size", program)))
        _call(f"nvrtcGet{what}", program, data)
        return data

    try:
        options = [option.encode() for option in (f"--gpu-architecture=sm_{target.architecture}", *_OPTIONS)]
        (status,) = nvrtc().nvrtcCompileProgram(program, len(options), options)
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise Error(f"NVRTC cannot compile the kernels ({status.name}):\n{log[:2000]}")
        return Program(fetch("CUBIN"), fetch("PTX"), log)
    finally:
        nvrtc().nvrtcDestroyProgram(program)


def _call(name: str, *args: Any) -> Any:
    try:
        result = getattr(nvrtc(), name)(*args)
    except RuntimeError as error:  # the bindings and the library are of different CUDA versions
        raise Error(f"cannot call {name} ({error}); {driver.INSTALL}") from None
    if result[0]:
        raise Error(f"{name} failed with {result[0].name}")
    return result[-1]
