"""`ir.compute`, against NumPy."""

import numpy as np
import pytest

import relaxvm
from relaxvm import Error, ir
from tests.support import BothModes, assert_close, both_devices, kernel_names, module_of, normal, run

MATRIX = ("float32", ["n", "m"])


def rows_and_columns(x):
    return np.ogrid[: x.shape[0], : x.shape[1]]


def window_sums(x):
    n, m = x.shape
    return ir.compute((n, m - 2), lambda i, j: ir.sum_over(3, lambda k: x[i, j + k]))


def distances(x):
    n, m = x.shape
    return ir.compute((n, n), lambda i, j: ir.sqrt(ir.sum_over(m, lambda k: (x[i, k] - x[j, k]) ** 2)))


def largest_of_sums(x):
    n, m = x.shape
    return ir.compute((n,), lambda i: ir.max_over(m, lambda j: ir.sum_over(m, lambda k: x[i, j] * x[0, k]) + x[i, j]))


def elements(function):
    return lambda x: ir.compute(x.shape, lambda i, j: function(x, i, j))


FORMULAS = {
    "lag": (elements(lambda x, i, j: x[i, j] - x[i, (j + 7) % x.shape[1]]), lambda x: x - np.roll(x, -7, 1)),
    "from the end": (elements(lambda x, i, j: x[i - 1, j - 1] + x[-1, 0]), lambda x: np.roll(x, 1, (0, 1)) + x[-1, 0]),
    "reversed": (elements(lambda x, i, j: x[i, x.shape[1] - 1 - j]), lambda x: x[:, ::-1]),
    "halved": (
        elements(lambda x, i, j: x[i // 2, j // 3]),
        lambda x: x.repeat(2, 0).repeat(3, 1)[: len(x), : x.shape[1]],
    ),
    "clamped": (
        elements(lambda x, i, j: x[i, ir.minimum(j + 1, x.shape[1] - 1)]),
        lambda x: np.concatenate([x[:, 1:], x[:, -1:]], 1),
    ),
    "triangle": (elements(lambda x, i, j: ir.where(j <= i, x[i, j], 0)), np.tril),
    "positions": (
        elements(lambda x, i, j: ir.cast((i - j) // 2, "float32")),
        lambda x: (np.subtract(*rows_and_columns(x)) // 2).astype(np.float32),
    ),
    "from data": (
        elements(lambda x, i, j: x[i, ir.cast(x[i, j] > 0, "int64")]),
        lambda x: np.take_along_axis(x, (x > 0).astype(int), 1),
    ),
    "constant": (elements(lambda x, i, j: 1.5), lambda x: np.full_like(x, 1.5)),
    "transposed": (lambda x: ir.compute(x.shape[::-1], lambda j, i: x[i, j] * 2), lambda x: x.T * 2),
    "windows": (window_sums, lambda x: x[:, :-2] + x[:, 1:-1] + x[:, 2:]),
    "distances": (distances, lambda x: np.sqrt(((x[:, None] - x) ** 2).sum(2))),
    "nested": (largest_of_sums, lambda x: (x * x[0].sum() + x).max(1)),
    "least": (
        lambda x: ir.compute(x.shape[1:], lambda j: ir.min_over(x.shape[0], lambda i: x[i, j])),
        lambda x: x.min(0),
    ),
}


@both_devices
@pytest.mark.parametrize("sizes", [["n", "m"], [5, 37]], ids=["dynamic", "fixed"])
@pytest.mark.sampled
def test_formulas(sizes, target):
    module = module_of(lambda x: [formula(x) for formula, _ in FORMULAS.values()], ("float32", sizes))
    executable = relaxvm.compile(module, target)
    for x in [normal(5, 37), normal(1, 2), normal(20, 3)][: 3 if "n" in sizes else 1]:
        assert_close(run(executable, x), [expected(x) for _, expected in FORMULAS.values()])


def test_a_formula_fuses_with_its_neighbours_and_gathers_nothing(tmp_path):
    lag = FORMULAS["lag"][0]
    executable = relaxvm.compile(
        module_of(lambda x: ir.relu(lag(x)) + 1, MATRIX), "llvm -mcpu=x86-64-v4", dump=tmp_path
    )
    assert len(kernel_names(executable)) == 1
    (assembly,) = (path.read_text() for path in tmp_path.glob("kernels/*.s"))
    assert "vsubps" in assembly and "vgather" not in assembly


def test_a_sum_fuses_with_its_terms_and_with_what_follows():
    assert len(kernel_names(relaxvm.compile(module_of(distances, normal(50, 60))))) == 1


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (lambda x, j: j + 1, "the index 4 is outside axis 1, which has 4 elements"),
        (lambda x, j: -2 * j, "the index -6 is outside axis 1, which has 4 elements"),
        (lambda x, j: j * j, "index [49] is outside an axis of size 4"),
        (lambda x, j: (j + 3) % 6, "index [45] is outside an axis of size 4"),
        (lambda x, j: ir.cast(x[0, j], "int32"), "index 9 is outside an axis of size 4"),
    ],
)
def test_indices_are_checked(index, message):
    body, x = elements(lambda x, i, j: x[i, index(x, j)]), np.full((1, 4), 9, np.float32)
    vm = BothModes(relaxvm.compile(module_of(body, MATRIX)), threads=1)
    with pytest.raises(Error, match=message):
        vm.run({"x0": x})
    assert vm.run({"x0": x[:, :0]})[0].shape == (1, 0)
    with pytest.raises(Error, match=message):
        BothModes(relaxvm.compile(module_of(body, x)), threads=1).run({"x0": x})


def test_a_remainder_cannot_read_an_empty_axis():
    body = lambda x: ir.compute((3,), lambda j: x[j % x.shape[0]])  # noqa: E731
    vm = BothModes(relaxvm.compile(module_of(body, ("float32", ["n"]))))
    assert vm.run({"x0": np.float32([1, 2])})[0].tolist() == [1, 2, 1]
    with pytest.raises(Error, match="outside axis 0, which has 0 elements"):
        vm.run({"x0": np.float32([])})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: ir.compute(x.shape, lambda i: x[i, i]), "expected a function of 2 indices"),
        (elements(lambda x, i, j: x[i]), "takes 2 indices"),
        (elements(lambda x, i, j: x[i, :]), "use slice_axis"),
        (elements(lambda x, i, j: x[i, x[i, j]]), "an index is not defined for float32"),
        (elements(lambda x, i, j: ir.where(i == j, 1.0, 0.0)), "use ir.equal"),
        (elements(lambda x, i, j: x[i, j] if i < j else 0), "no truth value"),
        (lambda x: ir.compute(x.shape[:1], lambda i: x), "must give one element"),
        (lambda x: ir.compute(3, lambda i: i), "a shape must be a tuple"),
    ],
)
def test_mistakes_are_explained(body, message):
    with pytest.raises(Error, match=message):
        module_of(body, MATRIX)
