"""The templates for rows, reductions and movement, against the naive definitions."""

import itertools
import random

import numpy as np
import pytest

from relaxvm import ir, pipeline
from tests.codegen.seeded import CHANNELS, CPUS, check, seeds
from tests.support import (
    assert_close,
    module_of,
    naive,
    normal,
    run,
)


@seeds(40)
def test_softmax_normalization_and_reductions(seed, target):
    draw = random.Random(seed)
    shape = [draw.choice([1, 2, 3, 7, 16, 33]) for _ in range(draw.randrange(3))] + [draw.choice([*CHANNELS, 200])]
    axis = draw.choice([-1, -1, draw.randrange(len(shape))])
    axes = draw.sample(range(len(shape)), draw.randint(1, len(shape)))
    function = [
        lambda x: ir.softmax(x, axis),
        lambda x: ir.softmax(x, axis, log=True),
        lambda x: ir.layer_norm(x, axis, 0.01),
        lambda x: ir.cumsum(x, axis),
        lambda x: ir.reduce_sum(x, axes),
        lambda x: ir.reduce_mean(x, axes, keepdims=True),
        lambda x: ir.reduce_max(x - 9, axes),
        lambda x: ir.reduce_min(x + 9, axes),
    ][seed % 8]
    check(target, draw, lambda x, bias: function(x + bias) * 0.5, shape, shape[-1:], may_vary=range(len(shape)))


@pytest.mark.parametrize(("length", "count"), [(2, 2), (37, 3), (64, 4), (50, 7), (9, 8)])
@pytest.mark.sampled
def test_softmax_of_a_few_columns(length, count):
    def body(x):
        return ir.softmax(x, 1) * length, ir.softmax(x * 2, 1, log=True)

    for odds in (0, 1):
        check("llvm", random.Random(length), body, (2, length, count), may_vary=[1], odds=odds, cpus=CPUS[odds:])


def test_softmax_of_a_few_long_columns():
    """Its sums are in float64. The naive definition would take quadratic time."""
    x = normal(40_000, 2)
    powers = np.exp(x.astype(np.float64))
    executable = pipeline.build(module_of(lambda x: ir.softmax(x, 0) * len(powers), x), CPUS[-1])
    assert_close(run(executable, x), [(powers / powers.mean(0)).astype(np.float32)])


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sampled
def test_narrow_planes_are_cut_between_rows(seed):
    draw = random.Random(seed)
    rows, columns = draw.choice([1, 2, 5, 40, 9000]), draw.choice([1, 2, 3, 4, 7])
    mode = ["constant", "edge", "reflect", "wrap"][seed % 4]

    def body(x, bias):
        turned = ir.transpose(x, (0, 2, 1))
        padded = ir.pad(ir.concat([turned, -turned], 1), [(0, 0), (3, 2), (0, 0)], mode, 7)
        return padded + bias, ir.pad(turned, [(0, 0), (1, 20), (0, 0)], mode, 7)

    def dense(x):
        return ir.concat([x, -x, x * 2], 1), ir.pad(x, [(0, 0), (3, 2), (0, 0)], mode, 7)

    check("llvm", draw, body, (2, columns, rows), (columns,), may_vary=[2])
    check("llvm", draw, dense, (2, rows, columns), may_vary=[1, 2])


@pytest.mark.parametrize("types", [("float64", "float32"), ("float32", "float64")])
def test_blocks_of_columns_whose_epilogue_changes_the_type(types):
    def body(x):
        return tuple(ir.cast(y, types[1]) for y in (ir.reduce_max(x, 0, keepdims=True), ir.softmax(x, 0)))

    check("llvm", random.Random(types[0]), body, (20, 640), dtype=types[0], cpus=CPUS[-1:])


@pytest.mark.parametrize("seed", range(7))
@pytest.mark.sampled
def test_every_version_for_short_dynamic_axes(seed):
    function = [
        lambda x, y: ir.transpose(x, (0, 2, 1)) + 1,
        lambda x, y: x * y,
        lambda x, y: x - normal(3),
        lambda x, y: ir.softmax(x),
        lambda x, y: ir.cumsum(x, 2),
        lambda x, y: ir.reduce_sum(x * y, 1),
        lambda x, y: x @ ir.transpose(x, (0, 2, 1)),
    ][seed]
    module = module_of(function, ("float32", ["a", "b", "c"]), ("float32", ["d", "e", "f"]))
    executable, oracle = pipeline.build(module, CPUS[seed % 3]), naive(module)
    for rows, columns in itertools.product([1, 3, 19, 40], [1, 3] if seed == 2 else [0, 1, 2, 3, 4, 5, 17, 70]):
        x = normal(2, rows, columns)
        for y in (x + 1, normal(2, rows, 1)):
            assert_close(run(executable, x, y), run(oracle, x, y), atol=1e-4)


def product_of_halves(x):
    half = (x.shape[2] + 1) // 2
    return ir.slice_axis(x, 2, 0, half) * ir.slice_axis(x, 2, half, x.shape[2])


@pytest.mark.parametrize(
    ("function", "widths"),
    [
        (product_of_halves, [2, 3, 14, 140]),
        (lambda x: ir.gather(x, np.array([-1, 0, 0]), 2), [1, 2, 3, 4, 5]),
        (lambda x: ir.cumsum(x, 1), [1, 3, 8, 16, 17, 4200]),
        (lambda x: ir.sqrt(ir.reduce_sum(x * x, 2)), [0, 1, 5, 16, 40, 192, 193]),
        (lambda x: ir.pad(x, [(0, 0), (2, 1), (3, 2)], "reflect"), [2, 3, 4, 14, 70]),
        (lambda x: ir.pad(x, [(0, 0), (36, 1), (1, 2)], "wrap"), [1, 2, 3, 70]),
        (lambda x: ir.pool(ir.unsqueeze(x, [3]), "mean", 3, padding=1), [1, 8, 9, 16, 17, 32, 33]),
    ],
)
@pytest.mark.sampled
def test_versions_for_the_width_that_an_image_turns_out_to_have(function, widths):
    module = module_of(function, ("float32", ["a", "b", "c"]))
    executable, oracle = pipeline.build(module, CPUS[len(widths) % 3]), naive(module)
    for x in (normal(2, 35, width) for width in widths):
        assert_close(run(executable, x), run(oracle, x), atol=1e-4)


@seeds(40)
def test_chains_of_movement(seed, target):
    draw = random.Random(seed)
    shape = [draw.choice([1, 2, 5, 16, 19, 35]) for _ in range(3)]

    def step(x):
        axis = draw.randrange(3)
        pads = [(draw.randrange(3), draw.randrange(20)) if other == axis else (0, 0) for other in range(3)]
        return draw.choice(
            [
                lambda: ir.transpose(x, draw.sample(range(3), 3)),
                lambda: ir.transpose(x, draw.sample(range(3), 3)),
                lambda: ir.reshape(x, draw.sample(x.shape, 3)),
                lambda: ir.pad(x, pads, draw.choice(["constant", "edge", "reflect", "wrap"]), 7),
                lambda: ir.concat([x, x + 1, -x], axis),
                lambda: ir.slice_axis(x, axis, *draw.choice([(0, 17, 1), (0, 99, 2), (99, -99, -1)])),
                lambda: ir.gather(x, np.array([0, -1] * 9), axis),
                lambda: x - ir.slice_axis(x, axis, 0, 1),
            ]
        )()

    dtype = draw.choice(["float32", "float32", "int8", "int64", "float16"])
    check(target, draw, lambda x: step(step(step(x))), shape, may_vary=range(3), dtype=dtype)
