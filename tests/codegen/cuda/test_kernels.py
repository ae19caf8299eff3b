"""Generated CUDA C: what NVRTC makes of it, and whether the checks on it can fail."""

import functools
import pickle
import re
import subprocess
from unittest import mock

import numpy as np
import pytest

import relaxvm
from relaxvm import Error, ir
from relaxvm.codegen.cuda import compiler
from relaxvm.codegen.cuda.templates import block_tile
from relaxvm.ir import ops
from relaxvm.ir.builder import emit
from relaxvm.ir.window import make_window
from tests import requirements, shortcuts
from tests.support import assert_close, in_a_new_process, kernel_calls, module_of, normal, run


def attention(query, key, value):
    mask = np.where(np.arange(70) < 66, -np.inf, 0).astype(query.dtype)  # the first tile of keys is wholly masked
    return emit(ops.ATTENTION, query, key, value, mask, scale=0.3, nan_to_zero=False)


def random_array(shape, dtype, seed=0):
    if "float" in dtype:
        return normal(*shape, dtype=dtype, seed=seed)
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8).view(dtype)


def requantized(x):
    zero_point = ir.constant(3, x.dtype)
    wide = ops.dequantize(x, ir.constant(0.5, "float32"), zero_point)
    return ops.quantize(ir.relu(wide), ir.constant(0.4, "float32"), zero_point)


def byte_matmul(x, weights):
    return emit(ops.MATMUL, x, weights, widen=True)


def byte_conv(x, filters, groups=1):
    weights = random_array((filters, 3, 3, x.shape[-1] // groups), "int8")
    return emit(ops.CONV, x, weights, window=make_window(x.shape[1:3], 3, 1, 1, 1), groups=groups, fill=7)


# Between them they reach every branch of every template, at sizes that leave tails.
CASES = {
    "flat": (lambda x, y: ir.gelu(x * y), (5, 7, 31), (31,)),
    "gather": (lambda x: ir.gather(x, ir.cast(ir.iota(x.shape[0]), "int32") * -1), (9, 24)),
    "concat": (
        lambda x: ir.concat([x, ir.pad(ir.reshape(x, (-1, 2, 24)), [(0, 0), (1, 0), (0, 0)], "wrap")], 1),
        (5, 2, 24),
    ),
    "transpose": (lambda x: ir.transpose(x, (0, 2, 1)) + 1, (2, 45, 70)),
    "pool": (lambda x: ir.pool(x, "max", 3, strides=2, padding=1), (2, 9, 9, 16)),
    "depthwise": (lambda x: ir.conv(x, normal(12, 3, 3, 1, dtype=x.dtype), padding=1, groups=12), (2, 5, 6, 12)),
    "short softmax": (ir.softmax, (37, 5)),
    "warp softmax": (lambda x: ir.softmax(x, log=True), (130, 200)),
    "block softmax": (ir.softmax, (3, 1001)),
    "long layer norm": (ir.layer_norm, (2, 20000)),
    "cumsum": (lambda x: ir.cumsum(x * 0.1, 1), (5, 75)),
    "row sum": (lambda x: ir.reduce_mean(x, [0, 2]), (3, 9, 40)),
    "column sum": (lambda x: ir.reduce_max(x, [1, 2]), (2, 7, 9, 45)),
    "few rows": (lambda x: x @ (normal(300, 45, dtype=x.dtype) / 17), (1, 300)),
    "matmul": (lambda x, y: x @ ir.transpose(y, (0, 2, 1)) * 0.1, (2, 130, 21), (2, 133, 21)),
    "conv": (lambda x: ir.relu(ir.conv(x, normal(72, 3, 3, 8, dtype=x.dtype) / 8, padding=1)), (2, 9, 8, 8)),
    "attention": (attention, (2, 35, 24), (2, 24, 70), (2, 70, 150)),
}
# Their first input is int8 or uint8, and any other is int8.
BYTE_CASES = {
    "byte flat": (requantized, (5, 7, 31)),
    "byte transpose": (lambda x: ir.transpose(x, (0, 2, 1)), (2, 45, 70)),
    "byte pool": (lambda x: ir.pool(x, "max", 3, strides=2, padding=1), (2, 9, 9, 16)),
    "byte depthwise": (lambda x: byte_conv(x, 12, groups=12), (2, 5, 6, 12)),
    "byte few rows": (lambda x: byte_matmul(x, ir.constant(random_array((300, 45), "int8"))), (1, 300)),
    "byte matmul": (byte_matmul, (2, 130, 21), (2, 21, 133)),  # whose words are put together from single bytes
    "byte conv": (lambda x: byte_conv(x, 72), (2, 9, 8, 8)),  # whose words are loaded whole
}
EVERY_CASE = CASES | BYTE_CASES


def case(name, dtype="float32", is_dynamic=False):
    body, *shapes = EVERY_CASE[name]
    types = [dtype] + ["int8" if name in BYTE_CASES else dtype] * (len(shapes) - 1)
    arrays = [random_array(*pair, seed) for seed, pair in enumerate(zip(shapes, types, strict=True))]
    shape = ["n", *shapes[0][1:]] if is_dynamic and name != "attention" else shapes[0]
    return module_of(body, (dtype, shape), *arrays[1:]), arrays


def build(name, dtype="float32", is_dynamic=False, target="cuda"):
    """An executable for a GPU, its inputs, and the CPU's results."""
    module, arrays = case(name, dtype, is_dynamic)
    return relaxvm.compile(module, target), arrays, run(relaxvm.compile(module), *arrays)


@functools.cache
def both_builds(name):
    dynamic_type, static_type = ("uint8", "int8") if name in BYTE_CASES else ("float16", "float32")
    dynamic = build(name, dynamic_type, is_dynamic=True)
    with mock.patch.object(block_tile, "PROCESSORS", 1):  # for the largest tiles
        target = "cuda -arch=sm_75" if name in BYTE_CASES else "cuda"  # which has no tensor cores for bytes
        return dynamic, build(name, static_type, target=target)


def check(executable, arrays, expected):
    assert_close(run(executable, *arrays), expected, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("name", EVERY_CASE)
def test_every_template(name):
    for each in both_builds(name):
        check(*each)


def plant(monkeypatch, pattern, replacement, count=0):
    compile_source = compiler.compile_source

    def with_fault(source, target):
        faulty, places = re.subn(pattern, replacement, source, count=count)
        if not places:
            pytest.fail("there is nowhere to plant the fault")
        return compile_source(faulty, target)

    monkeypatch.setattr(compiler, "compile_source", with_fault)


@pytest.mark.parametrize(
    ("name", "barrier"),
    [
        *((name, 0) for name in ("transpose", "block softmax", "column sum")),
        *(("conv", number) for number in range(2)),
        *(("attention", number) for number in range(5)),
    ],
)
def test_each_dropped_barrier_is_caught(name, barrier, double, monkeypatch):
    numbers = iter(range(99))
    plant(monkeypatch, r"__syncthreads\(\);", lambda match: "" if next(numbers) == barrier else match[0])
    with pytest.raises(AssertionError, match=r"not equal|Not equal"):
        check(*build(name))


def test_a_barrier_that_some_threads_skip_is_caught(double, monkeypatch):
    plant(monkeypatch, r"__syncthreads\(\);", r"if (threadIdx.x > 40) \g<0>")
    with pytest.raises(Error, match="cuStreamSynchronize failed"):
        check(*build("transpose"))
    assert "wait in different places" in double.faults.pop()


@pytest.mark.parametrize("assembles", [True, False])
def test_the_double_has_the_assemblers_limit_on_shared_memory(assembles, double, monkeypatch):
    if not assembles:
        shortcuts.stop_at_ptx(monkeypatch)

    def compile_with(floats):
        with monkeypatch.context() as patch:
            plant(patch, r"square0\[1056\]", f"square0[{floats}]")
            relaxvm.compile(case("transpose")[0], "cuda")

    compile_with(12288)
    with pytest.raises((Error, AssertionError), match="uses too much shared data"):
        compile_with(12289)


_RUN_BUILDS = """
import pathlib, pickle, sys, numpy as np, relaxvm
from relaxvm.vm.cuda import memory
from tests import doubles
doubles.install(None)
memory.block_size_for = lambda size: size
for executable, arrays, (expected,) in pickle.loads(pathlib.Path(sys.argv[1]).read_bytes()):
    vm = relaxvm.VirtualMachine(executable)
    replayed = vm["main"](*arrays)
    vm.set_instrument(lambda *_: None)
    with doubles.running_backwards():
        np.testing.assert_array_equal(vm["main"](*arrays), replayed)
    rtol, atol = {"float32": (1e-4, 1e-4), "float16": (2e-3, 1e-3)}.get(expected.dtype.name, (0, 0))
    np.testing.assert_allclose(replayed, expected, rtol, atol)
    print("clean")
"""


def under_sanitizers(builds, folder):
    """The new process only runs them, because compiling is several times slower there."""
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libubsan.so", "libstdc++.so")
    ]
    options = "detect_leaks=0:protect_shadow_gap=0:alloc_dealloc_mismatch=0"
    (folder / "builds").write_bytes(pickle.dumps(builds))
    return in_a_new_process("-c", _RUN_BUILDS, folder / "builds", LD_PRELOAD=" ".join(runtimes), ASAN_OPTIONS=options)


def test_the_templates_are_clean_under_the_sanitizers(double, tmp_path):
    builds = [each for name in EVERY_CASE for each in both_builds(name)]
    result = under_sanitizers(builds, tmp_path)
    assert (result.returncode, result.stdout.split()) == (0, ["clean"] * len(builds)), result.stderr


@pytest.mark.parametrize(
    ("name", "pattern", "replacement", "report"),
    [
        ("flat", r"out\[(element_\d+)\]", r"out[\1 + 1]", "heap-buffer-overflow"),
        ("transpose", r"square0\[1056\]", "square0[1054]", "out of bounds|global-buffer-overflow"),
        ("pool", r"&in0\[", "&in0[1 + ", "misaligned address"),
    ],
    ids=["an overrun by one element", "an overrun of shared memory", "a misaligned vector"],
)
def test_the_sanitizers_catch(name, pattern, replacement, report, double, monkeypatch, tmp_path):
    plant(monkeypatch, pattern, replacement)
    result = under_sanitizers([build(name)], tmp_path)
    assert re.search(report, result.stderr), result.stderr
    assert result.returncode


def everything(names, dtype):
    modules = [case(name, dtype)[0] for name in names]
    functions = [module.functions["main"] for module in modules]
    for number, function in enumerate(functions):
        function.name = f"case{number}"
    return ir.Module(functions)


@pytest.mark.parametrize(
    ("architecture", "dtype"), [(75, "float32"), (75, "int8"), (86, "int8"), (90, "float16"), (100, "float64")]
)
def test_every_kernel_compiles_to_machine_code_without_spills(architecture, dtype, tmp_path, monkeypatch):
    requirements.cuda()
    monkeypatch.setattr(block_tile, "PROCESSORS", 1)
    names = BYTE_CASES if dtype == "int8" else CASES
    executable = relaxvm.compile(everything(names, dtype), f"cuda -arch=sm_{architecture}", dump=tmp_path)
    assert re.findall(r"(\d+) bytes spill stores", (tmp_path / "nvrtc.log").read_text()) == ["0"] * len(names)
    assert executable.program.images["cubin"].startswith(b"\x7fELF")
    assert f".target sm_{architecture}".encode() in executable.program.images["ptx"]
    assert (b"dp4a." in executable.program.images["ptx"]) == (dtype == "int8" and architecture < 80)
    assert (b"mma.sync" in executable.program.images["ptx"]) == (architecture in (86, 90))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_elementwise_kernels_move_sixteen_bytes_at_a_time(dtype, tmp_path):
    requirements.cuda()
    module = module_of(lambda x, y, bias: ir.relu(x + y + bias), *[(dtype, ["n", 7, 64])] * 2, (dtype, [64]))
    relaxvm.compile(module, "cuda -arch=sm_90", dump=tmp_path)
    accesses = re.findall(r"\b(?:ld|st)\.global\S*", (tmp_path / "kernels.ptx").read_text())
    assert len(accesses) == 4
    assert all(re.search(r"\.(v4\.[bfu]32|v2\.[bu]64)$", access) for access in accesses)


def test_indices_are_32_bit_only_where_that_is_enough(tmp_path):
    requirements.cuda()

    def types_of_element_numbers(rows):
        relaxvm.compile(module_of(ir.relu, ("float32", [rows, 1024])), "cuda -arch=sm_90", dump=tmp_path)
        source = (tmp_path / "kernels.cu").read_text()
        (index,) = re.findall(r"&out\[(?:\(int64\))?(\w+)", source)
        return "int64" if "&out[(int64)" in source or f"int64 {index} =" in source else "int32"

    assert [*map(types_of_element_numbers, [2**20, 2**21 + 1, "n"])] == ["int32", "int64", "int64"]


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("cuda -arch=90", "write it like sm_90"),
        ("cuda -mcpu=haswell", "unknown option '-mcpu=haswell'.*-arch"),
        ("cuda -arch=sm_20", "cannot compile for sm_20; it knows .*sm_90"),
    ],
)
def test_unknown_gpus_are_refused(target, message):
    requirements.cuda()
    with pytest.raises(Error, match=message):
        relaxvm.compile(module_of(ir.relu, normal(2)), target)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("body", "dtype", "declared", "shapes"),
    [
        (lambda x: ir.reduce_mean(x * x), "float16", ["n", 3], [(5000, 3), (1, 3)]),
        (lambda x: ir.reduce_max(-abs(x), 1), "float32", [2, 40001], [(2, 40001)]),
        (lambda x: ir.reduce_sum(x, [0, 2]), "int8", [3, 5, "n"], [(3, 5, 3001), (3, 5, 0)]),
    ],
    ids=["mean", "max", "sum"],
)
def test_a_large_reduction_uses_many_blocks(body, dtype, declared, shapes):
    module = module_of(body, (dtype, declared))
    executable, on_cpu = relaxvm.compile(module, "cuda"), relaxvm.compile(module)
    first, *_ = kernel_calls(executable)
    assert first.args[-2].value >= 8  # its blocks
    for x in (random_array(shape, dtype) for shape in shapes):
        check(executable, [x], run(on_cpu, x))
