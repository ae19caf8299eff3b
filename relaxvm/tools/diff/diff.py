"""Which calls got slower between two reports, or between two executables that are run in turns."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from relaxvm import files
from relaxvm.errors import Error, reporting_out_of_memory
from relaxvm.tools.diff import levels
from relaxvm.tools.diff.change import FASTER, SAME, SLOWER, Change
from relaxvm.tools.diff.findings import Diff
from relaxvm.tools.diff.matching import Pairing, pair_calls
from relaxvm.tools.explain.explain import with_bottlenecks
from relaxvm.tools.inputs import call_to_measure, seeded_inputs
from relaxvm.vm.executable import Executable, load
from relaxvm.vm.format import file
from relaxvm.vm.machine import VirtualMachine
from relaxvm.vm.profiling import metrics
from relaxvm.vm.profiling.metrics import Row
from relaxvm.vm.profiling.report import Report, read_report
from relaxvm.vm.profiling.timing import check_count

# Three standard errors of a median are this many interquartile ranges, over the square root of the number of runs.
_NOISE_PER_SPREAD = 2.8
_MAX_SCATTER = 0.5
_MIN_CALLS_FOR_SCATTER = 9
# Shares of the total time. A change below the first is ignored, unless all such changes together reach the second.
_NEGLIGIBLE_ALONE, _NEGLIGIBLE_TOGETHER = 0.002, 0.01
_VMS_PER_SERIES = 4
_MEMORY_BOUND_PERCENT = 50
_MAX_SERIES = 4
_MOSTLY_UNMATCHED, _NOTHING_MATCHED = 0.5, 0.9  # shares of both sides' kernel time

Round = list[Report]  # a profile of each side, taken one right after the other


@reporting_out_of_memory("comparing")
@files.tracking_inputs()
def diff(
    before: Any,
    after: Any,
    *,
    threshold: float = 10,
    inputs: Mapping[str, Any] | None = None,
    rounds: int = 20,
    threads: int | None = None,
) -> Diff:
    """Compares two `Report`s or two `Executable`s, or the files that hold them.

    A call has regressed if it lost more than `threshold` percent, and more than noise explains. Executables are
    profiled in turns in series of `rounds` rounds, on `inputs`, which are seeded by default.
    """
    if isinstance(threshold, bool) or not isinstance(threshold, int | float) or not 0 <= threshold < math.inf:
        raise Error(f"threshold must be a percentage that is not negative, not {threshold!r}")
    before, after = open_side(before), open_side(after)
    if isinstance(before, Report) and isinstance(after, Report):
        return _diff_reports(before, after, threshold / 100)
    if isinstance(before, Report) or isinstance(after, Report):
        raise Error("cannot compare a report with an executable; profile the executable, or give two executables")
    given = seeded_inputs(after) if inputs is None else inputs
    return _diff_executables(before, after, threshold / 100, given, check_count("rounds", rounds, 4), threads)


def open_side(side: Any) -> Report | Executable:
    if isinstance(side, Report | Executable):
        return side
    if not isinstance(side, str | os.PathLike):
        raise Error(f"expected a Report, an Executable or the path of one, but got {type(side).__name__}")
    return load(side) if file.is_executable(side) else read_report(side)


def _total(calls: Sequence[Row], positions: Sequence[int], column: str = metrics.DURATION) -> float:
    return sum(metrics.duration(calls[position], column) for position in positions)


def _names(calls: Sequence[Row], positions: Sequence[int]) -> list[str]:
    return list(dict.fromkeys(str(calls[position].get(metrics.NAME, "")) for position in positions))


def _change(pairing: Pairing, before: Report, after: Report, old_us: float, new_us: float, noise_us: float) -> Change:
    old_name = " + ".join(_names(before.calls, pairing.before))
    new_name = " + ".join(_names(after.calls, pairing.after))
    calls, positions = (after.calls, pairing.after) if pairing.after else (before.calls, pairing.before)
    nodes = dict.fromkeys(node for position in positions for node in metrics.nodes_of(calls[position]))
    change = Change(new_name or old_name, old_name, list(nodes), float(old_us), float(new_us), float(noise_us))
    old, new = _limits(before.calls, pairing.before), _limits(after.calls, pairing.after)
    if old is not None and new is not None:
        change.new_limits, change.lifted_limits = sorted(new - old), sorted(old - new)
    return change


def _limits(calls: Sequence[Row], positions: Sequence[int]) -> set[str] | None:
    """None if the profile does not say."""
    texts = [str(calls[position][metrics.LIMITS]) for position in positions if metrics.LIMITS in calls[position]]
    return {name for text in texts for name in metrics.split_names(text)} if texts or not positions else None


def _judge(changes: Sequence[Change], threshold: float) -> None:
    """Sets the verdict of each change that exceeds its noise and the threshold, and is not negligible."""
    total = max(sum(change.before_us for change in changes), sum(change.after_us for change in changes))
    for verdict, sign in ((SLOWER, 1), (FASTER, -1)):
        clear = [
            change
            for change in changes
            if sign * change.lost_us > max(change.noise_us, threshold * min(change.before_us, change.after_us))
        ]
        slight = sum(abs(change.lost_us) for change in clear if abs(change.lost_us) < _NEGLIGIBLE_ALONE * total)
        for change in clear:
            if abs(change.lost_us) >= _NEGLIGIBLE_ALONE * total or slight >= _NEGLIGIBLE_TOGETHER * total:
                change.verdict = verdict


def _found(changes: Sequence[Change], pairings: Sequence[Pairing], sides: Round, notes: Sequence[str]) -> Diff:
    leftovers = next((pairing for pairing in pairings if not pairing.is_matched), Pairing([], []))
    unmatched = min(map(_share_of_kernels, sides, leftovers[:2]))
    if unmatched >= _NOTHING_MATCHED:
        for change in changes:
            change.verdict = SAME
    elif unmatched >= _MOSTLY_UNMATCHED:
        notes = [*notes, f"calls that take {unmatched:.0%} of the time match nothing, and are compared as one"]
    before, after = map(_described, sides, ("before", "after"))
    ranked = sorted(changes, key=lambda change: -change.lost_us)
    return Diff(ranked, list(notes), (before, after), unmatched < _NOTHING_MATCHED)


def _share_of_kernels(profile: Report, positions: Sequence[int]) -> float:
    kernels = {position for position, call in enumerate(profile.calls) if not metrics.is_builtin(call)}
    return _total(profile.calls, [*kernels.intersection(positions)]) / (_total(profile.calls, [*kernels]) or 1)


def _described(profile: Report, default: str) -> str:
    facts = (profile.configuration.get(key) for key in (metrics.MODEL, metrics.TARGET, metrics.DATE))
    return ", ".join(map(str, filter(None, facts))) or default


def _diff_reports(before: Report, after: Report, threshold: float) -> Diff:
    changes, pairings = [], pair_calls(before.calls, after.calls)
    for pairing in pairings:
        old_us = _total(before.calls, pairing.before)
        new_us = _total(after.calls, pairing.after)
        noise_us = math.hypot(_noise(before, pairing.before), _noise(after, pairing.after))
        changes.append(_change(pairing, before, after, old_us, new_us, noise_us))
    scatter = _scatter(changes)
    for change in changes:
        change.noise_us = max(change.noise_us, scatter * min(change.before_us, change.after_us))
    _judge(changes, threshold)
    for change, pairing in zip(changes, pairings, strict=True):
        if pairing.is_matched:
            change.level, change.difference = levels.first_reported_difference(before, after, pairing)
    notes = [*_mismatches(_conditions(before), _conditions(after)), *_drift(changes), *_bandwidth(before, after)]
    return _found(changes, pairings, [before, after], notes)


def _noise(profile: Report, positions: Sequence[int]) -> float:
    repeats = max(metrics.duration(profile.configuration, "Repeats"), 1)
    return _NOISE_PER_SPREAD * _total(profile.calls, positions, metrics.SPREAD) / math.sqrt(repeats)


def _log_ratios(changes: Sequence[Change]) -> np.ndarray:
    return np.sort(
        [math.log(item.after_us / item.before_us) for item in changes if min(item.before_us, item.after_us) > 1e-6]
    )


def _scatter(changes: Sequence[Change]) -> float:
    """How much calls vary from one report to another, judged by the third of them that agree best.

    A report's own spread misses what differs between two runs, and TVM's reports have none.
    """
    ratios = _log_ratios(changes)
    if len(ratios) < _MIN_CALLS_FOR_SCATTER:
        return 0
    third = len(ratios) // 3
    # The densest third of a normal distribution spans 0.86 standard deviations. Four deviations count as noise.
    return min(4 * float(np.min(ratios[third:] - ratios[:-third])) / 0.86, _MAX_SCATTER)


def _drift(changes: Sequence[Change]) -> Iterator[str]:
    slower = sum(change.verdict == SLOWER for change in changes)
    if len(changes) >= _MIN_CALLS_FOR_SCATTER and slower > len(changes) / 2:
        yield "most calls got slower, which a busier machine would explain too; comparing executables rules that out"


def _bandwidth(*profiles: Report) -> Iterator[str]:
    """Only reports from `explain` have it, and it matters only where memory is the limit."""
    old, new = (metrics.duration(profile.configuration, metrics.BANDWIDTH_USED) for profile in profiles)
    if old and new and max(old, new) >= _MEMORY_BOUND_PERCENT:
        yield f"the share of the memory's bandwidth that it uses went from {old:.0f}% to {new:.0f}%"


def _conditions(profile: Report) -> dict[str, Any]:
    checks = (call for call in profile.calls if call.get(metrics.NAME) == "vm.builtin.check_inputs")
    return {
        "the target": profile.configuration.get(metrics.TARGET),
        "the number of threads": profile.configuration.get("Number of threads"),
        "the devices": ", ".join(profile.device_metrics),
        "the inputs": next((call.get(metrics.SHAPES) for call in checks), None),
    }


def _mismatches(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    pairs = ((what, before[what], after[what]) for what in before)
    return [f"{what} changed from {old} to {new}" for what, old, new in pairs if old and new and old != new]


def _diff_executables(
    before: Executable, after: Executable, threshold: float, inputs: Mapping[str, Any], rounds: int, threads: int | None
) -> Diff:
    series = [_profile_interleaved((before, after), inputs, rounds, threads)]
    old_profile, new_profile = (
        with_bottlenecks(profile, VirtualMachine(executable, threads=threads), *call_to_measure(executable, inputs))
        for profile, executable in zip(series[0][0], (before, after), strict=True)
    )
    pairings = pair_calls(old_profile.calls, new_profile.calls)

    def judged(measured: Sequence[Round], ignore_noise: bool = False) -> list[Change]:
        if len({(len(old.calls), len(new.calls)) for old, new in measured}) > 1:
            raise Error("the model makes different calls from one run to the next; compare saved profiles instead")
        changes = []
        for pairing in pairings:
            old_us, new_us, noise_us = _paired_times(pairing, measured)
            changes.append(_change(pairing, old_profile, new_profile, old_us, new_us, 0 if ignore_noise else noise_us))
        _judge(changes, threshold)
        return changes

    # A finding needs at least two series. More are measured while the noise may be hiding one.
    while True:
        pooled = list(itertools.chain.from_iterable(series))
        changes = judged(pooled)
        suspected = [change.verdict for change in judged(pooled, ignore_noise=True)]
        is_settled = len(series) > 1 and [change.verdict for change in changes] == suspected
        if is_settled or all(verdict == SAME for verdict in suspected) or len(series) == _MAX_SERIES:
            break
        series.append(_profile_interleaved((before, after), inputs, rounds, threads))

    # A verdict stands only if most of the series agree with it.
    by_series = [judged(measured, ignore_noise=True) for measured in series]
    for number, change in enumerate(changes):
        if sum(others[number].verdict == change.verdict for others in by_series) <= len(series) / 2:
            change.verdict = SAME

    old_build, new_build = levels.Build(before.program), levels.Build(after.program)
    for change, pairing in zip(changes, pairings, strict=True):
        old_names = [name for name in _names(old_profile.calls, pairing.before) if old_build.defines(name)]
        new_names = [name for name in _names(new_profile.calls, pairing.after) if new_build.defines(name)]
        if change.verdict != SAME and (old_names or new_names):
            change.level, change.difference = levels.first_difference(old_build, new_build, old_names, new_names)
    notes = _mismatches(_conditions(old_profile), _conditions(new_profile))
    return _found(changes, pairings, [old_profile, new_profile], notes)


def _profile_interleaved(
    executables: Sequence[Executable], inputs: Mapping[str, Any], rounds: int, threads: int | None
) -> list[Round]:
    """One series. The VMs are recreated a few times, since the addresses of their memory affect speed."""
    calls = [call_to_measure(executable, inputs) for executable in executables]
    rounds_per_vm = math.ceil(rounds / _VMS_PER_SERIES)
    series = []
    for number in range(rounds):
        if number % rounds_per_vm == 0:
            machines = [VirtualMachine(executable, threads=threads) for executable in executables]
        order = (0, 1) if number % 2 else (1, 0)
        pair = {side: machines[side].profile(calls[side][0], *calls[side][1], repeat=1, warmup=1) for side in order}
        series.append([pair[0], pair[1]])
    return series


def _paired_times(pairing: Pairing, rounds: Sequence[Round]) -> tuple[float, float, float]:
    """Before, after and noise. Both sides of a round ran under the same load, so paired differences are used."""
    old = np.array([_total(before.calls, pairing.before) for before, _ in rounds])
    new = np.array([_total(after.calls, pairing.after) for _, after in rounds])
    low, lost, high = np.percentile(new - old, [25, 50, 75])
    old_us = float(np.median(old))
    new_us = max(old_us + lost, 0) if pairing.after else 0
    return old_us, new_us, _NOISE_PER_SPREAD * (high - low) / math.sqrt(len(rounds))
