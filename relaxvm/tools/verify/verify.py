"""Finds the first call whose result is wrong."""

from __future__ import annotations

import math
import os
import shlex
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from relaxvm import files
from relaxvm.errors import Error, format_shape, reporting_out_of_memory
from relaxvm.tools.inputs import call_to_measure, seeded_inputs
from relaxvm.tools.verify.checker import Checker, Evidence, errors_of
from relaxvm.tools.verify.findings import Verification
from relaxvm.tools.verify.reference import run_reference
from relaxvm.tools.verify.reproducer import NoReproducer, write_reproducer
from relaxvm.vm import arguments
from relaxvm.vm.context_pool import BYTECODE, ContextPool
from relaxvm.vm.executable import Executable, load
from relaxvm.vm.format import file


@reporting_out_of_memory("verifying")
@files.tracking_inputs()
def verify(
    model: Any,
    inputs: Mapping[str, Any] | None = None,
    *,
    reference: Any = None,
    tolerance: float | None = None,
    dump: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    reproducer: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Verification:
    """Checks each call of an `Executable`, of a saved one, or of an ONNX model that is compiled with `options`.

    `reference` is an ONNX model, by default `model` itself. `inputs` are seeded by default. `dump` is an .npz file
    for every call's output. `reproducer` is a folder for the culprit, as a small ONNX model with its inputs.
    """
    if isinstance(model, str | os.PathLike) and file.is_executable(model):
        model = load(model)
    executable = _build(model, reference, threads, options)
    arguments.require_tensors(executable.inputs)
    given = seeded_inputs(executable, options.get("shapes")) if inputs is None else inputs
    source, reference = None if model is executable else model, model if reference is None else reference
    return verify_built(executable, source, given, reference, tolerance, dump, threads, reproducer)


@reporting_out_of_memory("verifying")
def verify_built(
    executable: Executable,
    source: Any,
    given: Mapping[str, Any],
    reference: Any,
    tolerance: float | None,
    dump: files.PathLike | None,
    threads: int | None,
    reproducer: files.PathLike | None,
) -> Verification:
    """`source` is the model that it was compiled from, if that is at hand."""
    if tolerance is not None and not (isinstance(tolerance, int | float) and tolerance >= 0):
        raise Error(f"tolerance must be a relative error that is not negative, not {tolerance!r}")
    arguments.require_tensors([*executable.inputs, *executable.program.function("main").outputs])
    arrays = arguments.as_arrays(executable.inputs, arguments.in_order(executable.inputs, given))
    if not executable.program.packed_debug_info:
        raise Error("the executable is too old to say which tensors its calls compute; compile it again")
    program = executable.program
    contexts = ContextPool(executable, threads=threads, mode=BYTECODE)
    contexts.call(program.function("main"), arrays, None)  # so that we report bad inputs, not the reference
    outputs = [spec.name for spec in program.session_outputs]
    names = {name for held in program.debug_info.tensors.values() for name, _ in held}
    feeds = {spec.name: array for spec, array in zip(executable.inputs, arrays, strict=True)}
    expected = run_reference(reference, feeds, names, outputs)
    with ExitStack() as stack:
        context, on_device = stack.enter_context(contexts.acquire_with_inputs(*call_to_measure(executable, feeds)))
        save = stack.enter_context(files.writing_arrays(dump)) if dump is not None else None
        checker = Checker(context, expected, tolerance, save)
        results = dict(zip(outputs, checker.run_ordinary(on_device)[: len(outputs)], strict=True))
        checker.run_isolated(on_device)
    found = Verification(checker.checks, math.inf)
    if found.culprit and checker.first_draw and found.culprit.number >= checker.first_draw.calls_before:
        raise Error(f"{checker.first_draw.node} draws random numbers, so what follows it cannot match the reference")
    tensors = expected.tensors
    misfits = [name for name, ours in results.items() if name not in tensors or tensors[name].shape != ours.shape]
    if not misfits:
        found.output_error = max(errors_of(ours, tensors[name]).relative for name, ours in results.items())
    elif found.culprit is None:  # a faulty call can change a size that depends on data
        name = misfits[0]
        theirs = f"shape {format_shape(tensors[name].shape)}" if name in tensors else "no such output"
        raise Error(f"output '{name}' has shape {format_shape(results[name].shape)}, but the reference has {theirs}")
    if reproducer is not None:
        found.notes.append(_reproduced(files.as_path(reproducer), found, checker.evidence, source, reference))
    return found


def _reproduced(folder: Path, found: Verification, evidence: Mapping[int, Evidence], model: Any, reference: Any) -> str:
    """Says what it has written."""
    if found.culprit is None:
        return "There is no culprit, so no reproducer was written."
    shown = evidence[min(number for number in evidence if number >= found.culprit.number)]
    known = {call.tensor for call in found.calls if call.tensor and call.tensor != shown.counterpart.name}
    try:
        command = shlex.join(write_reproducer(folder, shown, known, model, reference))
    except NoReproducer as error:
        return f"No reproducer was written: {error}."
    return f"The culprit alone is in '{folder}'. With the same options for compiling, check it by: {command}"


def _build(model: Any, reference: Any, threads: int | None, options: Mapping[str, Any]) -> Executable:
    if not isinstance(model, Executable):
        from relaxvm.pipeline import compile

        return compile(model, threads=threads, **options)
    if reference is None:
        raise Error("an executable needs a reference: the ONNX model that it should agree with")
    for option in options:
        if option != "shapes":
            raise Error(f"the model is already compiled, so {option} does not apply")
    return model
