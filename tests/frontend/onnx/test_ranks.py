"""Ranks that depend on sizes or on data, and branches that are not valid, as exporters write them."""

import numpy as np
import pytest

import relaxvm
from relaxvm import Error, limits
from relaxvm.vm.cuda.replay import is_replayable
from tests.support import assert_close, normal, onnx_model, onnx_runtime, run

CONSTANTS = {
    **{name: np.int64([number]) for number, name in enumerate(["zero", "one", "two"])},
    **{"last": np.int64([-1]), "rows": np.int64([-1, 3]), "three": np.int64(3), "half": np.float32(0.5)},
    "w": normal(3, 3),
}


def model_of(text):
    return onnx_model(text, **CONSTANTS)


def agrees(text, *calls, **options):
    """Each call is a list of inputs, where a tuple is the shape of a float one."""
    model = model_of(text)
    executable = relaxvm.compile(model, **options)
    for call in calls:
        args = [normal(*item) if isinstance(item, tuple) else np.asarray(item) for item in call]
        assert_close(run(executable, *args), onnx_runtime(model, *args), atol=1e-4)
    return executable


def squeeze_dim(x, axis, y):
    """`y = x.squeeze(axis)`, as PyTorch exports it."""
    return f"""{y}_shape = Shape({x})  {y}_size = Gather({y}_shape, {axis})  {y}_is_one = Equal({y}_size, one)
        {y} = If({y}_is_one) <then_branch = a () => (float[] {y}_a) {{ {y}_a = Squeeze({x}, {axis}) }},
                              else_branch = b () => (float[] {y}_b) {{ {y}_b = Identity({x}) }}>"""


@pytest.mark.parametrize("target", ["llvm", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.slow])])
def test_outputs_whose_rank_varies(target):
    text = f"""(float[n, 3, t] x) => (float[] y, float[] z, float[] same, float[] y) {{
        {squeeze_dim("x", "last", "same")}  e = Exp(same)  {squeeze_dim("e", "zero", "y")}  z = Squeeze(x) }}"""
    executable = agrees(text, [(1, 3, 1)], [(2, 3, 1)], [(1, 3, 4)], [(2, 3, 4)], [(0, 3, 1)], target=target)
    assert {spec[1:] for spec in executable.outputs} == {("float32", ("...",))}
    assert is_replayable(executable.program, "main")


def test_outputs_whose_rank_varies_belong_to_the_caller(tmp_path):
    text = "(float[n] x) => (float[] y, float[] z) { y = Squeeze(x)  z = Squeeze(x) }"
    relaxvm.compile(model_of(text)).save(tmp_path / "model.rvm")
    vm, x = relaxvm.VirtualMachine(relaxvm.load(tmp_path / "model.rvm")), normal(2)
    for instrument in (None, lambda *_: None):
        vm.set_instrument(instrument)
        y, z = vm["main"](x)
        assert y.tolist() == z.tolist() == x.tolist()
        assert not any(np.shares_memory(*pair) for pair in ((x, y), (x, z), (y, z)))


def test_paths_join_again_so_that_many_layers_do_not_multiply():
    layers = [
        f"s{at} = Squeeze(x{at})  m{at} = MatMul(s{at}, w)  t{at} = Tanh(m{at})  x{at + 1} = Add(x{at}, t{at})"
        for at in range(8)
    ]
    executable = agrees(f"(float[n, 2, 3] x0) => (float[] x8) {{ {'  '.join(layers)} }}", [(1, 2, 3)], [(4, 2, 3)])
    assert executable.outputs[0].shape == ("n", 2, 3)
    assert len(executable.program.constants) == 1


def test_verify_checks_the_calls_on_a_path():
    model = model_of("(float[n, 1, 3] x) => (float[] y) { s = Squeeze(x)  m = MatMul(s, w)  y = Relu(m) }")
    assert relaxvm.verify(model, {"x": normal(2, 1, 3)}).summary().splitlines()[-1].startswith("Checked 1 of 1 calls")


def test_independent_decisions_do_not_multiply():
    inputs, outputs = (", ".join(f"{text}{at}" for at in range(10)) for text in ("float[?] x", "float[] y"))
    nodes = [f"s{at} = Squeeze(x{at})" for at in range(10)] + [f"y{at} = Neg(s{at})" for at in range(10)]
    agrees(f"({inputs}) => ({outputs}) {{ {'  '.join(nodes)} }}", [(1 + at % 2,) for at in range(10)])


def test_too_many_combinations_and_the_way_out():
    text = "(float[a, b, c, d, e, f, g] x) => (float[] y) { y = Squeeze(x) }"
    with pytest.raises(Error, match=rf"node 'y' \(Squeeze\): .* more than {limits.MAX_PATHS} combinations.*shapes="):
        relaxvm.compile(model_of(text))
    agrees(text, [(1, 2, 1, 2, 1, 1, 3)], shapes={"x": (1, 2, 1, 2, 1, "f", "g")})


def test_a_rank_that_what_follows_cannot_take_fails_only_when_it_is_reached():
    text = f"(float[n, 3, t] x) => (float[] y) {{ {squeeze_dim('x', 'last', 's')}  y = Transpose<perm=[1, 0]>(s) }}"
    executable = agrees(text, [(2, 3, 1)])
    assert executable.outputs[0].shape == (3, "n")
    with pytest.raises(Error, match=r"node 's' \(If\).*node 'y' \(Transpose\).*dimension 't' is 2"):
        run(executable, normal(2, 3, 2))
    with pytest.raises(Error, match=r"node 'y' \(Transpose\)"):
        relaxvm.compile(model_of(text.replace("[1, 0]", "[0]")))


BRANCHES = """(float[2, 3] x, bool c) => (float[] y) {{
    y = If(c) <then_branch = a () => (float[] p) {{ p = Neg(x) }}, else_branch = b () => (float[] q) {{ {} }}> }}"""


@pytest.mark.parametrize(
    "invalid", ["q = MatMul(x, x)", "q = Squeeze(x, one)", '["{n}"] q = Reshape(x, two)', "q = Gather(x, three)"]
)
def test_an_invalid_branch_is_an_error_only_if_it_is_taken(invalid):
    executable, x = relaxvm.compile(model_of(BRANCHES.format(invalid))), normal(2, 3)
    assert_close(run(executable, x, np.array(True)), [-x])
    with pytest.raises(Error, match=r"node '(q|{n})'"):
        run(executable, x, np.array(False))


@pytest.mark.parametrize(
    ("malformed", "message"),
    [("q = Neg(nothing)", "'nothing' is not"), ("q = Neg<a=1>(x)", "'a' does not"), ("q = Cast<to=7>(x)", "int64")],
)
def test_a_malformed_branch_is_refused_at_once(malformed, message):
    with pytest.raises(Error, match=rf"node 'y' \(If\): .*{message}"):
        relaxvm.compile(model_of(BRANCHES.format(malformed)))


def test_ranks_that_depend_on_data_inside_a_branch():
    text = """(float[n] x, bool c) => (float[] y, int64[] rank) {
        z = If(c) <then_branch = a () => (float[] p) { g = Greater(x, half)  at = NonZero(g)  i = Squeeze(at)
                                                       p = Gather(x, i) },
                   else_branch = b () => (float[] q) { q = Unsqueeze(x, zero) }>
        y = Abs(z)  s = Shape(z)  rank = Size(s) }"""
    vectors = np.float32([[0, 0, 0], [0, 1, 0], [1, 2, 0]])
    agrees(text, *([x, True] for x in vectors), [vectors[1], False])


def test_a_rank_inside_a_loop():
    """One Squeeze is decided before the loop, and the other in each iteration."""
    text = """(float[n, 3] x) => (float[] y, float[] steps) {
        y, steps = Loop(three, "", x) <body = g (int64 i, bool c, float[] h) => (bool d, float[] next, float[] step) {
            d = Identity(c)  next = MatMul(h, w)  step = Squeeze(next)
        }> }"""
    agrees(text, [(1, 3)], [(2, 3)])
    text = """(float[n, 3] x) => (float[] y) {
        y = Loop(three, "", x) <body = g (int64 i, bool c, float[] h) => (bool d, float[] next) {
            d = Identity(c)  s = Squeeze(h)  r = Reshape(s, rows)  next = Concat<axis=0>(r, x)
        }> }"""
    agrees(text, [(1, 3)], [(2, 3)])


def test_a_sequence_of_tensors_whose_rank_varies():
    text = """(float[n, 3] x) => (float[] y) { none = SequenceEmpty()
        all = Loop(three, "", none) <body = g (int64 i, bool c, seq(float[]) old) => (bool d, seq(float[]) new) {
            d = Identity(c)  s = Squeeze(x)  new = SequenceInsert(old, s) }>
        y = ConcatFromSequence<axis=0, new_axis=1>(all) }"""
    agrees(text, [(1, 3)], [(2, 3)])


def test_an_item_of_a_sequence_whose_ranks_differ():
    text = """(float[2, 3] x, int64 at) => (float[] y) {
        total = ReduceSum<keepdims=0>(x)  all = SequenceConstruct(x, total, w)  y = SequenceAt(all, at) }"""
    executable = agrees(text, *([(2, 3), at] for at in (0, 1, 2, -2)))
    with pytest.raises(Error, match="position 3 is outside"):
        run(executable, normal(2, 3), np.array(3))


@pytest.mark.slow
def test_shapes_and_axes_of_dynamic_length():
    text = """(float[2, 3] x, int64[k] shape, int64[m] axes) => (float[] y, float[] z) {
        y = Reshape(x, shape)  z = ReduceSum(x, axes) }"""
    agrees(text, [(2, 3), [6], [0]], [(2, 3), [1, -1, 2], [1, 0]])


@pytest.mark.parametrize("axis", [0, 1])
def test_repeat_interleave_with_dynamic_sizes_on_every_axis(axis):
    times = "one, count, one" if axis == 0 else "one, one, count"
    text = f"""(float[a, b] x, int64[k] counts) => (float[] y) {{
        n = Shape(counts)  ones = ConstantOfShape<value = int64[1] {{1}}>(n)  none = SequenceEmpty()
        each = SplitToSequence(counts, ones)  items = SplitToSequence<axis={axis}>(x, ones)
        all = Loop(n, "", none) <body = g (int64[1] i, bool c, seq(float[]) old) => (bool d, seq(float[]) new) {{
            d = Identity(c)  count = SequenceAt(each, i)  item = SequenceAt(items, i)
            wide = Unsqueeze(item, {["one", "two"][axis]})  times = Concat<axis=0>({times})  many = Expand(wide, times)
            joined = Squeeze(many, {["zero", "one"][axis]})  new = SequenceInsert(old, joined) }}>
        y = ConcatFromSequence<axis={axis}>(all) }}"""
    agrees(text, [(3, 3), [2, 0, 1]], [(1, 1), [4]])


@pytest.mark.parametrize(
    ("counter", "condition", "given"),
    [("int64[1]", "bool", "true"), ("int64[1, 1]", "bool[1]", '""'), ("int64", "bool[]", "trues")],
)
def test_a_loops_counter_and_condition_have_their_declared_shapes(counter, condition, given):
    text = f"""(int64 n, bool true, bool[1] trues) => (int64[] counts, bool[] flags) {{
        counts, flags = Loop(n, {given}) <body = g ({counter} i, {condition} c) => (bool[] d, int64[] k, bool[] f) {{
            d = Identity(c)  k = Identity(i)  f = Not(c) }}> }}"""
    agrees(text, [3, True, [True]])


def test_state_that_gains_an_axis_in_the_first_iteration():
    text = """(int64 n, bool go, float x) => (float[] y, float[] sums) {
        y, sums = Loop(n, go, x) <body = g (int64[1] i, bool c, float[] old) => (bool d, float[] new, float[] sum) {
            f = Cast<to=1>(i)  new = Add(old, f)  sum = Neg(new)  j = Squeeze(i)  d = Less(j, three) }> }"""
    executable = agrees(text, [1, True, ()], [3, True, ()], [9, True, ()])
    for n, go in ((0, True), (2, False)):
        y, sums = run(executable, np.array(n), np.array(go), np.float32(5))
        assert (y.shape, y.item(), len(sums)) == ((), 5, 0)


def test_empty_parts_of_a_concat_may_have_other_sizes():
    text = """(float[n, c] x, int64 trips) => (float[] y, float[] z) <float[0, 1] none = {}, float[5, 0] thin = {}> {
        y = Concat<axis=1>(thin, x, thin)
        z = Loop(trips, "", none) <body = g (int64 i, bool go, float[?, ?] old) => (bool d, float[?, ?] new) {
            d = Identity(go)  new = Concat<axis=0>(old, x) }> }"""
    agrees(text, [(2, 3), 0], [(2, 3), 1], [(1, 4), 3])
