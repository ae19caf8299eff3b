"""The templates for matrix products and attention, against the naive definitions."""

import random

import numpy as np
import pytest

from relaxvm import ir
from relaxvm.ir import ops
from relaxvm.ir.builder import emit
from tests.codegen.seeded import CHANNELS, check, seeds
from tests.support import normal


@seeds(50)
def test_matmul(seed, target):
    draw = random.Random(seed)
    rows, depth, columns = (draw.choice([*CHANNELS, 7, 100, 192, 257]) for _ in range(3))
    left_batch, right_batch = draw.choice([((), ()), ((3,), ()), ((2, 3), (3,)), ((2, 1), (2, 3)), ((), (2,))])
    flips_left, flips_right, is_constant = (draw.random() < 0.4 for _ in range(3))
    dtype = draw.choice(["float32"] * 5 + ["float64", "int32", "int64"])
    left = (*left_batch, *(rows, depth)[:: -1 if flips_left else 1])
    right = (*right_batch, *(depth, columns)[:: -1 if flips_right else 1])

    def flipped(x, flips):
        return ir.transpose(x, (*range(x.rank - 2), -1, -2)) if flips else x

    def body(a, b):
        b = ir.constant(normal(*right) * 2, dtype) if is_constant else b
        return flipped(a, flips_left) @ flipped(b, flips_right) + 1

    check(target, draw, body, left, right, may_vary=range(len(left)), dtype=dtype)


@pytest.mark.parametrize("seed", range(6))
def test_a_small_result_of_a_deep_product(seed):
    draw = random.Random(seed)
    batch, rows, columns, depth = (
        draw.choice([1, 3]),
        draw.choice([2, 7, 21]),
        draw.choice([5, 21, 47]),
        4096 + 77 * seed,
    )

    def body(a, b):
        right = ir.relu(b) / 64 if seed % 2 else ir.transpose(b, (0, 2, 1)) / 64
        return ir.tanh(a @ right) + 1

    right = (batch, depth, columns) if seed % 2 else (batch, columns, depth)
    kernels = check("llvm", draw, body, (batch, rows, depth), right, may_vary=[1, 2])
    assert any("right = scratch" in kernel.tir for kernel in kernels.values())


@pytest.mark.parametrize("seed", range(8))
def test_matmul_with_few_columns(seed):
    draw = random.Random(seed)
    depth, columns = draw.choice([64, 83, 257]), seed % 4 + 1

    def body(a, b):
        return ir.relu(a) @ (normal(depth, columns) if seed % 2 else ir.transpose(b, (0, 2, 1))) + normal(columns)

    kernels = check("llvm", draw, body, (2, 19, depth), (2, columns, depth), may_vary=[1, 2])
    assert [note.template for note in kernels.values()] == ["dots"]


@seeds(24)
def test_attention(seed, target):
    """The oracle is in steps, since attention's own definition repeats a softmax for each element of the result."""
    draw = random.Random(seed)
    heads = draw.choice([(), (3,), (2, 2)])
    queries, keys, depth, features = (draw.choice([*CHANNELS, 130]) for _ in range(4))
    bias_shape = draw.choice([(keys,), (*heads, queries, keys), (queries, 1)])
    scale, nan_to_zero = draw.choice([1, 0.3]), draw.random() < 0.5
    dtype = draw.choice(["float32"] * 4 + ["float64", "float16"])

    def operands(query, key, value, bias):
        mask = ir.where(bias > 0.8, -np.inf, bias)
        return query, ir.transpose(key, (*range(len(heads)), -1, -2)), value, *[mask] * (seed % 4 > 0)

    def body(*inputs):
        return emit(ops.ATTENTION, *operands(*inputs), scale=scale, nan_to_zero=nan_to_zero) + 1

    def in_steps(*inputs):
        query, key, value, *mask = (ir.cast(x, "float64") for x in operands(*inputs))
        mixed = ir.softmax(sum(mask, query @ key * scale)) @ value
        return ir.cast(ir.where(ir.equal(mixed, mixed), mixed, 0) if nan_to_zero else mixed, dtype) + 1

    shapes = (*heads, queries, depth), (*heads, keys, depth), (*heads, keys, features), bias_shape
    check(target, draw, body, *shapes, may_vary=[len(heads)], dtype=dtype, oracle=in_steps)
