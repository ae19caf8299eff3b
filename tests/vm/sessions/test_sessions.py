"""State that stays in the VM, against ONNX Runtime handed the same state by its caller."""

import copy
import functools
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import relaxvm
from relaxvm.state import named_pairs
from tests.decoders import LAYERS, LIMIT, VOCABULARY, Decoder
from tests.support import CUDA, RUNNABLE_TARGETS, assert_close, command, normal, onnx_model, onnx_session

KINDS = ["group_query", "concat", "scatter"]
LENGTHS = [70, 1, 1, 2, 5, 1, 60, 1]  # both kinds of kernel, over several pieces of the keys
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@functools.cache
def compiled(kind, target="llvm", **sizes):
    decoder = Decoder(kind, **sizes)
    return decoder, relaxvm.compile(decoder.model, target, state="auto")


def assert_decodes(decoder, executable, steps, **options):
    vm, steps = relaxvm.VirtualMachine(executable, **options), list(steps)
    session = vm.session()
    logits = [session.run(inputs)[0] for inputs in steps]
    assert_close(logits, decoder.by_hand(onnx_session(decoder.model), steps), atol=2e-4)
    assert_close(logits, decoder.by_hand(vm.run, steps), atol=1e-4)
    return logits


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sampled
def test_a_cache_gives_the_same_bits_in_both_modes_and_on_any_threads(kind):
    decoder, executable = compiled(kind)
    ways = [{"threads": 1}, {"threads": 3}, {"mode": "bytecode"}]
    first, *others = (assert_decodes(decoder, executable, decoder.steps(LENGTHS), **options) for options in ways)
    assert all(a.tobytes() == b.tobytes() for logits in others for a, b in zip(first, logits, strict=True))


@pytest.mark.parametrize("kind", KINDS)
def test_a_padded_batch(kind):
    decoder, executable = compiled(kind)
    steps = list(decoder.steps([80, 1, 1, 1], padding=(0, 75, 9)))
    session, expected = (
        relaxvm.VirtualMachine(executable).session(),
        decoder.by_hand(onnx_session(decoder.model), steps),
    )
    for number, (inputs, theirs) in enumerate(zip(steps, expected, strict=True)):
        is_token = inputs["mask"].astype(bool) if number == 0 and kind == "group_query" else ...
        assert_close([session.run(inputs)[0][is_token]], [theirs[is_token]], atol=2e-4)


@pytest.mark.parametrize(
    ("kind", "target", "sizes"),
    [
        ("concat", RUNNABLE_TARGETS[0], {"heads": 2, "shared": 2, "features": 22, "window": 20}),
        slow("group_query", RUNNABLE_TARGETS[-2:][0], {"heads": 7, "shared": 1, "features": 80, "window": 30}),
        slow("scatter", "llvm", {"heads": 16, "shared": 1, "features": 6, "window": 66}),
        slow("concat", "llvm", {"heads": 3, "shared": 3, "features": 128}),
        pytest.param("concat", "cuda", {}, marks=CUDA.marks),
        *(pytest.param(kind, "cuda", {}, marks=[*CUDA.marks, pytest.mark.slow]) for kind in ("group_query", "scatter")),
    ],
)
@pytest.mark.sampled
def test_other_heads_windows_and_targets(kind, target, sizes):
    decoder, executable = compiled(kind, target, **sizes)
    assert_decodes(decoder, executable, decoder.steps([9, 1, 2, 1] if target == "cuda" else LENGTHS))


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_copies_none_of_the_cache_and_fuses_its_normalizations(kind):
    decoder, executable = compiled(kind)
    session, (prompt, token) = relaxvm.VirtualMachine(executable).session(), decoder.steps([200, 1])
    session.run(prompt)
    rows = [row for row in session.profile(token, repeat=1, warmup=0).calls if not row["Name"].startswith("vm.")]
    outputs = [re.findall(r"\[([\d, ]*)\]", row["Argument Shapes"])[-1] for row in rows]
    assert max(np.prod([int(size) for size in re.findall(r"\d+", shape)]) for shape in outputs) < 1000
    names = [row["Name"] for row in rows]
    assert [sum(part in name for name in names) for part in ("cache_attention", "rms_norm", "mean")] == [LAYERS] * 2 + [
        0
    ]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sampled
def test_hidden_keys_are_not_read(kind):
    """A NaN among them would spoil any product that they were in."""
    decoder, executable = compiled(kind, window=10) if kind == "group_query" else compiled(kind)
    *_, inputs = decoder.steps([150, 20], padding=(0 if kind == "group_query" else 100,))
    rows, hidden = (LIMIT, slice(100, None)) if kind == "scatter" else (150, slice(100))
    caches = {name: normal(1, decoder.shared, rows, decoder.features) for name in decoder.empty_cache(1)}
    for cache in caches.values():
        cache[:, :, hidden] = np.nan
    assert np.isfinite(relaxvm.VirtualMachine(executable).run(inputs | caches)[0]).all()


@pytest.mark.parametrize("kind", KINDS)
def test_a_failed_call_leaves_the_state_as_it_was(kind):
    decoder, executable = compiled(kind)
    vm, (prompt, token, more) = relaxvm.VirtualMachine(executable), decoder.steps([9, 1, 1])
    session, untroubled = vm.session(), vm.session()
    with pytest.raises(relaxvm.Error, match="index 50 is outside"):
        session.run(
            {name: np.tile(array, [2] + [1] * (array.ndim - 1)) for name, array in prompt.items()}
            | {"ids": np.full((2, 9), VOCABULARY)}
        )
    for each in (session, untroubled):
        each.run(prompt)
    *_, pair = decoder.steps([9, 1], padding=(0, 0))
    for inputs, message in [
        (token | {"ids": np.int64([[VOCABULARY]])}, "Gather.*index 50 is outside"),
        (pair, "input 'ids' has 2 on axis 0, but the session's state is for 1; reset it"),
        (token | decoder.empty_cache(1), "there is no input named 'past_k0'"),
        (token | {"ids": np.int64([3])}, r"input 'ids' has shape \[1\]"),
    ]:
        with pytest.raises(relaxvm.Error, match=message):
            session.run(inputs)
    for inputs in (token, more):
        assert session.run(inputs)[0].tobytes() == untroubled.run(inputs)[0].tobytes()


def test_a_context_beyond_the_limit_is_refused():
    decoder, executable = compiled("group_query")
    session, (prompt, last, beyond) = relaxvm.VirtualMachine(executable).session(), decoder.steps([LIMIT - 1, 1, 1])
    session.run(prompt), session.run(last)
    with pytest.raises(relaxvm.Error, match=r"a context of 301 tokens is beyond the model's limit of 300.*300 long"):
        session.run(beyond)


def test_a_shorter_mask_takes_tokens_back():
    decoder, executable = compiled("group_query")
    prompt, guesses, _, _ = steps = list(decoder.steps([20, 6, 1, 1]))
    *_, token, after = decoder.steps([22, 1, 1])
    session = relaxvm.VirtualMachine(executable).session()
    logits = [session.run(inputs)[0] for inputs in (prompt, guesses, token, after)]
    steps = [prompt, {"ids": guesses["ids"][:, :2], "mask": guesses["mask"][:, :22]}, token, after]
    assert_close(logits[2:], list(decoder.by_hand(onnx_session(decoder.model), steps))[2:], atol=2e-4)


def test_forks_go_their_own_ways_on_their_own_threads_and_a_reset_starts_again():
    decoder, executable = compiled("concat")
    vm, (prompt, *steps) = relaxvm.VirtualMachine(executable, threads=2), decoder.steps([30, *[1] * 40])
    session = vm.session()
    first = session.run(prompt)[0]

    def continued(session, token):
        return [session.run(inputs | {"ids": np.int64([[token]])})[0] for inputs in steps][-1].tobytes()

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(continued, [session.fork() for _ in range(4)], range(4)))
    assert len(set(results)) == 4
    assert continued(session, 2) == results[2]
    session.reset()
    assert session.fork().run(prompt)[0].tobytes() == session.run(prompt)[0].tobytes() == first.tobytes()
    assert [[spec.name for spec in specs] for specs in (session.inputs, session.outputs)] == [
        ["ids", "mask"],
        ["logits"],
    ]
    with pytest.raises(relaxvm.Error, match="fork"):
        copy.deepcopy(session)


def test_the_room_of_a_cache_doubles():
    model = onnx_model("""(float[k, 2] x, float[n, 2] past) => (y, present) {
        present = Concat<axis = 0>(past, x)  y = ReduceSum(present) }""")
    session, capacities = relaxvm.VirtualMachine(relaxvm.compile(model, state="auto")).session(), set()
    for count in range(1, 101):
        assert session.run({"x": np.ones((1, 2), np.float32)})[0] == 2 * count
        capacities.add(session._held.caches[0].buffer.shape[1])
    assert capacities == {2**power for power in range(8)}


def streaming_lstm():
    text = """(float[t, batch, 5] x, float[1, batch, 8] h0, float[1, batch, 8] c0) => (y, hn, cn) {
        y, hn, cn = LSTM<hidden_size = 8>(x, w, r, "", "", h0, c0) }"""
    return onnx_model(text, w=normal(1, 32, 5), r=normal(1, 32, 8))


def test_a_streaming_lstm_continues_where_it_stopped():
    model, x, zeros = streaming_lstm(), normal(12, 3, 5), np.zeros((1, 3, 8), np.float32)
    session = relaxvm.VirtualMachine(relaxvm.compile(model, state="auto")).session()
    pieces = [session.run({"x": piece})[0] for piece in np.split(x, [1, 7])]
    assert_close([np.concatenate(pieces)], onnx_session(model)({"x": x, "h0": zeros, "c0": zeros})[:1])


@pytest.mark.parametrize("target", ["llvm", CUDA])
def test_state_that_slides_is_swapped_or_never_changes(target):
    text = """(float[k] x, float[n] recent, float[2] a, float[2] b, int64 steps, float[3] fixed)
        => (y, last3, a2, b2, steps2, fixed2) {
        joined = Concat<axis = 0>(recent, x)  last3 = Slice(joined, from, to)  sum = ReduceSum(x)  a2 = Add(b, sum)
        b2 = Identity(a)  steps2 = Add(steps, one)  fixed2 = Identity(fixed)  count = Cast<to = 1>(steps)
        counts = Add(fixed, count)  y = Concat<axis = 0>(joined, a, counts) }"""
    model = onnx_model(text, one=np.int64(1), **{"from": np.int64([-3]), "to": np.int64([99])})
    state = {"recent": "last3", "a": "a2", "b": "b2", "steps": "steps2", "fixed": "fixed2"}
    session = relaxvm.VirtualMachine(relaxvm.compile(model, target, state=state)).session()
    outputs = [session.run({"x": x})[0].tolist() for x in ([1, 2], [3, 4], [5], [6])]
    assert outputs == [
        [1, 2, 0, 0, 0, 0, 0],
        [1, 2, 3, 4, 3, 3, 1, 1, 1],
        [2, 3, 4, 5, 7, 7, 2, 2, 2],
        [3, 4, 5, 6, 8, 8, 3, 3, 3],
    ]


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (["a"], "must be 'auto' or a dict"),
        ("auto", "found no usual pair of names among the inputs 'a', 'b' and the outputs 'y', 'z'"),
        ({"c": "y"}, "cannot keep 'c' as state: there is no input 'c'; there are 'a', 'b'"),
        ({"a": "w"}, "there is no output 'w'"),
        ({"a": "y", "b": "y"}, "'y' already feeds another input"),
        ({"a": "z"}, r"it is float32\[n\], but the output 'z' is int64\[2\]"),
        ({"a": "y"}, "nothing says how long its axis 'n' is at first; pin it with shapes="),
    ],
)
def test_bad_state_is_refused(state, message):
    with pytest.raises(relaxvm.Error, match=message):
        relaxvm.compile(onnx_model("(float[n] a, int64[2] b) => (y, z) { y = Neg(a)  z = Neg(b) }"), state=state)


def test_the_usual_names_are_paired():
    pairs = {"past_key_values.0.key": "present.0.key", "past.1.value": "present.1.value", "state": "stateN", "h": "hn"}
    pairs |= {"c0": "cn", "state_in": "state_out", "in_cache0": "out_cache0", "memory": "new_memory"}
    others = ["input", "input_0", "past_key_values.0.encoder.key"], ["output", "output_0"]
    assert named_pairs("auto", [*pairs, *others[0]], [*pairs.values(), *others[1]]) == pairs


def test_the_tools_measure_a_step(tmp_path):
    decoder, executable = compiled("group_query")
    session, (prompt, token) = relaxvm.VirtualMachine(executable, threads=1).session(), decoder.steps([40, 1])
    session.run(prompt)
    expected, report = session.fork().run(token)[0], relaxvm.explain(session, token, repeat=2)
    assert 0 < report.configuration["Bandwidth used (%)"] < 200
    assert all(row["Bytes"] for row in report.calls if row["Name"].startswith("cache_attention"))
    assert session.run(token)[0].tobytes() == expected.tobytes()
    slower = copy.deepcopy(report)
    report.configuration["Bandwidth used (%)"], slower.configuration["Bandwidth used (%)"] = 90.0, 45.0
    assert "bandwidth that it uses went from 90% to 45%" in str(relaxvm.diff(report, slower))

    executable.save(tmp_path / "model.rvm")
    profiled = command("profile", tmp_path / "model.rvm", "--repeat", 1)
    assert "cache_attention" in profiled.stdout, profiled.stderr
    assert "float32[128, 1, 2, 16]" in profiled.stdout
    assert command("bench", tmp_path / "model.rvm", "--repeat", 1).returncode == 0


@pytest.mark.parametrize("kind", KINDS)
def test_verify_looks_at_a_step_s_calls(kind):
    (decoder, executable), spoiled = compiled(kind), Decoder(kind).model
    inputs = next(decoder.steps([5])) | decoder.empty_cache(1)
    assert relaxvm.verify(executable, reference=decoder.model, inputs=inputs).culprit is None
    weights = next(tensor for tensor in spoiled.graph.initializer if tensor.name == "wo1")
    weights.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weights) * 2, "wo1"))
    assert "mixed1" in relaxvm.verify(executable, reference=spoiled, inputs=inputs).culprit.nodes


def test_the_command_takes_state(tmp_path):
    onnx.save(streaming_lstm(), model := tmp_path / "lstm.onnx")
    assert command("compile", model, "-o", tmp_path / "a.rvm", "--state", "h0=hn").returncode == 0
    session = relaxvm.VirtualMachine(relaxvm.load(tmp_path / "a.rvm")).session()
    assert [spec.name for spec in session.inputs] == ["x", "c0"]
    assert "write it like past=present" in command("compile", model, "-o", tmp_path / "a.rvm", "--state", "h0").stderr
