"""The benchmark's method: a process for each engine, alternating rounds, and each one's best median."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.engines import Worker, relative_error


class Comparison(NamedTuple):
    ours: list[float]  # seconds, for each executable
    theirs: float
    error: float  # the worst


@contextmanager
def workers(
    executables: Sequence[Path], model: Path, inputs: Mapping[str, np.ndarray], threads: int
) -> Iterator[list[Worker]]:
    """Ours, then ONNX Runtime's."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        path = Path(folder, "inputs.npz")
        np.savez(path, **inputs)
        pairs = [*(("relaxvm", file) for file in executables), ("onnxruntime", model)]
        yield [stack.enter_context(closing(Worker(engine, file, path, threads))) for engine, file in pairs]


def compare(
    executables: Sequence[Path],
    model: Path,
    inputs: Mapping[str, np.ndarray],
    threads: int,
    rounds: int,
    seconds: float = 0.25,
) -> Comparison:
    with workers(executables, model, inputs, threads) as everyone:
        *ours, theirs = np.min([[worker.median_seconds(seconds) for worker in everyone] for _ in range(rounds)], axis=0)
        errors = [relative_error(worker.result, everyone[-1].result) for worker in everyone[:-1]]
        return Comparison(ours, theirs, float(np.max(errors)))
