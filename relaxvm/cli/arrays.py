"""Inputs and outputs on the command line: .npz files, and seeded stand-ins."""

from __future__ import annotations

import sys
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from relaxvm import Error, Executable, dtypes, files
from relaxvm.cli.options import PinnedShapes
from relaxvm.errors import format_shape
from relaxvm.vm import arguments

_FIRST_AXIS_SIZE, _OTHER_AXIS_SIZE = 1, 128  # for dynamic dimensions: a batch, then a length or an image's side


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    with files.reading(path) as file:
        if not zipfile.is_zipfile(file):
            raise Error(f"'{path}' is not a whole .npz file; write one with numpy.savez(path, name=array)")
        file.seek(0)
        try:
            return dict(np.load(file, allow_pickle=False))
        except (ValueError, EOFError, MemoryError, NotImplementedError, zipfile.BadZipFile, zlib.error) as error:
            raise Error(f"cannot read the arrays in '{path}': {error}") from None


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    # numpy.savez would take an output named "file" for its own parameter.
    with files.replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array, allow_pickle=False)


def given_or_seeded(executable: Executable, path: Path | None, shapes: PinnedShapes) -> list[np.ndarray]:
    if path is not None:
        return arguments.in_order(executable.inputs, read_arrays(path))
    for name in shapes.keys() - {spec.name for spec in executable.inputs}:
        raise Error(f"there is no input named '{name}'; the model takes ({', '.join(map(str, executable.inputs))})")
    sizes = {
        dim: size
        for spec in executable.inputs
        for dim, size in zip(spec.shape, shapes.get(spec.name, ()), strict=False)
        if isinstance(dim, str) and isinstance(size, int)
    }
    random, arrays = np.random.default_rng(0), []
    for name, dtype, declared in executable.inputs:
        shape = [
            dim if isinstance(dim, int) else sizes.setdefault(dim, _OTHER_AXIS_SIZE if axis else _FIRST_AXIS_SIZE)
            for axis, dim in enumerate(shapes.get(name, declared))
        ]
        print(f"input '{name}': seeded {dtype}{format_shape(shape)}", file=sys.stderr)
        try:
            # Ones are valid as token ids, as token types and as a mask.
            arrays.append(
                random.standard_normal(shape).astype(dtype) if dtype in dtypes.FLOATS else np.ones(shape, dtype)
            )
        except (MemoryError, ValueError):
            raise Error(f"input '{name}' is too large to make") from None
    return arrays
