"""Tunes MobileNetV2 from its defaults, and again from deliberately poor ones, and times each against the defaults."""

import argparse
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import numpy as np

import relaxvm
from benchmarks import models
from benchmarks.engines import relative_error
from benchmarks.tables import print_heading, print_row
from relaxvm.codegen.cpu.templates import depthwise_pool, tiling


@contextmanager
def poor_defaults() -> Iterator[None]:
    """Tiles of two accumulators, and blocks of two tiles."""

    def tile(target, dtype, rows, columns, width=None, **_):
        lanes = target.lanes(dtype)
        return tiling.Tile(2, width // lanes if width else 1, lanes)

    with (
        mock.patch.object(tiling, "choose_tile", tile),
        mock.patch.object(tiling, "rows_per_block", lambda target, tile, *_: 2 * tile.rows),
        mock.patch.object(depthwise_pool, "_tile_size", lambda *_: 2),
    ):
        yield


def times_over_first(executables: list[relaxvm.Executable], threads: int, rounds: int = 300) -> np.ndarray:
    """Calls are interleaved, on one pool of threads, so that drift in the machine's speed affects all alike."""
    machines = [relaxvm.VirtualMachine(item, threads=threads) for item in executables]
    inputs = models.images()
    assert all(relative_error(vm.run(inputs)[0], machines[0].run(inputs)[0]) < 1e-4 for vm in machines)
    times = np.array(
        [[vm.time_evaluator("main", repeat=1)(inputs["data"]).median for vm in machines] for _ in range(rounds)]
    )
    return np.median(times[:, 1:] / times[:, :1], axis=0)


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tuning", description=__doc__)
    parser.add_argument("--budget", type=float, default=180)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--defaults", nargs="+", choices=["good", "poor"], default=["good", "poor"])
    options = parser.parse_args()
    model = models.MODELS["mobilenetv2"]()
    good = relaxvm.compile(model)
    print_heading("Defaults", "Threads", "Took (s)", "Building and measuring", "Trials", "Untuned", "Tuned")
    for threads in options.threads:
        for defaults in options.defaults:
            database = folder / f"{defaults}.jsonl"
            start = time.perf_counter()
            with poor_defaults() if defaults == "poor" else nullcontext():
                summary = relaxvm.tune(model, database=database, budget=options.budget, threads=threads)
                took = time.perf_counter() - start
                builds = [relaxvm.compile(model, tuning=path, threads=threads) for path in (None, database)]
            share = (summary.seconds["building"] + summary.seconds["measuring"]) / took
            ratios = [f"{ratio:.3f}" for ratio in times_over_first([good, *builds], threads)]
            print_row(
                defaults, threads, f"{took:.0f}", f"{share:.0%}", sum(task.trials for task in summary.tasks), *ratios
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
