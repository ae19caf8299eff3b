"""What a machine needs in order to run an executable's code, and whether this one has it."""

from __future__ import annotations

import ctypes
import functools
from typing import NamedTuple

import llvmlite.binding as llvm

CUDA_TRIPLE = "nvptx64-nvidia-cuda"
REQUEST_TILES = 158, 0x1023, 18  # the system call arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)


class Feature(NamedTuple):
    """Where CPUID reports it. On AArch64, `leaf` is the entry of Linux's auxiliary vector."""

    leaf: int
    subleaf: int
    register: int
    bit: int
    saved_state: int = 0  # the bits of XCR0 that say that the system saves the registers


_EAX, _EBX, _ECX, _EDX = range(4)
_YMM, _ZMM, _TMM = 0x06, 0xE6, 0x60000
_AMX = {"amx-bf16": 22, "amx-tile": 24, "amx-int8": 25}
_LEAF_1 = {"sse3": 0, "ssse3": 9, "cx16": 13, "sse4.1": 19, "sse4.2": 20, "movbe": 22, "popcnt": 23}
_AVX512 = {"avx512f": 16, "avx512dq": 17, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31}
_X86_FEATURES = {
    **{name: Feature(1, 0, _ECX, bit) for name, bit in _LEAF_1.items()},
    **{name: Feature(1, 0, _ECX, bit, _YMM) for name, bit in {"fma": 12, "avx": 28, "f16c": 29}.items()},
    **{name: Feature(7, 0, _EBX, bit, _ZMM) for name, bit in _AVX512.items()},
    **{name: Feature(7, 0, _EDX, bit, _TMM) for name, bit in _AMX.items()},
    "sahf": Feature(0x80000001, 0, _ECX, 0),
    "lzcnt": Feature(0x80000001, 0, _ECX, 5),
    "bmi": Feature(7, 0, _EBX, 3),
    "bmi2": Feature(7, 0, _EBX, 8),
    "avx2": Feature(7, 0, _EBX, 5, _YMM),
    "avx512vnni": Feature(7, 0, _ECX, 11, _ZMM),
    "avx512bf16": Feature(7, 1, _EAX, 5, _ZMM),
    "avxvnni": Feature(7, 1, _EAX, 4, _YMM),
}
_AARCH64_FEATURES = {"dotprod": Feature(16, 0, 0, 20)}
FEATURES = _X86_FEATURES | _AARCH64_FEATURES  # exported libraries test these themselves, since they have no LLVM


class Platform(NamedTuple):
    description: str
    triple: str
    features: tuple[str, ...]  # of a CPU, or a GPU's architecture alone

    @property
    def is_cuda(self) -> bool:
        return self.triple == CUDA_TRIPLE

    def obstacle(self) -> str | None:
        """Why this machine's CPU cannot run the code, or None if it can."""
        host = host_triple()
        if system_of(self.triple) != system_of(host):
            return f"for {self.triple}, but this machine is {host}"
        missing = [feature for feature in self.features if feature not in host_features()]
        if missing:
            return f"for '{self.description}', but this CPU lacks {', '.join(missing)}"
        if "amx-tile" in self.features and not _request_tiles():
            return f"for '{self.description}', but the system does not let this process use AMX; that takes Linux 5.16"
        return None


@functools.cache
def _request_tiles() -> bool:
    """It holds for all the threads, and for forked children. Without it, the first use of a tile kills the process."""
    return bool(ctypes.CDLL(None).syscall(*map(ctypes.c_long, REQUEST_TILES)) == 0)


def system_of(triple: str) -> tuple[str, str]:
    """A triple's architecture and operating system, whatever their spelling."""
    architecture = triple.split("-")[0].replace("arm64", "aarch64")
    if "apple" in triple:
        return architecture, "darwin"
    return architecture, "linux" if "linux" in triple else triple


@functools.cache
def host_triple() -> str:
    return str(llvm.get_process_triple())


@functools.cache
def host_features() -> frozenset[str]:
    architecture, system = system_of(host_triple())
    if architecture != "aarch64":
        return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    # LLVM does not always report these.
    if system == "darwin":
        return frozenset(["dotprod"])  # every Mac has it
    entry = ctypes.CDLL(None).getauxval
    entry.restype = ctypes.c_ulong
    return frozenset(name for name, feature in _AARCH64_FEATURES.items() if entry(feature.leaf) >> feature.bit & 1)
