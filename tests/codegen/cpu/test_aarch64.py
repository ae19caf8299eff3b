"""Cross-compiled files, loaded and run by the whole VM on an emulated AArch64 machine."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import relaxvm
from tests import requirements
from tests.decoders import Decoder
from tests.random_graphs.graphs import RandomGraph
from tests.support import assert_close, normal, onnx_model, onnx_runtime

ARM = "llvm -mtriple=aarch64-linux-gnu"
SCRIPT = """
import pathlib, platform, sys, numpy as np, relaxvm
assert platform.machine() == "aarch64"
for path in pathlib.Path(sys.argv[1]).glob("*.rvm"):
    try:
        vm = relaxvm.VirtualMachine(relaxvm.load(path), threads=2)
        np.savez(path.with_suffix(".out.npz"), *vm.run(dict(np.load(path.with_suffix(".npz")))))
    except relaxvm.Error as error:
        print(path.stem, error)
"""


def weights(**shapes):
    return {name: normal(*shape, seed=len(name)) / np.float32(np.sqrt(max(shape))) for name, shape in shapes.items()}


def cnn():
    text = """(float[n, 3, h, w] x) => (y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, stem)  b = Relu(a)
        c = Conv<pads = [1, 1, 1, 1]>(b, dense)  d = Add(b, c)  e = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(d)
        f = Conv<group = 32, pads = [1, 1, 1, 1]>(e, depthwise)  g = HardSwish(f)  i = Conv(g, pointwise)
        j = GlobalAveragePool(i)  k = Flatten(j)  l = Gemm(k, classes)  y = Softmax(l) }"""
    filters = weights(stem=(32, 3, 3, 3), dense=(32, 32, 3, 3), depthwise=(32, 1, 3, 3), pointwise=(20, 32, 1, 1))
    return onnx_model(text, **filters, **weights(classes=(20, 10))), normal(2, 3, 30, 27)


def transformer_layer():
    heads = "  ".join(
        f"{name}0 = MatMul(x, w{name})  {name}1 = Reshape({name}0, split)  {name} = Transpose<perm = {perm}>({name}1)"
        for name, perm in [("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3])]
    )
    text = f"""(float[n, t, 64] x) => (y) {{ {heads}
        s = MatMul(q, k)  scaled = Mul(s, scale)  p = Softmax(scaled)  o = MatMul(p, v)
        ot = Transpose<perm = [0, 2, 1, 3]>(o)  joined = Reshape(ot, join)  mixed = MatMul(joined, wo)
        r = Add(x, mixed)  h = LayerNormalization(r, gain)  wide = MatMul(h, up)  g = Gelu(wide)
        narrow = MatMul(g, down)  r2 = Add(h, narrow)  y = LayerNormalization(r2, gain) }}"""
    constants = weights(up=(64, 128), down=(128, 64), gain=(64,))
    constants |= {f"w{name}": normal(64, 64, seed=ord(name)) / 8 for name in "qkvo"}
    shapes = {"split": np.int64([0, 0, 4, 16]), "join": np.int64([0, 0, 64]), "scale": np.float32(0.25)}
    return onnx_model(text, 20, **constants, **shapes), normal(2, 21, 64)


def integer_product():
    numbers = np.random.default_rng(0).integers(0, 256, (2, 40, 40)).astype(np.uint8)
    return onnx_model("(uint8[n, 40] x) => (y) { y = MatMulInteger(x, w) }", w=numbers[1]), numbers[0]


def block_product(bits):
    """Its input is exact in 8 bits."""
    numbers = np.random.default_rng(0)
    text = f"""(float[n, 64] x) => (y) {{
        y = com.microsoft.MatMulNBits<K = 64, N = 20, bits = {bits}, block_size = 32>(x, codes, scales, zeros) }}"""
    codes, zeros = (numbers.integers(0, 256, shape, np.uint8) for shape in ((20, 2, 4 * bits), (20, bits // 4)))
    model, x = (
        onnx_model(text, codes=codes, scales=normal(20, 2) / 2**bits, zeros=zeros),
        numbers.integers(-127, 127, (15, 64)),
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    x[:, ::32] = 127
    return model, np.float32(x / 128)


def emulate(folder, cpu, builds):
    """What the VM refused, after checking every result that it gave."""
    for name, (executable, _, *args) in builds.items():
        executable.save(folder / f"{name}.rvm")
        np.savez(folder / name, **{spec.name: arg for spec, arg in zip(executable.inputs, args, strict=True)})
    variables = {"PATH": os.environ["PATH"], "QEMU_CPU": cpu, "OPENBLAS_NUM_THREADS": "1"}
    command, checkout = [*requirements.arm_python(), "-c", SCRIPT, folder], Path(__file__).parents[3]
    result = subprocess.run(command, cwd=checkout, env=variables, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    refused = dict(line.split(" ", 1) for line in result.stdout.splitlines())
    for name, (_, *case) in builds.items():
        if name not in refused:
            assert_close(np.load(folder / f"{name}.out.npz").values(), onnx_runtime(*case), atol=1e-4)
    return refused


def test_a_cnn_and_a_transformer_layer_are_right_and_use_neon(tmp_path):
    builds = {}
    for make in (cnn, transformer_layer):
        (model, x), dump = make(), tmp_path / make.__name__
        builds[make.__name__] = relaxvm.compile(model, ARM, dump=dump), model, x
        products = [path for path in dump.glob("kernels/*.s") if re.search("conv|matmul|attention", path.name)]
        assert len(products) >= 4
        assert all(re.search(r"fmla\s+v\d+\.4s", path.read_text()) for path in products)
    for seed in range(6):
        model = (graph := RandomGraph(seed)).model()
        builds[f"random{seed}"] = relaxvm.compile(model, ARM), model, *graph.inputs(0)
    model, x = integer_product()
    builds["dots"] = relaxvm.compile(model, f"{ARM} -mattr=+dotprod"), model, x
    assert emulate(tmp_path, "max", builds) == {}


def test_an_older_cpu_refuses_the_dot_product_or_picks_the_variant_without_it(tmp_path):
    model, x = integer_product()
    targets = {
        "dots": f"{ARM} -mattr=+dotprod",
        "any": ["llvm -mtriple=x86_64-linux-gnu", f"{ARM} -mattr=+dotprod", ARM],
    }
    refused = emulate(
        tmp_path, "cortex-a72", {name: (relaxvm.compile(model, item), model, x) for name, item in targets.items()}
    )
    assert [*refused] == ["dots"] and "this CPU lacks dotprod" in refused["dots"]


@pytest.mark.parametrize("triple", ["arm64-apple-darwin", "x86_64-apple-darwin"])
def test_code_for_macos_comes_as_mach_o(triple):
    kernels = relaxvm.compile(cnn()[0], f"llvm -mtriple={triple}").program.kernels.values()
    assert {kernel.code[:4] for kernel in kernels} == {b"\xcf\xfa\xed\xfe"}


@pytest.mark.slow
def test_quantized_weights_and_a_step_over_a_cache_are_right(tmp_path):
    builds, decoder = {}, Decoder("concat")
    for bits, is_rounded in [(4, False), (4, True), (8, True)]:
        model, x = block_product(bits)
        executable = relaxvm.compile(model, f"{ARM} -mcpu=neoverse-n1", int8_activations=is_rounded)
        assert ("dotprod" in executable.program.platform.features) == is_rounded
        builds[f"blocks-{bits}-{is_rounded}"] = executable, model, x
    *_, token = decoder.steps([90, 1])
    cache = [normal(1, 2, 90, 16, seed=number) for number in range(4)]
    builds["step"] = relaxvm.compile(decoder.model, ARM, state="auto"), decoder.model, *token.values(), *cache
    assert emulate(tmp_path, "neoverse-n1", builds) == {}
