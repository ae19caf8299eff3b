"""Pooling and convolution, in the forms that ONNX Runtime runs and ONNX's node tests leave out."""

import itertools

import numpy as np
import pytest

import relaxvm
from relaxvm.frontend.onnx.importer import import_model
from tests.frontend.lowerings.models import side_by_side
from tests.support import assert_close, both_devices, checked, normal, onnx_model, onnx_runtime, onnx_session, run

POOLS = [
    "MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x)",
    "MaxPool<kernel_shape=[4, 3], strides=[2, 2]>(x)",
    "MaxPool<kernel_shape=[2, 2], strides=[3, 1], dilations=[2, 1]>(x)",
    "AveragePool<kernel_shape=[3, 2], strides=[3, 2]>(x)",
    "AveragePool<kernel_shape=[5, 3], strides=[3, 3], pads=[1, 0, 0, 1], count_include_pad=1>(x)",
    "AveragePool<kernel_shape=[5, 3], strides=[3, 2], ceil_mode=1, count_include_pad=1>(x)",
    "LpPool<kernel_shape=[3, 3], strides=[3, 3]>(x)",
]


@pytest.mark.parametrize(("opset", "pools"), [(12, POOLS), (19, POOLS[4:5])], ids=["12", "19"])
@pytest.mark.sampled
def test_a_pooling_window_may_be_larger_than_an_image_of_dynamic_size(opset, pools):
    model = side_by_side("float[n, 3, h, w] x", pools, opset)
    executable, oracle = relaxvm.compile(model), onnx_session(model)
    for height, width in itertools.product([1, 2, 3, 4, 9], [1, 2, 3, 13]):
        x = normal(2, 3, height, width)
        assert_close(run(executable, x), oracle({"x": x}))
    with pytest.raises(relaxvm.Error, match=r"the window does not fit an image of size \[0, 4\]"):
        run(executable, normal(2, 3, 0, 4))


@both_devices
def test_a_pooling_window_may_be_larger_than_an_image_of_fixed_size(target):
    checked(side_by_side("float[2, 3, 2, 1] x", POOLS, 12), normal(2, 3, 2, 1), target=target)


@pytest.mark.slow
def test_a_large_window_in_a_chain_and_with_indices():
    text = """(float[1, 3, h, w] x) => (y, z, at) { c = Conv(x, w)  y = MaxPool<kernel_shape=[3, 3], strides=[2, 2]>(c)
        z, at = MaxPool<kernel_shape=[3, 3], strides=[3, 3]>(x) }"""
    model = onnx_model(text, w=normal(16, 3, 1, 1))
    executable = relaxvm.compile(model)
    for x in (normal(1, 3, *size) for size in [(2, 2), (2, 30), (9, 2), (1, 5), (5, 1), (20, 21)]):
        assert_close(run(executable, x), onnx_runtime(model, x))


def test_a_stack_of_pools_keeps_sizes_that_can_be_replayed():
    nodes = "  ".join(f"x{n + 1} = MaxPool<kernel_shape=[3], strides=[2]>(x{n})" for n in range(8))
    module = import_model(onnx_model(f"(float[1, 2, t] x0) => (x8) {{ {nodes} }}"), {})
    assert not any(node.defines for node in module.functions["main"].body.nodes)


def with_a_nan(*shape):
    x = normal(*shape)
    x[0, 0].flat[x[0, 0].size // 2] = np.nan
    return x


@both_devices
def test_a_nan_reaches_only_its_own_window_in_a_transposed_convolution(target):
    nodes = [
        "ConvTranspose<strides=[2, 2], pads=[1, 1, 1, 1], output_padding=[1, 1]>(x, w)",
        "ConvTranspose<strides=[4, 3], dilations=[1, 2], group=2>(x, w)",
        "ConvTranspose<strides=[2, 1], dilations=[2, 3]>(x, w)",
    ]
    checked(side_by_side("float[n, 4, 5, 6] x", nodes, w=normal(4, 3, 3, 3)), with_a_nan(2, 4, 5, 6), target=target)


@pytest.mark.slow
@both_devices
def test_every_size_of_the_weights_may_be_dynamic(target):
    nodes = [
        "Conv<strides=[2, 1], dilations=[1, 2], pads=[1, 0, 2, 1], group=2>(x, w, b)",
        'Conv<strides=[2, 3], auto_pad="SAME_LOWER", group=2>(x, w)',
        "ConvTranspose<strides=[2, 1], dilations=[1, 2], pads=[1, 0, 0, 1], group=2>(x, t)",
    ]
    model = side_by_side("float[n, c, h, 9] x, float[f, g, p, q] w, float[f] b, float[c, e, r, s] t", nodes)
    executable = relaxvm.compile(model, target)
    for channels, filters, window in [(2, 2, (1, 1)), (6, 4, (3, 2)), (4, 6, (4, 5))]:
        weights = normal(filters, channels // 2, *window), normal(filters), normal(channels, filters, *window)
        args = with_a_nan(2, channels, 7, 9), *weights
        assert_close(run(executable, *args), onnx_runtime(model, *args), atol=1e-4)
    with pytest.raises(relaxvm.Error, match=r"'y0'.*the window \[2, 6\] does not fit an image of size \[7, 9\]"):
        run(executable, args[0], normal(6, 2, 2, 6), *weights[1:])
    with pytest.raises(relaxvm.Error, match=r"'y0'.*the input has 4 channels, but the weights need 6"):
        run(executable, args[0], normal(6, 3, 2, 2), *weights[1:])


def test_kernel_shape_fixes_a_window_that_is_declared_dynamic():
    model = side_by_side("float[1, 2, t] x, float[f, c, k] w", ["Conv<kernel_shape=[3]>(x, w)"])
    executable = checked(model, normal(1, 2, 9), normal(4, 2, 3))
    with pytest.raises(relaxvm.Error, match=r"kernel_shape is \[3\], but the weights are float32\[4, 2, 5\]"):
        run(executable, normal(1, 2, 9), normal(4, 2, 5))
