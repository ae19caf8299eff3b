"""Builds and measures one task's candidates, and records what comes of each."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from relaxvm import files
from relaxvm.codegen import database
from relaxvm.codegen.database import DEFAULT, LOST, MEASURED, WON, Config, Record
from relaxvm.codegen.target import CudaTarget, Target
from relaxvm.tuner.bench import Answer, Request
from relaxvm.tuner.summary import BUILDING, MEASURING, Summary
from relaxvm.tuner.tasks import Built, Task
from relaxvm.tuner.worker import Worker
from relaxvm.vm.executable import Executable

GAIN = 0.98  # a winner takes at most this much of the default's time
_STEADINESS = 75  # and is the faster in this percentage of the rounds
_FIRST, _SECOND = (16, 0.12), (48, 0.5)  # the rounds and the seconds of a measurement
_PATIENCE_SECONDS, _PATIENCE_RUNS = 10, 100


@dataclass
class Lab:
    """What all tasks share."""

    target: Target | CudaTarget
    threads: int
    winograd: bool
    path: files.PathLike
    sweep: Executable
    footprint: int
    summary: Summary
    deadline: float
    worker: Worker = field(default_factory=Worker)

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.summary.seconds[phase] += time.perf_counter() - start


class OutOfTime(Exception):
    """The budget ran out during a measurement, which therefore says nothing about its candidate."""


class Trials:
    def __init__(self, lab: Lab, task: Task) -> None:
        self.lab, self.task = lab, task
        self.default = self.build([])
        self.default_microseconds = 0.0  # the least so far, since noise only adds

    def build(self, config: Config) -> Built:
        with self.lab.timing(BUILDING):
            return self.task.build(config, self.lab.target, self.lab.winograd)

    def measure_default(self) -> Record:
        return self._record(self.default, self._run(self.default, 4, _FIRST[1]), DEFAULT)

    def measure(self, built: Built) -> Record:
        return self._record(built, self._run(built, *_FIRST), MEASURED)

    def confirm(self, built: Built) -> Record:
        """A second and longer measurement, in newly allocated memory, decides whether it has won."""
        answer = self._run(built, *_SECOND)
        ratios = np.divide(answer.microseconds, answer.default_microseconds)
        has_won = not answer.failure and np.median(ratios) <= GAIN and np.percentile(ratios, _STEADINESS) < 1
        return self._record(built, answer, WON if has_won else LOST)

    def _run(self, built: Built, rounds: int, seconds: float) -> Answer:
        lab = self.lab
        request = Request(
            self.default.executable,
            built.executable,
            self.task.inputs(),
            lab.sweep,
            lab.footprint,
            lab.threads,
            rounds,
            seconds,
        )
        left = lab.deadline - time.perf_counter()
        patience = (
            _PATIENCE_SECONDS + _PATIENCE_RUNS * self.default_microseconds / 1e6 if self.default_microseconds else left
        )
        with lab.timing(MEASURING):
            answer = lab.worker.measure(request, max(min(patience, left), 0))
        if answer.failure == "timed out" and left <= patience:
            raise OutOfTime
        return answer

    def _record(self, built: Built, answer: Answer, outcome: str) -> Record:
        """The default's median, and the candidate's time by the median of the rounds' ratios, which noise moves less."""
        lab, task, times = self.lab, self.task, [0.0, 0.0]
        if not answer.failure:
            usual = float(np.median(answer.default_microseconds))
            ratio = float(np.median(np.divide(answer.microseconds, answer.default_microseconds)))
            times = [round(usual * (1 if outcome == DEFAULT else ratio), 4), round(usual, 4)]
            self.default_microseconds = min(self.default_microseconds or usual, usual)
        key = task.workload, lab.target.platform.description, lab.threads, list(task.sizes.values())
        record = Record(
            *key,
            task.name,
            task.node,
            built.config,
            answer.failure or outcome,
            times[0],
            times[1],
            round(time.time(), 3),
        )
        database.append(lab.path, [record])
        return record
