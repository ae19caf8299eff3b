"""A reference's tensor, in the layout of the kernel's output that holds it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from relaxvm import dtypes
from relaxvm.tools.verify.subgraphs import Scope
from relaxvm.vm.format import debug_info

_QUANTIZING = {f"to_{dtype}": dtype for dtype in dtypes.BYTES}


def _as_float(bits: int) -> np.float32:
    return np.int32(bits).view(np.float32)


class Counterpart(NamedTuple):
    """The reference's tensor that a kernel's output holds, or that a part of it does."""

    name: str
    scope: Scope
    steps: list[tuple[str, list[int]]]  # from the reference's layout to the kernel's; see `DebugInfo.tensors`
    region: tuple[Any, ...] = (...,)  # the index of the part of the output that holds it

    @staticmethod
    def find(
        held: Sequence[tuple[str, Any, Scope]], numbers: Sequence[int], shape: tuple[int, ...]
    ) -> list[Counterpart]:
        """One for the whole output if there is one, and otherwise one for each part."""
        parts: dict[tuple[int, ...], Counterpart] = {}
        for name, formulas, scope in held:
            if not isinstance(scope[name], np.ndarray):
                continue
            steps = [(step, [debug_info.evaluate(size, numbers) for size in sizes]) for step, sizes in formulas]
            within = tuple(steps.pop()[1]) if steps and steps[-1][0] == "within" else ()
            with suppress(ValueError, IndexError):  # a different reference may use the name for another tensor
                found = Counterpart(name, scope, steps)
                laid_out = found.stages()[-1].shape
                if within:
                    axis, first = within
                    region = [slice(None) for _ in range(axis)] + [slice(first, first + laid_out[axis])]
                    found = found._replace(region=tuple(region))
                if np.broadcast_to(0, shape)[found.region].shape == laid_out:
                    parts.setdefault(within, found)
        return [parts[()]] if () in parts else list(parts.values())

    @property
    def original(self) -> np.ndarray:
        array: np.ndarray = self.scope[self.name]
        return array

    @property
    def is_quantized(self) -> bool:
        """Whether the kernel's output holds it only as 8-bit integers."""
        return any(step in _QUANTIZING for step, _ in self.steps)

    def range_used(self) -> float | None:
        """If it is quantized: how far the reference's values reach toward the nearer end of the 8-bit range."""
        for (step, sizes), real in zip(self.steps, self.stages(), strict=False):
            if step in _QUANTIZING and real.size:
                (least, most), scale, zero_point = dtypes.limits(_QUANTIZING[step]), _as_float(sizes[0]), sizes[1]
                ends = (real.min(), least - zero_point), (real.max(), most - zero_point)
                return max(float(value / scale / room) for value, room in ends if room)
        return None

    def stages(self) -> list[np.ndarray]:
        """The reference's tensor, and what it is after each step. The last is in the kernel's layout."""
        arrays = [self.original]
        for step, sizes in self.steps:
            last = arrays[-1]
            if step == "pad":
                arrays.append(np.pad(last, [(0, new - old) for new, old in zip(sizes, last.shape, strict=True)]))
            elif step in _QUANTIZING:
                dtype = _QUANTIZING[step]
                scale_bits, zero_point = sizes
                with np.errstate(all="ignore"):
                    rounded = np.rint(last / _as_float(scale_bits)) + zero_point
                    arrays.append(rounded.clip(*dtypes.limits(dtype)).astype(dtype))
            else:
                arrays.append(last.transpose(sizes) if step == "transpose" else last.reshape(sizes))
        return arrays

    def undo_layout(self, output: np.ndarray) -> np.ndarray:
        """A kernel's output, in the reference's layout."""
        array: np.ndarray = output[self.region]
        for (step, sizes), earlier in reversed(list(zip(self.steps, self.stages(), strict=False))):
            if step == "pad":
                array = array[tuple(map(slice, earlier.shape))]
            elif step in _QUANTIZING:
                scale_bits, zero_point = sizes
                array = (array.astype(np.float32) - zero_point) * _as_float(scale_bits)
            else:
                array = array.transpose(np.argsort(sizes)) if step == "transpose" else array.reshape(earlier.shape)
        return array
