"""Undoes the transposes around anchors that a CPU computes just as fast without them.

The importer makes pools and convolutions channels-last, and moves a softmax's axis last. After the layout pass, such
nodes and the elementwise ones near them form an island, with transposes on its shores. An island with no dense
convolution is given the layout that its data arrives in, if less is then transposed.

Nodes are changed in place, since configs have been set on them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from relaxvm.ir import dims, ops, provenance
from relaxvm.ir.axes import channels_first, inverse, permuted
from relaxvm.ir.builder import attributed_to, collecting
from relaxvm.ir.dims import Shape
from relaxvm.ir.graph import Node, Region, Value
from relaxvm.ir.primitive import Kind
from relaxvm.ir.types import TensorType
from relaxvm.transform.cleanup import remove_dead_code

Users = Mapping[Value, Sequence[Node | None]]


def restore_layout(region: Region, planar_template: Callable[[Node], Any]) -> None:
    """`planar_template` gives the template that computes a pool or a convolution channels-first, if there is one."""
    for node in region.nodes:
        for inner in node.regions:
            restore_layout(inner, planar_template)
    users, own, seen = region.users(), set(region.nodes), set[Node]()
    for node in list(region.nodes):
        if node.op in (*ops.ALONG_AN_AXIS, *ops.CHANNELS_FIRST) and node not in seen:
            island = _Island(node, users, own, planar_template)
            seen.update(island.members)
            if perm := island.better_order():
                island.transpose(region, perm)
                users, own = region.users(), set(region.nodes)
    remove_dead_code(region)


class _Island:
    def __init__(self, anchor: Node, users: Users, own: set[Node], planar_template: Callable[[Node], Any]) -> None:
        self.users, self.planar_template, self.rank = users, planar_template, anchor.output.rank
        self.members: dict[Node, None] = {}
        pending = [anchor]
        while pending:
            node = pending.pop()
            if node in own and node not in self.members and self._can_join(node):
                self.members[node] = None
                pending += [value.node for value in node.data_inputs if value.node and value.rank == self.rank]
                pending += [user for user in users[node.output] if user and node.output in user.data_inputs]
        operands = (value for node in self.members for value in node.data_inputs)
        self.entries = dict.fromkeys(value for value in operands if value.node not in self.members and value.rank)
        self.exits = [(node.output, user) for node in self.members for user in self._outer_users(node.output)]

    def _can_join(self, node: Node) -> bool:
        if node.op in ops.CHANNELS_FIRST:
            return self.planar_template(node) is not None
        if node.op.permute_attrs or node.op in ops.ALONG_AN_AXIS:
            return node.output.rank == node.inputs[0].rank == self.rank
        return node.op.kind is Kind.ELEMENTWISE and node.output.rank == self.rank

    def _outer_users(self, value: Value) -> list[Node | None]:
        return [user for user in self.users[value] if user not in self.members or value not in user.data_inputs]

    def better_order(self) -> tuple[int, ...] | None:
        """The permutation of the island's values that undoes the transposes before it, if that pays off."""
        shores = [*((value, value.node) for value in self.entries), *self.exits]
        transposes = [node for _, node in shores if node and node.op is ops.TRANSPOSE]
        if any(node and _minds_layout(node, value) for value, node in shores):
            return None
        windows = [node for node in self.members if node.op in ops.CHANNELS_FIRST]
        if any(not isinstance(node.output.shape[-1], int) for node in windows):
            return channels_first(self.rank)  # there may be too few channels to fill a vector
        if not transposes:
            return None
        first = transposes[0]
        perm = first.attrs["perm"] if first.inputs[0].node in self.members else inverse(first.attrs["perm"])
        if len(perm) != self.rank or (windows and perm != channels_first(self.rank)):
            return None
        return perm if self._moved(perm) < self._moved(tuple(range(self.rank))) else None

    def _moved(self, perm: Sequence[int]) -> int:
        """How many elements would be transposed on the shores, and by the kernels of running sums along rows."""
        sums = (node for node in self.members if node.op is ops.CUMSUM)
        along_rows = (node for node in sums if perm[-1] == node.attrs.get("axis", self.rank - 1))
        total = sum(dims.estimate(node.output.tensor.size) for node in along_rows)
        for value in self.entries:
            if value.data is None and value.rank == self.rank:
                total += _cost(*_source(value, perm))
                is_shared = value.producer(ops.TRANSPOSE) and self._outer_users(value)
                total += _cost(*_source(value, range(self.rank))) if is_shared and perm != tuple(sorted(perm)) else 0
        for value, user in self.exits:
            total += _cost(permuted(value.shape, perm), _back(perm, user))
        return total

    def transpose(self, region: Region, perm: Sequence[int]) -> None:
        entered: dict[Value, Value] = {}
        outside: dict[Value, Value] = {}  # what takes the place of a value, in its old layout
        nodes, region.nodes = region.nodes, []
        for node in nodes:
            with collecting() as before, attributed_to(*node.sources):
                is_kept = self._reconnect(node, perm, entered, outside)
            with collecting() as after, attributed_to(*node.sources):
                if node in self.members:
                    self._permute(node, perm)
                    outside[node.output] = _transposed(node.output, inverse(perm))
            region.nodes += [*before, node, *after] if is_kept else before
        region.results = [outside.get(value, value) for value in region.results]

    def _entered(self, value: Value, perm: Sequence[int]) -> Value:
        value = ops.unsqueeze(value, range(self.rank - value.rank))
        if transpose := value.producer(ops.TRANSPOSE):
            return _transposed(transpose.inputs[0], permuted(transpose.attrs["perm"], perm))
        return _transposed(value, perm)

    def _reconnect(
        self, node: Node, perm: Sequence[int], entered: dict[Value, Value], outside: dict[Value, Value]
    ) -> bool:
        """Gives a node its new inputs. Returns whether it is still needed."""
        if node.op is ops.TRANSPOSE and node.inputs[0].node in self.members:
            outside[node.output] = _transposed(node.inputs[0], _back(perm, node))
            provenance.add(outside[node.output], node.output.provenance)
            return False
        data = node.data_inputs if node in self.members else []
        for value in data:
            if value in self.entries and value not in entered:
                entered[value] = self._entered(outside.get(value, value), perm)
        others = [outside.get(value, value) for value in node.inputs[len(data) :]]
        node.inputs = [*(entered.get(value, value) for value in data), *others]
        for inner in node.regions:
            _replace_uses(inner, outside)
        return True

    def _permute(self, node: Node, perm: Sequence[int]) -> None:
        if node.op in ops.CHANNELS_FIRST:
            node.op, node.template = ops.CHANNELS_FIRST[node.op], self.planar_template(node)
        elif node.op in ops.ALONG_AN_AXIS:
            node.attrs = node.attrs | {"axis": inverse(perm)[node.attrs.get("axis", self.rank - 1)]}
        elif node.op.permute_attrs:
            node.attrs = node.attrs | node.op.permute_attrs(inverse(perm), **node.attrs)
        value = node.output
        value.type = TensorType(value.dtype, permuted(value.shape, perm))
        value.provenance = tuple(origin.then("transpose", perm) for origin in value.provenance)


def _minds_layout(node: Node, value: Value) -> bool:
    """A product does not mind that of a vector, such as what is left after a reduction."""
    return node.op in ops.CHANNELS_FIRST or (node.op is ops.MATMUL and 1 not in value.shape[-2:])


def _replace_uses(region: Region, replacements: Mapping[Value, Value]) -> None:
    region.results = [replacements.get(value, value) for value in region.results]
    for node in region.nodes:
        node.inputs = [replacements.get(value, value) for value in node.inputs]
        for inner in node.regions:
            _replace_uses(inner, replacements)


def _source(value: Value, perm: Sequence[int]) -> tuple[Shape, Sequence[int]]:
    """The shape of what an entry is made from, and how that is to be permuted."""
    if transpose := value.producer(ops.TRANSPOSE):
        return transpose.inputs[0].shape, permuted(transpose.attrs["perm"], perm)
    return value.shape, perm


def _back(perm: Sequence[int], user: Node | None) -> Sequence[int]:
    """How a value of the island is to be permuted for a user outside."""
    is_transpose = user is not None and user.op is ops.TRANSPOSE
    return permuted(inverse(perm), user.attrs["perm"]) if user and is_transpose else inverse(perm)


def _moves_elements(shape: Shape, perm: Sequence[int]) -> bool:
    moved = [axis for axis in perm if shape[axis] != 1]
    return moved != sorted(moved)


def _cost(shape: Shape, perm: Sequence[int]) -> int:
    return dims.estimate(dims.product(shape)) if _moves_elements(shape, perm) else 0


def _transposed(x: Value, perm: Sequence[int]) -> Value:
    return ops.transpose(x, perm) if _moves_elements(x.shape, perm) else ops.reshape(x, permuted(x.shape, perm))
