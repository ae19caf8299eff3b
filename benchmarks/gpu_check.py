"""Tests and times relaxvm on a real GPU. It needs no network, and no step stops the others.

Each step leaves a log in the folder, and `report.md` there sums up every step that has run so far.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
SECONDS = 450  # for each step
PACKAGES = ("numpy", "onnx", "onnxruntime", "llvmlite", "torch", "cupy", "cuda-bindings", "nvidia-cudnn")

# Each step has the tests in its folders that no earlier step has.
_TEST_FOLDERS = {
    "vm": ("tests/vm", "tests/contrib_byoc"),
    "kernels": ("tests/codegen",),
    "operators": ("tests/frontend/test_node_tests.py",),
    "others": ("tests",),
}
_MENTIONS_A_GPU = re.compile(r"mark\.gpu|@seeds\(|both_devices|every_target|\bCUDA\b|\"cuda")
_SANITIZED = ["tests/codegen/cuda", "-k", "every_template or seeded_sizes"]
# cuda-bindings asks the driver for entry points that it may not have, which would count as errors.
_SANITIZER_OPTIONS = ["--report-api-errors=no", "--launch-timeout=0", "--target-processes=all", "--error-exitcode=1"]


class Step(NamedTuple):
    command: list[str]
    on_the_double: list[str]


def _pytest(*words: str) -> list[str]:
    return [sys.executable, "-m", "pytest", "-q", "-rfEs", "-p", "no:cacheprovider", "-m", "gpu and not slow", *words]


def _module(name: str, *words: str, rehearsal: tuple[str, ...] = ()) -> Step:
    return Step(
        [sys.executable, "-m", name, *words], [sys.executable, "-m", "tests.doubles", "-m", name, *words, *rehearsal]
    )


def test_files() -> list[str]:
    """Those that may have tests for a GPU. Some of the others import packages that its machine need not have."""
    paths = (path for path in ROOT.glob("tests/**/test_*.py") if _MENTIONS_A_GPU.search(path.read_text("utf-8")))
    if not find_spec("onnxscript"):
        paths = (path for path in paths if path.parent != ROOT / "tests" / "pytorch")
    return sorted(path.relative_to(ROOT).as_posix() for path in paths)


def steps() -> dict[str, Step]:
    """The most important come first."""
    cores = os.cpu_count() or 1
    workers = ["-n", str(min(cores, 8)), "--dist", "worksteal"] if find_spec("xdist") else []
    result = {"doctor": _module("relaxvm", "doctor")}
    for name in ("resnet18", "resnet50", "bert", "mobilenetv2"):
        result[name] = _module("benchmarks.gpu", name, rehearsal=("--rehearse",))
    remaining = test_files()
    for name, folders in _TEST_FOLDERS.items():
        paths = [path for path in remaining if path.startswith(folders)]
        remaining = [path for path in remaining if path not in paths]
        result[name] = Step(_pytest(*workers, *paths), _pytest(*workers, *paths))
    for tool in ("memcheck", "racecheck", "synccheck", "initcheck"):
        sanitizer = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
        command = [sanitizer, f"--tool={tool}", *_SANITIZER_OPTIONS, *_pytest(*_SANITIZED)]
        result[tool] = Step(command, _pytest(*_SANITIZED, "--collect-only"))
    threads = [str(count) for count in (1, 2, 4, 8, 16) if count <= cores]
    on_cpu = [sys.executable, "-m", "benchmarks", "--brief"]
    result["cpu"] = Step(
        [*on_cpu, "resnet18", "resnet50", "mobilenetv2", "--rounds=4", "--threads", *threads],
        [*on_cpu, "stem", "--rounds=1", "--threads", threads[-1]],
    )
    return result


def run(command: list[str], log: Path, environment: dict[str, str], seconds: float) -> str:
    """Returns the verdict. After the time limit, every process that the command has started is killed."""
    with log.open("w") as output:
        print("$", *command, file=output, flush=True)
        try:
            process = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdout=output, stderr=subprocess.STDOUT, start_new_session=True
            )
        except OSError as error:
            print(error, file=output)
            return "could not start"
        try:
            return f"failed with status {status}" if (status := process.wait(seconds)) else "passed"
        except subprocess.TimeoutExpired:
            return "timed out"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def write_report(folder: Path) -> None:
    versions = {f"{item.name} {item.version}" for item in metadata.distributions() if item.name.startswith(PACKAGES)}
    lines = ["# GPU check", "", f"Python {sys.version.split()[0]}, {', '.join(sorted(versions))}", ""]
    lines += ["| Step | Ran on | Result | Seconds |", "|---|---|---|--:|"]
    details = []
    for name in steps():
        if not (path := folder / f"{name}.json").exists():
            lines.append(f"| {name} | | not run | |")
            continue
        place, verdict, seconds = json.loads(path.read_text())
        lines.append(f"| [{name}]({name}.log) | {place} | {verdict} | {seconds:.0f} |")
        log = (folder / f"{name}.log").read_text(errors="replace").splitlines()
        tables = [line for line in log if line.startswith("| ")] if verdict == "passed" else []
        details += ["", f"## {name}", "", *(f"    {line}" for line in tables or log[1:][-25:])]
    (folder / "report.md").write_text("\n".join([*lines, *details, ""]))


def main() -> int:
    every = steps()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"of {', '.join(every)}; by default, all in that order")
    parser.add_argument("-o", "--output", type=Path, default=Path("build", "gpu-check"), help="the folder")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="after which a step is stopped")
    parser.add_argument("--rehearse", action="store_true", help="use the driver's double, and tiny models")
    options = parser.parse_args()
    if unknown := set(options.steps) - every.keys():
        parser.error(f"there is no step {min(unknown)}")
    options.output.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    environment |= {"RELAXVM_TEST_REQUIRE_ALL": "1"} if options.rehearse else {"RELAXVM_TEST_GPU": "1"}
    failures = 0
    for name in options.steps or every:
        command, start = every[name].on_the_double if options.rehearse else every[name].command, time.monotonic()
        verdict = run(command, options.output / f"{name}.log", environment, options.seconds)
        outcome = "the double" if options.rehearse else "the hardware", verdict, time.monotonic() - start
        (options.output / f"{name}.json").write_text(json.dumps(outcome))
        write_report(options.output)
        print(f"{name}: {verdict}, in {outcome[2]:.0f} s", flush=True)
        failures += verdict != "passed"
    print(f"see {options.output / 'report.md'}")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
