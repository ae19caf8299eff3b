import itertools
import runpy
from pathlib import Path

import numpy as np
import pytest

import relaxvm
from relaxvm import Error, ir
from relaxvm.ir.types import TensorType
from tests.support import assert_close, both_devices, evaluate, module_of, normal, run

VECTOR = ("float32", ["n"])


def test_the_example_runs(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "reproducer.py"))
    assert "fused_conv2d_add_relu" in capsys.readouterr().out


def test_numbers_arrays_and_dimensions_mix_with_values():
    x, w = normal(3, 4), normal(2, 3)
    module = module_of(lambda x: (w @ x - 1) / x.shape[1], ("float32", [3, "n"]))
    assert_close(run(relaxvm.compile(module), x), [(w @ x - 1) / 4])


def test_a_dict_names_the_outputs():
    executable = relaxvm.compile(module_of(lambda x: {"twice": ir.concat([x, x], 0)}, VECTOR))
    assert executable.outputs == [("twice", "float32", ("n*2",))]


def test_compiling_changes_neither_the_module_nor_sees_later_changes_to_arrays():
    w = np.ones((4, 4), np.float32)
    module = module_of(lambda x: ir.relu(x @ w), ("float32", [1, 4]))
    w[:] = 0
    before = str(module)
    for _ in range(2):
        assert_close(run(relaxvm.compile(module), np.ones((1, 4), np.float32)), [np.full((1, 4), 4, np.float32)])
    assert str(module) == before


def test_printing_shows_types_and_regions():
    text = str(module_of(lambda x, c: ir.if_else(c, lambda: x + 1, lambda: x), VECTOR, ("bool", [])))
    assert "def main(%x0: float32[n], %x1: bool[]):" in text
    assert "float32[n] = add(%x0, float32(1.0))" in text
    assert "else():" in text


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: x + np.ones(3, np.float32), r"cannot broadcast the shapes \[2, 4\] and \[3\]"),
        (lambda x: x + np.ones(4, np.int64), "float32 and int64"),
        (lambda x: x @ x, r"cannot multiply matrices of shapes \[2, 4\] and \[2, 4\]"),
        (lambda x: ir.reshape(x, [3, -1]), r"cannot reshape \[2, 4\] to \[3, -1\]"),
        (lambda x: ir.softmax(x, 2), "axis 2 is outside a tensor of rank 2"),
        (lambda x: ir.cast(x, "int32") * 0.5, "cannot use 0.5 as a value of type int32"),
        (lambda x: x if x > 0 else -x, "use ir.if_else"),
        (lambda x: ir.conv(x, x), "spatial axes"),
        (lambda x: ir.make_tuple(x, x), "must return tensors"),
    ],
)
def test_mistakes_are_explained(body, message):
    with pytest.raises(Error, match=message):
        module_of(body, ("float32", [2, 4]))


@both_devices
def test_functions_call_each_other_at_different_sizes(target):
    module = ir.Module()

    @module.function(x=VECTOR)
    def doubled(x):
        return ir.concat([x, x * 2], 0), x

    @module.function(a=("float32", ["k"]))
    def main(a):
        longer, same = ir.call(doubled, a)
        return ir.call(doubled, longer)[0] + ir.reduce_sum(same)

    executable = relaxvm.compile(module, target)
    assert_close(run(executable, np.float32([1, 2])), [np.float32([1, 2, 2, 4, 2, 4, 4, 8]) + 3])
    assert_close(relaxvm.VirtualMachine(executable)["doubled"](np.float32([5])), [np.float32([5, 10]), np.float32([5])])


@both_devices
def test_a_branch_chooses_between_closures(target):
    module = ir.Module()
    scale = module.function(k=VECTOR, x=VECTOR)(lambda k, x: k * x)

    @module.function(k=VECTOR, x=VECTOR)
    def shift(k, x):
        return k + x

    @module.function(c=("bool", []), x=VECTOR)
    def main(c, x):
        function = ir.if_else(c, lambda: ir.closure(scale, x + 1), lambda: ir.closure(shift, x + 2))
        return ir.call(function, x * 10)

    executable = relaxvm.compile(module, target)
    assert_close(run(executable, True, np.float32([1, 2])), [np.float32([20, 60])])
    assert_close(run(executable, False, np.float32([1, 2])), [np.float32([13, 24])])


@both_devices
def test_a_loop_carries_a_tuple_that_grows_and_stops_on_a_condition(target):
    def step(iteration, state):
        history, total = ir.get_item(state, 0), ir.get_item(state, 1)
        history = ir.concat([history, ir.reshape(total + iteration, [1])], 0)
        return total < 20, ir.make_tuple(history, ir.reduce_sum(history)), total

    def main(x):
        state, totals = ir.loop(step, [ir.make_tuple(x, ir.reduce_sum(x))])
        return ir.get_item(state, 0), totals

    assert_close(
        evaluate(main, np.float32([1, 2]), target=target),
        [np.float32([1, 2, 3, 7, 15, 31]), np.float32([3, 6, 13, 28])],
    )


@both_devices
def test_a_size_can_come_from_data(target):
    executable = relaxvm.compile(module_of(lambda count: ir.iota(*ir.read_dims(count)) * 2, ("int64", [])), target)
    assert_close(run(executable, 3), [np.int64([0, 2, 4])])
    assert_close(run(executable, 0), [np.int64([])])
    with pytest.raises(Error, match=r"the shape \[-1\] has a negative size"):
        run(executable, -1)


@both_devices
def test_kernels_and_bytecode_agree_on_every_division_of_sizes(target):
    def main(numbers):
        a, b = ir.read_dims(numbers)
        return ir.reduce_sum(ir.iota(a // b + 20) * 0 + 1), ir.iota(a // b + 20), ir.iota(1) + a % b

    executable = relaxvm.compile(module_of(main, ("int64", [2])), target)
    for a, b in itertools.product([-7, 0, 7], [-2, 0, 2]):
        quotient, remainder = divmod(a, b) if b else (0, a)
        assert_close(run(executable, [a, b]), [quotient + 20, np.arange(quotient + 20), [remainder]])


def test_the_verifier_finds_a_value_that_leaks_from_a_branch():
    def main(x, c):
        inside = []
        ir.if_else(c, lambda: inside.append(-x) or x, lambda: x)
        return inside[0]

    with pytest.raises(Error, match="outside the scope"):
        relaxvm.compile(module_of(main, VECTOR, ("bool", [])))


def test_the_verifier_finds_a_wrong_type_and_a_wrong_order():
    module = module_of(lambda x: ir.exp(-x), VECTOR)
    nodes = module.functions["main"].body.nodes
    nodes.reverse()
    with pytest.raises(Error, match="outside the scope"):
        ir.verify(module)
    nodes.reverse()
    nodes[-1].output.type = TensorType("float32", (3,))
    with pytest.raises(Error, match=r"should be float32\[n\], not float32\[3\]"):
        ir.verify(module)
