"""The tensor-core templates give the CPU's results, and the double would notice if they did not."""

import itertools
import random
import re

import ml_dtypes
import numpy as np
import pytest

import relaxvm
from benchmarks import models
from relaxvm import ir
from relaxvm.codegen.cuda.builder import GpuBuilder
from relaxvm.codegen.cuda.templates.tensor_cores import gemm, pipeline
from relaxvm.codegen.tir.nodes import Kernel
from relaxvm.ir import ops
from relaxvm.ir.builder import emit
from relaxvm.ir.dims import Symbol
from relaxvm.ir.scalar import Const
from relaxvm.ir.window import make_window
from tests import requirements
from tests.codegen.cuda.test_kernels import plant, random_array
from tests.support import assert_close, module_of, normal, run
from tests.test_models import downloaded

TYPES = ("float16", "int8", "float16", "uint8", "bfloat16")


def operand(shape, dtype, seed=0):
    if "float" in dtype:
        return (normal(*shape, seed=seed) / 4).astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
    return random_array(shape, dtype, seed)


def a_matmul(draw, dtype):
    """Sizes that are multiples of 16 are copied asynchronously, and the others through registers."""
    rows, depth, columns = (draw.choice([draw.randint(5, 150), 16 * draw.randint(1, 9)]) for _ in range(3))
    is_float, turned = "float" in dtype, [draw.random() < 0.4 for _ in range(2)]
    left = operand((2, depth, rows) if turned[0] else (2, rows, depth), dtype)
    right = operand((2, columns, depth) if turned[1] else (2, depth, columns), dtype if is_float else "int8", 1)
    has_weights = draw.random() < 0.5

    def body(x, y):
        x, y = (
            ir.transpose(item, (0, 2, 1)) if is_turned else item for item, is_turned in zip((x, y), turned, strict=True)
        )
        y = ir.constant(right[0].T if turned[1] else right[0]) if has_weights else y
        return ir.relu(x @ y + operand([columns], dtype, 2)) if is_float else emit(ops.MATMUL, x, y, widen=True) * 3

    return body, left, right


def a_conv(draw, dtype):
    channels, filters, groups = draw.choice([3, 8, 16, 20, 32]), draw.choice([9, 32, 40, 67]), draw.choice([1, 1, 2])
    size, stride, is_float = draw.choice([1, 3]), draw.choice([1, 2]), "float" in dtype
    x = operand((2, draw.randint(5, 11), draw.randint(5, 11), channels * groups), dtype)
    weights = operand((filters * groups, size, size, channels), dtype if is_float else "int8", 1)
    window, fill = make_window(x.shape[1:3], size, stride, 1, size // 2), {} if is_float else {"fill": 7}
    return lambda x: ir.transpose(emit(ops.CONV, x, weights, window=window, groups=groups, **fill), (0, 3, 1, 2)), x


def an_attention(draw, dtype):
    dtype = dtype if "float" in dtype else "float16"
    queries, keys = draw.randint(1, 80), draw.randint(70, 140)
    depth, features = draw.choice([(32, 32), (64, 64), (24, 150), (80, 13), (128, 128), (7, 40)])
    mask = np.where(np.arange(keys) < 66, -np.inf, normal(queries, keys)).astype("float32")  # a whole tile is masked
    is_turned = draw.random() < 0.7

    def body(query, key, value):
        key = ir.transpose(key, (0, 2, 1)) if is_turned else key
        return emit(ops.ATTENTION, query, key, value, mask, scale=0.7, nan_to_zero=False)

    shapes = (2, queries, depth), (2, keys, depth) if is_turned else (2, depth, keys), (2, keys, features)
    return body, *(operand(shape, dtype, seed) for seed, shape in enumerate(shapes))


def check(body, *arrays, types=None, **options):
    module = module_of(body, *(types or arrays))
    executable = relaxvm.compile(module, "cuda", **options)
    ours, theirs = run(executable, *arrays), run(relaxvm.compile(module), *arrays)
    if ours[0].dtype == ml_dtypes.bfloat16:
        assert_close([ours[0].astype("float32")], [theirs[0].astype("float32")], rtol=2e-2, atol=5e-3)
    else:
        assert_close(ours, theirs)
    return executable


def templates(executable):
    return [kernel.template for kernel in executable.program.debug_info.kernels.values()]


@pytest.mark.gpu
@pytest.mark.parametrize("make", [a_matmul, a_conv, an_attention])
@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 20))])
@pytest.mark.sampled
def test_seeded_sizes_and_tiles(make, seed, monkeypatch):
    draw = random.Random(seed)
    body, *arrays = make(draw, TYPES[seed % len(TYPES)])
    tile = gemm.Tile(draw.choice([32, 64, 128]), draw.choice([32, 64, 128]))
    monkeypatch.setattr(gemm, "choose_tile", lambda *_: tile)
    types = [(array.dtype, ["n", *array.shape[1:]] if seed % 3 else array.shape) for array in arrays]
    assert "tensor_cores" in templates(check(body, *arrays, types=types))


@pytest.mark.gpu
def test_a_dynamic_depth_may_be_long_or_empty():
    types = ("float16", [33, "k"]), ("float16", ["k", 8])
    executable = check(ops.matmul, operand((33, 4300), "float16"), operand((4300, 8), "float16"), types=types)
    assert templates(executable) == ["tensor_cores"]
    assert_close(run(executable, operand((33, 0), "float16"), operand((0, 8), "float16")), [np.zeros((33, 8), "f2")])


WEIGHTS = operand((160, 64), "float16", 1)
CASES = {
    "matmul": (lambda x: x @ WEIGHTS, operand((64, 160), "float16")),
    "attention": (
        lambda x: emit(ops.ATTENTION, x, ir.transpose(x, (1, 0)), x, scale=1.0, nan_to_zero=False),
        operand((150, 32), "float16") * 3,
    ),
}


@pytest.mark.parametrize(
    ("name", "pattern", "replacement"),
    [
        ("matmul", r"\{%4, %5, %6, %7\}", "{%4, %6, %5, %7}"),
        ("matmul", r"\{%8, %9\}", "{%9, %8}"),
        ("matmul", r"wait_group 1", "wait_group 2"),
        ("matmul", r"__syncthreads\(\);", ""),
        ("matmul", r"asm volatile\(\"cp.async.commit_group.*", ""),
        ("attention", r"\.trans", ""),
        ("attention", r"low \| \(uint32\)high << 16", "high | (uint32)low << 16"),
        ("attention", r"wait_group 0", "wait_group 1"),
        ("attention", r"__syncthreads\(\);", ""),
    ],
)
@pytest.mark.sampled
def test_planted_faults_are_caught(name, pattern, replacement, double, monkeypatch):
    check(*CASES[name])
    plant(monkeypatch, pattern, replacement)
    with pytest.raises(AssertionError, match=r"not equal|Not equal"):
        check(*CASES[name])


@pytest.mark.parametrize("steps", [16, 32, 64, 80, 96, 128])
def test_a_matrix_load_has_no_bank_conflict(steps):
    kernel = GpuBuilder(Kernel("test", [], []))
    shared = pipeline.SharedOperand(kernel, "float16", lambda *_: Const("float32", 0), 64, steps, Symbol("thread", 128))
    for top, chunk in itertools.product(range(0, 64, 8), range(steps // 8)):
        assert len({shared._at(0, top + row, chunk) // 8 % 8 for row in range(8)}) == 8


@pytest.mark.gpu
def test_the_other_templates_stay_selectable():
    def template(target="cuda", name="matmul", **config):
        module = module_of(*CASES[name])
        kernel = next(iter(relaxvm.compile(module, target).program.kernels))
        return templates(relaxvm.compile(module, target, configs={kernel: config} if config else None))[0]

    assert [template(), template("cuda -arch=sm_75"), template(template="matmul"), template(rows=16)] == [
        "tensor_cores",
        *["matmul"] * 3,
    ]
    assert template(template="tensor_cores", rows=128) == "tensor_cores"
    assert template(name="attention", template="attention") == "attention"


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 90, 100])
@pytest.mark.parametrize("name", ["resnet18", "minilm"])
def test_real_models_use_tensor_cores_without_spills(name, architecture, tmp_path):
    requirements.cuda()
    model, shapes = downloaded(models.MODELS[name]), {"data": (128, 3, 224, 224)} if name == "resnet18" else None
    executable = relaxvm.compile(model, f"cuda -arch=sm_{architecture}", dtype="float16", shapes=shapes, dump=tmp_path)
    entries = dict(re.findall(r"\.entry relaxvm_(\w+)(.*?)\n}", (tmp_path / "kernels.ptx").read_text(), re.DOTALL))
    products = [name for name in executable.program.kernels if re.search("conv2d|matmul|attention", name)]
    assert len(products) > 4
    assert all(word in entries[name] for name in products for word in ("mma.sync", "ldmatrix"))
    assert sum("cp.async.cg" not in entries[name] for name in products) <= 1  # the stem has three channels
    assert set(re.findall(r"(\d+) bytes spill stores", (tmp_path / "nvrtc.log").read_text())) == {"0"}
