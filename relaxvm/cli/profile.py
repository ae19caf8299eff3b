import enum
from pathlib import Path
from typing import Annotated

import typer

from relaxvm import VirtualMachine, files
from relaxvm.cli.arrays import given_or_seeded
from relaxvm.cli.options import Dtype, Inputs, Model, Offload, Shapes, Target, Threads, open_model, parse_shapes


class Format(enum.StrEnum):
    table = enum.auto()
    csv = enum.auto()
    json = enum.auto()


def profile(
    model: Model,
    inputs: Inputs = None,
    format: Format = Format.table,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Instead of stdout.")] = None,
    repeat: Annotated[int, typer.Option(help="Each duration is the median of this many runs.")] = 10,
    warmup: Annotated[int, typer.Option(help="Untimed runs before them.")] = 2,
    target: Target = None,
    offload: Offload = None,
    dtype: Dtype = None,
    shape: Shapes = None,
    threads: Threads = None,
) -> None:
    """Time each call that a model makes."""
    shapes = parse_shapes(shape)
    executable = open_model(model, shapes, target, offload, dtype)
    args = given_or_seeded(executable, inputs, shapes)
    report = VirtualMachine(executable, threads=threads).profile("main", *args, repeat=repeat, warmup=warmup)
    text = getattr(report, format)().rstrip("\n") + "\n"
    if output:
        files.write_text(output, text)
    else:
        print(text, end="")
