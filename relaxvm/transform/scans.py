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
            body.results[carried:] = [
                emit(ops.PLACE, ops.unsqueeze(value, 0), axis=0, first=first, size=trips)
                for value in body.results[carried:]
            ]
        body.nodes += nodes
        node.attrs = node.attrs | {"is_placed": True}
        separate_results(body)
