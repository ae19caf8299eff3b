"""QDQ models, whose integer form must give what their float definition does, but for ties that round the other way."""

import random
from dataclasses import replace

import numpy as np
import pytest

import relaxvm
from relaxvm import Error, pipeline
from relaxvm.codegen.target import parse_target
from relaxvm.frontend.onnx.importer import import_model
from tests.codegen.seeded import seeds
from tests.codegen.test_integers import TARGETS
from tests.support import assert_close, both_devices, checked, kernel_calls, normal, onnx_model, onnx_runtime, run


class Network:
    """Its scales are powers of two, so that floats compute it exactly too."""

    def __init__(self, seed):
        self.draw, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.lines, self.constants, self.type = [], {}, self.draw.choice(["uint8", "int8"])

    def node(self, op, *inputs):
        names = [item if isinstance(item, str) else self.constant(item) for item in inputs]
        self.lines.append(f"t{len(self.lines)} = {op}({', '.join(names)})")
        return f"t{len(self.lines) - 1}"

    def constant(self, array):
        self.constants[name := f"c{len(self.constants)}"] = array
        return name

    def rounded(self, x):
        zero_point = self.draw.choice([0, 3, 100, 128]) - 128 * (self.type == "int8")
        grid = np.float32(1 / 16), np.array(zero_point, self.type)
        return self.node("DequantizeLinear", self.node("QuantizeLinear", x, *grid), *grid)

    def weights(self, axis, *shape):
        dtype, channels = self.draw.choice(["int8", "int8", "uint8"]), self.draw.choice([(), (shape[axis],)])
        integers = self.numbers.integers(0, 256, shape).astype(np.uint8).view(dtype)
        zeros = self.numbers.integers(-2, 3, channels) * self.draw.choice([0, 0, 1]) + 128 * (dtype == "uint8")
        scales = np.float32(2.0 ** -self.numbers.integers(8, 11, channels))
        bias = self.numbers.integers(-3000, 3000, shape[axis]).astype(np.int32)
        return (
            self.node(f"DequantizeLinear<axis={axis}>", integers, scales, np.array(zeros, dtype)),
            self.node("DequantizeLinear<axis=0>", bias, scales / 16),
        )

    def conv(self, x, channels, filters, size=1, groups=1):
        operands = self.weights(0, filters, channels // groups, size, size)
        y = self.node(f"Conv<group={groups}, pads={[size // 2] * 4}>", x, *operands)
        return self.rounded(self.draw.choice([lambda: y, lambda: self.node("Relu", y)])())

    def block(self, x, channels):
        pads = np.int64([0, 0, 1, 1] * 2)
        return self.draw.choice(
            [
                lambda: self.rounded(self.node("Add", x, self.conv(x, channels, channels, 3))),
                lambda: self.conv(self.conv(self.conv(x, channels, 24), 24, 24, 3, 24), 24, channels),
                lambda: self.rounded(self.node("MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>", x)),
                lambda: self.rounded(self.node("AveragePool<kernel_shape=[2, 2]>", x)),
                lambda: self.conv(self.node("Pad", x, pads), channels, channels, 3),
                lambda: self.conv(
                    self.rounded(self.node("Concat<axis=1>", self.conv(x, channels, 16), self.conv(x, channels, 9, 3))),
                    25,
                    channels,
                ),
            ]
        )()

    def model(self, side):
        channels = self.draw.choice([5, 8, 16])
        x = self.conv(self.rounded("x"), 3, channels, 3)
        for _ in range(3):
            x = self.block(x, channels)
        flat = self.node("Flatten", self.node("GlobalMaxPool", x))
        scores = self.node("Gemm<transB=1>", self.rounded(flat), *self.weights(0, 10, channels))
        return onnx_model(
            f"(float[n, 3, {side}, {side}] x) => ({x}, {scores}) {{ {' '.join(self.lines)} }}", **self.constants
        )


@seeds(20)
def test_a_qdq_network_runs_in_integers_and_equals_its_definition(seed, target):
    network = Network(seed)
    side = network.draw.choice([6, 19]) if target == "llvm" else 6
    model, x = network.model(side), normal(2, 3, side, side)
    cpu = replace(network.draw.choice(TARGETS), l2_bytes=network.draw.choice([8 << 10, 1 << 20]))
    executable = pipeline.build(import_model(model, {}), cpu if target == "llvm" else parse_target(target))
    for ours, theirs in zip(run(executable, x), onnx_runtime(model, x), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    graphs = "\n".join(note.graph for note in executable.program.debug_info.kernels.values())
    assert not [
        line for line in graphs.splitlines() if ("= conv(" in line or "= matmul(" in line) and "int32" not in line
    ]
    named = {node.name for call in kernel_calls(executable) for node in call.nodes}
    assert named >= {node.output[0] for node in model.graph.node if node.op_type in ("Conv", "Gemm", "Add", "MaxPool")}


@both_devices
@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16"])
def test_quantization_rounds_ties_to_even_before_the_zero_point_and_saturates(dtype, target):
    x = np.float32([*np.arange(-9, 9) * 1.5, 1e30, -1e30, np.inf, -np.inf, np.nan])
    model = onnx_model("(float[n] x) => (y) { y = QuantizeLinear(x, s, z) }", 21, s=np.float32(3), z=np.array(7, dtype))
    limits = np.iinfo(dtype)
    expected = np.nan_to_num(np.rint(x / 3) + 7, nan=limits.min).clip(limits.min, limits.max).astype(dtype)
    assert_close(run(relaxvm.compile(model, target), x), [expected])


@pytest.mark.parametrize(
    "text",
    [
        "w = DQ<axis=0>(q, scales)  a = Q(x, s)  b = DQ(a, s)  y = MatMul(b, w)",
        "w = DQ(q, s)  a = Q(x, scales)  b = DQ(a, scales)  y = MatMul(b, w)",
        "w = DQ(q, scales)  y = MatMul(x, w)",
        "a = Q(x, s)  b = DQ(a, s)  t = Transpose(b)  y = MatMul(b, t)",
        "a = Q(x, s)  b = DQ(a, minus)  r = Reshape(b, image)  y = MaxPool<kernel_shape=[2]>(r)",
        "a = Q(x, scales)  b = DQ(a, scales)  y = Reshape(b, image)",
        "a = Q(x, s)  b = DQ(a, s)  c = Q(b, s, z)  y = DQ(c, s, z)",
    ],
    ids=[
        "scales along the depth",
        "likewise",
        "weights only",
        "two variables",
        "negative",
        "split axis",
        "another grid",
    ],
)
def test_forms_that_a_rewrite_must_not_take_for_the_usual_one(text):
    constants = {"q": (normal(8, 8) * 40).astype(np.int8), "scales": np.float32(2.0 ** -np.arange(8)), "z": np.int8(99)}
    constants |= {"s": np.float32(1 / 64), "minus": np.float32(-0.5), "image": np.int64([2, 4, 4])}
    text = text.replace("DQ", "DequantizeLinear").replace("Q(", "QuantizeLinear(")
    checked(onnx_model(f"(float[4, 8] x) => (y) {{ {text} }}", **constants), normal(4, 8))


def test_what_would_wrap_around_in_int32_stays_float():
    text = """(uint8[2, k] x) => (y) { a = DequantizeLinear(x, s)  w = DequantizeLinear(q, s)
        b = DequantizeLinear(bias, s)  p = MatMul(a, w)  y = Add(p, b) }"""
    for depth, bias in [(70_000, 0), (8, 2**31 - 1)]:
        model = onnx_model(text, s=np.float32(1), q=np.full((depth, 2), 127, np.int8), bias=np.int32([bias] * 2))
        (y,) = run(relaxvm.compile(model), np.full((2, depth), 255, np.uint8))
        np.testing.assert_allclose(y, 255 * 127 * depth + bias, rtol=1e-3)


@both_devices
def test_dynamic_quantization(target):
    text = """(float[n, 24] x) => (y) { q, s, z = DynamicQuantizeLinear(x)  p = MatMulInteger(q, w, z)
        f = Cast<to=1>(p)  y = Mul(f, s) }"""
    model = onnx_model(text, w=(normal(24, 9) * 30).astype(np.int8))
    executable = relaxvm.compile(model, target)
    for x in (normal(5, 24), abs(normal(1, 24)), -abs(normal(2, 24)), np.zeros((3, 24), np.float32)):
        assert_close(run(executable, x), onnx_runtime(model, x))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "y = QuantizeLinear(x, three)",
            r"'y' \(QuantizeLinear\): a scale or a zero point of shape \[1, 3\] does not fit",
        ),
        ("y = DequantizeLinear(x, s)", "dequantization is not defined for float32"),
        ("q = QuantizeLinear(x, s)  y = DequantizeLinear(q, s, z)", "needs operands of one type"),
        ("y = MatMulInteger(x, x)", "expected int8 or uint8"),
    ],
)
def test_invalid_quantized_nodes_are_refused(text, message):
    model = onnx_model(
        f"(float[4, 4] x) => (y) {{ {text} }}", s=np.float32(1), z=np.int8(0), three=np.ones(3, np.float32)
    )
    with pytest.raises(Error, match=message):
        relaxvm.compile(model)
