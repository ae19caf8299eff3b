"""Prints relaxvm's speed beside ONNX Runtime's. Run nothing else meanwhile."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

import relaxvm
from benchmarks import models
from benchmarks.compare import compare, workers
from benchmarks.tables import print_heading, print_row
from relaxvm.contrib_byoc.dnnl import binding as dnnl

TOLERANCE = 1e-4
ONE_OPERATOR = '<ir_version: 8, opset_import: ["" : 17]> one (float[1, 16] x) => (float[1, 16] y) { y = Relu(x) }'


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(models.MODELS)}, or .onnx files; by default, all")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=16)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--length", type=int, default=128, help="tokens, for a model that takes input_ids")
    return parser.parse_args()


def inputs_for(executable: relaxvm.Executable, batch: int, length: int) -> dict[str, np.ndarray]:
    tokens = models.tokens(batch, length)
    return {spec.name: tokens.get(spec.name, models.images(batch)["data"]) for spec in executable.inputs}


def has_onednn() -> bool:
    try:
        return bool(dnnl.version())
    except relaxvm.Error as error:
        print(f"leaving out oneDNN: {error}", file=sys.stderr)
        return False


def main(saved: Path) -> int:
    options = parse_arguments()
    costs, worst_error = [], 0.0
    offloaded = [saved.with_stem("dnnl")] * has_onednn()
    speeds = ["relaxvm (ms)", "ONNX Runtime (ms)", "Speed-up", *["With oneDNN (ms)"] * len(offloaded)]
    print_heading("Model", "Threads", *speeds, "Relative error")
    for name in options.models or models.MODELS:
        try:
            model = models.MODELS[name]() if name in models.MODELS else Path(name)
        except models.Offline as error:
            print(f"skipping {name}: {error}", file=sys.stderr)
            continue
        start = time.perf_counter()
        executable = relaxvm.compile(model)
        compile_seconds = time.perf_counter() - start
        executable.save(saved)
        for path in offloaded:
            relaxvm.compile(model, offload=["dnnl"]).save(path)
        inputs = inputs_for(executable, options.batch, options.length)
        for threads in options.threads:
            (ours, *others), theirs, error = compare([saved, *offloaded], model, inputs, threads, options.rounds)
            cells = *_speeds(ours, theirs, 1e3), *(f"{seconds * 1e3:.2f}" for seconds in others)
            print_row(Path(name).stem, threads, *cells, f"{error:.0e}")
            worst_error = np.maximum(worst_error, error)
        starts = []
        for _ in range(3):
            with workers([saved], model, inputs, options.threads[-1]) as pair:
                starts.append(
                    [*(worker.startup_seconds for worker in pair), *(worker.peak_megabytes for worker in pair)]
                )
        costs.append((Path(name).stem, compile_seconds, *np.min(starts, axis=0)))

    print_heading("Model", "Compile (s)", "First result (s)", "ONNX Runtime", "Peak memory (MB)", "ONNX Runtime")
    for name, compile_seconds, *seconds, our_memory, their_memory in costs:
        print_row(
            name,
            f"{compile_seconds:.1f}",
            *(f"{value:.2f}" for value in seconds),
            round(our_memory),
            round(their_memory),
        )

    model = saved.with_name("one.onnx")
    onnx.save(onnx.parser.parse_model(ONE_OPERATOR), model)
    relaxvm.compile(model).save(saved)
    (ours,), theirs, _ = compare([saved], model, {"x": np.ones((1, 16), np.float32)}, 1, options.rounds, seconds=0.1)
    print_heading("Model", "relaxvm (µs)", "ONNX Runtime (µs)", "Speed-up")
    print_row("one operator", *_speeds(ours, theirs, 1e6))
    if not worst_error < TOLERANCE:
        print(f"a result differs from ONNX Runtime's by {worst_error:.0e}", file=sys.stderr)
    return int(not worst_error < TOLERANCE)


def _speeds(ours: float, theirs: float, scale: float) -> list[str]:
    return [f"{ours * scale:.2f}", f"{theirs * scale:.2f}", f"{theirs / ours:.2f}x"]


with tempfile.TemporaryDirectory() as folder:
    sys.exit(main(Path(folder, "model.rvm")))
