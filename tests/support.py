"""What the tests share: models, oracles, and memory that exposes faults."""

import ctypes
import mmap

import numpy as np
import onnx
import onnxruntime
import pytest

import relaxvm
from relaxvm import ir, pipeline
from relaxvm.codegen.target import parse_target
from relaxvm.vm import native

_LEVELS = ["x86-64", "x86-64-v3", "x86-64-v4"] if parse_target("llvm").level != "neon" else ["generic"]
RUNNABLE_TARGETS = [
    target
    for target in (f"llvm -mcpu={cpu}" for cpu in _LEVELS)
    if native.host_features().issuperset(parse_target(target).features)
]
every_target = pytest.mark.parametrize("target", RUNNABLE_TARGETS)

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def fenced_bytes(size):
    """Bytes of 0xFF that end where an unreadable page begins."""
    pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    whole = np.frombuffer(mmap.mmap(-1, pages + mmap.PAGESIZE, mmap.MAP_PRIVATE), np.uint8)
    assert _mprotect(whole.ctypes.data + pages, mmap.PAGESIZE, 0) == 0
    whole[:pages] = 0xFF
    return whole[pages - size : pages]


def fenced_copy(array):
    copy = fenced_bytes(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def run(executable, *args, threads=2):
    """The outputs, which must be the same when replayed as when interpreted with reused storages poisoned."""
    args = [fenced_copy(np.asarray(arg)) for arg in args]
    inputs = {spec.name: arg for spec, arg in zip(executable.inputs, args, strict=True)}
    vm = relaxvm.VirtualMachine(executable, threads=threads)
    outputs = vm.run(inputs)

    def poison(name, before, call_args, result):
        if before and not name.startswith("vm.builtin.") and name not in executable._functions:
            ctypes.memset(call_args[-1].ctypes.data, 0xFF, call_args[-1].nbytes)

    vm.set_instrument(poison)
    for replayed, interpreted in zip(outputs, vm.run(inputs), strict=True):
        np.testing.assert_array_equal(replayed, interpreted, strict=True)
    return outputs


def module_of(body, *types):
    """A module whose `main` is `body`. A type is an example array, or (dtype, shape)."""
    module = ir.Module()
    specs = [(item.dtype, item.shape) if isinstance(item, np.ndarray) else item for item in types]

    @module.function(**{f"x{number}": spec for number, spec in enumerate(specs)})
    def main(*args):
        return body(*args)

    return module


def evaluate(body, *arrays, target="llvm"):
    return run(relaxvm.compile(module_of(body, *arrays), target), *arrays)


def naive(module):
    return pipeline.build(module, parse_target("llvm"), optimize=False, use_templates=False)


def onnx_model(text, opset=17, **initializers):
    """A model from ONNX's text syntax, given from the signature on."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]> test {text}')
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in initializers.items()
    )
    return model


def onnx_runtime(model, *args):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    return session.run(None, {info.name: arg for info, arg in zip(session.get_inputs(), args, strict=True)})


def assert_close(actual, expected, rtol=1e-4, atol=1e-5):
    for ours, theirs in zip(actual, map(np.asarray, expected), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if ours.dtype.kind != "f":
            np.testing.assert_array_equal(ours, theirs)
        elif ours.dtype == np.float16:
            np.testing.assert_allclose(ours, theirs, rtol=max(rtol, 2e-3), atol=max(atol, 1e-3))
        else:
            np.testing.assert_allclose(ours, theirs, rtol=rtol, atol=atol)


def checked(model, *args):
    """The model's executable, after comparing it with ONNX Runtime."""
    executable = relaxvm.compile(model)
    assert_close(run(executable, *args), onnx_runtime(model, *args), atol=1e-4)
    return executable


def kernel_calls(executable):
    return [call for call in executable._functions["main"].calls() if call.is_kernel]


def kernel_names(executable):
    return [call.callee for call in kernel_calls(executable)]


def transposes(model, folder):
    """How many are left after all the passes, fused or not."""
    relaxvm.compile(model, dump=folder)
    return next(folder.glob("*-fuse.txt")).read_text().count(" = transpose(")


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)
