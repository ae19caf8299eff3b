"""No test here depends on real time: executables are profiled on a made-up clock."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from markdown_it import MarkdownIt

import relaxvm
from relaxvm import Error, Report, VirtualMachine, ir
from relaxvm.codegen.cpu.llvm import compiler
from relaxvm.codegen.cpu.templates import microkernel
from relaxvm.tools.diff import levels
from relaxvm.vm.profiling.metrics import Count, Duration, join_names, split_names
from tests import requirements, shortcuts, support
from tests.support import module_of, normal, onnx_model

pytestmark = pytest.mark.optimized

REPORTS = Path(__file__).with_name("reports")


def command(*arguments):
    return support.command("diff", *arguments)


def test_tvms_mobilenet_regression():
    result = command(REPORTS / "mobilenet-before.json", REPORTS / "mobilenet-after.json", "--json")
    found = json.loads(result.stdout)
    guilty = [f"fused_nn_contrib_conv2d_NCHWc_add_add_{number}" for number in (1, 11, 2, 21, 22)]
    assert ([item["name"] for item in found["regressions"]], result.returncode) == (guilty, 1)
    assert (found["regressions"][0]["before_us"], found["regressions"][0]["after_us"]) == (29.914, 3105.8)
    assert "5 calls got slower. They explain 99.6% of the loss." in found["summary"]


def test_tvms_stem_regression():
    result = command(REPORTS / "stem-before.json", REPORTS / "stem-after.json")
    assert ("fused_nn_contrib_conv2d_NCHWc" in result.stdout, "layout" in result.stdout) == (True, False)
    assert result.returncode == 1
    assert command(REPORTS / "stem-before.json", REPORTS / "stem-after.json", "--threshold", "200").returncode == 0


@pytest.mark.parametrize("path", sorted(REPORTS.glob("*.json")), ids=lambda path: path.stem)
def test_a_report_does_not_differ_from_itself(path):
    found = relaxvm.diff(path, path, threshold=0)
    assert found.regressions == found.improvements == []


def test_a_gain_is_no_regression():
    result = command(REPORTS / "stem-after.json", REPORTS / "stem-before.json")
    assert (result.returncode, "Faster" in result.stdout) == (0, True)


def report_of(*calls, spread=0, threads=1):
    rows = [
        {"Name": name, "Nodes": nodes, "Duration (us)": Duration(time), "Spread (us)": Duration(spread)}
        for name, nodes, time in calls
    ]
    return Report(rows, {}, {"Repeats": Count(10), "Number of threads": Count(threads)})


def regressions(before, after, **options):
    found = relaxvm.diff(report_of(*before, **options), report_of(*after, **options)).regressions
    return [(change.name, change.before_us, change.after_us) for change in found]


def test_calls_are_matched_by_their_nodes_whatever_they_are_called():
    before = [("conv", "a", 100), ("conv_1", "b", 500)]
    assert regressions(before, [("conv_1", "a", 100), ("conv", "b", 500)]) == []
    assert regressions(before, [("conv_1", "a", 300), ("conv", "b", 500)]) == [("conv_1", 100, 300)]


def test_calls_that_were_fused_differently_are_compared_together():
    before = [("conv_add", "a, b", 100), ("relu_pool", "c, d", 50), ("dense", "e", 70)]
    assert regressions(before, [("conv", "a", 60), ("add_relu_pool", "b, c, d", 90), ("dense", "e", 70)]) == []
    after = [("conv", "a", 90), ("add_relu_pool", "b, c, d", 90), ("dense", "e", 70)]
    assert regressions(before, after) == [("conv + add_relu_pool", 150, 180)]


def test_a_node_of_several_kernels_is_told_apart_and_a_loop_is_added_up():
    def calls(slow):
        return [("mean", "norm", 100), ("scale", "norm", slow), *[("step", "body", 10)] * 5]

    assert regressions(calls(20), calls(60)) == [("scale", 20, 60)]
    assert regressions(calls(20), [*calls(20), *[("step", "body", 10)] * 3]) == [("step", 50, 80)]


def test_renamed_nodes_fall_back_to_names_and_what_is_left_is_compared_as_one():
    before = [("conv", "a", 100), ("old", "b", 50)]
    assert regressions(before, [("conv", "x", 200), ("new", "y", 50)]) == [("conv", 100, 200)]
    assert regressions(before, [*before, ("extra", "z", 30)]) == [("extra", 0, 30)]
    assert regressions(before, before[:1]) == regressions([], []) == []


def test_a_change_is_weighed_against_the_spread():
    before, after = [("conv", "a", 100)], [("conv", "a", 130)]
    assert [len(regressions(before, after, spread=spread)) for spread in (5, 40)] == [1, 0]


def test_slight_losses_count_only_if_they_add_up():
    def calls(slow):
        return [("big", "big", 10_000), *((f"k{n}", f"n{n}", 10 if n < slow else 5) for n in range(100))]

    assert [len(regressions(calls(0), calls(slow))) for slow in (3, 40)] == [0, 40]


def test_changed_circumstances_are_pointed_out():
    calls = [(f"k{number}", f"n{number}", 100) for number in range(12)]
    slower = [(name, nodes, 190) for name, nodes, _ in calls]
    text = relaxvm.diff(report_of(*calls, threads=2), report_of(*slower)).table()
    assert "12 calls got slower" in text
    assert "the number of threads changed from 2 to 1" in text
    assert "a busier machine would explain" in text


def test_unrelated_models_get_a_note_and_no_verdict():
    found = relaxvm.diff(REPORTS / "stem-before.json", report_of(("other", "a", 90_000), ("more", "b", 10)))
    assert ("Nothing matched" in found.summary(), found.regressions, found.is_comparable) == (True, [], False)
    before, after = [("conv", "a", 100), ("old", "b", 300)], [("conv", "a", 100), ("new", "c", 900)]
    found = relaxvm.diff(report_of(*before), report_of(*after))
    assert (len(found.regressions), "75% of the time match nothing" in found.notes[0]) == (1, True)


def test_markdown_is_a_comment_in_which_names_stay_text(tmp_path):
    name = "a|b `c` @someone <b>[x](y)\n# z"
    for side, time in (("old", 100), ("new", 300)):
        (tmp_path / f"{side}.json").write_text(report_of((name, "n", time), ("same", "m", 50)).json())
    result = support.command("diff", tmp_path / "old.json", tmp_path / "new.json", "-o", tmp_path / "comment.md")
    printed = support.command("diff", tmp_path / "old.json", tmp_path / "new.json", "--format", "markdown").stdout
    assert (result.returncode, (tmp_path / "comment.md").read_text()) == (1, printed)
    html = MarkdownIt("commonmark").enable("table").render(printed)
    cells = re.findall(r"<td[^>]*>(.*?)</td>", html)
    assert cells[:2] == ["<code>a|b `c` @someone &lt;b&gt;[x](y)\\n# z</code>", "3.00x slower"]
    assert len(cells) == len(re.findall("<th[ >]", html)) and "<code>old.json</code>" in html


def test_node_names_survive_being_listed():
    names = ["a, b", 'say "hi"', "/plain/name", "two\nlines", " spaced"]
    assert split_names(join_names(names)) == names


def network(activation="Relu"):
    text = f"(float[40, 64] x) => (y) {{ a = MatMul(x, v)  b = {activation}(a)  y = MatMul(b, w) }}"
    return onnx_model(text, v=normal(64, 48), w=normal(48, 40))


@pytest.fixture
def slow_down(monkeypatch):
    """Every call takes 100 µs on a machine whose speed swings, except that node 'a' takes longer in one executable."""
    profile, random, slow = VirtualMachine.profile, np.random.default_rng(0), {}
    swings = iter(np.repeat(random.uniform(1, 3, 10_000), 2))

    def on_a_made_up_clock(vm, *args, **options):
        report, swing = profile(vm, *args, **options), next(swings)
        for call in report.calls:
            factor = slow.get(vm._program, 1) if "a" in split_names(call["Nodes"]) else 1
            call["Duration (us)"] = Duration(100 * swing * factor * random.lognormal(0, 0.15))
        return report

    def slow_down(executable, factor=2):
        slow[executable.program] = factor
        return executable

    monkeypatch.setattr(VirtualMachine, "profile", on_a_made_up_clock)
    return slow_down


def test_executables_are_judged_round_by_round_so_a_swinging_machine_cancels_out(slow_down):
    before = relaxvm.compile(network())
    after = slow_down(relaxvm.compile(network(), configs={"a": {"vectors": 1}}), 1.5)
    for _ in range(10):
        assert relaxvm.diff(before, before).regressions == []
        assert [change.nodes for change in relaxvm.diff(before, after).regressions] == [["a", "b"]]


def with_another_tir(monkeypatch):
    monkeypatch.setattr(microkernel, "_FMAS_PER_ITERATION", 1)
    return relaxvm.compile(network())


def with_other_machine_code(monkeypatch):
    shortcuts.stop_reusing_object_code(monkeypatch)
    monkeypatch.setattr(compiler.llvm.ModulePassManager, "add_sroa_pass", lambda self: None)
    return relaxvm.compile(network())


@pytest.mark.parametrize(
    ("level", "make", "shown"),
    [
        ("graph", lambda _: relaxvm.compile(network("Tanh")), r"\n-.*= relu\(.*\n\+.*= tanh\("),
        (
            "config",
            lambda _: relaxvm.compile(network(), configs={"b": {"vectors": 1}}),
            r"\n\+template=matmul,.*vectors=1",
        ),
        ("TIR", with_another_tir, r"\n\+ +for step\w* in "),
        ("machine code", with_other_machine_code, r"\n\+\w+"),
    ],
)
def test_it_says_at_which_level_a_slower_kernel_differs(level, make, shown, slow_down, monkeypatch):
    before = relaxvm.compile(network())
    found = relaxvm.diff(before, slow_down(make(monkeypatch)))
    assert [change.level for change in found.regressions] == [level]
    assert re.search(shown, found.table(differences=True))


@pytest.mark.parametrize("target", ["llvm", "cuda -arch=sm_90"])
def test_a_kernel_that_was_only_renumbered_is_identical(target):
    if "cuda" in target:
        requirements.cuda()
    alone = relaxvm.compile(module_of(ir.softmax, normal(3, 50)), target)
    second = relaxvm.compile(
        module_of(lambda y, x: (ir.softmax(y), ir.softmax(x)), normal(2, 9), normal(3, 50)), target
    )
    for new in (second.program, replace(second.program, packed_debug_info=b"")):
        builds = levels.Build(alone.program), levels.Build(new)
        assert levels.first_difference(*builds, ["softmax"], ["softmax_1"]) == ("identical", "")
    assert levels.first_difference(*builds, ["softmax"], ["softmax"])[0] == "machine code"


def test_the_command_runs_executables_and_writes_a_page(tmp_path):
    relaxvm.compile(network()).save(saved := tmp_path / "model.rvm")
    result = command(saved, saved, "--threshold", "1e6", "--rounds", "4", "--html", tmp_path / "diff.html")
    assert (result.returncode, "No call got slower" in result.stdout) == (0, True)
    assert "fused_matmul_relu" in (tmp_path / "diff.html").read_text()


def test_bad_arguments_are_explained(tmp_path):
    report, executable = REPORTS / "stem-after.json", relaxvm.compile(network())
    onnx.save(network(), tmp_path / "model.onnx")
    for arguments, options, message in [
        ((report, executable), {}, "cannot compare a report with an executable"),
        ((report, tmp_path / "model.onnx"), {}, r"model\.onnx' is not a profile that was saved as JSON"),
        ((report, tmp_path / "absent"), {}, "cannot read"),
        ((report, 3), {}, "expected a Report, an Executable or the path of one"),
        ((report, report), {"threshold": -1}, "threshold must be a percentage"),
        ((executable, executable), {"rounds": 1}, "rounds must be an integer of at least 4"),
        ((relaxvm.compile(module_of(ir.relu, normal(2))), executable), {}, "input 'x0' is missing"),
    ]:
        with pytest.raises(Error, match=message):
            relaxvm.diff(*arguments, **options)
