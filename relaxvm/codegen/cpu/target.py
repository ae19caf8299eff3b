"""CPUs as targets: the levels that code is generated for, and how a target string picks one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from relaxvm import dtypes, limits
from relaxvm.codegen.cpu.dot_instructions import EXTENSIONS, Extension
from relaxvm.codegen.cpu.isa import Cpu
from relaxvm.codegen.kernels.target import Dump, MachineCode, Pass, Progress, Target
from relaxvm.codegen.kernels.template import Template
from relaxvm.codegen.tir import nodes as tir
from relaxvm.codegen.tir.builder import StatementBuilder, scratch_bytes
from relaxvm.errors import Error
from relaxvm.ir.dims import Dim
from relaxvm.partition.chains import join_chains
from relaxvm.threads import meanwhile, on_all_cores
from relaxvm.transform.channels_first import restore_layout
from relaxvm.transform.concatenation import concatenate_in_place
from relaxvm.vm import platform
from relaxvm.vm.format.program import Kernel
from relaxvm.vm.platform import Platform

OPTIONS = {"-mcpu": "NAME", "-mtriple": "TRIPLE", "-mattr": "+FEATURE"}


@dataclass(frozen=True)
class CpuTarget(Cpu, Target):
    """Its methods import the code generator, which takes longer than all the rest of a start from the cache."""

    device = "cpu"
    kind = "llvm"

    @property
    def templates(self) -> Sequence[Template]:
        from relaxvm.codegen.cpu.templates import TEMPLATES

        return TEMPLATES

    @property
    def description(self) -> str:
        attributes = ",".join(f"+{extension.feature}" for extension in self.extensions)
        return f"llvm -mcpu={self.llvm_cpu} -mattr={attributes}" if attributes else f"llvm -mcpu={self.llvm_cpu}"

    @property
    def platform(self) -> Platform:
        if self.emulates_extensions:
            return replace(self, extensions=(), emulates_extensions=False).platform
        features = (*self.features, *(name for extension in self.extensions for name in extension.features))
        return Platform(self.description, self.triple, features)

    @property
    def tuning_description(self) -> str:
        """Released records name only the extensions for bytes, and the others leave their kernels' settings valid."""
        return self._only_for({tir.Products.BYTES}).description

    @property
    def multiplies_bfloat16(self) -> bool:
        return self.has(tir.Products.BFLOAT16)

    def for_threads(self, threads: int) -> CpuTarget:
        return replace(self, threads=threads)

    def _only_for(self, products: Collection[tir.Products]) -> CpuTarget:
        return replace(self, extensions=tuple(item for item in self.extensions if item.serves in products))

    @property
    def byte_type(self) -> str | None:
        """SSE2 has no instruction for bytes, but keeps to the type of the other x86 levels."""
        fallback = "uint8" if self.level == "sse2" else None
        return next((dot.dtype for dot in self.native_dots if dot.dtype in dtypes.BYTES), fallback)

    @property
    def tile_registers(self) -> int:
        return self.registers

    def passes_before_fusion(self, as_released: bool = False) -> list[Pass]:
        from relaxvm.codegen.cpu.templates import planar

        layout = partial(restore_layout, planar_template=partial(planar.if_channels_first, cpu=self))
        passes: list[Pass] = [] if as_released else [("channels_first", layout)]
        return [*passes, ("concatenation", concatenate_in_place)]

    def passes_after_fusion(self, as_released: bool = False) -> list[Pass]:
        from relaxvm.codegen.cpu.templates import conv_chain

        stages = partial(conv_chain.stages_to_chain, cpu=self, takes_few_channels=as_released)
        return [("chain", partial(join_chains, stages_to_chain=stages, template=conv_chain.TEMPLATE))]

    def warming_up(self) -> AbstractContextManager[None]:
        from relaxvm.vm.host.compiler import runtime_object

        return meanwhile(partial(runtime_object, self.triple))

    def check_toolchain(self) -> None:
        """llvmlite has every supported architecture built in."""

    def builder(self, kernel: tir.Kernel) -> StatementBuilder:
        from relaxvm.codegen.cpu.builder import CpuBuilder

        return CpuBuilder(kernel, self)

    def outline(self, kernel: tir.Kernel) -> list[Any]:
        from relaxvm.codegen.cpu.outline import outline

        return outline(kernel, self)

    def launch_operands(self, kernel: tir.Kernel) -> Sequence[Dim]:
        return [scratch_bytes(kernel.scratch)]

    def compile(self, kernels: Iterable[tir.Kernel], write: Dump, report: Progress) -> MachineCode:
        from relaxvm.codegen.cpu.llvm.compiler import compiler_for

        symbols: dict[str, str] = {}
        products: set[tir.Products] = set()  # code that needs no extension runs on every CPU of its level

        def job(kernel: tir.Kernel) -> _Job:
            limits.check_headroom()
            symbols[kernel.name] = kernel.symbol
            products.update(kernel.products)
            compiler = compiler_for(self._only_for(kernel.products).for_threads(1))
            module = compiler.optimized_module(compiler.source(kernel))
            write(f"kernels/{kernel.name}.ll", module.__str__)
            write(f"kernels/{kernel.name}.s", partial(compiler.assembly, module))
            return _Job(kernel.name, partial(compiler.object_code, module))

        finished = on_all_cores(lambda job: job.object_code(), map(job, kernels))
        objects = {done.name: code for done, code in finished}
        needed = self._only_for(products).platform
        return MachineCode(needed, {name: Kernel(symbols[name], objects[name]) for name in symbols}, {})


class _Job(NamedTuple):
    """A kernel on its way through LLVM's backend."""

    name: str
    object_code: Callable[[], bytes]


_V3 = (
    *("cx16", "sahf", "popcnt", "sse3", "ssse3", "sse4.1", "sse4.2"),
    *("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"),
)
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

SSE2 = CpuTarget("sse2", "x86-64", (), 16, 16, 256 << 10)
AVX2 = CpuTarget("avx2", "x86-64-v3", _V3, 32, 16, 512 << 10)
AVX512 = CpuTarget("avx512", "x86-64-v4", _V4, 64, 32, 1 << 20)
NEON = CpuTarget("neon", "generic", (), 16, 32, 1 << 20)

# A CPU's name picks its level, so an executable runs on every CPU of that level.
_X86_CPUS = {
    SSE2: "generic x86-64 x86-64-v2 core2 nehalem westmere sandybridge ivybridge silvermont goldmont tremont",
    AVX2: "x86-64-v3 haswell core-avx2 broadwell skylake alderlake raptorlake meteorlake arrowlake lunarlake "
    "sierraforest znver1 znver2 znver3",
    AVX512: "x86-64-v4 skylake-avx512 cascadelake cooperlake icelake-client icelake-server tigerlake rocketlake "
    "sapphirerapids emeraldrapids graniterapids znver4 znver5",
}
_ARM_CPU_PREFIXES = ("generic", "cortex-", "neoverse-", "apple-", "ampere", "grace")


def from_options(options: Mapping[str, str]) -> CpuTarget:
    triple = options.get("-mtriple", platform.host_triple())
    architecture, system = platform.system_of(triple)
    if architecture not in ("x86_64", "aarch64") or system not in ("linux", "darwin"):
        raise Error(f"cannot compile for '{triple}'; the supported systems are x86_64 and aarch64, with Linux or macOS")
    if triple.split("-")[1] == "linux":
        triple = triple.replace("-", "-unknown-", 1)  # LLVM wants a vendor before the system
    cpu = options.get("-mcpu", "generic" if "-mtriple" in options else "native")
    level = _host_level(architecture) if cpu == "native" else _named_level(architecture, cpu)
    return replace(level, triple=triple, extensions=_extensions(level, cpu, options.get("-mattr")))


def _extensions(level: CpuTarget, cpu: str, attributes: str | None) -> tuple[Extension, ...]:
    """Those that the named CPU has, as changed by `-mattr`."""
    known = [extension for extension in EXTENSIONS if extension.level == level.level]
    if cpu == "native":
        enabled = {extension.feature: _suits_host(extension) for extension in known}
    else:
        enabled = {extension.feature: cpu.startswith(extension.cpu_prefixes) for extension in known}
    changes = attributes.split(",") if attributes else []
    for attribute in changes:
        sign, feature = attribute[:1], attribute[1:]
        if sign not in ("+", "-") or feature not in enabled:
            choices = " or ".join(f"+{name} or -{name}" for name in enabled)
            advice = f"use {choices}" if choices else "it has none to choose"
            raise Error(f"unknown feature '{attribute}' for the CPU '{level.llvm_cpu}'; {advice}")
        enabled[feature] = sign == "+"
    return tuple(extension for extension in known if enabled[extension.feature])


def _suits_host(extension: Extension) -> bool:
    others = extension.host_features
    return others is not None and platform.host_features().issuperset([*extension.features, *others])


def _named_level(architecture: str, cpu: str) -> CpuTarget:
    if architecture == "aarch64":
        if not cpu.startswith(_ARM_CPU_PREFIXES):
            raise Error(f"unknown AArch64 CPU '{cpu}'; 'generic' serves them all")
        return NEON
    for level, names in _X86_CPUS.items():
        if cpu in names.split():
            return level
    raise Error(f"unknown x86-64 CPU '{cpu}'; use x86-64 (SSE2), x86-64-v3 (AVX2) or x86-64-v4 (AVX-512)")


def _host_level(architecture: str) -> CpuTarget:
    levels = (NEON,) if architecture == "aarch64" else (AVX512, AVX2, SSE2)
    level = next(level for level in levels if platform.host_features().issuperset(level.features))
    try:
        kilobytes = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().strip().removesuffix("K")
        return replace(level, l2_bytes=min(max(int(kilobytes) << 10, 256 << 10), 2 << 20))
    except (OSError, ValueError):
        return level
