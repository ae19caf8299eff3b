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

_NPY_MAGIC, _UNNAMED = b"\x93NUMPY", "arr_0"


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """The array of an .npy file gets the name that numpy.savez gives to one that has none."""
    with files.reading(path) as file:
        is_single = file.read(len(_NPY_MAGIC)) == _NPY_MAGIC
        if not is_single and not zipfile.is_zipfile(file):
            raise Error(f"'{path}' is not a whole .npz file; write one with numpy.savez(path, name=array)")
        file.seek(0)
        try:
            loaded = np.load(file, allow_pickle=False)
            return {_UNNAMED: loaded} if is_single else dict(loaded)
        except (ValueError, EOFError, MemoryError, NotImplementedError, zipfile.BadZipFile, zlib.error) as error:
            raise Error(f"cannot read the arrays in '{path}': {error}") from None


def by_name(executable: Executable, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """In the order of the model's inputs. If it has only one, that needs no name."""
    specs = executable.inputs
    is_only_one = len(specs) == 1 and [*arrays] == [_UNNAMED]
    ordered = arrays.values() if is_only_one else arguments.in_order(specs, arrays)
    return {spec.name: array for spec, array in zip(specs, ordered, strict=True)}


def given_or_seeded(executable: Executable, path: Path | None, shapes: PinnedShapes) -> dict[str, np.ndarray]:
    """In the order of the model's inputs."""
    if path is not None:
        return by_name(executable, read_arrays(path))
    seeded = seeded_inputs(executable, shapes)
    for name, array in seeded.items():
        print(f"input '{name}': seeded {array.dtype}{format_shape(array.shape)}", file=sys.stderr)
    return seeded
