import math

import numpy as np
import pytest

from relaxvm import dtypes, ir
from relaxvm.ir import ops
from tests.support import assert_equal, both_devices, evaluate, every_target

SPECIALS = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-40, -1e-40, 3e38, -3e38, 88.7, 88.8, -87.4, -100, -105]
erf, erfc = np.vectorize(math.erf), np.vectorize(math.erfc)
FUNCTIONS = {
    ops.exp: np.exp,
    ops.log: np.log,
    ops.log1p: np.log1p,
    ops.tanh: np.tanh,
    ops.erf: erf,
    ops.sigmoid: lambda x: 1 / (1 + np.exp(-x)),
    ops.gelu: lambda x: np.where(x == -np.inf, 0, x * erfc(-x / math.sqrt(2)) / 2),
}
RARER_FUNCTIONS = {
    getattr(ops, name): getattr(np, name)
    for name in ("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "expm1")
}


@every_target
def test_transcendental_functions_are_within_a_few_units_in_the_last_place(target):
    sweep = np.geomspace(1e-38, 1e38, 3000)
    x = np.float32([*SPECIALS, *sweep, *-sweep, *np.linspace(-110, 110, 5001), *np.linspace(-7, 7, 20001)])
    results = evaluate(lambda x: [function(x) for function in FUNCTIONS], x, target=target)
    for (function, exact), result in zip(FUNCTIONS.items(), results, strict=True):
        with np.errstate(all="ignore"):
            expected = exact(x.astype(np.float64)).astype(np.float32)
        atol = {ops.gelu: 1.5e-7, ops.sigmoid: 2e-38}.get(function, 3e-45)
        np.testing.assert_allclose(result, expected, rtol=6e-7, atol=atol, err_msg=function.op.name)


@every_target
def test_circular_and_hyperbolic_functions_are_accurate_for_all_arguments(target):
    sweep, quarter_turns = np.geomspace(1e-38, 3e38, 3000), np.arange(1, 400_000, 37) * np.pi / 2
    edges = [89.4, 89.5, 1, -1, *(1 + np.geomspace(1e-7, 1, 100)), *(1 - np.geomspace(1e-7, 1, 100))]
    x = np.float32([*SPECIALS, *edges, *sweep, *-sweep, *quarter_turns, *np.linspace(-7, 7, 10001)])
    results = evaluate(lambda x: [function(x) for function in RARER_FUNCTIONS], x, target=target)
    for (function, exact), result in zip(RARER_FUNCTIONS.items(), results, strict=True):
        with np.errstate(all="ignore"):
            expected = exact(x.astype(np.float64)).astype(np.float32)
        np.testing.assert_allclose(result, expected, rtol=5e-7, atol=3e-45, err_msg=function.op.name)
        assert np.array_equal(np.signbit(result[:2]), np.signbit(expected[:2])) or np.isnan(expected[0])
    assert np.nanmax(np.abs(results[:2])) == 1


@every_target
def test_powers_and_remainders_are_exact_where_float32_can_hold_them(target):
    sizes = [*np.geomspace(1e-42, 3e38, 40), *range(12), 0.5, 0.1, 2.2, 1.0001, 1e4, 2**23 + 1, 2**24, np.inf, np.nan]
    a, b = (grid.ravel() for grid in np.meshgrid(*[np.float32([*sizes, *np.negative(sizes, dtype=float)])] * 2))
    powers, remainders = evaluate(lambda a, b: (a**b, ops.fmod(a, b)), a, b, target=target)
    with np.errstate(all="ignore"):
        exact = a.astype(np.float64) ** b
        expected = exact.astype(np.float32)
        np.testing.assert_array_equal(remainders, np.fmod(a, b))
    np.testing.assert_allclose(powers, expected, rtol=1.2e-7, atol=2e-45)
    np.testing.assert_array_equal(powers[exact == expected], expected[exact == expected])


@every_target
def test_float16_converts_exactly(target):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    finite = np.sort(halves[np.isfinite(halves)]).astype(np.float32)
    ties = (finite[1:] + finite[:-1]) / 2
    floats = np.float32([*SPECIALS, 65519.9, 65520, *ties, *np.nextafter(ties, 1), *np.nextafter(ties, -1)])
    wide, narrow = evaluate(lambda a, b: (ir.cast(a, "float32"), ir.cast(b, "float16")), halves, floats, target=target)
    np.testing.assert_array_equal(wide, halves.astype(np.float32))
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(narrow, floats.astype(np.float16))


@every_target
def test_nan_survives_every_maximum_and_minimum(target):
    x = np.ones((1, 3, 20, 19), np.float32)
    x[0, 1, 7, 18] = np.nan

    def body(x):
        pairs = ir.maximum(x, x * 0 + 2), ir.minimum(ir.where(x > 0, x, 0), x)
        return (
            ir.relu(x),
            ir.clip(x, 0, 6),
            *pairs,
            ir.reduce_max(x, 3),
            ir.reduce_min(x, 1),
            ir.pool(x, "max", 3, strides=3),
        )

    assert [np.isnan(result).sum() for result in evaluate(body, x, target=target)] == [1] * 7


@both_devices
def test_casts_to_integers_saturate(target):
    x = np.float32([np.nan, np.inf, -1e9, -1.9, 1.9, 127.5])
    assert evaluate(lambda x: ir.cast(x, "int8"), x, target=target)[0].tolist() == [0, 127, -128, -1, 1, 127]


@both_devices
@pytest.mark.parametrize("source", ["float32", "float64"])
def test_casts_saturate_at_every_width(source, target):
    powers = 2.0 ** np.array([0, 7, 8, 15, 16, 31, 32, 63, 64, 100])
    sizes = np.array([0, 0.5, *powers], source)
    x = np.concatenate([sizes, np.nextafter(sizes, 0), -sizes, np.nextafter(-sizes, -np.inf)])
    results = evaluate(lambda x: [ir.cast(x, dtype) for dtype in dtypes.INTEGERS], x, target=target)
    for dtype, result in zip(dtypes.INTEGERS, results, strict=True):
        least, greatest = dtypes.limits(dtype)
        assert result.tolist() == [min(max(int(number), least), greatest) for number in x]


@every_target
@pytest.mark.parametrize("dtype", ["int16", "int32", "int64"])
def test_narrowing_writes_nothing_past_a_tail_of_one(dtype, target):
    x = np.arange(17, dtype=dtype)
    results = evaluate(lambda x: [ir.cast(x, narrow) for narrow in ("int8", "uint16", "uint32")], x, target=target)
    assert all(result.tolist() == x.tolist() for result in results)


@both_devices
def test_integer_division_never_traps(target):
    a, b = np.int32([5, -(2**31), 7, -7]), np.int32([0, -1, -2, 2])
    quotient, remainder = evaluate(lambda a, b: (a / b, ir.mod(a, b)), a, b, target=target)
    assert (quotient.tolist(), remainder.tolist()) == ([0, -(2**31), -3, -3], [0, 0, -1, 1])


@both_devices
def test_a_long_sum_does_not_stall(target):
    assert evaluate(ir.reduce_mean, np.full(5_000_001, 0.1, np.float32), target=target)[0] == pytest.approx(
        0.1, rel=3e-5
    )


@both_devices
def test_log_softmax_keeps_a_tiny_log_probability(target):
    (result,) = evaluate(lambda x: ir.softmax(x, log=True), np.float32([[0, -18, -18], [2, 2, -np.inf]]), target=target)
    np.testing.assert_allclose(
        result, [[-2 * math.exp(-18), -18, -18], [-math.log(2), -math.log(2), -np.inf]], rtol=1e-6
    )


@both_devices
@pytest.mark.parametrize("dtype", dtypes.NUMBERS)
def test_folding_gives_what_the_kernels_give(dtype, target):
    least, greatest = dtypes.limits(dtype)
    numbers = [0, 1, 2, 7, 100, least, greatest, *([-1, -7] * (least < 0)), *([np.nan, 2.5] * (dtype in dtypes.FLOATS))]
    a, b = (grid.ravel() for grid in np.meshgrid(*[np.array(numbers, dtype)] * 2))
    binary = [ops.add, ops.subtract, ops.multiply, ops.divide, ops.mod, ops.fmod, ops.maximum, ops.minimum, ops.less]

    def body(a, b):
        results = [function(a, b) for function in binary] + [-a, abs(a)]
        return results + [ops.cast(a, other) for other in ("bool", "int8", "uint32", "int64", "float32")]

    computed = evaluate(body, a, b, target=target)
    # Short integer constants also take the path of symbolic shapes.
    for part in (slice(None), slice(-60, None)):
        for folded, expected in zip(
            evaluate(lambda part=part: body(ir.constant(a[part]), ir.constant(b[part]))), computed, strict=True
        ):
            assert_equal(folded, expected[part])
