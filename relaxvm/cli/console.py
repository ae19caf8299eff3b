"""What the commands print. All of it passes through here, so that no text from a file can control the terminal."""

from __future__ import annotations

import sys
import time
from pathlib import Path

from relaxvm import files
from relaxvm.errors import without_controls

_ERASE_LINE = "\033[K"


def show(text: str) -> None:
    """Prints a result, on stdout."""
    print(without_controls(text), flush=True)


def deliver(text: str, output: Path | None) -> None:
    """Writes a result to the file, if there is one, and otherwise shows it."""
    if output:
        files.write_text(output, text.rstrip("\n") + "\n")
    else:
        show(text.rstrip("\n"))


def log(text: str) -> None:
    """Prints progress, a warning or an error, on stderr."""
    print(without_controls(text), file=sys.stderr, flush=True)


def is_interactive() -> bool:
    return sys.stderr.isatty()


def set_status(text: str) -> None:
    """On a terminal, shows one line that the next status replaces."""
    if is_interactive():
        print(_ERASE_LINE + without_controls(text), end="\r", file=sys.stderr, flush=True)


class ThrottledLog:
    """Progress for when stderr is a file: it logs at most one message in each interval, and drops the rest."""

    def __init__(self, seconds: float = 2) -> None:
        self._seconds = seconds
        self._last = time.monotonic()

    def __call__(self, text: str) -> None:
        if time.monotonic() - self._last >= self._seconds:
            log(text)
            self._last = time.monotonic()
