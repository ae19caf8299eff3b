"""Prints how long a new process takes to make an InferenceSession, with an empty cache and then from it."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import models
from benchmarks.tables import print_heading, print_row

_SCRIPT = """import sys, time, relaxvm.onnxruntime as ort
start = time.perf_counter()
ort.InferenceSession(sys.argv[1])
print(time.perf_counter() - start)"""


def seconds_to_start(model: Path, cache: str) -> float:
    variables = os.environ | {"RELAXVM_CACHE": cache}
    return float(subprocess.check_output([sys.executable, "-c", _SCRIPT, model], env=variables))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.start_time", description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet18", "resnet50", "mobilenetv2", "minilm", "piper"])
    parser.add_argument("--rounds", type=int, default=5, help="starts from the cache, of which the median counts")
    options = parser.parse_args()
    print_heading("Model", "First start (s)", "From the cache", "Ratio", "The slowest from the cache")
    for name in options.models:
        with tempfile.TemporaryDirectory() as cache:
            first, *later = (seconds_to_start(models.MODELS[name](), cache) for _ in range(1 + options.rounds))
        median = statistics.median(later)
        print_row(name, f"{first:.1f}", f"{median:.2f}", f"{median / first:.0%}", f"{max(later):.2f}")


if __name__ == "__main__":
    main()
