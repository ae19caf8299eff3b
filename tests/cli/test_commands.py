import contextlib
import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

from relaxvm import Report
from tests.support import assert_close, command, normal, onnx_model

W = normal(4, 4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    text = "(float[n, 4] x) => (float[n, 4] file) { product = MatMul(x, w) file = Relu(product) }"
    onnx.save(onnx_model(text, w=W), folder / "model.onnx")
    np.savez(folder / "x.npz", x=normal(3, 4))
    np.savez(folder / "wide.npz", x=normal(3, 5))
    np.savez(folder / "pickled.npz", x=np.array([None]))
    relaxvm(folder, "compile model.onnx -o model.rvm --no-winograd --dump dump")
    (folder / "short.rvm").write_bytes((folder / "model.rvm").read_bytes()[:-9])
    return folder


def relaxvm(folder, arguments, status=0):
    argv = [sys.executable, "-m", "relaxvm", *arguments.split()]
    result = subprocess.run(argv, cwd=folder, capture_output=True, text=True, check=False)
    assert result.returncode == status, result.stderr
    return result


def in_this_process(folder, arguments):
    """Quicker than `relaxvm`, for a command that some other call already starts in a new process."""
    with contextlib.chdir(folder):
        result = command(*arguments.split())
    assert result.returncode == 0, result.stderr
    return result


def assert_is_refused(result, message):
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ")
    assert message in line
    assert (result.returncode, result.stdout) == (2, "")


def test_compile_dumps_every_level(folder):
    assert "fused(" in next((folder / "dump").glob("*-fuse.txt")).read_text()
    for suffix, expected in [("tir", "in parallel("), ("ll", "@llvm.fmuladd"), ("s", "relaxvm_fused_matmul_relu:")]:
        assert expected in (folder / "dump" / "kernels" / f"fused_matmul_relu.{suffix}").read_text()


@pytest.mark.parametrize("model", ["model.onnx", "model.rvm"])
def test_run(folder, model):
    assert relaxvm(folder, f"run {model} --inputs x.npz -o {model}.npz").stdout == "file: float32[3, 4]\n"
    assert_close([np.load(folder / f"{model}.npz")["file"]], [np.maximum(normal(3, 4) @ W, 0)])


def test_a_models_only_input_needs_no_name(folder):
    np.save(folder / "x.npy", normal(5, 4))
    np.savez(folder / "unnamed.npz", normal(5, 4))
    for name in ("x.npy", "unnamed.npz"):
        assert in_this_process(folder, f"run model.rvm --inputs {name} -o y.npz").stdout == "file: float32[5, 4]\n"


def test_profile(folder):
    assert "float32[7, 4]" in in_this_process(folder, "profile model.rvm --shape x=7,4").stdout
    assert in_this_process(folder, "profile model.rvm --format csv").stdout.startswith("Argument Shapes,Count,")
    assert not relaxvm(folder, "profile model.rvm --inputs x.npz --threads 3 --format json -o report.json").stdout
    assert Report.from_json((folder / "report.json").read_text()).configuration["Number of threads"] == 3


def test_bench(folder):
    output = relaxvm(folder, "bench model.rvm --repeat 9").stdout
    assert "(9 repeats)" in output
    assert "calls/s" in output


def test_inspect(folder):
    description = json.loads(in_this_process(folder, "inspect model.onnx --shape x=2,4 --json").stdout)
    assert description["calls"] == [{"name": "fused_matmul_relu", "backend": "llvm", "nodes": ["product", "file"]}]
    assert description["inputs"] == [{"name": "x", "dtype": "float32", "shape": [2, 4]}]
    assert "main(x: float32[n, 4]) -> (file: float32[n, 4])" in relaxvm(folder, "inspect model.rvm").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run absent.onnx", "cannot read 'absent.onnx'"),
        ("run model.rvm", "input 'x' is missing"),
        ("run model.rvm --inputs wide.npz", "input 'x' has shape [3, 5], but the model needs [n, 4]"),
        ("run model.rvm --inputs model.onnx", "is not a whole .npz file"),
        ("run model.rvm --inputs pickled.npz", "cannot read the arrays in 'pickled.npz'"),
        ("run model.rvm --inputs x.npz -o nowhere/y.npz", "cannot write 'nowhere/y.npz'"),
        ("profile model.rvm --shape x=1x4", "cannot read --shape"),
        ("bench model.rvm --target llvm", "--target does not apply"),
        ("compile model.onnx -o other.rvm --threads 0", "threads must be an integer of at least 1"),
        ("compile model.onnx -o model.onnx", "would overwrite the model"),
    ],
)
def test_an_error_is_one_line_and_status_2(folder, arguments, message, monkeypatch):
    monkeypatch.chdir(folder)
    assert_is_refused(command(*arguments.split()), message)


def test_a_process_that_fails_prints_nothing_else_as_it_ends(folder):
    assert_is_refused(relaxvm(folder, "run short.rvm --inputs x.npz", status=2), "'short.rvm' is truncated")


def test_a_profile_from_windows_is_shown_in_any_locale(folder, monkeypatch):
    text = json.dumps({"calls": [{"Name": {"string": "modèle"}}]}, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    for encoding in ("utf-8-sig", "utf-16"):
        (folder / "SAVED.JSON").write_bytes(text.encode(encoding))
        assert relaxvm(folder, "profile SAVED.JSON --format csv").stdout == "Name\nmod\\xe8le\n"
