"""How one call differs between the two sides."""

from __future__ import annotations

from dataclasses import dataclass, field

SLOWER, FASTER, SAME = "slower", "faster", "same"


@dataclass
class Change:
    """One call, or the few that do the same work on each side. Durations are in microseconds."""

    name: str
    before_name: str
    nodes: list[str]
    before_us: float
    after_us: float
    noise_us: float  # a smaller change could be chance
    verdict: str = SAME
    level: str | None = None  # "graph", "config", "TIR", "machine code" or "identical", where the sides say that
    difference: str = ""  # at that level
    new_limits: list[str] = field(default_factory=list)  # of `explain`'s column "Limited by", what only the later has
    lifted_limits: list[str] = field(default_factory=list)

    @property
    def lost_us(self) -> float:
        return self.after_us - self.before_us
