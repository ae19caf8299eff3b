import re

import numpy as np
import pytest

import relaxvm
from relaxvm import Error, ir
from relaxvm.codegen.target import parse_target
from relaxvm.vm import platform
from tests.support import kernel_names, module_of, normal, onnx_model

X86, ARM = "llvm -mtriple=x86_64-linux-gnu", "llvm -mtriple=aarch64-linux-gnu"


def layer(x):
    return ir.relu(ir.conv(x, normal(64, 3, 3, 64), padding=1))


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (X86, r"mulps.*%xmm"),
        (f"{X86} -mcpu=znver3", r"vfmadd\d+ps.*%ymm"),
        (f"{X86} -mcpu=skylake-avx512", r"vfmadd\d+ps.*%zmm"),
        (ARM, r"fmla\s+v\d+\.4s"),
    ],
)
def test_dynamic_shapes_get_register_tiles_of_the_targets_vectors(target, instruction, tmp_path):
    relaxvm.compile(module_of(layer, ("float32", ["n", "h", "w", 64])), target, winograd=False, dump=tmp_path)
    assembly = (tmp_path / "kernels" / "fused_conv2d_relu.s").read_text()
    blocks = re.split(r"\n\.LBB\w+:", assembly)
    assert max(len(re.findall(instruction, block)) for block in blocks) >= 24


def test_running_maxima_are_stored_without_masks_on_avx2(tmp_path):
    text = """(float[480, 128] x) => (y, i, best, at) {
        y = Softmax<axis = 0>(x)  i = ArgMin<axis = 0>(x)  best, at = TopK<axis = 0>(x, k) }"""
    relaxvm.compile(onnx_model(text, k=[5]), f"{X86} -mcpu=znver3", dump=tmp_path)
    assembly = "".join(path.read_text() for path in tmp_path.glob("kernels/*.s"))
    assert "vmaxps" in assembly and not re.search(r"maskmov\w+\s+%", assembly)


def test_identical_kernels_compile_once_and_keep_their_names():
    def body(a, b, c):
        return layer(layer(a)), layer(b), layer(c)

    types = [("float32", ["n", 8, 8, 64]), ("float32", ["m", 8, 8, 64]), ("float32", ["m", 8, 9, 64])]
    executable = relaxvm.compile(module_of(body, *types))
    assert kernel_names(executable) == ["fused_conv2d_relu"] * 3 + ["fused_conv2d_relu_1"]
    assert len(executable.program.kernels) == 2


def test_storage_is_reused():
    def body(x):
        for _ in range(10):
            x = ir.softmax(x @ np.eye(32, dtype=np.float32))
        return x

    assert relaxvm.compile(module_of(body, ("float32", ["n", 32]))).program.functions["main"].storages == (
        "n*128",
        "n*128",
    )


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("metal", "unknown target 'metal'"),
        ("", "unknown target"),
        ("llvm -O3", "unknown option '-O3'"),
        ("llvm -mcpu=z80", "CPU 'z80'"),
        ("llvm -mtriple=wasm32", "cannot compile for 'wasm32'"),
    ],
)
def test_unknown_targets_are_refused(target, message):
    with pytest.raises(Error, match=message):
        parse_target(target)


def test_code_for_another_machine_is_refused_before_it_runs(monkeypatch):
    module = module_of(ir.relu, ("float32", [4]))
    is_arm = parse_target("llvm").level == "neon"
    with pytest.raises(Error, match="but this machine is"):
        relaxvm.VirtualMachine(relaxvm.compile(module, X86 if is_arm else ARM))
    if not is_arm:
        monkeypatch.setattr(platform, "host_features", lambda: frozenset(parse_target("llvm -mcpu=haswell").features))
        with pytest.raises(Error, match="this CPU lacks avx512f"):
            relaxvm.VirtualMachine(relaxvm.compile(module, "llvm -mcpu=znver4"))
