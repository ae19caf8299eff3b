"""Identifies a model by its contents, for the cache. onnx is slow to import, so it parses a model only if it must."""

from __future__ import annotations

import os
from importlib import metadata
from typing import Any

from relaxvm import files
from relaxvm.errors import Error
from relaxvm.frontend.hashing import hash_buffers
from relaxvm.frontend.onnx.wire import without_weights
from relaxvm.frontend.registry import USER_OPERATORS


def fingerprint(source: Any) -> str | None:
    """A hash of the model, of its external data, and of the version of the operators' definitions.

    None if it may have a user's operator, whose converter could depend on anything.
    """
    contents = _contents(source)
    graph = without_weights(memoryview(contents))
    if any(name.rpartition(".")[2].encode() in graph for name in USER_OPERATORS):
        return None
    buffers = [_onnx_version(), contents]
    if b"location" in graph:  # every external tensor has that key
        from relaxvm.frontend.onnx.model_file import external_data

        buffers += external_data(source)
    return hash_buffers(buffers)


def graph_fingerprint(source: Any) -> str:
    """The same, but of the model without its weights."""
    return hash_buffers([_onnx_version(), without_weights(memoryview(_contents(source)))])


def _onnx_version() -> bytes:
    return repr([item.version for item in metadata.distributions(name="onnx")]).encode()


def _contents(source: Any) -> Any:
    if isinstance(source, str | os.PathLike) and os.path.isfile(source):
        return files.mapped(source).data
    if isinstance(source, bytes):
        return source
    from relaxvm.frontend.onnx.model_file import read_model

    model, _ = read_model(source)
    try:
        return model.SerializeToString(deterministic=True)
    except Exception as error:  # each of protobuf's implementations has its own
        raise Error(f"cannot cache the model ({error}); save it with external data, and give its path") from None
