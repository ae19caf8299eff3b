"""Operators and functions of a user's own."""

import importlib
import sys

import numpy as np
import onnx
import pytest

import relaxvm
from relaxvm import Error, VirtualMachine, ir
from relaxvm.contrib_byoc.packed import runtime
from relaxvm.frontend import registry
from tests.support import (
    BothModes,
    assert_close,
    both_devices,
    in_a_new_process,
    module_of,
    normal,
    run,
    saved_and_loaded,
)


@pytest.fixture(autouse=True)
def nothing_stays_registered(monkeypatch):
    monkeypatch.setattr(runtime, "_FUNCTIONS", {})
    yield
    registry.USER_OPERATORS.clear()


@pytest.fixture
def example():
    sys.modules.pop("examples.custom_operators", None)
    return onnx.parser.parse_model(importlib.import_module("examples.custom_operators").MODEL)


def model_of(node):
    heading = '<ir_version: 10, opset_import: ["" : 17, "mine" : 2]>'
    return onnx.parser.parse_model(f"{heading} g (float[n] x) => (float[n] y) {{ y = {node} }}")


def sorted_steps(x):
    return np.sort(np.maximum(x - np.roll(x, -2, 1), 0))


@both_devices
def test_the_example_works_saved_and_loaded_and_has_rows_in_the_profile(example, target, tmp_path):
    executable = saved_and_loaded(example, tmp_path, target)
    for x in (normal(3, 50), normal(2, 1), normal(0, 4)):
        assert_close(run(executable, x), [sorted_steps(x)])
    rows = {call["Nodes"]: call["Name"] for call in VirtualMachine(executable).profile("main", normal(3, 50)).calls}
    assert rows["differences, positive"] == "fused_reindex_subtract_relu"
    assert "example_sort_packed" in VirtualMachine(executable).profile("main", x).table()


def test_a_saved_executable_names_the_function_that_is_missing(example, tmp_path):
    vm = BothModes(saved_and_loaded(example, tmp_path))
    runtime._FUNCTIONS.clear()
    with pytest.raises(Error, match=r"node 'y' \(Sorted\).*the function 'example\.sort' is not registered"):
        vm.run({"x": normal(2, 3)})


def test_a_functions_result_is_checked(example):
    vm = BothModes(relaxvm.compile(example))
    for function, message in [
        (lambda x: x.astype(np.float64), r"its result is float64\[2, 3\], but was expected to be float32\[2, 3\]"),
        (lambda x: x[0], r"its result is float32\[3\], but was expected to be float32\[2, 3\]"),
        (lambda x: None, "a result is of type NoneType"),
        (lambda x: x.astype(str), "a result is of type <U"),
        (lambda x: 1 / 0, "ZeroDivisionError"),
    ]:
        relaxvm.register_function("example.sort", function)
        with pytest.raises(Error, match=rf"node 'y' \(Sorted\).*{message}"):
            vm.run({"x": normal(2, 3)})


def test_a_function_may_keep_and_change_its_inputs_and_choose_a_size():
    kept = []

    def positives(x, scale):
        kept.append(x)
        x *= scale
        return x[x > 0]

    def body(x):
        found = ir.call_packed("positives", x, np.float32(2), dtype="float32", shape=[None])
        return found + ir.reduce_sum(x)

    relaxvm.register_function("positives", positives)
    executable, x = relaxvm.compile(module_of(body, ("float32", ["n"]))), np.float32([1, -2, 4])
    assert run(executable, x)[0].tolist() == [5, 11]
    assert [array.tolist() for array in kept] == [[2, -4, 8]] * 2


def test_the_newest_converter_for_the_opset_applies_and_comes_before_ours():
    x = np.float32([-1, 2])
    for since, factor in [(1, 10), (2, 20), (3, 30)]:
        relaxvm.onnx_op("Scale", "mine", since)(lambda x, factor=factor: x * factor)
    assert run(relaxvm.compile(model_of("mine.Scale(x)")), x)[0].tolist() == [-20, 40]
    assert run(relaxvm.compile(model_of("Relu(x)")), x)[0].tolist() == [0, 2]
    relaxvm.onnx_op("Relu")(lambda x: -x)
    assert run(relaxvm.compile(model_of("Relu(x)")), x)[0].tolist() == [1, -2]


def test_the_cache_follows_a_converter_that_changes(tmp_path):
    table = np.arange(8, dtype=np.float32)
    relaxvm.onnx_op("Add8", "mine")(lambda x: x + table)
    for step in (0, 0, 1):
        table[7] += step
        assert run(relaxvm.compile(model_of("mine.Add8(x)"), cache=tmp_path), np.zeros(8, "float32"))[0][7] == table[7]
    assert len([*tmp_path.glob("*.rvm")]) == 2


@pytest.mark.parametrize(
    ("converter", "node", "message"),
    [
        (lambda x: x.size, "mine.Op(x)", "its converter raised AttributeError"),
        (lambda x: None, "mine.Op(x)", "must return values of relaxvm.ir, but returned NoneType"),
        (lambda x: x, "mine.Op<by = 1>(x)", "unexpected keyword argument 'by'"),
        (lambda x, *, by=1: x, 'mine.Op<by = "far">(x)', "the attribute 'by' must be of type INT"),
        (lambda x, y: x, "mine.Op(x)", "missing a required argument: 'y'"),
        (lambda x: ir.compute(x.shape, lambda i: x[i + x.shape[0] + 1]), "mine.Other(x)", "relaxvm.onnx_op adds"),
    ],
)
def test_mistakes_name_the_node(converter, node, message):
    relaxvm.onnx_op("Op", domain="mine")(converter)
    with pytest.raises(Error, match=f"(?s)'y'.*{message}"):
        relaxvm.compile(model_of(node))


def test_bad_registrations_are_refused():
    for register, message in [
        (lambda: relaxvm.onnx_op(len), "takes an operator's type"),
        (lambda: relaxvm.onnx_op("Op", since=0), "since must be"),
        (lambda: relaxvm.onnx_op("Op")(3), "must be a function"),
        (lambda: relaxvm.register_function(len, len), "name must be a string"),
        (lambda: relaxvm.register_function("f", 3), "not callable"),
    ]:
        with pytest.raises(Error, match=message):
            register()


def test_a_package_brings_its_operators_through_an_entry_point(example, tmp_path):
    (folder := tmp_path / "lagging-1.0.dist-info").mkdir()
    (folder / "METADATA").write_text("Metadata-Version: 2.1\nName: lagging\nVersion: 1.0\n")
    points = "[relaxvm.operators]\nbroken = no_such_module\nlagging = examples.custom_operators\n"
    (folder / "entry_points.txt").write_text(points)
    onnx.save(example, tmp_path / "model.onnx")
    np.savez(tmp_path / "x.npz", x=(x := normal(2, 9)))
    for words in (
        ["compile", "model.onnx", "-o", "model.rvm"],
        ["run", "model.rvm", "--inputs", "x.npz", "-o", "y.npz"],
    ):
        paths = (tmp_path / word if "." in word else word for word in words)
        result = in_a_new_process("-m", "relaxvm", *paths, PYTHONPATH=str(tmp_path))
        assert result.returncode == 0, result.stderr
    assert_close([np.load(tmp_path / "y.npz")["y"]], [sorted_steps(x)])
