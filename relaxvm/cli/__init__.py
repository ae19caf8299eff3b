"""The `relaxvm` command. Results go to stdout; progress and errors go to stderr."""

import io
import os
import sys
import warnings
from typing import Annotated

import typer

import relaxvm
from relaxvm.cli import bench, compile, diff, doctor, inspect, profile, quantize, run, tune, verify

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for _command in (
    compile.compile,
    run.run,
    profile.profile,
    bench.bench,
    inspect.inspect,
    diff.diff,
    verify.verify,
    tune.tune,
    quantize.quantize,
    doctor.doctor,
):
    app.command()(_command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"relaxvm {relaxvm.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Compile an ONNX model, run it, and see where the time goes."""


def _show_warning(message: Warning | str, *where: object, **how: object) -> None:
    print(f"warning: {message}", file=sys.stderr)


def main() -> None:
    warnings.showwarning = _show_warning
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model's names may be beyond the locale
    try:
        app(prog_name="relaxvm")
    except relaxvm.Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except OSError as error:  # files are reported where they are opened, which leaves a stdout that is full
        print(f"error: cannot write the results: {error}", file=sys.stderr, flush=True)
        os._exit(2)  # or Python would try it again as it ends
