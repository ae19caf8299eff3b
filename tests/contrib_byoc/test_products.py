"""Convolutions and matmuls on each library, at seeded awkward sizes, against the naive definitions."""

import math
import random
import re

import numpy as np
import pytest

import relaxvm
from relaxvm import ir
from relaxvm.contrib_byoc import choosing
from tests import requirements
from tests.codegen.seeded import CHANNELS, geometry
from tests.support import (
    ON_A_GPU,
    assert_close,
    backends_used,
    kernel_names,
    module_of,
    naive,
    normal,
    onnx_model,
    refusals,
    run,
)


@pytest.fixture(autouse=True)
def precompiled_engines(monkeypatch):
    if not ON_A_GPU:  # the double computes the same whatever the engine, and each takes a second to compile
        monkeypatch.setattr(choosing, "COMPILED_PLANS", 0)


def libraries(on_gpu):
    return pytest.mark.parametrize("backend", ["dnnl", pytest.param(on_gpu, marks=pytest.mark.gpu)])


def compile_for(backend, model):
    if backend == "dnnl":
        requirements.onednn()
    return relaxvm.compile(model, "llvm" if backend == "dnnl" else "cuda", offload=[backend])


def check(draw, backend, product, x_shape, weights_shape, depth, dtype, is_taken=True, is_fused=True):
    activations = [ir.relu, ir.relu, *[ir.gelu, lambda y: ir.clip(y, -0.5, 1)] * (backend == "dnnl")]
    x, weights = normal(*x_shape, dtype=dtype), normal(*weights_shape, dtype=dtype) / math.sqrt(depth)
    is_constant = draw.random() < 0.8

    def body(x, given_weights):
        y = product(x, weights if is_constant else given_weights)
        addends = [normal(draw.choice([y.shape[-1]] * 3 + [1]), dtype=dtype)] * (draw.random() < 0.7)
        if draw.random() < 0.5:
            addends.append(ir.cast(ir.reshape(ir.iota(y.tensor.size), y.shape), dtype) * 0.001)
        for addend in draw.sample(addends, len(addends)):
            y = y + addend if draw.random() < 0.5 else addend + y
        return draw.choice([*activations, lambda y: y])(y)

    module = module_of(body, (dtype, ["n", *x_shape[1:]]), weights)
    executable = compile_for(backend, module)
    assert (backend in backends_used(executable)) == is_taken
    assert backends_used(executable)[-1] == backend or not (is_taken and is_fused)
    for batch in (x, x[:1], x[:0]):
        # A library is given the residual rounded to float16, which the naive kernel keeps in a register.
        atol = 1e-2 if dtype == "float16" else 1e-4
        assert_close(run(executable, batch, weights), run(naive(module), batch, weights), atol=atol)


def dtype_for(draw, backend):
    return "float32" if backend == "dnnl" else draw.choice(["float16", "float32"])


@libraries("cudnn")
@pytest.mark.parametrize("seed", range(24))
def test_convolution(seed, backend):
    draw = random.Random(seed)
    rank, groups = draw.choice([1, 2, 2, 2, 2, 3]), draw.choice([1, 1, 1, 2, 8])
    image, window, options = geometry(draw, rank)
    channels, filters = draw.choice([1, 3, *CHANNELS[:-3]]), draw.choice([1, *CHANNELS[:-3]]) * groups
    shapes = (2, *image, channels * groups), (filters, *window, channels)

    def product(x, weights):
        return ir.conv(x, weights, groups=groups, **options)

    is_grouped = backend == "cudnn" and groups > 1
    is_taken = not (is_grouped and channels == 1 and math.prod(window) <= 25)
    is_fused = not is_grouped or channels % 8 == 0
    check(draw, backend, product, *shapes, channels * math.prod(window), dtype_for(draw, backend), is_taken, is_fused)


@libraries("cublas")
@pytest.mark.parametrize("seed", range(12))
def test_matmul(seed, backend):
    draw = random.Random(seed)
    depth, columns = draw.choice(CHANNELS), draw.choice(CHANNELS)
    shape = (3, *draw.choice([(), (5,), (2, 7)]), depth)
    is_taken = backend == "dnnl" or 1 not in (depth, columns)
    check(draw, backend, lambda x, w: x @ w, shape, (depth, columns), depth, dtype_for(draw, backend), is_taken)


IMAGE = "(float[n, 4, 6, 6] x) => (y)"
WEIGHTS = {"w": normal(4, 4, 1, 1), "m": normal(6, 6), "row": normal(6), "zero": np.float32(0), "six": np.float32(6)}


@pytest.mark.parametrize(
    ("backend", "text", "offloaded", "reasons"),
    [
        ("cudnn", IMAGE + "{ c = Conv(x, w)  y = Clip(c, zero, six) }", ["conv2d"], {"y": "no .* that fuses clip"}),
        ("cudnn", IMAGE + "{ c = Conv(x, w)  y = Add(c, row) }", ["conv2d"], {"y": "neither one number for each"}),
        ("cudnn", IMAGE + "{ c = Conv(x, w)  y = Add(c, c) }", ["conv2d"], {"y": "neither|node 'c' .* elsewhere"}),
        (
            "cudnn",
            '(float[1, 4, h, 6] x) => (y) { y = Conv<auto_pad="SAME_UPPER", strides=[2, 2]>(x, k) }',
            [],
            {"y": "padding depends on a dynamic size"},
        ),
        ("cublas", IMAGE + "{ c = MatMul(x, m)  y = Gelu(c) }", ["matmul"], {"y": "tanh approximation"}),
        ("cublas", IMAGE + "{ c = MatMul(x, x)  y = Relu(c) }", ["matmul"], {"y": "a batch of matrices"}),
        ("cublas", "(float[n, n] x) => (y) { c = MatMul(x, x)  y = Relu(c) }", ["matmul"], {"y": "have fixed sizes"}),
        ("cublas", "(float[2, 3, 6, 6] x, float[3, 6, 6] z) => (y) { y = MatMul(x, z) }", [], {"y": "only some of"}),
        ("cublas", "(float[n, 6] x, float[6, 1] z) => (y) { y = MatMul(x, z) }", [], {"y": "one row or one column"}),
        ("dnnl", "(double[6, 6] x) => (y) { y = MatMul(x, x) }", [], {"y": "its type is float64"}),
        ("dnnl", IMAGE + "{ c = MatMul(x, m)  y = Clip(c, six, zero) }", ["matmul"], {"y": "not in order"}),
    ],
)
def test_what_a_library_cannot_take_is_left_with_the_reason(backend, text, offloaded, reasons):
    requirements.cuda()
    model = onnx_model(text, 20, k=normal(4, 4, 3, 3), **WEIGHTS)
    executable = relaxvm.compile(model, "llvm" if backend == "dnnl" else "cuda -arch=sm_90", offload=[backend])
    assert [name for name in kernel_names(executable) if name.endswith(backend)] == [
        f"{n}_{backend}" for n in offloaded
    ]
    assert refusals(executable).keys() == reasons.keys()
    assert all(re.search(reasons[node], reason) for node, reason in refusals(executable).items())
