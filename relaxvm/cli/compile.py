import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from relaxvm.cli import options


def compile(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An .onnx model.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The executable to write.")],
    target: Annotated[
        list[str] | None, typer.Option(help=f"{options.TARGET_HELP} Repeat it to hold several CPUs in one file.")
    ] = None,
    offload: options.Offload = None,
    dtype: options.Dtype = None,
    config: options.Configs = None,
    tuning: options.Tuning = None,
    shape: options.Shapes = None,
    threads: options.Threads = None,
    winograd: options.Winograd = True,
    dump: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write the graph after each pass, the TIR, and the generated code."),
    ] = None,
) -> None:
    """Compile a model to an executable file."""
    options.require_onnx(model)
    options.check_output(output, model, tuning)
    start = time.perf_counter()
    settings = {"threads": threads, "winograd": winograd, "dump": dump}
    options.open_model(model, options.parse_shapes(shape), target, offload, dtype, config, tuning, **settings).save(
        output
    )
    print(f"wrote {output} in {time.perf_counter() - start:.1f} s", file=sys.stderr)
