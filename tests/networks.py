"""Small networks of the kinds that users have."""

import numpy as np

from benchmarks.models import Network
from tests.support import normal, onnx_model


def mobilenet_block():
    net = Network(side=14)

    def layer(x, name, *geometry):
        return net.batch_norm(net.conv(x, name, *geometry), f"{name}.bn")

    x = net.relu6(layer("data", "stem", 16, 3))
    y = net.relu6(layer(net.relu6(layer(x, "expand", 96, 1)), "depthwise", 96, 3, 1, 96))
    return net.finish(net.node("Add", "add", x, layer(y, "project", 16, 1)), ["batch", 16, 14, 14])


def transformer_layer():
    """As exporters write BERT's, with a mask that adds the least float32."""
    heads = "\n".join(
        f"""{name}0 = MatMul(x, w{name})  {name}1 = Add({name}0, b{name})  {name}2 = Reshape({name}1, split)
        {name} = Transpose<perm={perm}>({name}2)"""
        for name, perm in {"q": [0, 2, 1, 3], "k": [0, 2, 3, 1], "v": [0, 2, 1, 3]}.items()
    )
    text = f"""(float[batch, length, 64] x, float[batch, length] mask) => (float[batch, length, 64] y) {{
        {heads}
        masked = Sub(one, mask)  penalty = Mul(masked, least)  bias = Unsqueeze(penalty, middle)
        dots = MatMul(q, k)  scaled = Div(dots, four)  scores = Add(scaled, bias)  weights = Softmax(scores)
        mixed = MatMul(weights, v)  turned = Transpose<perm=[0, 2, 1, 3]>(mixed)  joined = Reshape(turned, join)
        o0 = MatMul(joined, wo)  o1 = Add(o0, bo)  o2 = Add(o1, x)  n = LayerNormalization(o2, gain, bo)
        u0 = MatMul(n, wu)  u1 = Add(u0, bu)  u = Gelu(u1)
        d0 = MatMul(u, wd)  d1 = Add(d0, bd)  d2 = Add(d1, n)  y = LayerNormalization(d2, gain, bd) }}"""
    shapes = dict.fromkeys("qkvo", (64, 64)) | {"u": (64, 200), "d": (200, 64)}
    constants = {"split": [0, 0, 4, 16], "join": [0, 0, 64], "middle": [1, 2], "gain": normal(64) / 4 + 1}
    constants |= {"one": np.float32(1), "four": np.float32(4), "least": np.finfo(np.float32).min}
    for seed, (name, shape) in enumerate(shapes.items()):
        constants |= {f"w{name}": normal(*shape, seed=seed) / shape[0] ** 0.5, f"b{name}": normal(shape[1], seed=seed)}
    return onnx_model(text, 20, **constants)
