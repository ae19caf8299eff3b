import random

import numpy as np
import onnx
from onnx import helper

from tests.support import normal


class Drawing:
    """An ONNX graph that is being drawn at random. Each method named `add_…` is a possible step."""

    def __init__(self, seed):
        self.draw = random.Random(seed)
        self.nodes, self.constants = [], []
        self.steps = [getattr(self, name) for name in dir(self) if name.startswith("add_")]

    def constant(self, array):
        self.constants.append(onnx.numpy_helper.from_array(np.asarray(array), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def weights(self, *shape):
        return self.constant(normal(*shape, seed=len(self.constants)) / np.float32(np.prod(shape[1:]) ** 0.5))

    def node(self, op_type, *inputs, **attributes):
        self.nodes.append(helper.make_node(op_type, inputs, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def finished(self, inputs, outputs):
        """`inputs` has each one's declared shape."""
        infos = (
            [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in part.items()]
            for part in (inputs, dict.fromkeys(outputs))
        )
        graph = helper.make_graph(self.nodes, "random", *infos, self.constants)
        return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
