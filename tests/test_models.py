"""Real architectures, from a saved file, against ONNX Runtime."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import relaxvm
from benchmarks import export_sequences, generation, mobile_networks, models
from benchmarks.engines import relative_error
from tests.support import (
    in_a_new_process,
    kernel_calls,
    kernel_names,
    onnx_runtime,
    onnx_session,
    python_calls,
    saved_and_loaded,
)

pytestmark = pytest.mark.optimized


def downloaded(fetch):
    try:
        return fetch()
    except models.Offline as error:
        pytest.skip(str(error))


@pytest.mark.parametrize(
    ("make", "calls"),
    [(models.stem, 1), (lambda: models.resnet(18), 23), (lambda: models.resnet(50), 56), (models.mobilenet_v2, 37)],
    ids=["stem", "resnet18", "resnet50", "mobilenetv2"],
)
def test_an_image_network_serves_any_batch(make, calls, tmp_path):
    model = make()
    executable = saved_and_loaded(model, tmp_path)
    vm, oracle = relaxvm.VirtualMachine(executable, threads=2), onnx_session(model)
    for batch in (1, 3):
        inputs = models.images(batch)
        outputs = vm.run(inputs)
        assert relative_error(outputs[0], oracle(inputs)[0]) < 1e-5
    for threads in (1, 3):
        np.testing.assert_array_equal(relaxvm.VirtualMachine(executable, threads=threads).run(inputs), outputs)
    assert len(vm.run(models.images(0))[0]) == 0
    assert len(kernel_names(executable)) <= calls  # how much is chained depends on the target
    named = [node.name for call in kernel_calls(executable) for node in call.nodes]
    assert sorted(named) == sorted(node.name for node in model.graph.node if node.op_type != "Flatten")


@pytest.mark.slow
@pytest.mark.parametrize("make", [mobile_networks.detector, mobile_networks.mobilenet_v3])
def test_a_mobile_network_serves_any_image(make):
    model = make(side=None)
    executable = relaxvm.compile(model)
    assert "read_dims" not in executable.as_text()
    for shape in ((1, 3, 96, 160), (2, 3, 64, 32)):
        image = np.random.default_rng(0).standard_normal(shape, np.float32)
        ours = relaxvm.VirtualMachine(executable, threads=2).run({"data": image})
        assert relative_error(ours[0], onnx_runtime(model, image)[0]) < 1e-5


def test_minilm_serves_any_batch_and_length(tmp_path):
    model = downloaded(models.MODELS["minilm"])
    vm, oracle = relaxvm.VirtualMachine(saved_and_loaded(model, tmp_path), threads=2), onnx_session(model)
    for batch, length in [(1, 1), (2, 7), (3, 33), (1, 128), (1, 512)]:
        inputs = models.tokens(batch, length)
        inputs["attention_mask"][-1, length // 2 + 1 :] = 0
        assert relative_error(vm.run(inputs)[0], oracle(inputs)[0]) < 1e-5
    assert python_calls(vm.run, models.tokens(2, 19)) < 100
    with pytest.raises(relaxvm.Error, match=r"/embeddings/Add_1.*\[1, 512, 384\].*'sequence_length' is 513"):
        vm.run(models.tokens(1, 513))
    with pytest.raises(relaxvm.Error, match=r"word_embeddings/Gather.*index 30600 is outside an axis of size 30522"):
        vm.run(models.tokens(1, 2) | {"input_ids": np.int64([[5, 30600]])})


def test_eight_threads_share_one_minilm():
    model = downloaded(models.MODELS["minilm"])
    vm, oracle = relaxvm.VirtualMachine(relaxvm.compile(model), threads=2), onnx_session(model)
    requests = [models.tokens(1 + number % 3, 1 + 2 * number) for number in range(32)]
    with ThreadPoolExecutor(8) as callers:
        answers = list(callers.map(vm.run, requests * 3))
    for (ours,), (theirs,) in zip(answers, [*map(oracle, requests)] * 3, strict=True):
        assert relative_error(ours, theirs) < 1e-5


def test_quantized_minilm_is_as_near_to_float_as_in_onnx_runtime(tmp_path):
    exact, quantized = map(downloaded, (models.MODELS["minilm"], models.quantized_minilm))
    vm = relaxvm.VirtualMachine(saved_and_loaded(quantized, tmp_path), threads=2)
    oracles = onnx_session(exact), onnx_session(quantized)
    for batch, length in [(1, 9), (3, 40)]:
        inputs = models.tokens(batch, length)
        (right,), (theirs,) = (oracle(inputs) for oracle in oracles)
        assert relative_error(vm.run(inputs)[0], right) < 1.1 * relative_error(theirs, right)


@pytest.mark.slow
def test_piper_speaks_for_as_long_as_its_input_says(tmp_path):
    model = downloaded(models.MODELS["piper"])
    vm, oracle = relaxvm.VirtualMachine(saved_and_loaded(model, tmp_path), threads=2), onnx_session(model)
    for inputs in map(models.phonemes, (1, 5, 40)):
        assert relative_error(vm.run(inputs)[0], oracle(inputs)[0]) < 1e-3
    assert python_calls(vm.run, models.phonemes(9)) < 100
    noisy = inputs | {"scales": np.float32([0.667, 1, 0])}
    assert not np.array_equal(vm.run(noisy)[0], vm.run(noisy)[0])


@pytest.mark.exported
@pytest.mark.parametrize("name", export_sequences.NAMES)
def test_an_exported_model(name, tmp_path):
    model = models.MODELS[name]()
    executable = saved_and_loaded(model, tmp_path)
    engines = relaxvm.VirtualMachine(executable).run, onnx_session(model)
    for batch, length in [(1, 128), (2, 128 if "lstm" in name or "keras" in name else 9)]:
        inputs = models.inputs_for(executable.inputs, batch, length)
        if "distilbert" in name:
            inputs["attention_mask"][-1, 5:] = 0
        ours, theirs = (
            generation.generate(run, inputs) if generation.is_generator([*inputs]) else run(inputs) for run in engines
        )
        assert relative_error(ours[0], theirs[0]) < 1e-4


def test_the_demo_runs_to_its_end():
    result = in_a_new_process("-m", "examples.demo")
    assert (result.returncode, "threads: relaxvm" in result.stdout) == (0, True), result.stderr
