"""Checks a fast template against its primitive's naive definition, at seeded awkward sizes, on every target."""

from dataclasses import replace
from unittest import mock

import pytest

from relaxvm import ir, pipeline
from relaxvm.codegen.cpu.target import CpuTarget
from relaxvm.codegen.cpu.templates import TEMPLATES
from relaxvm.codegen.cuda.templates import block_tile
from relaxvm.codegen.target import parse_target
from tests.support import (
    ON_A_GPU,
    RUNNABLE_TARGETS,
    assert_close,
    by_definition,
    module_of,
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


def check(target, draw, body, *shapes, may_vary=(), odds=0.4, dtype="float32", cpus=CPUS, configs=None, oracle=None):
    """`may_vary` names the axes of the first input that are made dynamic, each with these `odds`.

    The result must be what the definitions give for `oracle`, or else for `body`.
    """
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
        _EXPECTED[case] = by_definition(module_of(oracle, *arrays) if oracle else module, *arrays)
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
