"""Reports that the tests of views share."""

from pathlib import Path

from relaxvm import Report
from tests.support import normal, onnx_model

TVM = Report.from_json(Path(__file__).with_name("tvm-resnet18-cudnn.json").read_text())
SCRIPT = "<script>window.hacked=1</script><img src=x onerror=window.hacked=1>\"'</td></svg>"
HOSTILE = [SCRIPT, "=cmd()", "*/ x; \n#include <evil>\n//"]


def hostile_model():
    """Its nodes, its input and its dimension have names that would be code if they were not escaped."""
    model = onnx_model(
        "(float[n, 8] x) => (y) { a = MatMul(x, w)  b = MatMul(a, v)  y = Softmax(b) }", w=normal(8, 9), v=normal(9, 7)
    )
    for node, name in zip(model.graph.node, HOSTILE, strict=True):
        node.name = name
    model.graph.input[0].name = model.graph.node[0].input[0] = SCRIPT + "x"
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = SCRIPT + HOSTILE[2]
    return model
