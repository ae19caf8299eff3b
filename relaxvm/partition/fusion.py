"""Operator fusion: groups nodes into kernels.

First each anchor takes the elementwise nodes after it as its epilogue. Then each remaining node
joins the kernel that uses it, if that computes nothing twice and turns no loads into gathers (`reads.py`).
A reshape left over is a view.
"""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field

from relaxvm import dtypes
from relaxvm.errors import Source
from relaxvm.ir import dims, ops
from relaxvm.ir.axes import channels_first
from relaxvm.ir.dims import Dim
from relaxvm.ir.graph import Node, Region, Value, merge_sources
from relaxvm.ir.primitive import Kind
from relaxvm.partition.reads import LANES, Reads

MAX_GROUP_SIZE = 40
_MAX_INDEX_GROWTH = 5  # nodes with `grows_index` in a row; index expressions grow exponentially with them


@dataclass(eq=False)
class _Access:
    """One way of indexing within a kernel. Values that share it are computed once for each of its elements."""

    members: list[Node] = field(default_factory=list)  # of the whole kernel
    rereads: bool = False  # elements are read many times, so only injective nodes are free here
    can_transpose: bool = True  # the kernel reads through a transpose of the last axis at full speed
    is_last: bool = False  # nothing before this node may join
    reads: tuple[Reads, ...] = ()  # known only within a product's operands


def fuse(region: Region, as_released: bool = False) -> None:
    """`as_released` leaves out the cost model, for the kernels that released tuning records are for."""
    for node in region.nodes:
        for inner in node.regions:
            fuse(inner, as_released)
    _Fusion(region, as_released).run()


def _is_inlinable(node: Node) -> bool:
    return node.op.kind in (Kind.ELEMENTWISE, Kind.INJECTIVE)


def _rereads_input(anchor: Node) -> bool:
    """If so, whatever was fused into its loads would be computed again for each overlapping window."""
    return anchor.op.rereads_input is not None and anchor.op.rereads_input(anchor)


def _works_along_lines(members: Sequence[Node]) -> bool:
    return any(node.op in ops.ALONG_AN_AXIS for node in members)


def _is_broadcast_operand(value: Value, product: Node) -> bool:
    """Whether a matmul reads it again for each of a batch. Batches that share one right matrix are just more rows."""
    if product.op is not ops.MATMUL or product.inputs[1].rank == 2:
        return False
    return dims.estimate(dims.product(value.shape[:-2])) < dims.estimate(dims.product(product.output.shape[:-2]))


def _is_seldom_broadcast(value: Value, user: Node) -> bool:
    """Whether it has the shape of the result, unless a dynamic size turns out to be 1, which is unlikely."""
    pairs = zip(value.shape, user.output.shape, strict=False)
    return value.rank == user.output.rank and all(own == full or _is_likely_all_of(own, full) for own, full in pairs)


def _is_likely_all_of(own: Dim, full: Dim) -> bool:
    """So it is if the other size is fixed, or comes from the same symbols, as the halves of a split do."""
    return not isinstance(own, int) and dims.symbols_of([full]) <= dims.symbols_of([own])


def _takes_whole_rows(node: Node) -> bool:
    return node.op.packs_operands or node.op in (*ops.ALONG_AN_AXIS, ops.CHANNELS_FIRST[ops.POOL])


def _needs_division(reshape: Node, readers: Sequence[Node]) -> bool:
    """Whether it merges a last axis into one that no loop can split, as a reader shifts or sums it."""
    old, new = reshape.inputs[0].shape[-1:], reshape.output.shape[-1:]
    if not old or not new or old == new or not dims.at_most(old[0], new[0]):
        return False
    if reshape.inputs[0].producer(ops.BROADCAST) and any(map(_takes_whole_rows, readers)):
        return not isinstance(old[0], int) or (old[0] != 1 and old[0] % LANES != 0)
    return not isinstance(old[0], int) and any(
        node.attrs["pads"][-1] != (0, 0) if node.op is ops.PAD else node.attrs["axis"] == node.output.rank - 1
        for node in readers
        if node.op in (ops.PAD, ops.CONCAT, ops.SLICE) and node.output.rank
    )


def _cuts_broadcast_rows(reshape: Node) -> bool:
    """Whether rows that share an operand's element are cut where the sizes do not show, so each index is divided."""
    old, new, source = reshape.inputs[0].shape[-1:], reshape.output.shape[-1:], reshape.inputs[0].node
    if not (source and old and new) or isinstance(old[0], int) or old[0] % new[0] == 0 or new[0] % old[0] == 0:
        return False
    return any(value.shape[-1:] == (1,) and value.tensor.size != 1 for value in source.inputs)


def _is_hard_to_gather_from(node: Node) -> bool:
    """Each side of a join takes a mask that comes from data, and a tiled dynamic axis a division for each element."""
    is_tiled = node.op is ops.RESHAPE and node.inputs[0].producer(ops.BROADCAST) is not None
    return node.op in (ops.CONCAT, ops.PAD) or (is_tiled and bool(node.output.tensor.symbols))


def _can_store_through(anchor: Node, transpose: Node) -> bool:
    """Any kernel can reorder its output's outer axes. Some, as a dense convolution's, can write channels first."""
    if transpose.op is not ops.TRANSPOSE:
        return False
    is_dense_conv = anchor.op is ops.CONV and not _rereads_input(anchor)
    is_channels_first = transpose.attrs["perm"] == channels_first(anchor.output.rank)
    return not ops.moves_last_axis(transpose) or (
        (is_dense_conv or anchor.op.stores_channels_first) and is_channels_first
    )


class _Fusion:
    def __init__(self, region: Region, as_released: bool) -> None:
        self.region, self.as_released = region, as_released
        self.positions = {node: position for position, node in enumerate(region.nodes)}
        self.users = region.users()
        self.access: dict[Node, _Access] = {}
        self.index_growth: dict[Node | None, int] = {}  # how many such nodes lie between a node and its kernel's result

    def run(self) -> None:
        # Later anchors choose first, so a residual addition goes to the branch that finishes last.
        for node in reversed(self.region.nodes):
            if node.op.kind is Kind.ANCHOR:
                members = self._with_epilogue(node) if node.op.define else [node]
                self.access.update(dict.fromkeys(members, _Access(members, can_transpose=False)))
        for node in reversed(self.region.nodes):
            if _is_inlinable(node) and node not in self.access:
                own = int(node.op.grows_index)
                count = own + max((self.index_growth.get(user, 0) for user in self.users[node.output]), default=0)
                access = self._access_to_join(node) if count <= _MAX_INDEX_GROWTH else None
                self.index_growth[node] = count if access else own
                if access is None and node.op is not ops.RESHAPE:  # a reshape left alone is a view
                    access = _Access()
                if access:
                    access.members.append(node)
                    self.access[node] = access
        kernels = {id(access.members): access.members for access in self.access.values()}
        ordered = (sorted(members, key=self.positions.__getitem__) for members in kernels.values())
        by_root = {members[-1]: (members, self._sources(members)) for members in ordered}
        nodes = [node for node in self.region.nodes if node in by_root or node not in self.access]
        self.region.nodes = [_fused(*by_root[node]) if node in by_root else node for node in nodes]

    def _with_epilogue(self, anchor: Node) -> list[Node]:
        """The longest run of nodes from the anchor of which only the last is used elsewhere."""
        members, best = [anchor], 1
        waiting: list[int] = []  # the positions of the members' users
        while len(members) < MAX_GROUP_SIZE // 2 and members[-1].op not in (ops.TRANSPOSE, ops.PLACE):
            for user in self.users[members[-1].output]:
                position = len(self.positions) if user is None else self.positions[user]
                if position not in waiting:
                    heapq.heappush(waiting, position)
            if not waiting or waiting[0] == len(self.positions):
                break
            node = self.region.nodes[heapq.heappop(waiting)]
            is_elementwise = node.op.kind is Kind.ELEMENTWISE and node.output.shape == anchor.output.shape
            if node in self.access or not (is_elementwise or node.op is ops.PLACE or _can_store_through(anchor, node)):
                break
            members.append(node)
            if not waiting and not self._is_left_to_reader(node):
                best = len(members)
        return members[:best]

    def _is_left_to_reader(self, node: Node) -> bool:
        """A dequantization is fused into its reader, not its writer, so that the tensor between them is 8-bit."""
        is_widening = node.op is ops.DEQUANTIZE and node.inputs[0].dtype in dtypes.BYTES
        return is_widening and all(user and user.op.kind is not Kind.VM for user in self.users[node.output])

    def _access_to_join(self, node: Node) -> _Access | None:
        users = self.users[node.output]
        accesses = [*filter(None, (self._access_through(user, node.output) for user in users if user in self.access))]
        if not users or len(accesses) < len(users) or any(item.members is not accesses[0].members for item in accesses):
            return None
        access = accesses[0]
        if any(other is not access for other in accesses):
            # One kernel reads it in several ways, which is free only if it just moves elements.
            if not node.op.is_strided_view:
                return None
            reads = tuple(each for other in dict.fromkeys(accesses) for each in other.reads)
            access = _Access(access.members, True, all(other.can_transpose for other in accesses), reads=reads)
        if node.op is ops.UNPACK:
            return access  # whatever the group's size: templates read the panels themselves
        if node.op is ops.RESHAPE:
            # Worth its index arithmetic only if it lets the node before it join too.
            source = node.inputs[0].node
            if source not in self.positions or source in self.access or len(self.users[node.inputs[0]]) > 1:
                return None
            if source is None or not _is_inlinable(source):
                return None
        if not self.as_released and self._is_faster_alone(node, access):
            return None
        is_costly = (access.rereads and node.op.kind is Kind.ELEMENTWISE) or (
            ops.moves_last_axis(node) and not access.can_transpose
        )
        return None if is_costly or len(access.members) >= MAX_GROUP_SIZE else access

    def _is_faster_alone(self, node: Node, access: _Access) -> bool:
        if node.op is ops.GATHER_ELEMENTS:  # each element is a gather, best done once and in the order of its positions
            return access.rereads or bool(access.reads) or any(map(ops.moves_last_axis, access.members))
        is_gathered_from = any(user and user.op is ops.GATHER_ELEMENTS for user in self.users[node.output])
        if is_gathered_from and _is_hard_to_gather_from(node):
            return True
        if node.op is ops.PAD and node.attrs["mode"] != "constant" and _works_along_lines(access.members):
            return True  # only a kernel of its own cuts the rows at their borders
        if node.op is ops.RESHAPE and (_needs_division(node, access.members) or _cuts_broadcast_rows(node)):
            return True
        return any(reads.become_gathers(node) for reads in access.reads)

    def _access_through(self, user: Node | None, value: Value) -> _Access | None:
        """How the kernel indexes `value` on behalf of one of its nodes."""
        assert user is not None
        outer = self.access[user]
        if outer.is_last:
            return None
        if user.op.kind is Kind.ELEMENTWISE and value.shape == user.output.shape:
            return outer
        if user.op.kind is Kind.ELEMENTWISE and not outer.reads and _is_seldom_broadcast(value, user):
            return outer
        if user.op.kind is not Kind.ANCHOR:
            repeats = user.op.kind is Kind.ELEMENTWISE or user.op.repeats_elements
            if user.op is ops.BROADCAST and not outer.reads and _is_seldom_broadcast(value, user):
                repeats = False
            if user.op is ops.GATHER and user.inputs[1].tensor.size == 1 and value is user.inputs[0]:
                # It is a slice. Released tuning records are for products' kernels that do not treat it as one.
                repeats = any(member.op.packs_operands for member in outer.members)
            rereads = outer.rereads or repeats or user.inputs.count(value) > 1
            reads = () if repeats else tuple(each.through(user, value) for each in outer.reads)
            return _Access(outer.members, rereads, outer.can_transpose, reads=reads)
        if user.op.reads_sparsely:
            if value is not user.inputs[0]:
                return _Access(outer.members, can_transpose=False)
            if value.producer(ops.TRANSPOSE) and user.op.reads_sparsely(user):  # transposing all of it would cost more
                return _Access(outer.members, is_last=True)
        if _rereads_input(user) and value.producer(ops.DEQUANTIZE):
            return _Access(outer.members, can_transpose=False, is_last=True)
        if _rereads_input(user) and not value.producer(ops.UNPACK):
            return None
        if user.op is ops.ATTENTION and value in user.inputs[3:]:
            return _Access(outer.members, rereads=True, can_transpose=False)
        if not user.op.packs_operands:
            return _Access(outer.members, can_transpose=False)
        return _Access(outer.members, _is_broadcast_operand(value, user), reads=(Reads.of_operand(value.shape),))

    def _sources(self, members: list[Node]) -> tuple[Source, ...]:
        """A kernel that only changes layout or type is attributed to the nearest node after it, or else before it."""
        own = merge_sources(*(node.sources for node in members))
        after = (node.sources[:1] for node in self.users[members[-1].output] if node)
        before = (value.node.sources[-1:] for value in members[0].inputs if value.node)
        return own or next(filter(None, [*after, *before]), ())


def _fused(members: list[Node], sources: tuple[Source, ...]) -> Node:
    """Moves the members into a region of their own. The last one's result stays the value that others use."""
    inside = {node.output for node in members}
    params: dict[Value, Value] = {}

    def take_parameters(node: Node) -> None:
        for position, value in enumerate(node.inputs):
            if unpack := value.producer(ops.UNPACK):
                take_parameters(unpack)  # here, so that packed weights keep their place among the arguments
            elif value not in inside and not (value.data is not None and value.data.size == 1):
                node.inputs[position] = params.setdefault(value, Value(value.type))

    for member in members:
        if member.op is not ops.UNPACK:
            take_parameters(member)
    root = members[-1]
    fused = Node(ops.FUSED, list(params), {}, root.outputs, sources=sources)
    fused.output.node = fused
    root.outputs = [Value(fused.output.type, node=root)]
    fused.regions = [Region(list(params.values()), members, root.outputs)]
    return fused
