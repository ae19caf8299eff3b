"""Random image networks, with layout-sensitive operators between their convolutions."""

import numpy as np

from tests.random_graphs.drawing import Drawing


class RandomNetwork(Drawing):
    """Every value is a channels-first image with a batch of 2."""

    def __init__(self, seed):
        super().__init__(seed)
        self.shapes = {"x": (self.draw.choice([3, 4, 8, 18]), self.draw.randint(4, 12), self.draw.randint(4, 20))}
        steps = self.steps
        for _ in range(self.draw.randint(4, 12)):
            x = self.draw.choice([*self.shapes][-3:])
            name, shape = self.draw.choice([*steps, self.add_conv, self.add_conv, self.add_binary])(x, *self.shapes[x])
            self.shapes[name] = shape

    def add_conv(self, x, c, h, w):
        size, stride = self.draw.choice([1, 3]), self.draw.choice([1, 1, 2])
        groups = self.draw.choice([1, 1, c])
        filters = c if groups > 1 else self.draw.choice([c, 4, 18])
        inputs = [x, self.weights(filters, c // groups, size, size), self.weights(filters)][: self.draw.randint(2, 3)]
        y = self.node("Conv", *inputs, pads=[size // 2] * 4, strides=[stride] * 2, group=groups)
        return y, (filters, -(-h // stride), -(-w // stride))

    def add_transposed_conv(self, x, c, h, w):
        size = self.draw.choice([2, 3, 4])
        y = self.node("ConvTranspose", x, self.weights(c, 4, size, 1), strides=[2, 1], pads=[1, 0, 0, 0])
        return y, (4, 2 * h + size - 3, w)

    def add_pool(self, x, *shape):
        return self.node(self.draw.choice(["MaxPool", "AveragePool"]), x, kernel_shape=[3, 2], pads=[1, 1, 1, 0]), shape

    def add_batch_norm(self, x, c, h, w):
        statistics = [self.weights(c) for _ in range(3)]
        return self.node("BatchNormalization", x, *statistics, self.constant(np.ones(c, np.float32))), (c, h, w)

    def add_activation(self, x, *shape):
        return self.node(self.draw.choice(["Relu", "Sigmoid", "Tanh", "LeakyRelu", "HardSwish", "Erf"]), x), shape

    def add_binary(self, x, c, h, w):
        others = [name for name, shape in self.shapes.items() if shape == (c, h, w)]
        constant = self.weights(*self.draw.choice([(), (c, 1, 1), (w,), (1, c, h, w), (h, 1)]))
        operands = self.draw.sample([x, self.draw.choice([*others, constant])], 2)
        return self.node(self.draw.choice(["Add", "Sub", "Mul", "Max"]), *operands), (c, h, w)

    def add_gate(self, x, *shape):
        axes = self.draw.choice([[2, 3], [1], [3], [1, 2, 3]])
        summary = self.node(self.draw.choice(["ReduceMean", "ReduceMax"]), x, axes=axes)
        return self.node("Mul", x, self.node("Sigmoid", summary)), shape

    def add_softmax(self, x, *shape):
        return self.node("Softmax", x, axis=self.draw.randint(1, 3)), shape

    def add_concat(self, x, c, h, w):
        other = self.draw.choice([name for name, shape in self.shapes.items() if shape[1:] == (h, w)])
        return self.node("Concat", x, other, axis=1), (c + self.shapes[other][0], h, w)

    def add_slice(self, x, c, h, w):
        return self.node("Slice", x, *(self.constant([n]) for n in (c // 2, 999, 1))), (c - c // 2, h, w)

    def add_pad(self, x, c, h, w):
        fill = self.constant(np.float32(self.draw.choice([0, 0, 1])))
        return self.node("Pad", x, self.constant([0, 0, 1, 0, 0, 0, 2, 1]), fill), (c, h + 3, w + 1)

    def add_transpose(self, x, *shape):
        perm = self.draw.sample(range(3), 3)
        return self.node("Transpose", x, perm=[0, *(axis + 1 for axis in perm)]), tuple(shape[axis] for axis in perm)

    def add_shuffle(self, x, c, h, w):
        groups = 2 - c % 2
        y = self.node("Transpose", self.node("Reshape", x, self.constant([0, groups, -1, h, w])), perm=[0, 2, 1, 3, 4])
        return self.node("Reshape", y, self.constant([-1, c, h, w])), (c, h, w)

    def add_tokens(self, x, c, h, w):
        tokens = self.node("Transpose", self.node("Reshape", x, self.constant([0, c, -1])), perm=[0, 2, 1])
        y = self.node("Transpose", self.node("MatMul", tokens, self.weights(c, 5)), perm=[0, 2, 1])
        return self.node("Reshape", y, self.constant([0, 5, h, w])), (5, h, w)

    def add_classifier(self, x, c, h, w):
        y = self.node("Gemm", self.node("Flatten", x), self.weights(6, c * h * w), transB=1)
        return self.node("Reshape", y, self.constant([0, 6, 1, 1])), (6, 1, 1)

    def add_upsampling(self, x, c, h, w):
        mode = self.draw.choice(["nearest", "linear"])
        return self.node("Resize", x, "", self.constant(np.float32([1, 1, 2, 1])), mode=mode), (c, 2 * h, w)

    def model(self):
        c, h, w = self.shapes["x"]
        declared = self.draw.choice([[2, c, h, w], ["n", c, h, w], ["n", c, "h", "w"]])
        return self.finished({"x": declared}, [[*self.shapes][-1], self.draw.choice([*self.shapes][1:])])
