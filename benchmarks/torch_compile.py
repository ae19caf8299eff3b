"""Prints `torch.compile(backend="relaxvm")` beside eager PyTorch and Inductor with freezing, on one thread."""

import argparse
import copy
import statistics
import time

import torch
import torch._inductor.config

from benchmarks.architectures import ARCHITECTURES, build
from benchmarks.side_by_side import best_seconds
from benchmarks.tables import print_heading, print_row


def measure(name: str, rounds: int) -> tuple[list[float], list[float]]:
    """Prints a row, and returns relaxvm's speed-ups over eager and over Inductor at each size."""
    torch.compiler.reset()
    model, inputs = build(name)
    engines = [torch.compile(model, backend="relaxvm", options={"cache": False}), model, torch.compile(model)]
    compiling, outputs = [], []
    for engine in engines:
        start = time.perf_counter()
        try:
            outputs.append([engine(**given)[0] for given in inputs])
        except AssertionError:
            if engine is not engines[2]:
                raise
            # Inductor's frozen convolutions can get the wrong strides at dynamic sizes. It then compiles for each.
            name, engines[2] = f"{name} (fixed sizes for Inductor)", torch.compile(copy.deepcopy(model), dynamic=False)
            outputs.append([engines[2](**given)[0] for given in inputs])
        compiling.append(time.perf_counter() - start)
    error = max(float((ours - right).abs().max() / right.abs().max()) for ours, right in zip(*outputs[:2], strict=True))
    runs = [lambda given, engine=engine: engine(**given) for engine in engines]
    times = [best_seconds(runs, given, rounds, 0.1) for given in inputs]
    over_eager, over_inductor = ([each[other] / each[0] for each in times] for other in (1, 2))
    columns = [1e3 * each[0] for each in times], over_eager, over_inductor
    cells = (
        " / ".join(f"{figure:.{digits}f}" for figure in column)
        for column, digits in zip(columns, (1, 2, 2), strict=True)
    )
    print_row(name, *cells, f"{error:.0e}", f"{compiling[0]:.0f}", f"{compiling[2]:.0f}")
    return over_eager, over_inductor


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.torch_compile", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(ARCHITECTURES)}; by default, all")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch._inductor.config.freezing = True
    print_heading(
        "Model", "relaxvm (ms)", "Over eager", "Over Inductor", "Relative error", "Compiling (s)", "Inductor's"
    )
    with torch.no_grad():
        results = [measure(name, options.rounds) for name in options.names or ARCHITECTURES]
    means = (statistics.geometric_mean(ratio for result in results for ratio in result[side]) for side in (0, 1))
    print_row("Geometric mean", "", *(f"{mean:.2f}" for mean in means), "", "", "")


if __name__ == "__main__":
    main()
