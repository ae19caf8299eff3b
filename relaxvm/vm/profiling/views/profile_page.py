"""A report as a page: a timeline, the model's layers, a roofline plot, and a table whose rows open."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from xml.etree.ElementTree import Element

from relaxvm.vm.profiling import metrics
from relaxvm.vm.profiling.layers import Layer, hierarchy, layer_of
from relaxvm.vm.profiling.metrics import Profile, Row
from relaxvm.vm.profiling.views import page
from relaxvm.vm.profiling.views.charts import Charts, family
from relaxvm.vm.profiling.views.page import tag
from relaxvm.vm.profiling.views.text import format_metric

# The columns, by their ranks. A row's details have the other metrics.
_COLUMNS = {
    **{metrics.NAME: 0, metrics.DURATION: 0, metrics.PERCENT: 0, metrics.DEVICE: 2, metrics.COUNT: 2},
    **{metrics.SPREAD: 1, metrics.TEMPLATE: 1, metrics.SPEED: 1, metrics.ROOFLINE: 2, "Bound by": 1},
    **{metrics.ITEMS: 1, metrics.LIMITS: 1, metrics.SHAPES: 1},
}
_IN_TITLE = metrics.MODEL, metrics.TARGET, metrics.DATE


def profile_page(profile: Profile) -> str:
    rows = sorted(metrics.aggregated(profile.calls), key=metrics.duration, reverse=True)
    charts, layers = Charts(profile, rows), [format_metric("/".join(layer_of(call))) for call in profile.calls]
    labels = [
        format_metric(call.get(metrics.NAME, "")) if metrics.is_builtin(call) else layer
        for call, layer in zip(profile.calls, layers, strict=True)
    ]
    about = [format_metric(profile.configuration[key]) for key in _IN_TITLE if profile.configuration.get(key)]
    return page.page(
        " \N{MIDDLE DOT} ".join(["relaxvm profile", *about]),
        _summary(profile),
        *(tag("p", format_metric(warning), class_="finding") for warning in profile.warnings),
        charts.timeline(labels),
        page.legend(charts.colours),
        tag("div", _layers(profile.calls), charts.roofline(), class_="columns"),
        _table(profile, rows, charts, layers),
    )


def _summary(profile: Profile) -> Element:
    total, parts = float(sum(map(metrics.duration, profile.calls))), []
    for device, row in profile.device_metrics.items():
        own = float(sum(metrics.duration(call) for call in profile.calls if call.get(metrics.DEVICE, device) == device))
        parts += [(f"On {format_metric(device)} (us)", own)] if len(profile.device_metrics) > 1 else []
        if (gaps := metrics.duration(row) - own) > 1e-3 * own:  # TVM's totals include them
            parts.append((f"Between the calls on {format_metric(device)} (us)", gaps))
    settings = [item for item in profile.configuration.items() if item[0] not in (metrics.FORMAT, *_IN_TITLE)]
    return page.facts([(page.TOTAL, total), *parts, *settings], id="summary")


def _layers(calls: Sequence[Row]) -> Element:
    root = hierarchy(calls)

    def entry(layer: Layer, path: str, is_open: bool) -> Element:
        share = 100 * layer.microseconds / (root.microseconds or 1)
        name, path = format_metric(layer.name), format_metric(f"{path}{layer.name}")
        figures = tag("span", page.readable(float(layer.microseconds)), " us"), tag("span", f"{share:.1f}%")
        button = tag("button", "calls", aria_label=f"Show the calls of {path}")
        line = tag("summary", tag("b", name), *figures, button, style=f"--share: {share:.2f}%")
        children = (
            entry(child, f"{path}/", 2 * child.microseconds > root.microseconds) for child in _longest_first(layer)
        )
        return tag(
            "details",
            line,
            *children,
            data_layer=path,
            open="" if is_open else None,
            class_=None if layer.children else "leaf",
        )

    entries = (entry(layer, "", 2 * layer.microseconds > root.microseconds) for layer in _longest_first(root))
    return tag(
        "section", page.heading("Layers", "Time by the model's own hierarchy."), tag("div", *entries, id="layers")
    )


def _longest_first(parent: Layer) -> list[Layer]:
    """Layers that only differ in their numbers stay together, in order."""
    stems = {child.name: child.name.rstrip("0123456789") for child in parent.children.values()}
    totals = Counter[str]()
    for child in parent.children.values():
        totals[stems[child.name]] += round(1e3 * child.microseconds)
    return sorted(parent.children.values(), key=lambda child: -totals[stems[child.name]])


def _table(profile: Profile, rows: Sequence[Row], charts: Charts, layers: Sequence[str]) -> Element:
    items: dict[Hashable, list[Element]] = {}
    for position, (call, layer) in enumerate(zip(profile.calls, layers, strict=True)):
        time, nodes = float(metrics.duration(call)), format_metric(call.get(metrics.NODES, ""))
        parts = tag("span", page.readable(time), " us"), tag("b", layer), " ", nodes
        items.setdefault(metrics.aggregation_key(call), []).append(
            tag("li", *parts, id=f"call{position}", data_layer=layer, data_value=time)
        )
    present, table_rows = metrics.columns_of(rows), []
    for number, row in enumerate(rows):
        tir = profile.tir.get(str(row.get(metrics.NAME)))
        details = [tag("ol", *items[metrics.aggregation_key(row)]), tag("pre", tir, tabindex=0) if tir else None]
        cells = {key: row[key] for key in present if key in row and key not in (metrics.NODES, metrics.LAYER)}
        table_rows.append(page.TableRow(cells, details, charts.colours[family(row)], {"id": f"row{number}"}))
    columns = {key: rank for key, rank in _COLUMNS.items() if any(row.get(key, "") != "" for row in rows)}
    if metrics.TEMPLATE in columns:  # there is no room for it
        columns.pop(metrics.SHAPES, None)
    contents = "its calls and their nodes" if any(map(metrics.nodes_of, rows)) else "its calls"
    hint = f"Click a heading to sort, or a row for {contents}{', and its TIR' if profile.tir else ''}."
    return page.table(columns or {metrics.NAME: 0}, table_rows, hint)
