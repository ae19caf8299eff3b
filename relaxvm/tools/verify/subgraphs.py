"""The reference's values inside branches and loops. ONNX Runtime shows none, so each body is run as a model."""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from relaxvm.contrib_byoc.onnxruntime import runtime
from relaxvm.frontend.onnx.names import prefix_for
from relaxvm.frontend.onnx.order import names_read

Scope = Mapping[str, Any]  # the tensors that one run of a graph can see

_MOST_BYTES = 1 << 29


class Body(NamedTuple):
    prefix: str  # of its tensors' names, as an executable spells them
    graph: onnx.GraphProto

    def tensors(self) -> dict[str, str]:
        """From the names with the prefix to those without."""
        return {self.prefix + name: name for node in self.graph.node for name in node.output if name}


def bodies_of(node: onnx.NodeProto) -> dict[str, Body]:
    return {item.name: Body(prefix_for(node, item.name), item.g) for item in node.attribute if item.HasField("g")}


def nestings(nodes: Sequence[onnx.NodeProto]) -> Iterator[list[Body]]:
    """For each body at any depth: those around it, and then itself."""
    for body in (body for node in nodes for body in bodies_of(node).values()):
        yield [body]
        yield from ([body, *inner] for inner in nestings(body.graph.node))


class Subgraphs:
    """`scopes` gets, for each of the `wanted` tensors, an entry for each time that it is computed."""

    def __init__(self, model: onnx.ModelProto, wanted: Set[str]) -> None:
        self.scopes: dict[str, list[Scope]] = defaultdict(list)
        self._model, self._wanted, self._room = model, wanted, _MOST_BYTES
        self._sessions: dict[int, tuple[onnx.GraphProto, Any, dict[str, np.ndarray]]] = {}

    def reads(self, graph: onnx.GraphProto) -> list[str]:
        """What `follow` needs of the graph's tensors."""
        return [name for node in self._worth_following(graph) for name in names_read(node)]

    def _worth_following(self, graph: onnx.GraphProto) -> list[onnx.NodeProto]:
        nodes = (node for node in graph.node if node.op_type in ("If", "Loop", "Scan"))
        return [node for node in nodes if any(self._wanted & chain[-1].tensors().keys() for chain in nestings([node]))]

    def follow(self, graph: onnx.GraphProto, scope: Scope) -> None:
        """A body that cannot run by itself, as one with sequences, stays unchecked. So does what memory cannot hold."""
        for node in self._worth_following(graph):
            attributes = {item.name: helper.get_attribute_value(item) for item in node.attribute} | bodies_of(node)
            with suppress(_CannotFollow):
                inputs = [_tensor(scope, name) if name else None for name in node.input]
                getattr(self, f"_{node.op_type.lower()}")(scope, *inputs, **attributes)

    def _if(self, scope: Scope, condition: Any, *, then_branch: Any, else_branch: Any) -> None:
        self._run(then_branch if condition.item() else else_branch, scope, [])

    def _loop(self, scope: Scope, trips: Any = None, condition: Any = None, *state: Any, body: Any) -> None:
        go_on, count = np.array(True) if condition is None else condition, 0
        shape = [1] * len(body.graph.input[0].type.tensor_type.shape.dim)
        while (trips is None or count < trips.item()) and go_on.item():
            go_on, *results = self._run(body, scope, [np.full(shape, count, np.int64), go_on, *state])
            state, count = tuple(results[: len(state)]), count + 1

    def _scan(self, scope: Scope, *inputs: Any, body: Any, num_scan_inputs: int, **attributes: Any) -> None:
        if any(item is None for item in inputs):  # opset 8's has batches
            raise _CannotFollow
        state, scanned = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]
        axes, directions = (attributes.get(f"scan_input_{key}", [0] * len(scanned)) for key in ("axes", "directions"))
        rows = [np.moveaxis(x, axis, 0)[:: 1 - 2 * way] for x, axis, way in zip(scanned, axes, directions, strict=True)]
        for items in zip(*rows, strict=True):
            state = tuple(self._run(body, scope, [*state, *map(np.array, items)])[: len(state)])

    def _run(self, body: Body, outer: Scope, args: Sequence[np.ndarray]) -> list[np.ndarray]:
        graph = body.graph
        given = dict(zip((info.name for info in graph.input), args, strict=False))
        scope = ChainMap(given, outer)  # type: ignore[arg-type]
        try:
            if id(graph) not in self._sessions:
                self._sessions[id(graph)] = graph, *self._opened(graph, scope)
            _, session, constants = self._sessions[id(graph)]
            feeds = {info.name: _tensor(scope, info.name) for info in session.get_inputs()}
            names = [info.name for info in session.get_outputs()]
            made = dict(zip(names, session.run(None, feeds), strict=True)) if names else {}
        except MemoryError:
            raise
        except Exception:  # ONNX Runtime's exceptions share no other base
            raise _CannotFollow from None
        given |= constants | made
        self._room -= sum(getattr(value, "nbytes", 0) + 200 for value in made.values())
        if self._room < 0:
            raise _CannotFollow
        for name, value in made.items():
            if (full_name := body.prefix + name) in self._wanted:
                given[full_name] = value
                self.scopes[full_name].append(scope)
        self.follow(graph, scope)
        return [_tensor(scope, info.name) for info in graph.output]

    def _opened(self, graph: onnx.GraphProto, scope: Scope) -> tuple[Any, dict[str, np.ndarray]]:
        constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        made = [name for node in graph.node for name in node.output if name]
        read = dict.fromkeys(name for node in graph.node for name in names_read(node))
        types = {name: _tensor(scope, name).dtype for name in read if name not in constants and name not in made}
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(types[name]), None) for name in types
        ]
        alone = helper.make_graph(
            graph.node, "body", inputs, [onnx.ValueInfoProto(name=name) for name in made], graph.initializer
        )
        model = helper.make_model(
            alone, ir_version=max(self._model.ir_version, 4), opset_imports=self._model.opset_import
        )
        return runtime.open_session(model.SerializeToString(), 1), constants


class _CannotFollow(Exception):
    pass


def _tensor(scope: Scope, name: str) -> np.ndarray:
    if not isinstance(value := scope.get(name), np.ndarray):
        raise _CannotFollow
    return value
