"""A folder of executables and of facts about models, each named after all that it depended on."""

from __future__ import annotations

import functools
import gzip
import hashlib
import os
import pickle
import re
import stat
import time
import warnings
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from relaxvm import files
from relaxvm.errors import Error
from relaxvm.vm.executable import Executable, load

_DEFAULT_GIGABYTES = "8"
_ENTRY = re.compile(r"[0-9a-f]{64}\.(rvm|gz)")
_ABANDONED = re.compile(r"\.[0-9a-f]{16}\.partial")  # by a process that was killed as it saved
_ABANDONED_SECONDS = 3600

T = TypeVar("T")


@dataclass(frozen=True)
class _Kind(Generic[T]):
    name: str
    suffix: str
    load: Callable[[Path], T]
    save: Callable[[T, Path], None]


def chosen_folder(choice: files.PathLike | bool | None) -> files.PathLike | None:
    """True stands for the usual one, and False for none."""
    if choice is not True:
        return choice or None
    import platformdirs

    return Path(os.environ.get("RELAXVM_CACHE") or platformdirs.user_cache_path("relaxvm"))


def cached(folder: files.PathLike, describe: Callable[[], object], build: Callable[[], Executable]) -> Executable:
    """`describe` gives all that the build depends on, but for relaxvm's own code, as plain data."""
    return _through(_Kind("executable", ".rvm", load, Executable.save), folder, describe, build)


def cached_value(folder: files.PathLike, describe: Callable[[], object], compute: Callable[[], T]) -> T:
    """The same for a small fact about a model."""
    return _through(_Kind[T]("model's description", ".gz", _load_value, _save_value), folder, describe, compute)


def _through(kind: _Kind[T], folder: files.PathLike, describe: Callable[[], object], build: Callable[[], T]) -> T:
    limit, description = _size_limit(), describe()
    key = hashlib.sha256(repr((_own_code(), _plain(description))).encode(errors="backslashreplace")).hexdigest()
    entry = files.as_path(folder) / f"{key}{kind.suffix}"
    _check_trusted(entry.parent)
    try:
        result = kind.load(entry)
    except Error:  # it is missing or damaged
        with suppress(OSError):
            entry.unlink()
    else:
        with suppress(OSError):
            entry.touch()  # the least recently used are the first to go
        return result
    result = build()
    if describe() == description:  # or a file changed meanwhile
        try:
            entry.parent.mkdir(0o700, parents=True, exist_ok=True)
            kind.save(result, entry)
            entry.chmod(0o600)
            _trim(entry.parent, limit)
        except (Error, OSError) as error:
            warnings.warn(f"the {kind.name} is not cached: {error}", RuntimeWarning, stacklevel=3)
    return result


def _load_value(path: Path) -> Any:
    """The folder is trusted with native code, so it is with pickles. gzip's checksum shows any damage."""
    with files.reading(path) as file:
        try:
            return pickle.loads(gzip.decompress(file.read()))
        except (EOFError, zlib.error) as error:
            raise Error(f"'{path}' is damaged: {error}") from None


def _save_value(value: object, path: Path) -> None:
    with files.replacing(path) as file:
        file.write(gzip.compress(pickle.dumps(value)))


def _plain(item: object) -> object:
    """A user's own kind of mapping may not print its contents."""
    if isinstance(item, Mapping):
        return {key: _plain(value) for key, value in item.items()}
    return [*map(_plain, item)] if isinstance(item, list | tuple) else item


def _size_limit() -> float:
    text = os.environ.get("RELAXVM_CACHE_GB") or _DEFAULT_GIGABYTES
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise Error(f"RELAXVM_CACHE_GB must be a number of gigabytes, not {text!r}")


def _check_trusted(folder: Path) -> None:
    with suppress(OSError):  # then nothing can be loaded from it either
        status = folder.stat()
        if status.st_uid not in (0, os.geteuid()) or status.st_mode & stat.S_IWOTH:
            raise Error(
                f"other users can write to the cache '{folder}', and it holds native code; use a private folder"
            )


def _trim(folder: Path, limit: float) -> None:
    """Other files are left alone. Another process may be removing the same ones."""
    entries = []
    for path in folder.iterdir():
        with suppress(FileNotFoundError):
            status = path.stat()
            if _ENTRY.fullmatch(path.name):
                entries.append((status.st_mtime_ns, status.st_size, path))
            elif _ABANDONED.fullmatch(path.name) and status.st_mtime < time.time() - _ABANDONED_SECONDS:
                path.unlink()
    for _, size, path in sorted(entries, reverse=True):
        if (limit := limit - size) < 0:
            path.unlink(missing_ok=True)


@functools.cache
def _own_code() -> str:
    import llvmlite
    import numpy

    digest, package = hashlib.sha256(f"{llvmlite.__version__} {numpy.__version__}".encode()), os.path.dirname(__file__)
    paths = (os.path.join(folder, name) for folder, _, names in os.walk(package) for name in names)
    for path in sorted(path for path in paths if path.endswith((".py", ".cuh"))):  # pathlib is slower
        with open(path, "rb", buffering=0) as file:
            digest.update(os.fsencode(path.removeprefix(package)) + b"\0" + file.read() + b"\0")
    return digest.hexdigest()
