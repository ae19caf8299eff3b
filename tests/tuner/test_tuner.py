"""Real measurements are noisy, so what the tuner decides is tested on a machine whose times are made up."""

import json
import re
import time
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import relaxvm
from relaxvm import Error, TuningWarning, ir, pipeline
from relaxvm.codegen.kernels.template import Template
from relaxvm.codegen.target import parse_target
from relaxvm.codegen.tir.nodes import Lane
from relaxvm.codegen.tuning import database
from relaxvm.tuner import bench, in_place, schedule, worker
from relaxvm.tuner.bench import Answer, Request
from relaxvm.tuner.tune import sweep_for
from relaxvm.vm.profiling.metrics import Duration
from tests.networks import mobilenet_block
from tests.support import (
    assert_close,
    both_devices,
    checked,
    command,
    in_a_new_process,
    module_of,
    naive,
    normal,
    onnx_model,
    run,
)

pytestmark = [pytest.mark.optimized, pytest.mark.usefixtures("more_reuse")]

RELEASED = Path(__file__).parents[1] / "vm" / "released"
TEXT = "(float[n, 24] x) => (y) { a = MatMul(x, w)  b = Relu(a)  c = MatMul(b, w)  d = Relu(c)  y = MatMul(d, v) }"
MODEL = onnx_model(TEXT, w=normal(24, 24) / 5, v=normal(24, 8))
X = normal(12, 24)


def notes(executable):
    return executable.program.debug_info.kernels


def made_up_times(monkeypatch, microseconds, trials=16):
    """`microseconds(a kernel's note, the request)` is a time or a failure. A task ends after `trials` in vain."""

    def measure(self, request, timeout):
        times = [sum(microseconds(note, request) for note in notes(item).values()) for item in request.executables]
        return Answer("wrong") if np.isnan(times[0]) else Answer("", [[each] * request.rounds for each in times])

    monkeypatch.setattr(worker.Worker, "measure", measure)
    monkeypatch.setattr(schedule, "_FRUITLESS_TRIALS", trials)
    monkeypatch.setattr(in_place, "ratios_by_node", lambda *_: {})


def three_rows_are_best(note, request):
    return 100 + 20 * abs(note.config.get("rows", 3) - 3)


@pytest.fixture(scope="module")
def tuned_text(tmp_path_factory):
    path = tmp_path_factory.mktemp("tuned") / "database.jsonl"
    with pytest.MonkeyPatch.context() as patch:
        made_up_times(patch, three_rows_are_best)
        summary = relaxvm.tune(MODEL, database=path, budget=1000, shapes={"x": X.shape}, threads=2)
    return path.read_text(), summary


@pytest.fixture
def path(tuned_text, tmp_path):
    (tmp_path / "database.jsonl").write_text(tuned_text[0])
    return tmp_path / "database.jsonl"


def tuned_rows(path, model=MODEL, **options):
    executable = relaxvm.compile(model, tuning=path, **{"threads": 2, **options})
    return [note.config["rows"] for note in notes(executable).values() if note.choice == "tuned"]


def quietly(function, *args, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return function(*args, **options)


def test_it_finds_the_best_config_of_each_distinct_kernel(tuned_text, path):
    summary = tuned_text[1]
    assert [(task.name, task.flops, task.weight, task.is_terminated) for task in summary.tasks] == [
        ("fused_matmul_relu", 12 * 24 * 49, 2, True),
        ("matmul", 12 * 8 * 48, 1, True),
    ]
    assert [task.microseconds for task in summary.tasks] == pytest.approx([100, 100])
    columns = "ID|Name|FLOP|Weight|Speed (GFLOPS)|Latency (us)|Weighted Latency (us)|Trials|Terminated"
    assert re.split(" {2,}", summary.table().splitlines()[0]) == columns.split("|")
    assert "building" in summary.time_table()
    executable = quietly(checked, MODEL, X, tuning=path, threads=2)
    assert "Tuned:     2 of 2 kernels" in executable.stats()
    assert tuned_rows(path) == [3, 3]


def test_the_records_also_serve_the_model_pinned_to_the_sizes_tuned(path):
    assert quietly(tuned_rows, path, shapes={"x": X.shape}) == [3, 3]


def test_a_forced_config_overrides_a_tuned_one(path):
    assert tuned_rows(path, configs={"y": {"rows": 2}}) == [3]


def test_a_lucky_first_measurement_does_not_win(monkeypatch, tmp_path):
    def lucky(note, request):
        is_first = (
            request.rounds < 20
            and note.config != notes(request.executables[-1])[note.tir.split()[1].split("(")[0]].config
        )
        return 50 if is_first else 100

    made_up_times(monkeypatch, lucky, trials=3)
    summary = relaxvm.tune(MODEL, database=tmp_path / "db", budget=1000, threads=2)
    assert {record.outcome for record in database.read(tmp_path / "db")} == {"default", "measured", "lost"}
    assert [task.ratio for task in summary.tasks] == [1, 1]
    assert "'n' was tuned at 1" in summary.table()
    assert tuned_rows(tmp_path / "db") == [note.config["rows"] for note in notes(relaxvm.compile(MODEL)).values()]


def test_a_winner_that_is_slower_inside_the_model_is_withdrawn(monkeypatch, tmp_path):
    def profile(vm, *args, **options):
        report, is_tuned = real_profile(vm, *args, **options), bool(vm._program.tuned_kernels)
        for row in report.calls:
            row["Duration (us)"] = Duration(100 + is_tuned * (10 if row["Nodes"] == "y" else -10))
        return report

    real_profile, real_ratios = relaxvm.VirtualMachine.profile, in_place.ratios_by_node
    made_up_times(monkeypatch, three_rows_are_best)
    monkeypatch.setattr(in_place, "ratios_by_node", real_ratios)
    monkeypatch.setattr(relaxvm.VirtualMachine, "profile", profile)
    summary = relaxvm.tune(MODEL, database=tmp_path / "db", budget=1000, threads=2, shapes={"x": X.shape})
    assert [task.ratio < 1 for task in summary.tasks] == [True, False]
    for options in ({}, {"shapes": {"x": X.shape}}):
        builds = relaxvm.compile(MODEL, **options), relaxvm.compile(MODEL, tuning=tmp_path / "db", threads=2, **options)
        assert notes(builds[0])["matmul"].config == notes(builds[1])["matmul"].config


def test_a_wrong_result_does_not_win(monkeypatch, tmp_path):
    made_up_times(monkeypatch, lambda note, _: np.nan if note.config.get("rows") == 3 else three_rows_are_best(note, _))
    relaxvm.tune(MODEL, database=tmp_path / "db", budget=1000, threads=2)
    assert "wrong" in {record.outcome for record in database.read(tmp_path / "db")}
    assert 3 not in tuned_rows(tmp_path / "db")


def test_an_interrupted_run_resumes_and_measures_nothing_twice(monkeypatch, tmp_path):
    def interrupt(summary):
        if sum(task.trials for task in summary.tasks) > 7:
            raise KeyboardInterrupt

    made_up_times(monkeypatch, three_rows_are_best)
    path = tmp_path / "db"
    with pytest.raises(KeyboardInterrupt):
        relaxvm.tune(MODEL, database=path, budget=1000, threads=2, progress=interrupt)
    earlier = database.read(path)
    path.write_bytes(path.read_bytes() + path.read_bytes()[:50])
    with pytest.warns(TuningWarning, match=f"record {len(earlier) + 1} is incomplete"):
        relaxvm.tune(MODEL, database=path, budget=1000, threads=2)
        records = database.read(path)
        assert tuned_rows(path) == [3, 3]
    measured = [(record.workload, str(record.config)) for record in records if record.outcome == "measured"]
    assert records[: len(earlier)] == earlier
    assert len(measured) == len(set(measured)) > 8


def test_databases_merge_by_concatenation_in_any_order(path):
    lines = path.read_text().splitlines()
    halves = ["\n".join(line for line in lines if ('"matmul", "node"' in line) == side) for side in (True, False)]
    for text in ("".join(halves), "\r\n".join(lines[::-1] * 2)):  # the first has two records on one line
        path.write_text(text)
        assert quietly(tuned_rows, path) == [3, 3]


@pytest.mark.parametrize(
    ("edit", "options", "message", "rows"),
    [
        (lambda text: text, {"threads": 1}, "records are for '.*' with threads=2, not for '.*' with threads=1", []),
        (lambda text: text.replace("llvm -mcpu=", "llvm -mcpu=old"), {}, "records are for 'llvm -mcpu=old", []),
        (lambda text: text, {"shapes": {"x": (5, 24)}}, r"2 of the kernels \(the first at node 'a'\) no longer", []),
        (lambda text: text, {"model": mobilenet_block()}, "no record applies to this model", []),
        (lambda text: text.replace('"rows": 3', '"rows": 99'), {}, "the config of matmul no longer applies", []),
        (lambda text: text.replace('"rows": 3', '"gone": 3'), {}, 'no longer applies: .*"gone"', []),
        (lambda text: text + text.replace('"version": 1', '"version": 2'), {}, "needs a newer relaxvm", [3, 3]),
        (lambda text: text + text.replace('"threads": 2', '"threads": []'), {}, "incomplete or damaged", [3, 3]),
        (lambda text: "", {}, "no record applies", []),
    ],
)
def test_records_that_do_not_apply_are_warned_of(edit, options, message, rows, path):
    path.write_text(edit(path.read_text()))
    with pytest.warns(TuningWarning) as caught:
        assert tuned_rows(path, **options) == rows
    assert any(re.search(message, str(warning.message)) for warning in caught)


def test_a_version_1_database_applies():
    model = onnx.parser.parse_model((RELEASED / "version-3.onnxtxt").read_text())
    path = RELEASED / "tuning-1.jsonl"
    assert len(quietly(database.read, path)) == len(path.read_text().splitlines())
    executable = quietly(relaxvm.compile, model, "llvm -mcpu=x86-64", tuning=path, threads=1)
    assert [(note.choice, note.config["rows"]) for note in notes(executable).values() if note.config] == [
        ("tuned", 3),
        ("tuned", 2),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 0}, "budget must be a positive number of seconds, not 0"),
        ({"budget": "soon"}, "budget must be"),
        ({"threads": 0}, "threads must be"),
        ({"shapes": {"x": (3, 25)}}, "input 'x'"),
        ({"database": None}, "expected a file's path"),
        ({"database": "absent/db"}, "cannot write 'absent/db'"),
        ({"database": "model.onnx"}, "'model.onnx' is not a tuning database"),
        (
            {
                "target": "llvm -mtriple="
                + ("x86_64" if parse_target("llvm").level == "neon" else "aarch64")
                + "-linux-gnu"
            },
            "tuning measures on this machine, but",
        ),
        (
            {"model": module_of(abs, ("float32", ("n", 2))), "shapes": {"x0": (4, 3)}},
            r"\[n, 2\], which cannot be \(4, 3\)",
        ),
    ],
)
def test_bad_arguments_are_refused_and_damage_nothing(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "model.onnx")
    with pytest.raises(Error, match=message):
        relaxvm.tune(**{"model": "model.onnx", "database": "db", "budget": 5, **options})
    assert onnx.load("model.onnx") == MODEL


def test_the_sweep_needs_none_of_the_types_that_are_slow_to_import():
    assert {constant.dtype.name for constant in sweep_for(parse_target("llvm")).program.constants} == {"float32"}


def test_the_worker_outlives_candidates_that_are_wrong_crash_or_hang():
    def built(emit):
        def template(k, workload):
            with k.parallel([1], cycles=0):
                emit(k, workload.buffers[0], workload.output, Lane(4))

        return pipeline.build(
            module_of(abs, normal(4)), parse_target("llvm"), only_template=Template("faulty", template)
        )

    def hang(k, x, out, lane):
        total = k.var("total", x[0])
        for _ in k.range("i", 2**62):
            k.assign(total, total * x[1] + 1)
        k.assign(out[0], total)

    candidates = {
        "wrong": lambda k, x, out, lane: k.assign(out[lane], x[lane] * 1.001),
        "crashed": lambda k, x, out, lane: k.assign(out[2**45], x[0]),
        "timed out": hang,
        "": lambda k, x, out, lane: k.assign(out[lane], abs(x[lane])),
    }
    right, sweep = built(candidates[""]), sweep_for(parse_target("llvm"))
    process = worker.Worker()
    try:
        for failure, emit in [*candidates.items(), ("wrong", lambda k, x, out, lane: k.assign(out[0], abs(x[0])))]:
            request = Request([built(emit), right], [("float32", [4])], sweep, 1 << 16, 1, 3, 10)
            answer = process.measure(request, 1 if failure == "timed out" else 120)
            assert (answer.failure, np.shape(answer.microseconds)) == (failure, (0,) if failure else (2, 3))
    finally:
        process.close()


@pytest.mark.parametrize("target", ["llvm", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_candidate_of_real_tasks_is_right(target, monkeypatch, tmp_path):
    """They run in this process, where the driver's double and the fenced buffers are."""

    def body(x):
        y = ir.relu(ir.conv(x, normal(24, 1, 1, 8) / 3))
        return ir.conv(
            ir.conv(ir.conv(y, normal(24, 3, 3, 1) / 3, groups=24), normal(8, 1, 1, 24) / 5), normal(8, 3, 3, 8) / 8
        )

    def measure(self, request, timeout):
        return bench.measure(request._replace(rounds=1, footprint=0))

    def enough(summary):
        if sum(task.trials for task in summary.tasks) >= (20 if target == "llvm" else 6):
            raise StopIteration

    monkeypatch.setattr(worker.Worker, "measure", measure)
    monkeypatch.setattr(
        pipeline, "parse_target", lambda text: replace(cpu, l2_bytes=8 << 10) if text == "llvm" else parse_target(text)
    )
    cpu, x = parse_target("llvm"), normal(1, 18, 17, 8)
    module = module_of(body, ("float32", ("n", *x.shape[1:])))
    with pytest.raises(StopIteration):
        relaxvm.tune(module, target, database=tmp_path / "db", budget=1000, progress=enough)
    records = database.read(tmp_path / "db")
    assert {record.outcome for record in records} <= {"default", "measured", "won", "lost"}
    assert target == "cuda" or {"bands", "conv"} <= {record.config[0]["template"] for record in records}
    last = [record._replace(outcome="won", microseconds=1e-3, time=time.time()) for record in records[-3:]]
    database.append(tmp_path / "db", last)
    executable = quietly(relaxvm.compile, module, target, tuning=tmp_path / "db")
    assert_close(run(executable, x), run(naive(module), x), atol=1e-4)


@both_devices
def test_every_candidate_of_an_integer_task_is_exact(target, monkeypatch, tmp_path):
    def enough(summary):
        if summary.tasks[0].trials >= (10 if target == "llvm" else 3):
            raise StopIteration

    monkeypatch.setattr(worker.Worker, "measure", lambda _, request, __: bench.measure(request._replace(rounds=1)))
    text = "(uint8[1, 6, 9, 9] x) => (y) { y = ConvInteger<pads=[1, 1, 1, 1]>(x, w, zero) }"
    model = onnx_model(text, w=(normal(24, 6, 3, 3) * 50).astype(np.int8), zero=np.uint8(9))
    with pytest.raises(StopIteration):
        relaxvm.tune(model, target, database=tmp_path / "db", budget=1000, progress=enough)
    records = database.read(tmp_path / "db")
    assert {record.outcome for record in records} <= {"default", "measured", "won", "lost"}
    assert target == "cuda" or {record.config[0]["template"] for record in records} == {"conv", "winograd"}


def test_the_commands(tmp_path):
    model, path = tmp_path / "model.onnx", tmp_path / "db.jsonl"
    onnx.save(MODEL, model)
    tuning = in_a_new_process("-m", "relaxvm", "tune", model, "--database", path, "--budget", 6, "--threads", 1)
    assert (tuning.returncode, "Weighted Latency (us)" in tuning.stdout) == (0, True), tuning.stderr
    measured = {json.loads(line)["kernel"] for line in path.read_text().splitlines()}
    for threads, expected in [(1, f"tuned {len(measured)} of 2 kernels"), (2, "warning: in ")]:
        options = "--tuning", path, "--threads", threads
        compiling = command("compile", model, "-o", tmp_path / "model.rvm", *options)
        assert (compiling.returncode, expected in compiling.stderr) == (0, True), compiling.stderr
