"""Reading and writing users' files, with errors that name them."""

from __future__ import annotations

import mmap
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from relaxvm.errors import Error

PathLike = str | os.PathLike[str]


def _as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise Error(f"expected a file's path, but got {type(path).__name__}")
    if "\0" in str(path):
        raise Error(f"{str(path)!r} cannot be a file's path")
    return Path(path)


@contextmanager
def reading(path: PathLike) -> Iterator[BinaryIO]:
    try:
        with _as_path(path).open("rb") as file:
            yield file
    except OSError as error:
        raise Error(f"cannot read '{path}': {error.strerror or error}") from None


def mapped(path: PathLike) -> np.ndarray:
    """A file's bytes, which are read as they are touched."""
    with reading(path) as file:
        is_empty = not os.fstat(file.fileno()).st_size  # which mmap refuses
        return np.frombuffer(b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


@contextmanager
def appending(path: PathLike) -> Iterator[BinaryIO]:
    try:
        with _as_path(path).open("a+b") as file:
            yield file
    except OSError as error:
        raise Error(f"cannot write '{path}': {error.strerror or error}") from None


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole."""
    try:
        if _as_path(path).exists() and not _as_path(path).is_file():
            with _as_path(path).open("wb") as file:  # a pipe or a device must not be renamed over
                yield file
            return
        destination = _as_path(path).resolve()
        partial = destination.with_name(f".{secrets.token_hex(8)}.partial")
        try:
            with partial.open("xb") as file:
                yield file
                if destination.exists():
                    os.fchmod(file.fileno(), destination.stat().st_mode)
                    file.flush()
                    os.fsync(file.fileno())  # or a power cut could lose both the old file and the new
            partial.replace(destination)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"cannot write '{path}': {error.strerror or error}") from None


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


@contextmanager
def writing_arrays(path: PathLike) -> Iterator[Callable[[str, np.ndarray], None]]:
    """Writes an .npz file an array at a time. numpy.savez would take one named "file" for its own parameter."""
    import zipfile  # slow to import, and not needed for running a model

    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:

        def add(name: str, array: np.ndarray) -> None:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                # The format has no names for the types of ml_dtypes, so they are stored as bytes.
                stored = array.view(f"V{array.itemsize}") if array.dtype.isbuiltin == 2 else array
                np.lib.format.write_array(entry, stored, allow_pickle=False)

        yield add
