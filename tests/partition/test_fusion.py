import numpy as np
import pytest

import relaxvm
from relaxvm import ir
from tests.support import assert_close, kernel_names, module_of, naive, normal, onnx_model, onnx_runtime, run

X, W, V = normal(6, 6), normal(6, 6, seed=1), normal(6, 6, seed=2)


@pytest.mark.parametrize(
    ("body", "names"),
    [
        (lambda x: (y := x + 1) * ir.sigmoid(y), ["fused_add_sigmoid_multiply"]),
        (lambda x: ir.relu(x @ W + normal(6) + x), ["fused_matmul_add_add_relu"]),
        (lambda x: ir.relu(x @ W) + x @ V, ["fused_matmul_relu", "fused_matmul_add"]),
        (lambda x: (y := x @ W, ir.relu(y)), ["matmul", "relu"]),
        (lambda x: (y := x @ W) + ir.softmax(y), ["matmul", "fused_softmax_add"]),
        (lambda x: (y := ir.exp(x)) + ir.transpose(y, [1, 0]), ["exp", "add"]),
        (lambda x: x * ir.exp(ir.slice_axis(x, 0, 0, 1)), ["fused_slice_exp", "multiply"]),
        (lambda x: ir.reshape(ir.reshape(x, [36]) + 1, [4, 9]), ["add"]),
    ],
    ids=[
        "chain",
        "epilogue",
        "two anchors",
        "intermediate is an output",
        "no cycle",
        "two orders",
        "broadcast",
        "views",
    ],
)
def test_kernels(body, names):
    module = module_of(body, X)
    executable = relaxvm.compile(module)
    assert kernel_names(executable) == names
    assert_close(run(executable, X), run(naive(module), X))


def test_a_long_chain_is_cut_into_kernels_with_short_names():
    def body(x):
        for _ in range(600):
            x = ir.tanh(x) + 0.25
        return x

    executable = relaxvm.compile(module_of(body, X))
    assert max(map(len, kernel_names(executable))) < 50
    expected = X
    for _ in range(600):
        expected = np.tanh(expected) + 0.25
    assert_close(run(executable, X), [expected])


@pytest.mark.parametrize("reader", ["y = Tile(g, twice)", "y = MatMul(g, w)"])
def test_gathered_elements_are_gathered_once(reader):
    constants = {"at": np.arange(48).reshape(6, 8) % 5, "twice": np.int64([2, 1]), "w": normal(8, 40)}
    model, x = (
        onnx_model(f"(float[6, 8] x) => (y) {{ g = GatherElements(x, at)  {reader} }}", **constants),
        normal(6, 8),
    )
    executable = relaxvm.compile(model)
    assert kernel_names(executable)[0] == "gather_elements"
    assert_close(run(executable, x), onnx_runtime(model, x))


def test_a_product_does_not_divide_to_read_a_tiled_dynamic_axis():
    text = "(float[2, 3, n] x) => (y) { t = Tile(x, thrice)  u = Transpose<perm=[0, 2, 1]>(t)  y = MatMul(t, u) }"
    model, x = onnx_model(text, thrice=np.int64([1, 1, 3])), normal(2, 3, 50)
    executable = relaxvm.compile(model)
    assert kernel_names(executable) == ["broadcast", "matmul"]
    assert_close(run(executable, x), onnx_runtime(model, x), atol=1e-4)


@pytest.mark.parametrize("reader", ["MaxPool<kernel_shape=[9]>(t)", "Softmax(t)", "GatherElements<axis=1>(t, at)"])
def test_nor_does_another_reader_of_whole_rows(reader):
    text = f"(float[2, 3, n] x) => (y) {{ t = Tile(x, thrice)  y = {reader} }}"
    model, x = onnx_model(text, thrice=np.int64([1, 1, 3]), at=np.ones((2, 1, 150), int)), normal(2, 3, 50)
    executable = relaxvm.compile(model)
    assert kernel_names(executable)[0] == "broadcast"
    assert_close(run(executable, x), onnx_runtime(model, x))


@pytest.mark.parametrize(("channels", "is_transposed"), [(3, False), (32, True)])
def test_a_crop_from_a_photo_of_unknown_size_reads_it_in_place(channels, is_transposed):
    text = f"(float[1, {channels}, h, w] x) => (y) {{ y = GridSample(x, grid) }}"
    model, x = onnx_model(text, grid=normal(1, 24, 24, 2) / 3), normal(1, channels, 30, 40)
    executable = relaxvm.compile(model)
    assert ("transpose" in kernel_names(executable)) == is_transposed
    assert_close(run(executable, x), onnx_runtime(model, x), atol=1e-4)


def test_halves_of_a_dynamic_axis_fuse_though_they_may_broadcast():
    def body(x):
        half = (x.shape[0] + 1) // 2
        return ir.exp(ir.slice_axis(x, 0, 0, half)) * ir.tanh(ir.slice_axis(x, 0, half, x.shape[0]))

    executable = relaxvm.compile(module_of(body, ("float32", ["n", 6])))
    assert len(kernel_names(executable)) == 1
    for x, half in ((X, 3), (X[:3], 2)):
        assert_close(run(executable, x), [np.exp(x[:half]) * np.tanh(x[half:])])


def test_a_concatenation_is_not_fused_into_a_gather_of_single_elements():
    text = "(float[6, 6] x) => (y) { c = Concat<axis = 0>(x, x)  y = GatherElements(c, at) }"
    executable = relaxvm.compile(onnx_model(text, at=np.arange(12).reshape(2, 6)))
    assert kernel_names(executable)[-1] == "gather_elements"
    assert_close(run(executable, X), [np.stack([X.diagonal()] * 2)])


@pytest.mark.parametrize(
    ("reader", "names"),
    [
        ("t = Transpose<perm=[2, 0, 1]>(x)  y = MatMul(t, w)", ["transpose", "matmul"]),
        ("t = Transpose<perm=[0, 2, 1]>(x)  y = MatMul(t, w)", ["matmul"]),
        ("t = Transpose<perm=[1, 0, 2]>(x)  y = MatMul(t, w)", ["matmul"]),
        ("g = GatherElements<axis=2>(x, at)  y = Transpose<perm=[0, 2, 1]>(g)", ["gather_elements", "transpose"]),
    ],
)
def test_a_transpose_is_fused_unless_that_scatters_the_loads(reader, names):
    constants = {"w": normal(20, 20, 8), "at": np.arange(8000).reshape(20, 20, 20) % 7}
    model, x = onnx_model(f"(float[20, 20, 20] x) => (y) {{ {reader} }}", **constants), normal(20, 20, 20)
    executable = relaxvm.compile(model)
    assert kernel_names(executable) == names
    assert_close(run(executable, x), onnx_runtime(model, x), atol=1e-4)


def test_a_reshuffle_that_is_both_operands_of_a_product_is_done_once():
    body = "s = SpaceToDepth<blocksize=2>(x)  t = Transpose<perm=[0, 1, 3, 2]>(s)  y = MatMul(s, t)"
    model, x = onnx_model(f"(float[1, 2, h, w] x) => (y) {{ {body} }}"), normal(1, 2, 12, 40)
    executable = relaxvm.compile(model)
    assert kernel_names(executable) == ["transpose", "matmul"]
    assert_close(run(executable, x), onnx_runtime(model, x), atol=1e-4)
