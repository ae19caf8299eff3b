"""Element types. A dtype is its NumPy name."""

import numpy as np

from relaxvm.errors import Error

FLOATS = ("float16", "float32", "float64")
SIGNED = ("int8", "int16", "int32", "int64")
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
INTEGERS = SIGNED + UNSIGNED
BYTES = ("int8", "uint8")
NUMBERS = FLOATS + INTEGERS
ALL = (*NUMBERS, "bool")

ITEM_SIZE = {name: np.dtype(name).itemsize for name in ALL}


def check(dtype: object) -> str:
    """The name of a supported dtype, given in any form that NumPy understands."""
    try:
        name = np.dtype(dtype).name  # type: ignore[call-overload]
    except TypeError:
        name = str(dtype)
    if name not in ALL:
        raise Error(f"the element type {name} is not supported; use one of {', '.join(ALL)}")
    return str(name)


def compute_type(dtype: str) -> str:
    """The type in which kernels do arithmetic on elements stored as `dtype`."""
    return "float32" if dtype == "float16" else dtype


def limits(dtype: str) -> tuple[float, float]:
    """The least and the greatest value, infinities included."""
    if dtype in FLOATS:
        return -np.inf, np.inf
    if dtype == "bool":
        return False, True
    info = np.iinfo(dtype)
    return info.min, info.max
