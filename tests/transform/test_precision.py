"""`dtype="float16"` and `dtype="bfloat16"`, on the CPU."""

import re

import numpy as np
import pytest

import relaxvm
from benchmarks import models
from benchmarks.engines import relative_error
from relaxvm import Error, ir, pipeline
from tests.codegen.cpu.test_bfloat16 import CPUS, WITH_PAIRS
from tests.networks import transformer_layer
from tests.support import module_of, normal, onnx_runtime, run

X, W = normal(8, 32), normal(32, 32) / 6


def assert_nearly_float32(module, *args):
    exact, half = (run(relaxvm.compile(module, dtype=dtype), *args) for dtype in ("float32", "float16"))
    for ours, theirs in zip(half, exact, strict=True):
        assert ours.dtype == theirs.dtype
        assert relative_error(ours, theirs.astype(np.float64)) < 5e-3


def stored_types(executable, *args):
    rows = relaxvm.VirtualMachine(executable).profile("main", *args, repeat=1, warmup=0).calls
    kernels = (row for row in rows if not row["Name"].startswith("vm.builtin."))
    return [re.findall(r"(\w+)\[", row["Argument Shapes"])[-1] for row in kernels]


def test_resnet18_stores_everything_but_its_output_in_half_the_bytes():
    model, x = models.resnet(18, side=64), normal(2, 3, 64, 64)
    executable = relaxvm.compile(model, dtype="float16")
    assert 1e-5 < relative_error(run(executable, x)[0], onnx_runtime(model, x)[0]) < 2e-3
    *inner, last = stored_types(executable, x)
    assert ({*inner}, last) == ({"float16"}, "float32")
    assert "winograd" in {kernel.template for kernel in executable.program.debug_info.kernels.values()}
    assert {array.dtype.name for array in executable.program.constants} == {"float16"}
    assert (executable.inputs[0].dtype, executable.outputs[0].dtype) == ("float32", "float32")


@pytest.mark.parametrize("cpu", [WITH_PAIRS, CPUS[1]], ids=["with the instruction", "without"])
@pytest.mark.sampled
def test_bfloat16_halves_the_weights_and_merges_projections(cpu):
    def body(tokens, image):
        x = ir.layer_norm(ir.gather(normal(200, 128), tokens, 0)) * normal(128) + normal(128, seed=1)
        query, key, value = (x @ (normal(128, 128, seed=seed) / 12) + normal(128, seed=seed) for seed in range(3))
        attended = ir.softmax(query @ ir.transpose(key, (0, 2, 1)) / 11) @ value
        return attended, ir.conv(image, normal(64, 3, 3, 64) / 24, padding=1)

    args = np.arange(40).reshape(2, 20), normal(1, 24, 24, 64)
    exact, half = (pipeline.build(module_of(body, *args), cpu, half=half) for half in (None, "bfloat16"))
    for ours, theirs in zip(run(half, *args), run(exact, *args), strict=True):
        assert ours.dtype == np.float32
        assert 1e-4 < relative_error(ours, theirs) < 2e-2
    before, after = (sum(array.nbytes for array in item.program.constants) for item in (exact, half))
    assert after < 0.52 * before
    assert len(half.program.kernels) == len(exact.program.kernels)
    assert ("bfloat16" in stored_types(half, *args)) == (cpu is WITH_PAIRS)


def test_bfloat16_has_the_range_of_float32():
    module = module_of(lambda x: ir.relu(x @ (W * 1e20)) @ (W * 1e-25), X)
    assert (
        relative_error(
            run(pipeline.build(module, WITH_PAIRS, half="bfloat16"), X)[0], run(relaxvm.compile(module), X)[0]
        )
        < 2e-2
    )


def test_a_transformers_mask_stays_float32_even_where_a_whole_row_is_masked():
    model, args = transformer_layer(), (normal(2, 9, 64), np.float32([[1] * 5 + [0] * 4, [0] * 9]))
    executable = relaxvm.compile(model, dtype="float16")
    assert relative_error(run(executable, *args)[0], onnx_runtime(model, *args)[0]) < 2e-3
    assert stored_types(executable, *args).count("float32") == 2  # the mask and the output


SENSITIVE = {
    "a square": lambda y: (z := y * 200) / ir.sqrt(ir.reduce_mean(z * z, -1, True) + 1e-12),
    "an exponential": lambda y: ir.exp(y + 15) * 1e-6,
    "a large sum": lambda y: ir.reduce_sum(abs(y) + 9000, -1),
    "a running sum": lambda y: ir.cumsum(abs(y) + 9000, -1),
    "a tiny constant": lambda y: ir.log(ir.maximum(y * 0, 1e-12)),
    "a huge constant": lambda y: ir.softmax(ir.where(y < 9, -1e30, y)),
    "a large factor": lambda y: ir.relu(y) * 50000,
    "a division": lambda y: 1000 / (ir.sigmoid(y) * 0.001),
    "large positions": lambda y: ir.sin(ir.cast(ir.iota(32) + 100001, "float32")) + y,
    "weights that would overflow": lambda y: ir.relu(y) @ (W * 1e6),
    "weights that would vanish": lambda y: ir.relu(y) @ (W * 1e-9),
    "a large residual": lambda y: ir.layer_norm(ir.exp(y + 15) + y) @ W,
}


@pytest.mark.parametrize("name", SENSITIVE)
def test_what_float16_cannot_hold_stays_float32(name):
    assert_nearly_float32(module_of(lambda x: SENSITIVE[name](x @ W), X), X)


def test_products_accumulate_in_float32():
    module = module_of(lambda x: x @ np.ones((8192, 2), np.float32), ("float32", [1, 8192]))
    assert run(relaxvm.compile(module, dtype="float16"), np.ones((1, 8192), np.float32))[0].tolist() == [[8192] * 2]


def test_loops_branches_and_other_types_keep_their_types():
    def body(x, doubles):
        state = ir.loop(
            lambda _, y: (True, ir.if_else(ir.reduce_max(y) > 1, lambda: ir.tanh(y @ W), lambda: y + 1)), [x], trips=3
        )
        return state, doubles @ W.astype(np.float64), ir.cast(x @ W > 100, "int32") + 1

    assert_nearly_float32(module_of(body, X, X.astype(np.float64)), X, X.astype(np.float64))


def test_shared_weights_are_stored_once():
    executable = relaxvm.compile(module_of(lambda x: ir.relu(x @ (w := ir.constant(W))) @ w, X), dtype=np.float16)
    assert [array.nbytes for array in executable.program.constants] == [W.nbytes // 2]


@pytest.mark.parametrize("dtype", ["float8_e5m2", "int8", "float64", 16, "a,,"])
def test_other_types_are_refused(dtype):
    with pytest.raises(Error, match="dtype must be 'float16'"):
        relaxvm.compile(module_of(ir.relu, X), dtype=dtype)
