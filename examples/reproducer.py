"""One layer, built without ONNX, compiled and profiled."""

import numpy as np

import relaxvm
from relaxvm import ir

weight = np.random.default_rng(0).standard_normal((64, 3, 3, 32), np.float32)
module = ir.Module()


@module.function(image=("float32", ["batch", 56, 56, 32]))
def main(image: ir.Value) -> ir.Value:
    return ir.relu(ir.conv(image, weight, padding=1) + 0.5)


print(module)
vm = relaxvm.VirtualMachine(relaxvm.compile(module))
print(vm.profile("main", np.ones((1, 56, 56, 32), np.float32)))
