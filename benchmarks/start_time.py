"""Prints how long a new process takes to get a model ready, with an empty cache and then from it."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import models
from benchmarks.tables import print_heading, print_row

_WAYS = {"session": "relaxvm.onnxruntime.InferenceSession", "compile": "relaxvm.compile"}
_SCRIPT = """import sys, time
before = time.perf_counter()
import relaxvm
start = {}
imported = time.perf_counter()
start(sys.argv[1], cache=sys.argv[2])
print(imported - before, time.perf_counter() - imported)"""


def seconds_to_start(way: str, model: Path, cache: str) -> list[float]:
    """To import, and then to start."""
    output = subprocess.check_output([sys.executable, "-c", _SCRIPT.format(_WAYS[way]), model, cache])
    return [*map(float, output.split())]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.start_time", description=__doc__)
    names = ["resnet18", "resnet50", "mobilenetv2", "minilm", "piper"]
    parser.add_argument("models", nargs="*", default=names, help="their names, or ONNX files")
    parser.add_argument("--way", choices=_WAYS, default="session")
    parser.add_argument("--rounds", type=int, default=5, help="starts from the cache, of which the median counts")
    options = parser.parse_args()
    print_heading("Model", "Import (s)", "First start", "From the cache", "Ratio", "The slowest from the cache")
    for name in options.models:
        model = models.MODELS[name]() if name in models.MODELS else Path(name)
        with tempfile.TemporaryDirectory() as cache:
            (_, first), *later = (seconds_to_start(options.way, model, cache) for _ in range(1 + options.rounds))
        (importing, cached), slowest = np.median(later, axis=0), np.max(later, axis=0)[1]
        print_row(name, f"{importing:.2f}", f"{first:.1f}", f"{cached:.2f}", f"{cached / first:.0%}", f"{slowest:.2f}")


if __name__ == "__main__":
    main()
