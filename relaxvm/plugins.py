"""Finds backends, their runtimes and users' operators: built in, or through another package's entry points."""

from __future__ import annotations

import functools
import importlib
from typing import Any

from relaxvm.errors import Error

BACKENDS, RUNTIMES, OPERATORS = "relaxvm.backends", "relaxvm.runtimes", "relaxvm.operators"
BUILT_IN = ("cudnn", "cublas", "dnnl", "onnxruntime")
PACKED = "packed"  # the runtime that calls users' functions; it is no backend

_MODULE_AND_ATTRIBUTE = {BACKENDS: ("patterns", "BACKEND"), RUNTIMES: ("runtime", "Runtime")}


def installed(group: str) -> dict[str, Any]:
    """Other packages' entry points."""
    from importlib.metadata import entry_points  # slow to import, and seldom needed

    return {point.name: point for point in entry_points(group=group) if point.name not in BUILT_IN}


def version_of(backend: str) -> str:
    """Of the package that adds it."""
    return "" if backend in BUILT_IN else str(getattr(installed(BACKENDS)[backend].dist, "version", ""))


def load(group: str, name: str) -> Any:
    if name in BUILT_IN or (group, name) == (RUNTIMES, PACKED):
        module, attribute = _MODULE_AND_ATTRIBUTE[group]
        return getattr(importlib.import_module(f"relaxvm.contrib_byoc.{name}.{module}"), attribute)
    points = installed(group)
    if name not in points:
        known = ", ".join(map(repr, [*BUILT_IN, *points]))
        raise Error(f"there is no backend named {name!r}; install the package that adds it, or use one of {known}")
    try:
        return points[name].load()
    except Exception as error:  # another package's code may fail in any way
        raise Error(f"cannot load the backend '{name}' from {points[name].value}: {error!r}") from error


@functools.cache
def load_operators() -> list[str]:
    """Imports the modules that register other packages' operators and functions. Returns why any could not be."""
    failures = []
    for point in installed(OPERATORS).values():
        try:
            point.load()
        except Exception as error:  # it matters only to a model that needs that package
            failures.append(f"the operators of '{point.name}' cannot be loaded from {point.value}: {error!r}")
    return failures
