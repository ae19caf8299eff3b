"""PyTorch's tensors as a VM's inputs."""

import numpy as np
import pytest
import torch

import relaxvm
from relaxvm import Error, ir
from tests.support import module_of


def widening(dtype):
    module = module_of(lambda x: ir.cast(x, "float32"), (dtype, ["n", "m"]))
    return relaxvm.VirtualMachine(relaxvm.compile(module))["main"]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int64", "uint8", "bool"])
def test_tensors_in_any_layout(dtype):
    main, whole = widening(dtype), torch.arange(24).reshape(4, 6).to(getattr(torch, dtype))
    for tensor in (whole, whole.T, whole[1:, 1::2], whole[:1].expand(3, 6), whole[:0]):
        np.testing.assert_array_equal(main(tensor), tensor.float().numpy(), strict=True)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"])
def test_eight_bit_floats(dtype):
    main = relaxvm.VirtualMachine(relaxvm.compile(module_of(lambda x: x, (dtype, [3]))))["main"]
    assert main(torch.tensor([0.5, -2, 3]).to(getattr(torch, dtype))).astype(float).tolist() == [0.5, -2, 3]


def test_a_lazily_negated_tensor():
    assert widening("float32")(torch.tensor([[1 + 2j]]).conj().imag).tolist() == [[-2]]


def test_what_cannot_be_read_names_its_fix():
    main, ones = widening("float32"), torch.ones(2, 2)
    for tensor, fix in [
        (ones.clone().requires_grad_(), r"detach\(\)"),
        (ones.double(), r"\.to\(torch\.float32\)"),
        (ones.to_sparse(), "strided"),
        (ones.to("meta"), "meta"),
        (ones.to(torch.complex64), "complex64"),
    ]:
        with pytest.raises(Error, match=f"input 'x0'.*{fix}"):
            main(tensor)
