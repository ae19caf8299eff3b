"""The templates for convolution and pooling, against the naive definitions."""

import math
import random

import numpy as np
import pytest

from relaxvm import ir, pipeline
from relaxvm.codegen.cpu.templates.winograd import plan as winograd_plan
from relaxvm.codegen.target import parse_target
from relaxvm.errors import Source
from relaxvm.ir.builder import attributed_to
from tests.codegen.seeded import (
    CHANNELS,
    CPUS,
    check,
    cpus_for,
    geometry,
    no_planar_template,  # noqa: F401
    seeds,
    with_epilogue,
)
from tests.support import (
    NAIVE,
    assert_close,
    both_devices,
    by_definition,
    module_of,
    normal,
    run,
)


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
def test_convolutions_chained_in_bands(seed, no_planar_template):  # noqa: F811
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
