import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

import relaxvm
from relaxvm.cli import options

_QUIET_SECONDS = 30  # between tables, when stderr is a log
_INTERRUPTED = 130


def tune(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An .onnx model.")],
    database: Annotated[Path, typer.Option(metavar="FILE", help="The tuning database to create, or to go on with.")],
    budget: Annotated[float, typer.Option(metavar="SECONDS", help="How long to tune for.")],
    target: options.Target = None,
    offload: options.Offload = None,
    dtype: options.Dtype = None,
    shape: options.Shapes = None,
    threads: options.Threads = None,
    winograd: options.Winograd = True,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Measure on this Ray cluster's nodes; 'auto' finds it.")
    ] = None,
) -> None:
    """Search for faster configs of a model's kernels."""
    options.require_onnx(model)
    settings: dict[str, Any] = {"offload": options.parse_offload(offload), "dtype": dtype, "winograd": winograd}
    settings |= {"shapes": options.parse_shapes(shape), "threads": threads, "database": database, "budget": budget}
    if ray:
        from relaxvm.ray import Workers

        settings["workers"] = Workers(address=ray)
    try:
        with _showing_table() as progress:
            summary = relaxvm.tune(model, target or "llvm", progress=progress, **settings)
    except KeyboardInterrupt:
        print(f"interrupted; what was measured is in '{database}', and the same command resumes", file=sys.stderr)
        raise typer.Exit(_INTERRUPTED) from None
    print(summary)


@contextmanager
def _showing_table() -> Iterator[Callable[[Any], None]]:
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.live import Live
        from rich.text import Text

        # It is redrawn only between trials, so that drawing does not disturb a measurement.
        with Live(console=Console(stderr=True), transient=True, auto_refresh=False) as live:
            yield lambda summary: live.update(Text(summary.table(), no_wrap=True), refresh=True)
        return
    last_table = time.monotonic()

    def log(summary: Any) -> None:
        nonlocal last_table
        if time.monotonic() - last_table >= _QUIET_SECONDS:
            print(summary.table(), end="\n\n", file=sys.stderr)
            last_table = time.monotonic()

    yield log
