"""What stays in a CPU's vector loops, by their TIR: dynamic sizes add nothing slow, and short axes waste no lanes."""

import os

import numpy as np
import pytest

import relaxvm
from benchmarks.sweep.steps import graph_of
from relaxvm import pipeline
from relaxvm.codegen.kernels.loop_nest import stride_if_not_broadcast
from relaxvm.codegen.kernels.table import KernelTable
from relaxvm.codegen.tir.nodes import Assign, DoWhile, For, If, Lane, Load
from relaxvm.ir import dims, scalar
from tests.support import assert_close, normal, onnx_model, onnx_runtime, run

RECIPE = pipeline.Recipe.of("llvm -mtriple=x86_64-linux-gnu -mcpu=x86-64-v4", (), None, winograd=True)
# The others read where their data says, or gather in the branches that a few sizes take.
STRIDED_TEMPLATES = "generic", "rows", "planar", "windows", "matmul", "conv", "winograd", "bands"
SEEDS = range(*map(int, os.environ.get("RELAXVM_TEST_SEEDS", "0:60").split(":")))


def kernels_of(model):
    """Each with the name of its template."""
    module, table = RECIPE.lowered(RECIPE.module_of(model, None)), KernelTable(RECIPE.target)
    kernels = table.build(module, lambda *_: None, lambda *_: None)
    return [(kernel, table.debug_info.kernels[kernel.name].template) for kernel in kernels]


def assignments(statements):
    for statement in statements:
        if isinstance(statement, Assign):
            yield statement
        elif isinstance(statement, For | If | DoWhile):
            yield from assignments(statement.body)


def parts_of(kernel):
    roots = (root for item in assignments(kernel.body) for root in (item.destination, item.value))
    return (part for root in roots for part in scalar.walk(root))


def lanes_in(dim):
    return [symbol for symbol in dims.symbols_of([dim]) if isinstance(symbol, Lane)]


def divides_lanes(dim):
    """At run time. A function of the lane alone is a constant."""
    atoms = [atom for monomial in dims.terms(dim) for atom in monomial if isinstance(atom, dims.Apply)]
    varying = [atom for atom in atoms if lanes_in(atom) and len(atom.symbols) > 1]
    return any(atom.function in ("floordiv", "mod") or any(map(divides_lanes, atom.args)) for atom in varying)


def is_gather(part, positions):
    """Unless it reads at `positions` from data, which must be gathered whatever the sizes."""
    if not isinstance(part, Load) or not part.symbols.isdisjoint(positions):
        return False
    strides = [stride_if_not_broadcast(part, lane) for lane in lanes_in(part.offset)]
    return any(not isinstance(stride, int) or abs(stride) > 8 for stride in strides)


def slow_parts(model):
    """Each kind that there is, with the name of a kernel that has it."""
    found = {}
    for kernel, template in kernels_of(model):
        parts = list(parts_of(kernel)) if template in STRIDED_TEMPLATES else []
        positions = {part.symbol for part in parts if isinstance(part, scalar.Lookup)}
        for part in parts:
            if any(map(divides_lanes, part.indices())):
                found["division"] = kernel.name
            if is_gather(part, positions):
                found["gather"] = kernel.name
    return found


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.sampled
def test_dynamic_sizes_add_no_division_or_gather(seed):
    graph, _ = graph_of(seed)
    rank = graph.input.ndim
    if slow := slow_parts(graph.model([True] * rank if seed % 2 else graph.partly_dynamic)):
        fixed = slow_parts(graph.model([False] * rank))
        assert {kind: name for kind, name in slow.items() if kind not in fixed} == {}, str(graph)


def lane_use(kernel):
    """The share of its arithmetic's lanes that are known to be active, in the best of its statements."""
    statements = [item for item in assignments(kernel.body) if isinstance(item.value, scalar.Op)]
    lanes = [lane for item in statements for lane in item.value.symbols if isinstance(lane, Lane)]
    return max((lane.active / lane.width for lane in lanes if isinstance(lane.active, int)), default=0)


@pytest.mark.parametrize("sizes", ["70, 90", "h, w"])
@pytest.mark.parametrize(
    ("shape", "body"),
    [
        ("1, 1, {}", "y = MaxPool<kernel_shape=[9, 9], pads=[4, 4, 4, 4]>(x)"),
        ("1, 3, {}", "p = AveragePool<kernel_shape=[3, 3], strides=[2, 2]>(x)  y = Relu(p)"),
        ("1, 3, {}", "y = Conv<group=3>(x, filters)"),
        ("1, 1, {}", "y = Conv<strides=[2, 2]>(x, filters)"),
        ("1, 21, {}", "y = Softmax<axis=1>(x)"),
        ("1, 21, {}", "y = CumSum(x, one)"),
        ("1, 21, {}", "i = ArgMax<axis=1>(x)  y = Cast<to=1>(i)"),
        ("{}, 3", "y = LogSoftmax(x)"),
        ("{}, 2", "y = ReduceL2<axes=[2]>(x)"),
        ("{}, 3", "y = Mul(x, colours)"),
        ("{}, 3", "t = Transpose<perm=[2, 0, 1]>(x)  y = Neg(t)"),
        ("{}, 2", "n = Neg(x)  y = Concat<axis=2>(x, n)"),
        ("{}, 3", "n = Neg(x)  y = Concat<axis=1>(x, n)"),
    ],
)
def test_short_axes_get_one_pass_with_whole_vectors(shape, body, sizes):
    constants = {"filters": normal(3, 1, 3, 3), "colours": normal(3), "one": np.int64(1)}
    model = onnx_model(f"(float[{shape.format(sizes)}] x) => (y) {{ {body} }}", **constants)
    (kernel,) = (kernel for kernel, _ in kernels_of(model) if "iota" not in kernel.name or "max" in kernel.name)
    assert lane_use(kernel) == 1
    assert slow_parts(model) == {}


@pytest.mark.parametrize("function", ["Pow(g, exponent)", "Tanh(g)", "Asinh(g)"])
def test_costly_functions_of_a_few_gathered_columns_take_whole_vectors(function):
    body = f"d = DepthToSpace<blocksize=2>(x)  g = GatherElements<axis=1>(d, at)  y = {function}"
    text = f"(float[1, 16, 20, 40] x) => (y) {{ {body} }}"
    at = np.random.default_rng(0).integers(0, 4, (1, 2, 40, 80))
    model, x = onnx_model(text, at=at, exponent=np.float32(0.3)), abs(normal(1, 16, 20, 40))
    ((kernel, _),) = kernels_of(model)
    assert lane_use(kernel) == 1
    assert_close(run(relaxvm.compile(model), x), onnx_runtime(model, x))


def reader_of_one_channel(sizes, reader, x):
    """Its kernel, once its result for `x` has been checked."""
    text = f"(float[{sizes}] x) => (y) {{ channel = Gather<axis=2>(x, at)  y = {reader} }}"
    model = onnx_model(text, at=np.int64([1]))
    assert_close(run(relaxvm.compile(model), x), onnx_runtime(model, x))
    ((kernel, _),) = kernels_of(model)
    return kernel


@pytest.mark.parametrize("sizes", ["1, 900, 40", "b, t, 40"])
def test_a_softmax_of_one_strided_column_takes_whole_vectors_along_it(sizes):
    kernel = reader_of_one_channel(sizes, "Softmax<axis=1>(channel)", normal(1, 900, 40))
    assert "row" in {buffer.name for buffer in kernel.scratch}


def test_so_does_a_reduction_whose_rows_are_long():
    kernel = reader_of_one_channel("b, 900, c", "ReduceMax<axes=[1]>(channel)", normal(1, 900, 40))
    assert [buffer.name for buffer in kernel.scratch] == []  # where the totals of neighbouring lines would be


@pytest.mark.parametrize("reader", ["Neg(channel)", "Softmax<axis=1>(channel)"])
def test_one_of_a_few_dynamic_channels_is_read_at_a_fixed_stride(reader):
    kernel = reader_of_one_channel("h, w, c", reader, normal(9, 70, 3))
    loads = [part for part in parts_of(kernel) if isinstance(part, Load) and part.buffer.name == "in0"]
    assert 3 in {load.stride(lane) for load in loads for lane in lanes_in(load.offset)}


def test_embeddings_are_normalized_along_their_rows():
    text = "(int64[b, t] ids) => (y) { e = Gather(table, ids)  y = LayerNormalization(e, scale) }"
    ((kernel, _),) = kernels_of(onnx_model(text, table=normal(50, 384), scale=normal(384)))
    assert not any(
        isinstance(part, scalar.Lookup) and lanes_in(dims.product(part.position.symbols)) for part in parts_of(kernel)
    )


def test_group_normalization_of_unknown_channels_divides_no_index():
    text = """(float[n, c, h, w] x) => (y) {
        groups = Reshape(x, grouped)  normalized = InstanceNormalization(groups, ones, ones)
        shape = Shape(x)  image = Reshape(normalized, shape)  y = Mul(image, scale)
    }"""
    constants = {"grouped": np.int64([0, 4, -1]), "ones": np.ones(4, np.float32), "scale": normal(8, 1, 1)}
    assert slow_parts(onnx_model(text, **constants)) == {}
