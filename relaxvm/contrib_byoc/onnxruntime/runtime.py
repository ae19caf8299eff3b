"""Runs a small ONNX model in ONNX Runtime, on the CPU."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from relaxvm.errors import Error
from relaxvm.vm.device import Device


def library() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or using relaxvm would send reports to Microsoft
    try:
        import onnxruntime
    except ImportError as error:
        extra = "relaxvm's extra onnxruntime (`pip install '.[onnxruntime]'`)"
        raise Error(f"cannot import onnxruntime ({error}); install {extra}") from None
    return onnxruntime


def open_session(model: bytes, threads: int) -> Any:
    options = library().SessionOptions()
    options.graph_optimization_level = library().GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # its errors come as exceptions too
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # our own kernels run next
    return library().InferenceSession(model, options, providers=["CPUExecutionProvider"])


def run(session: Any, arrays: Sequence[np.ndarray]) -> list[Any]:
    return list(session.run(None, {info.name: array for info, array in zip(session.get_inputs(), arrays, strict=True)}))


class Runtime:
    def __init__(self, device: Device) -> None:
        library()
        self._threads = device.threads
        self._sessions: dict[bytes, Any] = {}

    def evaluate(self, model: bytes, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        if model not in self._sessions:
            self._sessions[model] = open_session(model, self._threads)
        return [np.require(result, requirements=["C", "A"]) for result in run(self._sessions[model], arrays)]
