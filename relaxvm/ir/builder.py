"""Builds regions. Each node is typed as it is added, and folded at once where that is cheap."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from relaxvm import dtypes, limits
from relaxvm.errors import Error, Source, format_shape, refusing_deep_recursion
from relaxvm.ir import dims, scalar
from relaxvm.ir.dims import Dim, Shape, Symbol, Symbolic
from relaxvm.ir.graph import Function, Node, Region, Value, merge_sources
from relaxvm.ir.primitive import Condition, Kind, Primitive, Site, Typing
from relaxvm.ir.types import Container, TensorType, Type, symbols_in

MAX_SHAPE_TENSOR_SIZE = 64  # larger integer tensors are data, not shapes
_SMALL_CONSTANT_SIZE = 1 << 16


@dataclass
class _Scope:
    nodes: list[Node] = field(default_factory=list)
    sources: tuple[Source, ...] = ()
    shared: dict[Hashable, Node] = field(default_factory=dict)  # what `emit_once` has made so far, here or further out
    room: float = math.inf  # how many more nodes may be emitted


_active_scope: ContextVar[_Scope] = ContextVar("scope")
# While a function of indices is traced, the shape that they span.
formula_shape: ContextVar[Shape | None] = ContextVar("formula_shape", default=None)


def _scope() -> _Scope:
    try:
        return _active_scope.get()
    except LookupError:
        raise Error("operators can be used only inside a function decorated with Module.function") from None


@contextmanager
def collecting() -> Iterator[list[Node]]:
    """Gathers the nodes that are emitted inside the block."""
    outer = _active_scope.get(_Scope())
    scope = _Scope([], outer.sources, outer.shared)
    token = _active_scope.set(scope)
    try:
        yield scope.nodes
    finally:
        _active_scope.reset(token)


class Draft:
    """Nodes that are built a few at a time, and added to a region later or never."""

    def __init__(self) -> None:
        outer = _active_scope.get(_Scope())
        self._scope = _Scope([], outer.sources, outer.shared)

    @property
    def nodes(self) -> Sequence[Node]:
        return self._scope.nodes

    @contextmanager
    def resumed(self) -> Iterator[None]:
        token = _active_scope.set(self._scope)
        try:
            yield
        finally:
            _active_scope.reset(token)

    def commit(self) -> None:
        """Adds the nodes to whatever is being built now."""
        scope = _scope()
        scope.nodes += self._scope.nodes
        scope.shared = scope.shared | self._scope.shared


@contextmanager
def tentatively() -> Iterator[None]:
    """Discards the nodes that are emitted inside the block if it raises. More than MAX_STEPS of them is an error."""
    with collecting() as nodes:
        _scope().room = limits.MAX_STEPS
        yield
        shared = _scope().shared
    _scope().nodes.extend(nodes)
    _scope().shared = shared


@contextmanager
def attributed_to(*sources: Source) -> Iterator[None]:
    """Marks the nodes that are emitted inside the block as computing these nodes of the user's model."""
    scope = _scope()
    outer, scope.sources = scope.sources, sources
    try:
        yield
    finally:
        scope.sources = outer


def constant(data: Any, dtype: Any = None) -> Value:
    """A constant tensor holding a copy of `data`."""
    try:
        return adopt(np.array(data, dtype=dtypes.numpy_type(dtype) if isinstance(dtype, str) else dtype))
    except (ValueError, TypeError, OverflowError) as error:
        raise Error(f"cannot make a constant of {data!r}: {error}") from None


def adopt(array: np.ndarray) -> Value:
    """A constant that takes over an array which nothing else will write to."""
    dtype = dtypes.check(array.dtype)
    array = np.asarray(array, dtype).view()
    array.flags.writeable = False
    return Value(TensorType(dtype, array.shape), data=array)


def as_value(operand: Any, dtype: str | None = None) -> Value:
    """`operand` as a graph value. A Python number or a dimension takes the type `dtype`."""
    if isinstance(operand, Value):
        return operand
    if isinstance(operand, Symbolic):
        return from_dims([operand], (), dtype or "int64")
    if isinstance(operand, np.ndarray | np.generic):
        return constant(operand)
    if isinstance(operand, float) and dtype not in (None, *dtypes.FLOATS) and not operand.is_integer():
        raise Error(f"cannot use {operand} as a value of type {dtype}")
    return constant(operand, dtype)


def as_dim(size: Any) -> Dim:
    try:
        return size if isinstance(size, Symbolic) else operator.index(size)
    except TypeError:
        raise Error(f"expected an integer or a dimension, but got {size!r}") from None


def as_shape(sizes: Sequence[Any]) -> Shape:
    return tuple(as_dim(size) for size in sizes)


def _define_dims(site: Site, *, elements: Shape, type: TensorType) -> scalar.Expr:
    position = scalar.index_value(dims.flatten(site.index, type.shape))
    value = scalar.index_value(elements[-1])
    for number, element in reversed(list(enumerate(elements[:-1]))):
        value = scalar.where(position < number + 1, scalar.index_value(element), value)
    return scalar.cast(value, dtypes.compute_type(type.dtype))


DIMS = Primitive("dims", Kind.INJECTIVE, lambda typing, *, elements, type: type, _define_dims)
CHECK = Primitive("check", Kind.VM, lambda typing, *, condition: [])


def from_dims(elements: Sequence[Dim], shape: Sequence[int], dtype: str = "int64") -> Value:
    """A small tensor whose elements are dimensions."""
    if all(isinstance(element, int) for element in elements):
        # Going through uint64 wraps around as the kernels' arithmetic does.
        bits = np.array([element % 2**64 for element in elements], np.uint64)
        return adopt(bits.astype(np.int64).astype(dtype).reshape(shape))
    if dtype == "int32":  # dimensions do not wrap around, so an int32 that would is an error
        with checking() as check:
            for element in elements:
                for signed in (element, -element):
                    check.at_most(signed, 2**31 - 1, "the size {} overflows int32", element)
    return emit(DIMS, elements=tuple(elements), type=TensorType(dtype, tuple(shape)))


def contents(value: Value) -> np.ndarray | None:
    """A small integer tensor's elements as an object array of dimensions, if they are known."""
    if value.dtype not in ("int32", "int64", "bool"):
        return None
    if value.data is not None and value.data.size <= MAX_SHAPE_TENSOR_SIZE:
        return value.data.astype(np.int64).astype(object)
    if node := value.producer(DIMS):
        return np.array(node.attrs["elements"], object).reshape(node.attrs["type"].shape)
    return None


@contextmanager
def checking() -> Iterator[Typing]:
    """Emits a run-time check for each condition that the block asks for and that cannot be decided now."""
    scope, typing = _scope(), Typing()
    yield typing
    scope.nodes += (Node(CHECK, [], {"condition": item}, sources=scope.sources) for item in typing.conditions)


def infer_types(node: Node, typing: Typing) -> list[Type]:
    types: list[Any] = [value.type if node.op.kind is Kind.VM else value.tensor for value in node.inputs]
    result = node.op.infer(typing, *types, *node.regions, **node.attrs)
    return result if isinstance(result, list) else [result]


def emit_node(op: Primitive, inputs: Sequence[Value], regions: Sequence[Region] = (), **attrs: Any) -> Node:
    """Adds a node, after the run-time checks that its type rule asks for."""
    scope = _scope()
    scope.room -= 1
    if scope.room < 0:
        raise Error(f"it would take more than {limits.MAX_STEPS} steps")
    node = Node(op, list(inputs), attrs, regions=list(regions), sources=scope.sources)
    with checking() as typing:
        node.outputs = [Value(type, node=node) for type in infer_types(node, typing)]
    node.defines = tuple(typing.symbols)
    scope.nodes.append(node)
    return node


def _structure(value: Value, depth: int = 6) -> Hashable:
    """A structural key: two values with equal keys have equal contents."""
    node = value.node
    if value.data is not None and value.data.size <= MAX_SHAPE_TENSOR_SIZE:
        return value.type, value.data.tobytes()
    if node is None or node.op.kind is Kind.VM or depth == 0 or len(node.inputs) > 3:
        return value
    return node.op, *node.attrs.items(), *(_structure(item, depth - 1) for item in node.inputs)


def emit_once(op: Primitive, inputs: Sequence[Value], **attrs: Any) -> Node:
    """Reuses an identical earlier node. One that defines symbols needs this, since CSE cannot unify symbols later."""
    scope, key = _scope(), (op, *attrs.items(), *map(_structure, inputs))
    if key not in scope.shared:
        scope.shared = scope.shared | {key: emit_node(op, inputs, **attrs)}
    node = scope.shared[key]
    node.sources = merge_sources(node.sources, scope.sources)
    return node


def emit(op: Primitive, *inputs: Any, **attrs: Any) -> Value:
    node = emit_node(op, [as_value(value) for value in inputs], **attrs)
    folded = try_fold(node)
    if folded is None:
        return node.output
    nodes = _scope().nodes
    del nodes[next(position for position in reversed(range(len(nodes))) if nodes[position] is node)]
    return folded


def is_worth_storing(node: Node) -> bool:
    """Whether to fold it: its shape is static, and it is not a large broadcast that is cheaper to recompute."""
    if node.symbols():
        return False
    input_size = sum(dims.estimate(value.tensor.size) for value in node.inputs)
    return dims.estimate(node.output.tensor.size) <= 4 * input_size + _SMALL_CONSTANT_SIZE


def try_fold(node: Node) -> Value | None:
    """The node's result, if its primitive's shortcuts can compute it now."""
    op = node.op
    if op.fold and all(value.data is not None for value in node.inputs) and is_worth_storing(node):
        with np.errstate(all="ignore"):
            array = op.fold(*(value.data for value in node.inputs), **node.attrs)
        return None if array is None else adopt(np.asarray(array, node.output.dtype))
    if op.fold_dims and node.output.dtype in ("int32", "int64", "bool"):
        operands = [contents(value) for value in node.inputs]
        if any(operand is None for operand in operands) or symbols_in([*node.attrs.values(), node.output.shape]):
            return None
        if dims.estimate(node.output.tensor.size) <= MAX_SHAPE_TENSOR_SIZE:
            elements = np.asarray(op.fold_dims(*operands, **node.attrs), object)
            if not any(element is None or dims.is_unwieldy(element) for element in elements.flat):
                return from_dims(list(elements.flat), elements.shape, node.output.dtype)
    return None


def trace_region(body: Callable[..., Any], params: Sequence[Value] = (), defines: Sequence[Symbol] = ()) -> Region:
    with collecting() as nodes:
        returned = body(*params)
        results = [as_value(value) for value in (returned if isinstance(returned, tuple | list) else [returned])]
    return Region(list(params), nodes, results, tuple(defines))


@refusing_deep_recursion()
def trace_function(
    name: str,
    inputs: Mapping[str, tuple[Any, Sequence[int | str | Symbol]] | Container],
    body: Callable[..., Any],
) -> Function:
    """A name in a shape stands for one symbol. The function refuses sizes under a symbol's lower bound."""
    named: dict[str, Symbol] = {}
    params = []
    for input_name, spec in inputs.items():
        if isinstance(spec, Container):
            params.append(Value(spec, input_name))
            continue
        try:
            dtype, sizes = spec
            shape = as_shape([named.setdefault(s, Symbol(s)) if isinstance(s, str) else s for s in sizes])
            if any(dims.lower(size) < 0 for size in shape):
                raise Error(f"the shape {format_shape(shape)} has a negative size")
            params.append(Value(TensorType(dtypes.check(dtype), shape), input_name))
        except (TypeError, ValueError):
            raise Error(f"input '{input_name}' must be described as (dtype, shape), not as {spec!r}") from None
        except Error as error:
            raise Error(f"input '{input_name}': {error}") from None
    symbols = dims.in_order(symbols_in([param.type for param in params]))
    names: list[str] = []

    def named_body(*args: Value) -> Any:
        for size in symbols:
            if dims.lower(size) > 0:
                condition = Condition(
                    "at_most", int(dims.lower(size)), size, "the model cannot take an empty input", ()
                )
                _scope().nodes.append(Node(CHECK, [], {"condition": condition}))
        returned = body(*args)
        if isinstance(returned, dict):
            names.extend(returned)
            return list(returned.values())
        return returned

    region = trace_region(named_body, params, symbols)
    for result in region.results:
        if not isinstance(result.type, TensorType | Container):
            raise Error(f"function '{name}' must return tensors, but returns {result.type}")
    return Function(name, region, names or [f"output{number}" for number in range(len(region.results))])
