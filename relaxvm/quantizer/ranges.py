"""What a tensor's values were in calibration, and the range that each method makes of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_BINS = 4096  # on each side of zero
_LEVELS = 255
_TAIL = 1e-5  # the share of the values that "percentile" clips at each end
_CANDIDATES = np.linspace(0.125, 1, 57)  # shares of the whole range, for "kl"
_LEAST_SCALE = 1e-20

Range = tuple[float, float]


class Grid(NamedTuple):
    """Of uint8. Zero is always on it, so padding is exact."""

    scale: np.float32
    zero_point: np.uint8

    @staticmethod
    def over(low: float, high: float) -> Grid:
        scale = np.float32(max((high - low) / _LEVELS, _LEAST_SCALE) if high > low else 1)
        return Grid(scale, np.uint8(np.clip(np.rint(-low / scale), 0, _LEVELS)))


class Histogram:
    """Of the values that are not zero. When one falls outside, neighbouring bins merge, so its size never grows."""

    def __init__(self) -> None:
        self.low = self.high = self.width = 0.0
        self.counts, self.zeros = np.zeros(2 * _BINS), 0

    def add(self, values: np.ndarray) -> None:
        """They must be finite."""
        others = values[values != 0]
        self.zeros += values.size - others.size
        if not others.size:
            return
        self.low, self.high = min(self.low, float(others.min())), max(self.high, float(others.max()))
        reach = max(-self.low, self.high)
        self.width = self.width or max(2.0 ** np.ceil(np.log2(reach / _BINS)), 2.0**-120)
        while reach > self.width * _BINS:
            self.counts, self.width = np.pad(self.counts.reshape(-1, 2).sum(1), _BINS // 2), self.width * 2
        bins = np.floor(others * np.float32(1 / self.width)).astype(np.intp) + _BINS
        self.counts += np.bincount(bins.clip(0, 2 * _BINS - 1), minlength=2 * _BINS)

    @property
    def centres(self) -> np.ndarray:
        return (np.arange(-_BINS, _BINS) + 0.5) * self.width


def _minmax(seen: Histogram) -> Range:
    return seen.low, seen.high


def _percentile(seen: Histogram) -> Range:
    below, clipped = np.cumsum(seen.counts), _TAIL * (seen.counts.sum() + seen.zeros)
    if below[-1] <= 2 * clipped:
        return _minmax(seen)
    first, last = seen.centres[np.searchsorted(below, [clipped, below[-1] - clipped])]
    return float(np.clip(first - seen.width / 2, seen.low, 0)), float(np.clip(last + seen.width / 2, 0, seen.high))


def _kl(seen: Histogram) -> Range:
    """The range whose levels lose the least information about the clipped values."""
    reach = max(-seen.low, seen.high)
    ranges = [(max(seen.low, -limit), min(seen.high, limit)) for limit in reach * _CANDIDATES[::-1]]
    return min(ranges, key=lambda bounds: _divergence(seen, *bounds)) if reach else _minmax(seen)


def _divergence(seen: Histogram, low: float, high: float) -> float:
    inside = np.flatnonzero((seen.centres + seen.width / 2 >= low) & (seen.centres - seen.width / 2 <= high))
    counts = seen.counts[inside]
    clipped = counts.copy()
    clipped[0] += seen.counts[: inside[0]].sum()
    clipped[-1] += seen.counts[inside[-1] + 1 :].sum()
    is_used = clipped > 0
    levels = np.rint((seen.centres[inside][is_used] - low) / (high - low) * _LEVELS).clip(0, _LEVELS).astype(np.intp)
    # Each level spreads what it holds over its bins. Half a value stands in where only clipping has put any.
    coarse = np.maximum(np.bincount(levels, counts[is_used])[levels] / np.bincount(levels)[levels], 0.5)
    fine = clipped[is_used] / clipped.sum()
    return float((fine * np.log(fine * coarse.sum() / coarse)).sum())


METHODS: dict[str, Callable[[Histogram], Range]] = {"minmax": _minmax, "percentile": _percentile, "kl": _kl}
