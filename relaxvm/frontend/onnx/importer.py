"""Imports an ONNX model, by calling each node's converter."""

from __future__ import annotations

import copy
import functools
import itertools
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import onnx
from onnx import AttributeProto

from relaxvm import plugins
from relaxvm.errors import Error, Source
from relaxvm.frontend import lowerings  # noqa: F401 (registers converters)
from relaxvm.frontend.decisions import Undecided, current_facts
from relaxvm.frontend.onnx import joins, microsoft, ml, operators  # noqa: F401 (the last three register converters)
from relaxvm.frontend.onnx.definitions import (
    OLDEST_OPSET,
    Definition,
    Opsets,
    check_node,
    definition,
    opsets_of,
    public_attributes,
    signature_of,
)
from relaxvm.frontend.onnx.dimension_names import Merges, find_merges, merges_by_name, trace_main, with_merged_sizes
from relaxvm.frontend.onnx.element_types import dtype_of, is_supported
from relaxvm.frontend.onnx.functions import body_of
from relaxvm.frontend.onnx.ml.labels import attach_labels, with_labels_as_numbers
from relaxvm.frontend.onnx.model_file import (
    all_nodes,
    cut_to,
    plain_domain,
    read_model,
    tensors_inside,
    with_functions_inlined,
)
from relaxvm.frontend.onnx.names import declared_sizes, label_sizes, layers_of, name_results, name_values, prefix_for
from relaxvm.frontend.onnx.operators.control import Subgraph
from relaxvm.frontend.onnx.order import graphs_of, in_order, names_read, source_of
from relaxvm.frontend.onnx.paths import Fatal, Path, Scope
from relaxvm.frontend.onnx.signature import input_types
from relaxvm.frontend.onnx.tensors import TensorReader
from relaxvm.frontend.onnx.walker import Split, Walker
from relaxvm.frontend.registry import OFFLOAD_ADVICE, Converter
from relaxvm.ir import ops
from relaxvm.ir.builder import adopt, as_value, attributed_to, checking, tentatively
from relaxvm.ir.dims import Symbol
from relaxvm.ir.graph import Value
from relaxvm.ir.module import Module
from relaxvm.ir.types import Container, symbols_in
from relaxvm.state import named_pairs

_NAMES_SHOWN = 5


class Fallback(Protocol):
    """Takes the nodes and the initializers that the importer refuses."""

    def initializer(self, tensor: onnx.TensorProto) -> object: ...
    def convert(self, node: onnx.NodeProto, source: Source, inputs: Mapping[str, Any]) -> dict[str, object]: ...
    def note(self, node: onnx.NodeProto, source: Source, inputs: Mapping[str, Any], made: Mapping[str, Value]) -> None:
        """Tells it of a node that was not refused and made a container, which it may need to make for itself."""


def import_model(
    source: Any,
    shapes: Mapping[str, Sequence[int | str]],
    fallback: Callable[[onnx.ModelProto], Fallback] | None = None,
    state: Any = None,
    wanted: Sequence[str] | None = None,
) -> Module:
    """`wanted` names tensors to take the place of the outputs."""
    plugins.load_operators()
    model, path = read_model(source)
    model = model if wanted is None else cut_to(model, wanted)
    model, labelled = with_labels_as_numbers(with_functions_inlined(model))
    opsets = opsets_of(model.opset_import)
    if opsets[""] > (newest := onnx.defs.onnx_opset_version()):
        raise Error(
            f"the model uses opset {opsets['']}, but only {OLDEST_OPSET} to {newest} are supported; "
            "export it for one of those"
        )
    if fallback is None:
        _check_support(model.graph, opsets)
    inputs = input_types(model.graph, shapes)
    importer = _Importer(opsets, TensorReader(path), fallback(model) if fallback else None)
    outputs = [output.name for output in model.graph.output]
    kept = () if state is None else named_pairs(state, inputs, outputs)
    function = trace_main(inputs, functools.partial(importer.main, model.graph), kept)
    function.result_names, function.layers = outputs, layers_of(model.graph)
    function.declared_sizes = {output.name: declared_sizes(output) for output in model.graph.output}
    for output, value in zip(model.graph.output, function.body.results, strict=True):
        held = _held(value)
        computed = held.dtype if held.is_tensor else held
        if (declared := output.type.tensor_type.elem_type) and dtype_of(declared) != computed:
            raise Error(f"output '{output.name}' is declared as {dtype_of(declared)}, but is computed as {computed}")
    attach_labels(function, labelled)
    return Module([function])


def _held(value: Value) -> Container:
    return value.type if isinstance(value.type, Container) else Container.of(value.tensor)


def _full_name(node: onnx.NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if plain_domain(node.domain) else str(node.op_type)


def _check_support(graph: onnx.GraphProto, opsets: Opsets) -> None:
    unsupported: dict[str, list[str]] = {}
    for node in all_nodes(graph.node):
        if definition(node, opsets) is None:
            unsupported.setdefault(_full_name(node), []).append(source_of(node).name)
    if not unsupported:
        return
    lines = [f"the model uses operators that are not supported (at opset {opsets['']}):"]
    for op_type, names in sorted(unsupported.items()):
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        lines.append(f"  {op_type}: {', '.join(map(repr, names[:_NAMES_SHOWN]))}{more}")
    raise Error(
        "\n".join([*lines, *plugins.load_operators(), "relaxvm.onnx_op adds an operator of your own", OFFLOAD_ADVICE])
    )


class _Importer:
    def __init__(self, opsets: Opsets, data: TensorReader, fallback: Fallback | None) -> None:
        self.opsets, self.data, self.fallback = opsets, data, fallback
        self.source: Source | None = None  # of the node whose function body is being converted
        self.input_symbols: frozenset[Symbol] = frozenset()
        # A graph may be converted many times. Each entry holds its tensor, so that no other can get the same id.
        self._constants: dict[int, tuple[object, Value]] = {}

    def main(self, graph: onnx.GraphProto, *args: Value) -> list[Value]:
        self.input_symbols = symbols_in([arg.type for arg in args])
        trunk, outputs = Path(self._scope_of(graph, ChainMap(), args), {}), [output.name for output in graph.output]

        def convert(node: onnx.NodeProto, path: Path) -> Path | None:
            branch = self._node(node, path)
            if path is not trunk and branch is None:
                name_values({name: path.scope[name] for name in node.output if name})
            return branch

        joined: dict[int, Value] = {}
        for split in Walker(convert).walk(trunk, in_order(graph.node), outputs):
            # By position, because a name that is listed twice needs two results.
            positions = [position for position, name in enumerate(outputs) if name in split.names]
            joined.update(zip(positions, _joined(split, trunk, [outputs[at] for at in positions]), strict=True))
        trunk.scope.update({outputs[position]: value for position, value in joined.items()})
        trunk.draft.commit()
        name_values(trunk.scope)
        return [joined[at] if at in joined else _find(trunk.scope, name) for at, name in enumerate(outputs)]

    def _body(self, prefix: str, graph: onnx.GraphProto, outer: Scope, newest: Symbol, *args: Any) -> list[Value]:
        outputs = [output.name for output in graph.output]
        scope = self._with_fixed_ranks(in_order(graph.node), self._scope_of(graph, outer, args), outputs, newest)
        name_results(prefix, graph, scope)
        return [_find(scope, name) for name in outputs]

    def _with_fixed_ranks(
        self, nodes: Sequence[onnx.NodeProto], scope: Scope, outputs: Sequence[str], newest: Symbol
    ) -> Scope:
        """Converts a loop's or a function's body. Symbols older than `newest` are known outside it."""
        trunk = Path(scope, dict(current_facts()))
        for split in Walker(self._node).walk(trunk, nodes, outputs):
            if not joins.can_join(split.root.leaves(), split.names):
                _settle_ranks(split, newest)
            trunk.scope.update(zip(split.names, _joined(split, trunk, split.names), strict=True))
        trunk.draft.commit()
        return trunk.scope

    def _branch(self, node: onnx.NodeProto, branch: Subgraph, trunk: Path) -> Path:
        """Converts the branch that an If takes. Same-named axes that meet only in it must agree only there."""
        graph = branch.graph
        nodes, outputs = in_order(graph.node), [output.name for output in graph.output]
        if len(outputs) < len(node.output):
            raise Fatal(f"it has {len(node.output)} outputs, but its branch '{graph.name}' has {len(outputs)}")
        merges: Merges = {}
        while True:
            root = trunk.child()
            with root.active(), attributed_to(self.source or source_of(node)):
                root.scope = self._scope_of(graph, _with_merges(trunk.scope, names_read(node), merges), ())
            try:
                Walker(self._node).extend(root, nodes, outputs)
            except Error as error:
                by_name = merges_by_name(_inputs_of(node, trunk.scope).values(), self.input_symbols)
                if isinstance(error, Fatal) or len(by_name) <= len(merges):
                    raise
                merges = by_name  # a converter may need sizes to be provably equal
                continue
            found = find_merges(root.draft.nodes, self.input_symbols)
            if len(found) <= len(merges):
                break
            merges = found
        for leaf in root.leaves():
            name_results(branch.prefix, graph, leaf.scope)
            with leaf.active():
                pairs = zip(node.output, outputs, strict=False)
                results = {name: self._renamed(leaf.scope, inner, name) for name, inner in pairs if name}
            leaf.scope = trunk.scope.new_child(results)
        return root

    def _renamed(self, scope: Scope, old: str, new: str) -> object:
        if self.fallback is None or old not in scope or isinstance(scope[old], Value):
            return _find(scope, old)
        if old == new:
            return scope[old]
        identity = onnx.helper.make_node("Identity", [old], [new])
        return self.fallback.convert(identity, source_of(identity), {old: scope[old]})[new]

    def _scope_of(self, graph: onnx.GraphProto, outer: Scope, args: Sequence[Any]) -> Scope:
        scope = outer.new_child({tensor.name: self._initializer(tensor) for tensor in graph.initializer})
        scope.update({item.values.name: self._constant(item) for item in graph.sparse_initializer})
        names = [info.name for info in graph.input if info.name not in scope.maps[0]]
        if len(names) != len(args):
            raise Fatal(f"the graph '{graph.name}' has {len(names)} inputs, but is given {len(args)}")
        scope.update(zip(names, map(as_value, args), strict=True))
        return scope

    def _initializer(self, tensor: onnx.TensorProto) -> object:
        if self.fallback and not is_supported(tensor.data_type):
            return self.fallback.initializer(self.data.filled_in(tensor))
        return self._constant(tensor)

    def _constant(self, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Value:
        if id(tensor) not in self._constants:
            try:
                array = self.data.array(tensor) if isinstance(tensor, onnx.TensorProto) else self.data.densified(tensor)
            except Error as error:
                raise Fatal(str(error)) from None
            self._constants[id(tensor)] = tensor, adopt(array)
        return self._constants[id(tensor)][1]

    def _node(self, node: onnx.NodeProto, path: Path) -> Path | None:
        try:
            branch = self._convert_or_offload(node, path.scope)
            return None if branch is None else self._branch(node, branch, path)
        except Error as error:
            raise _reworded(error, f"{source_of(node)}: {error}") from error.__cause__

    def _convert_or_offload(self, node: onnx.NodeProto, scope: Scope) -> Subgraph | None:
        try:
            branch = self._convert_tentatively(node, scope)
        except Error as error:
            self._offload(node, scope, error)
            return None
        if self.fallback and not self.source and branch is None:
            made = {name: scope[name] for name in node.output if name and isinstance(scope[name].type, Container)}
            if made:
                self.fallback.note(self._self_contained(node), source_of(node), _inputs_of(node, scope), made)
        return branch

    def _offload(self, node: onnx.NodeProto, scope: Scope, refusal: Error) -> None:
        if self.source:  # the node whose body this is will be offloaded as a whole
            raise refusal
        if self.fallback is None:
            has_advice = OFFLOAD_ADVICE in str(refusal)  # from a node inside this one
            raise refusal if has_advice else _reworded(refusal, f"{refusal}; {OFFLOAD_ADVICE}") from refusal.__cause__
        try:
            scope.update(self.fallback.convert(self._self_contained(node), source_of(node), _inputs_of(node, scope)))
        except Error as error:
            raise _reworded(refusal, f"{refusal}; nor can ONNX Runtime run it: {error}") from None

    def _self_contained(self, node: onnx.NodeProto) -> onnx.NodeProto:
        """A copy with its external data in it, or ONNX Runtime would look for the files itself."""
        whole = copy.deepcopy(node)
        self.data.fill_in(tensors_inside([whole]))
        return whole

    def _convert_tentatively(self, node: onnx.NodeProto, scope: Scope) -> Subgraph | None:
        try:
            with attributed_to(self.source or source_of(node)), tentatively():
                try:
                    return self._convert(node, scope)
                except Undecided as error:
                    undecided = error  # its test may depend on the nodes so far, so those are kept
        except (LookupError, ValueError, TypeError, ArithmeticError) as error:
            # Converters take ranks and lengths on trust, and an invalid model trips them up.
            types = ", ".join(str(scope[name].type) for name in node.input if isinstance(scope.get(name), Value))
            raise Error(f"its attributes or its inputs ({types}) are not valid") from error
        raise undecided

    def _convert(self, node: onnx.NodeProto, scope: Scope) -> Subgraph | None:
        """Adds the node's outputs to the scope, unless its converter picks a graph to take its place."""
        if (found := definition(node, self.opsets)) is None:
            raise Fatal("the operator is not supported")
        # In a function body, an input that the calling node was not given is None.
        inputs = [_find(scope, name) if name and scope.get(name, name) is not None else None for name in node.input]
        while inputs and inputs[-1] is None and node.op_type != "Loop":
            inputs.pop()
        try:
            check_node(node, inputs, found)
        except Error as error:
            raise Fatal(str(error)) from None
        if found.converter:
            returned = self._call(found.converter, node, inputs, scope)
        else:
            returned = self._expand(found, node, inputs, scope)
        if isinstance(returned, Subgraph):
            return returned
        results = list(returned) if isinstance(returned, tuple | list) else [returned]
        for position, name in enumerate(node.output):
            if name and (position >= len(results) or results[position] is None):
                raise Fatal(f"its output '{name}' is not supported")
            if name:
                scope[name] = ops.with_short_sizes(results[position])
                label_sizes(str(name), scope[name], self.input_symbols)
        return None

    def _call(self, converter: Converter, node: onnx.NodeProto, inputs: Sequence[Any], scope: Scope) -> Any:
        attributes = {attribute.name: self._attribute(node, attribute, scope) for attribute in public_attributes(node)}
        signature = signature_of(converter)
        if "outputs" in signature.parameters:
            attributes["outputs"] = len(node.output)
        if "has_optional_outputs" in signature.parameters:
            attributes["has_optional_outputs"] = any(node.output[1:])
        try:
            signature.bind(*inputs, **attributes)
        except TypeError as error:
            raise Fatal(f"this form of the operator is not supported: {error}") from None
        return converter(*inputs, **attributes)

    def _expand(self, found: Definition, node: onnx.NodeProto, inputs: Sequence[Any], scope: Scope) -> list[Any]:
        missing = [None] * (len(node.input) - len(inputs))
        body = body_of(node, found.schema, found.opset, [*inputs, *missing])
        inner = copy.copy(self)
        inner.source = self.source or source_of(node)
        if not any(graphs_of(node)):  # a graph that comes as an attribute is at the model's opsets
            inner.opsets = opsets_of(body.opset_import)
        own = scope.new_child(dict.fromkeys([*body.input, *body.output]) | dict(zip(body.input, inputs, strict=False)))
        own = inner._with_fixed_ranks(body.node, own, body.output, Symbol("newest"))
        return [own[name] for name in body.output]

    def _attribute(self, node: onnx.NodeProto, attribute: AttributeProto, scope: Scope) -> Any:
        if attribute.type == AttributeProto.GRAPH:
            prefix = prefix_for(node, attribute.name)
            return Subgraph(
                attribute.g, prefix, functools.partial(self._body, prefix, attribute.g, scope, Symbol("newest"))
            )
        if attribute.type == AttributeProto.TENSOR:
            return self._constant(attribute.t)
        if attribute.type == AttributeProto.SPARSE_TENSOR:
            return self._constant(attribute.sparse_tensor)
        if attribute.type == AttributeProto.STRINGS:
            return [text.decode(errors="replace") for text in attribute.strings]
        value = onnx.helper.get_attribute_value(attribute)
        return value.decode(errors="replace") if isinstance(value, bytes) else value


def _find(scope: Scope, name: str) -> Value:
    if name not in scope:
        raise Fatal(f"'{name}' is not an input, an initializer or a node's output")
    if not isinstance(value := scope[name], Value):
        raise Fatal(f"'{name}' is of a type that is not supported, so only offloaded nodes can read it")
    return value


def _inputs_of(node: onnx.NodeProto, scope: Scope) -> dict[str, Any]:
    return {name: scope[name] for name in names_read(node) if name in scope}


def _reworded(error: Error, message: str) -> Error:
    return Fatal(message) if isinstance(error, Fatal) else Error(message)


def _with_merges(scope: Scope, captured: Sequence[str], merges: Merges) -> Scope:
    """Checks that the merged sizes are equal, and gives the captured values one symbol for each group of them."""
    with checking() as check:
        for symbol, target in merges.items():
            name = symbol.name.replace("{", "{{").replace("}", "}}")
            message = f"the inputs disagree on the dimension '{name}'; if they may, rename one of its axes with shapes="
            check.equal(target, symbol, message)
    values = {name: scope[name] for name in captured if merges and isinstance(scope.get(name), Value)}
    return scope.new_child({name: with_merged_sizes(value, merges) for name, value in values.items()})


def _joined(split: Split, trunk: Path, names: Sequence[str]) -> list[Value]:
    for leaf, name in itertools.product(split.root.leaves(), names):
        _find(leaf.scope, name)
    with trunk.active():
        return split.join(names)


def _settle_ranks(split: Split, newest: Symbol) -> None:
    """A body's results must each have one rank, so what decides it is moved out of the body where it can be."""
    forks = split.root.open_forks()
    for fork in forks:
        if not isinstance(fork.test, Value) and all(symbol.order < newest.order for symbol in fork.test.symbols):
            raise Undecided(fork.test)
    *others, usual = split.root.leaves()  # on the last path of a Squeeze, no dynamic size is 1
    ranks = joins.tensor_ranks(usual, split.names)
    for leaf in others:
        if joins.tensor_ranks(leaf, split.names) != ranks:
            reason = "the rank of a result of the body depends on what the body computes"
            if any(fork.source.op_type != "Squeeze" for fork in forks):
                raise Fatal(f"{source_of(split.nodes[0])}: {reason}")
            leaf.failure = f"a size is 1, so {reason}; give the Squeeze its axes"
