"""The CPUs' dot-product instructions, as data. Each adds the products within a 32-bit word to a 32-bit total."""

from __future__ import annotations

import enum
from typing import NamedTuple

from relaxvm.codegen.tir.nodes import Products


class Extension(NamedTuple):
    """A feature beyond a level, which only some kernels need."""

    level: str
    feature: str  # as LLVM and `-mattr` spell it
    cpu_prefixes: tuple[str, ...]  # of the `-mcpu` names of that level which have it
    tuning_flags: tuple[str, ...] = ()
    serves: Products = Products.BYTES
    companions: tuple[str, ...] = ()  # features that come with it
    host_features: tuple[str, ...] | None = ()  # that this machine must also have to use it unasked; None for never

    @property
    def features(self) -> tuple[str, ...]:
        return (self.feature, *self.companions)


class Form(enum.Enum):
    """What an intrinsic takes and returns."""

    ACCUMULATES = enum.auto()  # (total, left, right) -> total
    SUMS_TO_INT32 = enum.auto()  # (left, right) -> each word's sum
    SUMS_TO_INT16 = enum.auto()  # (left, right) -> each half-word's sum, saturated


class NativeDot(NamedTuple):
    level: str
    feature: str  # empty if every CPU of the level has it
    dtype: str  # of the left operand's elements; the right operand's are as wide, and signed
    intrinsic: str
    lanes: int
    form: Form = Form.ACCUMULATES
    cycles: float = 0.5  # for one vector of totals
    spare_registers: int = 0  # that its sequence of instructions needs

    @property
    def can_saturate(self) -> bool:
        return self.form is Form.SUMS_TO_INT16


_WITH_AMX = ("sapphire", "emerald", "granite")
# Without fast-dpwssd, LLVM splits vpdpwssd into a multiply and an add.
EXTENSIONS = (
    Extension("avx2", "avxvnni", ("alder", "raptor", "meteor", "arrow", "lunar", "sierra"), ("fast-dpwssd",)),
    Extension(
        "avx512",
        "avx512vnni",
        ("cascade", "cooper", "ice", "tiger", "rocket", *_WITH_AMX, "znver4", "znver5"),
        ("fast-dpwssd",),
    ),
    # On Intel's cores vdpbf16ps is no faster than two multiply-adds. Only AMD's have SSE4a.
    Extension(
        "avx512", "avx512bf16", (*_WITH_AMX, "znver4", "znver5"), serves=Products.BFLOAT16, host_features=("sse4a",)
    ),
    # It has not run on real hardware.
    Extension(
        "avx512", "amx-tile", _WITH_AMX, serves=Products.TILES, companions=("amx-int8", "amx-bf16"), host_features=None
    ),
    Extension(
        "neon",
        "dotprod",
        ("neoverse-", "apple-m", "ampere", "grace", "cortex-x", "cortex-a55", "cortex-a76", "cortex-a77", "cortex-a78"),
    ),
)

# For each level and type, the first that a CPU has is used. The cycles of one that saturates allow for split steps.
NATIVE_DOTS = (
    NativeDot("avx512", "avx512vnni", "uint8", "llvm.x86.avx512.vpdpbusd.512", 16),
    NativeDot("avx512", "avx512vnni", "int16", "llvm.x86.avx512.vpdpwssd.512", 16),
    NativeDot("avx512", "avx512bf16", "bfloat16", "llvm.x86.avx512bf16.dpbf16ps.512", 16),
    NativeDot("avx512", "", "uint8", "llvm.x86.avx512.pmaddubs.w.512", 16, Form.SUMS_TO_INT16, 1.25, 2),
    NativeDot("avx512", "", "int16", "llvm.x86.avx512.pmaddw.d.512", 16, Form.SUMS_TO_INT32, 0.7, 1),
    NativeDot("avx2", "avxvnni", "uint8", "llvm.x86.avx512.vpdpbusd.256", 8),
    NativeDot("avx2", "avxvnni", "int16", "llvm.x86.avx512.vpdpwssd.256", 8),
    NativeDot("avx2", "", "uint8", "llvm.x86.avx2.pmadd.ub.sw", 8, Form.SUMS_TO_INT16, 1.25, 2),
    NativeDot("avx2", "", "int16", "llvm.x86.avx2.pmadd.wd", 8, Form.SUMS_TO_INT32, 0.7, 1),
    NativeDot("sse2", "", "int16", "llvm.x86.sse2.pmadd.wd", 4, Form.SUMS_TO_INT32, 0.7, 1),
    NativeDot("neon", "dotprod", "int8", "llvm.aarch64.neon.sdot.v4i32.v16i8", 4),
)
