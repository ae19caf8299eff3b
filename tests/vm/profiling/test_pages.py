"""The pages as people use them: opened as files in a browser, with a mouse and a keyboard."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import relaxvm
from benchmarks import models
from relaxvm import Report, VirtualMachine, ir
from relaxvm.tools.explain import roofline
from relaxvm.vm.profiling import profiler
from relaxvm.vm.profiling.metrics import Count, Duration, Ratio
from tests.networks import mobilenet_block
from tests.support import command, in_a_new_process, module_of, normal
from tests.test_models import downloaded
from tests.vm.profiling.samples import TVM

expect = pytest.importorskip("playwright.sync_api").expect

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("pages")]

BEFORE, AFTER = (
    Path(__file__).parents[2] / "tools" / "reports" / f"mobilenet-{side}.json" for side in ("before", "after")
)
ROWS = "tbody:visible > tr:first-child"


@pytest.fixture(scope="module")
def minilm():
    """With made-up times, since they decide where the bars and the dots are."""
    vm, measure = VirtualMachine(relaxvm.compile(downloaded(models.MODELS["minilm"])), threads=1), profiler._measure
    usual = {"gelu": 850, "add_add_1": 820, "add_add": 200, "matmul": 610, "attention": 190, "layer_norm": 9, "": 1}

    def on_a_made_up_clock(*args):
        for run in measure(*args):
            times = [next(time for part, time in usual.items() if part in call.callee) for call, _ in run.rows]
            yield run._replace(microseconds=times, host_total=sum(times) + 100)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(profiler, "_measure", lambda *args: [*on_a_made_up_clock(*args)])
        patch.setattr(roofline, "measure", lambda *_: roofline.Roofline(205, 24))
        return relaxvm.explain(vm, "main", *models.tokens(1, 128).values(), repeat=1).html()


def cells(page, heading):
    number = page.locator("th").all_text_contents().index(heading) + 1
    return page.locator(f"{ROWS} > td:nth-child({number})").all_text_contents()


def is_uncovered(locator):
    """Whether its top left corner is in the window, with nothing over it."""
    return locator.evaluate("""(element) => {
        const box = element.getBoundingClientRect();
        return element.contains(document.elementFromPoint(box.x + 6, box.y + 6)) }""")


def assert_fits(page):
    assert page.evaluate("document.documentElement.scrollWidth - document.documentElement.clientWidth") == 0
    cut = "(items) => items.filter((item) => item.scrollWidth > item.clientWidth + 1).map((item) => item.textContent)"
    assert page.locator(":is(td, th, dd, li):visible").evaluate_all(cut) == []


def test_one_layers_calls_are_found_by_name_node_shape_and_device(open_page, minilm):
    page = open_page(minilm)
    for text, count in [
        ("layer.3/attention fused", 3),
        ("gelu", 6),
        ("gelu LAYER.2/", 1),
        ("[1, 128, 1536]", 12),
        ("cuda", 0),
    ]:
        page.get_by_label("Filter").fill(text)
        assert page.locator("#matches").inner_text().startswith(f"{count} of ")
        assert page.locator("#timeline rect:not(.faded)").count() == count
    page.get_by_label("Filter").fill("cpu0")
    assert page.locator(".faded").count() == 0
    page.get_by_role("button", name="Show the calls of encoder/layer.3", exact=True).click()
    expect(page.locator("li:visible b").first).to_contain_text("encoder/layer.3/")
    assert page.locator("li:visible").count() == 7


def test_the_browsers_search_opens_a_closed_row(open_page, minilm):
    page = open_page(minilm)
    address = page.url + "#:~:text=encoder/layer.4/output/dense/MatMul"  # it searches as Ctrl-F does
    page.goto("about:blank")
    page.goto(address)
    expect(page.locator("tbody.open")).to_contain_text("/encoder/layer.4/output/dense/MatMul")


def test_a_bar_leads_to_its_row_and_its_layer_under_headings_that_stay(open_page, minilm):
    page = open_page(minilm)
    for layer in ("encoder/layer.5/output/dense", "encoder/layer.0/attention/self"):
        page.locator(f"#timeline rect[data-label='{layer}']").first.click()
        expect(page.locator("li.marked b")).to_have_text(layer)
        assert page.locator("#layers .marked").get_attribute("data-layer") == layer
        assert all(is_uncovered(page.locator(part).first) for part in ("tbody.marked td", "li.marked", "th"))
    page.mouse.wheel(0, 300)
    expect(page.locator("tbody.marked td").first).not_to_be_in_viewport()
    assert is_uncovered(page.locator("th").first)


@pytest.mark.parametrize("width", [1280, 1000, 640, 400])
def test_nothing_is_cut_off_or_too_small_at_any_width(open_page, minilm, width):
    for html in (minilm, TVM.html(), Report.from_json(AFTER.read_text()).html(), relaxvm.diff(BEFORE, AFTER).html()):
        page = open_page(html, width, "dark")
        page.locator(ROWS).first.click()
        assert_fits(page)
        assert (
            min(
                page.locator("svg text").evaluate_all("(all) => all.map((t) => t.getBoundingClientRect().height)")
                or [11]
            )
            >= 10
        )
        shown = page.locator("tbody").first.inner_text()
        assert all(
            text in shown for text in page.locator("tbody").first.locator("tr:first-child td").all_text_contents()
        )
        assert page.locator("th:visible").count() == page.locator("th").count() or width < 1000
    assert len({text.strip() for text in page.locator("tbody.slower td:first-child").all_inner_texts()}) >= 5
    assert page.locator("tbody.slower td.number:visible").first.inner_text() == "104x slower"


def click_middle(page, mark):
    mark.scroll_into_view_if_needed()
    x, y = mark.evaluate(
        "(m) => { const b = m.getBoundingClientRect(); return [b.x + b.width / 2, b.y + b.height / 2] }"
    )
    page.mouse.click(x, y)


def test_the_largest_dot_and_a_thin_bar_lead_to_their_own_calls_and_charts_have_labels_and_zoom(open_page, minilm):
    page = open_page(minilm)
    largest = max(page.locator("#roofline circle").all(), key=lambda dot: float(dot.get_attribute("r")))
    assert largest.get_attribute("data-label") in page.locator("#roofline .on-dot").all_text_contents()
    click_middle(page, largest)
    expect(page.locator("tbody.marked")).to_have_id(largest.get_attribute("data-row"))
    thin = page.locator("#timeline rect[data-label='encoder/layer.2/output/LayerNorm']")
    assert (width := thin.bounding_box()["width"]) < 4
    click_middle(page, thin)
    expect(page.locator("li.marked b")).to_have_text("encoder/layer.2/output/LayerNorm")
    for _ in range(4):
        page.get_by_label("Zoom into the timeline").click()
    assert thin.evaluate("(bar) => bar.getBBox().width") > 4 * min(width, 1)
    assert any(text.startswith("encoder/layer.") for text in page.locator("#timeline .on-bar").all_text_contents())


@pytest.mark.parametrize("trips", [500, 6000])
def test_a_loop_of_a_thousand_calls_or_more_fills_its_timeline_and_can_be_searched(open_page, trips, tmp_path):
    from PIL import Image

    def body(x):
        return ir.loop(lambda _, y: (True, ir.softmax(y @ normal(64, 64))), [x], trips=trips)

    report = VirtualMachine(relaxvm.compile(module_of(body, x := normal(32, 64))), threads=1).profile(
        "main", x, repeat=1
    )
    page = open_page(report.html())
    assert len(report.calls) > 2 * trips and 1000 <= page.locator("#timeline rect").count() <= 5001
    page.locator("#timeline").screenshot(path=tmp_path / "timeline.png")
    stripe = np.asarray(Image.open(tmp_path / "timeline.png").convert("L"))[4]
    assert (stripe < 200).mean() > 0.98
    page.get_by_label("Filter").fill("softmax")
    assert page.locator("#matches").inner_text().startswith(f"{trips} of {len(report.calls)} calls")
    assert_fits(page)


def test_a_column_whose_first_cell_is_empty_sorts_by_number(open_page):
    speeds = {"a": {}, "b": {"GFLOP/s": Ratio(828.01)}, "c": {"GFLOP/s": Ratio(1409.77)}, "d": {"GFLOP/s": Ratio(9)}}
    page = open_page(Report([{"Name": name, **more} for name, more in speeds.items()], {}, {}).html())
    for order in ("cbda", "dbca"):
        page.locator("th").get_by_role("button", name="GFLOP/s").click()
        assert "".join(cells(page, "Name")) == order


def test_total_means_the_same_on_both_pages(open_page):
    def totals(html):
        pairs = (item.inner_text().splitlines() for item in open_page(html).locator("#summary div").all())
        return [value for name, value in pairs if "Total" in name]

    before, after = (Report.from_json(path.read_text()) for path in (BEFORE, AFTER))
    after.device_metrics["cpu0"] = {"Name": "Total", "Duration (us)": Duration(20_000)}  # as TVM's, with the gaps
    assert (
        totals(before.html()) + totals(after.html())
        == totals(relaxvm.diff(before, after).html())
        == ["1,812.03", "14,519.45"]
    )


def test_the_largest_gains_come_first_with_a_legend(open_page):
    page = open_page(relaxvm.diff(AFTER, BEFORE).html())
    assert cells(page, "Change")[:5] == [f"{times}x faster" for times in (104, 103, 86, 94, 95)]
    assert page.locator(".legend span").all_inner_texts() == ["slower", "faster", "within the threshold or the noise"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Two explained profiles of one model, with different configs."""
    folder = tmp_path_factory.mktemp("saved")
    onnx.save(mobilenet_block(), folder / "block.onnx")
    for name, more in {"old": [], "new": ["--config", "project:rows=1"]}.items():
        assert (
            command("profile", folder / "block.onnx", "--explain", "-o", folder / f"{name}.json", *more).returncode == 0
        )
    return folder


def test_a_page_says_its_model_target_and_date(open_page, saved):
    about = r"block\.onnx.{2,3}llvm -mcpu=\S+ ?. ?20\d\d-\d\d-\d\d \d\d:\d\d"
    assert re.search(about, open_page(Report.from_json((saved / "old.json").read_text()).html()).title())
    assert len(re.findall(about, open_page(relaxvm.diff(saved / "old.json", saved / "new.json").html()).title())) == 2
    assert "mobilenet-after.json" in open_page(command("profile", AFTER, "--format", "html").stdout).title()


def test_rows_of_saved_profiles_have_what_their_hints_promise(open_page, saved):
    page = open_page(relaxvm.diff(saved / "old.json", saved / "new.json").html())
    row = page.locator("tbody", has_text="project.bn")
    if "open" not in row.get_attribute("class"):
        row.locator("tr").first.click()
    assert "how it differs" in page.locator("#calls small").inner_text()
    assert re.search(r"\+template=\w+,rows=1,", row.locator("pre").inner_text())
    for html in (command("profile", AFTER, "--format", "html").stdout, relaxvm.diff(BEFORE, AFTER).html()):
        page = open_page(html)
        page.locator(ROWS).last.click()
        assert not re.search("TIR|nodes|differs", page.locator("#calls small").inner_text())
        assert re.search(r"\d\.\d\d", page.locator(".open .details").inner_text())


def test_unrelated_models_get_a_note(open_page):
    page = open_page(relaxvm.diff(AFTER, TVM).html())
    assert ("Nothing matched" in page.locator(".finding").first.inner_text(), page.locator(".slower").count()) == (
        True,
        0,
    )


def test_the_output_files_suffix_picks_the_format(open_page, saved):
    for name, more in {"page.HTML": [], "table.txt": [], "rows.csv": [], "trace.json": ["--format", "trace"]}.items():
        assert command("profile", saved / "block.onnx", "-o", saved / name, *more).returncode == 0
    assert open_page((saved / "page.HTML").read_text()).locator("#roofline circle").count() == 3
    assert [(saved / name).read_text()[:5] for name in ("table.txt", "rows.csv")] == ["Name ", "Argum"]
    assert ["calls" in json.loads((saved / name).read_text()) for name in ("old.json", "trace.json")] == [True, False]


@pytest.mark.parametrize("chart", ["timeline", "roofline"])
def test_the_keyboard_reaches_bars_and_dots_and_back_returns_to_the_chart(open_page, minilm, chart):
    page = open_page(minilm)
    focused = page.locator(f"#{chart} [data-row]:focus")
    for _ in range(60):
        if not focused.count():
            page.keyboard.press("Tab")
    first = focused.text_content()
    for key in ("ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    text, row = focused.text_content(), focused.get_attribute("data-row")
    assert text != first and text in page.locator("figcaption").all_inner_texts()
    for go_back in (page.go_back, lambda: page.keyboard.press("Escape")):
        page.keyboard.press("Enter")
        expect(page.locator(f"#{row}.marked.open > tr:focus")).to_be_in_viewport()
        expect(page.locator(f"#{chart}")).not_to_be_in_viewport()
        go_back()
        expect(page.locator(f"#{chart}")).to_be_in_viewport()
        expect(focused).to_have_text(text)


def test_every_template_has_a_colour_of_its_own(open_page):
    calls = [{"Name": f"k{n}", "Template": f"t{n}", "Duration (us)": Duration(1), "Count": Count(1)} for n in range(24)]
    page = open_page(Report(calls, {}, {}).html())
    colours = page.locator("#timeline rect").evaluate_all("(bars) => bars.map((bar) => getComputedStyle(bar).fill)")
    assert len(set(colours)) == 24


@pytest.mark.gpu
def test_a_gpus_profile_has_a_lane_for_each_device(open_page, monkeypatch):
    monkeypatch.setattr(roofline, "measure", lambda *_: roofline.Roofline(1000, 100))
    vm = VirtualMachine(relaxvm.compile(mobilenet_block(), "cuda", offload=["cudnn"]))
    page = open_page(relaxvm.explain(vm, "main", normal(1, 3, 14, 14), repeat=1).html())
    assert sorted(page.locator(".lanes div").all_inner_texts()) == ["cpu0", "cuda0"] and "cuda -arch=" in page.title()
    page.get_by_label("Filter").fill("cuda0 cudnn")
    assert set(cells(page, "Device")) == {"cuda0"}
    click_middle(page, bar := page.locator("#timeline rect:not(.faded)").last)
    expect(page.locator("tbody.marked")).to_have_id(bar.get_attribute("data-row"))
    assert_fits(page)


def test_a_real_notebook_shows_both_pages_and_they_work(open_page, tmp_path):
    import nbformat

    sources = [
        f"import pathlib, relaxvm; relaxvm.Report.from_json(pathlib.Path({str(AFTER)!r}).read_text())",
        f"relaxvm.diff({str(BEFORE)!r}, {str(AFTER)!r})",
    ]
    nbformat.write(nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, sources)]), tmp_path / "book.ipynb")
    words = (
        "--to=html",
        "--template=basic",
        "--execute",
        "--KernelManager.transport=ipc",
        f"--KernelManager.ip={tmp_path}/k",
    )
    homes = dict.fromkeys(("JUPYTER_RUNTIME_DIR", "IPYTHONDIR"), str(tmp_path))
    result = in_a_new_process("-m", "nbconvert", *words, tmp_path / "book.ipynb", **homes)
    assert result.returncode == 0, result.stderr
    page = open_page((tmp_path / "book.html").read_text())
    profile, diff = (frame.content_frame for frame in page.locator("iframe").all())
    profile.locator("#timeline rect", has_text="NCHWc_add_add_11,").click()
    expect(profile.locator("tbody.marked td").first).to_have_text("fused_nn_contrib_conv2d_NCHWc_add_add_11")
    diff.get_by_label("Filter").fill("add_add_2")
    assert diff.locator("tbody.slower:visible").count() == 3
