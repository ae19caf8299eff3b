"""Runs an engine in a process of its own, so that one's idle threads cannot disturb the others'.

As a script it serves one model: it answers each line on stdin, a number of seconds, with the median
time of a call over that long. It imports only what its engine needs.
"""

import functools
import math
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import generation

_SETTLE_SECONDS = 0.2  # for the other engine's threads to stop spinning
_SLOW_SECONDS = 2


Inputs = dict[str, np.ndarray]
Run = Callable[[Inputs], Sequence[Any]]


def _relaxvm(model: str, inputs: Inputs, threads: int) -> Run:
    import relaxvm

    return relaxvm.VirtualMachine(relaxvm.load(model), threads=threads).run


def _onnxruntime(model: str, inputs: Inputs, threads: int) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)


def _openvino(model: str, inputs: Inputs, threads: int, in_float32: bool = True) -> Run:
    """Left to itself, it computes in bfloat16 on a CPU that has it."""
    sys.modules["openvino_telemetry"] = None  # even where it is installed, nothing is reported
    import openvino

    core = openvino.Core()
    graph = core.read_model(model)
    graph.reshape({name: list(array.shape) for name, array in inputs.items()})
    options = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    options |= {"INFERENCE_PRECISION_HINT": "f32"} if in_float32 else {}
    request = core.compile_model(graph, "CPU", options).create_infer_request()
    return lambda inputs: request.infer(inputs, share_inputs=True)


def _tvm(model: str, inputs: Inputs, threads: int) -> Run:
    """Untuned, as relaxvm is."""
    os.environ["TVM_NUM_THREADS"] = str(threads)
    import onnx
    import tvm
    from tvm.relax.frontend.onnx import from_onnx

    module = from_onnx(onnx.load(model), shape_dict={name: list(array.shape) for name, array in inputs.items()})
    target = tvm.target.Target({"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()})
    main = tvm.relax.VirtualMachine(tvm.compile(module, target), tvm.cpu())["main"]
    return lambda inputs: [main(*map(tvm.runtime.tensor, inputs.values())).numpy()]


ENGINES = {"relaxvm": _relaxvm, "onnxruntime": _onnxruntime, "openvino": _openvino, "tvm": _tvm}
ENGINES["openvino.default"] = functools.partial(_openvino, in_float32=False)


def relative_error(ours: np.ndarray, theirs: np.ndarray) -> float:
    if ours.shape != theirs.shape:  # as when rounding changes the length of a voice's sound
        return math.inf
    return float(np.linalg.norm(ours.astype(np.float64) - theirs) / np.linalg.norm(theirs))


class EngineFailed(Exception):
    pass


class Worker:
    """An engine's process, once it has given its first result."""

    def __init__(self, engine: str, model: Path, inputs: Path, threads: int) -> None:
        result = inputs.with_name(f"{engine}-{model.name}.npy")
        command = [sys.executable, "-m", "benchmarks.engines", engine, model, inputs, result, str(threads)]
        start = time.perf_counter()
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.peak_megabytes = self._answer()
        self.first_call_seconds = self._answer()
        self.startup_seconds = time.perf_counter() - start
        self.result = np.load(result)

    def _answer(self) -> float:
        line = self.process.stdout.readline()
        if not line:
            raise EngineFailed(f"its process ended with status {self.process.wait()}")
        return float(line)

    def median_seconds(self, duration: float) -> float:
        time.sleep(_SETTLE_SECONDS)
        print(duration, file=self.process.stdin, flush=True)
        return self._answer()

    def close(self) -> None:
        self.process.communicate()


def peak_megabytes() -> float:
    status = Path("/proc/self/status")
    if status.exists():  # on Linux, getrusage would count the parent's memory at the time of the fork
        return int(status.read_text().split("VmHWM:")[1].split()[0]) / 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def _serve(engine: str, model: str, inputs_path: str, result_path: str, threads: str) -> None:
    inputs = dict(np.load(inputs_path))
    run = ENGINES[engine](model, inputs, int(threads))
    if generation.is_generator([*inputs]):
        run = functools.partial(generation.generate, run)
    start = time.perf_counter()
    result = run(inputs)[0]
    seconds = time.perf_counter() - start
    np.save(result_path, result)
    print(peak_megabytes(), seconds, sep="\n", flush=True)
    for line in sys.stdin:
        times = []
        deadline = time.perf_counter() + float(line)
        while (start := time.perf_counter()) < deadline or (len(times) < 5 and sum(times) < _SLOW_SECONDS):
            run(inputs)
            times.append(time.perf_counter() - start)
        print(float(np.median(times)), flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
