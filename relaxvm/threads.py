"""Spreads work that releases the GIL, such as LLVM's backend, over the cores."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

from relaxvm import limits

Job = TypeVar("Job")

_BACKLOG = 16  # jobs for each helper; a waiting module takes memory
_MOST_HELPERS = 7  # one thread of Python cannot keep more busy


def _helpers_allowed() -> int:
    # A thread reserves tens of megabytes of addresses, and LLVM aborts the process if it runs out.
    return 0 if limits.has_address_limit() else min(limits.usable_cores() - 1, _MOST_HELPERS)


def _started(work: Callable[[], object]) -> list[threading.Thread]:
    """One thread, or none if the system allows no more."""
    try:
        (thread := threading.Thread(target=work, name="relaxvm-helper", daemon=True)).start()
    except RuntimeError:
        return []
    return [thread]


@contextmanager
def meanwhile(fill_cache: Callable[[], object]) -> Iterator[None]:
    """Calls it on a spare core, if there is one, while the block runs. A failure is left for the next call to meet."""

    def attempt() -> None:
        with suppress(Exception):
            fill_cache()

    helpers = _started(attempt) if _helpers_allowed() else []
    try:
        yield
    finally:
        for helper in helpers:
            helper.join()


def on_all_cores(function: Callable[[Job], bytes], jobs: Iterable[Job]) -> Iterator[tuple[Job, bytes]]:
    """Yields each job with its result, in any order.

    The calling thread makes the jobs while helpers run them, and joins in if they fall behind, and at the end.
    """
    waiting: SimpleQueue[Job | None] = SimpleQueue()
    finished: SimpleQueue[tuple[Job, bytes | BaseException]] = SimpleQueue()
    helpers: list[threading.Thread] = []
    wanted = _helpers_allowed()

    def run_helper() -> None:
        while (job := waiting.get()) is not None:
            try:
                finished.put((job, function(job)))
            except BaseException as error:
                finished.put((job, error))

    def catch_up(backlog: int) -> Iterator[tuple[Job, bytes]]:
        with suppress(Empty):
            while waiting.qsize() > backlog and (job := waiting.get_nowait()) is not None:
                yield job, function(job)

    def collect() -> Iterator[tuple[Job, bytes]]:
        while not finished.empty():
            job, result = finished.get()
            if isinstance(result, BaseException):
                raise result
            yield job, result

    try:
        for job in jobs:
            waiting.put(job)
            if waiting.qsize() > 1 and len(helpers) < wanted:
                helpers += _started(run_helper)
            yield from catch_up(max(_BACKLOG * len(helpers), 1))
            yield from collect()
        yield from catch_up(0)
    finally:
        with suppress(Empty):  # after an error or Ctrl-C, only the jobs that have begun are finished
            while True:
                waiting.get_nowait()
        for _ in range(wanted):
            waiting.put(None)
        for helper in helpers:
            helper.join()
    yield from collect()
