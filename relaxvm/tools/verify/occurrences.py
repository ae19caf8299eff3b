"""Pairs each call with the right one of the values that a tensor takes in a loop."""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from relaxvm.tools.verify.reference import Reference
from relaxvm.tools.verify.subgraphs import Scope
from relaxvm.vm.bytecode import Call, Function
from relaxvm.vm.liveness import Liveness


class Occurrences:
    """For one run. A call takes a tensor's next value, unless an earlier call of its basic block has just done so."""

    def __init__(self, function: Function, held: Mapping[str, Sequence[Any]], reference: Reference) -> None:
        starts = [block.start for block in Liveness(function).blocks]
        self._positions = {id(function.code[int(position)]): int(position) for position in held}
        self._blocks = {position: bisect.bisect(starts, position) for position in self._positions.values()}
        self._held, self._reference = held, reference
        self.counts: Counter[str] = Counter()
        self.holders: dict[str, set[int]] = {}  # the basic blocks whose calls have held each
        self._last: dict[str, int] = {}  # the position of the call that held it last

    def held_by(self, call: Call) -> list[tuple[str, Any, Scope]]:
        """Each tensor's name, its steps, and the scope that has its value. It must be asked once for each call."""
        if (position := self._positions.get(id(call))) is None:
            return []
        found: list[tuple[str, Any, Scope]] = []
        for name, steps in self._held[str(position)]:
            if name in self._reference.tensors:
                found.append((name, steps, self._reference.tensors))
            elif scopes := self._reference.inner.get(name):
                last = self._last.get(name)
                self.counts[name] += last is None or last >= position or self._blocks[last] != self._blocks[position]
                self._last[name] = position
                self.holders.setdefault(name, set()).add(self._blocks[position])
                found += [(name, steps, scope) for scope in scopes[self.counts[name] - 1 : self.counts[name]]]
        return found

    def ambiguous(self) -> list[str]:
        """After a run: the tensors whose values may not pair up, as when a branch's node has merged with an outer one.

        In a plain loop they do, even if a fault has changed the number of iterations.
        """
        uneven = (name for name, count in self.counts.items() if count != len(self._reference.inner[name]))
        return [name for name in uneven if name not in self._reference.in_outer_loops or len(self.holders[name]) > 1]
