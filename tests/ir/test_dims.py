import itertools
import operator
import random

import pytest

from relaxvm.ir import dims
from relaxvm.ir.axes import slice_range
from relaxvm.ir.dims import Symbol, proofs

n, m = Symbol("n"), Symbol("m")


def test_equal_sizes_have_one_spelling():
    assert 4 * (n // 4) + n % 4 == n
    assert (n + 1) * (m - 1) == m * n - n + m - 1
    assert n * m * 384 // (n * m * 32) == 12
    assert ((n + 1) // 2 + 1) // 2 == (n + 3) // 4
    assert dims.minimum(dims.minimum(n, 512), n) == dims.minimum(n, 512)


def test_symbols_with_one_name_stay_distinct():
    assert Symbol("n") != n


@pytest.mark.parametrize("shape", [(n, 7, 7, 3), (n, m, 384), (2, m + 1, (n + 1) // 2), (1, 5, 1)])
def test_an_unflattened_offset_flattens_to_itself(shape):
    offset = Symbol("offset")
    assert dims.flatten(dims.unflatten(offset, shape), shape) == offset


def test_unknown_sizes_are_not_assumed_equal_when_broadcasting():
    size = dims.broadcast(n, m)
    assert [dims.substitute(size, {n: a, m: b}) for a, b in [(1, 5), (5, 1), (0, 1), (1, 1)]] == [5, 5, 0, 1]
    assert dims.broadcast(size, n) == size


@pytest.mark.parametrize("seed", range(20))
def test_simplification_keeps_values_and_bounds(seed):
    draw = random.Random(seed)
    lane, signed, inner = Symbol("lane", 4), Symbol("signed", signed=True), Symbol("inner", n + 1)
    points = [
        {
            n: (size := draw.randrange(9)),
            lane: draw.randrange(4),
            signed: draw.randint(-9, 9),
            inner: draw.randint(0, size),
        }
        for _ in range(12)
    ]
    pool = [(symbol, [point[symbol] for point in points]) for symbol in points[0]]
    pool += [(number, [number] * len(points)) for number in (-3, 1, 2, 4, 6, 8)]
    functions = [operator.add, operator.sub, operator.mul, dims.minimum, dims.maximum, dims.floordiv, dims.mod]
    for _ in range(80):
        (a, a_values), (b, b_values), function = draw.choice(pool), draw.choice(pool), draw.choice(functions)
        if function in (dims.floordiv, dims.mod) and 0 in b_values:
            continue
        plain = {dims.minimum: min, dims.maximum: max, dims.floordiv: operator.floordiv, dims.mod: operator.mod}
        result, values = function(a, b), list(map(plain.get(function, function), a_values, b_values))
        assert [dims.substitute(result, point) for point in points] == values
        assert dims.lower(result) <= min(values) <= max(values) <= dims.upper(result)
        assert not dims.at_most(a, b) or all(map(operator.le, a_values, b_values))
        if len(str(result)) < 60:
            pool.append((result, values))


@pytest.mark.parametrize(("h", "w"), [(n, m), (5, m), (n, 6), (5, 6), (n + 1, m + 2), (2 * n, (m + 1) // 2), (n, n)])
def test_indices_simplify_alike_for_symbolic_and_constant_divisors(h, w):
    c = Symbol("c")
    i, pixel, plane = Symbol("i", is_index=True), Symbol("pixel", h * w), Symbol("plane", c)
    y, x = Symbol("y", h), Symbol("x", w)
    assert w * (i // w) + i % w == i
    assert w * (i // w % h) + i % w == i % (h * w)
    assert w * (pixel // w % h) + pixel % w == pixel
    assert h * w * (i // (h * w) % c) + w * (i // w % h) + i % w == i % (c * h * w)
    assert i // w // h == i // (h * w)
    assert (i % (h * w) // w, i % (h * w) % w) == (i // w % h, i % w)
    assert dims.unflatten(dims.flatten((plane, y, x), (c, h, w)), (c, h * w)) == (plane, y * w + x)
    assert dims.unflatten(plane * h * w + pixel, (c, h, w)) == (plane, pixel // w, pixel % w)
    assert ((i * w + x) // (h * w), (i * w + x) % (h * w)) == (i // h, i % h * w + x)
    row, column = Symbol("row", 2 * h), Symbol("column", 2 * w)
    shuffled = dims.unflatten(dims.flatten((plane, row, column), (c, 2 * h, 2 * w)), (c, h, 2, w, 2))
    assert shuffled == (plane, row // 2, row % 2, column // 2, column % 2)


def test_sizes_keep_the_spelling_that_tuning_keys_have():
    assert [str(size) for size in (n // m // 2, n % 8 % 4, (n * m + 1) // m)] == [
        "(n // m) // 2",
        "(n % 8) % 4",
        "(n*m + 1) // m",
    ]


@pytest.mark.parametrize("seed", range(12))
def test_index_arithmetic_keeps_values_even_where_a_size_is_zero(seed):
    draw = random.Random(seed)
    sizes = [n, m, n * m, 2 * m, m + 1, n * (m + 1), (m + 1) // 2, 2, 3, 4]
    indices = [Symbol("i", size) for size in draw.sample(sizes, 3)] + [Symbol("free", is_index=True)]
    points = []
    for a, b in [*itertools.product(range(5), repeat=2)] * 2:
        point = {n: a, m: b}
        limits = [40 if index.limit is None else dims.substitute(index.limit, point) for index in indices]
        # An index with a limit of 0 has no value, and nor has whatever is computed from it.
        values = [draw.choice([draw.randrange(limit), limit - 1]) if limit else None for limit in limits]
        points.append(point | dict(zip(indices, values, strict=True)))
    pool = [(index, [point[index] for point in points]) for index in indices]
    formulas = [
        lambda a, b, c, d, divmod: a * c + b,
        lambda a, b, c, d, divmod: a - b + 1,
        lambda a, b, c, d, divmod: divmod(a, c)[0],
        lambda a, b, c, d, divmod: divmod(a, c)[1],
        lambda a, b, c, d, divmod: divmod(a * c + b, c * d)[0],
        lambda a, b, c, d, divmod: divmod(a * c + b, c * d)[1],
        lambda a, b, c, d, divmod: divmod(divmod(a, c)[0] + 1, d)[0],
        lambda a, b, c, d, divmod: divmod(divmod(a, c * d)[1], c)[0],
        lambda a, b, c, d, divmod: divmod(divmod(a, c)[0] + b, d)[1] * c + divmod(a, c)[1],
    ]
    for _ in range(40):
        (a, a_values), (b, b_values), formula = draw.choice(pool), draw.choice(pool), draw.choice(formulas)
        c, d, dividends = draw.choice(sizes), draw.choice(sizes), []

        def symbolic_divmod(x, y, dividends=dividends):
            dividends.append((x, y))
            return dims.floordiv(x, y), dims.mod(x, y)

        result, values = formula(a, b, c, d, symbolic_divmod), []
        for point, x, y in zip(points, a_values, b_values, strict=True):
            known = {symbol: value for symbol, value in point.items() if value is not None}
            # A multiple of a size cancels with it, even if both are 0.
            cancels = any(dims.mod(p, q) == 0 and dims.substitute(q, known) == 0 for p, q in dividends)
            if x is None or y is None or cancels:
                values.append(None)
                continue
            c_value, d_value = dims.substitute(c, known), dims.substitute(d, known)
            values.append(value := formula(x, y, c_value, d_value, lambda p, q: divmod(p, q) if q else (0, p)))
            assert dims.substitute(result, known) == value
            assert dims.lower(result) <= value <= dims.upper(result)
            assert value < c_value or not dims.at_most(result, c - 1)
        if len(str(result)) < 50:
            pool.append((result, values))


def test_a_proof_gives_up_after_a_bounded_number_of_steps(monkeypatch):
    """The claim holds at every sample point, and has 60**3 ways of replacing three atoms."""
    sizes = [Symbol("size") for _ in range(60)]
    smaller, larger = sum(size // 2 for size in sizes), sum(sizes)
    steps, lower_bounds = itertools.count(), proofs._lower_bounds
    monkeypatch.setattr(
        proofs, "_lower_bounds", lambda dim: (b for b, _ in zip(lower_bounds(dim), steps, strict=False))
    )
    assert not dims.at_most(smaller, larger) and 0 < next(steps) < 100
    assert dims.at_most(sum(size // 2 for size in sizes[:3]), sum(sizes[:3]))


def test_pooled_sizes_round_toward_zero():
    for window, stride in itertools.product(range(1, 6), range(1, 4)):
        size = dims.pooled(n - window, stride)
        values = [dims.substitute(size, {n: length}) for length in range(12)]
        assert values == [max(int((length - window) / stride) + 1, 0) for length in range(12)]
        assert dims.lower(size) <= min(values) <= max(values) <= dims.upper(size)


def test_slices_of_a_dynamic_axis_follow_python():
    bounds = [-(2**63), -6, -2, 0, 1, 3, 9, 2**63 - 1]
    for start, stop, step in itertools.product(bounds, bounds, [1, 2, -1, -3]):
        first, length = slice_range(n, start, stop, step)
        for size in range(7):
            # Unlike Python, ONNX moves a backward slice's start up to the first element.
            expected = list(range(size))[max(start, -size) : stop : step]
            assert [
                dims.substitute(first + i * step, {n: size}) for i in range(dims.substitute(length, {n: size}))
            ] == expected
