import functools
import json
import re
import tracemalloc
import warnings
from unittest import mock

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import relaxvm
from benchmarks import models
from benchmarks.engines import relative_error
from relaxvm import Error, QuantizationWarning
from relaxvm.quantizer.ranges import METHODS, Histogram
from tests import requirements
from tests.networks import mobilenet_block, transformer_layer
from tests.support import command, in_a_new_process, kernel_calls, normal, onnx_model, onnx_runtime, run

pytestmark = [pytest.mark.filterwarnings("error::relaxvm.QuantizationWarning"), pytest.mark.usefixtures("more_reuse")]

TEXT = "(float[n, 16] x) => (y) { a = MatMul(x, u)  r = Relu(a)  b = Gemm(r, v, bias)  s = Tanh(b)  y = MatMul(s, w) }"
WEIGHTS = {"u": normal(16, 32) / 4, "v": normal(32, 24) / 6, "bias": normal(24), "w": normal(24, 10)}
MODEL = onnx_model(TEXT, **WEIGHTS)


def samples(*shape, name="x", count=4):
    return ({name: normal(*shape, seed=seed)} for seed in range(count))


def initializers(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def float_layers(model):
    constants = initializers(model)
    return [
        node.output[0] for node in model.graph.node if node.op_type in ("MatMul", "Gemm") and node.input[1] in constants
    ]


@pytest.fixture(scope="module", autouse=True)
def each_model_is_compiled_once():
    """Calibrating and comparing compile the same few graphs over and over."""
    compile_bytes = functools.lru_cache(maxsize=8)(relaxvm.compile)
    with mock.patch("relaxvm.quantizer.datasets.pipeline") as pipeline:
        pipeline.compile = lambda model: compile_bytes(model.SerializeToString())
        yield


@pytest.fixture(scope="module")
def resnet():
    model = models.resnet(18, side=64)
    return model, relaxvm.quantize(model, samples(2, 3, 64, 64, name="data"))


@pytest.fixture(scope="module")
def executable(resnet):
    return relaxvm.compile(resnet[1])


def test_resnet18_becomes_standard_qdq_and_stays_in_bytes(resnet, executable, tmp_path):
    (model, quantized), x = resnet, normal(2, 3, 64, 64, seed=9)
    onnx.checker.check_model(quantized, full_check=True)
    assert {node.domain for node in quantized.graph.node} == {""}
    assert "BatchNormalization" not in {node.op_type for node in quantized.graph.node}
    (ours,) = run(executable, x)
    assert relative_error(ours, onnx_runtime(quantized, x)[0]) < 0.01
    assert relative_error(ours, onnx_runtime(model, x)[0]) < 0.03
    written, vm = [], relaxvm.VirtualMachine(executable)
    vm.set_instrument(lambda name, before, _, result: before or name.startswith("vm.") or written.append(result.dtype))
    vm["main"](x)
    assert written == ["uint8"] * 21 + ["float32"]
    executable.save(tmp_path / "model.rvm")
    assert (tmp_path / "model.rvm").stat().st_size < model.ByteSize() / 3


@pytest.mark.slow
def test_every_3x3_convolution_of_resnet18_multiplies_bytes_on_tensor_cores(resnet, tmp_path):
    requirements.cuda()
    executable = relaxvm.compile(resnet[1], "cuda -arch=sm_90", dump=tmp_path)
    entries = {text.split("(")[0]: text for text in (tmp_path / "kernels.ptx").read_text().split(".entry relaxvm_")}
    convs = [
        call.callee
        for call in kernel_calls(executable)
        if any(re.search(r"\.conv\d$", node.name) for node in call.nodes)
    ]
    assert len(convs) == 16
    assert all(re.search(r"mma\.sync\S*\.[su]8\.[su]8", entries[name]) for name in convs)
    assert not re.search(r" [1-9]\d* bytes spill", (tmp_path / "nvrtc.log").read_text())


@pytest.mark.parametrize(
    ("scale", "factor"),
    [("layer2.1.conv1_weight_scale", 1.5), ("layer2.1.bn1.relu_scale", 4), ("layer2.1.bn1.relu_scale", 0.2)],
)
def test_verify_names_the_layer_whose_scale_was_spoiled(resnet, scale, factor):
    model, quantized = resnet
    spoiled = onnx.ModelProto.FromString(quantized.SerializeToString())
    (tensor,) = (tensor for tensor in spoiled.graph.initializer if tensor.name == scale)
    tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * np.float32(factor), scale))
    assert "layer2.1.conv1" in relaxvm.verify(spoiled, reference=model).culprit.nodes


def test_verify_passes_a_sound_model_against_either_reference(resnet, executable):
    for reference in resnet:
        assert {call.verdict for call in relaxvm.verify(executable, reference=reference).calls} == {"ok"}


@pytest.mark.parametrize("method", METHODS)
def test_each_method_keeps_a_network_accurate(method):
    quantized = relaxvm.quantize(mobilenet_block(), samples(4, 3, 14, 14, name="data"), method=method)
    found = relaxvm.accuracy(mobilenet_block(), quantized, [{"data": normal(2, 3, 14, 14, seed=9)}])
    assert [layer.name for layer in found.layers] == ["stem", "expand", "depthwise", "project"]
    assert all(25 < item.snr < 55 for item in (*found.layers, *found.outputs))


def test_a_transformer_keeps_its_attention_and_its_residual_stream_in_float():
    data = [{"x": normal(2, 9, 64, seed=seed), "mask": np.ones((2, 9), np.float32)} for seed in range(8)]
    quantized = relaxvm.quantize(transformer_layer(), data)
    executable = relaxvm.compile(quantized)
    assert ("attention" in executable.program.kernels, float_layers(quantized)) == (True, [])
    assert (
        relative_error(run(executable, *data[0].values())[0], onnx_runtime(transformer_layer(), *data[0].values())[0])
        < 0.03
    )


def test_weights_are_scaled_by_each_channels_maximum_and_a_dead_channel_keeps_its_bias():
    weights = WEIGHTS | {"v": WEIGHTS["v"] * np.float32([0, 1e-12, *range(1, 23)])}
    quantized = relaxvm.quantize(onnx_model(TEXT, **weights), samples(8, 16))
    stored = initializers(quantized)
    np.testing.assert_allclose(stored["v_scale"][2:], abs(weights["v"]).max(0)[2:] / 127, rtol=1e-6)
    assert (abs(stored["v_quantized"] * stored["v_scale"] - weights["v"]) <= 0.501 * stored["v_scale"]).all()
    np.testing.assert_allclose((stored["bias_quantized"] * stored["bias_scale"])[:2], weights["bias"][:2], rtol=1e-4)


def test_the_rounding_errors_of_a_window_cancel():
    weights = normal(8, 4, 3, 3)
    stored = initializers(
        relaxvm.quantize(onnx_model("(float[1, 4, 5, 5] x) => (y) { y = Conv(x, w) }", w=weights), samples(1, 4, 5, 5))
    )
    errors = stored["w_quantized"] - weights / stored["w_scale"][:, None, None, None]
    assert (abs(errors.sum((2, 3))).max() <= 0.501, abs(errors).max() < 1) == (True, True)


def test_clipping_methods_leave_out_outliers_however_the_values_arrive():
    values = np.concatenate([abs(normal(10**6)), np.zeros(10**6, np.float32), np.float32([20])])
    at_once, in_parts = Histogram(), Histogram()
    at_once.add(values)
    for part in np.array_split(np.sort(values), 50):
        in_parts.add(part)
    np.testing.assert_array_equal(at_once.counts, in_parts.counts)
    assert METHODS["minmax"](in_parts) == (0, 20)
    assert METHODS["percentile"](in_parts) == pytest.approx((0, np.quantile(values, 1 - 1e-5)), abs=0.02)
    assert 3 < METHODS["kl"](in_parts)[1] < 8


def test_memory_does_not_grow_with_the_number_of_samples():
    def peak(count):
        def progress(what, done):
            if what == "calibrating":
                held.append(tracemalloc.get_traced_memory()[0])

        held = []
        relaxvm.quantize(MODEL, samples(256, 16, count=count), progress=progress)
        return held[-1] - held[40], len(held)

    tracemalloc.start()
    try:
        growth, count = peak(400)
    finally:
        tracemalloc.stop()
    assert (growth < 10 * normal(256, 16).nbytes, count) == (True, 400)


def test_layers_can_stay_in_float_by_name_or_by_the_harm_they_do():
    assert float_layers(relaxvm.quantize(MODEL, samples(8, 16), keep_float=["a", "y"])) == ["a", "y"]
    # One huge channel, which the next layer ignores, leaves the others few levels.
    weights = WEIGHTS | {
        "u": WEIGHTS["u"] * np.float32([300, *[1] * 31]),
        "v": WEIGHTS["v"] * (np.arange(32) > 0)[:, None],
    }
    model = onnx_model(TEXT, **weights)
    with pytest.warns(QuantizationWarning, match="HAS COLLAPSED: output 'y' .* falls most at the layer 'b'"):
        relaxvm.quantize(model, samples(64, 16))
    spared = relaxvm.quantize(model, samples(64, 16), keep_sensitive=1)
    found = relaxvm.accuracy(model, spared, samples(64, 16))
    assert (float_layers(spared), found.outputs[0].agreement > 0.9) == (["b"], True)
    assert re.search(r"\nb +float +\d\d\.", found.table())


def test_a_large_mean_does_not_hide_that_the_scores_are_lost():
    text = "(float[n, 16] x) => (y) { y = Gemm(x, w, bias) }"
    right, lost = (onnx_model(text, w=normal(16, 10) * factor, bias=np.full(10, -50, np.float32)) for factor in (1, 0))
    with pytest.warns(QuantizationWarning, match="HAS COLLAPSED"):
        assert relaxvm.accuracy(right, lost, samples(1, 16)).outputs[0].snr > 20


def test_an_old_opset_a_fixed_batch_and_external_data(tmp_path):
    model = onnx_model(TEXT.replace("[n, 16]", "[1, 16]"), 9, **WEIGHTS)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    done = []
    quantized = relaxvm.quantize(
        tmp_path / "model.onnx", samples(30, 16, count=1), progress=lambda *step: done.append(step)
    )
    assert ("calibrating", 30) in done
    x = normal(30, 16)[:1]
    assert relative_error(onnx_runtime(quantized, x)[0], onnx_runtime(MODEL, x)[0]) < 0.05


GOOD = {"x": normal(2, 16)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": []}, "the calibration data is empty"),
        ({"calibration": [{"x": normal(0, 16)}]}, "the calibration data is empty"),
        ({"calibration": GOOD}, "iterable of dicts .* not dict; put one sample in a list"),
        ({"calibration": None}, "needs calibration data, or else weights="),
        ({"calibration": [GOOD["x"]]}, "calibration sample 0: inputs must be a dict"),
        ({"calibration": [GOOD, {"z": GOOD["x"]}]}, "sample 1: input 'x' is missing"),
        (
            {"calibration": [GOOD, {"x": normal(2, 15)}]},
            r"sample 1: input 'x' has shape \[2, 15\], but the model needs",
        ),
        ({"calibration": [{"x": normal(2, 16, dtype="float64")}]}, "sample 0: input 'x' has type float64"),
        ({"calibration": [GOOD, {"x": GOOD["x"] * np.nan}]}, "sample 1: input 'x' holds NaN"),
        ({"calibration": [{"x": GOOD["x"] * np.inf}]}, "sample 0: the tensor 'x' holds NaN or infinity"),
        ({"method": "best"}, "method must be one of 'minmax', 'percentile', 'kl', not 'best'"),
        ({"keep_float": ["r"]}, "cannot keep 'r' in float: there is no such layer"),
        ({"keep_float": 3}, "keep_float must be a list"),
        ({"keep_sensitive": -1}, "keep_sensitive must be a number of layers"),
        ({"model": onnx_model("(float[2] x) => (y) { y = Relu(x) }")}, "there is nothing to quantize"),
        ({"model": onnx_model(TEXT, **WEIGHTS | {"w": WEIGHTS["w"] * np.nan})}, "layer 'y' hold NaN"),
        ({"model": "absent.onnx"}, "cannot read 'absent.onnx'"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(Error, match=message):
        relaxvm.quantize(**{"model": MODEL, "calibration": [GOOD], **options})


@pytest.mark.parametrize("value", [0, 0.5])
def test_constant_data_is_warned_of(value):
    with warnings.catch_warnings(record=True, action="always") as caught:
        quantized = relaxvm.quantize(MODEL, [{"x": np.full((2, 16), value, np.float32)}] * 3)
    assert f"constant: input 'x' is always {float(value)}" in str(caught[0].message)
    assert np.isfinite(run(relaxvm.compile(quantized), GOOD["x"])[0]).all()


def test_the_command(tmp_path):
    quantize = "quantize", tmp_path / "model.onnx", "-o", tmp_path / "q.onnx"
    onnx.save(MODEL, tmp_path / "model.onnx")
    (tmp_path / "data").mkdir()
    assert "has no .npz files" in command(*quantize, "--calibration", tmp_path / "data").stderr
    for number, sample in enumerate(samples(8, 16)):
        np.savez(tmp_path / "data" / f"{number}.npz", **sample)
    result = in_a_new_process(
        "-m", "relaxvm", *quantize, "--calibration", tmp_path / "data", "--method", "minmax", "--keep-float", "y"
    )
    assert (result.returncode, "of 32 top-1 results agree" in result.stdout) == (0, True), result.stderr
    assert float_layers(onnx.load(tmp_path / "q.onnx")) == ["y"]
    result = command("verify", tmp_path / "q.onnx", "--reference", tmp_path / "model.onnx", "--json")
    assert json.loads(result.stdout)["culprit"] is None
    np.savez(tmp_path / "faint.npz", x=normal(8, 16) / 1000)
    result = command(*quantize, "--calibration", tmp_path / "faint.npz", "--evaluate", tmp_path / "data")
    assert (result.returncode, "warning: THE QUANTIZED MODEL HAS COLLAPSED" in result.stderr) == (1, True)
    np.savez(tmp_path / "data" / "2.npz", x=normal(8, 3))
    result = command(*quantize, "--calibration", tmp_path / "data")
    assert (result.returncode, "2.npz': input 'x' has shape [8, 3]" in result.stderr) == (2, True)
