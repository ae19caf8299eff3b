import json

import pytest

from tests.support import in_a_new_process


@pytest.mark.parametrize(
    ("kind", "count"),
    [
        *[("executable", 1000), ("manifest", 500), ("report", 300), ("model", 50)],
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [("tuning", 100), ("model", 400)]),
    ],
)
def test_a_damaged_file_gives_a_right_result_or_an_error(kind, count):
    # Every thread of a library's pool takes address space, which is what is capped.
    result = in_a_new_process("-m", "tests.mutation.trials", kind, 0, count, OPENBLAS_NUM_THREADS="1")
    assert result.returncode == 0, result.stderr[-3000:]
    outcomes = json.loads(result.stdout)
    assert not outcomes["faults"], result.stderr
    assert outcomes["refused"] and bool(outcomes["accepted"]) == (kind != "executable")
