"""What the tests share: models, oracles, and memory that exposes faults."""

import copy
import functools
import io
import os
import subprocess
import sys
import warnings
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest

import relaxvm
from relaxvm import cli, ir, pipeline
from relaxvm.codegen.algorithms.scatter import IN_PLACE
from relaxvm.codegen.cpu.templates import loops
from relaxvm.codegen.kernels.template import Template
from relaxvm.codegen.target import parse_target
from relaxvm.contrib_byoc.onnxruntime import runtime
from relaxvm.tools.verify.unsigned_weights import make_weights_unsigned
from relaxvm.vm import platform
from relaxvm.vm.context_pool import MODES, ContextPool
from relaxvm.vm.device import KernelCall
from relaxvm.vm.format.debug_info import KernelInfo
from tests import doubles
from tests.doubles.memory import fenced_bytes

onnxruntime = runtime.library()

NAIVE = Template("naive", loops.naive)
ON_A_GPU = bool(os.environ.get("RELAXVM_TEST_GPU"))
_LEVELS = ["x86-64", "x86-64-v3", "x86-64-v4"] if parse_target("llvm").level != "neon" else ["generic"]
RUNNABLE_TARGETS = [
    target
    for target in (f"llvm -mcpu={cpu}" for cpu in _LEVELS)
    if platform.host_features().issuperset(parse_target(target).features)
]
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
every_target = pytest.mark.parametrize("target", [*RUNNABLE_TARGETS, CUDA])
both_devices = pytest.mark.parametrize("target", ["llvm", CUDA])


def fenced_copy(array):
    copy = fenced_bytes(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def is_in_place(executable, kernel):
    return executable.program.debug_info.kernels.get(kernel, KernelInfo()).template == IN_PLACE


def run(executable, *args, threads=2):
    """The outputs, which must be the same from host code as when interpreted with reused storages poisoned.

    The double of a GPU runs blocks and threads in the opposite order the second time.
    """
    args = [fenced_copy(np.asarray(arg)) for arg in args]
    inputs = {spec.name: arg for spec, arg in zip(executable.inputs, args, strict=True)}
    outputs = relaxvm.VirtualMachine(executable, threads=threads).run(inputs)

    contexts = ContextPool(executable, threads=threads, mode="bytecode")
    device = contexts.idle[0].device

    def poison(call, call_args, perform):
        if call.callee in executable.program.kernels and not is_in_place(executable, call.callee):
            _, (*_, output), numbers = KernelCall.of(call, call_args)
            contents = output.numpy()  # of a GPU's tensor, a copy
            info = executable.program.debug_info.kernels.get(call.callee, KernelInfo())
            info.written_slice(contents.view(f"i{contents.itemsize}"), numbers)[...] = -1
            if executable.program.platform.is_cuda:
                device.queue.write(output.storage.address, contents)
        return perform()

    with doubles.running_backwards():
        again = contexts.call(executable.program.function("main"), args, poison)
    if ON_A_GPU and executable.program.offloads:  # each VM times cuDNN's engines for itself
        assert_close(outputs, again, rtol=1e-3, atol=1e-3)
        return outputs
    for compiled, interpreted in zip(outputs, again, strict=True):
        assert_equal(compiled, interpreted)
    return outputs


def assert_equal(actual, expected):
    """Before ml_dtypes 0.7, NumPy's comparison does not match two NaNs of bfloat16."""
    assert actual.dtype == expected.dtype
    if actual.dtype.name == "bfloat16":
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(actual, expected, strict=True)


class BothModes:
    """A VM that makes each call in both modes, and requires the same bits or the same error."""

    def __init__(self, executable, *args, **options):
        assert executable.program.host_code, "its bytecode was not translated"
        self._machines = [relaxvm.VirtualMachine(executable, *args, mode=mode, **options) for mode in MODES]
        calls = executable.program.function("main").calls()
        self._is_unseeded = any(call.callee.endswith("random_state") and call.args[0].value is None for call in calls)

    def run(self, inputs):
        outcomes = []
        for vm in self._machines:
            try:
                outcomes.append(vm.run(inputs))
            except relaxvm.Error as error:
                outcomes.append(error)
        assert self._is_unseeded or _bits(outcomes[0]) == _bits(outcomes[1]), "the modes differ"
        if isinstance(outcomes[0], relaxvm.Error):
            raise outcomes[0]
        return outcomes[0]


def _bits(value):
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tolist() if value.dtype == object else value.tobytes()
    return [*map(_bits, value)] if isinstance(value, list) else str(value)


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
    return pipeline.build(module, parse_target("llvm"), optimize=False, only_template=NAIVE)


def by_definition(module, *args):
    """The outputs of the primitives' naive definitions. As the oracle they are slow, and run only once."""
    executable = naive(module)
    inputs = {spec.name: fenced_copy(arg) for spec, arg in zip(executable.inputs, args, strict=True)}
    return relaxvm.VirtualMachine(executable, threads=1, mode="bytecode").run(inputs)


def onnx_model(text, opset=17, **initializers):
    """A model from ONNX's text syntax, given from the signature on."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]> test {text}')
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in initializers.items()
    )
    return model


def _session(model):
    model = copy.deepcopy(model) if isinstance(model, onnx.ModelProto) else onnx.load(model)
    make_weights_unsigned(model.graph)
    return runtime.open_session(model.SerializeToString(), 1)


def onnx_session(model):
    return functools.partial(_session(model).run, None)


def onnx_runtime(model, *args):
    session = _session(model)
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


def checked(model, *args, **options):
    """The model's executable, after comparing it with ONNX Runtime."""
    executable = relaxvm.compile(model, **options)
    assert_close(run(executable, *args), onnx_runtime(model, *args), atol=1e-4)
    return executable


def kernel_calls(executable):
    return [call for call in executable.program.functions["main"].calls() if call.is_kernel]


def kernel_names(executable):
    return [call.callee for call in kernel_calls(executable)]


def backends_used(executable):
    return [call.kind for call in kernel_calls(executable)]


def refusals(executable):
    return {refusal.node.name: refusal.reason for refusal in executable.program.refusals}


def saved_and_loaded(model, folder, *args, **options):
    relaxvm.compile(model, *args, **options).save(folder / "model.rvm")
    return relaxvm.load(folder / "model.rvm")


def in_a_new_process(*arguments, **environment):
    """Runs Python in the checkout."""
    root, variables = Path(__file__).parents[1], os.environ | environment
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=root, env=variables, capture_output=True, text=True, check=False, timeout=900)


def command(*arguments):
    """Runs the `relaxvm` command in this process, which saves a second of imports and shares the compiled kernels."""
    argv, stdout, stderr = ["relaxvm", *map(str, arguments)], io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", argv),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
        warnings.catch_warnings(action="default"),
        pytest.raises(SystemExit) as ending,
    ):
        cli.main()
    return subprocess.CompletedProcess(argv, ending.value.code, stdout.getvalue(), stderr.getvalue())


def transposes(model, folder):
    """How many are left after all the passes, fused or not."""
    relaxvm.compile(model, dump=folder)
    return next(folder.glob("*-fuse.txt")).read_text().count(" = transpose(")


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def python_calls(function, *args):
    """How many Python functions the call enters."""
    events = []
    sys.setprofile(lambda frame, event, arg: events.append(event))
    try:
        function(*args)
    finally:
        sys.setprofile(None)
    return events.count("call")
