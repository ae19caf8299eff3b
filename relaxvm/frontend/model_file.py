"""Reads an ONNX model and its tensors."""

from __future__ import annotations

import math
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

from relaxvm import dtypes, files
from relaxvm.errors import Error
from relaxvm.frontend.registry import dtype_of

_WORTH_MAPPING = 1 << 20  # bytes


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
    except (Error, ValueError, TypeError, IndexError, MemoryError, OSError, onnx.checker.ValidationError) as error:
        raise Error(f"cannot read the tensor '{tensor.name}': {error}") from None


class ExternalData:
    """Reads tensors, whose data may be in files beside the model. Large ones are mapped rather than copied."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._maps: dict[str, np.ndarray] = {}

    def filled_in(self, tensor: onnx.TensorProto) -> onnx.TensorProto:
        """One that is stored externally comes as a copy, which keeps the model itself small."""
        if not external_data_helper.uses_external_data(tensor):
            return tensor
        with _reading(tensor):
            if self._folder is None:
                raise Error("its data is in an external file; compile the model from its path")
            copy: onnx.TensorProto = onnx.TensorProto.FromString(tensor.SerializeToString())
            external_data_helper.load_external_data_for_tensor(copy, str(self._folder))
            copy.ClearField("data_location")
            copy.ClearField("external_data")
            return copy

    def array(self, tensor: onnx.TensorProto) -> np.ndarray:
        with _reading(tensor):
            dtype = dtype_of(tensor.data_type)
        size = math.prod(tensor.dims) * dtypes.ITEM_SIZE[dtype]
        if external_data_helper.uses_external_data(tensor) and size >= _WORTH_MAPPING and dtype in dtypes.ALL:
            return self._mapped(tensor, dtype, size)
        whole = self.filled_in(tensor)
        with _reading(tensor):
            return np.asarray(numpy_helper.to_array(whole))

    def densified(self, sparse: onnx.SparseTensorProto) -> np.ndarray:
        values, positions = self.array(sparse.values), self.array(sparse.indices)
        with _reading(sparse.values):
            dense = np.zeros(tuple(sparse.dims), values.dtype)
            flat = np.ravel_multi_index(tuple(positions.T), dense.shape) if positions.ndim == 2 else positions
            dense.flat[flat] = values
            return dense

    def _mapped(self, tensor: onnx.TensorProto, dtype: str, size: int) -> np.ndarray:
        with _reading(tensor):
            info = external_data_helper.ExternalDataInfo(tensor)
        if info.location not in self._maps:
            # Reading one byte of it has onnx check that the file is inside the model's folder.
            probe = onnx.TensorProto(name=tensor.name, data_location=tensor.data_location)
            for key, value in {"location": info.location, "length": "1"}.items():
                probe.external_data.add(key=key, value=value)
            self.filled_in(probe)
            self._maps[info.location] = files.mapped(Path(self._folder or "", info.location))
        with _reading(tensor):
            data = self._maps[info.location][info.offset or 0 :][: info.length or None]
            if len(data) != size:
                raise Error(f"it needs {size} bytes, but '{info.location}' has {len(data)} for it")
            return data.view(dtype).reshape(tuple(tensor.dims))


def self_contained(source: Any) -> onnx.ModelProto:
    """A copy, with its functions inlined and its initializers' data in it."""
    given, folder = read_model(source)
    model, data = onnx.ModelProto(), ExternalData(folder)
    model.CopyFrom(with_functions_inlined(given))
    for tensor in model.graph.initializer:
        if (whole := data.filled_in(tensor)) is not tensor:
            tensor.CopyFrom(whole)
    return model
