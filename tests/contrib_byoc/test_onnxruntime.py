import sys

import numpy as np
import onnx
import pytest

import relaxvm
from relaxvm import Error, VirtualMachine
from relaxvm.frontend.onnx import importer
from relaxvm.frontend.onnx.definitions import definition
from tests.support import (
    BothModes,
    assert_close,
    both_devices,
    checked,
    in_a_new_process,
    kernel_names,
    normal,
    onnx_model,
    onnx_runtime,
    run,
    saved_and_loaded,
)

OFFLOAD = ["onnxruntime"]


@pytest.fixture(autouse=True)
def without_our_microsoft_operators(monkeypatch):
    """Simple operators then stand in for those that only ONNX Runtime has."""

    def find(node, opsets):
        return None if node.domain == "com.microsoft" else definition(node, opsets)

    monkeypatch.setattr(importer, "definition", find)


def model_of(text, **initializers):
    model = onnx_model(text, **initializers)
    model.opset_import.extend(onnx.helper.make_opsetid(*pair) for pair in [("com.microsoft", 1), ("acme", 1)])
    return model


def sandwich():
    text = """(float[n, 8] x) => (float[n, 8] y) {
        p = MatMul(x, w)  g = com.microsoft.BiasGelu(p, b)  q = MatMul(g, w)  y = Relu(q) }"""
    return model_of(text, w=normal(8, 8), b=normal(8))


@both_devices
def test_it_takes_only_what_we_cannot_compile_and_shows_in_the_profile(target, tmp_path):
    executable = saved_and_loaded(sandwich(), tmp_path, target, offload=OFFLOAD)
    assert kernel_names(executable) == ["matmul", "biasgelu_onnxruntime", "fused_matmul_relu"]
    assert executable.outputs[0].shape == ("n", 8)
    for rows in (3, 40):
        assert_close(run(executable, normal(rows, 8)), onnx_runtime(sandwich(), normal(rows, 8)), atol=1e-4)
    rows = VirtualMachine(executable).profile("main", normal(3, 8), repeat=2).calls
    (row,) = (row for row in rows if row["Name"] == "biasgelu_onnxruntime")
    assert (row["Device"], row["Nodes"], row["Argument Shapes"]) == ("cpu0", "g", "float32[3, 8], float32[3, 8]")


def test_it_is_never_used_unless_asked_for():
    with pytest.raises(Error, match=r"com\.microsoft\.BiasGelu: 'g'\n.*onnx_op.*\n.*offloading to 'onnxruntime'"):
        relaxvm.compile(sandwich())
    assert not relaxvm.compile(onnx_model("(float[2] x) => (y) { y = Relu(x) }"), offload=OFFLOAD).program.offloads


STRINGS = onnx.helper.make_tensor("words", onnx.TensorProto.STRING, [3], [b"1.5", b"2", b"-4"])
CASES = {
    "a size that depends on data": "{ f = Reshape(x, flat)  u, i, c = com.microsoft.Unique(f)  y = Add(u, u) }",
    "several results": """{ f = Reshape(x, flat)  u, i, c = com.microsoft.Unique(f)  g = Cast<to=1>(c)
        y = Mul(u, g) }""",
    "strings in between": "{ i = Cast<to=7>(x)  s = Cast<to=8>(i)  t = Identity(s)  y = Cast<to=1>(t) }",
    "a sequence of strings": """{ s = SplitToSequence(words)  a = SequenceAt(s, first)  f = Cast<to=1>(a)
        y = Add(x, f) }""",
    "a constant of a type that we lack": "{ f = Cast<to=1>(words)  y = Add(x, f) }",
    "inside a branch": """{ m = ReduceMax<keepdims=0>(x)  c = Greater(m, half)  y = If(c) <
        then_branch = t () => (float[n, 3] a) { a = com.microsoft.Gelu(x) },
        else_branch = e () => (float[n, 3] b) { b = Neg(x) }> }""",
    "a graph that captures values": """{ k = Exp(x)  m = ReduceMax<keepdims=0>(x)  c = Greater(m, half)  s = If(c) <
        then_branch = t () => (string[n, 3] a) { a = Cast<to=8>(k) },
        else_branch = e () => (string[n, 3] b) { b = Cast<to=8>(x) }>  y = Cast<to=1>(s) }""",
    "a rank that inference cannot tell": "{ s = com.microsoft.ExpandDims(x, axis)  y = Abs(s) }",
}


@pytest.mark.parametrize("name", CASES)
def test_awkward_nodes(name):
    constants = {"flat": [-1], "first": 0, "half": np.float32(0.5)}
    model = model_of(f"(float[n, 3] x, int32 axis) => (y) {CASES[name]}", **constants)
    model.graph.initializer.append(STRINGS)
    for rows in (2, 5):
        assert checked(model, normal(rows, 3), np.array(1, np.int32), offload=OFFLOAD).program.offloads


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "y = acme.Magic(x)",
            r"node 'y' \(Magic\): the operator is not supported; nor can ONNX Runtime run it: .*Magic",
        ),
        ("y = MatMul(x, x)", r"node 'y' .*cannot multiply matrices of shapes \[2, 3\] and \[2, 3\]; nor can"),
        ("y = Cast<to=8>(x)", "'y' is of a type that is not supported"),
    ],
)
def test_what_neither_can_run_is_explained(body, message):
    with pytest.raises(Error, match=message):
        relaxvm.compile(model_of(f"(float[2, 3] x) => (y) {{ {body} }}"), offload=OFFLOAD)


def test_its_errors_name_the_node_and_leave_the_vm_usable():
    model = model_of("(float[n] x) => (y) { y = com.microsoft.BiasGelu(x, b) }", b=np.float32([8, 8, 8]))
    main = VirtualMachine(relaxvm.compile(model, offload=OFFLOAD))["main"]
    with pytest.raises(Error, match=r"node 'y' \(BiasGelu\), on onnxruntime: "):
        main([1, 2])
    assert main([1, 4, 2]).tolist() == [9, 12, 10]


def test_a_result_that_breaks_its_promise_never_reaches_a_kernel():
    model = model_of("(float[n, 3] x, int32 axis) => (y) { s = com.microsoft.ExpandDims(x, axis)  y = Neg(s) }")
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("s", onnx.TensorProto.FLOAT, ["a", "b"]))
    with pytest.raises(Error, match=r"node 's' .*is float32\[1, 1, 3\], but was expected to be float32\[\?, \?\]"):
        run(relaxvm.compile(model, offload=OFFLOAD), normal(1, 3), np.int32(0))


def test_a_saved_file_needs_onnx_runtime_but_not_onnx(tmp_path, monkeypatch):
    executable = saved_and_loaded(sandwich(), tmp_path, offload=OFFLOAD)
    script = (
        "import sys, relaxvm; relaxvm.VirtualMachine(relaxvm.load(sys.argv[1]))['main']([[1] * 8]); print(*sys.modules)"
    )
    modules = in_a_new_process("-c", script, tmp_path / "model.rvm").stdout.split()
    assert {"onnxruntime", "onnx", "relaxvm.ir"} & {*modules} == {"onnxruntime"}
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    for attempt in (lambda: VirtualMachine(executable), lambda: relaxvm.compile(sandwich(), offload=OFFLOAD)):
        with pytest.raises(Error, match="install relaxvm's extra onnxruntime"):
            attempt()


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (np.array(["a"] * 4, object), "a result is of type object, which is not supported"),
        ([1, 2, 3, 4], "a result is of type list"),
        (np.zeros(4), r"its result is float64\[4\], but was expected to be int32\[4\]"),
        (np.zeros((2, 2), np.int32), r"its result is int32\[2, 2\]"),
    ],
)
def test_a_result_of_the_wrong_kind_is_refused_in_both_modes(result, message, monkeypatch):
    model = onnx_model("(float[4] x) => (int32[4] y) { y = com.microsoft.MurmurHash3<positive=0>(x) }")
    model.opset_import.add(domain="com.microsoft", version=1)
    vm = BothModes(relaxvm.compile(model, offload=OFFLOAD))
    monkeypatch.setattr("relaxvm.contrib_byoc.onnxruntime.runtime.Runtime.evaluate", lambda *_: [result])
    with pytest.raises(relaxvm.Error, match=f"node 'y'.*{message}"):
        vm.run({"x": np.zeros(4, np.float32)})
