"""Two operators of one's own: a generated kernel, and a call of a Python function."""

import numpy as np
import onnx

import relaxvm
from relaxvm import ir


@relaxvm.onnx_op("Lag", domain="example")
def lag(x, *, by=1):
    return ir.compute(x.shape, lambda i, j: x[i, j] - x[i, (j + by) % x.shape[1]])


@relaxvm.onnx_op("Sorted", domain="example")
def in_order(x):
    return ir.call_packed("example.sort", x, dtype=x.dtype, shape=x.shape)


relaxvm.register_function("example.sort", lambda x: np.sort(x, axis=-1))

MODEL = """<ir_version: 10, opset_import: ["" : 17, "example" : 1]>
steps (float[rows, columns] x) => (float[rows, columns] y) {
    differences = example.Lag<by = 2>(x)
    positive = Relu(differences)
    y = example.Sorted(positive)
}"""

if __name__ == "__main__":
    vm = relaxvm.VirtualMachine(relaxvm.compile(onnx.parser.parse_model(MODEL)))
    x = np.float32([[3, 1, 4, 1, 5], [9, 2, 6, 5, 3]])
    print(vm["main"](x))
    print(vm.profile("main", x))
