"""Decides which tensors become 8-bit, and writes the QuantizeLinear and DequantizeLinear nodes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper

from relaxvm.errors import Error
from relaxvm.quantizer.graph import Graph, Layer
from relaxvm.quantizer.ranges import Grid

_LARGEST_WEIGHT, _LARGEST_BIAS = 127, 2**29
_POOLS = ("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")
_ACTIVATIONS = ("Relu", "Clip", "LeakyRelu", "HardSwish")
_READS_BYTES = (*_POOLS, "Add", "Concat", "Mul", "ReduceMean")
_LONGEST_EPILOGUE = 4


def quantized_reads(graph: Graph, layers: Sequence[Layer]) -> set[tuple[int, str]]:
    """Each node, by its id, and the tensor that it reads in 8 bits.

    An epilogue is not rounded before its end. A transformer's residual stream stays float, since it has outliers.
    """
    reads = {(id(layer.node), layer.node.input[0]) for layer in layers}
    convs = {id(layer.node) for layer in layers if layer.node.op_type == "Conv"}
    shared = {layer.node.input[0] for layer in layers if id(layer.node) in convs}
    ends: dict[str, int] = {}  # the tensors in a quantized convolution's epilogue, and how far along it they are
    order: dict[str, int] = {}
    for node in graph.model.graph.node:
        order |= dict.fromkeys(node.output, len(order))
        inside = [name for name in node.input if ends.get(name, _LONGEST_EPILOGUE) < _LONGEST_EPILOGUE]
        if id(node) in convs or (inside and node.op_type in (*_ACTIVATIONS, "Add", "Mul")):
            ends[node.output[0]] = 0 if id(node) in convs else 1 + min(map(ends.__getitem__, inside))
        if node.op_type in _POOLS:
            shared.update(inside)
        elif node.op_type == "Add" and len({*inside}) == 2:
            shared.add(min(inside, key=order.__getitem__))  # the other branch's kernel does the addition
    return reads | {
        (id(user), name) for name in shared for user in graph.users[name] if user and user.op_type in _READS_BYTES
    }


def _rounded(weights: np.ndarray) -> np.ndarray:
    """Neighbouring pixels are alike, so the errors over one window add up. The taps nearest to a tie are rounded the
    other way until they cancel."""
    taps = weights.reshape(*weights.shape[:2], -1)
    nearest = np.rint(taps)
    surplus = np.rint((nearest - taps).sum(-1, keepdims=True))
    ranks = (np.sign(surplus) * (taps - nearest)).argsort(-1).argsort(-1)
    balanced = nearest - np.sign(surplus) * (ranks < np.abs(surplus))
    return np.asarray(balanced.clip(-_LARGEST_WEIGHT, _LARGEST_WEIGHT).reshape(weights.shape), np.int8)


class Writer:
    """Adds constants to the graph, and leaves its nodes as they are."""

    def __init__(self, graph: Graph, grids: Mapping[str, Grid]) -> None:
        self._graph, self._grids = graph, grids

    def quantized(self, layers: Sequence[Layer]) -> onnx.ModelProto:
        reads, by_node = quantized_reads(self._graph, layers), {id(layer.node): layer for layer in layers}
        nodes, rounded = list[NodeProto](), dict[str, str]()
        for node in self._graph.model.graph.node:
            copy = NodeProto.FromString(node.SerializeToString())
            for position, name in enumerate(node.input):
                if (id(node), name) in reads and name in self._grids:
                    if name not in rounded:
                        nodes += self._round(name)
                        rounded[name] = nodes[-1].output[0]
                    copy.input[position] = rounded[name]
            nodes += [*self._round_weights(by_node[id(node)], copy), copy] if id(node) in by_node else [copy]
        return self._graph.with_nodes(nodes)

    def switchable(self, layers: Sequence[Layer]) -> tuple[onnx.ModelProto, str]:
        """A float model with one more input: the number of the one layer that is to run in 8 bits."""
        graph, numbers = self._graph, {id(layer.node): number for number, layer in enumerate(layers)}
        nodes, switch = list[NodeProto](), graph.fresh_name("quantized_layer")
        for node in graph.model.graph.node:
            if id(node) not in numbers:
                nodes.append(node)
                continue
            sides = [graph.make_node(node.op_type, f"{node.output[0]}_side", node.input) for _ in range(2)]
            for side in sides:
                side.attribute.extend(node.attribute)
            nodes += self._round(node.input[0])
            sides[0].input[0] = nodes[-1].output[0]
            is_chosen = graph.make_node("Equal", "is_chosen", [switch, graph.add_constant("layer", numbers[id(node)])])
            nodes += [*self._round_weights(layers[numbers[id(node)]], sides[0]), *sides, is_chosen]
            nodes.append(helper.make_node("Where", [item.output[0] for item in (is_chosen, *sides)], node.output))
        model = graph.with_nodes(nodes)
        model.graph.input.append(helper.make_tensor_value_info(switch, TensorProto.INT64, []))
        return model, switch

    def _round(self, name: str) -> list[NodeProto]:
        graph, grid = self._graph, self._grids[name]
        parameters = [graph.add_constant(f"{name}_{key}", value) for key, value in grid._asdict().items()]
        integers = graph.make_node("QuantizeLinear", f"{name}_quantized", [name, *parameters])
        return [integers, graph.make_node("DequantizeLinear", f"{name}_dequantized", [*integers.output, *parameters])]

    def _round_weights(self, layer: Layer, node: NodeProto) -> Iterator[NodeProto]:
        """Has `node` read what the nodes yielded compute."""
        by_channel = np.moveaxis(layer.weights, layer.axis, -1)
        bias = self._graph.constant(node.input[2]) if len(node.input) > 2 else None
        if not all(np.isfinite(array).all() for array in (by_channel, bias) if array is not None):
            raise Error(f"the weights of the layer '{layer.name}' hold NaN or infinity")
        input_scale = self._grids[layer.node.input[0]].scale
        scales = np.abs(by_channel).reshape(-1, by_channel.shape[-1]).max(0).astype(np.float64) / _LARGEST_WEIGHT
        if bias is not None and bias.shape == scales.shape:
            # A channel whose weights are next to nothing would have a bias that does not fit.
            scales = np.maximum(scales, np.abs(bias, dtype=np.float64) / input_scale / _LARGEST_BIAS)
        scales = np.where(scales * input_scale > 1e-35, scales, np.maximum(scales, 1)).astype(np.float32)
        integers = _rounded(np.moveaxis(by_channel / scales, -1, layer.axis))
        yield self._dequantized(node, 1, integers, scales, layer.axis)
        if bias is not None and bias.shape == scales.shape:
            yield self._dequantized(
                node, 2, np.rint(bias / (scales * input_scale)).astype(np.int32), scales * input_scale, 0
            )

    def _dequantized(
        self, user: NodeProto, position: int, integers: np.ndarray, scales: np.ndarray, axis: int
    ) -> NodeProto:
        graph, name = self._graph, user.input[position]
        parts = {"quantized": integers, "scale": scales, "zero_point": np.zeros(len(scales), integers.dtype)}
        inputs = [graph.add_constant(f"{name}_{key}", array) for key, array in parts.items()]
        node = graph.make_node("DequantizeLinear", f"{name}_dequantized", inputs, axis=axis)
        user.input[position] = node.output[0]
        return node
