"""Operators, in the forms that ONNX's node tests leave out."""

import itertools

import numpy as np
import pytest

import relaxvm
from tests.support import assert_close, both_devices, checked, normal, onnx_model, run


def test_softmax_before_opset_13_flattens_the_trailing_axes():
    checked(onnx_model("(float[2, 3, 4] x) => (float[2, 3, 4] y) { y = Softmax(x) }", 11), normal(2, 3, 4))


@both_devices
@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "int32", "uint32", "float64"])
@pytest.mark.sampled
def test_arg_max_and_min_break_ties_and_rank_extremes_as_numpy_does(dtype, target):
    if "float" in dtype:
        values = [-np.inf, -2, -1e-7, -0.0, 0.0, 1e-7, 2, np.inf, np.nan, -np.nan]
    else:
        values = [np.iinfo(dtype).min, np.iinfo(dtype).min + 1, 0, 1, np.iinfo(dtype).max - 1, np.iinfo(dtype).max]
    x = np.array(list(itertools.product(values, repeat=3)), dtype)
    name = {"float32": "float", "float64": "double"}.get(dtype, dtype)
    text = f"""({name}[n, 3] x) => (a, b, c, d) {{ a = ArgMax<axis=1, keepdims=0>(x)  b = ArgMin<axis=1, keepdims=0>(x)
        c = ArgMax<axis=1, keepdims=0, select_last_index=1>(x)  d = ArgMin<axis=0, keepdims=0>(x) }}"""
    expected = [x.argmax(1), x.argmin(1), 2 - x[:, ::-1].argmax(1), x.argmin(0)]
    assert_close(run(relaxvm.compile(onnx_model(text), target), x), expected)


@both_devices
def test_reshape_with_a_run_time_shape_inside_a_loop(target):
    text = """(int64 trips, int64[k, 2] shapes, float[a, b] x) => (float[c, d] y, float[e] sums) {
        y, sums = Loop(trips, yes, x) <body = step (int64 i, bool go, float[p, q] state)
                => (bool on, float[r, s] new, float sum) {
            on = Identity(go)  shape = Gather(shapes, i)  shaped = Reshape(state, shape)  new = Transpose(shaped)
            row = Gather(new, zero)  sum = ReduceSum<keepdims=0>(row) }> }"""
    model, shapes = onnx_model(text, yes=True, zero=0), np.int64([[4, -1], [0, 4], [2, 6], [12, 1]])
    for trips in (0, 1, 4):
        checked(model, np.array(trips), shapes, normal(2, 6), target=target)


@both_devices
def test_zero_size_tensors_pass_through_a_network(target):
    text = """(float[n, 3, 5, 5] x) => (float[n, 4, 3, 3] y, float[1, 4, 3, 3] total) {
        c = Conv(x, w) y = Softmax<axis=1>(c) total = ReduceSum(y, zero) }"""
    executable = relaxvm.compile(onnx_model(text, w=normal(4, 3, 3, 3), zero=[0]), target)
    expected = [np.zeros((0, 4, 3, 3), np.float32), np.zeros((1, 4, 3, 3), np.float32)]
    assert_close(run(executable, normal(0, 3, 5, 5)), expected)


@both_devices
def test_nested_loops_that_grow_their_state_and_stop_early(target):
    text = """(int64 n, float[k] x) => (float[m] y, float[a, b] z) {
        y, z = Loop(n, , x) <body = outer (int64 i, bool go, float[p] s) => (bool on, float[q] longer, float[b] sums) {
            on = Less(i, two)
            longer, sums = Loop(two, , s) <body = inner (int64 j, bool c, float[r] t)
                    => (bool d, float[u] w, float sum) {
                d = Identity(c)  w = Concat<axis=0>(t, x)  sum = ReduceSum<keepdims=0>(w) }> }> }"""
    for trips in (1, 9):
        checked(onnx_model(text, two=2), np.array(trips), normal(3), target=target)


@pytest.mark.parametrize(
    ("body", "size", "message"),
    [
        ("y = ArgMax(x)", 0, r"axis 0 of \[0\] is empty"),
        ("y, z = Split(x)", 5, r"cannot split an axis of size 5 into \[2, 2\]"),
        ("y = Reshape(x, pairs)", 7, r"cannot reshape \[7\] to \[3, 2\]; the inputs' dimension 'n' is 7"),
        ("s = Size(x)  y = Range(s, s, s)", 0, "the step cannot be zero"),
        ("s = Shape(x)  c = Cast<to=6>(s)  y = Mul(c, large)", 5, "the size 5368709120 overflows int32"),
    ],
)
def test_sizes_that_fail_only_at_run_time_are_explained(body, size, message):
    model = onnx_model(f"(float[n] x) => (y) {{ {body} }}", pairs=[-1, 2], large=np.int32(2**30))
    with pytest.raises(relaxvm.Error, match=rf"node 'y' .*{message}"):
        run(relaxvm.compile(model), normal(size))


def test_axes_may_come_at_run_time():
    model = onnx_model("(float[2, 3, 4] x, int64[2] axes) => (y) { y = ReduceSum<keepdims=0>(x, axes) }")
    executable = relaxvm.compile(model)
    for axes in [(0, 1), (-1, 0), (2, 1)]:
        assert_close(run(executable, normal(2, 3, 4), np.int64(axes)), [normal(2, 3, 4).sum(axes)])
    with pytest.raises(relaxvm.Error, match=r"node 'y' .*the axes \[1, 1\] repeat"):
        run(executable, normal(2, 3, 4), np.int64([1, 1]))


def test_one_dimensional_convolutions_that_share_an_input():
    """Their transposes are their own inverses, so the layout pass could move them to and fro for ever."""
    text = """(float[n, 4, t] x) => (y) { a = Conv<pads=[1, 1]>(x, w)  s = Add(a, x)  t = Transpose<perm=[0, 2, 1]>(s)
        u = Softmax(t)  v = Transpose<perm=[0, 2, 1]>(u)  b = Conv<pads=[1, 1]>(v, w)  m = Mul(b, x)  y = Add(m, s) }"""
    checked(onnx_model(text, w=normal(4, 4, 3)), normal(2, 4, 7))
