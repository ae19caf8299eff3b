"""What `diff` found."""

from __future__ import annotations

import itertools
import json
from dataclasses import asdict, dataclass, field

from relaxvm.tools.diff.change import FASTER, SLOWER, Change
from relaxvm.tools.diff.views import Views
from relaxvm.vm.profiling.views.page import for_notebook

_MOST_OF_THE_LOSS = 0.95  # the summary says how many calls it takes to explain this share


@dataclass(repr=False)
class Diff:
    """`changes` has every call, by time lost."""

    changes: list[Change]
    notes: list[str] = field(default_factory=list)
    sides: tuple[str, str] = ("before", "after")  # each one's model, target and date, as far as they are known
    is_comparable: bool = True  # false if next to no calls matched

    @property
    def regressions(self) -> list[Change]:
        return [change for change in self.changes if change.verdict == SLOWER]

    @property
    def improvements(self) -> list[Change]:
        return [change for change in reversed(self.changes) if change.verdict == FASTER]

    @property
    def before_us(self) -> float:
        return sum(change.before_us for change in self.changes)

    @property
    def after_us(self) -> float:
        return sum(change.after_us for change in self.changes)

    def _shares(self) -> list[float]:
        """Each regression's share of the time lost. They sum to at most one, even if other calls got faster."""
        losses = [change.lost_us for change in self.regressions]
        whole = max(self.after_us - self.before_us, sum(losses))
        return [lost / whole for lost in losses]

    def _views(self) -> Views:
        shares = dict(zip(map(id, self.regressions), self._shares(), strict=True))
        return Views(self.changes, shares, self.summary(), self.notes, self.sides)

    def summary(self) -> str:
        ratio = f" ({self.after_us / self.before_us:.2f}x)" if self.before_us else ""
        totals = f"Total: {self.before_us:.1f} us before, {self.after_us:.1f} us after{ratio}."
        if not self.is_comparable:
            return (
                f"{totals} Nothing matched: the two sides share next to no nodes or kernels. Are they the same model?"
            )
        gains = f" {_calls(len(self.improvements))} got faster." if self.improvements else ""
        if not self.regressions:
            return f"{totals} No call got slower beyond the threshold and the noise.{gains}"
        count = len(self.regressions)
        explained = list(itertools.accumulate(self._shares()))
        leading = next((number for number, share in enumerate(explained, 1) if share >= _MOST_OF_THE_LOSS), count)
        if leading == count:
            subject = "It explains" if count == 1 else "They explain"
        else:
            subject = "The first explains" if leading == 1 else f"The first {leading} explain"
        return f"{totals} {_calls(count)} got slower. {subject} {explained[leading - 1]:.1%} of the loss.{gains}"

    def table(self, differences: bool = False) -> str:
        """With `differences`, it also shows how each slower kernel differs."""
        return self._views().table(differences)

    def markdown(self) -> str:
        """A comment for a pull request."""
        return self._views().markdown()

    def json(self) -> str:
        regressions = zip(self.regressions, self._shares(), strict=True)
        return json.dumps(
            {
                "before_us": self.before_us,
                "after_us": self.after_us,
                "summary": self.summary(),
                "regressions": [asdict(item) | {"share": share} for item, share in regressions],
                "improvements": [asdict(item) for item in self.improvements],
                "notes": self.notes,
                "is_comparable": self.is_comparable,
            },
            indent=2,
        )

    def html(self) -> str:
        return self._views().html()

    def _repr_html_(self) -> str:
        return for_notebook(self.html())

    def __repr__(self) -> str:
        return self.table()


def _calls(count: int) -> str:
    return "1 call" if count == 1 else f"{count} calls"
