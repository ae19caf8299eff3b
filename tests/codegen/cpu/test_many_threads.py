"""Kernels offer many threads enough work, and their results do not depend on how many there are."""

import math

import numpy as np
import pytest

import relaxvm
from relaxvm import ir
from tests.support import module_of, normal, run


def weights(*shape):
    return normal(*shape) / math.sqrt(math.prod(shape[1:]))


def inverted_residual(x):
    hidden = ir.relu(ir.conv(x, weights(384, 1, 1, x.shape[-1])))
    return ir.conv(ir.conv(hidden, weights(384, 3, 3, 1), groups=384, padding=1), weights(64, 1, 1, 384))


CASES = {
    "winograd": (lambda x: ir.conv(x, weights(128, 3, 3, 128), padding=1), (1, 28, 28, 128)),
    "direct": (lambda x: ir.conv(x, weights(256, 3, 3, 128), padding=1, dilations=2), (1, 9, 9, 128)),
    "small chain": (inverted_residual, (1, 14, 14, 64)),
    "large chain": (inverted_residual, (1, 57, 31, 64)),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled
def test_sixteen_threads_have_work_and_give_the_same_bits(name):
    body, shape = CASES[name]
    x = normal(*shape)
    plain, shaped = (relaxvm.compile(module_of(body, x), threads=threads) for threads in (None, 16))
    (expected,) = run(plain, x, threads=1)
    for executable, threads in [(plain, 3), (plain, 16), (shaped, 1), (shaped, 16), (shaped, 64)]:
        np.testing.assert_array_equal(run(executable, x, threads=threads)[0], expected)
    calls = relaxvm.explain(relaxvm.VirtualMachine(shaped, threads=1), "main", x, repeat=1).calls
    counts = [call["Parallel items"] for call in calls if "Template" in call]
    assert min(count / math.ceil(count / 16) for count in counts) >= 11


def test_without_being_told_a_kernel_is_cut_for_the_threads_that_it_finds():
    body, shape = CASES["winograd"]
    x = normal(*shape)
    executable = relaxvm.compile(module_of(body, x))

    def items(threads):
        report = relaxvm.explain(relaxvm.VirtualMachine(executable, threads=threads), "main", x, repeat=1)
        return next(call["Parallel items"] for call in report.calls if "Template" in call)

    assert items(16) >= max(16, items(1) + 1)
