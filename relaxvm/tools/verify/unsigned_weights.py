"""Makes a reference's integer products exact on every CPU.

Without VNNI, ONNX Runtime saturates when it multiplies unsigned activations by signed weights. It does not when both
are unsigned, and adding 128 to the weights and to their zero point changes no result.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from relaxvm.frontend.onnx.order import graphs_of


class _Operands(NamedTuple):
    """Positions among a node's inputs."""

    activation: tuple[int, ...]  # it and its zero point, if it is given in 8 bits
    weights: tuple[tuple[int, int], ...]  # each with its zero point


_PRODUCTS = {
    **dict.fromkeys(("ConvInteger", "MatMulInteger"), _Operands((0, 2), ((1, 3),))),
    **dict.fromkeys(("QGemm", "QLinearConv", "QLinearMatMul"), _Operands((0, 2), ((3, 5),))),
    "DynamicQuantizeLSTM": _Operands((), ((1, 9), (2, 11))),
    "DynamicQuantizeMatMul": _Operands((), ((1, 3),)),
    "MatMulIntegerToFloat": _Operands((0, 4), ((1, 5),)),
    "QAttention": _Operands((0, 6), ((1, 7),)),
}


def make_weights_unsigned(graph: onnx.GraphProto, outer: Mapping[str, TensorProto] = {}) -> None:
    """Changes the graph, and those inside it. Weights that come at run time stay as they are."""
    constants = {**outer, **{item.name: item for item in graph.initializer if item.data_type == TensorProto.INT8}}
    signed = {*constants, *(info.name for info in graph.input if info.type.tensor_type.elem_type == TensorProto.INT8)}
    for node in graph.node:
        for inner in graphs_of(node):
            make_weights_unsigned(inner, constants)
        operands, names = _PRODUCTS.get(node.op_type), dict(enumerate(node.input))
        if not operands or any(names.get(at) in signed for at in operands.activation):
            continue
        for weights, zero in operands.weights:
            if names.get(weights) in constants and (not names.get(zero) or names[zero] in constants):
                node.input.extend([""] * (zero + 1 - len(node.input)))
                for at in (weights, zero):
                    values = numpy_helper.to_array(constants[names[at]]) if names.get(at) else np.int8(0)
                    node.input[at] = name = f"{'/'.join(node.output)}/unsigned_input_{at}"
                    graph.initializer.append(numpy_helper.from_array(np.asarray(values.view(np.uint8) ^ 128), name))
