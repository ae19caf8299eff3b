"""relaxvm: compile an ONNX model, save it, load it, run it and profile it."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from relaxvm.errors import Error
from relaxvm.vm.executable import Executable
from relaxvm.vm.file_format import load
from relaxvm.vm.machine import VirtualMachine
from relaxvm.vm.report import Report

if _TYPE_CHECKING:
    from relaxvm.pipeline import compile

__version__ = "0.1.0"
__all__ = ["Error", "Executable", "Report", "VirtualMachine", "compile", "load"]


def __getattr__(name: str) -> object:
    # The compiler is imported on first use, so that running a saved model never pays for it.
    if name == "compile":
        return _import_module("relaxvm.pipeline").compile
    if name in ("ir", "byoc"):
        return _import_module(f"relaxvm.{name}")
    raise AttributeError(f"module 'relaxvm' has no attribute '{name}'")
