"""Attention on cuDNN's fused engine, against the naive definitions. Each plan takes cuDNN a second to compile."""

import json
import math
from collections import Counter

import numpy as np
import onnx
import pytest

import relaxvm
from benchmarks import models
from benchmarks.engines import relative_error
from relaxvm import VirtualMachine, ir
from relaxvm.contrib_byoc import choosing
from relaxvm.contrib_byoc.cudnn import attention, attention_patterns, runtime
from relaxvm.ir import dims, ops
from relaxvm.ir.builder import emit
from relaxvm.vm.cuda import driver
from tests import requirements
from tests.networks import transformer_layer
from tests.support import (
    ON_A_GPU,
    assert_close,
    backends_used,
    by_definition,
    command,
    kernel_calls,
    module_of,
    normal,
    onnx_model,
    onnx_runtime,
    refusals,
)

TARGET = "cuda" if ON_A_GPU else "cuda -arch=sm_90"
LEAST = np.finfo(np.float32).min


@pytest.fixture(autouse=True)
def one_plan(monkeypatch):
    requirements.cuda()
    if not ON_A_GPU:  # the double computes the same whatever the engine
        monkeypatch.setattr(choosing, "COMPILED_PLANS", 1)


@pytest.fixture
def built(double, monkeypatch):
    """The descriptions of the plans that cuDNN builds."""
    monkeypatch.setattr(driver.load_library("cudnn"), "built", plans := [])
    return plans


def half(*shape, seed=0):
    return normal(*shape, dtype="float16", seed=seed)


def compiled(model, **options):
    return relaxvm.compile(model, TARGET, offload=["cudnn", "cublas"], **options)


def spec_of(executable):
    (spec,) = (item.spec for item in executable.program.offloads.values() if item.backend == "cudnn")
    return spec


def attend(query, key, value, *mask, nan_to_zero=False):
    key = ir.transpose(key, (*range(key.rank - 2), key.rank - 1, key.rank - 2))
    return emit(ops.ATTENTION, query, key, value, *mask, scale=0.25, nan_to_zero=nan_to_zero)


def assert_agrees(module, *calls):
    executable = compiled(module)
    vm = VirtualMachine(executable, cuda_graph=True)
    assert backends_used(executable).count("cudnn") == 1
    for args in calls:
        assert_close([vm["main"](*args)], by_definition(module, *args), atol=4e-3)
    return executable


@pytest.mark.gpu
def test_lengths_and_batches_in_one_bucket_share_one_compiled_plan(request):
    plans = None if ON_A_GPU else request.getfixturevalue("built")
    model = transformer_layer()
    executable = compiled(model, dtype="float16")
    spec, vm = spec_of(executable), VirtualMachine(executable)
    assert [(spec[name]["operand"], spec[name]["first"]) for name in ("query", "key", "value")] == [
        (0, 0),
        (0, 64),
        (0, 128),
    ]
    assert backends_used(executable).count("cublas") == 4
    for batch, length in [(3, 1), (4, 7), (3, 64), (4, 33)]:
        mask = np.arange(length) <= np.arange(batch)[:, None] * 20 - 1  # the first item's keys are all hidden
        args = normal(batch, length, 64), mask.astype(np.float32)
        assert relative_error(vm["main"](*args), onnx_runtime(model, *args)[0]) < 5e-3
    assert ON_A_GPU or [plan["is_compiled"] for plan in plans] == [True]


@pytest.mark.slow
@pytest.mark.gpu
def test_grouped_causal_heads_need_no_mask_and_no_repeated_keys():
    text = "(float16[2, 4, s, 16] q, float16[2, 2, s, 16] k, float16[2, 2, s, 16] v) => (y) "
    model = onnx_model(text + "{ y = Attention<is_causal=1>(q, k, v) }", 23)
    executable = compiled(model)
    spec = spec_of(executable)
    assert (spec["causal"], spec["mask"], spec["key"]["heads"], spec["value"]["heads"]) == (True, False, 2, 2)
    args = half(2, 4, 9, 16), half(2, 2, 9, 16), half(2, 2, 9, 16, seed=1)
    expected = VirtualMachine(relaxvm.compile(model))["main"](*args)
    assert_close([VirtualMachine(executable)["main"](*args)], [expected], atol=4e-3)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("leading", "mask_shape", "dtype"),
    [
        ((2, 3), None, None),
        ((2, 3), (2, 3, 5, 11), "float32"),
        ((2, 3), (3, 5, 1), "float16"),
        ((), (11,), "float32"),
        ((2, 1, 3), (2, 1, 1, 5, 11), "float32"),
    ],
)
def test_fixed_odd_sizes_with_any_rank_and_mask(leading, mask_shape, dtype):
    args = [half(*leading, 5, 16), half(*leading, 11, 16), half(*leading, 11, 24)]
    args += [normal(*mask_shape, dtype=dtype)] if mask_shape else []
    assert_agrees(module_of(attend, *args), args)


@pytest.mark.slow
@pytest.mark.gpu
def test_a_query_that_sees_no_key_gives_zeros_if_the_model_says_so():
    types = [("float16", ["b", 2, tokens, 8]) for tokens in "stt"] + [("float32", ["b", 1, "s", "t"])]
    module = module_of(lambda *args: attend(*args, nan_to_zero=True), *types)

    def arguments(batch, queries, keys):
        mask = np.where(normal(batch, 1, queries, keys) > 0, 0, -np.inf).astype(np.float32)
        mask[0, 0, 0] = -np.inf
        return half(batch, 2, queries, 8), half(batch, 2, keys, 8), half(batch, 2, keys, 8, seed=1), mask

    assert_agrees(module, *(arguments(*sizes) for sizes in [(3, 5, 70), (2, 64, 64), (3, 1, 128), (2, 3, 0)]))


@pytest.mark.slow
@pytest.mark.gpu
def test_group_query_attention_decodes_with_a_growing_cache():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 17, "com.microsoft": 1]> decoder (
        float[b, s, 64] q, float[b, s, 32] k, float[b, s, 32] v, float[b, 2, p, 16] keys, float[b, 2, p, 16] values,
        int32[b] last, int32 total) => (float[b, s, 64] y, float[b, 2, t, 16] new_keys, float[b, 2, t, 16] new_values) {
        y, new_keys, new_values = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>(
            q, k, v, keys, values, last, total) }""")
    executable = compiled(model, dtype="float16")
    assert "cudnn" in backends_used(executable)
    main = VirtualMachine(executable)["main"]
    for new, past in [(5, 0), (1, 5), (1, 6)]:
        tokens = normal(1, new, 64), normal(1, new, 32), normal(1, new, 32, seed=1)
        caches = normal(1, 2, past, 16), normal(1, 2, past, 16, seed=1)
        args = *tokens, *caches, np.int32([new + past - 1]), np.array(new + past, np.int32)
        assert_close(main(*args), onnx_runtime(model, *args), atol=1e-2)


def packed_as_pytorch_does(x):
    parts = ir.transpose(ir.reshape(x, (*x.shape[:2], 3, 2, 16)), (2, 0, 3, 1, 4))
    query, key, value = (ir.gather(parts, ir.constant(np.int64(part)), 0) for part in range(3))
    return query * 0.5, key * 0.5, value


def interleaved(x):
    heads = ir.transpose(ir.reshape(x, (*x.shape[:2], 2, 48)), (0, 2, 1, 3))
    return [ops.slice_axis(heads, 3, first, first + 16) for first in (0, 16, 32)]


def misaligned(x):
    columns = (ops.slice_axis(x, 2, first, first + 32) for first in (1, 32, 64))
    return [ir.transpose(ir.reshape(part, (*x.shape[:2], 2, 16)), (0, 2, 1, 3)) for part in columns]


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize(("split", "copies"), [(packed_as_pytorch_does, 0), (interleaved, 0), (misaligned, 1)])
def test_a_packed_projection_is_read_in_place(split, copies):
    def body(x):
        return ir.reshape(ir.transpose(attend(*split(x)), (0, 2, 1, 3)), (*x.shape[:2], 32))

    executable = assert_agrees(module_of(body, ("float16", ["b", "s", 96])), [half(3, 7, 96)])
    assert len(kernel_calls(executable)) == 1 + copies


def by_comparison(offset, hidden=-math.inf):
    return lambda n: ir.where(ir.iota(n) <= ops.unsqueeze(ir.iota(n), 1) + offset, np.float32(0), np.float32(hidden))


def from_table(table):
    def mask(n):
        visible = ops.slice_axis(ops.slice_axis(ir.constant(table), 0, 0, n), 1, 0, n)
        return ir.where(visible, np.float32(0), LEAST)

    return mask


@pytest.mark.parametrize(
    ("mask", "length", "is_causal"),
    [
        (by_comparison(0), "n", True),
        (by_comparison(0, LEAST), 9, True),
        (by_comparison(1), "n", False),
        (by_comparison(-1), "n", False),
        (by_comparison(0, -10), "n", False),
        (lambda n: by_comparison(0)(n) + 1, "n", False),
        (lambda n: ir.transpose(by_comparison(0)(n), (1, 0)), "n", False),
        (from_table(np.tri(16, dtype=bool)), 9, True),
        (from_table(np.tri(16, dtype=bool) & ~np.tri(16, k=-4, dtype=bool)), 9, False),
    ],
)
def test_only_a_mask_that_is_provably_causal_is_dropped(mask, length, is_causal):
    module = module_of(lambda x: attend(x, x, x, mask(x.shape[2])), ("float16", [1, 1, length, 8]))
    spec = spec_of(compiled(module))
    assert (spec["causal"], spec["mask"]) == (is_causal, not is_causal)


def test_the_compiler_pads_a_mask_to_the_bucket_that_the_runtime_picks():
    size = dims.Symbol("size")
    for buckets in (attention_patterns._BATCH_BUCKETS, attention_patterns._LENGTH_BUCKETS):
        formula = attention_patterns._bucket(size, buckets)
        for number in {1, *(edge * times + step for edge in buckets for times in (1, 3) for step in (0, 1))}:
            assert dims.substitute(formula, {size: number}) == attention._bucket(number, buckets) >= number


@pytest.mark.parametrize(
    ("target", "dtype", "features", "reason"),
    [
        ("cuda -arch=sm_75", "float16", 16, "needs sm_80 or later"),
        ("cuda -arch=sm_90", "float", 16, "takes float16"),
        ("cuda -arch=sm_90", "float16", 12, "a head has 12 features"),
    ],
)
def test_attention_that_cudnn_cannot_take_is_left_with_the_reason(target, dtype, features, reason):
    text = f"({dtype}[2, 5, {features}] q, {dtype}[2, {features}, 5] k) => (y) "
    model = onnx_model(text + "{ s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, q) }")
    executable = relaxvm.compile(model, target, offload=["cudnn"])
    assert "cudnn" not in backends_used(executable)
    assert reason in refusals(executable)["y"]


@pytest.mark.slow
def test_an_older_cudnn_says_what_it_lacks(built, double, monkeypatch):
    module = module_of(attend, ("float16", [1, 2, 5, 8]), *[("float16", [1, 2, "t", 8])] * 2, ("float32", ["t"]))
    args = half(1, 2, 5, 8), half(1, 2, 7, 8), half(1, 2, 7, 8, seed=1), normal(7)
    vm = VirtualMachine(compiled(module))
    monkeypatch.setattr(driver.gpu(0), "architecture", 80)
    monkeypatch.setattr(attention, "version", lambda: 91200)
    with pytest.warns(RuntimeWarning, match="before 9.18.1 compiles attention for each new length"):
        assert_close([vm["main"](*args)], by_definition(module, *args), atol=4e-3)
    assert not any(tensor.get("isRagged") for tensor in built[0]["operationGraph"]["tensors"])
    monkeypatch.undo()
    monkeypatch.setattr(runtime, "version", lambda: 91001)
    with pytest.raises(relaxvm.Error, match=r"known faults in cuDNN 9\.10\.0 and 9\.10\.1"):
        VirtualMachine(compiled(module))["main"](*args)


@pytest.mark.slow
def test_a_planted_fault_in_the_sequences_offsets_is_caught(double, monkeypatch):
    right = attention.sequence_tables
    monkeypatch.setattr(attention, "sequence_tables", lambda *args: [table * 2 for table in right(*args)])
    module = module_of(lambda x: attend(x, x, x), ("float16", [2, 1, "s", 8]))
    with pytest.raises(relaxvm.Error):
        VirtualMachine(compiled(module))["main"](half(2, 1, 5, 8))
    assert "are not the GPU's" in double.faults[0]
    double.faults.clear()


@pytest.mark.slow
@pytest.mark.gpu
def test_minilm_has_its_attention_on_cudnn_and_its_products_on_cublas(tmp_path):
    try:
        model = models.MODELS["minilm"]()
    except models.Offline as error:
        pytest.skip(str(error))
    compiled(model, dtype="float16").save(tmp_path / "minilm.rvm")
    calls = json.loads(command("inspect", tmp_path / "minilm.rvm", "--json").stdout)["calls"]
    assert Counter(call["backend"] for call in calls) == {"cudnn": 6, "cublas": 24, "cuda": 21}
    assert all(any("Softmax" in node for node in call["nodes"]) for call in calls if call["backend"] == "cudnn")
    on_gpu, on_cpu = VirtualMachine(relaxvm.load(tmp_path / "minilm.rvm")), VirtualMachine(relaxvm.compile(model))
    for batch, length in [(2, 11), (1, 64)]:  # a ragged plan, and a dense one
        inputs = models.tokens(batch, length)
        inputs["attention_mask"][-1, 7:] = 0
        assert relative_error(on_gpu.run(inputs)[0], on_cpu.run(inputs)[0]) < 1e-2


@pytest.mark.gpu
@pytest.mark.parametrize("offload", [[], ["cudnn", "cublas"]])
@pytest.mark.sampled
def test_a_transformer_and_a_convolution_in_bfloat16(offload):
    target, args = "cuda", (normal(2, 9, 64), np.ones((2, 9), np.float32))
    image, filters = normal(2, 8, 8, 64), normal(64, 3, 3, 64) / 24
    convolution = module_of(lambda x: ir.relu(ir.conv(x, filters, padding=1)), image)
    for model, inputs in [(transformer_layer(), args), (convolution, [image])]:
        executable = relaxvm.compile(model, target, offload=offload, dtype="bfloat16")
        templates = {kernel.template for kernel in executable.program.debug_info.kernels.values()}
        assert ("cudnn" in templates, "tensor_cores" in templates) == (bool(offload), not offload)
        ours, exact = (VirtualMachine(item)["main"](*inputs) for item in (executable, relaxvm.compile(model)))
        assert 1e-4 < np.linalg.norm(ours - exact) / np.linalg.norm(exact) < 2e-2


def test_bfloat16_is_not_offloaded_before_sm_80():
    options = {"offload": ["cudnn", "cublas"], "dtype": "bfloat16"}
    program = relaxvm.compile(transformer_layer(), "cuda -arch=sm_75", **options).program
    assert not program.offloads
    assert any("bfloat16 needs sm_80" in refusal.reason for refusal in program.refusals)
