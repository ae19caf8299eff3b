"""The kernels of image operators, and the layouts and fusion around them."""

import numpy as np
import pytest

import relaxvm
from relaxvm.codegen.target import parse_target
from tests.frontend.lowerings.models import side_by_side
from tests.support import (
    CUDA,
    RUNNABLE_TARGETS,
    assert_close,
    checked,
    kernel_names,
    normal,
    onnx_model,
    onnx_runtime,
    run,
    transposes,
)

CONSTANTS = {
    "up": np.float32([1, 1, 2, 2.6]),
    "whole": np.float32([1, 2, 2, 4]),
    "down": np.float32([1, 1, 0.6, 0.35]),
    "dense": normal(6, 3, 4, 3),
    "depthwise": normal(6, 1, 3, 5),
    "per_channel": normal(6),
    "pads": [0, 0, 1, 2, 0, 0, 2, 1],
    "grid": normal(2, 5, 29, 2) * 0.7,
    "boxes": np.float32([[0, 1, 2.5, 2], [-2, -2, 30, 9], [2, 2, 2, 2]]),
    "images": [1, 0, 1],
}
FAMILIES = {
    "resize": ["Resize(x, , up)", "Resize(x, , whole)", 'Resize<mode="cubic">(x, , down)'],
    "conv_transpose": [
        "ConvTranspose<strides=[2, 2], pads=[1, 1, 1, 0], output_padding=[0, 1]>(x, dense)",
        "ConvTranspose<group=6, strides=[4, 3]>(x, depthwise, per_channel)",
    ],
    "pad": [f'Pad<mode="{mode}">(x, pads)' for mode in ("reflect", "edge", "wrap")],
    "normalization": ["GroupNormalization<num_groups=2>(x, per_channel, per_channel)"],
    "sampling": [
        'GridSample<padding_mode="reflection">(x, grid)',
        "RoiAlign<output_height=2, output_width=3>(x, boxes, images)",
    ],
}
_OTHER_CPUS = [target for target in RUNNABLE_TARGETS if parse_target(target).level != parse_target("llvm").level]
TARGETS = [
    "llvm",
    *(pytest.param(target, marks=pytest.mark.slow) for target in _OTHER_CPUS),
    pytest.param("cuda", marks=[*CUDA.marks, pytest.mark.slow]),
]


def kernel_code(model, folder):
    """The LLVM IR of all its kernels, for AVX-512."""
    relaxvm.compile(model, "llvm -mtriple=x86_64-linux-gnu -mcpu=x86-64-v4", dump=folder)
    code = "".join(path.read_text() for path in folder.glob("kernels/*.ll"))
    assert "x float>" in code
    return code


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sampled
def test_any_size_agrees_with_onnx_runtime(family, target):
    model = side_by_side("float[2, 6, h, w] x", FAMILIES[family], 21, **CONSTANTS)
    executable = relaxvm.compile(model, target)
    for sizes in ((3, 3), (5, 16), (37, 45), (3, 150 if target == "cuda" else 1500)):
        x = normal(2, 6, *sizes)
        assert_close(run(executable, x), onnx_runtime(model, x), atol=3e-4)


@pytest.mark.parametrize("channels", [3, 20])
@pytest.mark.parametrize("dtype", ["uint8", pytest.param("float", marks=pytest.mark.slow)])
def test_resizing_channels_last(channels, dtype):
    nodes = [f'Resize<mode="{mode}">(x, , scales)' for mode in ("nearest", "linear")]
    model = side_by_side(f"{dtype}[1, 9, 14, {channels}] x", nodes, 19, scales=np.float32([1, 2, 4, 1]))
    checked(model, (abs(normal(1, 9, 14, channels)) * 50).astype({"float": "float32"}.get(dtype, dtype)))


def test_padding_pixels_of_a_few_channels():
    nodes = [f'Pad<mode="{mode}">(x, pads)' for mode in ("reflect", "wrap")]
    checked(side_by_side("float[1, h, w, 3] x", nodes, 19, pads=[0, 2, 3, 0, 0, 1, 2, 0]), normal(1, 9, 40, 3))


def test_resizing_to_one_column():
    checked(
        side_by_side("float[1, 2, 7, 40] x", ['Resize<mode="linear">(x, , , s)'], s=[1, 2, 4, 1]), normal(1, 2, 7, 40)
    )


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
def test_padding_longer_than_a_dynamic_axis(mode):
    executable = relaxvm.compile(side_by_side("float[n] x", [f'Pad<mode="{mode}">(x, pads)'], 19, pads=[20, 7]))
    for x in map(normal, (1, 2, 7, 20, 21, 40)):
        np.testing.assert_array_equal(run(executable, x)[0], np.pad(x, (20, 7), mode))


def test_a_transposed_convolution_in_blocks_of_channels_and_filters():
    model = side_by_side("float[1, 67, 9, 13] x", ["ConvTranspose<strides=[2, 2]>(x, w)"], w=normal(67, 35, 2, 2))
    assert kernel_names(checked(model, normal(1, 67, 9, 13))) == ["conv_transpose2d"]


def test_phases_become_channels_first_by_whole_vectors(tmp_path):
    node = "ConvTranspose<strides=[2, 2], pads=[1, 1, 1, 1]>(x, w)"
    model = side_by_side("float[1, 20, 5, w_] x", [node], w=normal(20, 21, 4, 4) / 9)
    checked(model, normal(1, 20, 5, 19), dump=tmp_path)
    assert "shuffle(" in next(tmp_path.glob("kernels/pad.t*")).read_text()


def test_a_nan_stays_within_its_transposed_window():
    model = side_by_side("float[1, 2, 5, 20] x", ["ConvTranspose<strides=[2, 2]>(x, w)"], w=normal(2, 3, 3, 3))
    x, expected = normal(1, 2, 5, 20), np.zeros((1, 3, 11, 41), bool)
    x[0, 1, 2, 19], expected[..., 4:7, 38:41] = np.nan, True
    np.testing.assert_array_equal(np.isnan(run(relaxvm.compile(model), x)[0]), expected)


def test_normalization_survives_a_mean_far_larger_than_the_spread():
    ones, zeros = np.ones(2, np.float32), np.zeros(2, np.float32)
    model = side_by_side("float[1, 2, 3000] x", ["InstanceNormalization(x, ones, zeros)"], ones=ones, zeros=zeros)
    x = np.float32([[normal(3000) + 1e4, np.full(3000, 1234.567)]])
    wide = x.astype(np.float64)
    expected = (wide - wide.mean(2, keepdims=True)) / np.sqrt(wide.var(2, keepdims=True) + 1e-5)
    np.testing.assert_allclose(run(relaxvm.compile(model), x)[0], expected, atol=1e-3)


BETWEEN_CONVOLUTIONS = {
    "pytorch_group_norm": "r = Reshape(a, groups)  n = InstanceNormalization(r, g, g)  s = Shape(a)  b = Reshape(n, s)",
    "instance_norm_in_steps": """m = ReduceMean<axes=[2, 3]>(a)  c = Sub(a, m)  q = Mul(c, c)
        var = ReduceMean<axes=[2, 3]>(q)  e = Add(var, epsilon)  d = Sqrt(e)  b = Div(c, d)""",
    "resize": 'b = Resize<mode="linear">(a, , up)',
    "depthwise_conv_transpose": "b = ConvTranspose<group=16, strides=[2, 2], pads=[1, 1, 1, 1]>(a, depthwise)",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BETWEEN_CONVOLUTIONS)
def test_images_stay_channels_last_between_convolutions(name, tmp_path):
    text = f"(float[1, 4, h, w] x) => (y) {{ a = Conv(x, u)  {BETWEEN_CONVOLUTIONS[name]}  y = Conv(b, v) }}"
    weights = {"u": normal(16, 4, 1, 1), "v": normal(4, 16, 1, 1), "depthwise": normal(16, 1, 4, 3), "g": normal(4)}
    model = onnx_model(text, groups=[0, 4, -1], up=CONSTANTS["up"], epsilon=np.float32(1e-5), **weights)
    checked(model, normal(1, 4, 35, 31), dump=tmp_path)
    assert next(tmp_path.glob("*-fuse.txt")).read_text().count(" = transpose(") == 2


def test_a_signal_is_normalized_over_time_without_transposes(tmp_path):
    text = """(float[1, 4, 50] x) => (y) { a = Conv(x, u)  n = LayerNormalization(a, ones)  y = Conv(n, u) }"""
    model = onnx_model(text, u=normal(4, 4, 1), ones=np.ones(50, np.float32))
    checked(model, normal(1, 4, 50))
    assert transposes(model, tmp_path) == 2


def test_a_pixel_shuffle_between_convolutions_needs_no_kernel():
    text = """(float[1, 4, h, w] x) => (y) {
        a = Conv(x, u, b)  s = DepthToSpace<blocksize=2, mode="CRD">(a)  r = Relu(s)  y = Conv(r, v) }"""
    model = onnx_model(text, u=normal(64, 4, 1, 1), b=normal(64), v=normal(4, 16, 1, 1))
    assert len(kernel_names(checked(model, normal(1, 4, 5, 7)))) == 2


@pytest.mark.parametrize(
    "node", ["DepthToSpace<blocksize=2>(x)", "SpaceToDepth<blocksize=2>(x)", 'Resize<mode="linear">(x, , up)']
)
def test_a_convolution_does_not_gather_through_the_node_before_it(node, tmp_path):
    channels = {"D": 4, "S": 64, "R": 16}[node[0]]
    text = f"(float[1, 16, 40, 48] x) => (y) {{ a = {node}  y = Conv(a, u) }}"
    model = onnx_model(text, u=normal(16, channels, 1, 1), up=CONSTANTS["up"])
    assert "masked.gather" not in kernel_code(model, tmp_path)


def test_a_few_points_are_sampled_without_transposing_the_image():
    model = side_by_side("float[1, 20, 30, 30] x, float[1, 1, 9, 2] grid", ["GridSample(x, grid)"], 20)
    assert len(kernel_names(checked(model, normal(1, 20, 30, 30), normal(1, 1, 9, 2)))) == 1


def test_bad_boxes_and_empty_images_are_errors():
    inputs = "float[n, 2, h, 4] x, float[1, 4] boxes, int64[1] images"
    executable = relaxvm.compile(side_by_side(inputs, ["RoiAlign<sampling_ratio=2>(x, boxes, images)"]))
    boxes = np.float32([[np.nan, -np.inf, 1e30, np.inf]])
    assert run(executable, normal(1, 2, 3, 4), boxes, [0])[0].tolist() == [[[[0]], [[0]]]]
    for shape, image in (((1, 2, 3, 4), 1), ((1, 2, 3, 4), -1), ((0, 2, 3, 4), 0), ((1, 2, 0, 4), 0)):
        with pytest.raises(relaxvm.Error, match="RoiAlign"):
            run(executable, normal(*shape), boxes, [image])
