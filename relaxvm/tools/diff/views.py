"""A comparison as text, as Markdown and as a page."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from relaxvm.tools.diff.change import FASTER, SAME, SLOWER, Change
from relaxvm.vm.profiling import metrics
from relaxvm.vm.profiling.metrics import Duration, Ratio, Row
from relaxvm.vm.profiling.views import page
from relaxvm.vm.profiling.views.page import tag
from relaxvm.vm.profiling.views.text import format_metric, format_rows

_LINES_SHOWN, _ROWS_IN_COMMENT, _DIFFERENCES_IN_COMMENT, _LONGEST_IN_COMMENT = 60, 15, 5, 160
_BEFORE, _AFTER, _LOST, _NOISE = (f"{word} (us)" for word in ("Before", "After", "Lost", "Noise"))
_CHANGE, _SHARE, _LEVEL = "Change", "Of the loss (%)", "Differs in"
_PAGE_COLUMNS = {
    metrics.NAME: 0,
    _CHANGE: 0,
    _BEFORE: 2,
    _AFTER: 2,
    _LOST: 0,
    _NOISE: 1,
    _SHARE: 1,
    _LEVEL: 1,
    metrics.LIMITS: 1,
}
_COLOURS = {SLOWER: "var(--bad)", FASTER: "var(--good)", SAME: "var(--line)"}
_MEANINGS = {SLOWER: "slower", FASTER: "faster", SAME: "within the threshold or the noise"}


@dataclass
class Views:
    changes: Sequence[Change]
    shares: Mapping[int, float]  # of the loss, by the id of a regression
    summary: str
    notes: Sequence[str]
    sides: tuple[str, str]

    def _groups(self) -> Iterator[tuple[str, list[Change]]]:
        for verdict, changes in ((SLOWER, self.changes), (FASTER, self.changes[::-1])):
            if group := [change for change in changes if change.verdict == verdict]:
                yield verdict.capitalize(), group

    def _row(self, change: Change) -> Row:
        times = {_BEFORE: change.before_us, _AFTER: change.after_us, _LOST: change.lost_us, _NOISE: change.noise_us}
        limits = [
            *(f"now {name}" for name in change.new_limits),
            *(f"no longer {name}" for name in change.lifted_limits),
        ]
        return {
            metrics.NAME: change.name,
            **{key: Duration(value) for key, value in times.items()},
            "Ratio": Ratio(change.after_us / change.before_us) if change.before_us else "",
            _CHANGE: _in_words(change),
            _SHARE: Ratio(100 * self.shares[id(change)]) if id(change) in self.shares else "",
            _LEVEL: change.level or "",
            metrics.LIMITS: ", ".join(limits),
            metrics.NODES: metrics.join_names(change.nodes),
        }

    def table(self, differences: bool) -> str:
        lines = [self.summary, *(f"Note: {format_metric(note)}" for note in self.notes)]
        for title, changes in self._groups():
            rows = [*map(self._row, changes)]
            lines += ["", title, *format_rows(_filled(rows[0], rows), rows)]
        for change in self._explained() if differences else ():
            lines += ["", f"{format_metric(change.name)} differs in its {change.level}:", *_difference_lines(change)]
        return "\n".join(lines)

    def _explained(self) -> list[Change]:
        return [change for change in self.changes if change.verdict == SLOWER and change.difference]

    def markdown(self) -> str:
        """Whatever comes from a model is in code spans, where it can neither format, link nor mention."""
        lines = [f"**{self.summary}**", "", f"From {_code(self.sides[0])} to {_code(self.sides[1])}."]
        lines += [line for note in self.notes for line in ("", f"Note: {_code(note)}")]
        for title, changes in self._groups():
            rows = [*map(self._row, changes[:_ROWS_IN_COMMENT])]
            columns = _filled([key for key in _PAGE_COLUMNS if key != _NOISE] + [metrics.NODES], rows)
            rules = ["--:" if any(not isinstance(row[key], str) for row in rows) else "---" for key in columns]
            cells = (
                [
                    _code(str(row[key])).replace("|", r"\|")
                    if key in (metrics.NAME, metrics.NODES, metrics.LIMITS)
                    else page.readable(row[key])
                    for key in columns
                ]
                for row in rows
            )
            lines += ["", f"### {title}", "", *(f"| {' | '.join(line)} |" for line in (columns, rules, *cells))]
            lines += ["", f"And {len(changes) - len(rows)} more."] if len(changes) > len(rows) else []
        for change in self._explained()[:_DIFFERENCES_IN_COMMENT]:
            text = "\n".join(line[:_LONGEST_IN_COMMENT] for line in _difference_lines(change))
            fence = _backticks_around(text, 3)
            lines += ["", f"<details><summary>A difference in the {change.level}</summary>", "", _code(change.name)]
            lines += ["", f"{fence}diff", text, fence, "", "</details>"]
        return "\n".join(lines)

    def html(self) -> str:
        changes = sorted(self.changes, key=lambda change: (change.verdict == SAME, -abs(change.lost_us)))
        rows, table_rows = [*map(self._row, changes)], list[page.TableRow]()
        for change, row in zip(changes, rows, strict=True):
            ratio = change.after_us / change.before_us if change.before_us else 1e300
            cells = {**row, _CHANGE: page.Sorted(str(row[_CHANGE]), ratio), "Name before": change.before_name}
            is_open = not table_rows and change.verdict != SAME and change.difference
            classes = {"class_": f"{change.verdict} open" if is_open else change.verdict}
            table_rows.append(page.TableRow(cells, [_coloured(change.difference)], _COLOURS[change.verdict], classes))
        before, after = (float(sum(float(row[key]) for row in rows)) for key in (_BEFORE, _AFTER))
        more = "how it differs" if any(change.difference for change in changes) else "more of its figures"
        columns = {key: _PAGE_COLUMNS[key] for key in _filled(_PAGE_COLUMNS, rows) or [metrics.NAME]}
        return page.page(
            "relaxvm diff \N{MIDDLE DOT} " + " \N{RIGHTWARDS ARROW} ".join(map(format_metric, self.sides)),
            page.facts([(f"{page.TOTAL}, before", before), (f"{page.TOTAL}, after", after)], id="summary"),
            tag("p", self.summary, class_="finding" if self.shares else "finding fine"),
            *(tag("p", format_metric(note), class_="finding fine") for note in self.notes),
            page.legend({_MEANINGS[verdict]: colour for verdict, colour in _COLOURS.items()}),
            page.table(
                columns, table_rows, f"The largest changes come first. Click a heading to sort, or a row for {more}."
            ),
        )


def _filled(columns: Mapping[str, object] | Sequence[str], rows: Sequence[Row]) -> list[str]:
    return [key for key in columns if any(row[key] != "" for row in rows)]


def _in_words(change: Change) -> str:
    shorter, longer = sorted([change.before_us, change.after_us])
    if not shorter:
        return "" if not longer else "new" if change.after_us else "gone"
    times = longer / shorter
    return f"{times:.{2 if times < 10 else 0}f}x {SLOWER if change.lost_us > 0 else FASTER}" if times >= 1.005 else SAME


def _difference_lines(change: Change) -> list[str]:
    text = change.difference.splitlines()
    lines = [format_metric(line.expandtabs()) for line in text[:_LINES_SHOWN]]
    if len(text) > _LINES_SHOWN:
        lines.append(f"... and {len(text) - _LINES_SHOWN} more lines, which the JSON and the page have")
    return lines


def _backticks_around(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    text = format_metric(text if len(text) <= _LONGEST_IN_COMMENT else text[:_LONGEST_IN_COMMENT] + "...")
    ticks, space = _backticks_around(text, 1), " " * ("`" in text)
    return f"{ticks}{space}{text}{space}{ticks}" if text.strip() else ""


def _coloured(difference: str) -> Element | None:
    lines = (tag({"+": "ins", "-": "del"}.get(line[:1], "span"), line + "\n") for line in difference.splitlines())
    return tag("pre", *lines, tabindex=0) if difference else None
