"""Whole networks on a GPU, from a saved file, against ONNX Runtime."""

import json
import re
from collections import Counter

import numpy as np
import onnx
import pytest

import relaxvm
from benchmarks import models
from benchmarks.engines import relative_error
from relaxvm.contrib_byoc.cudnn import convolution, planning
from relaxvm.vm.cuda.replay import Recording
from relaxvm.vm.memory import Storage, Tensor
from tests import requirements
from tests.networks import mobilenet_block, transformer_layer
from tests.support import backends_used, command, in_a_new_process, normal, onnx_runtime, saved_and_loaded

TOLERANCES = {None: 1e-5, "float16": 5e-3}


def assert_matches(vm, model, dtype, *args):
    assert relative_error(vm["main"](*args), onnx_runtime(model, *args)[0]) < TOLERANCES[dtype]


@pytest.mark.gpu
@pytest.mark.parametrize(("offload", "dtype"), [([], None), (["cudnn"], None), (["cudnn", "cublas"], "float16")])
def test_resnet18(offload, dtype, tmp_path):
    model = models.resnet(18, side=40)
    executable = saved_and_loaded(model, tmp_path, "cuda", offload=offload, dtype=dtype)
    vm = relaxvm.VirtualMachine(executable, cuda_graph=bool(dtype))
    for seed in range(2 if dtype else 1):
        assert_matches(vm, model, dtype, normal(2, 3, 40, 40, seed=seed))
    assert backends_used(executable).count("cudnn") == 20 * bool(offload)
    if dtype:
        rows = vm.profile("main", normal(2, 3, 40, 40), repeat=1, warmup=0).calls
        names = [row["Name"] for row in rows if row["Device"] == "cuda0"]
        assert sum(name.endswith("_cudnn") for name in names) == 20
        assert {"fused_conv2d_add_add_relu_cudnn", "max_pool2d", "fused_matmul_add_cublas"} < {*names}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("offload", [[], ["cudnn"]])
def test_a_mobilenet_block(offload, dtype, tmp_path):
    model = mobilenet_block()
    executable = saved_and_loaded(model, tmp_path, "cuda", offload=offload, dtype=dtype)
    vm = relaxvm.VirtualMachine(executable)
    for batch in (1, 3):
        assert_matches(vm, model, dtype, normal(batch, 3, 14, 14))
    assert backends_used(executable).count("cudnn") == 3 * bool(offload)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("offload", [[], ["cublas"]])
def test_a_transformer_layer_at_any_length(offload, dtype, tmp_path):
    model = transformer_layer()
    executable = saved_and_loaded(model, tmp_path, "cuda", offload=offload, dtype=dtype)
    vm = relaxvm.VirtualMachine(executable)
    for batch, length in [(1, 1), (2, 7), (3, 70), (2, 7)]:
        mask = np.arange(length) <= np.arange(batch)[:, None] * 30 + 3
        assert_matches(vm, model, dtype, normal(batch, length, 64), mask.astype(np.float32))
    assert backends_used(executable).count("cublas") == 4 * bool(offload)
    assert "attention" in executable.program.kernels


@pytest.fixture(scope="module")
def headline(tmp_path_factory):
    """ResNet-18 in float16 at batch 128, compiled by a process that sees no GPU."""
    requirements.cuda()
    folder = tmp_path_factory.mktemp("headline")
    onnx.save(models.resnet(18), folder / "resnet18.onnx")
    options = (
        "--shape",
        "data=128,3,224,224",
        "--dtype",
        "float16",
        "--target",
        "cuda -arch=sm_90",
        "--offload",
        "cudnn",
    )
    files = folder / "resnet18.onnx", "-o", folder / "resnet18.rvm", "--dump", folder
    result = in_a_new_process("-m", "relaxvm", "compile", *files, *options, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 0, result.stderr
    return folder


def test_resnet18_leaves_no_addition_or_relu_outside_cudnn(headline):
    description = json.loads(command("inspect", headline / "resnet18.rvm", "--json").stdout)
    assert Counter(call["backend"] for call in description["calls"]) == {"cudnn": 20, "cuda": 4}
    outside = [node for call in description["calls"] if call["backend"] == "cuda" for node in call["nodes"]]
    assert not [node for node in outside if node.endswith((".add", ".relu"))]
    assert description["not_offloaded"] == []
    assert re.findall(r"(\d+) bytes spill stores", (headline / "nvrtc.log").read_text()) == ["0"] * 4


def test_real_cudnn_plans_each_of_its_convolutions_on_tensor_cores(headline, double):
    executable = relaxvm.load(headline / "resnet18.rvm")
    double.emulator.remember(executable.program.images["cubin"], (headline / "kernels.cu").read_text())
    (context,) = relaxvm.VirtualMachine(executable)._contexts.idle
    runtime, firsts = context.libraries._runtimes["cudnn"], []

    def plan(call, args, perform):
        if call.kind == "cudnn":
            spec = executable.program.offloads[call.callee].spec
            with context.device.gpu.current():
                config = next(planning.configs(runtime._handle, convolution.graph(spec, args), is_half=True))
                firsts.append((config, runtime._build(config)))
        return perform()

    Recording(context, "main", [Tensor(Storage(0), "float32", (128, 3, 224, 224))], plan)
    assert [config.uses_tensor_cores for config, _ in firsts] == [True] * 20
    assert max(plan.workspace for _, plan in firsts) < 16 << 20
    stem, second = (config.engine.get("global_index") for config, _ in firsts[:2])
    assert stem == second


def test_the_command_line_profiles_and_doctors_a_gpu(double, tmp_path):
    onnx.save(mobilenet_block(), tmp_path / "block.onnx")
    options = "--target", "cuda", "--offload", "cudnn,cublas", "--dtype", "float16", "--repeat", "1"
    table = command("profile", tmp_path / "block.onnx", *options).stdout
    assert re.search(r"fused_conv2d_add_add_cudnn .* cuda0 .*float16\[1, 14, 14, 16\]", table)
    assert re.findall(r"\nTotal .* (c\w+0)", table) == ["cuda0", "cpu0"]
    doctor = command("doctor")
    assert {"cpu0", "nvrtc", "cuda0", "cudnn", "cublas", "cupy"} <= {*re.findall(r"(\w+) +ok ", doctor.stdout)}
    assert doctor.returncode == 0
