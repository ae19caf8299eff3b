"""Reports as traces, node tables, trees and pages. The pages are opened in a headless browser."""

import csv
import io
import itertools
import json
import re
from pathlib import Path

import onnx
import pytest

import relaxvm
from relaxvm import Report, VirtualMachine
from relaxvm.vm.profiling.metrics import Duration, split_names
from tests import requirements
from tests.networks import mobilenet_block
from tests.support import command, normal, onnx_model
from tests.vm.profiling.samples import HOSTILE, SCRIPT, TVM, hostile_model


def test_a_trace_lays_the_calls_end_to_end():
    events = [event for event in json.loads(TVM.trace())["traceEvents"] if event["ph"] == "X"]
    assert [event["name"] for event in events] == [call["Name"] for call in TVM.calls]
    assert all(a["ts"] + a["dur"] == pytest.approx(b["ts"], abs=1e-6) for a, b in itertools.pairwise(events))
    assert events[-1]["ts"] + events[-1]["dur"] == pytest.approx(8179.91, abs=0.01)


def test_the_node_table_has_the_debug_executors_columns():
    vm = VirtualMachine(relaxvm.compile(mobilenet_block()))
    heading, _, first, *rest, total = vm.profile("main", normal(1, 3, 14, 14)).node_table(sort=False).splitlines()
    assert re.split(r"  +", heading) == ["Node Name", "Ops", "Time(us)", "Time(%)", "Shape", "Inputs", "Outputs"]
    cells = re.split(r"  +", first)
    assert cells[:2] + cells[4:] == [
        "stem, stem.bn, stem.bn.relu6",
        "fused_conv2d_add_clip",
        "(1, 14, 14, 16)",
        "3",
        "1",
    ]
    assert (len(rest), total.split()[0]) == (2, "Total_time")


def test_hostile_names_stay_text_in_csv_and_traces(hostile):
    cells = [cell for row in csv.reader(io.StringIO(hostile.csv())) for cell in row]
    assert "'=cmd()" in cells
    assert not [cell for cell in cells if cell.startswith(("=", "+", "-", "@"))]
    nodes = [event["args"].get("Nodes", "") for event in json.loads(hostile.trace())["traceEvents"]]
    assert [name for text in nodes for name in split_names(text)] == HOSTILE


@pytest.mark.parametrize("target", ["llvm", "cuda -arch=sm_90"])
def test_hostile_names_never_reach_generated_source(target, tmp_path):
    if "cuda" in target:
        requirements.cuda()
    relaxvm.compile(hostile_model(), target, dump=tmp_path)
    sources = [path.read_text() for pattern in ("*.ll", "*.s", "*.cu", "*.ptx") for path in tmp_path.rglob(pattern)]
    assert sources
    assert not [text for text in sources if re.search("hacked|cmd\\(|evil", text)]
    assert not [path for path in tmp_path.rglob("*.t*") if "\n#include" in path.read_text()]


def test_the_tree_adds_up_layers_by_their_nodes_names():
    def call(nodes, time):
        return {"Name": "kernel", "Nodes": nodes, "Duration (us)": Duration(time)}

    layers = [f"/encoder/layer.{number}" for number in range(2)]
    calls = [call(f"{layer}/attention/MatMul, /Mul, {layer}/attention/Softmax", 300) for layer in layers]
    calls += [call(f"{layer}/output/dense/MatMul, {layer}/output/Add", 100) for layer in layers]
    calls += [call("head.0.conv", 194), call("a", 3), call("b", 3)]
    assert [line.split(maxsplit=3)[1:] for line in Report(calls, {}, {}).tree().splitlines()[1:]] == [
        ["100.00", "7", "Total"],
        ["80.00", "4", "encoder"],
        *(
            row
            for n in (0, 1)
            for row in (["40.00", "2", f"layer.{n}"], ["30.00", "1", "attention"], ["10.00", "1", "output"])
        ),
        ["19.40", "1", "head.0/conv"],
        ["0.60", "2", "(2 smaller)"],
    ]


def test_a_call_belongs_to_the_layer_of_its_product_even_if_only_the_exporters_notes_say_which():
    model = onnx_model("(float[2, 8] x) => (y) { a = MatMul(x, w)  b = Relu(a)  y = Exp(b) }", w=normal(8, 8))
    for node, module in zip(model.graph.node, ["block.3.fc", "act", "act"], strict=True):
        node.name = f"node_{node.op_type}"
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=repr(["", module, node.op_type]))
    calls = VirtualMachine(relaxvm.compile(model)).profile("main", normal(2, 8)).calls
    assert [call["Layer"] for call in calls if call["Nodes"]] == ["block.3/fc"]


def column(page, number):
    return page.locator(f"tbody tr:first-child td:nth-child({number})").all_inner_texts()


def test_the_profile_page(open_page, tmp_path):
    onnx.save(mobilenet_block(), tmp_path / "model.onnx")
    page = open_page(command("profile", tmp_path / "model.onnx", "--format", "html").stdout)
    assert (page.locator("#timeline rect").count(), page.locator("#roofline circle").count()) == (5, 3)

    durations = [float(text.replace(",", "")) for text in column(page, 2)]
    assert durations == sorted(durations, reverse=True)
    page.get_by_role("button", name="Name").click()
    assert column(page, 1) == sorted(column(page, 1))
    for _ in range(2):
        page.get_by_role("button", name="Duration (us)").click()
    assert [float(text.replace(",", "")) for text in column(page, 2)] == sorted(durations)

    assert page.locator("pre:visible").count() == 0
    page.locator("#timeline rect", has_text="conv2d_add_clip_conv2d").click()
    page.wait_for_selector(".open")
    assert "depthwise, depthwise.bn, depthwise.bn.relu6" in page.locator(".open .details").inner_text()
    assert "in parallel(" in page.locator("pre:visible").inner_text()
    page.locator(".open tr").first.click()
    assert page.locator("pre:visible").count() == 0


def test_tvms_report_and_an_empty_one_have_pages(open_page):
    page = open_page(TVM.html())
    assert (page.locator("#timeline rect").count(), page.locator("tbody").count()) == (46, 33)
    assert open_page(Report([], {}, {}).html()).locator("h1").inner_text() == "relaxvm profile"


def test_a_notebook_gets_a_working_page_in_a_frame(open_page):
    frame = open_page(f"<!doctype html><h1>Notebook</h1>{TVM._repr_html_()}").frame_locator("iframe")
    frame.get_by_role("button", name="Name").click()
    assert frame.locator("th[aria-sort=ascending]").inner_text() == "Name"


def slower(report):
    calls = [call | {"Duration (us)": Duration(call["Duration (us)"] * 9 + 100)} for call in report.calls]
    return Report(calls, report.device_metrics, report.configuration)


def test_the_diff_page(open_page):
    reports = Path(__file__).parents[2] / "tools" / "reports"
    found = relaxvm.diff(reports / "mobilenet-before.json", reports / "mobilenet-after.json")
    found.regressions[0].difference = "-old\n+new"
    page = open_page(found.html())
    assert "99.6% of the loss" in page.locator(".finding").inner_text()
    assert (page.locator("tbody.slower").count(), page.locator("tbody").count()) == (5, 63)
    assert [page.locator(f"{name}:visible").inner_text().strip() for name in ("del", "ins")] == ["-old", "+new"]


def test_hostile_names_stay_text_in_pages(open_page, hostile):
    named = Report([{"Name": SCRIPT, "Device": SCRIPT, SCRIPT: SCRIPT}], {SCRIPT: {}}, {SCRIPT: SCRIPT}, [SCRIPT])
    for html in (hostile.html(), named.html(), relaxvm.diff(hostile, slower(hostile)).html()):
        page = open_page(html)
        assert (page.locator("script").count(), page.locator("img").count(), page.evaluate("window.hacked")) == (
            1,
            0,
            None,
        )
        assert "<script>window.hacked=1</script><img" in page.locator("table").text_content()
    assert open_page(hostile._repr_html_()).locator("script, img").count() == 0
