"""What code is generated for: a CPU's level, with the sizes that templates plan around, or a GPU's architecture."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path

from relaxvm import dtypes
from relaxvm.errors import Error
from relaxvm.vm import platform
from relaxvm.vm.cuda import driver
from relaxvm.vm.platform import CUDA_TRIPLE, Platform


@dataclass(frozen=True)
class Target:
    level: str
    llvm_cpu: str
    features: tuple[str, ...]  # all that `llvm_cpu` may use beyond its architecture's baseline
    vector_bytes: int
    registers: int
    l2_bytes: int
    triple: str = ""
    extension: str = ""  # the feature that has integer dot products, which only 8-bit kernels need

    @property
    def dot_operand(self) -> str | None:
        """The type that the extension multiplies by int8."""
        return ("int8" if self.level == "neon" else "uint8") if self.extension else None

    @property
    def byte_type(self) -> str | None:
        """The one in which quantized tensors are best kept."""
        return self.dot_operand if self.level == "neon" else "uint8"

    def lanes(self, dtype: str) -> int:
        """Narrow types take no more lanes than float32, with which they are usually mixed."""
        return self.vector_bytes // max(dtypes.ITEM_SIZE[dtype], 4)

    @property
    def converts_float16(self) -> bool:
        return self.level != "sse2"

    @property
    def has_masks(self) -> bool:
        """AVX2 has masked stores too, but they take some 40 cycles on AMD's cores."""
        return self.level == "avx512"

    @property
    def description(self) -> str:
        return f"llvm -mcpu={self.llvm_cpu}" + f" -mattr=+{self.extension}" * bool(self.extension)

    @property
    def platform(self) -> Platform:
        return Platform(self.description, self.triple, (*self.features, *filter(None, [self.extension])))


@dataclass(frozen=True)
class CudaTarget:
    architecture: int  # 90 for sm_90

    byte_type = None

    @property
    def description(self) -> str:
        return f"cuda -arch=sm_{self.architecture}"

    @property
    def platform(self) -> Platform:
        return Platform(self.description, CUDA_TRIPLE, (f"sm_{self.architecture}",))


_PORTABLE_ARCHITECTURE = 75  # the oldest that CUDA 13 compiles for; its PTX runs on every later GPU

_V3 = (
    *("cx16", "sahf", "popcnt", "sse3", "ssse3", "sse4.1", "sse4.2"),
    *("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"),
)
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

SSE2 = Target("sse2", "x86-64", (), 16, 16, 256 << 10)
AVX2 = Target("avx2", "x86-64-v3", _V3, 32, 16, 512 << 10)
AVX512 = Target("avx512", "x86-64-v4", _V4, 64, 32, 1 << 20)
NEON = Target("neon", "generic", (), 16, 32, 1 << 20)

# A CPU's name picks its level, so an executable runs on every CPU of that level.
_X86_CPUS = {
    SSE2: "generic x86-64 x86-64-v2 core2 nehalem westmere sandybridge ivybridge silvermont goldmont tremont",
    AVX2: "x86-64-v3 haswell core-avx2 broadwell skylake alderlake raptorlake meteorlake arrowlake lunarlake "
    "sierraforest znver1 znver2 znver3",
    AVX512: "x86-64-v4 skylake-avx512 cascadelake cooperlake icelake-client icelake-server tigerlake rocketlake "
    "sapphirerapids emeraldrapids graniterapids znver4 znver5",
}
_EXTENSIONS = {"avx2": "avxvnni", "avx512": "avx512vnni", "neon": "dotprod"}
_EXTENDED_CPU_PREFIXES = (
    *("alder", "raptor", "meteor", "arrow", "lunar", "sierra", "cascade", "cooper", "ice", "tiger", "rocket"),
    *("sapphire", "emerald", "granite", "znver4", "znver5", "neoverse-", "apple-m", "ampere", "grace", "cortex-x"),
    *("cortex-a55", "cortex-a76", "cortex-a77", "cortex-a78"),
)
_ARM_CPU_PREFIXES = ("generic", "cortex-", "neoverse-", "apple-", "ampere", "grace")


def parse_target(text: str) -> Target | CudaTarget:
    kind, *words = (text.split() if isinstance(text, str) else None) or [text]
    if kind not in ("llvm", "cpu", "cuda"):
        raise Error(f"unknown target {text!r}; use 'llvm' or 'cuda', with options for another machine")
    known = {"-arch": "sm_NN"} if kind == "cuda" else {"-mcpu": "NAME", "-mtriple": "TRIPLE", "-mattr": "+FEATURE"}
    options = {}
    for word in words:
        name, _, options[name] = word.partition("=")
        if name not in known or not options[name]:
            usage = " or ".join(map("=".join, known.items()))
            raise Error(f"unknown option '{word}' in the target '{text}'; use {usage}")
    return _cuda_target(options.get("-arch")) if kind == "cuda" else _cpu_target(options)


def _cuda_target(architecture: str | None) -> CudaTarget:
    if architecture is None:
        try:
            return CudaTarget(driver.gpu(0).architecture)
        except Error:
            return CudaTarget(_PORTABLE_ARCHITECTURE)
    if not re.fullmatch(r"sm_[0-9]{2,3}", architecture):
        raise Error(f"unknown GPU architecture '{architecture}'; write it like sm_90")
    return CudaTarget(int(architecture[3:]))


def _cpu_target(options: dict[str, str]) -> Target:
    triple = options.get("-mtriple", platform.host_triple())
    architecture, system = platform.system_of(triple)
    if architecture not in ("x86_64", "aarch64") or system not in ("linux", "darwin"):
        raise Error(f"cannot compile for '{triple}'; the supported systems are x86_64 and aarch64, with Linux or macOS")
    if triple.split("-")[1] == "linux":
        triple = triple.replace("-", "-unknown-", 1)  # LLVM wants a vendor before the system
    cpu = options.get("-mcpu", "generic" if "-mtriple" in options else "native")
    level = _host_level(architecture) if cpu == "native" else _named_level(architecture, cpu)
    return replace(level, triple=triple, extension=_extension(level, cpu, options.get("-mattr")))


def _extension(level: Target, cpu: str, wanted: str | None) -> str:
    name = _EXTENSIONS.get(level.level, "")
    if wanted is None:
        return name * (name in platform.host_features() if cpu == "native" else cpu.startswith(_EXTENDED_CPU_PREFIXES))
    if not name or wanted not in (f"+{name}", f"-{name}"):
        advice = f"use +{name} or -{name}" if name else "it has none to choose"
        raise Error(f"unknown feature '{wanted}' for the CPU '{level.llvm_cpu}'; {advice}")
    return name * wanted.startswith("+")


def _named_level(architecture: str, cpu: str) -> Target:
    if architecture == "aarch64":
        if not cpu.startswith(_ARM_CPU_PREFIXES):
            raise Error(f"unknown AArch64 CPU '{cpu}'; 'generic' serves them all")
        return NEON
    for level, names in _X86_CPUS.items():
        if cpu in names.split():
            return level
    raise Error(f"unknown x86-64 CPU '{cpu}'; use x86-64 (SSE2), x86-64-v3 (AVX2) or x86-64-v4 (AVX-512)")


def _host_level(architecture: str) -> Target:
    levels = (NEON,) if architecture == "aarch64" else (AVX512, AVX2, SSE2)
    level = next(level for level in levels if platform.host_features().issuperset(level.features))
    try:
        kilobytes = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().strip().removesuffix("K")
        return replace(level, l2_bytes=min(max(int(kilobytes) << 10, 256 << 10), 2 << 20))
    except (OSError, ValueError):
        return level
