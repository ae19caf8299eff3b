import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from relaxvm import Error
from relaxvm.cli.options import Dtype, Offload, Shapes, Target, Threads, is_executable, open_model, parse_shapes


def compile(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An .onnx model.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The executable to write.")],
    target: Target = None,
    offload: Offload = None,
    dtype: Dtype = None,
    shape: Shapes = None,
    threads: Threads = None,
    winograd: Annotated[bool, typer.Option(help="Use Winograd's algorithm where it is faster.")] = True,
    dump: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write the graph after each pass, the TIR, and the generated code."),
    ] = None,
) -> None:
    """Compile a model to an executable file."""
    if is_executable(model):
        raise Error(f"'{model}' is already compiled; give an ONNX model")
    if output.exists() and output.samefile(model):
        raise Error(f"the output '{output}' would overwrite the model")
    start = time.perf_counter()
    open_model(model, parse_shapes(shape), target, offload, dtype, threads=threads, winograd=winograd, dump=dump).save(
        output
    )
    print(f"wrote {output} in {time.perf_counter() - start:.1f} s", file=sys.stderr)
