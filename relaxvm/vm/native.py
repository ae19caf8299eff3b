"""Links object code into this process, and starts the native thread pools."""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from relaxvm.errors import Error
from relaxvm.vm.executable import Kernel, Platform
from relaxvm.vm.memory import ALIGNMENT

MAX_THREADS = 1024
_POOL_HEADER_SIZE = 1024  # at least the size of runtime.ll's %Pool

_lock = threading.RLock()
_pools: dict[int, int] = {}
_library_numbers = itertools.count()


class Runtime(NamedTuple):
    initialize: Callable[[int, int], None]
    worker: int
    replay: Callable[[int], int]


class Library:
    """Linked kernels. Their addresses stay valid for as long as this object lives."""

    def __init__(self, platform: Platform, kernels: Mapping[str, Kernel]) -> None:
        check_runnable(platform)
        builder = llvm.JITLibraryBuilder()
        for kernel in kernels.values():
            builder.add_object_img(kernel.code)
        self._tracker = _link(builder, [kernel.symbol for kernel in kernels.values()]) if kernels else {}
        self.addresses: dict[str, int] = {name: self._tracker[kernel.symbol] for name, kernel in kernels.items()}


def system_of(triple: str) -> tuple[str, str]:
    """A triple's architecture and operating system, whatever their spelling."""
    architecture = triple.split("-")[0].replace("arm64", "aarch64")
    return architecture, "darwin" if "apple" in triple else "linux" if "linux" in triple else triple


@functools.cache
def host_features() -> frozenset[str]:
    try:
        return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    except RuntimeError:  # LLVM cannot list them on every system
        return frozenset()


def check_runnable(platform: Platform) -> None:
    host = llvm.get_process_triple()
    if system_of(platform.triple) != system_of(host):
        raise Error(f"the executable was compiled for {platform.triple}, but this machine is {host}")
    if missing := [feature for feature in platform.features if feature not in host_features()]:
        raise Error(
            f"the executable was compiled for '{platform.description}', but this CPU lacks {', '.join(missing)}; "
            "compile it again on this machine"
        )


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def runtime() -> Runtime:
    is_x86 = system_of(llvm.get_process_triple())[0] == "x86_64"
    hint = "call void @llvm.x86.sse2.pause()" if is_x86 else "call void @llvm.aarch64.isb(i32 15)"
    source = Path(__file__).with_name("runtime.ll").read_text().replace("SPIN_HINT", hint)
    tracker = _link(llvm.JITLibraryBuilder().add_ir(source), ["initialize", "worker", "replay"])
    tracker.detach()  # workers run this code until the process ends
    return Runtime(
        ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(tracker["initialize"]),
        tracker["worker"],
        ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(tracker["replay"]),
    )


def thread_pool(threads: int) -> int:
    """The address of the process's pool of this size. Pools are shared, and last as long as the process."""
    with _lock:
        if threads not in _pools:
            calloc = _libc().calloc
            calloc.restype = ctypes.c_void_p
            block = calloc(1, _POOL_HEADER_SIZE + ALIGNMENT * (threads + 1))
            pool = block + -block % ALIGNMENT
            runtime().initialize(pool, threads)
            handle = ctypes.c_void_p()
            for _ in range(threads - 1):
                arguments = ctypes.c_void_p(runtime().worker), ctypes.c_void_p(pool)
                if code := _libc().pthread_create(ctypes.byref(handle), None, *arguments):
                    raise Error(f"cannot start {threads} threads: {os.strerror(code)}")
            _pools[threads] = pool
        return _pools[threads]


def _reset_after_fork() -> None:
    """A child has no workers. Its old pools still serve, on the calling thread; new VMs get new pools."""
    global _lock
    _lock = threading.RLock()
    for threads, pool in _pools.items():
        ctypes.memset(pool, 0, _POOL_HEADER_SIZE)
        runtime().initialize(pool, threads)
    _pools.clear()


os.register_at_fork(after_in_child=_reset_after_fork)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@functools.cache
def _jit() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # The other linker maps code and constants separately, and aborts the process if they land over 2 GB apart.
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


def _link(builder: Any, symbols: Iterable[str]) -> Any:
    builder.add_current_process()  # for libm and pthreads
    for symbol in symbols:
        builder.export_symbol(symbol)
    with _lock:
        try:
            return builder.link(_jit(), f"relaxvm{next(_library_numbers)}")
        except RuntimeError as error:
            raise Error(f"cannot link the executable's code: {error}") from None
