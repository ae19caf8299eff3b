"""The arguments that several commands share, and the executable that they describe."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

import relaxvm
from relaxvm import Error, Executable, files
from relaxvm.vm.file_format import MAGIC

Model = Annotated[Path, typer.Argument(metavar="MODEL", help="An .onnx model or an .rvm executable.")]
Target = Annotated[
    str | None, typer.Option(help="'llvm' for this CPU (the default), 'llvm -mcpu=NAME', 'cuda' or 'cuda -arch=sm_90'.")
]
Offload = Annotated[
    list[str] | None,
    typer.Option(metavar="BACKEND", help="cudnn, cublas, dnnl, onnxruntime or a plug-in. Repeat it, best first."),
]
Dtype = Annotated[str | None, typer.Option(help="'float16' computes a float32 model in half precision.")]
CudaGraph = Annotated[bool, typer.Option("--cuda-graph", help="Replay the calls as one CUDA graph.")]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="NAME=1,3,224,224", help="An input's shape. Repeat it for several inputs."),
]
Threads = Annotated[int | None, typer.Option(help="By default, as many as the process may use.")]
Inputs = Annotated[Path | None, typer.Option(metavar="FILE", help="An .npz file with an array for each input.")]

PinnedShapes = dict[str, list[int | str]]

_QUIET_SECONDS = 2  # between lines of progress, when stderr is a log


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


def is_executable(model: Path) -> bool:
    with files.reading(model) as file:
        return model.suffix == ".rvm" or file.read(len(MAGIC)) == MAGIC


def open_model(
    model: Path, shapes: PinnedShapes, target: str | None, offload: list[str] | None, dtype: str | None, **options: Any
) -> Executable:
    """Loads an executable, or compiles an ONNX model."""
    if not is_executable(model):
        backends = [name.strip() for names in offload or [] for name in names.split(",") if name.strip()]
        with _showing_progress() as progress:
            options |= {"shapes": shapes, "offload": backends, "dtype": dtype, "progress": progress}
            return relaxvm.compile(model, target or "llvm", **options)
    for option, value in (("target", target), ("offload", offload), ("dtype", dtype)):
        if value:
            raise Error(f"'{model}' is already compiled, so --{option} does not apply")
    return relaxvm.load(model)


@contextmanager
def _showing_progress() -> Iterator[Callable[[str, int, int], None]]:
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task("compiling")
            yield lambda what, done, total: bar.update(task, description=f"{what:40.40}", completed=done, total=total)
        return
    last_line = time.monotonic()

    def log(what: str, done: int, total: int) -> None:
        nonlocal last_line
        if time.monotonic() - last_line >= _QUIET_SECONDS:
            print(f"compiling: {what} ({done + 1}/{total})", file=sys.stderr)
            last_line = time.monotonic()

    yield log
