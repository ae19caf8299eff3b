"""Lays calls out once, so that running them again costs little."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable, Sequence

from relaxvm.vm.device import Device, KernelCall, Step
from relaxvm.vm.libraries import Libraries
from relaxvm.vm.memory import Storage


class Batch:
    """Kernel and library calls, whose arguments are words that may be changed between runs."""

    def __init__(
        self, device: Device, libraries: Libraries, calls: Sequence[KernelCall], address: Callable[[Storage], int]
    ) -> None:
        self.slots: dict[Storage, list[int]] = {}  # where in `words` each storage's address stands
        words: list[int] = []
        placed = []
        for call in calls:
            if not call.is_empty:
                placed.append((call, len(words)))
                for tensor in call.tensors:
                    self.slots.setdefault(tensor.storage, []).append(len(words))
                    words.append(address(tensor.storage))
                words += call.numbers
        self.words = (ctypes.c_int64 * len(words))(*words)
        self._steps: list[Step] = []
        for is_offloaded, run in itertools.groupby(placed, lambda pair: pair[0].call.is_offloaded):
            members, starts = zip(*run, strict=True)
            addresses = [ctypes.addressof(self.words) + 8 * start for start in starts]
            self._steps += (libraries if is_offloaded else device).launches(members, addresses)

    def run(self) -> None:
        for step in self._steps:
            step()
