"""The graph IR: values, nodes, regions and functions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from relaxvm.errors import Error, Source
from relaxvm.ir.dims import Dim, Shape, Symbol
from relaxvm.ir.primitive import Kind, Primitive
from relaxvm.ir.types import Signature, TensorType, Type, symbols_in
from relaxvm.state import State

# What Python's operators on values call. `ops` fills this in, since it is itself built on values.
OVERLOADS: dict[str, Callable[..., Value]] = {}


def _operator(name: str, reflected: bool = False) -> Callable[..., Value]:
    def method(*operands: Any) -> Value:
        return OVERLOADS[name](*(reversed(operands) if reflected else operands))

    return method


class Provenance(NamedTuple):
    """Says that a value holds the model's tensor `name`, after these transposes, reshapes, pads and quantizations."""

    name: str
    steps: tuple[tuple[str, Shape], ...] = ()

    def then(self, step: str, sizes: Sequence[Dim]) -> Provenance:
        earlier = self.steps
        if step == "reshape" and earlier and earlier[-1][0] == "reshape":
            earlier = earlier[:-1]  # only the last of two reshapes matters
        return Provenance(self.name, (*earlier, (step, tuple(sizes))))

    def within(self, axis: int, first: Dim) -> Provenance:
        """For a larger value that holds the tensor from index `first` of `axis`. No step can follow."""
        return self.then("within", (axis, first))

    @property
    def is_part(self) -> bool:
        return bool(self.steps) and self.steps[-1][0] == "within"


@dataclass(eq=False, repr=False)
class Value:
    """A parameter, a node's result or a constant. It is identified by identity; `name` is a label."""

    type: Type
    name: str = ""
    node: Node | None = None
    data: np.ndarray | None = None  # a constant's read-only contents
    provenance: tuple[Provenance, ...] = ()

    @property
    def tensor(self) -> TensorType:
        if not isinstance(self.type, TensorType):
            raise Error(f"expected a tensor, but got {self.type}")
        return self.type

    @property
    def dtype(self) -> str:
        return self.tensor.dtype

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def rank(self) -> int:
        return self.tensor.rank

    def producer(self, op: Primitive) -> Node | None:
        """The node that computes this value, if it applies `op`."""
        return self.node if self.node is not None and self.node.op is op else None

    def __repr__(self) -> str:
        return f"Value({self.type})"

    def __bool__(self) -> bool:
        raise Error("a graph value has no truth value while the graph is being built; use ir.if_else or ir.where")

    __array_ufunc__ = None  # makes `array + value` defer to __radd__
    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __lt__, __gt__ = _operator("less"), _operator("less", True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", True)
    __and__, __or__ = _operator("logical_and"), _operator("logical_or")
    __neg__, __abs__, __invert__ = _operator("negative"), _operator("absolute"), _operator("logical_not")
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __pow__, __getitem__ = _operator("power"), _operator("index")
    __iter__ = None  # or Python would iterate with __getitem__, for ever


@dataclass(eq=False, repr=False)
class Node:
    op: Primitive
    inputs: list[Value]
    attrs: dict[str, Any]
    outputs: list[Value] = field(default_factory=list)
    regions: list[Region] = field(default_factory=list)
    defines: tuple[Symbol, ...] = ()  # sizes that are known only once this node has run
    sources: tuple[Source, ...] = ()
    # Of an anchor: the settings that a user or the tuner asked for, and the target's Template that was selected.
    config: dict[str, Any] | None = None
    template: Any = None

    @property
    def output(self) -> Value:
        (value,) = self.outputs
        return value

    @property
    def label(self) -> str:
        return self.op.label(self) if self.op.label else self.op.name

    @property
    def flops(self) -> Dim:
        """A multiply-add counts as two, and any other operation on an element as one."""
        if self.op.flops:
            return self.op.flops(self)
        return 0 if self.op.kind is Kind.INJECTIVE else self.output.tensor.size

    @property
    def data_inputs(self) -> list[Value]:
        """Those that are laid out like the result, as opposed to indices or a fill value."""
        return self.inputs if self.op.kind is Kind.ELEMENTWISE or self.op.is_variadic else self.inputs[:1]

    def uses(self) -> list[Value]:
        """The inputs, then the outer values that the regions capture."""
        if not self.regions:
            return list(self.inputs)
        return [*self.inputs, *(value for region in self.regions for value in region.captures())]

    def symbols(self) -> frozenset[Symbol]:
        """The symbols that must be known before this node can run."""
        own = symbols_in([*self.attrs.values(), *(value.type for value in (*self.inputs, *self.outputs))])
        return own.union(*(region.free_symbols() for region in self.regions)).difference(self.defines)


@dataclass(eq=False, repr=False)
class Region:
    """Nodes in execution order. They may use the values and symbols of the regions around them."""

    params: list[Value]
    nodes: list[Node]
    results: list[Value]
    defines: tuple[Symbol, ...] = ()

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for region in node.regions:
                yield from region.walk()

    def captures(self) -> list[Value]:
        own = {*self.params, *(value for node in self.nodes for value in node.outputs)}
        used = [*(value for node in self.nodes for value in node.uses()), *self.results]
        return [value for value in dict.fromkeys(used) if value not in own]

    def users(self) -> dict[Value, list[Node | None]]:
        """The nodes of this region that use each value. None stands for the region's results."""
        users: dict[Value, list[Node | None]] = defaultdict(list)
        for node in self.nodes:
            for value in dict.fromkeys(node.uses()):
                users[value].append(node)
        for value in self.results:
            users[value].append(None)
        return users

    def free_symbols(self) -> frozenset[Symbol]:
        used = symbols_in([value.type for value in self.results]).union(*(node.symbols() for node in self.nodes))
        return used.difference(self.defines, *(node.defines for node in self.nodes))


@dataclass(eq=False, repr=False)
class Function:
    name: str
    body: Region
    result_names: list[str]
    # For each result that callers get as strings or as dicts: "string" or "map", and its labels.
    result_labels: dict[str, tuple[str, tuple[int | str, ...]]] = field(default_factory=dict)
    # Groups of the parameters' axes that have one size: (parameter, axis, whether a caller may pass a 1 instead).
    broadcast_axes: Sequence[Sequence[tuple[int, int, bool]]] = ()
    state: tuple[State, ...] = ()
    declared_sizes: dict[str, Sequence[str]] = field(default_factory=dict)  # what the model calls its results' axes
    layers: dict[str, str] = field(default_factory=dict)  # of the model's nodes whose own names do not say

    @property
    def signature(self) -> Signature:
        return Signature.of(*([value.tensor for value in part] for part in (self.body.params, self.body.results)))


def total_flops(nodes: Iterable[Node]) -> Dim:
    return sum(node.flops for node in nodes)


def merge_sources(*groups: Sequence[Source]) -> tuple[Source, ...]:
    return tuple(dict.fromkeys(source for group in groups for source in group))
