import codecs
import enum
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

import relaxvm
from relaxvm import Report, VirtualMachine, files
from relaxvm.cli import console, options
from relaxvm.cli.arrays import given_or_seeded
from relaxvm.tools.inputs import call_to_measure
from relaxvm.vm.profiling.report import read_report


class Format(enum.StrEnum):
    table = enum.auto()
    csv = enum.auto()
    json = enum.auto()
    nodes = enum.auto()
    tree = enum.auto()
    trace = enum.auto()
    html = enum.auto()


_VIEWS: dict[Format, Callable[[Report], str]] = {
    Format.table: Report.table,
    Format.csv: Report.csv,
    Format.json: Report.json,
    Format.nodes: Report.node_table,
    Format.tree: Report.tree,
    Format.trace: Report.trace,
    Format.html: Report.html,
}


def profile(
    model: options.Model,
    inputs: options.Inputs = None,
    format: Annotated[Format | None, typer.Option(help=options.FORMAT_HELP)] = None,
    explain: Annotated[bool, typer.Option("--explain", help="Add FLOPs, the roofline, configs and memory.")] = False,
    output: options.TextOutput = None,
    repeat: Annotated[int, typer.Option(help="Each duration is the median of this many runs.")] = 10,
    warmup: Annotated[int, typer.Option(help="Untimed runs before them.")] = 2,
    target: options.Target = None,
    offload: options.Offload = None,
    dtype: options.Dtype = None,
    config: options.Configs = None,
    tuning: options.Tuning = None,
    shape: options.Shapes = None,
    threads: options.Threads = None,
) -> None:
    """Time each call that a model makes. MODEL may also be a profile saved as .json, to show it in another format."""
    options.check_output(output, model, inputs, tuning)
    format = format or options.format_for(output, Format)
    if _is_json(model):
        options.refuse_options(
            model,
            "a saved profile",
            inputs=inputs,
            explain=explain,
            threads=threads,
            target=target,
            offload=offload,
            dtype=dtype,
            config=config,
            tuning=tuning,
            shape=shape,
        )
        report = read_report(model)
    else:
        shapes = options.parse_shapes(shape)
        executable = options.open_model(model, shapes, target, offload, dtype, config, tuning, threads=threads)
        name, args = call_to_measure(executable, given_or_seeded(executable, inputs, shapes))
        vm = VirtualMachine(executable, threads=threads)
        measure = relaxvm.explain if explain or format == "html" else VirtualMachine.profile
        report = measure(vm, name, *args, repeat=repeat, warmup=warmup)
    console.deliver(_VIEWS[format](report), output)


def _is_json(path: Path) -> bool:
    """A pipe has no suffix, so the contents count too. Neither an ONNX model nor an executable starts with a brace."""
    return path.suffix.lower() == ".json" or files.head(path, 4).removeprefix(codecs.BOM_UTF8).startswith(b"{")
