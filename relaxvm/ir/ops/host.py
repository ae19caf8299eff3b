"""What no kernel computes: the VM's builtins for random numbers, sequences and optionals, and users' functions."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from relaxvm import dtypes, plugins
from relaxvm.errors import Error
from relaxvm.ir.builder import as_dim, as_value, emit_node, emit_once
from relaxvm.ir.dims import Dim
from relaxvm.ir.graph import Value
from relaxvm.ir.ops.calls import FOREIGN, Promise, promised
from relaxvm.ir.primitive import Kind, Primitive
from relaxvm.ir.types import Container, TensorType

# Each calls the builtin `name` with its inputs and then its `options`, which may be sizes and shapes.
ON_HOST = Primitive("on_host", Kind.VM, promised)  # its results are new tensors
RANDOM = Primitive("random", Kind.VM, promised)  # likewise, but CSE must not merge two
CONTAINER = Primitive("container", Kind.VM, promised)  # its result may hold its inputs


def on_host(name: str, inputs: Sequence[Value], results: Sequence[Promise], *options: Any) -> list[Value]:
    return emit_once(ON_HOST, inputs, name=name, results=tuple(results), options=options).outputs


def on_container(name: str, inputs: Sequence[Value], result: Promise | Container) -> Value:
    return emit_node(CONTAINER, inputs, name=name, results=(result,), options=()).output


def call_packed(name: str, *args: Any, dtype: Any, shape: Sequence[Dim | None]) -> Value:
    """Calls the function that is registered as `name` when the model runs. It chooses any size that is None."""
    if not isinstance(name, str) or not name:
        raise Error(f"call_packed takes a function's name first, not {name!r}")
    if not isinstance(shape, tuple | list):
        raise Error(f"a shape must be a tuple of sizes, not {shape!r}")
    inputs = [*map(as_value, args)]
    if others := [value.type for value in inputs if not isinstance(value.type, TensorType)]:
        raise Error(f"call_packed passes only tensors, not {others[0]}")
    result = dtypes.check(dtype), tuple(None if size is None else as_dim(size) for size in shape)
    label = re.sub(r"[^A-Za-z0-9]+", "_", name)
    return emit_node(FOREIGN, inputs, backend=plugins.PACKED, spec=name, name=label, results=(result,)).output
