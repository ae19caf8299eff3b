"""Pairs the calls of two profiles, whatever their kernels are called and however their nodes were fused."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from relaxvm.vm.profiling import metrics
from relaxvm.vm.profiling.metrics import Row


class Pairing(NamedTuple):
    """The positions of some calls on each side, which together do the same work."""

    before: list[int]
    after: list[int]
    is_matched: bool = True  # or they are merely what was left


class _Item(NamedTuple):
    side: int  # 0 for before, 1 for after
    position: int


def pair_calls(before: Sequence[Row], after: Sequence[Row]) -> list[Pairing]:
    """Pairs calls by their source nodes, and the rest by name. Whatever is still unpaired forms one last pairing."""
    calls = {
        _Item(side, position): call for side, rows in enumerate((before, after)) for position, call in enumerate(rows)
    }
    pairings = []
    unpaired = list(calls)
    for keys_of in (_nodes, _name):
        components = _connected_components({item: keys_of(calls[item]) for item in unpaired})
        unpaired = []
        for component in components:
            pairing = _as_pairing(component)
            if pairing.before and pairing.after:
                pairings += _split(pairing, before, after)
            else:
                unpaired += component
    if unpaired:
        pairings.append(_as_pairing(unpaired)._replace(is_matched=False))
    return pairings


def _nodes(call: Row) -> Sequence[Hashable]:
    """A builtin's nodes are left out, since a view would tie its neighbours together."""
    return [] if metrics.is_builtin(call) else metrics.nodes_of(call)


def _name(call: Row) -> Sequence[Hashable]:
    return [call.get(metrics.NAME)]


def _as_pairing(items: Sequence[_Item]) -> Pairing:
    before = sorted(item.position for item in items if item.side == 0)
    after = sorted(item.position for item in items if item.side == 1)
    return Pairing(before, after)


def _connected_components(keys: Mapping[_Item, Sequence[Hashable]]) -> list[list[_Item]]:
    """Groups the items that share a key, directly or through others."""
    holders = defaultdict(list)
    for item, item_keys in keys.items():
        for key in item_keys:
            holders[key].append(item)
    components = []
    seen = set()
    for first in keys:
        if first in seen:
            continue
        seen.add(first)
        component = [first]
        for item in component:  # a breadth-first search: the list grows as it is walked
            neighbours = {other for key in keys[item] for other in holders.pop(key, ())} - seen
            seen |= neighbours
            component += neighbours
        components.append(sorted(component))
    return components


def _split(pairing: Pairing, before: Sequence[Row], after: Sequence[Row]) -> list[Pairing]:
    """If both sides made the same kernels of the same nodes, each kernel is compared on its own."""
    old, new = _by_kernel(before, pairing.before), _by_kernel(after, pairing.after)
    has_nodes = bool(_nodes(before[pairing.before[0]]))
    if has_nodes and [nodes for nodes, _ in old] == [nodes for nodes, _ in new]:
        return [Pairing(*pair) for pair in zip(old.values(), new.values(), strict=True)]
    return [pairing]


def _by_kernel(calls: Sequence[Row], positions: Sequence[int]) -> dict[tuple[Hashable, Hashable], list[int]]:
    """Groups positions by their calls' nodes and name."""
    groups: dict[tuple[Hashable, Hashable], list[int]] = defaultdict(list)
    for position in positions:
        groups[calls[position].get(metrics.NODES), calls[position].get(metrics.NAME)].append(position)
    return groups
