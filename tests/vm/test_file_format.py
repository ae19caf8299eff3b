import platform
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import relaxvm
from relaxvm import Error
from tests import requirements
from tests.support import ON_A_GPU, assert_close, module_of, normal, onnx_runtime, run

RELEASED = Path(__file__).with_name("released")


@pytest.fixture
def saved(tmp_path):
    module = module_of(lambda x: x @ np.float32([[1, 2], [3, 4]]) + np.float32([1, 0]), ("float32", ["n", 2]))
    relaxvm.compile(module).save(tmp_path / "model.rvm")
    return tmp_path / "model.rvm"


def test_a_new_process_runs_a_saved_file_without_onnx_or_the_compiler(saved):
    script = f"""
import sys, relaxvm
assert relaxvm.VirtualMachine(relaxvm.load({str(saved)!r}))["main"]([[1, 1]]).tolist() == [[5, 6]]
print(*sys.modules)"""
    modules = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout.split()
    compiler = [f"relaxvm.{name}" for name in ("pipeline", "ir", "frontend", "transform", "partition", "codegen")]
    assert "relaxvm.vm" in modules
    assert not {"onnx", "onnxruntime", *compiler} & {*modules}


def test_loading_and_saving_changes_nothing(saved, tmp_path):
    relaxvm.load(saved).save(tmp_path / "again.rvm")
    assert (tmp_path / "again.rvm").read_bytes() == saved.read_bytes()


def test_any_truncation_or_changed_byte_is_refused(saved):
    whole = saved.read_bytes()
    for position in [*range(40), *range(40, len(whole), 61), len(whole) - 1]:
        saved.write_bytes(whole[:position])
        with pytest.raises(Error, match=r"model\.rvm' is truncated"):
            relaxvm.load(saved)
        saved.write_bytes(whole[:position] + bytes([whole[position] ^ 3]) + whole[position + 1 :])
        with pytest.raises(Error, match=r"model\.rvm"):
            relaxvm.load(saved)


def test_a_newer_format_is_refused_by_number(saved):
    whole = saved.read_bytes()
    saved.write_bytes(whole[:8] + struct.pack("<I", 99) + whole[12:])
    with pytest.raises(Error, match="format version 99"):
        relaxvm.load(saved)


def test_a_loaded_executable_outlives_its_file(saved):
    executable = relaxvm.load(saved)
    saved.write_bytes(b"")
    assert_close(run(executable, np.float32([[1, 1]])), [np.float32([[5, 6]])])


def test_a_failed_save_leaves_the_old_file(saved, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    whole = saved.read_bytes()
    monkeypatch.setattr(Path, "replace", fail)
    with pytest.raises(Error, match=r"cannot write .*No space left"):
        relaxvm.compile(module_of(abs, normal(2))).save(saved)
    assert [path.read_bytes() for path in saved.parent.iterdir()] == [whole]


def test_a_version_1_executable_opens_and_runs(tmp_path):
    relaxvm.load(RELEASED / "version-1.rvm").save(tmp_path / "upgraded.rvm")
    executable = relaxvm.load(tmp_path / "upgraded.rvm")
    assert all(f"  {opcode} " in executable.as_text() for opcode in ("call", "ret", "if", "goto"))
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("the file holds code for x86-64 Linux")
    model = onnx.parser.parse_model((RELEASED / "version-1.onnxtxt").read_text())
    args = normal(300, 4), np.int64([3, 0]), np.array(2), np.int64([-1, 4])
    assert_close(run(executable, *args), onnx_runtime(model, *args))
    with pytest.raises(Error, match=r"node 'picked' \(Gather\): index 300"):
        run(executable, args[0], np.int64([300, 0]), *args[2:])
    explained = relaxvm.explain(relaxvm.VirtualMachine(executable), "main", *args, repeat=1)
    assert not [call for call in explained.calls if "FLOPs" in call]


def version_2_model():
    return onnx.parser.parse_model((RELEASED / "version-2.onnxtxt").read_text())


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_version_2_executable_opens_runs_and_verifies(kind, request):
    """Each has generated kernels, and calls of every backend for its device."""
    executable = relaxvm.load(RELEASED / f"version-2-{kind}.rvm")
    backends = {offload.backend for offload in executable._offloads.values()}
    assert backends == {"onnxruntime", *(["dnnl"] if kind == "cpu" else ["cudnn", "cublas"])}
    assert executable._refusals
    if kind == "cuda" and not ON_A_GPU:
        source = (RELEASED / "version-2-cuda.cu").read_text()
        request.getfixturevalue("double").emulator.remember(executable._images["cubin"], source)
    elif kind == "cpu":
        if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
            pytest.skip("the file holds code for x86-64 Linux")
        requirements.onednn()
    inputs = {"x": normal(3, 2, 4, 4), "at": np.int64([2, 0])}
    assert_close(run(executable, *inputs.values()), onnx_runtime(version_2_model(), *inputs.values()))
    found = relaxvm.verify(executable, inputs, reference=version_2_model())
    assert (found.culprit, [call.verdict for call in found.calls].count("unchecked")) == (None, 1)
    with pytest.raises(Error, match=r"node 'y' \(Gather\): index 3 "):
        run(executable, inputs["x"], np.int64([3, 0]))


def test_a_version_3_executable_opens_runs_and_verifies():
    """It has tuned kernels, which write parts of one tensor."""
    executable = relaxvm.load(RELEASED / "version-3.rvm")
    assert "Tuned:     3 of 5 kernels" in executable.stats()
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("the file holds code for x86-64 Linux")
    model, x = onnx.parser.parse_model((RELEASED / "version-3.onnxtxt").read_text()), normal(3, 2, 6, 5)
    assert_close(run(executable, x), onnx_runtime(model, x))
    found = relaxvm.verify(executable, {"x": x}, reference=model)
    assert (found.culprit, {"p", "b"} <= {call.tensor for call in found.calls}) == (None, True)


def test_an_explained_report_opens_whole():
    text = (RELEASED / "version-1-explained.json").read_text()
    report = relaxvm.Report.from_json(text)
    assert (report.json(), bool(report.tir)) == (text.strip(), True)


def test_a_version_1_report_opens_whole():
    text = (RELEASED / "version-1.json").read_text()
    assert relaxvm.Report.from_json(text).json() == text.strip()
