"""Streams a user's samples through a model, and says which sample is at fault."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from relaxvm import pipeline
from relaxvm.errors import Error
from relaxvm.vm import arguments
from relaxvm.vm.bytecode import TensorSpec
from relaxvm.vm.machine import VirtualMachine

Arrays = Mapping[str, np.ndarray]


class Sample(NamedTuple):
    label: str  # for messages
    inputs: Arrays


class Runner:
    """A model on this CPU, with its outputs by name."""

    def __init__(self, model: onnx.ModelProto, threads: int | None) -> None:
        executable = pipeline.compile(model)
        self.inputs, self._outputs = executable.inputs, [spec.name for spec in executable.outputs]
        self._vm = VirtualMachine(executable, threads=threads)

    def __call__(self, sample: Sample) -> dict[str, np.ndarray]:
        try:
            return dict(zip(self._outputs, self._vm.run(sample.inputs), strict=True))
        except Error as error:
            raise Error(f"{sample.label}: {error}") from None


def iterate(samples: Any, what: str) -> Iterator[Any]:
    if isinstance(samples, Mapping | str | bytes | np.ndarray) or not isinstance(samples, Iterable):
        advice = "; put one sample in a list" * isinstance(samples, Mapping)
        raise Error(
            f"{what} must be an iterable of dicts from input names to arrays, not {type(samples).__name__}{advice}"
        )
    return iter(samples)


def checked(samples: Iterator[Any], specs: Sequence[TensorSpec], what: str) -> Iterator[Sample]:
    is_empty = True
    for number, item in enumerate(samples):
        label, given = item if isinstance(item, Sample) else (f"{what} sample {number}", item)
        try:
            arrays = arguments.as_arrays(specs, arguments.in_order(specs, given))
            for spec, array in zip(specs, arrays, strict=True):
                if array.dtype.kind == "f" and np.isnan(array).any():
                    raise Error(f"input '{spec.name}' holds NaN")
        except Error as error:
            raise Error(f"{label}: {error}") from None
        for batch in _batches(specs, arrays) if any(array.size for array in arrays) else ():
            is_empty = False
            yield Sample(label, {spec.name: array for spec, array in zip(specs, batch, strict=True)})
    if is_empty:
        raise Error(f"the {what} data is empty")


def _batches(specs: Sequence[TensorSpec], arrays: list[np.ndarray]) -> Iterator[list[np.ndarray]]:
    """Many samples stacked on the first axis are cut into the model's fixed batches."""
    sizes = {spec.shape[0] if spec.shape else None for spec in specs}
    totals = {len(array) if array.ndim == len(spec.shape) > 0 else 0 for spec, array in zip(specs, arrays, strict=True)}
    size, total = next(iter(sizes)), min(totals)
    if len(sizes) == len(totals) == 1 and isinstance(size, int) and 0 < size < total and total % size == 0:
        yield from ([array[start : start + size] for array in arrays] for start in range(0, total, size))
    else:
        yield arrays
