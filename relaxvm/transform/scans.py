"""Has a scan's kernels write its results in place: the state into two storages in turn, and the rest into stacks."""

from __future__ import annotations

from relaxvm.ir import dims, ops
from relaxvm.ir.builder import attributed_to, collecting, emit
from relaxvm.ir.graph import Region
from relaxvm.transform.cleanup import separate_results


def place_scan_results(region: Region) -> None:
    for node in [node for node in region.walk() if node.op is ops.SCAN]:
        (body,), trips, carried = node.regions, node.attrs["trips"], len(node.inputs)
        first = dims.minimum(body.defines[0], trips - 1)
        with collecting() as nodes, attributed_to(*node.sources):
            for position, value in enumerate(body.results[carried:], carried):
                body.results[position] = placed = emit(
                    ops.PLACE, ops.unsqueeze(value, 0), axis=0, first=first, size=trips
                )
                whole = (origin.then("reshape", (1, *value.shape)) for origin in value.provenance if not origin.is_part)
                placed.provenance = tuple(origin.within(0, first) for origin in whole)
        body.nodes += nodes
        node.attrs = node.attrs | {"is_placed": True}
        separate_results(body)
