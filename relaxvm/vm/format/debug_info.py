"""What an executable says about how it was made. Running needs none of it; `explain`, `diff` and `verify` read it."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from relaxvm import dtypes
from relaxvm.errors import Error
from relaxvm.vm.builtins import BUILTINS, PREFIX

# An integer, ["size", n] for a call's nth integer operand, or the name of a function of sizes and then its arguments.
Formula = Any

QUANTIZED = "quantized"  # a reduced precision: the kernel quantizes, dequantizes, or multiplies 8-bit integers


@dataclass
class KernelInfo:
    """Released readers refuse a field that they do not know, so anything new belongs in `DebugInfo` itself."""

    template: str = ""
    config: dict[str, Any] = field(default_factory=dict)
    choice: str = ""  # "default", "tuned", "forced", "generic" or "library"
    flops: Formula = 0
    graph: str = ""
    tir: str = ""
    part: Sequence[Formula] = ()  # the axis, first index and length of what it writes, if that is not all of its output
    saving: float = 1  # the ratio of `flops` to the arithmetic really done, which Winograd makes more than 1

    @property
    def settings(self) -> str:
        return ",".join(f"{name}={value}" for name, value in self.config.items())

    def written_slice(self, output: np.ndarray, numbers: Sequence[int]) -> np.ndarray:
        """The part of `output` that a call with these integer operands writes."""
        if not self.part:
            return output
        axis, first, length = (evaluate(formula, numbers) for formula in self.part)
        index = [slice(None)] * output.ndim
        index[axis] = slice(first, first + length)
        return output[tuple(index)]


@dataclass
class DebugInfo:
    kernels: dict[str, KernelInfo] = field(default_factory=dict)
    # By the position of a call in `main`: the model's tensors that its output holds. Each is a name, and the steps
    # that turn that tensor into the output: ["transpose", axes], or ["reshape" or "pad", formulas for the new shape].
    # A step ["to_uint8" or "to_int8", [the bits of a float32 scale, a zero point]] quantizes it.
    # A last step ["within", [axis, first]] says where it lies in an output that holds more.
    tensors: dict[str, list[Any]] = field(default_factory=dict)
    # By the name of a kernel or an offload: the reduced precisions that it involves, of "float16", "bfloat16" and
    # QUANTIZED.
    precisions: dict[str, list[str]] = field(default_factory=dict)
    # By the name of a kernel: the items of its parallel loop. The number of threads follows its dynamic sizes.
    items: dict[str, Formula] = field(default_factory=dict)
    # By the name of a CPU's kernel: a list of ["for", symbol, start, stop, body], ["let", symbol, value],
    # ["if", what is positive or null, body] and ["run", lanes, active lanes, and how many operations, loads, gathers,
    # gathers at positions from data, and divisions]. Its indices are numbered after the number of threads.
    outlines: dict[str, list[Any]] = field(default_factory=dict)
    # By the name of a kernel: the operations in it that only move elements.
    rearrangements: dict[str, list[str]] = field(default_factory=dict)
    # By the name of one of the model's nodes: its layer, as in "encoder.layer.3", if the model says that apart.
    layers: dict[str, str] = field(default_factory=dict)

    def packed(self) -> bytes:
        return zlib.compress(json.dumps(self, default=vars, check_circular=False).encode())

    @staticmethod
    def unpack(data: bytes) -> DebugInfo:
        """An executable of format version 1 has none."""
        try:
            stored = json.loads(zlib.decompress(data)) if data else {"kernels": {}, "tensors": {}}
            kernels = {}
            for name, fields in stored["kernels"].items():
                fields.setdefault("saving", 4 if fields["template"] == "winograd" else 1)  # version 2: only F(4x4, 3x3)
                kernels[name] = KernelInfo(**fields)
            if "precisions" not in stored:
                stored["precisions"] = {name: _precisions_in_old_text(info.graph) for name, info in kernels.items()}
            later = (stored.get(key, {}) for key in ("items", "outlines", "rearrangements", "layers"))
            return DebugInfo(kernels, stored["tensors"], stored["precisions"], *later)
        except (zlib.error, ValueError, KeyError, TypeError, AttributeError) as error:
            raise Error(f"the executable's debug information is damaged ({error!r:.200})") from None


def _precisions_in_old_text(graph: str) -> list[str]:
    """For files from before `precisions` was stored. Their text is frozen, so the printer is free to change."""
    precisions = [dtype for dtype in dtypes.HALVES if re.search(rf"\b{dtype}\b", graph)]
    if re.search(r"quantize\(|widen=|fill=", graph):
        precisions.append(QUANTIZED)
    return precisions


def evaluate(formula: Formula, numbers: Sequence[int] | Mapping[int, int]) -> int:
    if isinstance(formula, int):
        return formula
    function, *args = formula
    if function == "size":
        return numbers[int(args[0])]
    return int(BUILTINS[f"{PREFIX}dim_{function}"].function(*(evaluate(arg, numbers) for arg in args)))
