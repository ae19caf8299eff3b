"""Seeded random graphs, optimized and not, against ONNX Runtime. RELAXVM_TEST_SEEDS=0:2500 draws more of both kinds."""

import os
import re

import numpy as np
import pytest

import relaxvm
from relaxvm.frontend.onnx.importer import import_model
from tests import requirements, shortcuts
from tests.random_graphs.graphs import RUNS, RandomGraph
from tests.random_graphs.networks import RandomNetwork
from tests.support import RUNNABLE_TARGETS, assert_close, checked, naive, normal, onnx_runtime, run

SEEDS = range(*map(int, os.environ.get("RELAXVM_TEST_SEEDS", "0:30").split(":")))


def unoptimized(model):
    with shortcuts.quick_backend():
        return naive(import_model(model, {}))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.optimized
def test_random_graph(seed):
    graph = RandomGraph(seed)
    model = graph.model()
    disguised, target = graph.disguised(model), graph.draw.choice(RUNNABLE_TARGETS)
    optimized, plain = relaxvm.compile(disguised, target), unoptimized(model)
    for inputs in map(graph.inputs, range(RUNS)):
        try:
            outputs = run(optimized, *inputs)
        except relaxvm.Error as error:
            # Same-named axes that meet may refuse a 1 against a longer size. Renaming them must help.
            if not re.search(r"disagree on the dimension .*\b1 in '.*shapes=", str(error)):
                raise
            outputs = run(relaxvm.compile(disguised, target, shapes=graph.declared), *inputs)
        assert_close(outputs, run(plain, *inputs), atol=1e-4)
        assert_close(outputs, onnx_runtime(model, *inputs), atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(100, 108))
def test_random_graph_on_a_gpu(seed):
    graph = RandomGraph(seed)
    checked(graph.model(), *graph.inputs(0), target="cuda")


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.optimized
def test_random_network(seed):
    network = RandomNetwork(seed)
    model, x = network.model(), normal(2, *network.shapes["x"])
    expected = onnx_runtime(model, x)
    assert_close(run(relaxvm.compile(model, network.draw.choice(RUNNABLE_TARGETS)), x), expected, atol=1e-4)
    assert_close(run(unoptimized(model), x), expected, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(100, 124))
def test_random_network_on_a_gpu(seed):
    network = RandomNetwork(seed)
    offload = ["cudnn", "cublas"] * (seed % 2)
    checked(network.model(), normal(2, *network.shapes["x"]), target="cuda", offload=offload)


@pytest.mark.parametrize("seed", range(200, 216))
def test_random_network_on_onednn(seed):
    requirements.onednn()
    network = RandomNetwork(seed)
    checked(network.model(), normal(2, *network.shapes["x"]), offload=["dnnl"])


@pytest.mark.parametrize("seed", range(300, 316))
def test_random_network_in_float16(seed):
    network = RandomNetwork(seed)
    model, x = network.model(), normal(2, *network.shapes["x"])
    for ours, theirs in zip(run(relaxvm.compile(model, dtype="float16"), x), onnx_runtime(model, x), strict=True):
        assert ours.dtype == np.float32
        assert np.linalg.norm(ours - theirs) <= 5e-3 * np.linalg.norm(theirs)
