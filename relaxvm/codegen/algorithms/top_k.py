"""The positions of the best few elements of each row, in order."""

from __future__ import annotations

from functools import partial, reduce

from relaxvm import dtypes
from relaxvm.codegen.algorithms.heap import Heap
from relaxvm.codegen.algorithms.merge_sort import MergeSort
from relaxvm.codegen.algorithms.ranking import Ranking, candidates, entry_of, key_of, position_of
from relaxvm.codegen.kernels.template import Template
from relaxvm.codegen.kernels.workload import Workload
from relaxvm.codegen.tir.builder import StatementBuilder
from relaxvm.codegen.tir.nodes import Lane, Load, Var
from relaxvm.ir import dims, ops, scalar
from relaxvm.ir.dims import Dim, Symbol
from relaxvm.ir.opcodes import Opcode
from relaxvm.ir.scalar import Const, index_value

_MOST_INSERTED = 16  # insertion costs a step for each element and each place
_SHORT_ROW = 128  # in a longer one, few enough elements pass the threshold to pay for finding it
_STEPS_OF_A_SELECTION = 64  # of insertion, which take as long as selecting from even the shortest row
_STEPS_PER_ITEM = 128  # of insertion: enough to hide the cost of locating the item
_CHUNK = 1 << 16  # elements, after which the candidates may be cut back to the best; it bounds the scratch
_GROUP_DEPTH = 4  # vectors that are combined in a register, before their minimum is updated in memory


class _Rows:
    def __init__(self, k: StatementBuilder, workload: Workload) -> None:
        assert workload.anchor is not None
        self._k, self._output, self._largest = k, workload.output, workload.anchor.attrs["largest"]
        self._x = workload.operand(workload.anchor.inputs[0])
        outer, self.length, self.stride = self._x.shape
        self.rows, self.count = outer * self.stride, workload.result.shape[1]
        self.key_type = ops.key_type(self._x.dtype)
        self.cycles = self.rows * (self.length + 50 * self.count)

    def ranking(self, outer: Dim, inner: Dim) -> Ranking:
        return Ranking(self._k, lambda at: self._x[outer, at, inner], self._largest)

    def result(self, outer: Dim, place: Dim, inner: Dim) -> Load:
        return self._output[(outer * self.count + place) * self.stride + inner]


def by_heap(k: StatementBuilder, workload: Workload) -> None:
    """Needs no scratch: the result is a heap of the best so far, with the worst of them at its root."""
    rows = _Rows(k, workload)
    with k.each_item([rows.rows // rows.stride, rows.stride], rows.cycles) as (outer, inner):
        ranking = rows.ranking(outer, inner)
        heap = Heap(k, lambda at: rows.result(outer, at, inner), lambda a, b: ranking.precedes(b, a))
        for at in k.range("i", rows.count):
            k.assign(heap.slot(at), ranking.word(at))
        heap.build(rows.count)
        for at in k.range("i", rows.length, start=rows.count):
            word = k.var("word", ranking.word(at))
            with k.if_(ranking.precedes(word, heap.slot(0))):
                heap.sift_down(word, 0, rows.count)
        heap.sort(rows.count)
        for at in k.range("i", rows.count):
            k.assign(heap.slot(at), ranking.position(heap.slot(at)))


def by_threshold(k: StatementBuilder, workload: Workload) -> None:
    """Sorts the elements that pass a threshold. For a few of short or strided rows, inserts with a row in each lane."""
    rows, outer_size = _Rows(k, workload), workload.result.shape[0]
    lanes, is_strided = k.lanes(rows.key_type), rows.stride != 1
    across = rows.stride if is_strided else outer_size  # the axis along which neighbouring rows are taken together
    is_brief = dims.is_less(rows.length * rows.count, _STEPS_OF_A_SELECTION * across) if is_strided else 0
    inserts = dims.is_less(rows.count, _MOST_INSERTED + 1) * dims.maximum(dims.is_less(lanes // 4, across), is_brief)
    if not is_strided:
        inserts *= dims.is_less(rows.length, _SHORT_ROW + 1)
    batch = lanes * dims.clamp(_STEPS_PER_ITEM // dims.maximum(rows.length, 1), 1, _STEPS_PER_ITEM)
    together = dims.maximum(inserts * batch, 1)
    with k.each_item([outer_size if is_strided else 1, dims.ceildiv(across, together)], rows.cycles) as (outer, block):
        with k.if_positive(inserts):
            for offset, lane in k.sweep(k.let("rows", dims.clamp(across - block * batch, 0, batch)), rows.key_type):
                row = block * batch + offset
                _insert(k, rows, *((outer, row) if is_strided else (row, 0)), lane)
        with k.if_positive(1 - inserts):
            if isinstance(rows.stride, Symbol):  # it may turn out to be short, which needs no gathers
                shortest = range(1, max(lanes // 4, 1) + 1)
                for stride in shortest:
                    with k.if_(scalar.equal(index_value(rows.stride), stride)):
                        _select(k, _Rows(k, workload.assuming({rows.stride: stride})), outer, block)
                with k.if_positive(rows.stride - shortest[-1]):
                    _select(k, rows, outer, block)
            else:
                _select(k, rows, *((outer, block) if is_strided else (block, 0)))


def _insert(k: StatementBuilder, rows: _Rows, outer: Dim, inner: Dim, lane: Lane | None) -> None:
    """An insertion sort that keeps only the first few places."""
    assert lane is not None
    ranking, size = rows.ranking(outer, inner), _MOST_INSERTED * lane.width
    keys, positions = (k.scratch(f"best_{name}", rows.key_type, size) for name in ("keys", "positions"))
    whole = Lane(lane.width)  # the scratch has room for inactive lanes, which spares their masks
    for at in k.range("i", rows.length):
        key = k.var("key", k.var("loaded", ranking.key(at), lane), whole)
        carried = [k.var("carried", value, whole) for value in (key, index_value(at, rows.key_type))]
        for place in k.range("place", dims.minimum(at, rows.count)):
            slots = keys[place * lane.width + whole], positions[place * lane.width + whole]
            is_better = k.var("is_better", key < slots[0], whole)
            for slot, moving in zip(slots, carried, strict=True):
                old = k.var("old", slot, whole)
                k.assign(slot, scalar.where(is_better, moving, old))
                k.assign(moving, scalar.where(is_better, old, moving))
        with k.if_positive(rows.count - at):
            for buffer, moving in zip((keys, positions), carried, strict=True):
                k.assign(buffer[at * lane.width + whole], moving)
    for place in k.range("place", rows.count):
        k.assign(rows.result(outer, place, inner), positions[place * lane.width + lane])


def _select(k: StatementBuilder, rows: _Rows, outer: Dim, inner: Dim) -> None:
    ranking, chunk_size = rows.ranking(outer, inner), _CHUNK + 4 * rows.count
    entries = MergeSort(k, rows.key_type, dims.minimum(rows.length, chunk_size + 2 * rows.count))
    threshold, found = _threshold(k, rows, ranking, entries), k.var("found", index_value(0))

    def passes(at: Dim) -> scalar.Expr:
        """Once there are enough, a later element that only ties with the threshold cannot be among the best."""
        key = ranking.key(at)
        return (key < threshold) | scalar.equal(key, threshold) & (found < index_value(rows.count))

    for chunk in k.range("chunk", dims.ceildiv(rows.length, chunk_size)):
        start, end = chunk * chunk_size, k.let("end", dims.minimum((chunk + 1) * chunk_size, rows.length))
        for at in candidates(k, start, end, rows.key_type, passes):
            entries[k.index("free", found)] = entry_of(ranking.key(at), at)
            k.assign(found, found + scalar.cast(passes(at), "int64"))
        with k.if_((index_value(2 * rows.count) < found) | scalar.equal(index_value(end), index_value(rows.length))):
            first = entries.sort(k.index("count", found), rows.count)
            for place, _ in k.sweep(rows.count, "int64"):
                entries[place] = entries[first + place]
            k.assign(found, index_value(rows.count))
            k.assign(threshold, key_of(entries[rows.count - 1]))
    for place in k.range("place", rows.count):
        k.assign(rows.result(outer, place, inner), position_of(entries[place]))


def _threshold(k: StatementBuilder, rows: _Rows, ranking: Ranking, entries: MergeSort) -> Var:
    """A key that at least `count` elements reach: the count-th best among the bests of twice as many groups.

    The groups are interleaved, so that sorted rows too have few elements beyond it.
    """
    lanes, greatest = k.lanes(rows.key_type), Const(rows.key_type, dtypes.limits(rows.key_type)[1])
    threshold, lane = k.var("threshold", greatest), Lane(lanes)
    vectors = dims.maximum(dims.ceildiv(2 * rows.count, lanes), 1)
    groups = vectors * lanes
    with k.if_positive(rows.length - 2 * groups + 1):
        minima = k.scratch("minima", rows.key_type, groups)
        for vector in k.range("v", vectors):
            k.assign(minima[vector * lanes + lane], greatest)
        is_long = dims.is_less(4 * _GROUP_DEPTH * groups, rows.length)
        for depth, applies in ((_GROUP_DEPTH, is_long), (1, 1 - is_long)):
            with k.if_positive(applies):
                for turn, vector in k.grid("v", [rows.length // (groups * depth), vectors]):
                    first, least = (turn * vectors + vector) * depth, minima[vector * lanes + lane]
                    keys = [ranking.key((first + step) * lanes + lane) for step in range(depth)]
                    k.assign(least, reduce(partial(scalar.apply, Opcode.MINIMUM), [*keys, least]))
        for group in k.range("group", groups):
            entries[group] = entry_of(minima[group], group)
        k.assign(threshold, key_of(entries[entries.sort(groups, rows.count) + rows.count - 1]))
    return threshold


BY_THRESHOLD = Template("top_k", by_threshold, (ops.TOP_POSITIONS,))
BY_HEAP = Template("top_k", by_heap, (ops.TOP_POSITIONS,))
