"""Rows of metrics as aligned text."""

from __future__ import annotations

from collections.abc import Sequence

from relaxvm.errors import printable
from relaxvm.vm.profiling import metrics
from relaxvm.vm.profiling.metrics import COUNT, DURATION, LAYER, NAME, NODES, PERCENT, Metric, Profile, Row

_NODES_WIDTH = 60


def table(profile: Profile, sort: bool, aggregate: bool, col_sums: bool) -> str:
    rows = metrics.aggregated(profile.calls) if aggregate else list(profile.calls)
    if sort:
        rows.sort(key=metrics.duration, reverse=True)
    footer: list[Row] = [{NAME: "-" * 10}]
    if col_sums:
        sums = metrics.merged([{key: row[key] for key in (DURATION, PERCENT, COUNT) if key in row} for row in rows])
        footer.append(sums | {NAME: "Sum"})
    footer += profile.device_metrics.values()
    always_shown: Row = dict.fromkeys(metrics.LEADING_COLUMNS, "")
    columns = [key for key in metrics.columns_of([always_shown, *rows, *footer]) if key != LAYER]  # the tree shows it
    lines = format_rows(columns, rows + footer)
    lines += ["", "Configuration", "-" * 13]
    lines += [printable(f"{key}: {format_metric(value)}") for key, value in profile.configuration.items()]
    if profile.warnings:
        lines.append("")
        lines += [f"Warning: {printable(text)}" for text in profile.warnings]
    return "\n".join(lines)


def format_metric(value: Metric) -> str:
    return f"{value:.2f}" if isinstance(value, float) else printable(str(value))


def format_rows(columns: Sequence[str], rows: Sequence[Row]) -> list[str]:
    """A line of headings, and a line for each row."""
    cells_by_column = [_format_column(key, rows) for key in columns]
    return ["  ".join(cells).rstrip() for cells in zip(*cells_by_column, strict=True)]


def _format_column(key: str, rows: Sequence[Row]) -> list[str]:
    cells = [format_metric(key), *(format_metric(row.get(key, "")) for row in rows)]
    if key in (NODES, "Node Name"):
        cells = [cell if len(cell) <= _NODES_WIDTH else cell[: _NODES_WIDTH - 3] + "..." for cell in cells]
    is_numeric = any(isinstance(row.get(key), int | float) for row in rows)
    width = max(map(len, cells))
    return [cell.rjust(width) if is_numeric else cell.ljust(width) for cell in cells]
