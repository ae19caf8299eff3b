"""Weights that stay small: quantized in blocks or by channel, or exact in 16 bits."""

import random

import ml_dtypes
import numpy as np
import pytest

import relaxvm
from relaxvm import ir, pipeline
from relaxvm.codegen.target import parse_target
from relaxvm.ir import ops
from relaxvm.ir.weight_formats.block_panels import BlockPanels, Blocks
from relaxvm.vm import platform
from tests.support import CUDA, RUNNABLE_TARGETS, assert_close, checked, module_of, normal, onnx_model, run

_WITH_DOTS = ["llvm -mcpu=alderlake", "llvm -mcpu=cascadelake"] if parse_target("llvm").level != "neon" else ["llvm"]
TARGETS = RUNNABLE_TARGETS + [
    target for target in _WITH_DOTS if platform.host_features().issuperset(parse_target(target).platform.features)
]


def constants_size(executable):
    return sum(array.nbytes for array in executable.program.constants)


def seeded_weights(draw, depth, columns, block):
    """Codes, scales and zero points, each with the depth first."""
    numbers, blocks = np.random.default_rng(draw.randrange(99)), (-(-depth // block), columns)
    low, high = draw.choice([(0, 16), (0, 16), (-8, 8), (0, 256), (-128, 128), (0, 4)])
    codes = numbers.integers(low, high, (depth, columns)).astype("int8" if low else "uint8")
    scales = (numbers.normal(size=blocks) / high).astype(draw.choice([np.float32, np.float16, ml_dtypes.bfloat16]))
    zero_points = [(low + high) // 2, numbers.integers(low, high, blocks), numbers.uniform(low, high, blocks)]
    return codes, scales.astype(np.float32), np.float32(draw.choice(zero_points))


def expanded(codes, scales, zero_points, block):
    rows = np.arange(len(codes)) // block
    return (codes - np.broadcast_to(zero_points, scales.shape)[rows].astype(np.float64)) * scales[rows]


def exact_in_int8(shape, block):
    """Each block is multiples of a power of two, up to 127 times it, so rounding it to 8 bits changes nothing."""
    numbers = np.random.default_rng(0)
    x = numbers.integers(-127, 128, shape).astype(np.float32)
    x[..., ::block] = numbers.choice([-127, 127], x[..., ::block].shape)
    return x * np.float32(2.0 ** numbers.integers(-9, -5, x[..., ::block].shape))[..., np.arange(shape[-1]) // block]


def check_product(seed, target):
    draw = random.Random(seed)
    depth, columns = draw.choice([5, 32, 72, 100, 256]), draw.choice([1, 7, 32, 45, 100])
    block, allows_int8 = draw.choice([8, 16, 32, 32, 128, depth]), seed % 2 == 0
    weights, bias = seeded_weights(draw, depth, columns, block), normal(columns)
    dtype = draw.choice(["float32"] * 4 + ["float16"])

    def body(x):
        w = ops.dequantize_blocks(*map(ir.constant, weights), axis=0, block=block, dtype=dtype, allows_int8=allows_int8)
        return ir.cast(x @ w, "float32") + bias

    executable = pipeline.build(module_of(body, (dtype, ["batch", "rows", depth])), parse_target(target))
    for shape in [(1, 1), (1, 2), (3, 1), (1, 5), (1, 11), (2, 13), (3, 100), (0, 4)][
        : 4 if target == "cuda" else None
    ]:
        x = exact_in_int8((*shape, depth), block).astype(dtype)
        expected = np.float32(x @ expanded(*weights, block) + bias)
        assert_close(run(executable, x), [expected], *([2e-3, 2e-2] if dtype == "float16" else [1e-4, 2e-4]))
    return executable


@pytest.mark.parametrize("seed", [*range(10), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(10, 60))])
@pytest.mark.sampled
def test_seeded_products(seed):
    kernels = check_product(seed, TARGETS[seed // 2 % len(TARGETS)]).program.debug_info.kernels
    assert [kernel.template for kernel in kernels.values()] == ["blocks"]


@pytest.mark.gpu
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 10))])
def test_seeded_products_on_a_gpu(seed):
    assert {array.dtype.name for array in check_product(seed, "cuda").program.constants} <= {"int32", "float32"}


@pytest.mark.parametrize("seed", range(12))
def test_packing_loses_nothing(seed):
    weights = seeded_weights(random.Random(seed), 70, 21, 16)
    blocks = Blocks.of(*(array.T for array in weights), 16)
    weight_format = BlockPanels.holding(blocks, 8, "float32", False)
    unpacked = weight_format.unpack(weight_format.pack(weight_format.words_of(blocks), 0, 1), (70, 21), 1)
    assert_close([unpacked], [np.float32(expanded(*weights, 16))], atol=1e-5)


def tied_n_bits(level):
    text = f"""(int64[n] ids) => (y) {{ flat = Reshape(codes, rows)
        x = com.microsoft.GatherBlockQuantized<block_size = 32>(flat, ids, scales)
        y = com.microsoft.MatMulNBits<K = 128, N = 320, block_size = 32, accuracy_level = {level}>
            (x, codes, scales) }}"""
    codes = np.random.default_rng(0).integers(0, 256, (320, 4, 16), np.uint8)
    model = onnx_model(text, 21, codes=codes, scales=normal(320, 4) / 9, rows=np.int64([320, 64]))
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


@pytest.mark.parametrize("target", ["llvm", CUDA])
def test_a_tied_embedding_is_stored_once(target):
    assert constants_size(checked(tied_n_bits(0), np.int64([3, -1, 319, 0]), target=target)) == 320 * (64 + 4 * 4)
    text = "(int64[n] ids) => (y) { x = Gather(table, ids)  y = MatMul(x, head) }"
    model = onnx_model(text, table=normal(384, 64), head=normal(384, 64).T.copy())
    assert constants_size(checked(model, np.int64([3, -1, 383, 0]), target=target)) == 384 * 64 * 4


def test_activations_are_rounded_only_where_the_file_or_the_user_allows_it():
    if not parse_target("llvm").native_dot("uint8") and not parse_target("llvm").native_dot("int8"):
        pytest.skip("this CPU has no dot product of bytes")
    builds = relaxvm.compile(tied_n_bits(3)), relaxvm.compile(tied_n_bits(4))
    builds += (relaxvm.compile(tied_n_bits(0), int8_activations=True),)
    exact, allowed, chosen = (run(build, np.arange(20))[0] for build in builds)
    assert 1e-4 < np.linalg.norm(allowed - exact) / np.linalg.norm(exact) < 1e-2
    assert allowed.tobytes() == chosen.tobytes()
    assert relaxvm.verify(tied_n_bits(4), inputs={"ids": np.arange(20)}).culprit is None


def test_a_nan_spoils_its_own_row_alone_and_zeros_stay_zeros():
    codes, x = np.random.default_rng(0).integers(0, 16, (64, 32), np.uint8), normal(4, 64)
    x[1, 40], x[2], x[3] = np.nan, 0, x[3] * 1e-42
    parts = [ir.constant(codes), ir.constant(normal(2, 32)), ir.constant(8.0)]
    body = lambda x: x @ ops.dequantize_blocks(*parts, axis=0, block=32, dtype="float32", allows_int8=True)  # noqa: E731
    (y,) = run(relaxvm.compile(module_of(body, x)), x)
    assert (np.isfinite(y[0]).all(), np.isnan(y[1]).all(), y[2].any(), np.abs(y[3]).max() < 1e-37) == (1, 1, 0, 1)


@pytest.mark.parametrize("target", TARGETS)
def test_the_greatest_codes_times_the_greatest_inputs_do_not_overflow(target):
    x = np.float32([[127], [-127], [127]]).repeat(256, 1)

    def body(x):
        codes = [np.where(np.arange(32) > 0, top, 0).astype(np.uint8)[None].repeat(256, 0) for top in (15, 255)]
        parts = ([*map(ir.constant, (own, np.float32(1), np.float32(0)))] for own in codes)
        return [x @ ops.dequantize_blocks(*own, axis=0, block=256, dtype="float32", allows_int8=True) for own in parts]

    outputs = run(relaxvm.compile(module_of(body, x), target), x)
    assert [y[:, 1].tolist() for y in outputs] == [(x.sum(1) * top).tolist() for top in (15, 255)]


CODES = np.random.default_rng(0).integers(-8, 8, (128, 192))
STORED = {
    "4 bits by block": ("DequantizeLinear<axis = 0, block_size = 32>(w, s)", CODES.astype(ml_dtypes.int4), (4, 192), 5),
    "8 bits by channel": ("DequantizeLinear<axis = 1>(w, s)", np.int8(CODES * 15), (192,), 8.25),
    "8 bits with one scale": ("DequantizeLinear(w, s)", np.int8(CODES * 15), (), 8.25),
    "float16": ("Cast<to = 1>(w)", normal(128, 192, dtype="float16") / 9, (), 16),
    "bfloat16": ("Cast<to = 1>(w)", (normal(128, 192) / 9).astype(ml_dtypes.bfloat16), (), 16),
    "blocks across the columns": ("DequantizeLinear<axis = 1, block_size = 32>(w, s)", np.int8(CODES), (128, 6), 32),
    "blocks of 12": ("DequantizeLinear<axis = 0, block_size = 12>(w, s)", np.int8(CODES), (11, 192), 32),
}


@pytest.mark.parametrize("form", STORED)
def test_each_form_takes_its_bits(form):
    conversion, weights, scales, bits = STORED[form]
    text = f"(float[n, 128] x) => (y) {{ wide = {conversion}  y = MatMul(x, wide) }}"
    model = onnx_model(text, 21, w=weights, s=normal(*scales) / 99)
    executable = checked(model, normal(1, 128))
    assert constants_size(executable) == weights.size * bits / 8
    assert_close(run(executable, normal(90, 128))[0][:1], run(executable, normal(90, 128)[:1])[0], atol=1e-4)


def test_a_forced_float_template_expands_the_weights_and_so_does_another_user():
    codes, x = CODES.astype(ml_dtypes.int4), normal(3, 128)
    text = "(float[n, 128] x) => (y{}) {{ w = DequantizeLinear<axis = 0, block_size = 32>(q, s)  y = MatMul(x, w) }}"
    plain, shared = (onnx_model(text.format(more), 21, q=codes, s=normal(4, 192)) for more in ("", ", w"))
    assert constants_size(checked(plain, x, configs={"y": {"template": "matmul"}})) == codes.size * 4
    assert constants_size(checked(shared, x)) >= codes.size * 4
    half = relaxvm.compile(plain, dtype="float16")
    assert constants_size(half) == codes.size * 5 / 8
    assert_close(run(half, x), [np.float32(x @ expanded(CODES, normal(4, 192), 0, 32))], rtol=1e-2, atol=0.1)
