"""Hashes weights on all cores, for the cache."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import Any

from relaxvm.threads import on_all_cores

_PIECE = 1 << 22  # bytes


def hash_buffers(buffers: Iterable[Any]) -> str:
    """Each is a flat buffer of bytes."""
    pieces = (
        ((number, start), memoryview(buffer)[start : start + _PIECE])
        for number, buffer in enumerate(buffers)
        for start in range(0, len(buffer) + 1, _PIECE)
    )
    finished = on_all_cores(lambda piece: hashlib.sha256(piece[1]).digest(), pieces)
    return hashlib.sha256(repr(sorted((place, digest) for (place, _), digest in finished)).encode()).hexdigest()
