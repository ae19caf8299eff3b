"""Self-contained HTML pages. They are built as trees, so no text from a model or a report can become markup."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from relaxvm.vm.profiling.metrics import Metric
from relaxvm.vm.profiling.views.text import format_metric

Child = Element | str | None

TOTAL = "Total of the calls (us)"  # on every page, whatever else a profiler has measured
_SCRIPTS = "table.js", "charts.js"


def tag(name: str, /, *children: Child, **attributes: object) -> Element:
    """An attribute's underscores become dashes, one at its end is dropped, and None leaves it out."""
    element = Element(name)
    for key, value in attributes.items():
        if value is not None:
            element.set(key.rstrip("_").replace("_", "-"), str(value))
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + child
        elif child:
            element.text = (element.text or "") + child
    return element


def readable(value: Metric | float) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:,.2f}"
    return format_metric(value)


def facts(items: Iterable[tuple[str, Metric | float]], **attributes: object) -> Element:
    """A list of names and values, less the empty ones."""
    pairs = (tag("div", tag("dt", name), tag("dd", readable(value))) for name, value in items if value != "")
    return tag("dl", *pairs, **attributes)


def swatch(colour: str) -> Element:
    return tag("i", class_="swatch", style=f"background: {colour}")


def legend(colours: Mapping[str, str]) -> Element:
    return tag("p", *(tag("span", swatch(colour), name) for name, colour in colours.items()), class_="legend")


def heading(title: str, hint: str, *controls: Element) -> Element:
    return tag("div", tag("h2", title), tag("small", hint), *controls, class_="heading")


class Sorted(NamedTuple):
    """A cell's text, and the number that it sorts by."""

    text: str
    key: float


class TableRow(NamedTuple):
    cells: Mapping[str, Metric | Sorted]  # those that are not columns go into the details
    details: Sequence[Child]
    colour: str
    attributes: Mapping[str, object]


def table(columns: Mapping[str, int], rows: Sequence[TableRow], hint: str) -> Element:
    """A narrow window hides the columns of rank 1, and a narrower one those of rank 2. The details then have them."""
    numeric = {key for key in columns if any(not isinstance(row.cells.get(key, ""), str) for row in rows)}
    classes = {key: f"rank{rank}" + " number" * (key in numeric) for key, rank in columns.items()}
    headings = (tag("th", tag("button", format_metric(key)), class_=classes[key], scope="col") for key in columns)
    search = tag(
        "input", type="search", id="filter", placeholder="Filter by name, node, shape or device", aria_label="Filter"
    )
    bar = tag("div", search, tag("output", id="matches"), class_="toolbar")
    grid = tag("table", tag("thead", tag("tr", *headings)), *(_row(row, classes) for row in rows))
    return tag("section", heading("Calls", hint), bar, grid, id="calls")


def _row(row: TableRow, classes: Mapping[str, str]) -> Element:
    texts = {key: value.text if isinstance(value, Sorted) else readable(value) for key, value in row.cells.items()}
    cells: list[Element] = []
    for key, names in classes.items():
        value = row.cells.get(key, "")
        number = None if isinstance(value, str) else repr(float(value.key if isinstance(value, Sorted) else value))
        cells.append(tag("td", None if cells else swatch(row.colour), texts.get(key), class_=names, data_value=number))
    listed = [(key, text) for key, text in texts.items() if text and not classes.get(key, "").startswith("rank0")]
    others = facts(listed)
    for item, (key, _) in zip(others, listed, strict=True):
        item.set("class", classes.get(key, "").removesuffix(" number"))
    # The browser's own search looks inside, and opens the row.
    body = tag("div", tag("div", others, *row.details, class_="inside"), hidden="until-found")
    first = tag("tr", *cells, tabindex=0, aria_expanded="false")
    return tag("tbody", first, tag("tr", tag("td", body, colspan=len(cells)), class_="details"), **row.attributes)


def page(title: str, *content: Child) -> str:
    folder = Path(__file__).parent
    script = "\n".join((folder / name).read_text("utf-8") for name in _SCRIPTS)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", (folder / "page.css").read_text("utf-8")),
    )
    body = tag("body", tag("h1", title), *content, tag("script", script))
    return "<!doctype html>\n" + _serialized(tag("html", head, body, lang="en"))


def for_notebook(html: str) -> str:
    """In a frame, so that its style and its script stay out of the notebook's."""
    style = "width: 100%; height: 46em; border: 0"
    return _serialized(tag("iframe", srcdoc=html, sandbox="allow-scripts", style=style, title="relaxvm"))


def _serialized(element: Element) -> str:
    return bytes(ElementTree.tostring(element, "us-ascii", method="html")).decode()
