"""`compile(cache=…)` and `compile(outputs=…)`."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType

import numpy as np
import onnx
import pytest

import relaxvm
from relaxvm import Error, cache, limits
from relaxvm.frontend import hashing
from relaxvm.frontend.onnx.model_file import read_model
from tests.support import assert_close, in_a_new_process, module_of, normal, onnx_model, run

X, W = normal(3, 32), normal(32, 32, seed=1)
TEXT = "(float[n, 32] x) => (float[n, 32] y) { p = MatMul(x, w)  y = Relu(p) }"
MODEL = onnx_model(TEXT, w=W)
DAMAGES = [
    lambda data: data[:-9],
    lambda data: data[:-1] + b"?",
    lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:],
    lambda data: b"",
]


def is_built(model, folder, *args, **options):
    steps = []
    relaxvm.compile(model, *args, cache=folder, progress=lambda *step: steps.append(step), **options)
    return bool(steps)


def test_a_second_build_comes_from_a_private_folder_however_the_model_is_given(tmp_path):
    folder = tmp_path / "new" / "cache"
    onnx.save(MODEL, tmp_path / "model.onnx")
    sources = MODEL, MODEL, tmp_path / "model.onnx", MODEL.SerializeToString()
    assert [is_built(source, folder) for source in sources] == [True, False, False, False]
    assert_close(run(relaxvm.compile(MODEL, cache=folder), X), [np.maximum(X @ W, 0)])
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())] == [0o700, 0o600]


def test_whatever_changes_the_code_changes_the_key(tmp_path, monkeypatch):
    changes = [
        *({}, {"shapes": {"x": (3, 32)}}, {"shapes": MappingProxyType({"x": (4, 32)})}, {"dtype": "float16"}),
        *({"winograd": False}, {"threads": 5}, {"outputs": ["p"]}, {"int8_activations": True}),
        *(
            {"configs": {"p": {"rows": 2}}},
            {"offload": ["onnxruntime"]},
            {"state": {"x": "y"}, "shapes": {"x": (3, 32)}},
        ),
        {"target": "llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-n1 -mattr=-dotprod"},
    ]
    assert [options for options in changes if not is_built(MODEL, tmp_path, **options)] == []
    assert not is_built(MODEL, tmp_path, shapes={"x": (4, 32)})
    assert is_built(onnx_model(TEXT, w=W + 1), tmp_path)
    assert is_built(MODEL, tmp_path, dump=tmp_path / "dump")
    monkeypatch.setattr(cache, "_own_code", lambda: "another release")
    assert is_built(MODEL, tmp_path)


def test_every_byte_counts_however_many_cores_hash_it(monkeypatch):
    monkeypatch.setattr(hashing, "_PIECE", 4)
    data = bytes(range(200))
    variants = [[data], [data, b""], [b"", data], [data[:100], data[100:]], [data[4:] + data[:4]], [data + b"\0"]]
    variants += [[data[:at] + b"\xff" + data[at + 1 :]] for at in (0, 99, 199)]
    assert len({*map(hashing.hash_buffers, variants)}) == len(variants)
    shared = hashing.hash_buffers([data])
    monkeypatch.setattr(limits, "usable_cores", lambda: 1)
    assert hashing.hash_buffers([np.frombuffer(data, np.uint8)]) == shared


def test_a_model_is_read_without_its_weights_and_with_all_else():
    model = onnx_model(TEXT, w=W, small=X)
    model.graph.initializer.append(onnx.helper.make_tensor("listed", onnx.TensorProto.FLOAT, W.shape, W.ravel()))
    model.graph.doc_string = model.doc_string = "long " * 1000
    data = model.SerializeToString()
    model.graph.initializer[0].raw_data = b""
    model.graph.initializer[2].ClearField("float_data")
    assert read_model(data, needs_weights=False)[0] == model
    for damaged in (data[:-1], data[: len(data) // 2], data + b"\xff" * 20, b"\0" + data):
        with pytest.raises(Error, match="is not an ONNX model"):
            read_model(damaged, needs_weights=False)


def test_a_start_from_the_cache_imports_neither_onnx_nor_a_template(tmp_path):
    onnx.save(MODEL, tmp_path / "model.onnx")
    relaxvm.onnxruntime.InferenceSession(tmp_path / "model.onnx")
    code = "import sys, relaxvm.onnxruntime as ort\nort.InferenceSession(sys.argv[1])\nprint(*sys.modules)"
    modules = in_a_new_process("-c", code, tmp_path / "model.onnx").stdout.split()
    assert "relaxvm.codegen.cpu.target" in modules
    slow = "onnx", "ml_dtypes", "relaxvm.codegen.cpu.templates", "relaxvm.codegen.cpu.llvm", "relaxvm.vm.host.compiler"
    assert [name for name in slow if name in modules] == []


def test_external_data_is_part_of_the_key(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(onnx_model(TEXT, w=W), path, save_as_external_data=True, location="data")
    assert [is_built(path, tmp_path / "cache") for _ in range(2)] == [True, False]
    (tmp_path / "data").write_bytes((-W).tobytes())
    assert_close(run(relaxvm.compile(path, cache=tmp_path / "cache"), X), [np.maximum(X @ -W, 0)])


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_description_is_read_again_and_another_models_is_not_used(damage, tmp_path):
    def inputs_of(model):
        return relaxvm.onnxruntime.InferenceSession(model.SerializeToString(), cache=tmp_path).get_inputs()

    expected = inputs_of(MODEL)
    (entry,) = tmp_path.glob("*.gz")
    entry.write_bytes(damage(entry.read_bytes()))
    assert inputs_of(MODEL) == inputs_of(MODEL) == expected
    assert inputs_of(onnx_model(TEXT.replace("[n,", "[m,"), w=W))[0].shape == ["m", 32]


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_rebuilt(damage, tmp_path):
    relaxvm.compile(MODEL, cache=tmp_path)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [is_built(MODEL, tmp_path) for _ in range(2)] == [True, False]


def test_the_least_recently_used_entries_go_and_other_files_stay(tmp_path, monkeypatch):
    models = [onnx_model(TEXT, w=W + number) for number in range(3)]
    (tmp_path / "mine.rvm").write_bytes(bytes(1 << 20))
    for model in models[:2]:
        relaxvm.compile(model, cache=tmp_path)
    entries = list(tmp_path.glob("????????*.rvm"))
    (abandoned := tmp_path / f".{'0' * 16}.partial").touch()
    for path in (*entries, abandoned):
        os.utime(path, (1, 1))
    monkeypatch.setenv("RELAXVM_CACHE_GB", str(2.5 * entries[0].stat().st_size / 1e9))
    assert [is_built(models[number], tmp_path) for number in (0, 2, 0, 1)] == [False, True, False, True]
    assert ((tmp_path / "mine.rvm").exists(), abandoned.exists(), len([*tmp_path.iterdir()])) == (True, False, 3)


def test_a_bad_folder_is_refused_and_a_full_one_only_costs_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.warns(RuntimeWarning, match="the executable is not cached"):
        assert is_built(MODEL, tmp_path / "file" / "cache")
    with pytest.raises(Error, match="expected a file's path, but got int"):
        relaxvm.compile(MODEL, cache=3)
    with pytest.raises(Error, match="cache= applies to ONNX models"):
        relaxvm.compile(module_of(abs, X), cache=tmp_path)
    tmp_path.chmod(0o777)
    with pytest.raises(Error, match="other users can write to the cache"):
        relaxvm.compile(MODEL, cache=tmp_path)
    monkeypatch.setenv("RELAXVM_CACHE_GB", "8 GB")
    with pytest.raises(Error, match="RELAXVM_CACHE_GB must be a number"):
        relaxvm.compile(MODEL, cache=tmp_path)


@pytest.mark.slow
def test_four_processes_that_start_at_once_all_succeed(tmp_path):
    onnx.save(MODEL, tmp_path / "model.onnx")
    code = "import sys, relaxvm.onnxruntime as ort\n"
    code += "print(ort.InferenceSession(sys.argv[1]).run(None, {'x': [[1] * 32]})[0].sum())"

    def start(_):
        return in_a_new_process(
            "-W", "error", "-c", code, tmp_path / "model.onnx", RELAXVM_CACHE=str(tmp_path / "cache")
        )

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(start, range(4)))
    assert [result.stderr for result in results] == [""] * 4
    assert [float(result.stdout) for result in results] == pytest.approx([np.maximum(W.sum(0), 0).sum()] * 4, rel=1e-5)
    assert sorted(path.suffix for path in (tmp_path / "cache").iterdir()) == [".gz", ".rvm"]


def test_outputs_may_be_inner_tensors_and_what_follows_them_is_dropped():
    text = """(float[n, 32] x, bool c) => (float[n, 32] y, z) {
        p = MatMul(x, w)
        y = If(c) <then_branch = a () => (r) { r = Relu(p) }, else_branch = b () => (s) { s = Neg(p) }>
        z = NoSuchOperator(y)
    }"""
    model = onnx_model(text, w=W)
    executable = relaxvm.compile(model, outputs=["y", "p", "x"])
    assert [spec.name for spec in executable.outputs] == ["y", "p", "x"]
    assert_close(run(executable, X, np.array(False)), [-X @ W, X @ W, X])
    assert_close(run(relaxvm.compile(model, outputs=["y"]), X, np.array(False)), [-X @ W])
    assert len(model.graph.node) == 3
    for outputs, message in [(["r"], "cannot make 'r' an output"), ("p", "must be a list"), ([], "must be a list")]:
        with pytest.raises(Error, match=message):
            relaxvm.compile(model, outputs=outputs)
