"""Sorts, selections, scatters, Fourier transforms and random numbers. The builtins of old files are their oracles."""

import itertools

import numpy as np
import pytest

import relaxvm
from relaxvm.frontend.lowerings import scatters, selection
from relaxvm.frontend.onnx.operators import signals
from relaxvm.ir import ops
from relaxvm.ir.builder import constant
from relaxvm.vm.builtins import BUILTINS, PREFIX, arrays
from tests.support import both_devices, evaluate, every_target, module_of, normal, onnx_model, run

slow = pytest.mark.slow
ON_THE_HOST = {name for name, item in BUILTINS.items() if item.function.__module__ == arrays.__name__}


def builtin(name, *args):
    with np.errstate(all="ignore"):
        return BUILTINS[PREFIX + name].function.__wrapped__(*args)


def compiled(body, target, *types):
    executable = relaxvm.compile(module_of(body, *types), target)
    assert {call.callee for call in executable.program.functions["main"].calls()}.isdisjoint(ON_THE_HOST)
    return lambda *args: run(executable, *args)


def assert_same(ours, theirs):
    for actual, expected in zip(ours, theirs, strict=True):
        assert actual.shape == expected.shape
        np.testing.assert_array_equal(actual, expected)


def awkward(dtype, *shape, distinct=40, seed=0):
    """With many ties, and the extremes of the type."""
    numbers = np.random.default_rng([seed, *shape])
    if dtype == "bool":
        return numbers.random(shape) < 0.3
    if "int" in dtype:
        info = np.iinfo(dtype)
        pool = np.array([info.min, info.max, 0, *numbers.integers(info.min, info.max, distinct, dtype)], dtype)
    else:
        pool = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, *numbers.standard_normal(distinct)], dtype)
    return numbers.choice(pool, shape)


def check_top_k(call, x, count, largest):
    (expected,) = builtin("top_positions", x.swapaxes(1, -1), count, largest)
    expected = expected.swapaxes(1, -1)
    assert_same(call(x, np.int64([count])), [np.take_along_axis(x, expected, 1), expected])


@every_target
@pytest.mark.parametrize(
    ("dtype", "largest"),
    [("float32", 1), *(pytest.param(*case, marks=slow) for case in [("int64", 0), ("float64", 1), ("uint32", 0)])],
)
@pytest.mark.sampled
def test_top_k_of_rows_of_any_length_and_order(target, dtype, largest):
    body = lambda x, k: selection.top_k(x, k, largest=largest)  # noqa: E731
    call = compiled(body, target, (dtype, ["rows", "n"]), ("int64", [1]))
    for rows, length, count in [
        (21, 9, 9),
        (19, 100, 3),
        (2, 1, 1),
        (3, 5, 0),
        (0, 5, 2),
        (2, 700, 700),
        (1, 3001, 70),
    ]:
        for x in (awkward(dtype, rows, length), awkward(dtype, rows, length, distinct=5000)):
            for ordered in (x, np.sort(x), np.sort(x)[:, ::-1], np.full_like(x, x.max(initial=0))):
                check_top_k(call, ordered, count, largest)


def test_top_k_of_a_long_row_that_defeats_the_threshold():
    """The best elements all fall in one of the groups that are sampled, so the candidates are cut back many times."""
    x = np.zeros((1, 300_001), np.float32)
    x[0, ::16] = np.arange(18_751) // 3
    check_top_k(compiled(selection.top_k, "llvm", ("float32", [1, "n"]), ("int64", [1])), x, 7, True)


@both_devices
def test_top_k_along_an_inner_axis(target):
    call = compiled(lambda x, k: selection.top_k(x, k, axis=1), target, ("float16", [2, "n", "m"]), ("int64", [1]))
    for length, inner, count in [(21, 37, 1), (300, 2, 5), (200, 19, 16), (200, 19, 17)]:
        check_top_k(call, awkward("float16", 2, length, inner), count, True)


@every_target
def test_nonzero(target):
    call = compiled(selection.nonzero, target, ("float32", ["a", 3, "b"]))
    for shape, density in itertools.product([(0, 3, 2), (1, 3, 1), (7, 3, 601)], [0, 0.002, 0.5, 1]):
        x = np.where(np.random.default_rng(0).random(shape) < density, awkward("float32", *shape), np.float32(-0.0))
        assert_same(call(x), builtin("nonzero", x))


@pytest.mark.parametrize("x", [np.array(True), np.array(0), awkward("bool", 33), awkward("uint64", 2, 5, distinct=1)])
def test_nonzero_of_static_shapes(x):
    assert_same(evaluate(selection.nonzero, x), builtin("nonzero", x))


@both_devices
@pytest.mark.parametrize(
    ("dtype", "rest", "is_sorted"),
    [
        ("float32", (), 1),
        ("int8", (2,), 1),
        *(pytest.param(*case, marks=slow) for case in [("uint64", (), 1), ("bool", (), 0), ("float64", (2,), 0)]),
    ],
)
@pytest.mark.sampled
def test_unique(target, dtype, rest, is_sorted):
    call = compiled(lambda x: selection.unique(x, axis=0, sorted=is_sorted), target, (dtype, ["n", *rest]))
    for length, distinct in [(0, 1), (1, 1), (300, 2), (500, 400)]:
        x = awkward(dtype, length, *rest, distinct=distinct)
        firsts, *others = builtin("unique", x, 0, is_sorted)
        assert_same(call(x), [x[firsts], firsts, *others])


@every_target
@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=slow)])
def test_non_max_suppression(target, dtype):
    types = (dtype, [2, "n", 4]), (dtype, [2, "c", "n"]), ("int64", []), (dtype, []), (dtype, [])
    call, numbers = compiled(selection.non_max_suppression, target, *types), np.random.default_rng(0)
    for boxes, classes, most, overlap, least in [
        *[(0, 2, 5, 0.5, 0), (5, 0, 5, 0.5, 0), (5, 2, 0, 0.5, 0), (5, 2, -1, 0.5, 0), (1, 1, 1, 0, -np.inf)],
        *[(203, 3, 2**63 - 1, 0.3, -np.inf), (203, 3, 7, 0, 1.5), (70, 1, 99, 1, -np.inf)],
    ]:
        corners = numbers.integers(0, 30, (2, boxes, 4)).astype(dtype)  # some are flipped, and some have no area
        corners[:, 3::50, 1] = np.nan
        args = corners, awkward(dtype, 2, classes, boxes), np.int64(most), *np.array([overlap, least], dtype)
        assert_same(call(*args), builtin("suppress_boxes", *args))


REDUCTIONS = [("float32", "none"), ("float16", "add"), ("float64", "max"), ("int8", "mul"), ("bool", "add")]
REDUCTIONS += [("uint64", "mean"), ("int64", "mean"), ("float32", "mean"), ("uint16", "sub"), ("bool", "min")]


@both_devices
@pytest.mark.parametrize(
    ("dtype", "reduction"), [*REDUCTIONS[:2], *(pytest.param(*case, marks=slow) for case in REDUCTIONS[2:])]
)
def test_scatters_apply_repeated_and_negative_indices_in_order(target, dtype, reduction):
    numbers, x = np.random.default_rng(0), awkward(dtype, 5, 4, 1031)
    slices, points, along = (numbers.integers(-4, 4, shape) for shape in ([3, 9, 2], [60, 3], [3, 9, 1030]))
    updates = [awkward(dtype, *shape, seed=1) for shape in ([3, 9, 1031], [60], along.shape)]

    def body(x, *updates):
        results = [
            scatters.scatter_nd(x, constant(at), new, reduction=reduction)
            for at, new in zip((slices, points), updates, strict=False)
        ]
        return *results, scatters.scatter_elements(x, constant(along), updates[2], axis=1, reduction=reduction)

    expected = [
        builtin("scatter_nd", x, at, new, reduction)[0] for at, new in zip((slices, points), updates, strict=False)
    ]
    expected += builtin("scatter_elements", x, along, updates[2], 1, reduction)
    assert_same(evaluate(body, x, *updates, target=target), expected)


@both_devices
@pytest.mark.parametrize("node", ["ScatterND", "ScatterElements"])
def test_a_scatter_refuses_an_index_outside_its_axis(target, node):
    updates = "m" if node == "ScatterND" else "m, 1"
    data = "n" if node == "ScatterND" else "n, 1"
    text = f"(float[{data}] x, int64[m, 1] i, float[{updates}] u) => (y) {{ y = {node}(x, i, u) }}"
    executable, unit = relaxvm.compile(onnx_model(text), target), () if node == "ScatterND" else (1,)
    for size, index, message in [
        (4, 4, "index 4 is outside an axis of size 4"),
        (4, -5, "index -5"),
        (0, 0, "outside"),
    ]:
        with pytest.raises(relaxvm.Error, match=rf"'y' \({node}\): .*{message}"):
            run(executable, normal(size, *unit), np.int64([[0], [index]]), normal(2, *unit))
    assert_same(run(executable, normal(4, *unit), np.zeros((0, 1), np.int64), normal(0, *unit)), [normal(4, *unit)])


def spectrum_error(call, x, length, inverse, onesided, *args):
    (expected,) = builtin("fourier", x.astype(np.float64), 1, length, inverse, onesided)
    (ours,) = call(x, *args)
    assert ours.shape == expected.shape
    return np.linalg.norm(ours - expected) / max(np.linalg.norm(expected), 1) / np.finfo(x.dtype).eps


@every_target
@pytest.mark.parametrize(
    ("length", "parts", "inverse", "onesided", "dtype"),
    [
        (120, 1, 0, 1, "float32"),
        pytest.param(1, 2, 0, 0, "float32", marks=slow),
        pytest.param(1001, 2, 1, 0, "float64", marks=slow),
        pytest.param(101, 1, 0, 1, "float32", marks=slow),
        pytest.param(38, 2, 1, 1, "float64", marks=slow),
    ],
)
def test_fourier_transforms_are_accurate(target, length, parts, inverse, onesided, dtype):
    body = lambda x: signals.dft(x, constant(length), inverse=inverse, onesided=onesided)  # noqa: E731
    call = compiled(body, target, (dtype, ["frames", 110, parts]))
    for frames in (0, 1, 19):
        assert spectrum_error(call, normal(frames, 110, parts, dtype=dtype), length, inverse, onesided) < 4


@slow
@both_devices
def test_a_fourier_transform_of_a_length_that_comes_at_run_time(target):
    call = compiled(signals.dft, target, ("float32", ["frames", "n", "parts"]), ("int64", []))
    for frames, length, parts in [(1, 1, 1), (3, 2, 2), (17, 97, 1), (5, 360, 2), (2, 77, 2), (1, 40_001, 1)]:
        x = normal(frames, length // 2 + 3, parts)
        assert spectrum_error(call, x, length, False, False, np.int64(length)) < 4


def test_a_nan_stays_in_its_frame_and_real_bins_have_no_imaginary_part():
    x = normal(1, 200, 1)
    x[0, 0] = np.nan
    (spectra,) = evaluate(lambda x: signals.stft(x, constant(5), None, constant(20)), x)
    assert np.isnan(spectra[0, 0, :, 0]).all()
    assert np.isfinite(spectra[0, 1:]).all()
    assert not spectra[0, 1:, [0, -1], 1].any()


def test_the_weak_bins_of_a_smooth_signal_do_not_cancel_to_zero():
    x, window = np.cos(np.arange(4000, dtype=np.float32) / 300), np.hanning(21)[:-1].astype(np.float32)
    (spectra,) = evaluate(lambda x: signals.stft(x, constant(5), constant(window)), x[None])
    expected = np.fft.rfft(np.lib.stride_tricks.sliding_window_view(x, 20)[::5] * window.astype(np.float64))
    np.testing.assert_allclose(spectra[0] @ [1, 1j], expected, rtol=1e-4)


@every_target
def test_threefry_gives_its_published_answers(target):
    keys = np.uint64([0, 2**64 - 1, 0x0370734413198A2E] * 7)
    counters = np.uint64([0, 2**64 - 1, 0x85A308D3243F6A88] * 7)
    answers = np.uint64([0x99BA4EFE6B200159, 0xBB002BE71CB996FC, 0x483DF7A0C4923A9C] * 7)
    assert_same(evaluate(ops.threefry, keys, counters, target=target), [answers])


@pytest.mark.parametrize("dtype", [1, pytest.param(11, marks=slow)])
def test_normal_numbers_have_the_right_moments_and_no_correlation(dtype):
    model = onnx_model(f"() => (y) {{ y = RandomNormal<seed=3.0, dtype={dtype}, shape=[400, 500]>() }}")
    executable = relaxvm.compile(model)
    one, other = (relaxvm.VirtualMachine(executable, threads=threads) for threads in (1, 2))
    (a,), (b,) = one.run({}), one.run({})
    assert_same(other.run({}), [a])
    moments = [a.mean(), a.var(), np.mean(a**3) / 4, np.mean(a**4) / 9, np.mean(a * b), np.mean(a[:, 1:] * a[:, :-1])]
    np.testing.assert_allclose(moments, [0, 1, 0, 1 / 3, 0, 0], atol=0.012)
