"""A profile's timeline and roofline. Positions are percentages, so text keeps its size at any width and zoom."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element

from relaxvm.vm.profiling import metrics
from relaxvm.vm.profiling.metrics import BANDWIDTH, BYTES, FLOPS, PEAK, SPEED, Profile, Row
from relaxvm.vm.profiling.views import page
from relaxvm.vm.profiling.views.page import tag
from relaxvm.vm.profiling.views.text import format_metric

_COLOURS = ("#3572c6", "#e08a1e", "#2f9e77", "#b85bb0", "#c9524a", "#58a9c9", "#8d8a34", "#7a63d6", "#96603a")
_BUILTIN, _GREY = "builtin", "#8b93a1"
_LANE_HEIGHT = 34  # each device has a lane in the timeline
_MOST_BARS = 5000


def family(row: Row) -> str:
    """What a call is coloured by: its template, or else its device."""
    if metrics.is_builtin(row):
        return _BUILTIN
    return format_metric(row.get(metrics.TEMPLATE) or row.get(metrics.DEVICE, ""))


class Charts:
    """`rows` are the table's. Each mark links to one of them, and a bar to its own call there too."""

    def __init__(self, profile: Profile, rows: Sequence[Row]) -> None:
        self._profile, self._rows = profile, rows
        self._numbers = {metrics.aggregation_key(row): number for number, row in enumerate(rows)}
        palette = itertools.chain(
            _COLOURS, (f"hsl({137.5 * n % 360} 70% {68 - n % 3 * 18}%)" for n in itertools.count())
        )
        self.colours = {name: _GREY if name == _BUILTIN else next(palette) for name in dict.fromkeys(map(family, rows))}

    def _mark(self, shape: str, row: Row, label: str, **attributes: object) -> Element:
        words = [label, f"{page.readable(metrics.duration(row))} us"]
        words += [f"{page.readable(row[SPEED])} {SPEED}"] if SPEED in row else []
        words += [format_metric(row[metrics.NAME])] if row.get(metrics.NAME, label) != label else []
        links = {"data_row": f"row{self._numbers[metrics.aggregation_key(row)]}", "data_label": label}
        text = ", ".join(words)
        return tag(shape, tag("title", text), fill=self.colours[family(row)], role="button", **links, **attributes)

    def timeline(self, labels: Sequence[str]) -> Element:
        calls = self._profile.calls
        devices = list(dict.fromkeys(call.get(metrics.DEVICE, "") for call in calls))
        starts = [0, *itertools.accumulate(map(metrics.duration, calls))]
        total = max(starts[-1], 1e-3)
        bars = []
        for first, end in _bars(starts):
            shown = max(range(first, end), key=lambda position: metrics.duration(calls[position]))
            top = _LANE_HEIGHT * devices.index(calls[shown].get(metrics.DEVICE, ""))
            place = {"x": _percent(starts[first] / total), "width": _percent((starts[end] - starts[first]) / total)}
            bars.append(self._mark("rect", calls[shown], labels[shown], data_call=shown, y=top, height=30, **place))
        plot = tag("svg", tag("g", *bars), id="timeline", height=_LANE_HEIGHT * len(devices) + 16, data_total=total)
        names = tag("div", *(tag("div", format_metric(device)) for device in devices), class_="lanes")
        return _figure("Timeline", "Calls end to end. Click one, or use the arrow keys and Enter.", plot, names)

    def roofline(self) -> Element | None:
        shown = [row for row in self._rows if _is_positive(row, FLOPS, BYTES, SPEED)]
        if not shown or not _is_positive(self._profile.configuration, PEAK, BANDWIDTH):
            return None
        # Both axes are logarithmic, so the roof's slope is one.
        peak, bandwidth = (math.log10(float(self._profile.configuration[key])) for key in (PEAK, BANDWIDTH))
        points = [(math.log10(float(row[FLOPS]) / float(row[BYTES])), math.log10(float(row[SPEED]))) for row in shown]
        xs, ys = zip(*points, (peak - bandwidth, peak), strict=True)
        left, right = min(xs) - 0.5, max(xs) + 0.4
        low, high = min(ys) - 0.5, max(ys) + 0.4

        def place(x: float, y: float, names: str) -> dict[str, str]:
            shares = (x - left) / (right - left), (high - y) / (high - low)
            return dict(zip(names.split(), map(_percent, shares), strict=True))

        def line(start: tuple[float, float], end: tuple[float, float], kind: str) -> Element:
            return tag("line", class_=kind, **place(*start, "x1 y1"), **place(*end, "x2 y2"))

        shapes = []
        for power in _powers(left + 0.3, right - 0.2):
            number = tag("text", f"{10.0**power:g}", dx=3, dy=-4, **place(power, low, "x y"))
            shapes += [line((power, low), (power, high), "grid"), number]
        for power in _powers(low + 0.2, high - 0.2):
            number = tag("text", f"{10.0**power:g}", dx=3, dy=-3, **place(left, power, "x y"))
            shapes += [line((left, power), (right, power), "grid"), number]
        ridge = peak - bandwidth, peak
        shapes += [line((left, left + bandwidth), ridge, "roof"), line(ridge, (right, peak), "roof")]
        shapes += [
            tag("text", SPEED, x=44, y=12),
            tag("text", "FLOPs per byte", x="100%", y="100%", dx=-4, dy=-18, text_anchor="end"),
        ]
        longest = metrics.duration(shown[0]) or 1
        dots = []
        for row, point in zip(shown, points, strict=True):
            radius = f"{4 + 8 * math.sqrt(metrics.duration(row) / longest):.1f}"
            dots.append(
                self._mark("circle", row, format_metric(row.get(metrics.NAME, "")), r=radius, **place(*point, "cx cy"))
            )
        plot = tag("svg", *shapes, tag("g", *reversed(dots)), id="roofline")  # the largest lies on top
        return _figure(
            "Roofline", "Larger dots take longer. Caches, Winograd and tensor cores can beat the roof.", plot
        )


def _bars(starts: Sequence[float]) -> Iterator[tuple[int, int]]:
    """Each call has a bar. If they are too many, as in a long loop, short neighbours share one."""
    least = starts[-1] / _MOST_BARS if len(starts) > _MOST_BARS else 0
    first = 0
    for end in range(1, len(starts)):
        if starts[end] - starts[first] >= least or end == len(starts) - 1:
            yield first, end
            first = end


def _figure(title: str, hint: str, plot: Element, side: Element | None = None) -> Element:
    plot.attrib |= {"role": "group", "aria-label": title}
    buttons = (
        tag("button", sign, data_zoom=factor, aria_label=f"Zoom {way} the {title.lower()}")
        for sign, factor, way in (("+", 2, "into"), ("\N{MINUS SIGN}", 0.5, "out of"))
    )
    top = page.heading(title, hint, tag("span", *buttons, class_="zoom"))
    return tag("figure", top, tag("div", side, tag("div", plot, class_="viewport"), class_="plot"), tag("figcaption"))


def _percent(share: float) -> str:
    return f"{100 * share:.7f}".rstrip("0").rstrip(".") + "%"


def _powers(low: float, high: float) -> range:
    return range(math.ceil(low), math.floor(high) + 1)


def _is_positive(row: Row, *keys: str) -> bool:
    return all(isinstance(value := row.get(key), int | float) and 1e-9 < value < 1e30 for key in keys)
