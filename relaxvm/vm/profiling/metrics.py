"""What a profile is made of: rows of named metrics."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

# The columns of a call.
NAME = "Name"
DURATION = "Duration (us)"
PERCENT = "Percent"
DEVICE = "Device"
COUNT = "Count"
SHAPES = "Argument Shapes"
SPREAD = "Spread (us)"
NODES = "Nodes"
LAYER = "Layer"
LEADING_COLUMNS = (NAME, DURATION, PERCENT, DEVICE, COUNT, SHAPES)

# The row for the time between calls. Programs tell rows that are not kernels by this prefix.
OVERHEAD = "vm.builtin.overhead"

# The columns that `explain` adds.
FLOPS = "FLOPs"
BYTES = "Bytes"
SPEED = "GFLOP/s"
ROOFLINE = "Roofline (%)"
TEMPLATE = "Template"
CONFIG = "Config"
ITEMS = "Parallel items"
LIMITS = "Limited by"

# Keys of the configuration.
MODEL, TARGET, DATE = "Model", "Target", "Date"
FORMAT = "Report format"  # TVM's reports have none
PEAK = "Peak GFLOP/s"
BANDWIDTH = "Bandwidth (GB/s)"
BANDWIDTH_USED = "Bandwidth used (%)"  # the bytes of all calls, over the total time


class Duration(float):
    microseconds = property(float)


class Percent(float):
    percent = property(float)


class Ratio(float):
    ratio = property(float)


class Count(int):
    value = property(int)


Metric = str | Duration | Percent | Ratio | Count
Row = dict[str, Metric]


class Profile(Protocol):
    """The data of a `Report`, as its views see it."""

    calls: list[Row]
    device_metrics: dict[str, Row]
    configuration: Row
    warnings: list[str]
    tir: dict[str, str]


def join_names(names: Iterable[str]) -> str:
    """Names separated by commas. One that itself holds a comma or a quote is quoted as in CSV."""
    return ", ".join(map(_quoted_if_needed, names))


def _quoted_if_needed(name: str) -> str:
    if re.search('[,"\n]', name):
        return '"' + name.replace('"', '""') + '"'
    return name


def split_names(text: str) -> list[str]:
    """The inverse of `join_names`."""
    matches = re.findall(r'(?:"((?:[^"]|"")+)"|([^,]+))(?:, |$)', text)
    return [quoted.replace('""', '"') or plain for quoted, plain in matches]


def nodes_of(row: Row) -> list[str]:
    """The names of the model's nodes that a call computes."""
    return split_names(str(row.get(NODES, "")))


def duration(row: Row, column: str = DURATION) -> float:
    """The number in a column, or 0 if it is missing, negative or a string."""
    value = row.get(column, 0)
    return 0 if isinstance(value, str) else max(float(value), 0)


def is_builtin(row: Row) -> bool:
    return str(row.get(NAME)).startswith("vm.builtin.")


def columns_of(rows: Sequence[Row]) -> list[str]:
    """The columns that any row has, in the table's order. The nodes come last, because they are long."""
    present = dict.fromkeys(key for row in rows for key in row)
    columns = [key for key in LEADING_COLUMNS if key in present]
    columns += [key for key in present if key not in (*LEADING_COLUMNS, LAYER, NODES)]
    return columns + [key for key in (LAYER, NODES) if key in present]


def aggregation_key(row: Row) -> tuple[Metric | None, ...]:
    return row.get(NAME), row.get(SHAPES), row.get(DEVICE)


def aggregated(calls: Sequence[Row]) -> list[Row]:
    """One row for each distinct name, shapes and device."""
    groups: dict[tuple[Metric | None, ...], list[Row]] = {}
    for call in calls:
        groups.setdefault(aggregation_key(call), []).append(call)
    return [merged(group) for group in groups.values()]


def merged(rows: Sequence[Row]) -> Row:
    """Strings are joined, ratios are averaged, the fewest parallel items stand, and other numbers are summed."""
    result: Row = {}
    for key in dict.fromkeys(key for row in rows for key in row):
        values: list[Any] = [row[key] for row in rows if key in row]
        kind = type(values[0])
        if key == LIMITS:
            result[key] = ", ".join(dict.fromkeys(name for value in values for name in split_names(str(value))))
        elif any(isinstance(value, str) for value in values):
            result[key] = ", ".join(dict.fromkeys(str(value) for value in values if value != ""))
        elif kind is Ratio:
            result[key] = Ratio(sum(values) / len(values))
        else:
            result[key] = kind(min(values) if key == ITEMS else sum(values))
    return result
