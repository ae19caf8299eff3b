"""Compiles ResNet-18, saves it, loads it, runs it and profiles it. Run it with `make demo`."""

import sys
import time

import relaxvm
from benchmarks import models
from benchmarks.compare import compare, pair
from benchmarks.engines import ENGINES, relative_error

model = models.MODELS["resnet18"]()
saved = model.with_suffix(".rvm")
inputs = models.images()

print(f"Compiling {model} ...", flush=True)
start = time.perf_counter()
relaxvm.compile(model).save(saved)
print(f"Saved {saved} after {time.perf_counter() - start:.1f} s\n")

vm = relaxvm.VirtualMachine(relaxvm.load(saved))
(logits,) = vm.run(inputs)
report = vm.profile("main", inputs["data"])
print(report)

(expected,) = ENGINES["onnxruntime"](model, inputs, 1)(inputs)
error = relative_error(logits, expected)
print(f"\nRelative error against ONNX Runtime: {error:.1e}", flush=True)
if not error < 1e-4:
    sys.exit("The results differ.")

threads = int(report.configuration["Number of threads"])
ours, theirs = (result.seconds for result in compare(pair(saved, model), inputs, threads, rounds=8).values())
print(f"On {threads} threads: relaxvm {ours * 1e3:.1f} ms, ONNX Runtime {theirs * 1e3:.1f} ms ({theirs / ours:.2f}x)")
