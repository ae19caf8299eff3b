"""Static memory planning: kernel results whose live ranges do not overlap share a storage."""

from __future__ import annotations

from dataclasses import dataclass

from relaxvm.ir import dims, ops
from relaxvm.ir.dims import Dim, Symbol
from relaxvm.ir.graph import Region, Value
from relaxvm.ir.types import TensorType


@dataclass(eq=False)
class Slot:
    """A storage. It is allocated just before its first use, so its size may mention no later symbol."""

    size: Dim
    largest: TensorType  # of those that it holds, at typical sizes
    later_symbols: set[Symbol]
    is_shared: bool  # false if its value escapes the region, and so may not be overwritten


def plan_memory(region: Region) -> dict[Value, Slot]:
    """A slot for each kernel result of this region and each view of one, not counting the regions inside it."""
    owner: dict[Value, Value] = {}  # from a view, or an update in place, to the kernel result whose storage it shares
    last_use: dict[Value, int] = {}
    escaping: set[Value] = set()
    whole_of = {part: node.output for node in region.nodes if node.op is ops.ASSEMBLE for part in node.inputs}
    for position, node in enumerate(region.nodes):
        used = [owner[value] for value in node.uses() if value in owner]
        last_use.update(dict.fromkeys(used, position))
        if (updated := ops.updated_input(node)) is not None:
            if node.inputs[updated] in owner:  # otherwise it is a loop's state, whose storage is planned outside
                owner[node.output] = owner[node.inputs[updated]]
        elif node.op in ops.KERNELS:
            owner[node.output] = whole_of.get(node.output, node.output)
            last_use[owner[node.output]] = position
        elif node.op in (ops.RESHAPE, ops.ASSEMBLE) and used:
            owner[node.output] = used[0]
        elif node.outputs and node.op is not ops.ON_HOST:
            escaping.update(used)  # a branch, a loop or a tuple may hand it on under another name
    escaping.update(owner[value] for value in region.results if value in owner)

    dying: dict[int, list[Value]] = {}
    for value, position in last_use.items():
        dying.setdefault(position, []).append(value)
    later_symbols = {symbol for node in region.nodes for symbol in node.defines}
    slots: dict[Value, Slot] = {}
    free: dict[int, list[Slot]] = {}  # by estimated size, in the order in which they were freed
    for position, node in enumerate(region.nodes):
        if node.defines:
            later_symbols = later_symbols.difference(node.defines)
        if node.op in ops.KERNELS and ops.updated_input(node) is None:
            whole = owner[node.output]
            size, is_shared = whole.tensor.nbytes, whole not in escaping
            if whole not in slots:
                reused = _reuse(free, size) if is_shared else None
                slots[whole] = reused or Slot(size, whole.tensor, later_symbols, is_shared)
                if reused and dims.estimate(size) > dims.estimate(reused.largest.nbytes):
                    reused.largest = whole.tensor
            slots[node.output] = slots[whole]
        for slot in (slots[value] for value in dying.get(position, [])):
            if slot.is_shared:
                free.setdefault(dims.estimate(slot.size), []).append(slot)
    return slots | {value: slots[whole] for value, whole in owner.items()}


def _reuse(free: dict[int, list[Slot]], size: Dim) -> Slot | None:
    """Best fit: the slot that must grow least, then the smallest, then the one freed last, which is still in cache."""
    wanted, symbols = dims.estimate(size), dims.symbols_of([size])
    for held in sorted(free, key=lambda held: (max(wanted - held, 0), held)):
        alike = free[held]
        for position in reversed(range(len(alike))):
            if symbols.isdisjoint(alike[position].later_symbols):
                slot = alike.pop(position)
                if not alike:
                    del free[held]
                slot.size = dims.maximum(slot.size, size)
                return slot
    return None
