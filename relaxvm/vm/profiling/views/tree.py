"""A report as a tree of the model's layers."""

from __future__ import annotations

from collections.abc import Iterator

from relaxvm.vm.profiling import metrics
from relaxvm.vm.profiling.layers import Layer, hierarchy
from relaxvm.vm.profiling.metrics import Count, Duration, Percent, Profile, Row
from relaxvm.vm.profiling.views.text import format_rows

_COLUMNS = metrics.DURATION, metrics.PERCENT, metrics.COUNT, metrics.LAYER


def tree(profile: Profile, least_percent: float) -> str:
    root = hierarchy(profile.calls)
    total = root.microseconds or 1

    def rows(layer: Layer, depth: int) -> Iterator[Row]:
        share = Percent(100 * layer.microseconds / total)
        cells = Duration(layer.microseconds), share, Count(len(layer.calls)), "  " * depth + layer.name
        yield dict(zip(_COLUMNS, cells, strict=True))
        small = [child for child in layer.children.values() if 100 * child.microseconds < least_percent * total]
        if len(small) == len(layer.children) and depth:
            return
        for child in layer.children.values():
            if len(small) == 1 or 100 * child.microseconds >= least_percent * total:
                yield from rows(child, depth + 1)
        if len(small) > 1:
            calls = [position for child in small for position in child.calls]
            yield from rows(
                Layer(f"({len(small)} smaller)", sum(child.microseconds for child in small), calls), depth + 1
            )

    return "\n".join(format_rows(_COLUMNS, list(rows(root, 0))))
