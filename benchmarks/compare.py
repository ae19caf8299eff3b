"""The benchmark's method: a process for each engine, alternating rounds, and each one's best median."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.engines import ENGINES, Worker, relative_error


class Comparison(NamedTuple):
    ours: float
    theirs: float
    error: float


@contextmanager
def workers(executable: Path, model: Path, inputs: Mapping[str, np.ndarray], threads: int) -> Iterator[list[Worker]]:
    """Ours, then ONNX Runtime's."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        path = Path(folder, "inputs.npz")
        np.savez(path, **inputs)
        pairs = zip(ENGINES, (executable, model), strict=True)
        yield [stack.enter_context(closing(Worker(engine, file, path, threads))) for engine, file in pairs]


def compare(
    executable: Path, model: Path, inputs: Mapping[str, np.ndarray], threads: int, rounds: int, seconds: float = 0.25
) -> Comparison:
    with workers(executable, model, inputs, threads) as (ours, theirs):
        medians = [(ours.median_seconds(seconds), theirs.median_seconds(seconds)) for _ in range(rounds)]
        return Comparison(*np.min(medians, axis=0), relative_error(ours.result, theirs.result))
