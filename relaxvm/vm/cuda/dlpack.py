"""Borrows another library's GPU array through DLPack."""

from __future__ import annotations

import ctypes
import math
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p, py_object
from typing import Any

from relaxvm.errors import Error
from relaxvm.vm.cuda.memory import GpuStorage, Stream
from relaxvm.vm.memory import Tensor

_CUDA, _CUDA_MANAGED = 2, 13
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BOOL = 6

_capsule_name = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (("major", c_uint32), ("minor", c_uint32), ("unused", c_uint64 * 3), ("tensor", _DLTensor))


def is_on_gpu(array: Any) -> bool:
    try:
        return array.__dlpack_device__()[0] in (_CUDA, _CUDA_MANAGED)
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return False  # reading it as an array of the host's will say what is wrong


def borrow(array: Any, stream: Stream) -> Tensor:
    """The array's own memory. Its library makes `stream` wait for whatever is still writing to it."""
    if (ordinal := array.__dlpack_device__()[1]) != stream.gpu.ordinal:
        raise Error(f"it is on cuda{ordinal}, but the VM runs on cuda{stream.gpu.ordinal}")
    try:
        capsule = _export(array, int(stream.handle))
        name = _capsule_name(capsule)
    except (AttributeError, TypeError, ValueError, BufferError, RuntimeError) as error:
        raise Error(str(error)) from None
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        tensor = _DLTensor.from_address(address)
    elif name == b"dltensor_versioned" and _Versioned.from_address(address).major == 1:
        tensor = _Versioned.from_address(address).tensor
    else:
        raise Error("it comes in an unknown version of DLPack")
    stream.keep_until_done(capsule)  # never marked as used, so its own destructor hands the memory back
    shape = tuple(tensor.shape[axis] for axis in range(tensor.ndim))
    if tensor.strides and 0 not in shape and not _is_dense(shape, tensor.strides[: tensor.ndim]):
        raise Error("it is not contiguous; copy it with cupy.ascontiguousarray() or .contiguous()")
    dtype = "bool" if tensor.code == _BOOL else f"{_KINDS.get(tensor.code, 'unknown')}{tensor.bits}"
    storage = GpuStorage(stream, tensor.data + tensor.byte_offset, math.prod(shape) * tensor.bits // 8, capsule)
    return Tensor(storage, dtype if tensor.lanes == 1 else f"{dtype}x{tensor.lanes}", shape)


def _export(array: Any, stream: int) -> Any:
    try:
        return array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # a library from before DLPack 1
        return array.__dlpack__(stream=stream)


def _is_dense(shape: tuple[int, ...], strides: list[int]) -> bool:
    return all(size == 1 or strides[axis] == math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape))
