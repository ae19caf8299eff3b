"""A profile, as a table, CSV or JSON. The formats follow those of TVM's former VM profiler.

The views are imported on first use, since running a model needs none of them.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from relaxvm import file_kinds, files
from relaxvm.errors import Error
from relaxvm.vm.profiling.metrics import (
    COUNT,
    DEVICE,
    DURATION,
    FORMAT,
    MODEL,
    NAME,
    NODES,
    PERCENT,
    SHAPES,
    Count,
    Duration,
    Metric,
    Percent,
    Ratio,
    Row,
    duration,
    is_builtin,
    merged,
)

VERSION = 1

_KINDS: dict[str, Any] = {"string": str, "microseconds": Duration, "percent": Percent, "ratio": Ratio, "count": Count}


@dataclass(repr=False)
class Report:
    """`calls` has a dict of metrics for each call, in program order. Metrics are strings or numbers."""

    calls: list[Row]
    device_metrics: dict[str, Row]
    configuration: Row
    warnings: list[str] = field(default_factory=list)
    tir: dict[str, str] = field(default_factory=dict)  # by the kernel's name

    def table(self, sort: bool = True, aggregate: bool = True, col_sums: bool = True) -> str:
        """`aggregate` merges the rows that share a name, shapes and device; `sort` puts the longest first."""
        from relaxvm.vm.profiling.views.text import table

        return table(self, sort, aggregate, col_sums)

    def csv(self) -> str:
        """One row for each call, with the headers in alphabetical order."""
        from relaxvm.vm.profiling.views.spreadsheet import to_csv

        return to_csv(self)

    def node_table(self, sort: bool = True) -> str:
        """One row for each kernel call, by its source nodes, in the columns of TVM's debug executor."""
        from relaxvm.vm.profiling.views.nodes import node_table

        return node_table(self, sort)

    def tree(self, least_percent: float = 1) -> str:
        """The time of each of the model's layers, by its nodes' names. Those under `least_percent` are added up."""
        from relaxvm.vm.profiling.views.tree import tree

        return tree(self, least_percent)

    def trace(self) -> str:
        """Chrome's trace JSON, which Perfetto opens."""
        from relaxvm.vm.profiling.views.trace import trace

        return trace(self)

    def html(self) -> str:
        """A page that needs no other file."""
        from relaxvm.vm.profiling.views.profile_page import profile_page

        return profile_page(self)

    def _repr_html_(self) -> str:
        from relaxvm.vm.profiling.views.page import for_notebook

        return for_notebook(self.html())

    def json(self) -> str:
        document: dict[str, Any] = {
            "calls": [_encode_row(call) for call in self.calls],
            "device_metrics": {device: _encode_row(row) for device, row in self.device_metrics.items()},
            "configuration": _encode_row(self.configuration),
        }
        if self.warnings:
            document["warnings"] = self.warnings
        if self.tir:
            document["tir"] = self.tir
        return json.dumps(document)

    @staticmethod
    def from_json(text: str | bytes) -> Report:
        """Reads what `json()` wrote, or a report of TVM's."""
        try:
            document = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
        except (ValueError, TypeError, RecursionError) as error:
            raise Error(f"the report is not valid JSON: {error}") from None
        if not isinstance(document, dict) or not isinstance(document.get("calls"), list):
            raise Error("this JSON is not a report: it has no list of 'calls'")
        configuration = _decode_row(document.get("configuration", {}), "configuration")
        if configuration.get(FORMAT, VERSION) != VERSION:
            raise Error(f"the report has format {configuration[FORMAT]}, but this relaxvm reads {VERSION}; upgrade it")
        devices = _as_object(document.get("device_metrics", {}), "device_metrics")
        warnings = document.get("warnings", [])
        tir = _as_object(document.get("tir", {}), "tir")
        if not isinstance(warnings, list) or not all(isinstance(text, str) for text in [*warnings, *tir.values()]):
            raise Error("the report's warnings and TIR must be strings")
        return Report(
            [_decode_row(call, f"call {number}") for number, call in enumerate(document["calls"])],
            {device: _decode_row(row, f"device '{device}'") for device, row in devices.items()},
            configuration,
            warnings,
            tir,
        )

    def __repr__(self) -> str:
        return self.table()


def concatenated(reports: Sequence[Report]) -> Report:
    """Of calls that follow one another. The configuration is the first's."""
    if len(reports) == 1:
        return reports[0]
    devices = dict.fromkeys(device for report in reports for device in report.device_metrics)
    totals = {name: merged([report.device_metrics.get(name, {}) for report in reports]) for name in devices}
    longest = max(map(duration, totals.values())) or 1
    calls, tir = list[Row](), dict[str, str]()
    for number, report in enumerate(reports, 1):
        for call in report.calls:
            name = str(call[NAME]) if is_builtin(call) else f"{call[NAME]} (graph {number})"
            calls.append({**call, NAME: name, PERCENT: Percent(100 * duration(call) / longest)})
        tir |= {f"{name} (graph {number})": text for name, text in report.tir.items()}
    return Report(calls, totals, reports[0].configuration, [text for item in reports for text in item.warnings], tir)


def read_report(path: files.PathLike) -> Report:
    with files.reading(path) as file:
        data = file.read()
    try:
        report = Report.from_json(data)
    except Error as error:
        file_kinds.refuse_known(data, f"'{path}'", "a profile")
        raise Error(f"'{path}' is not a profile that was saved as JSON: {error}") from None
    report.configuration.setdefault(MODEL, files.as_path(path).name)
    return report


def _encode_row(row: Mapping[str, Metric]) -> dict[str, Any]:
    return {key: {_kind_of(value): value} for key, value in row.items()}


def _kind_of(value: Metric) -> str:
    for name, kind in _KINDS.items():
        if isinstance(value, kind):
            return name
    return "count" if isinstance(value, int) else "ratio"  # a plain number that the user put in


def _as_object(item: Any, where: str) -> dict[str, Any]:
    if not isinstance(item, dict):
        raise Error(f"the report's {where} must be a JSON object, not {item!r}")
    return item


def _decode_row(row: Any, where: str) -> Row:
    decoded: Row = {}
    for key, wrapped in _as_object(row, where).items():
        match list(wrapped.items()) if isinstance(wrapped, dict) else None:
            case [("string", str(value))] if key not in (DURATION, PERCENT, COUNT):
                decoded[key] = value.encode(errors="replace").decode()  # JSON allows unpaired surrogates
            case _ if key in (NAME, DEVICE, SHAPES, NODES):
                raise Error(f"the report's {where} must have a string for '{key}', not {wrapped!r}")
            case [("count", int(count) | float(count))] if abs(count) < 2**63 and count == int(count):
                decoded[key] = Count(count)
            case [("microseconds" | "percent" | "ratio" as kind, int(n) | float(n))] if abs(n) < 1e300:
                decoded[key] = _KINDS[kind](n)
            case _:
                raise Error(f"the report's {where} has a malformed value for '{key}': {wrapped!r}")
    return decoded
