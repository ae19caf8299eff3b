import json
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

import relaxvm
from benchmarks import models
from relaxvm import Error, ir
from relaxvm.contrib_byoc.cudnn import convolution
from relaxvm.contrib_byoc.dnnl import runtime as dnnl
from relaxvm.frontend import registry
from relaxvm.ir.window import WindowAxis
from relaxvm.tools.verify.reference import run_reference
from relaxvm.vm.format.program import Offload
from tests import requirements
from tests.networks import mobilenet_block, transformer_layer
from tests.random_graphs.networks import RandomNetwork
from tests.support import both_devices, command, in_a_new_process, normal, onnx_model

pytestmark = pytest.mark.usefixtures("more_reuse")


def assert_passes(found, unchecked=0):
    assert found.culprit is None, found
    assert sum(call.own_error is None for call in found.calls) == unchecked


def faulty(found):
    return [call.nodes[0] for call in found.calls if call.is_faulty]


@pytest.fixture(scope="module")
def resnet():
    return models.resnet(18, side=64)


@pytest.fixture(scope="module")
def executable(resnet):
    return relaxvm.compile(resnet)


def test_resnet18_passes(resnet, executable):
    assert_passes(found := relaxvm.verify(executable, reference=resnet))
    assert found.output_error < 1e-5
    assert_passes(half := relaxvm.verify(resnet, dtype="float16"))
    assert 1e-5 < half.output_error < 5e-3


def test_minilm_passes():
    try:
        model = models.MODELS["minilm"]()
    except models.Offline as error:
        pytest.skip(str(error))
    inputs = models.tokens(2, 24)
    inputs["attention_mask"][1, 9:] = 0
    for dtype in ("float32", "float16"):
        assert_passes(relaxvm.verify(model, inputs, dtype=dtype))


@pytest.mark.gpu
def test_builds_for_a_gpu_pass():
    for model in (mobilenet_block(), transformer_layer()):
        inputs = {"x": normal(2, 9, 64), "mask": np.ones((2, 9), np.float32)} if len(model.graph.input) > 1 else None
        found = relaxvm.verify(model, inputs, target="cuda", dtype="float16", offload=["cudnn", "cublas"])
        assert_passes(found, unchecked=int(bool(inputs)))  # the mask as cuDNN reads it is no tensor of the model


@pytest.mark.parametrize("seed", range(400, 412))
def test_layouts_are_undone_in_random_networks(seed):
    network = RandomNetwork(seed)
    found = relaxvm.verify(network.model(), {"x": normal(2, *network.shapes["x"])})
    assert found.culprit is None, found
    assert found.calls[-1].own_error is not None


def test_a_wrong_kernel_is_named_and_no_other(monkeypatch):
    taps_between = WindowAxis.taps_between  # the depthwise template now leaves out the image's last row
    monkeypatch.setattr(WindowAxis, "taps_between", lambda axis, at, low, high: taps_between(axis, at, low, high - 1))
    found = relaxvm.verify(mobilenet_block())
    assert faulty(found) == ["expand"]
    assert found.culprit.nodes[3:] == ["depthwise", "depthwise.bn", "depthwise.bn.relu6"]
    assert found.calls[-1].accumulated_error > 1e-2 > 1e-5 > found.calls[-1].own_error
    assert faulty(relaxvm.verify(mobilenet_block(), configs={"expand": {"template": "conv"}})) == ["depthwise"]


def test_a_wrong_offload_is_named():
    requirements.onednn()
    executable = relaxvm.compile(mobilenet_block(), offload=["dnnl"])
    assert_passes(relaxvm.verify(executable, reference=mobilenet_block()))
    name, (backend, spec) = next(item for item in executable.program.offloads.items() if item[1].spec["groups"] > 1)
    executable.program.offloads[name] = Offload(backend, spec | {"before": [2, 1], "after": [0, 1]})
    found = relaxvm.verify(executable, reference=mobilenet_block())
    assert (found.culprit.name, faulty(found)) == (name, ["depthwise"])


def test_a_wrong_stride_given_to_cudnn_is_named(double, monkeypatch):
    right = convolution.channels_first

    def wrong(shape):
        sizes, (first, second, height, width) = right(shape)
        return sizes, [first, second, *((width, height) if shape == (16, 3, 3, 4) else (height, width))]

    monkeypatch.setattr(convolution, "channels_first", wrong)
    assert faulty(relaxvm.verify(mobilenet_block(), target="cuda", offload=["cudnn"])) == ["stem"]


def with_changed(model, name, change):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    tensor = next(tensor for tensor in copy.graph.initializer if tensor.name == name)
    array = onnx.numpy_helper.to_array(tensor).copy()
    change(array)
    tensor.CopyFrom(onnx.numpy_helper.from_array(array, name))
    return copy


def test_one_changed_weight_among_millions_is_named(resnet, executable):
    reference = with_changed(resnet, "layer3.1.conv1.weight", lambda w: np.add.at(w, (7, 5, 1, 1), 0.02))
    assert faulty(relaxvm.verify(executable, reference=reference)) == ["layer3.1.conv1"]


@both_devices
def test_a_float16_overflow_is_named_where_it_starts(target):
    text = "(float[4, 8] x) => (y) { a = MatMul(x, w)  b = MatMul(a, w)  c = MatMul(b, w)  y = Softmax(c) }"
    model = onnx_model(text, w=normal(8, 8) * 200)
    assert relaxvm.verify(model, target=target, tolerance=1e-3).culprit is None
    found = relaxvm.verify(model, target=target, dtype="float16")
    assert found.culprit.nodes == found.first_non_finite.nodes == ["b"]
    assert "The first NaN or infinity comes from call 1" in found.summary()
    assert json.loads(found.json(), parse_constant=pytest.fail)["culprit"]["non_finite"] > 0


def test_rounding_that_grows_is_no_fault_but_is_said_loudly(tmp_path):
    layers = "".join(f"p{n} = MatMul(s{n}, w)  s{n + 1} = Sin(p{n})  " for n in range(16))
    onnx.save(onnx_model(f"(float[8, 32] s0) => (s16) {{ {layers} }}", w=normal(32, 32)), path := tmp_path / "m.onnx")
    found = relaxvm.verify(path, reproducer=tmp_path / "absent")
    assert_passes(found)
    assert found.output_error > 0.1
    assert "rounding that grows" in found.summary() and not (tmp_path / "absent").exists()
    lenient, strict = command("verify", path), command("verify", path, "--strict", "--all")
    assert (lenient.returncode, strict.returncode, lenient.stdout.startswith("OUTPUTS DIFFER")) == (0, 1, True)
    assert (lenient.stdout.count(" ok "), strict.stdout.count(" ok ")) == (4, 16)


@pytest.mark.parametrize(("dtype", "offset"), [("float32", 1e4), ("float16", 100)])
def test_a_call_that_magnifies_rounding_is_sensitive_but_can_still_be_wrong(dtype, offset):
    def model(last):
        text = f"""(float[8, 64] x) => (y) {{
            a = MatMul(x, w)  b = Add(a, offset)  c = LayerNormalization(b, gain)  y = {last}(c) }}"""
        return onnx_model(text, w=normal(64, 64) / 32, offset=np.float32(offset), gain=np.ones(64, np.float32))

    found = relaxvm.verify(model("Identity"), dtype=dtype)
    assert ([call.verdict for call in found.calls], found.culprit) == (["ok", "sensitive"], None)
    assert relaxvm.verify(model("Neg"), reference=model("Identity"), dtype=dtype).culprit.nodes == ["c", "y"]


def test_a_call_that_differs_from_itself_is_never_excused(monkeypatch):
    requirements.onednn()
    prepare, noise = dnnl.Runtime.prepare, np.random.default_rng(0)

    def flaky(runtime, spec, operands):
        run = prepare(runtime, spec, operands)
        return lambda *at: (run(*at), operands[-1].view(at[-1]).put(0, noise.normal()))

    monkeypatch.setattr(dnnl.Runtime, "prepare", flaky)
    assert faulty(relaxvm.verify(mobilenet_block(), offload=["dnnl"])) == ["stem", "expand", "depthwise", "project"]


def test_rounding_to_float16_inside_a_kernel_is_allowed_for():
    assert_passes(relaxvm.verify(onnx_model("(float[9, 9] x) => (y) { y = MatMul(x, x) }"), dtype="float16"))


def test_a_fault_that_changes_an_outputs_size_is_still_named():
    def model(first):
        return onnx_model(f"(float[20] x) => (y) {{ a = {first}(x)  y = NonZero(a) }}")

    found = relaxvm.verify(model("Relu"), reference=model("Abs"), offload=["onnxruntime"])
    assert (found.culprit.nodes, found.output_error) == (["a"], np.inf)


@pytest.mark.parametrize("zero", ["", ", z"])
def test_the_reference_s_integer_products_do_not_saturate(zero):
    """Without VNNI, ONNX Runtime's own would."""
    text = f"""(float[4, 64] x) => (int32[4, 8] y) {{
        q, s, o = DynamicQuantizeLinear(x)  y = MatMulInteger(q, w, o{zero}) }}"""
    model = onnx_model(text, w=np.full((64, 8), 127, np.int8), z=np.int8(-3))
    inputs = {"x": np.ones((4, 64), np.float32)}
    y = run_reference(model, inputs, [], ["y"]).tensors["y"]
    np.testing.assert_array_equal(y, 64 * 255 * (130 if zero else 127))
    assert relaxvm.verify(model, inputs).culprit is None


def test_infinities_that_the_reference_has_too_are_no_fault():
    text = "(float[4, 8] x) => (m, y) { c = Greater(x, one)  m = Where(c, low, x)  y = Softmax(m) }"
    assert_passes(relaxvm.verify(onnx_model(text, one=np.float32(1), low=np.float32(-np.inf))))


def looping(body, state="float[4, 8] t"):
    return f"Loop(three, , x) <body = b (int64 i, bool c, {state}) => (bool d, u) {{ d = Identity(c)  {body} }}>"


STEP = "p = MatMul(t, w)  q = Softmax(p)  u = {}(q)"
BRANCH = "If(positive) <then_branch = a () => (v) {{ v = {} }}, else_branch = b () => (v) {{ v = Exp({}) }}>"
CONTROL_FLOW = {
    "loop": f"y = {looping(STEP)}",
    "scan": "s, y = Scan(w, x) <num_scan_inputs = 1, scan_input_directions = [1], body = b (m, t) => (n, u) {{ "
    f"n = Sin(m)  {STEP.replace('(t, w)', '(t, m)')} }}}}>",
    "branch": "e = Exp(x)  s = ReduceSum<keepdims = 0>(e)  positive = Greater(s, zero)  y = "
    + BRANCH.format("{}(e)", "x"),
    "branch in a loop": "y = "
    + looping("k = Mod(i, two)  positive = Cast<to = 9>(k)  p = Softmax(t)  u = " + BRANCH.format("{}(p)", "p")),
    "two loops with the same names": f"s = {looping(STEP.format('Cos'))}  y = {looping(STEP).replace(', x)', ', s)')}",
    "a state that gains an axis": "z = ReduceSum<keepdims = 0>(x)  y = "
    + looping("p = Add(t, x)  q = Softmax(p)  u = {}(q)", "t").replace(", x) <", ", z) <"),
}


def controlled(kind, operator):
    body = CONTROL_FLOW[kind].replace("{}", operator).replace("{{", "{").replace("}}", "}")
    return onnx_model(f"(float[4, 8] x) => (y) {{ {body} }}", w=normal(8, 8), two=2, three=3, zero=np.float32(0))


@pytest.mark.parametrize("kind", CONTROL_FLOW)
def test_a_fault_inside_control_flow_is_named_and_reproduced(kind, tmp_path):
    sound = relaxvm.verify(controlled(kind, "Tanh"))
    assert (sound.verdict, {call.verdict for call in sound.calls if "tanh" in call.name}) == ("OK", {"ok"})
    found = relaxvm.verify(controlled(kind, "Tanh"), reference=controlled(kind, "Sin"), reproducer=tmp_path)
    assert {call.name for call in found.calls if call.is_faulty} <= {
        call.name for call in found.calls if "tanh" in call.name
    }
    assert found.culprit.iteration == 0 and len(onnx.load(tmp_path / "model.onnx").graph.node) <= 3
    again = command(*shlex.split(found.notes[0].rpartition("relaxvm ")[2]))
    assert (again.returncode, again.stdout.startswith("WRONG. Culprit: call 0, ")) == (1, True), again


def test_a_kernel_that_goes_wrong_in_a_later_iteration_has_a_reproducer_that_shows_it(monkeypatch, tmp_path):
    model = onnx_model(
        f"(float[4, 8] x) => (y) {{ y = {looping('p = MatMul(t, w)  u = Softsign(p)')} }}", w=normal(8, 8), three=3
    )
    inputs = {"x": normal(4, 8) / 1e3}
    with monkeypatch.context() as patch:  # values grow, and only in the last iteration are some over 0.02
        patch.setitem(registry.USER_OPERATORS, "Softsign", {1: lambda x: x / (1 + ir.minimum(abs(x), 0.02))})
        onnx.save(model, tmp_path / "whole.onnx")
        np.savez(tmp_path / "x.npz", **inputs)
        result = command(
            "verify", tmp_path / "whole.onnx", "--inputs", tmp_path / "x.npz", "--reproducer", tmp_path / "r"
        )
        assert (result.returncode, "(p, u), in iteration 2" in result.stdout.splitlines()[0]) == (1, True), result
        small = "verify", tmp_path / "r" / "model.onnx", "--inputs", tmp_path / "r" / "inputs.npz"
        assert command(*small).returncode == 1
    assert command(*small).returncode == 0
    assert [node.op_type for node in onnx.load(tmp_path / "r" / "model.onnx").graph.node] == ["MatMul", "Softsign"]
    actual, expected = (np.load(tmp_path / "r" / f"{name}.npz")["u"] for name in ("actual", "expected"))
    assert np.abs(actual - expected).max() > 1e-4


def test_a_fault_that_has_no_reference_is_put_down_to_the_next_call():
    ours = onnx_model("(float[4, 8] x) => (y) { a = Softmax(x)  y = Softmax<axis = 0>(a) }")
    found = relaxvm.verify(
        ours, reference=onnx_model("(float[4, 8] x) => (y) { b = Exp(x)  y = Softmax<axis = 0>(b) }")
    )
    assert (found.culprit.nodes, found.culprit.unchecked_before) == (["y"], ["softmax"])
    assert "may be in calls just before it" in found.summary()


def test_a_reference_with_other_names_and_types_still_checks_the_outputs():
    ours = onnx_model("(float16[4, 8] x) => (y) { a = MatMul(x, w)  y = Softmax(a) }", w=normal(8, 8, dtype="float16"))
    text = "(float[4, 8] input) => (output) {{ t = MatMul(input, w)  output = {}(t) }}"
    right, wrong = (onnx_model(text.format(last), w=normal(8, 8)) for last in ("Softmax", "Sigmoid"))
    assert "Checked 1 of 2 calls" in (found := relaxvm.verify(ours, reference=right)).summary()
    assert (found.culprit, relaxvm.verify(ours, reference=wrong).culprit.nodes) == (None, ["y"])


def test_the_command_names_the_culprit_and_dumps_tensors_in_the_models_layout(tmp_path):
    onnx.save(mobilenet_block(), tmp_path / "model.onnx")
    onnx.save(with_changed(mobilenet_block(), "expand.weight", lambda w: w[0].fill(1)), tmp_path / "other.onnx")
    relaxvm.compile(mobilenet_block()).save(tmp_path / "model.rvm")
    result = command("verify", tmp_path / "model.onnx", "--json", "--dump", tmp_path / "all.npz")
    assert (result.returncode, json.loads(result.stdout)["culprit"]) == (0, None)
    tensors = np.load(tmp_path / "all.npz")
    assert len(tensors) == 6
    ours, theirs = (tensors[f"0001-fused_conv2d_add_clip_conv2d_add_clip{suffix}"] for suffix in ("", "-reference"))
    assert ours.shape == (1, 96, 14, 14)
    np.testing.assert_allclose(ours, theirs, atol=1e-5)
    result = in_a_new_process("-m", "relaxvm", "verify", tmp_path / "model.rvm", "--reference", tmp_path / "other.onnx")
    assert result.returncode == 1
    assert "Culprit: call 1, fused_conv2d_add_clip_conv2d_add_clip (expand, expand.bn, " in result.stdout


def test_bad_arguments_are_explained():
    def model(body="y = Relu(x)", inputs="float[2, 3] x"):
        return onnx_model(f"({inputs}) => (y) {{ {body} }}")

    executable = relaxvm.compile(model())
    for subject, options, message in [
        (executable, {}, "an executable needs a reference"),
        (executable, {"reference": model(), "dtype": "float16"}, "already compiled, so dtype does not apply"),
        (executable, {"reference": model("y = Transpose(x)")}, r"output 'y' has shape \[2, 3\], but the reference has"),
        (
            executable,
            {"reference": model(inputs="float[2, 3] x, float z")},
            "cannot run the reference: it takes 2 inputs",
        ),
        (executable, {"reference": b"nonsense"}, "not an ONNX model"),
        (model(), {"inputs": {"x": normal(3, 3)}}, r"input 'x' has shape \[3, 3\]"),
        (model(), {"tolerance": "tight"}, "tolerance must be"),
        (relaxvm.load(Path(__file__).parents[1] / "vm/released/version-1.rvm"), {"reference": model()}, "too old"),
    ]:
        with pytest.raises(Error, match=message):
            relaxvm.verify(subject, **options)
