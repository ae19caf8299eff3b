"""Inputs and outputs on the command line: .npz files, and seeded stand-ins."""

from __future__ import annotations

import sys
import zipfile
import zlib
from pathlib import Path

import numpy as np

from relaxvm import Error, Executable, files
from relaxvm.cli.options import PinnedShapes
from relaxvm.errors import format_shape
from relaxvm.tools.inputs import seeded_inputs
from relaxvm.vm import arguments


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    with files.reading(path) as file:
        if not zipfile.is_zipfile(file):
            raise Error(f"'{path}' is not a whole .npz file; write one with numpy.savez(path, name=array)")
        file.seek(0)
        try:
            return dict(np.load(file, allow_pickle=False))
        except (ValueError, EOFError, MemoryError, NotImplementedError, zipfile.BadZipFile, zlib.error) as error:
            raise Error(f"cannot read the arrays in '{path}': {error}") from None


def given_or_seeded(executable: Executable, path: Path | None, shapes: PinnedShapes) -> dict[str, np.ndarray]:
    """In the order of the model's inputs."""
    if path is not None:
        arrays = arguments.in_order(executable.inputs, read_arrays(path))
        return {spec.name: array for spec, array in zip(executable.inputs, arrays, strict=True)}
    seeded = seeded_inputs(executable, shapes)
    for name, array in seeded.items():
        print(f"input '{name}': seeded {array.dtype}{format_shape(array.shape)}", file=sys.stderr)
    return seeded
