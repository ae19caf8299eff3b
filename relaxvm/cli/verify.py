from pathlib import Path
from typing import Annotated

import typer

from relaxvm import Error
from relaxvm.cli import console, options
from relaxvm.cli.arrays import given_or_seeded
from relaxvm.vm.format.file import is_executable


def verify(
    model: options.Model,
    reference: Annotated[Path | None, typer.Option(metavar="FILE.onnx", help="By default, the model itself.")] = None,
    inputs: options.Inputs = None,
    as_json: options.AsJson = False,
    tolerance: Annotated[float | None, typer.Option(help="The relative error that one call may make.")] = None,
    dump: Annotated[Path | None, typer.Option(metavar="FILE.npz", help="Write every call's output.")] = None,
    every_call: Annotated[bool, typer.Option("--all", help="Show a row for every call.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Also fail if the outputs differ with no culprit.")] = False,
    reproducer: Annotated[Path | None, typer.Option(metavar="DIR", help="Write the culprit as a small model.")] = None,
    target: options.Target = None,
    offload: options.Offload = None,
    dtype: options.Dtype = None,
    config: options.Configs = None,
    tuning: options.Tuning = None,
    shape: options.Shapes = None,
    threads: options.Threads = None,
) -> None:
    """Find the first call whose result differs from ONNX Runtime's. The exit status is 1 if there is one."""
    from relaxvm.tools.verify.verify import verify_built

    if reference is None and is_executable(model):
        raise Error(f"'{model}' is an executable, so give the ONNX model that it should agree with as --reference")
    options.check_output(dump, model, reference, inputs, tuning)
    shapes = options.parse_shapes(shape)
    executable = options.open_model(model, shapes, target, offload, dtype, config, tuning, threads=threads)
    given = given_or_seeded(executable, inputs, shapes)
    source = None if is_executable(model) else model
    found = verify_built(executable, source, given, reference or model, tolerance, dump, threads, reproducer)
    console.show(found.json() if as_json else found.table(every_call))
    raise typer.Exit(1 if found.culprit or (strict and found.outputs_differ) else 0)
