import json

import pytest

from tests.support import in_a_new_process


@pytest.mark.parametrize(
    "counts",
    [
        {"executable": 1000, "manifest": 500, "report": 300, "model": 50},
        pytest.param({"tuning": 100}, marks=pytest.mark.slow),
        pytest.param({"model": 400}, marks=pytest.mark.slow),
    ],
    ids="-".join,
)
def test_a_damaged_file_gives_a_right_result_or_an_error(counts):
    arguments = [word for kind, count in counts.items() for word in (kind, 0, count)]
    # Every thread of a library's pool takes address space, which is what is capped.
    result = in_a_new_process("-m", "tests.mutation.trials", *arguments, OPENBLAS_NUM_THREADS="1")
    assert result.returncode == 0, result.stderr[-3000:]
    for kind, outcomes in zip(counts, map(json.loads, result.stdout.splitlines()), strict=True):
        assert not outcomes["faults"], f"{kind}: {result.stderr}"
        assert outcomes["refused"] and bool(outcomes["accepted"]) == (kind != "executable"), kind
