"""The arguments that several commands share, and the executable that they describe."""

from __future__ import annotations

import enum
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

import relaxvm
from relaxvm import Error, Executable
from relaxvm.cli import console
from relaxvm.errors import printable
from relaxvm.vm.format.file import is_executable

Model = Annotated[Path, typer.Argument(metavar="MODEL", help="An .onnx model or an .rvm executable.")]
TARGET_HELP = "'llvm' for this CPU (the default), 'llvm -mcpu=NAME', 'llvm -mtriple=TRIPLE' or 'cuda [-arch=sm_90]'."
Target = Annotated[str | None, typer.Option(help=TARGET_HELP)]
Offload = Annotated[
    list[str] | None,
    typer.Option(metavar="BACKEND", help="cudnn, cublas, dnnl, onnxruntime or a plug-in. Repeat it, best first."),
]
Dtype = Annotated[str | None, typer.Option(help="'float16' or 'bfloat16' computes a float32 model in half precision.")]
Configs = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME:rows=4,vectors=2", help="Force the template or the config of a kernel, or of a node's."),
]
State = Annotated[
    list[str] | None,
    typer.Option(
        metavar="INPUT=OUTPUT", help="Keep that tensor in sessions. Repeat it, or give 'auto' for usual names."
    ),
]
Int8Activations = Annotated[
    bool, typer.Option("--int8-activations", help="Let products with quantized weights round their inputs to 8 bits.")
]
Tuning = Annotated[Path | None, typer.Option(metavar="FILE", help="A database from `relaxvm tune`.")]
Winograd = Annotated[bool, typer.Option(help="Use Winograd's algorithm where it is faster.")]
TextOutput = Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Instead of stdout.")]
FORMAT_HELP = "By default, what the suffix of --output says, or else a table."
_SUFFIXES = {"htm": "html", "md": "markdown"}
F = TypeVar("F", bound=enum.Enum)
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
CudaGraph = Annotated[bool, typer.Option("--cuda-graph", help="Replay the calls as one CUDA graph.")]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="NAME=1,3,224,224", help="An input's shape. Repeat it for several inputs."),
]
Threads = Annotated[int | None, typer.Option(help="By default, as many as the process may use.")]
Inputs = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="An .npz file with an array for each input, or an .npy file for the only one."),
]

PinnedShapes = dict[str, list[int | str]]


def parse_shapes(texts: list[str] | None) -> PinnedShapes:
    shapes: PinnedShapes = {}
    for text in texts or []:
        name, _, listed = text.rpartition("=")
        sizes = [size.strip() for size in listed.strip().strip("[]()").split(",") if size.strip()]
        if not name or not all(size.isdecimal() or size.isidentifier() for size in sizes):
            raise Error(f"cannot read --shape '{text}'; write it like data=1,3,224,224")
        if name in shapes:
            raise Error(f"--shape is given twice for '{name}'")
        shapes[name] = [int(size) if size.isdecimal() else size for size in sizes]
    return shapes


def parse_state(texts: list[str] | None) -> dict[str, str] | str | None:
    if not texts or texts == ["auto"]:
        return "auto" if texts else None
    pairs: dict[str, str] = {}
    for text in texts:
        old, _, new = (part.strip() for part in text.partition("="))
        if not old or not new:
            raise Error(f"cannot read --state '{text}'; write it like past=present, or give only 'auto'")
        if old in pairs:
            raise Error(f"--state is given twice for '{old}'")
        pairs[old] = new
    return pairs


def format_for(output: Path | None, formats: type[F]) -> F:
    """By the file's suffix. One that names no format gets the table."""
    suffix = output.suffix[1:].lower() if output else ""
    return formats.__members__.get(_SUFFIXES.get(suffix, suffix), formats["table"])


def parse_offload(texts: list[str] | None) -> list[str]:
    return [name.strip() for names in texts or [] for name in names.split(",") if name.strip()]


def parse_configs(texts: list[str]) -> dict[str, dict[str, int | str]]:
    configs: dict[str, dict[str, int | str]] = {}
    for text in texts:
        name, _, listed = text.rpartition(":")
        pairs = [[part.strip() for part in setting.split("=")] for setting in listed.split(",")]
        if not name or not all(len(pair) == 2 and all(pair) for pair in pairs):
            raise Error(f"cannot read --config '{text}'; write it like fused_matmul_add:rows=4,vectors=2")
        configs.setdefault(name, {}).update({key: int(value) if value.isdecimal() else value for key, value in pairs})
    return configs


def check_output(output: Path | None, *sources: Path | None) -> None:
    """Refuses a bad output before the work, which may be long. `files.replacing` catches the inputs not named here."""
    if output is None:
        return
    if not os.path.isdir(output.parent):
        raise Error(f"cannot write '{output}': there is no folder '{output.parent}'")
    for source in sources:
        if source and os.path.isfile(source) and os.path.isfile(output) and output.samefile(source):
            raise Error(f"the output '{output}' would overwrite the model or its inputs")


def open_model(
    model: Path,
    shapes: PinnedShapes,
    target: str | list[str] | None,
    offload: list[str] | None,
    dtype: str | None,
    config: list[str] | None,
    tuning: Path | None,
    **options: Any,
) -> Executable:
    """Loads an executable, or compiles an ONNX model."""
    if is_executable(model):
        refuse_options(
            model, "already compiled", target=target, offload=offload, dtype=dtype, config=config, tuning=tuning
        )
        refuse_options(model, "already compiled", **{name: options.get(name) for name in ("state", "int8_activations")})
        return relaxvm.load(model)
    options |= {"offload": parse_offload(offload), "dtype": dtype, "configs": parse_configs(config) if config else None}
    with _showing_progress() as progress:
        executable = relaxvm.compile(
            model, target or "llvm", shapes=shapes, tuning=tuning, progress=progress, **options
        )
    if tuning:
        program = executable.program
        console.log(f"tuned {program.tuned_kernels} of {len(program.kernels)} kernels")
    return executable


def require_onnx(model: Path) -> None:
    if is_executable(model):
        raise Error(f"'{model}' is already compiled; give an ONNX model")


def refuse_options(model: Path, what_it_is: str, **options: object) -> None:
    for option, value in options.items():
        if value:
            raise Error(f"'{model}' is {what_it_is}, so --{option.replace('_', '-')} does not apply")


@contextmanager
def _showing_progress() -> Iterator[Callable[[str, int, int], None]]:
    if console.is_interactive():
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task("compiling")

            def update(what: str, done: int, total: int) -> None:
                bar.update(task, description=escape(f"{printable(what):40.40}"), completed=done, total=total)

            yield update
    else:
        log = console.ThrottledLog()
        yield lambda what, done, total: log(f"compiling: {what} ({done + 1}/{total})")
