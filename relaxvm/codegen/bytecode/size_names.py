"""Sizes as a signature and the memory plan show them: for people to read, in the model's own names."""

from __future__ import annotations

from relaxvm import dtypes
from relaxvm.codegen.bytecode.memory_plan import Slot
from relaxvm.ir import dims
from relaxvm.ir.dims import Dim, Symbol
from relaxvm.ir.graph import Function
from relaxvm.ir.types import TensorType

_LONGEST = 32  # characters
# What these come to for sizes that are neither empty nor broadcast.
_USUAL_CASE = {
    "max": lambda a, b: b if a in (0, 1) else dims.maximum(a, b),
    "broadcast": lambda *sizes: min(sizes, key=lambda size: len(str(size))),
    "pooled": lambda slack, stride: slack // stride + 1,
}


class SizeNames:
    """A size whose formula is long goes by the first axis that has it, such as `boxes_0`."""

    def __init__(self, function: Function) -> None:
        body = function.body
        self._inputs, self._names = frozenset(body.defines), dict[Dim, str]()
        inner = (value for node in body.walk() for value in node.outputs)
        tensors = [(origin.name, value) for value in inner for origin in value.provenance if not origin.steps]
        for name, value in [*zip(function.result_names, body.results, strict=True), *tensors]:
            declared = function.declared_sizes.get(name, ())
            for axis, size in enumerate(value.shape if isinstance(value.type, TensorType) else ()):
                given = declared[axis] if axis < len(declared) else ""
                is_taken = given in self._names.values() or any(given == symbol.name for symbol in self._inputs)
                self._names.setdefault(size, given if given and not is_taken else f"{name}_{axis}")

    def axis(self, size: Dim) -> int | str:
        """A formula here is exact, and mentions only the inputs' sizes."""
        if isinstance(size, int):
            return size
        is_plain = size.symbols <= self._inputs and (isinstance(size, Symbol) or len(str(size)) <= _LONGEST)
        return str(size) if is_plain else self._names.get(size) or self._roughly(size)

    def storage(self, slot: Slot) -> int | str:
        """In bytes. If that is dynamic, it is the size of the largest tensor that the storage holds."""
        if isinstance(slot.size, int):
            return slot.size
        shape = slot.largest.shape
        texts = [str(self.axis(size)) for size in shape if not isinstance(size, int)]
        factor = dims.product(size for size in shape if isinstance(size, int)) * dtypes.ITEM_SIZE[slot.largest.dtype]
        return "*".join([*(f"({text})" if " " in text else text for text in texts), str(factor)])

    def _roughly(self, size: Dim) -> str:
        text = str(dims.rebuilt(size, _USUAL_CASE))
        return text if len(text) <= 2 * _LONGEST else "?"
