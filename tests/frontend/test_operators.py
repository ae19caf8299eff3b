"""ONNX's own node tests: every supported operator passes some, and none gives a wrong result."""

import copy
import functools
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

import relaxvm
from relaxvm.frontend.importer import OLDEST_OPSET
from relaxvm.frontend.registry import OPERATORS
from tests.support import assert_close, both_devices, checked, normal, onnx_model, run

# It counts the cells that overhang the padding. ONNX Runtime, PyTorch and ONNX's other tests do not.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
# Inputs that fix a result's rank or layout, which real models give as constants.
CONSTANT_INPUTS = {"axes", "axis", "steps"}
SHARES = 4


def as_array(item):
    return onnx.numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else item


@functools.cache
def node_tests():
    with warnings.catch_warnings(action="ignore"):
        return load_model_tests(kind="node")


@both_devices
@pytest.mark.parametrize("share", range(SHARES))
def test_node_tests_pass_or_are_refused(share, target):
    ours = {*sorted(OPERATORS)[share::SHARES]}
    passed, wrong = set(), []
    for case in copy.deepcopy([case for case in node_tests() if case.model.graph.node[-1].op_type in ours]):
        op_types = {node.op_type for node in case.model.graph.node}
        if "expanded" in case.name or case.name == DISPUTED or not op_types <= OPERATORS.keys():
            continue
        given, expected = ([as_array(item) for item in part] for part in case.data_sets[0])
        inputs = {info.name: array for info, array in zip(case.model.graph.input, given, strict=True)}
        for name in inputs.keys() & CONSTANT_INPUTS:
            case.model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(inputs.pop(name)), name))
        case.model.opset_import[0].version = max(case.model.opset_import[0].version, OLDEST_OPSET)
        try:
            executable = relaxvm.compile(case.model, target)
        except relaxvm.Error as error:
            assert "NVRTC" not in str(error)
            continue
        try:
            assert_close(run(executable, *inputs.values()), expected, case.rtol, case.atol)
            passed |= op_types
        except AssertionError:
            wrong.append(case.name)
    assert not wrong
    assert passed >= ours


def test_the_manual_lists_the_supported_operators():
    page = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text(encoding="utf-8")
    assert re.findall(r"\w+", page.split("## Operators")[1].split("##")[0]) == sorted(OPERATORS)


def test_softmax_before_opset_13_flattens_the_trailing_axes():
    checked(onnx_model("(float[2, 3, 4] x) => (float[2, 3, 4] y) { y = Softmax(x) }", 11), normal(2, 3, 4))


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
        ("y = Squeeze(x)", 1, "would change the result's rank"),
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
