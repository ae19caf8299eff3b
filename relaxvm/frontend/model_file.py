"""Reads an ONNX model and its tensors."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import external_data_helper, numpy_helper

from relaxvm import files
from relaxvm.errors import Error
from relaxvm.frontend.registry import dtype_of


def read_model(model: Any) -> tuple[onnx.ModelProto, Path | None]:
    """The model, and the folder that holds its external data."""
    folder, name = None, "the model"
    if isinstance(model, str | os.PathLike):
        folder, name = Path(model).parent, f"'{model}'"
        with files.reading(model) as file:
            model = file.read()
    if isinstance(model, bytes | bytearray | memoryview):
        if bytes(model[:24]) == b"version https://git-lfs.":
            raise Error(f"{name} is a Git LFS pointer, not a model; fetch it with `git lfs pull`")
        try:
            model = onnx.ModelProto.FromString(bytes(model))
        except DecodeError:
            raise Error(f"{name} is not an ONNX model, or is truncated or damaged") from None
    if not isinstance(model, onnx.ModelProto):
        raise Error(f"cannot compile a {type(model).__name__}; give a path, bytes, an onnx.ModelProto or an ir.Module")
    if not model.graph.output or not model.opset_import:
        raise Error(f"{name} is not a whole ONNX model: it has no {'opset' if model.graph.output else 'outputs'}")
    return model, folder


def with_functions_inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    try:
        return onnx.inliner.inline_local_functions(model) if model.functions else model
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise Error(f"cannot inline the model's functions: {error}") from None


@contextmanager
def _reading(tensor: onnx.TensorProto) -> Iterator[None]:
    try:
        yield
    except (Error, ValueError, TypeError, OSError, onnx.checker.ValidationError) as error:
        raise Error(f"cannot read the tensor '{tensor.name}': {error}") from None


def with_data(tensor: onnx.TensorProto, folder: Path | None) -> onnx.TensorProto:
    """One that is stored externally comes as a copy, which keeps the model itself small."""
    if not external_data_helper.uses_external_data(tensor):
        return tensor
    with _reading(tensor):
        if folder is None:
            raise Error("its data is in an external file; compile the model from its path")
        copy: onnx.TensorProto = onnx.TensorProto.FromString(tensor.SerializeToString())
        external_data_helper.load_external_data_for_tensor(copy, str(folder))
        copy.ClearField("data_location")
        copy.ClearField("external_data")
        return copy


def self_contained(source: Any) -> onnx.ModelProto:
    """A copy, with its functions inlined and its initializers' data in it."""
    given, folder = read_model(source)
    model = onnx.ModelProto()
    model.CopyFrom(with_functions_inlined(given))
    for tensor in model.graph.initializer:
        if (whole := with_data(tensor, folder)) is not tensor:
            tensor.CopyFrom(whole)
    return model


def read_tensor(tensor: onnx.TensorProto, folder: Path | None) -> np.ndarray:
    whole = with_data(tensor, folder)
    with _reading(tensor):
        dtype_of(tensor.data_type)
        return np.asarray(numpy_helper.to_array(whole))
