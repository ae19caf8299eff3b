"""Compares each call's output with the reference.

The program runs twice. The ordinary run gives the error accumulated so far. In the isolated run, each call's output is
replaced by the reference's once it has been compared, so every call is judged on correct inputs. If one is out of
tolerance, further runs find how much of its error the last bit of its inputs accounts for.
"""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from relaxvm import dtypes
from relaxvm.errors import Source
from relaxvm.tools.verify.counterpart import Counterpart
from relaxvm.tools.verify.findings import Check
from relaxvm.tools.verify.occurrences import Occurrences
from relaxvm.tools.verify.reference import Reference
from relaxvm.vm.builtins import PREFIX
from relaxvm.vm.bytecode import Call
from relaxvm.vm.context import Context
from relaxvm.vm.device import KernelCall
from relaxvm.vm.format.debug_info import QUANTIZED
from relaxvm.vm.interpreter import Observer
from relaxvm.vm.memory import Tensor


class _Tolerance(NamedTuple):
    relative: float
    worst_element: float


_FULL_PRECISION = _Tolerance(5e-5, 5e-5)
_FLOAT16 = _Tolerance(1e-2, 1e-2)
_BFLOAT16 = _Tolerance(5e-2, 5e-2)
_BOTH_QUANTIZED = _Tolerance(1e-2, 0.1)  # a tie may round either way
_QUANTIZED_AGAINST_FLOAT = _Tolerance(0.1, 10)  # outliers are clipped on purpose
_FEWEST_FOR_A_NORM, _SPARSE = 5, 0.2  # tensors; and the share of a tensor's elements that are not zero


class Errors(NamedTuple):
    relative: float
    worst_element: float  # relative to the largest expected element
    non_finite: int  # how many elements are NaN or infinite where the expected ones are not


class RandomDraw(NamedTuple):
    calls_before: int
    node: Source


class Evidence(NamedTuple):
    counterpart: Counterpart
    actual: np.ndarray  # in the reference's layout


def errors_of(ours: np.ndarray, theirs: np.ndarray) -> Errors:
    ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
    is_same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    is_finite = np.isfinite(ours) & np.isfinite(theirs)
    if not (is_same | is_finite).all():
        return Errors(math.inf, math.inf, int((~is_same & ~np.isfinite(ours)).sum()))
    scale = np.abs(theirs[is_finite]).max(initial=0) or 1
    expected = theirs[is_finite] / scale
    difference = ours[is_finite] / scale - expected
    relative = np.linalg.norm(difference) / (np.linalg.norm(expected) or 1)
    return Errors(float(relative), float(np.abs(difference).max(initial=0)), 0)


def _compare_ranges(checks: Sequence[Check], evidence: Mapping[int, Evidence]) -> None:
    """A scale that is too large may err no more than a sound one, but it leaves most of the 8-bit range unused.

    How much is usual depends on the inputs and on the calibration, so each tensor is judged against the others. A
    sparse one responds to few inputs, and may stay low for the rest.
    """
    used = {check.number: check.range_used for check in checks if check.range_used}
    usual = min(statistics.median(used.values()), 1) if len(used) >= _FEWEST_FOR_A_NORM else 1
    for number, share in used.items():
        values = evidence[number].counterpart.original
        is_sparse = np.count_nonzero(values) < _SPARSE * values.size
        checks[number].scale_excess = usual / share / (2 if is_sparse else 1)


class Checker:
    def __init__(
        self,
        context: Context,
        reference: Reference,
        tolerance: float | None,
        save: Callable[[str, np.ndarray], None] | None,
    ) -> None:
        self.checks: list[Check] = []
        self.first_draw: RandomDraw | None = None
        self._context = context
        self._reference = reference
        self._user_tolerance = tolerance
        self._save = save
        self._debug_info = context.program.debug_info
        self.evidence: dict[int, Evidence] = {}  # by the number of a check that may become the culprit
        self._checked: dict[tuple[int, int], Check] = {}  # by an instruction's id, and how often it has run before
        self._unchecked: list[str] = []  # the calls since the last one that has a counterpart in the reference
        self._random = np.random.default_rng(0)

    def _interpret(self, inputs: Sequence[Tensor], observer: Observer) -> tuple[Tensor, ...]:
        step = self._context.program.step
        self._occurrences, self._runs = Occurrences(step, self._debug_info.tensors, self._reference), Counter[int]()
        return self._context.interpret(step.name, inputs, observer)

    def _next_key(self, call: Call) -> tuple[int, int]:
        self._runs[id(call)] += 1
        return id(call), self._runs[id(call)]

    def run_ordinary(self, inputs: Sequence[Tensor]) -> list[np.ndarray]:
        """Makes a check for each call, with its accumulated error, and returns the outputs."""
        if self._reference.inner:
            self._interpret(inputs, lambda call, _, perform: (perform(), self._occurrences.held_by(call))[0])
            for name in self._occurrences.ambiguous():
                del self._reference.inner[name]
        return [result.numpy() for result in self._interpret(inputs, self._observe_ordinary)]

    def run_isolated(self, inputs: Sequence[Tensor]) -> None:
        """Fills in each check's own error, and the sensitivity of those that are out of tolerance."""
        suspects = self._isolated_outputs(inputs, perturb=False)
        _compare_ranges(self.checks, self.evidence)
        if not suspects:
            return
        repeated = self._isolated_outputs(inputs, perturb=False)
        perturbed = self._isolated_outputs(inputs, perturb=True)
        for number, output in suspects.items():
            # A call that is not deterministic is at fault, however sensitive it seems.
            if number in perturbed and number in repeated and repeated[number].tobytes() == output.tobytes():
                errors = errors_of(perturbed[number], output)
                self.checks[number].sensitivity = max(errors.relative, errors.worst_element)

    def _counterparts(self, call: KernelCall) -> list[Counterpart]:
        return Counterpart.find(self._occurrences.held_by(call.call), call.numbers, call.tensors[-1].shape)

    def _observe_ordinary(self, call: Call, args: list[Any], perform: Callable[[], Any]) -> Any:
        result = perform()
        if call.callee == PREFIX + "random_state" and call.nodes and not self.first_draw:
            self.first_draw = RandomDraw(len(self.checks), call.nodes[0])
        if call.is_kernel:
            self._add_check(KernelCall.of(call, args if call.writes_output else [*args, *result[:1]]))
        return result

    def _add_check(self, call: KernelCall) -> None:
        name = call.call.callee
        # Errors of the unchecked calls before it show up here, so their precisions count too.
        tolerance, key = self._tolerance([name, *self._unchecked]), self._next_key(call.call)
        check = Check(len(self.checks), name, [node.name for node in call.call.nodes], *tolerance, iteration=key[1] - 1)
        self.checks.append(check)
        output = call.tensors[-1].numpy()
        # If the output holds several of the reference's tensors, the worst is reported.
        counterpart = max(
            self._counterparts(call), key=lambda part: errors_of(part.undo_layout(output), part.original), default=None
        )
        if counterpart:
            ours = counterpart.undo_layout(output)
            check.tensor = counterpart.name
            check.unchecked_before = self._unchecked
            check.accumulated_error, _, check.non_finite = errors_of(ours, counterpart.original)
            check.range_used = None if self._reference.is_quantized else counterpart.range_used()
            if check.range_used is not None or check.non_finite:
                self.evidence[check.number] = Evidence(counterpart, ours.copy())
            self._checked[key] = check
            self._unchecked = []
        else:
            ours = self._debug_info.kernels[name].written_slice(output, call.numbers)
            check.non_finite = int((~np.isfinite(ours)).sum())
            self._unchecked.append(name)
        if self._save:
            label = f"{check.number:04}-{name}"
            self._save(label, ours)
            if counterpart:
                self._save(f"{label}-reference", counterpart.original)

    def _tolerance(self, kernels: Collection[str]) -> _Tolerance:
        """For the lowest precision that any of these kernels involves."""
        precisions = {precision for name in set(kernels) for precision in self._debug_info.precisions.get(name, ())}
        if QUANTIZED in precisions:
            default = _BOTH_QUANTIZED if self._reference.is_quantized else _QUANTIZED_AGAINST_FLOAT
        elif "bfloat16" in precisions:
            default = _BFLOAT16
        elif "float16" in precisions:
            default = _FLOAT16
        else:
            default = _FULL_PRECISION
        if self._user_tolerance is None:
            return default
        return _Tolerance(self._user_tolerance, self._user_tolerance * (default.worst_element / default.relative))

    def _isolated_outputs(self, inputs: Sequence[Tensor], perturb: bool) -> dict[int, np.ndarray]:
        """Runs once, and returns the outputs of the calls that are out of tolerance, by their numbers."""
        if perturb:
            inputs = [self._context.device.upload(self._perturbed(tensor.numpy())) for tensor in inputs]
        suspects: dict[int, np.ndarray] = {}
        self._interpret(inputs, partial(self._observe_isolated, suspects, perturb))
        return suspects

    def _observe_isolated(
        self, suspects: dict[int, np.ndarray], perturb: bool, call: Call, args: list[Any], perform: Callable[[], Any]
    ) -> Any:
        result = perform()
        if not call.writes_output:
            return result
        kernel_call = KernelCall.of(call, args)
        check, parts = self._checked.get(self._next_key(call)), self._counterparts(kernel_call)
        if check is None or not parts:
            return result
        output = kernel_call.tensors[-1]
        contents = output.numpy().copy()
        expected = [part.stages()[-1] for part in parts]  # in the kernel's layout
        if check.own_error is None:
            errors = [
                errors_of(part.undo_layout(contents), part.original)
                if part.is_quantized
                else errors_of(contents[part.region], array)
                for part, array in zip(parts, expected, strict=True)
            ]
            check.own_error = max(item.relative for item in errors)
            check.worst_element = max(item.worst_element for item in errors)
            if check.is_faulty:
                worst = parts[errors.index(max(errors))]
                self.evidence[check.number] = Evidence(worst, worst.undo_layout(contents).copy())
        if check.is_faulty:
            suspects[check.number] = np.concatenate([contents[part.region].ravel() for part in parts])
        for part, array in zip(parts, expected, strict=True):
            with np.errstate(all="ignore"):
                rounded = np.array(array, output.dtype)
            contents[part.region] = self._perturbed(rounded) if perturb else rounded
        device = self._context.device
        replacement = device.upload(contents)
        device.copy(output.storage.address, replacement.storage.address, output.nbytes)
        return result

    def _perturbed(self, array: np.ndarray) -> np.ndarray:
        """Each element moved by one ulp, up or down at random. Zeros and ones stay, since they may be a mask."""
        if array.dtype.name not in dtypes.FLOATS:
            return array
        with np.errstate(all="ignore"):
            moved = np.nextafter(array, self._random.choice([-np.inf, np.inf], array.shape).astype(array.dtype))
        return np.where(np.isfinite(array) & np.isfinite(moved) & (array != 0) & (array != 1), moved, array)
