"""Each fast template against its primitive's naive definition, at seeded awkward sizes, on every target."""

import itertools
import math
import random
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from relaxvm import ir, pipeline
from relaxvm.codegen.cpu.target import CpuTarget
from relaxvm.codegen.cpu.templates import TEMPLATES
from relaxvm.codegen.cpu.templates.winograd import plan as winograd_plan
from relaxvm.codegen.cuda.templates import block_tile
from relaxvm.codegen.target import parse_target
from relaxvm.errors import Source
from relaxvm.ir import ops
from relaxvm.ir.builder import attributed_to, emit
from tests.support import (
    NAIVE,
    ON_A_GPU,
    RUNNABLE_TARGETS,
    assert_close,
    both_devices,
    by_definition,
    module_of,
    naive,
    normal,
    run,
)

CHANNELS = [1, 2, 3, 5, 8, 15, 16, 17, 24, 33, 48, 67]


def cpus_for(targets):
    """One for each width of vector, on any machine, so that a seed draws the same everywhere.

    Where the machine's vectors are narrower, its best CPU takes the wide tiles, which LLVM splits to fit.
    """
    runnable = {cpu.vector_bytes: cpu for cpu in map(parse_target, targets)}
    best = runnable[max(runnable)]
    return [
        runnable.get(width, replace(best, vector_bytes=width, registers=registers))
        for width, registers in [(16, 16), (32, 16), (64, 32)]
    ]


CPUS = cpus_for(RUNNABLE_TARGETS)
_EXPECTED = {}  # by test and seed, for the CPU and the GPU alike


def seeds(count):
    """An emulated GPU is slow, and takes half as many."""
    on_a_gpu = [pytest.param(seed, "cuda", marks=pytest.mark.gpu) for seed in range(count if ON_A_GPU else count // 2)]
    return pytest.mark.parametrize(("seed", "target"), [*((seed, "llvm") for seed in range(count)), *on_a_gpu])


def check(target, draw, body, *shapes, may_vary=(), odds=0.4, dtype="float32", cpus=CPUS, configs=None):
    """`may_vary` names the axes of the first input that are made dynamic, each with these `odds`."""
    arrays = [
        (normal(*shape, seed=number) * (9 if "int" in dtype else 1)).astype(dtype)
        for number, shape in enumerate(shapes)
    ]
    first = [f"d{axis}" if axis in may_vary and draw.random() < odds else size for axis, size in enumerate(shapes[0])]
    module = module_of(body, (dtype, first), *arrays[1:])
    # A small cache makes these small products cut into blocks and slices as large ones do.
    cpu = replace(draw.choice(cpus), l2_bytes=draw.choice([8 << 10, 64 << 10, 1 << 20]))
    # So do few processors, for a GPU's tiles.
    with mock.patch.object(block_tile, "PROCESSORS", draw.choice([1, 1, 4, 128])):
        executable = pipeline.build(module, parse_target(target) if target == "cuda" else cpu, configs=configs)
    actual = run(executable, *arrays, threads=draw.choice([1, 2, 3]))
    case = body.__code__, draw.getstate()
    if case not in _EXPECTED:
        _EXPECTED[case] = by_definition(module, *arrays)
    assert_close(actual, _EXPECTED[case], atol=1e-4)
    return executable.program.debug_info.kernels


@pytest.fixture
def no_planar_template(monkeypatch):
    """It would take the convolutions with few filters."""
    monkeypatch.setattr(CpuTarget, "templates", [item for item in TEMPLATES if item.name != "planar"])


def geometry(draw, rank):
    """An image's size, a window's size, and how it moves."""
    window = [draw.choice([1, 1, 2, 3, 3, 5]) for _ in range(rank)]
    dilations = [draw.choice([1, 1, 1, 2, 3]) for _ in window]
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(window, dilations, strict=True)]
    padding = [(draw.randrange(span), draw.randrange(span)) for span in spans]
    extra = {1: 90, 2: 22, 3: 6}[rank]
    image = [max(span - sum(pair), 1) + draw.randrange(extra) for span, pair in zip(spans, padding, strict=True)]
    strides = [draw.choice([1, 1, 2, 3]) for _ in window]
    padding = draw.choice([padding, padding, padding, "same_upper", "same_lower"])
    return image, window, {"strides": strides, "padding": padding, "dilations": dilations}


def with_epilogue(draw, y):
    y = draw.choice([lambda: y, lambda: ir.relu(y + normal(y.shape[-1], dtype=y.dtype)), lambda: y * ir.sigmoid(y)])()
    return ir.transpose(y, (0, -1, *range(1, y.rank - 1))) if draw.random() < 0.3 else y


@pytest.mark.parametrize("cpus", [["x86-64"], ["x86-64", "x86-64-v3"], ["x86-64", "x86-64-v3", "x86-64-v4"]])
def test_seeds_draw_from_the_same_tiles_on_every_machine(cpus):
    choices = cpus_for(f"llvm -mtriple=x86_64-linux-gnu -mcpu={cpu}" for cpu in cpus)
    assert [(cpu.vector_bytes, cpu.registers) for cpu in choices] == [(16, 16), (32, 16), (64, 32)]


@seeds(60)
def test_convolution(seed, target):
    draw = random.Random(seed)
    rank, groups = draw.choice([1, 2, 2, 2, 2, 3]), draw.choice([1, 1, 1, 2, 3])
    image, window, options = geometry(draw, rank)
    if seed % 5 == 0:
        window, options["padding"] = [1] * rank, 0
    channels, filters = draw.choice(CHANNELS), draw.choice(CHANNELS) * groups
    dtype = draw.choice(["float32"] * 6 + ["float64", "float16"])
    weight = normal(filters, *window, channels, dtype=dtype) / math.sqrt(channels * math.prod(window))
    is_channels_first, has_constant_weights = draw.random() < 0.3, draw.random() < 0.8

    def body(x, weight_input):
        x = ir.transpose(x, (0, *range(2, rank + 2), 1)) if is_channels_first else x
        return with_epilogue(
            draw, ir.conv(x, weight if has_constant_weights else weight_input * 0.1, groups=groups, **options)
        )

    shape = [draw.choice([1, 1, 3]), *image]
    shape.insert(1 if is_channels_first else rank + 1, channels * groups)
    may_vary = {*range(rank + 2)} - {1 if is_channels_first else rank + 1}
    check(
        target, draw, body, shape, weight.shape, may_vary=may_vary, dtype=dtype if has_constant_weights else "float32"
    )


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.usefixtures("no_planar_template")
def test_winograd_convolution(seed, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(winograd_plan, "pays_off", lambda *_: True)
    monkeypatch.setattr(
        winograd_plan, "best_side", lambda node, _: [min, max][seed % 2](winograd_plan.candidates(node))
    )
    axes = [(3, 1)] * 2 if seed % 3 == 0 else [draw.choice([(2, 1), (3, 1), (5, 1), (3, 2), (4, 2), (7, 2)])]
    window, strides = zip(*draw.sample([*axes, draw.choice([axes[0], (1, 1), (2, 2)])][:2], 2), strict=True)
    channels, filters = draw.choice(CHANNELS), draw.choice([*CHANNELS, 130])
    weight = normal(filters, *window, channels) / math.sqrt(math.prod(window) * channels)
    padding, is_channels_first = [(draw.randrange(size), draw.randrange(size)) for size in window], draw.random() < 0.3

    def body(x):
        x = ir.transpose(abs(x), (0, 2, 3, 1)) if is_channels_first else x
        return with_epilogue(draw, ir.conv(x, weight, strides=strides, padding=padding))

    shape = [draw.choice([1, 3]), *(draw.randint(size, 40) for size in window)]
    shape.insert(1 if is_channels_first else 3, channels)
    kernels = check("llvm", draw, body, shape, may_vary={0, 2, 3 if is_channels_first else 1})
    assert [note.template for note in kernels.values()] == ["winograd"]


@pytest.mark.parametrize("seed", range(24))
def test_convolutions_chained_in_bands(seed, no_planar_template):
    draw = random.Random(seed)
    image, window, options = geometry(draw, 2)
    channels, hidden, filters, size = *(draw.choice(CHANNELS[1:]) for _ in range(3)), draw.choice([1, 1, 2])
    dtype = draw.choice(["float32"] * 6 + ["float64"])

    def body(x):
        y = ir.relu(ir.conv(x, normal(hidden, size, size, channels, dtype=dtype) / 6, strides=size) + 0.5)
        if seed % 4:
            y = ir.conv(y, normal(hidden, *window, 1, dtype=dtype) / 3, groups=hidden, **options)
        else:
            y = ir.pool(y, draw.choice(["max", "mean"]), window, ceil_mode=draw.random() < 0.5, **options)
        return with_epilogue(draw, ir.conv(ir.tanh(y), normal(filters, 1, 1, hidden, dtype=dtype) / 6))

    shape = (draw.choice([1, 2]), *((side + draw.choice([0, 14])) * size for side in image), channels)
    kernels = check("llvm", draw, body, shape, may_vary=range(3), odds=0.25, dtype=dtype)
    assert next(iter(kernels.values())).template == "bands"


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.usefixtures("no_planar_template")
def test_convolution_in_narrow_groups(seed):
    """The seeds pair each width of group with each width of vector."""
    draw, width, cpu = random.Random(seed), [2, 4, 8, 16][seed % 4], CPUS[seed % 3]
    rank, groups = draw.choice([1, 2, 2, 3]), draw.choice([2, 3, 9])
    image, window, options = geometry(draw, rank)
    weight = normal(width * groups, *window, width) / 4

    def body(x):
        return with_epilogue(draw, ir.conv(x, weight, groups=groups, **options))

    kernels = check("llvm", draw, body, (2, *image, width * groups), may_vary=range(rank + 1), cpus=[cpu])
    assert next(iter(kernels.values())).template == ("windows" if width <= cpu.lanes("float32") else "conv")


@pytest.mark.parametrize("side", [4, 6])
def test_packed_weights_still_mean_what_they_did(side, monkeypatch):
    def body(x):
        dense = ir.conv(ir.conv(x, normal(70, 3, 5, 5) / 9, strides=[1, 2]), normal(8, 2, 2, 35) / 12, groups=2)
        return ir.conv(ir.conv(dense, normal(8, 2, 1, 1), groups=8), normal(8, 1, 1, 2), groups=4) @ normal(8, 101)

    monkeypatch.setattr(winograd_plan, "pays_off", lambda *_: True)
    monkeypatch.setattr(winograd_plan, "best_side", lambda *_: side)
    x = normal(1, 7, 12, 5)
    packed = pipeline.build(module_of(body, x), parse_target("llvm"), only_template=NAIVE)
    assert_close(run(packed, x), by_definition(module_of(body, x), x), atol=1e-4)


def test_only_winograd_lets_an_infinity_spoil_more_than_its_windows():
    x = normal(1, 24, 24, 64)
    x[0, 10, 10, 0] = np.inf
    module = module_of(lambda x: ir.conv(x, normal(64, 3, 3, 64), padding=1), x)
    direct, default = (run(pipeline.compile(module, **options), x)[0] for options in ({"winograd": False}, {}))
    assert (~np.isfinite(direct)).sum() == 9 * 64
    assert (~np.isfinite(default)).sum() == 16 * 64


@both_devices
def test_a_window_wider_than_a_typical_dynamic_image(target):
    check(
        target,
        random.Random(1),
        lambda x: ir.conv(x, normal(3, 2, 300, 2) / 20),
        (1, 3, 304, 2),
        may_vary=[1, 2],
        odds=1,
    )


@seeds(30)
def test_depthwise_convolution(seed, target):
    draw = random.Random(seed)
    rank, channels = draw.choice([1, 2, 2, 2, 3]), draw.choice([*CHANNELS[1:], 130, 144])
    image, window, options = geometry(draw, rank)
    weight = normal(channels * draw.choice([1, 1, 1, 2, 3]), *window, 1)

    def body(x):
        return with_epilogue(draw, ir.conv(x, weight, groups=channels, **options))

    check(target, draw, body, (2, *image, channels), may_vary=range(rank + 1))


@seeds(30)
def test_pooling(seed, target):
    draw = random.Random(seed)
    rank, method = draw.choice([1, 2, 2, 2, 3]), draw.choice(["max", "mean"])
    image, window, options = geometry(draw, rank)
    options |= {"ceil_mode": draw.random() < 0.4, "count_padding": draw.random() < 0.5}
    shape = (2, *image, draw.choice([*CHANNELS, 130]))
    check(target, draw, lambda x: ir.pool(x, method, window, **options), shape, may_vary=range(rank + 2))


@pytest.mark.parametrize("seed", range(8))
def test_large_pools_go_down_the_columns_first(seed):
    draw = random.Random(seed)
    window, stride = [draw.choice([4, 7]), draw.choice([8, 9, 13])], draw.choice([1, 2])
    options = {"strides": stride, "padding": draw.choice([0, 3]), "ceil_mode": seed > 3, "count_padding": seed % 4 > 1}
    weight = normal(32, 1, 1, 32) / 6

    def body(x):
        return ir.pool(ir.conv(x, weight) if seed % 3 else x, ["max", "mean"][seed % 2], window, **options)

    kernels = check("llvm", draw, body, (2, draw.randrange(7, 14), draw.randrange(13, 40), 32), may_vary=range(3))
    assert any(" column = " in kernel.tir for kernel in kernels.values())


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.sampled
def test_windows_along_the_width(seed):
    """Channels-first pools and depthwise convolutions, and few channels in either layout."""
    draw = random.Random(seed)
    rank, channels = draw.choice([1, 2, 2, 2, 3]), draw.choice([2, 3, 5, 11])
    image, window, options = geometry(draw, rank)
    if seed % 5 == 0 and rank < 3:
        window, options = [draw.choice([9, 19]) for _ in window], {"strides": draw.choice([1, 9]), "padding": 8}
        image = [size + 3 for size in image]
    image[-1] += draw.choice([16, 16, 16, 2100 if rank == 1 else 530])
    is_channels_first, kind = draw.random() < 0.6, seed % 3
    pooling = {"ceil_mode": draw.random() < 0.4, "count_padding": draw.random() < 0.5, **options}
    groups, filters = (channels, channels * draw.choice([1, 1, 2])) if kind == 1 else (1, draw.choice([1, 3, 7]))
    weight = normal(filters, *window, channels // groups) / math.sqrt(math.prod(window))

    def body(x):
        x = ir.transpose(x * 2, (0, *range(2, rank + 2), 1)) if is_channels_first else x
        with attributed_to(Source("window", "Window")):
            if kind == 0:
                y = ir.pool(x, ["max", "mean"][seed % 2], window, **pooling)
            else:
                y = ir.conv(x, weight, groups=groups, **options)
        y = ir.relu(y + normal(y.shape[-1]))
        return ir.transpose(y, (0, -1, *range(1, rank + 1))) if is_channels_first else y

    shape = [2, *image]
    shape.insert(1 if is_channels_first else rank + 1, channels)
    may_vary = {*range(rank + 2)} - {1 if is_channels_first else rank + 1}
    kernels = check("llvm", draw, body, shape, may_vary=may_vary, configs={"window": {"template": "planar"}})
    assert [note.template for note in kernels.values()] == ["planar"]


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


@pytest.mark.optimized
@seeds(24)
def test_attention(seed, target):
    draw = random.Random(seed)
    heads = draw.choice([(), (3,), (2, 2)])
    queries, keys, depth, features = (draw.choice([*CHANNELS, 130]) for _ in range(4))
    bias_shape = draw.choice([(keys,), (*heads, queries, keys), (queries, 1)])
    attrs = {"scale": draw.choice([1, 0.3]), "nan_to_zero": draw.random() < 0.5}

    def body(query, key, value, bias):
        mask = ir.where(bias > 0.8, -np.inf, bias)
        key = ir.transpose(key, (*range(len(heads)), -1, -2))
        return emit(ops.ATTENTION, query, key, value, *[mask] * (seed % 4 > 0), **attrs) + 1

    shapes = (*heads, queries, depth), (*heads, keys, depth), (*heads, keys, features), bias_shape
    check(
        target, draw, body, *shapes, may_vary=[len(heads)], dtype=draw.choice(["float32"] * 4 + ["float64", "float16"])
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
