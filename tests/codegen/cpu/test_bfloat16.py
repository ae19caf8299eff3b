"""Products with bfloat16 and with AMX, through the instructions where they exist and their definitions everywhere."""

import math
import random
import re
from dataclasses import replace

import numpy as np
import pytest

import relaxvm
from relaxvm import dtypes, ir, pipeline
from relaxvm.codegen.cpu.llvm import bfloat16
from relaxvm.codegen.cpu.templates import amx
from relaxvm.codegen.cpu.templates.winograd import plan as winograd_plan
from relaxvm.codegen.target import parse_target
from relaxvm.ir import ops
from relaxvm.ir.builder import emit
from relaxvm.tools import instructions
from relaxvm.vm import platform
from tests.codegen import test_integers
from tests.codegen.seeded import CHANNELS, CPUS, geometry, no_planar_template  # noqa: F401
from tests.support import NAIVE, by_definition, module_of, normal, onnx_model, run

BFLOAT16 = dtypes.numpy_type("bfloat16")
X86 = "llvm -mtriple=x86_64-linux-gnu"


def emulated(name):
    return replace(CPUS[-1], extensions=parse_target(f"{X86} -mcpu={name}").extensions, emulates_extensions=True)


WITH_PAIRS, WITH_AMX = emulated("znver4"), emulated("sapphirerapids")
TARGETS = [WITH_PAIRS, parse_target("llvm"), WITH_PAIRS, CPUS[1]]


def weights(*shape):
    return (normal(*shape, seed=sum(shape)) / math.sqrt(math.prod(shape[1:]))).astype(BFLOAT16)


def check(cpu, draw, body, *shapes, may_vary=(), tolerance=2**-8):
    """By default, to within the rounding of the result."""
    arrays = [normal(*shape, seed=number).astype(BFLOAT16) for number, shape in enumerate(shapes)]
    first = [f"d{axis}" if axis in may_vary and draw.random() < 0.3 else size for axis, size in enumerate(shapes[0])]
    module = module_of(body, ("bfloat16", first), *arrays[1:])
    executable = pipeline.build(module, replace(cpu, l2_bytes=draw.choice([8 << 10, 64 << 10, 1 << 20])))
    (actual,), (expected,) = run(executable, *arrays, threads=draw.choice([1, 2, 3])), by_definition(module, *arrays)
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    assert np.abs(actual - expected).max() <= 2 * tolerance * np.abs(expected).max()
    return list(executable.program.debug_info.kernels.values())


def check_convolution(cpu, seed):
    draw = random.Random(seed)
    rank, groups = draw.choice([1, 2, 2, 2, 3]), draw.choice([1, 1, 2])
    image, window, options = geometry(draw, rank)
    if seed % 4 == 0:
        window, options["padding"] = [1] * rank, 0
    channels, filters = draw.choice(CHANNELS[1:]), draw.choice(CHANNELS[3:]) * groups

    def body(x):
        y = ir.relu(ir.conv(x, weights(filters, *window, channels), groups=groups, **options))
        return ir.transpose(y, (0, -1, *range(1, rank + 1))) if seed % 3 == 0 else y

    return check(cpu, draw, body, (2, *image, channels * groups), may_vary=range(rank + 1))


def check_matmul(cpu, seed, has_weights=True):
    draw = random.Random(seed)
    rows, depth, columns = draw.choice([1, 7, 40, 100]), draw.choice([*CHANNELS, 261]), draw.choice(CHANNELS[3:])
    if has_weights:
        return check(cpu, draw, lambda x: x @ weights(columns, depth).T, (rows, depth), may_vary=[0])
    if seed % 2:
        return check(cpu, draw, lambda x, y: x @ ir.transpose(y, (1, 0)), (rows, depth), (columns, depth), may_vary=[0])
    return check(cpu, draw, lambda x, y: x @ y, (2, rows, depth), (2, depth, columns), may_vary=[1, 2])


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.usefixtures("no_planar_template")
def test_convolution(seed, monkeypatch):
    monkeypatch.setattr(winograd_plan, "pays_off", lambda *_: False)
    (kernel,) = check_convolution(TARGETS[seed % 4], seed)
    assert seed % 2 or "dot_bfloat16" in kernel.tir


@pytest.mark.parametrize("seed", range(12))
def test_matmul(seed):
    check_matmul(TARGETS[seed % 3], seed, has_weights=seed < 6)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.optimized
def test_attention(seed):
    draw = random.Random(seed)
    queries, keys, depth, features = draw.choice([1, 20]), [1, 37, 64][seed % 3], *draw.choices([8, 24, 64], k=2)

    def body(key, query, value):
        return emit(ops.ATTENTION, query, ir.transpose(key, (0, 2, 1)), value, scale=0.2, nan_to_zero=False)

    shapes = (2, keys, depth), (2, queries, depth), (2, keys, features)
    (kernel,) = check(TARGETS[seed % 2], draw, body, *shapes, may_vary=[1], tolerance=2**-7)
    assert seed % 2 or "dot_bfloat16" in kernel.tir


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.usefixtures("no_planar_template")
@pytest.mark.sampled
def test_winograd(seed, monkeypatch):
    draw, cpu = random.Random(seed), TARGETS[seed // 2]
    monkeypatch.setattr(winograd_plan, "pays_off", lambda *_: True)
    monkeypatch.setattr(winograd_plan, "best_side", lambda *_: [4, 6][seed % 2])
    window, strides = zip(*draw.sample([(3, 1), draw.choice([(3, 1), (3, 2), (1, 1)])], 2), strict=True)
    channels, scale = draw.choice([2, 16, 24, 33, 70]), 2.0**20 if seed == 7 else 1

    def body(x):
        return ir.conv(x, (weights(40, *window, channels) * scale).astype(BFLOAT16), strides=strides, padding=1)

    shape = (2, draw.randint(3, 30), draw.randint(3, 30), channels)
    (kernel,) = check(cpu, draw, body, shape, may_vary=range(3), tolerance=2**-7)
    assert kernel.template == "winograd"
    assert cpu is not WITH_PAIRS or ("dot_bfloat16" in kernel.tir) == (seed % 2 == 0 and channels % 2 == 0)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.usefixtures("no_planar_template")
@pytest.mark.sampled
def test_a_chain(seed):
    channels, hidden = [(3, 33), (16, 48), (5, 67), (24, 17)][seed]

    def body(x):
        y = ir.relu(ir.conv(x, weights(hidden, 1, 1, channels)))
        return ir.conv(ir.conv(y, weights(hidden, 3, 3, 1), groups=hidden, padding=1), weights(24, 1, 1, hidden))

    kernels = check(TARGETS[seed], random.Random(seed), body, (1, 30, 19, channels), may_vary=[1], tolerance=2**-7)
    assert kernels[0].template == "bands"


@pytest.mark.parametrize("cpu", [WITH_PAIRS, WITH_AMX])
def test_an_odd_run_does_not_read_its_neighbour(cpu, monkeypatch):
    monkeypatch.setattr(amx, "_LEAST_STEPS", 0)
    x = np.ones((1, 9, 9, 3), BFLOAT16)
    x[0, 4, 4, 0] = np.inf
    module = module_of(lambda x: ir.conv(x, weights(32, 3, 3, 3), padding=1), x)
    (y,) = run(pipeline.build(module, cpu, winograd=False), x)
    assert (~np.isfinite(y.astype(np.float32))).sum() == 9 * 32


def test_packed_pairs_still_mean_what_they_did(monkeypatch):
    monkeypatch.setattr(winograd_plan, "pays_off", lambda *_: True)
    monkeypatch.setattr(winograd_plan, "best_side", lambda *_: 4)
    x = normal(1, 6, 7, 6).astype(BFLOAT16)
    module = module_of(lambda x: ir.conv(x, weights(35, 3, 3, 6)) @ weights(9, 35).T, x)
    (packed,), (expected,) = run(pipeline.build(module, WITH_PAIRS, only_template=NAIVE), x), by_definition(module, x)
    np.testing.assert_allclose(packed.astype(np.float32), expected.astype(np.float32), atol=0.05)


@pytest.fixture
def amx_for_any_size(monkeypatch):
    always = replace(amx.TEMPLATE, pays_off=None)
    templates = [always if item is amx.TEMPLATE else item for item in WITH_AMX.templates]
    monkeypatch.setattr(type(WITH_AMX), "templates", templates)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.usefixtures("amx_for_any_size")
@pytest.mark.sampled
def test_amx_with_bfloat16(seed):
    (kernel,) = (check_matmul if seed < 4 else check_convolution)(WITH_AMX, seed)
    assert kernel.template == "amx"


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.usefixtures("amx_for_any_size")
@pytest.mark.sampled
def test_amx_with_bytes_is_exact(seed, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(test_integers, "TARGETS", [WITH_AMX])
    image, window, options = geometry(draw, 2)
    options["padding"], groups = [(draw.randrange(2), 2)] * 2, draw.choice([1, 1, 2])
    x = test_integers.extreme(
        draw, "uint8", 2, groups * (channels := draw.choice(CHANNELS[1:])), *(size + 12 for size in image)
    )
    w = test_integers.extreme(draw, "int8", groups * draw.choice(CHANNELS), channels, *([1, 1] if seed < 2 else window))
    zeros = test_integers.zero_point(draw, "uint8"), np.int8(0)
    _, kernels = test_integers.check_conv("llvm", draw, x, w, *zeros, groups=groups, variable=(), **options)
    assert "amx" in [kernel.template for kernel in kernels]


@pytest.mark.parametrize("extension", instructions.host_extensions(), ids=lambda extension: extension.feature)
def test_this_machine_s_instructions_are_as_defined(extension):
    instructions.check_extension(extension)


@pytest.mark.skipif("avx512bf16" not in platform.host_features(), reason="this CPU has no bfloat16")
def test_a_difference_from_the_definition_is_found(monkeypatch):
    monkeypatch.setattr(bfloat16, "flushed", lambda builder, value: value)
    (extension,) = (item for item in instructions.host_extensions() if item.feature == "avx512bf16")
    with pytest.raises(relaxvm.Error, match="differ from their definition; compile with -mattr=-avx512bf16"):
        instructions.check_extension(extension)


MODEL = "(float[n, 256] x) => (y) { y = MatMul(x, w) }"
INT8_MODEL = "(uint8[n, 256] x) => (y) { y = MatMulInteger(x, w) }"
_TILES = ["ldtilecfg", "tilezero", "tileloadd", "tilestored", "tilerelease"]
_AMX = ["amx-tile", "amx-int8", "amx-bf16"]


@pytest.mark.parametrize(
    ("cpu", "dtype", "wanted", "features"),
    [
        ("znver4", "bfloat16", ["vdpbf16ps", "vcvtneps2bf16"], ["avx512bf16"]),
        ("znver4", None, ["vfmadd231ps"], []),
        ("cooperlake", "bfloat16", ["vfmadd231ps"], []),
        ("sapphirerapids", "bfloat16", [*_TILES, "tdpbf16ps"], ["avx512bf16", *_AMX]),
        ("sapphirerapids", "int8", [*_TILES, "tdpbusd"], ["avx512vnni", *_AMX]),
        ("sapphirerapids -mattr=-amx-tile", "int8", ["vpdpbusd"], ["avx512vnni"]),
    ],
)
def test_each_cpu_gets_its_instructions_and_needs_only_those(cpu, dtype, wanted, features, tmp_path):
    w = normal(256, 64)
    model = onnx_model(INT8_MODEL, w=w.astype(np.int8)) if dtype == "int8" else onnx_model(MODEL, w=w)
    executable = relaxvm.compile(model, f"{X86} -mcpu={cpu}", dtype=None if dtype == "int8" else dtype, dump=tmp_path)
    assembly = "".join(path.read_text() for path in (tmp_path / "kernels").glob("*.s"))
    assert [name for name in wanted if not re.search(rf"\b{name}\b", assembly)] == []
    assert executable.program.platform.features == (*parse_target(f"{X86} -mcpu=x86-64-v4").features, *features)


@pytest.mark.skipif(CPUS[-1].level == "neon", reason="AMX is an x86 extension")
def test_amx_runs_only_if_it_is_named_and_the_system_allows_it(monkeypatch):
    features = frozenset(parse_target(f"{X86} -mcpu=sapphirerapids").platform.features)
    monkeypatch.setattr(platform, "host_features", lambda: features)
    assert parse_target("llvm").description == "llvm -mcpu=x86-64-v4 -mattr=+avx512vnni"
    targets = ["llvm -mcpu=sapphirerapids", "llvm -mcpu=x86-64-v4"]
    variants = relaxvm.compile(onnx_model(MODEL, w=normal(256, 64)), targets, dtype="bfloat16").variants
    for is_allowed in (True, False):
        monkeypatch.setattr(platform, "_request_tiles", lambda answer=is_allowed: answer)
        assert ("amx-tile" in relaxvm.Executable(variants).program.platform.features) == is_allowed
    with pytest.raises(relaxvm.Error, match="does not let this process use AMX"):
        relaxvm.VirtualMachine(relaxvm.Executable(variants[:1]))


def test_records_are_kept_under_the_released_name_of_the_cpu():
    names = {parse_target(f"{X86} -mcpu={cpu}").tuning_description for cpu in ("znver4", "sapphirerapids")}
    assert names == {"llvm -mcpu=x86-64-v4 -mattr=+avx512vnni"}
