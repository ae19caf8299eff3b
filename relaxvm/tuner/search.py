"""Evolves a task's configs, with the cost model as the judge of fitness, and proposes the one to measure next."""

from __future__ import annotations

import random
from typing import Any

import numpy as np

from relaxvm.codegen.database import Config, identity
from relaxvm.tuner.cost_model import CostModel
from relaxvm.tuner.tasks import Built

_PARENTS, _CHILDREN, _GENERATIONS = 6, 60, 3
_CURIOSITY = 0.7  # how much of the model's uncertainty counts in a config's favour


class Search:
    def __init__(self, workload: str, default: Built, model: CostModel, registers: int | None) -> None:
        self._workload, self._default, self._model, self._registers = workload, default.config, model, registers
        self._random = random.Random(workload)
        self._options: dict[tuple[int, str], dict[str, list[Any]]] = {}  # by the stage's number and template
        self._usual: dict[tuple[int, str], dict[str, Any]] = {}  # likewise: the config that it was first built with
        self._ratios: dict[str, tuple[float, Config]] = {}
        self._proposed: set[str] = set()
        self.learn_space(default)
        self.observe(default.config, 1)

    def learn_space(self, built: Built) -> None:
        for number, (stage, options) in enumerate(zip(built.config, built.options, strict=True)):
            self._usual.setdefault((number, stage["template"]), stage)
            known = self._options.setdefault((number, stage["template"]), {})
            for name, values in options.items():
                known[name] = sorted({*known.get(name, ()), *values})

    def observe(self, config: Config, ratio: float) -> None:
        self._ratios[identity(config)] = ratio, config
        self._model.observe(self._workload, config, self._default, ratio)

    def has_measured(self, config: Config) -> bool:
        return identity(config) in self._ratios

    def propose(self) -> Config | None:
        """None once nothing new turns up."""
        predict = self._model.fitted(self._workload, self._default)
        measured = [config for _, config in sorted(self._ratios.values(), key=lambda pair: pair[0])]
        parents, scored = measured[:_PARENTS], dict[str, tuple[float, Config]]()
        for _ in range(_GENERATIONS):
            children = {identity(child): child for child in (self._child(parents) for _ in range(_CHILDREN))}
            fresh = [
                child
                for key, child in children.items()
                if key not in self._proposed and key not in self._ratios and all(map(self._fits, child))
            ]
            if fresh:
                mean, deviation = predict(fresh)
                scores = np.asarray(mean - _CURIOSITY * deviation)
                scored |= {identity(child): (score, child) for score, child in zip(scores, fresh, strict=True)}
                fittest = [child for _, child in sorted(scored.values(), key=lambda pair: pair[0])]
                parents = [*measured[: _PARENTS // 2], *fittest[: _PARENTS // 2]]
        if not scored:
            return None
        # An algorithm that has not been built yet has settings that the model knows nothing of, so it goes first.
        best = min(scored, key=lambda key: (not self._is_unexplored(scored[key][1]), scored[key][0]))
        self._proposed.add(best)
        for number, stage in enumerate(scored[best][1]):
            self._options.setdefault((number, stage["template"]), {})
        return scored[best][1]

    def _is_unexplored(self, config: Config) -> bool:
        return (0, config[0]["template"]) not in self._options

    def _child(self, parents: list[Config]) -> Config:
        first, second = self._random.choice(parents), self._random.choice(parents)
        child = [
            {name: self._random.choice([value, value, other.get(name, value)]) for name, value in stage.items()}
            if stage["template"] == other["template"]
            else dict(stage)
            for stage, other in zip(first, second, strict=True)
        ]
        genes = [
            (number, name, values)
            for number, stage in enumerate(child)
            for name, values in self._options.get((number, stage["template"]), {}).items()
            if len(values) > 1
        ]
        for number, name, values in self._random.sample(genes, min(self._random.choice([1, 1, 2, 3]), len(genes))):
            value = self._random.choice(values)
            if name == "template" and value != child[number][name]:
                child[number] = dict(self._usual.get((number, str(value)), {name: value}))
                break
            child[number][name] = value
        return child

    def _fits(self, stage: dict[str, Any]) -> bool:
        """A CPU's tile that spills its registers is not worth building."""
        return not self._registers or (stage.get("rows", 0) + 1) * stage.get("vectors", 0) < self._registers
