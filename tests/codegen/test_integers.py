"""Integer kernels against plain int32 NumPy, on extreme values, with every instruction that this machine has."""

import random
import re
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import relaxvm
from relaxvm import pipeline
from relaxvm.codegen.cpu.templates.winograd import plan as winograd_plan
from relaxvm.codegen.cuda.templates import block_tile
from relaxvm.codegen.target import parse_target
from relaxvm.frontend.onnx.importer import import_model
from relaxvm.ir import ops
from relaxvm.ir.weight_formats.dot_panels import DotPanels
from relaxvm.ir.weight_formats.split_panels import SplitPanels, split_where_needed
from tests.codegen.seeded import CHANNELS, CPUS, geometry, seeds
from tests.support import NAIVE, onnx_model, run

HOST = parse_target("llvm")
TARGETS = [*CPUS, HOST, HOST]  # only the host has the dot-product extension, if there is one


def extreme(draw, dtype, *shape, within=256):
    """Each is the least or the greatest value, all alike, or at random."""
    low, high = max(np.iinfo(dtype).min, -within), min(np.iinfo(dtype).max, within)
    numbers = np.random.default_rng(draw.randrange(2**32))
    choices = draw.choice([[low, high], [low, high], [low], [high], range(low, high + 1)])
    return numbers.choice(choices, shape).astype(dtype)


def zero_point(draw, dtype, *shape):
    return np.zeros(shape, dtype) if draw.random() < 0.4 else extreme(draw, dtype, *shape)


def check(target, draw, node, expected, may_vary=(), variable=("w", "xz", "wz"), **arrays):
    """`x` is an input, and each of the `variable` operands may be one."""
    inputs = {
        name: array for name, array in arrays.items() if name == "x" or (name in variable and draw.random() < 0.2)
    }

    def declared(name, array):
        sizes = (
            f"d{axis}" if name == "x" and axis in may_vary and draw.random() < 0.3 else str(size)
            for axis, size in enumerate(array.shape)
        )
        return f"{array.dtype}[{', '.join(sizes)}] {name}".replace("[]", "")

    text = f"({', '.join(declared(*item) for item in inputs.items())}) => (y) {{ y = {node}({', '.join(arrays)}) }}"
    module = import_model(onnx_model(text, **{name: arrays[name] for name in arrays.keys() - inputs.keys()}), {})
    cpu = replace(draw.choice(TARGETS), l2_bytes=draw.choice([8 << 10, 64 << 10, 1 << 20]))
    with mock.patch.object(block_tile, "PROCESSORS", draw.choice([1, 4, 128])):
        executable = pipeline.build(module, parse_target(target) if target == "cuda" else cpu)
    (actual,) = run(executable, *inputs.values(), threads=draw.choice([1, 2, 3]))
    np.testing.assert_array_equal(actual, expected, strict=True)
    return module, executable.program.debug_info.kernels.values()


def convolved(x, w, xz, wz, pads, strides, dilations, groups):
    x = np.pad(x.astype(np.int32) - xz, [(0, 0), (0, 0), *pads])
    w = (w.astype(np.int32).T - wz).T
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(w.shape[2:], dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, spans, range(2, x.ndim))
    windows = windows[:, :, *(slice(None, None, step) for step in (*strides, *dilations))]
    sizes = windows.shape[2 : x.ndim]
    windows = windows.reshape(len(x), groups, w.shape[1], np.prod(sizes), -1)
    total = np.einsum("ngcpt,gfct->ngfp", windows, w.reshape(groups, len(w) // groups, w.shape[1], -1))
    return total.reshape(len(x), len(w), *sizes)


def check_conv(target, draw, x, w, xz, wz, padding, strides, dilations, groups, **options):
    pads = [pair[side] for side in (0, 1) for pair in padding]
    node = f"ConvInteger<pads={pads}, strides={strides}, dilations={dilations}, group={groups}>"
    expected = convolved(x, w, xz, wz, padding, strides, dilations, groups)
    return check(target, draw, node, expected, {0, *range(2, x.ndim)}, x=x, w=w, xz=xz, wz=wz, **options)


@seeds(48)
def test_convolution(seed, target):
    draw = random.Random(seed)
    rank, types = draw.choice([1, 2, 2, 2, 3]), draw.choices(["uint8", "int8"], k=2)
    image, window, options = geometry(draw, rank)
    if isinstance(options["padding"], str) or seed % 5 == 0:
        window, options["padding"] = [1] * rank, [(0, 0)] * rank
    channels, filters, groups = [
        (draw.choice(CHANNELS), draw.choice(CHANNELS), draw.choice([1, 1, 2])),
        (draw.choice([4, 16, 64]), draw.choice(CHANNELS), 1),
        (1, draw.choice([1, 1, 2]), draw.choice(CHANNELS[1:])),
        (*[draw.choice([2, 4, 8])] * 2, draw.choice([3, 8])),
    ][seed % 4]
    x = extreme(draw, types[0], draw.choice([1, 2]), channels * groups, *image)
    w = extreme(draw, types[1], filters * groups, channels, *window, within=draw.choice([64, 65, 256, 256]))
    zeros = zero_point(draw, types[0]), zero_point(draw, types[1], *draw.choice([(), (len(w),)]))
    check_conv(target, draw, x, w, *zeros, groups=groups, **options)


def with_outliers(draw, *shape):
    """Small weights, and a few pairs of neighbours along the depth whose sums are around the most that fits int16."""
    w = extreme(draw, "int8", *shape, within=40)
    for _ in range(w.size // 700 + 1):
        *index, at = (draw.randrange(size) for size in (*shape[:-1], shape[-1] - 1))
        w[*index, at : at + 2] = draw.choice([(127, 127), (-128, -128), (127, 2), (-128, -1), (64, 64), (127, -128)])
    w.reshape(len(w), -1)[-1, :2] = 127
    return w


@pytest.mark.parametrize("seed", range(8))
def test_steps_that_would_saturate_are_split(seed):
    if HOST.level not in ("avx2", "avx512"):
        pytest.skip("it needs AVX2")
    cpu = parse_target("llvm -mcpu=x86-64-v3" if HOST.level == "avx2" or seed % 2 else "llvm -mcpu=x86-64-v4")
    draw, filters = random.Random(seed), [5, 24, 67][seed % 3]
    if seed < 4:
        x, w = extreme(draw, "uint8", 13, 1103), with_outliers(draw, filters, 1103).T
        node, expected = "MatMulInteger", x.astype(np.int32) @ w
    else:
        x, w = extreme(draw, "uint8", 2, 37, 9, 8), with_outliers(draw, filters, 3, 3, 37).transpose(0, 3, 1, 2)
        node = "ConvInteger<strides=[2, 2], pads=[1, 1, 1, 1]>"
        expected = convolved(x, w, 0, 0, [(1, 1)] * 2, [2, 2], [1, 1], 1)
    module = import_model(onnx_model(f"(uint8{list(x.shape)} x) => (y) {{ y = {node}(x, w) }}", w=w), {})
    cpu = replace(cpu, l2_bytes=draw.choice([8 << 10, 1 << 20]))
    nodes = pipeline.Recipe(cpu).lowered(module).functions["main"].body.walk()
    assert [type(item.attrs["format"]) for item in nodes if item.op is ops.UNPACK] == [SplitPanels]
    for template in (None, NAIVE):
        (actual,) = run(pipeline.build(module, cpu, only_template=template), x)
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_split_weights_unpack_to_what_was_packed():
    w = with_outliers(random.Random(0), 21, 1103)
    split = split_where_needed(DotPanels(16, 4, 1103), w, 8)
    assert 0 < split.splits < 40
    np.testing.assert_array_equal(split.unpack(split.pack(w, 0, 1), w.shape, 0), w, strict=True)


@seeds(36)
def test_matmul(seed, target):
    draw = random.Random(seed)
    rows, depth, columns = (draw.choice([*CHANNELS, 100, 260]) for _ in range(3))
    left, right = draw.choice([((), ()), ((3,), ()), ((2, 3), (3,)), ((), (2,))])
    types = draw.choices(["uint8", "int8"], k=2)
    x = extreme(draw, types[0], *left, rows, depth)
    w = extreme(draw, types[1], *right, depth, columns, within=draw.choice([64, 65, 256]))
    xz = zero_point(draw, types[0], *draw.choice([(), (), (*left, rows, 1)]))
    wz = zero_point(draw, types[1], *draw.choice([(), (columns,)]))
    expected = (x.astype(np.int32) - xz) @ (w.astype(np.int32) - wz)
    check(target, draw, "MatMulInteger", expected, range(x.ndim), x=x, w=w, xz=xz, wz=wz)


@seeds(2)
def test_a_sum_beyond_int32_wraps_around(seed, target):
    x, w = np.full((5, 70_000), 255, np.uint8), np.full((70_000, 3), [127, -128][seed], np.int8)
    check(target, random.Random(seed), "MatMulInteger", x.astype(np.int32) @ w.astype(np.int32), x=x, w=w)


@pytest.mark.parametrize("seed", range(24))
def test_winograd_is_exact(seed, monkeypatch):
    draw, sides = random.Random(seed), []
    monkeypatch.setattr(winograd_plan, "pays_off", lambda *_: True)
    monkeypatch.setattr(
        winograd_plan,
        "best_side",
        lambda node, _: sides.append([*winograd_plan.candidates(node)]) or sides[0][-(seed % 3 > 0)],
    )
    # With 114 channels the largest sum just fits the larger patch, and with 115 it does not.
    channels, dtype = [114, 115][seed] if seed < 2 else draw.choice(CHANNELS), "int8" if seed % 4 == 3 else "uint8"
    x = extreme(draw, dtype, draw.choice([1, 2]), channels, draw.randint(3, 30), draw.randint(3, 30))
    w = extreme(draw, "int8", draw.choice([*CHANNELS, 130]), channels, 3, 3)
    if seed < 2:
        x[...], w[...] = 255, -128
        monkeypatch.setattr(winograd_plan, "best_side", lambda node, _: max(winograd_plan.candidates(node)))
    padding = [(draw.randrange(3), draw.randrange(3)) for _ in range(2)]
    options = {"padding": padding, "strides": [1, 1], "dilations": [1, 1], "groups": 1, "variable": ()}
    module, notes = check_conv("llvm", draw, x, w, zero_point(draw, dtype), np.int8(0), **options)
    (patch,) = (note.config["patch"] for note in notes if note.template == "winograd")
    assert seed >= 2 or patch == [6, 4][seed]
    if seed % 8 == 2:  # the packed weights still mean what they did
        packed = pipeline.build(module, HOST, only_template=NAIVE)
        np.testing.assert_array_equal(run(packed, x), run(pipeline.build(module, HOST, winograd=False), x))


@pytest.mark.parametrize(
    ("target", "largest", "instruction", "feature"),
    [
        ("x86_64-linux-gnu -mcpu=haswell", 127, r"vpmaddwd.*%ymm", None),
        ("x86_64-linux-gnu -mcpu=haswell", 64, r"vpmaddubsw.*%ymm", None),
        ("x86_64-linux-gnu -mcpu=alderlake", 127, r"vpdpbusd.*%ymm", "avxvnni"),
        ("x86_64-linux-gnu -mcpu=x86-64-v4 -mattr=+avx512vnni", 127, r"vpdpbusd.*%zmm", "avx512vnni"),
        ("x86_64-linux-gnu -mcpu=znver4 -mattr=-avx512vnni", 127, r"vpmaddwd.*%zmm", None),
        ("aarch64-linux-gnu -mcpu=neoverse-n1", 127, r"sdot\s+v", "dotprod"),
        ("aarch64-linux-gnu", 127, r"smull", None),
    ],
)
def test_each_target_gets_its_own_instruction_and_only_integer_models_need_it(
    target, largest, instruction, feature, tmp_path
):
    model = onnx_model("(uint8[n, 64] x) => (y) { y = MatMulInteger(x, w) }", w=np.full((64, 64), largest, np.int8))
    executable = relaxvm.compile(model, f"llvm -mtriple={target}", dump=tmp_path)
    assembly = "".join(path.read_text() for path in (tmp_path / "kernels").glob("*.s"))
    assert len(re.findall(instruction, assembly)) >= 8
    assert largest == 64 or "vpmaddubsw" not in assembly
    plain = relaxvm.compile(onnx_model("(float[4] x) => (y) { y = Relu(x) }"), f"llvm -mtriple={target}")
    assert {*executable.program.platform.features} - {*plain.program.platform.features} == {feature} - {None}


@pytest.mark.parametrize("largest", [127, 64])
def test_an_unrolled_microkernel_without_vnni_keeps_its_totals_in_registers(largest, tmp_path):
    model = onnx_model("(uint8[48, 512] x) => (y) { y = MatMulInteger(x, w) }", w=np.full((512, 64), largest, np.int8))
    relaxvm.compile(model, "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell", dump=tmp_path)
    (assembly,) = (path.read_text() for path in (tmp_path / "kernels").glob("*.s"))
    loop = max(assembly.split("\n.LBB"), key=lambda block: block.count("vpmadd"))
    assert loop.count("vpmadd") >= 32 and not re.search(r"%ymm\d+, -?\d*\(%r[sb]p\)", loop)
