"""relaxvm: compile an ONNX model, save it, load it, run it and profile it."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from relaxvm.errors import Error, QuantizationWarning, TuningWarning
from relaxvm.vm.executable import Executable, load
from relaxvm.vm.machine import VirtualMachine
from relaxvm.vm.profiling.report import Report

if _TYPE_CHECKING:
    from relaxvm.contrib_byoc.packed.runtime import register_function
    from relaxvm.frontend.user_operators import onnx_op
    from relaxvm.pipeline import compile
    from relaxvm.quantizer.accuracy import accuracy
    from relaxvm.quantizer.quantize import quantize
    from relaxvm.tools.diff.diff import diff
    from relaxvm.tools.explain.explain import explain
    from relaxvm.tools.verify.verify import verify
    from relaxvm.tuner.tune import tune

__version__ = "0.1.0"
__all__ = [
    "Error",
    "Executable",
    "QuantizationWarning",
    "Report",
    "TuningWarning",
    "VirtualMachine",
    "accuracy",
    "compile",
    "diff",
    "explain",
    "load",
    "onnx_op",
    "quantize",
    "register_function",
    "tune",
    "verify",
]
_LAZY_FUNCTIONS = {
    "accuracy": "relaxvm.quantizer.accuracy",
    "compile": "relaxvm.pipeline",
    "diff": "relaxvm.tools.diff.diff",
    "explain": "relaxvm.tools.explain.explain",
    "onnx_op": "relaxvm.frontend.user_operators",
    "quantize": "relaxvm.quantizer.quantize",
    "register_function": "relaxvm.contrib_byoc.packed.runtime",
    "tune": "relaxvm.tuner.tune",
    "verify": "relaxvm.tools.verify.verify",
}


def __getattr__(name: str) -> object:
    # These are imported on first use, so that running a saved model never pays for them.
    if name in _LAZY_FUNCTIONS:
        return getattr(_import_module(_LAZY_FUNCTIONS[name]), name)
    if name in ("ir", "byoc", "onnxruntime", "pytorch", "ray"):
        return _import_module(f"relaxvm.{name}")
    raise AttributeError(f"module 'relaxvm' has no attribute '{name}'")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
