"""Predicts a config's time from the measurements so far: a Gaussian process, shared between a model's tasks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from relaxvm.codegen.database import Config

_REMEMBERED = 400  # observations of other tasks; solving for more would take longer than measuring
_WORST = 3  # times the default's; a failure counts as this, and so does anything slower
_SPREAD, _NOISE, _SHARED = 0.25, 0.03, 0.6  # of the log of a time; and how alike two tasks are
_TILE_SETTINGS = ("rows", "vectors", "columns")

Features = dict[tuple[int, str], float]


class _Observation(NamedTuple):
    task: str
    features: Features
    log_ratio: float


def _features(config: Config, default: Config) -> Features:
    """In units over which the time changes noticeably. Sizes of blocks are relative, so as to carry between tasks."""
    found: Features = {}
    for number, (stage, usual) in enumerate(zip(config, default, strict=True)):
        for name, value in stage.items():
            if isinstance(value, str):
                found[number, value] = 1
            elif name in _TILE_SETTINGS:
                found[number, name] = math.log2(max(value, 1)) / 2
            else:
                found[number, name] = math.log2(max(value, 0.25) / max((stage | usual)[name], 0.25)) / 4
        found[number, "registers"] = math.log2(max(stage.get("rows", 1) * stage.get("vectors", 1), 1)) / 1.5
    return found


class CostModel:
    def __init__(self) -> None:
        self._seen: list[_Observation] = []

    def observe(self, task: str, config: Config, default: Config, ratio: float) -> None:
        self._seen.append(_Observation(task, _features(config, default), math.log(min(ratio, _WORST))))

    def fitted(self, task: str, default: Config) -> Prediction:
        own = [item for item in self._seen if item.task == task][-_REMEMBERED:]
        others = [item for item in self._seen if item.task != task][-_REMEMBERED:]
        return Prediction(task, default, own + others)


class Prediction:
    def __init__(self, task: str, default: Config, seen: Sequence[_Observation]) -> None:
        self._task, self._default = task, default
        self._names = list({name: None for item in seen for name in item.features})
        self._points, self._tasks = (
            self._matrix([item.features for item in seen]),
            np.array([item.task for item in seen]),
        )
        self._inverse = np.linalg.inv(self._covariance(self._points, self._tasks) + _NOISE**2 * np.eye(len(seen)))
        self._weights = self._inverse @ np.array([item.log_ratio for item in seen])

    def _matrix(self, rows: Sequence[Features]) -> np.ndarray:
        return np.array([[row.get(name, 0) for name in self._names] for row in rows], float)

    def _covariance(self, points: np.ndarray, tasks: np.ndarray) -> np.ndarray:
        squares = (points**2).sum(1)[:, None] + (self._points**2).sum(1) - 2 * points @ self._points.T
        is_same, nearness = tasks[:, None] == self._tasks, np.exp(-np.sqrt(np.maximum(squares, 0)) / 2)
        return np.asarray(_SPREAD**2 * (nearness * (_SHARED + (1 - _SHARED) * is_same) + is_same))

    def __call__(self, configs: Sequence[Config]) -> tuple[np.ndarray, np.ndarray]:
        """The log of each one's time over the default's, and how uncertain that is."""
        points = self._matrix([_features(config, self._default) for config in configs])
        covariance = self._covariance(points, np.full(len(configs), self._task))
        variance = 2 * _SPREAD**2 - ((covariance @ self._inverse) * covariance).sum(1)
        return covariance @ self._weights, np.sqrt(np.maximum(variance, 0))
