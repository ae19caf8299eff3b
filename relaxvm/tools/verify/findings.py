"""What `verify` found, and how it is shown."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from relaxvm.vm.profiling import metrics
from relaxvm.vm.profiling.metrics import Count, Row
from relaxvm.vm.profiling.views.text import format_metric, format_rows

_DRIFT_FACTOR, _LARGE_DRIFT = 20, 0.05
_FEW = 3
_WRONG_SCALE, _DOUBTFUL_SCALE = 3.2, 2.2  # sound layers have reached 2.9
_SENSITIVITY_FACTOR = 4  # rounding inside a call and its reference may cost this multiple of rounding its inputs


@dataclass
class Check:
    """One call. Its errors are None if the reference has no tensor that its output holds."""

    number: int
    name: str
    nodes: list[str]
    tolerance: float
    element_tolerance: float
    tensor: str | None = None
    accumulated_error: float | None = None  # relative, in the ordinary run
    own_error: float | None = None  # the same, when its inputs are the reference's
    worst_element: float | None = None  # of its own errors, relative to the largest element
    sensitivity: float = 0  # if it is out of tolerance: how far the last bit of its inputs moves its result
    non_finite: int = 0  # how many elements are NaN or infinite, where the reference's are not
    unchecked_before: list[str] = field(default_factory=list)  # the calls just before it that have no reference
    iteration: int = 0  # how often a loop has made this call before
    range_used: float | None = None  # of an 8-bit output's range, by a float reference's values
    scale_excess: float = 0  # how many times less that is than is usual in the model

    @property
    def verdict(self) -> str:
        if self.scale_excess > _WRONG_SCALE:
            return "WRONG"
        error = max(self.own_error or 0, self.worst_element or 0)
        if (self.own_error or 0) <= self.tolerance and (self.worst_element or 0) <= self.element_tolerance:
            return "unchecked" if self.own_error is None else "ok"
        return "sensitive" if error <= _SENSITIVITY_FACTOR * self.sensitivity < math.inf else "WRONG"

    @property
    def is_faulty(self) -> bool:
        return self.verdict == "WRONG"

    def __str__(self) -> str:
        text = f"{self.name} ({metrics.join_names(self.nodes)})" if self.nodes else self.name
        return format_metric(f"{text}, in iteration {self.iteration}" if self.iteration else text)


@dataclass(repr=False)
class Verification:
    calls: list[Check]
    output_error: float  # the largest relative error of any output
    notes: list[str] = field(default_factory=list)

    @property
    def first_non_finite(self) -> Check | None:
        """The first call to make a NaN or an infinity that reaches a checked call. A mask may hold them on purpose."""
        shown = next((call for call in self.calls if call.non_finite and call.tensor), None)
        if shown is None:
            return None
        start = shown.number - len(shown.unchecked_before)
        return next(call for call in self.calls[start:] if call.non_finite)

    @property
    def culprit(self) -> Check | None:
        """The first call that is wrong given right inputs, or that overflows in the ordinary run."""
        first_non_finite = self.first_non_finite
        return next((call for call in self.calls if call.is_faulty or call is first_non_finite), None)

    @property
    def output_tolerance(self) -> float:
        """Rounding adds up, so the outputs are allowed more than any one call."""
        each = max((call.tolerance for call in self.calls), default=_LARGE_DRIFT)
        return max(min(_DRIFT_FACTOR * each, _LARGE_DRIFT), each)

    @property
    def outputs_differ(self) -> bool:
        return not self.output_error <= self.output_tolerance

    @property
    def verdict(self) -> str:
        return "WRONG" if self.culprit else "OUTPUTS DIFFER" if self.outputs_differ else "OK"

    def _first_to_drift(self) -> Check | None:
        return next((call for call in self.calls if (call.accumulated_error or 0) > self.output_tolerance), None)

    def summary(self) -> str:
        if culprit := self.culprit:
            lines = [f"WRONG. Culprit: call {culprit.number}, {culprit}.", *_about_culprit(culprit)]
        elif self.outputs_differ:
            lines = [f"OUTPUTS DIFFER, by more than {self.output_tolerance:.0e}.", *self._about_drift()]
        else:
            lines = ["OK. No call is at fault, and the outputs agree."]
        if first := self.first_non_finite:
            lines.append(
                f"The first NaN or infinity comes from call {first.number}, {first}: {first.non_finite} elements."
            )
        doubtful = [call for call in self.calls if _DOUBTFUL_SCALE < call.scale_excess <= _WRONG_SCALE]
        lines += [f"Check call {call.number} on other inputs. {_about_scale(call)}" for call in doubtful[:_FEW]]
        checked = sum(call.tensor is not None for call in self.calls)
        lines.append(
            f"Checked {checked} of {len(self.calls)} calls. The outputs' relative error is {self.output_error:.1e}."
        )
        if checked < len(self.calls):
            lines.append(
                "The reference has no tensor for the others, so their errors count toward the next checked call."
            )
        return "\n".join([*lines, *map(format_metric, self.notes)])

    def _about_drift(self) -> Iterator[str]:
        if (first := self._first_to_drift()) is None:
            yield "No checked call is at fault, so the cause is in the last calls, which have no reference."
            return
        yield "No call is at fault: the error is rounding that grows on the way."
        yield f"It first exceeds that in call {first.number}, {first}."
        worst = max(self.calls, key=lambda call: call.own_error or 0)
        yield f"The largest error of its own, {worst.own_error or 0:.1e}, is in call {worst.number}, {worst}."

    def _telling_calls(self) -> list[Check]:
        """Those up to where it goes wrong, and the next that are wrong; or else the worst."""
        checked = [call for call in self.calls if call.tensor is not None]
        focus = self.culprit or (self._first_to_drift() if self.outputs_differ else None)
        if focus is None:
            chosen = sorted(checked, key=lambda call: -(call.own_error or 0))[:_FEW]
        else:
            before = [call for call in checked if call.number < focus.number][-_FEW:]
            chosen = [
                *before,
                focus,
                *[call for call in checked if call.number > focus.number and call.is_faulty][:_FEW],
            ]
        return sorted(chosen, key=lambda call: call.number)

    def table(self, every_call: bool = False) -> str:
        """The verdict, and then a few calls' rows, or all."""
        rows: list[Row] = []
        for call in self.calls if every_call else self._telling_calls():
            errors = {"Accumulated": call.accumulated_error, "Own": call.own_error, "Worst element": call.worst_element}
            row: Row = {"Call": Count(call.number), metrics.NAME: call.name}
            row.update({key: "" if value is None else f"{value:.1e}" for key, value in errors.items()})
            rows.append({**row, "Verdict": call.verdict, metrics.NODES: metrics.join_names(call.nodes)})
        lines = [self.summary(), *(["", *format_rows(list(rows[0]), rows)] if rows else [])]
        if len(rows) < len(self.calls):
            lines.append(
                f"... and {len(self.calls) - len(rows)} more calls, which --all or table(every_call=True) shows"
            )
        return "\n".join(lines)

    def json(self) -> str:
        def plain(call: Check | None) -> dict[str, Any] | None:
            if call is None:
                return None
            return {key: _finite(value) for key, value in asdict(call).items()} | {"verdict": call.verdict}

        document = {
            "verdict": self.verdict,
            "outputs_differ": self.outputs_differ,
            "notes": self.notes,
            "culprit": plain(self.culprit),
            "first_non_finite": plain(self.first_non_finite),
            "output_error": _finite(self.output_error),
            "calls": [plain(call) for call in self.calls],
        }
        return json.dumps(document, indent=2)

    def __repr__(self) -> str:
        return self.table()


def _about_culprit(call: Check) -> Iterator[str]:
    if call.scale_excess > _WRONG_SCALE:
        yield _about_scale(call)
    elif call.is_faulty:
        own = f"{call.own_error:.1e}, and {call.worst_element:.1e} in its worst element"
        yield f"Given the reference's inputs, its error is {own}; {call.tolerance:.0e} is allowed."
        if suspects := format_metric(", ".join([*dict.fromkeys(call.unchecked_before)][-5:])):
            yield f"The fault may be in calls just before it that have no reference: {suspects}."


def _about_scale(call: Check) -> str:
    return format_metric(
        f"The tensor '{call.tensor}' uses only {call.range_used:.0%} of the 8-bit range, far less than the others: its "
        f"scale may be {call.scale_excess:.0f} times too large, unless these inputs are unlike the calibration's."
    )


def _finite(value: Any) -> Any:
    """JSON has no infinity."""
    return sys.float_info.max if value == math.inf else value
