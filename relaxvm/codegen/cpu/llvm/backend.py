"""Runs LLVM's backend so that several threads can do so at once.

llvmlite holds one lock around all calls, to protect LLVM's global context. Here each module has its own context, and
each thread its own target machine, which LLVM allows. So the one long call is made without that lock.
"""

from __future__ import annotations

import ctypes
from functools import cache
from typing import Any

from llvmlite.binding import ffi


def emit_object(machine: Any, module: Any) -> bytes:
    """What `machine.emit_object(module)` returns. No other thread may be using either."""
    if (functions := _unlocked_functions()) is None:
        return bytes(machine.emit_object(module))
    emit, start, size, dispose = functions
    error = ffi.OutputString(owned=False)  # freeing it would wait for the lock
    if not (buffer := emit(machine, module, 1, error)):
        raise RuntimeError(str(error))
    try:
        return ctypes.string_at(start(buffer), size(buffer))
    finally:
        dispose(buffer)


@cache
def _unlocked_functions() -> list[Any] | None:
    """Only the first releases the GIL. Getting it back takes milliseconds while another thread runs Python."""
    names = "TargetMachineEmitToMemory", "GetBufferStart", "GetBufferSize", "DisposeMemoryBuffer"
    functions: list[Any] = []
    try:
        for name in names:
            library = (ctypes.PyDLL if functions else ctypes.CDLL)(ffi.lib._name)
            function, locked = (getattr(owner, f"LLVMPY_{name}") for owner in (library, ffi.lib))
            function.argtypes, function.restype = locked.argtypes, locked.restype
            functions.append(function)
    except (AttributeError, OSError):  # a later llvmlite may be laid out differently
        return None
    return functions if len(functions[0].argtypes) == 4 else None
