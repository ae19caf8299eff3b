"""Axes with one name must agree only where they meet in an operator."""

import numpy as np
import pytest

import relaxvm
from relaxvm import Error
from relaxvm.frontend.onnx.importer import import_model
from relaxvm.frontend.registry import OPERATORS
from tests.support import assert_close, both_devices, checked, normal, onnx_model, onnx_runtime, run, saved_and_loaded

CONSTANTS = {"last": np.int64([-1]), "end": np.int64([2**62]), "zero": np.int64([0]), "two": np.int64([2])}


def model_of(text):
    return onnx_model(
        text, **CONSTANTS, one=np.int64([1]), first=np.int64(0), three=np.int64(3), filters=normal(2, 1, 3, 3)
    )


@pytest.mark.parametrize("name", ["dyn", "?", "None", "-1"])
def test_axes_that_never_meet_may_differ(name):
    model = model_of("""(float[d, 1, d, d] image, float[d, 2] a, float[d, 2] b) => (y, z, both) {
        y = Conv<strides=[2, 2]>(image, filters)  both = Concat<axis=0>(a, b)
        end_a = Slice(a, last, end, zero)  end_b = Slice(b, last, end, zero)  z = Add(end_a, end_b) }""")
    for dim in (dim for info in model.graph.input for dim in info.type.tensor_type.shape.dim if dim.dim_param):
        dim.dim_param = name
    executable = checked(model, normal(2, 1, 5, 8), normal(3, 2), normal(4, 2))
    if name == "dyn":
        assert [spec.shape for spec in executable.inputs] == [("dyn", 1, "dyn", "dyn"), ("dyn", 2), ("dyn", 2)]


MEETINGS = {
    "broadcast": "y = Add(a, b)",
    "one at a time": "t = Transpose(b)  p = MatMul(a, t)  q = MatMul(p, a)  y = Mul(q, b)",
    "flattened": "p = Reshape(a, last)  q = Reshape(b, last)  y = Add(p, q)",
    "strided": "p = Slice(a, zero, end, zero, two)  q = Slice(b, zero, end, zero, two)  y = Add(p, q)",
    "as a loop's state": """y = Loop(three, "", a) <body = g (int64 i, bool go, float[] s) => (bool go, float[] r) {
        r = Add(s, b) }>""",
    "in both branches": """y = If(c) <then_branch = t () => (float[] p) { p = Add(a, b) },
        else_branch = e () => (float[] q) { q = Mul(a, b) }>""",
}


@pytest.mark.parametrize("name", MEETINGS)
def test_axes_that_meet_get_one_symbol(name):
    module = import_model(model_of(f"(float[n, m] a, float[n, m] b, bool c) => (y) {{ {MEETINGS[name]} }}"), {})
    a, b, _ = module.functions["main"].body.params
    assert a.shape == b.shape


def test_a_decoders_caches_meet_through_its_mask_but_a_sliced_table_may_be_longer():
    model = model_of("""(float[t] x, float[p] one_cache, float[p] other, float[t] table) => (y, z) {
        mask = Concat<axis=0>(one_cache, x)  keys = Concat<axis=0>(other, x)
        total = Shape(keys)  part = Slice(mask, zero, total)  y = Add(keys, part)
        length = Shape(x)  start = Slice(table, zero, length)  z = Add(x, start) }""")
    _, first, second, _ = import_model(model, {}).functions["main"].body.params
    assert first.shape == second.shape
    checked(model, normal(2), normal(3), normal(3, seed=1), normal(9))


def test_axes_that_meet_in_one_branch_must_agree_only_there():
    model = model_of("""(float[n, 2] a, float[n, 2] b, bool c) => (float[] y) {
        y = If(c) <then_branch = t () => (float[] p) { p = Add(a, b) },
                   else_branch = e () => (float[] q) { q = Neg(a) }> }""")
    assert "broadcast" not in str(import_model(model, {}))
    executable = checked(model, normal(3, 2), normal(4, 2), np.array(False))
    args = normal(3, 2), normal(3, 2, seed=1), np.array(True)
    assert_close(run(executable, *args), onnx_runtime(model, *args))
    with pytest.raises(Error, match=r"disagree on the dimension 'n'.*shapes="):
        run(executable, normal(3, 2), normal(4, 2), np.array(True))


@pytest.mark.parametrize(
    "body",
    [
        "y = com.example.Strict(a, b)",
        "y = If(c) <then_branch = t () => (p) { p = com.example.Strict(a, b) }, else_branch = e () => (a) {}>",
    ],
)
def test_names_are_trusted_where_a_converter_needs_equal_sizes(body, monkeypatch):
    def strict(a, b):
        if a.shape != b.shape:
            raise Error("the shapes differ")
        return a - b

    monkeypatch.setitem(OPERATORS, "com.example.Strict", {1: strict})
    executable = relaxvm.compile(model_of(f"(float[n] a, float[n] b, bool c) => (y) {{ {body} }}"))
    assert_close(run(executable, np.float32([3, 5]), np.float32([1, 1]), np.array(True)), [np.float32([2, 4])])


@both_devices
def test_a_size_of_one_is_broadcast_where_same_named_axes_meet(target, tmp_path):
    model = model_of("""(float[n, t] mask, float[n, t, 2] x, float[n, 2] style) => (float[] y) {
        s = Softmax(style)  u = Unsqueeze(s, one)  m = Unsqueeze(mask, last)  a = Mul(m, x)  b = Add(a, u)
        y = ReduceMax<axes=[1]>(b) }""")
    assert "broadcast" not in str(import_model(model, {}))
    executable = saved_and_loaded(model, tmp_path, target)
    for shapes in ([(1, 4), (3, 4, 2), (1, 2)], [(3, 1), (1, 4, 2), (3, 2)], [(1, 1), (0, 4, 2), (1, 2)]):
        args = [normal(*shape) for shape in shapes]
        assert_close(run(executable, *args), onnx_runtime(model, *args))
    with pytest.raises(Error, match="'style' has shape"):
        run(executable, normal(1, 4), normal(3, 4, 2), normal(1))


@pytest.mark.parametrize(
    "use",
    [
        "z = Neg(b)",
        "z = ReduceSum(b)",
        "z = Size(b)",
        "t = Transpose(b)  z = MatMul(t, b)",
        "s = Softmax<axis=0>(b)  z = Add(a, s)",
        "c = CumSum(b, first)  z = Add(a, c)",
        "r = Reshape(b, last)  z = ReduceSum(r)",
    ],
)
def test_a_size_of_one_is_not_repeated_where_that_would_show(use):
    model = model_of(f"(float[n, 2] a, float[n, 2] b) => (y, z) {{ y = Add(a, b)  {use} }}")
    executable = checked(model, normal(1, 2), normal(3, 2))
    with pytest.raises(Error, match=r"disagree on the dimension 'n'.*shapes="):
        run(executable, normal(3, 2), normal(1, 2))


def test_axes_that_meet_must_agree_unless_one_is_renamed():
    model = model_of(f"(float[n, m] a, float[n, m] b) => (float[] y) {{ {MEETINGS['strided']} }}")
    with pytest.raises(Error, match=r"disagree on the dimension 'n': it is 4 in 'a'.* but 3 in 'b'.*shapes="):
        run(relaxvm.compile(model), normal(4, 2), normal(3, 2))
    executable = checked(model, normal(4, 2), normal(3, 2), shapes={"b": ("rows", "m")})
    assert [spec.shape for spec in executable.inputs] == [("n", "m"), ("rows", "m")]


def test_axes_with_one_name_can_be_pinned_apart():
    model = model_of("(float[d, d] a, float[d] b) => (y, z) { y = Neg(a)  z = Neg(b) }")
    for shape in ((2, 3), ("h", "w"), (2, "d")):
        assert [spec.shape for spec in relaxvm.compile(model, shapes={"a": shape}).inputs] == [shape, ("d",)]
