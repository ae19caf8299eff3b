import enum
from pathlib import Path
from typing import Annotated

import typer

import relaxvm
from relaxvm import Error, Executable, files
from relaxvm.cli import console, options
from relaxvm.cli.arrays import given_or_seeded

Side = Annotated[Path, typer.Argument(help="A profile saved as JSON, or an .rvm executable.")]


class Format(enum.StrEnum):
    table = enum.auto()
    json = enum.auto()
    markdown = enum.auto()
    html = enum.auto()


def diff(
    before: Side,
    after: Side,
    format: Annotated[Format | None, typer.Option(help=options.FORMAT_HELP)] = None,
    output: options.TextOutput = None,
    as_json: options.AsJson = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a page.")] = None,
    show: Annotated[bool, typer.Option("--show", help="Show how each slower kernel differs.")] = False,
    threshold: Annotated[float, typer.Option(help="By how many percent a call may slow down.")] = 10,
    rounds: Annotated[int, typer.Option(help="How often executables take turns.")] = 20,
    inputs: options.Inputs = None,
    shape: options.Shapes = None,
    threads: options.Threads = None,
) -> None:
    """Say which calls got slower. The exit status is 1 if any did."""
    from relaxvm.tools.diff.diff import open_side

    options.check_output(html, before, after, inputs)
    options.check_output(output, before, after, inputs)
    if as_json and format not in (None, Format.json):
        raise Error(f"--json and --format {format} ask for different formats")
    format = Format.json if as_json else format or options.format_for(output, Format)
    old, new = open_side(before), open_side(after)
    given = None
    if isinstance(old, Executable) and isinstance(new, Executable):
        given = given_or_seeded(new, inputs, options.parse_shapes(shape))
    found = relaxvm.diff(old, new, threshold=threshold, inputs=given, rounds=rounds, threads=threads)
    if html:
        files.write_text(html, found.html())
    views = {Format.json: found.json, Format.markdown: found.markdown, Format.html: found.html}
    console.deliver(views[format]() if format in views else found.table(differences=show), output)
    raise typer.Exit(1 if found.regressions else 0)
