"""Exported folders, built with gcc and run."""

import re
import shutil
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import relaxvm
from benchmarks import models
from relaxvm import ir
from relaxvm.codegen.cpu import dot_instructions, target
from relaxvm.vm import platform
from tests import requirements
from tests.support import assert_close, command, module_of, normal, onnx_model
from tests.test_models import downloaded
from tests.vm.host.test_modes import RELEASED, while_loop

SANITIZED = "CFLAGS=-O1 -g -Wall -Wextra -Werror -fsanitize=address,undefined -fno-sanitize-recover=all"


def lookups():
    text = "(float[n, 64] x, int64[k] ids) => (y, z) { y = Neg(x)  rows = Gather(table, ids)  z = MatMul(rows, w) }"
    return onnx_model(text, table=np.full((9, 512), 2**-10, np.float32), w=np.ones((512, 256), np.float32))


def shell(folder, *words):
    return subprocess.run([*map(str, words)], cwd=folder, capture_output=True, text=True, check=False, timeout=300)


def built(executable, folder, *make_words, name="model"):
    requirements.compilers()
    executable.save(folder.with_suffix(".rvm"))
    exported = command("export", folder.with_suffix(".rvm"), "-o", folder, "--name", name)
    assert exported.returncode == 0, exported.stderr
    made = shell(folder, "make", *make_words)
    assert (made.returncode, made.stderr) == (0, "")
    return folder


def example(folder, *arrays, runner=()):
    for number, array in enumerate(arrays):
        np.save(folder / f"in{number}.npy", array)
    return shell(folder, *runner, "./example", *(f"in{number}.npy" for number in range(len(arrays))))


def outputs_of(folder, *arrays, runner=()):
    result = example(folder, *arrays, runner=runner)
    assert (result.returncode, result.stderr) == (0, "")
    return [np.load(path) for path in sorted(folder.glob("out*.npy"))]


def assert_same_bits(folder, executable, inputs):
    ours = outputs_of(folder, *(inputs[spec.name] for spec in executable.inputs))
    for exported, expected in zip(ours, relaxvm.VirtualMachine(executable).run(inputs), strict=True):
        assert (exported.dtype, exported.shape) == (expected.dtype, expected.shape)
        assert exported.tobytes() == expected.tobytes()


@pytest.fixture(scope="module")
def loop(tmp_path_factory):
    executable = relaxvm.compile(while_loop())
    return executable, built(executable, tmp_path_factory.mktemp("export") / "second", SANITIZED, name="second")


def test_a_loop_gives_the_bits_of_the_vm(loop):
    executable, folder = loop
    for size, limit in [(3, 10), (5000, 40), (0, -np.inf)]:
        assert_same_bits(folder, executable, {"x": normal(size), "limit": np.float32(limit)})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "inputs"), [("resnet18", models.images), ("minilm", models.tokens), ("piper", models.phonemes)]
)
def test_a_real_model_gives_the_bits_of_the_vm(name, inputs, tmp_path):
    executable = relaxvm.compile(downloaded(models.MODELS[name]))
    folder = built(executable, tmp_path / "folder")
    for size in (1, 3):
        assert_same_bits(folder, executable, inputs(size))
    needed = re.findall(r"NEEDED.*\[(\S+?)\.so", shell(folder, "readelf", "-d", "libmodel.so").stdout)
    assert {name for name in needed if not name.startswith("ld-")} <= {"libc", "libm", "libpthread"}


def test_the_readme_shows_a_program_that_runs(tmp_path):
    readme = (Path(__file__).parents[3] / "README.md").read_text(encoding="utf-8")
    (tmp_path / "main.c").write_text(re.search(r"```c\n(.*?)```", readme, re.DOTALL)[1])
    model = onnx_model("(float[n, 3, 224, 224] x) => (y) { y = Sigmoid(x) }")
    built(relaxvm.compile(model), tmp_path / "resnet", name="resnet")
    assert shell(tmp_path, *re.search(r"^gcc .*", readme, re.MULTILINE)[0].split()).stderr == ""
    assert shell(tmp_path, "./main").stdout == "0.500000\n"


@pytest.mark.parametrize("compiler", ["gcc", "g++"])
@pytest.mark.sampled
def test_two_models_serve_threads_and_bad_inputs_without_leaks(loop, compiler):
    """From C they are shared libraries, and from C++ static ones."""
    root = loop[1].parent
    built(relaxvm.compile(lookups()), root / "first", SANITIZED, "libfirst.so", "static", name="first")
    assert shell(root / "second", "make", SANITIZED, "static").returncode == 0
    libraries = [root / name / f"lib{name}.{'so' if compiler == 'gcc' else 'a'}" for name in ("first", "second")]
    flags = ["-fsanitize=address,undefined", "-Wall", "-Werror", "-pthread", "-Ifirst", "-Isecond"]
    flags += [f"-Wl,-rpath,{library.parent}" for library in libraries]
    made = shell(root, compiler, *flags, Path(__file__).with_name("stress.c"), *libraries, "-lm", "-o", "stress")
    assert made.returncode == 0, made.stderr
    result = shell(root, "./stress")
    assert (result.returncode, result.stdout, result.stderr) == (0, "done\n", "")


def test_sessions_keep_fork_and_reset_their_state_without_leaks(tmp_path):
    text = """(float[b, k] x, int64 at, float[b, n] past, float[1] calls) => (y, present, new_calls) {
        present = Concat<axis = 1>(past, x)  new_calls = Add(calls, thousand)
        row = Gather<axis = 1>(present, at)  y = Add(row, calls) }"""
    executable = relaxvm.compile(onnx_model(text, thousand=np.float32(1000)), state="auto")
    folder = built(executable, tmp_path / "folder", SANITIZED, "static")
    assert printed_by("sessions.c", folder) == "done\n"


def printed_by(source, folder):
    flags = ["-fsanitize=address,undefined", "-Wall", "-Werror", "-pthread", "-I."]
    made = shell(folder, "gcc", *flags, Path(__file__).with_name(source), "libmodel.a", "-lm", "-o", "program")
    assert made.returncode == 0, made.stderr
    result = shell(folder, "./program")
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_registered_functions_are_called_and_checked_without_leaks(tmp_path):
    module = module_of(lambda x: ir.call_packed("reverse", x, dtype=x.dtype, shape=x.shape) + 1, ("float32", ["n"]))
    folder = built(relaxvm.compile(module), tmp_path / "folder", SANITIZED, "static")
    assert printed_by("functions.c", folder).splitlines() == [
        "reverse_packed: the function 'reverse' is not registered; give it to model_register_function",
        "the model calls no function named 'other'",
        "its result is float32[2], but was expected to be float32[3]",
        "its result is int32[3], but was expected to be float32[3]",
        "reverse_packed: the result of 'reverse' has no data",
        "reverse_packed: the function 'reverse' failed with status 7",
        "31 21 11",
    ]


def test_the_example_explains_errors(loop, tmp_path):
    folder, limit = Path(shutil.copytree(loop[1], tmp_path / "copy")), np.float32(1)

    def error(result):
        assert result.returncode == 2, result.stderr
        return result.stderr

    assert error(example(folder, normal(2, 2), limit)) == "error: input 'x' has shape [2, 2], but the model needs [n]\n"
    assert "input 'x' has type float64, but the model needs float32" in error(example(folder, np.ones(2), limit))
    assert "input 'limit' is missing" in error(example(folder, normal(2)))
    assert "does not hold numbers" in error(example(folder, np.array([None]), limit))
    assert "cannot read 'absent.npy'" in error(shell(folder, "./example", "absent.npy", "in1.npy"))
    np.save(folder / "in0.npy", normal(2))
    whole = (folder / "in0.npy").read_bytes()
    for length in (0, 9, 60, len(whole) - 1):
        (folder / "cut.npy").write_bytes(whole[:length])
        assert "'cut.npy'" in error(shell(folder, "./example", "cut.npy", "in1.npy"))
    weights = (folder / "second.weights").read_bytes()
    for damaged, message in [(weights[:-1] + b"!", "checksum does not match"), (weights[:-1], "not this model's")]:
        (folder / "second.weights").write_bytes(damaged)
        assert message in error(example(folder, normal(2), limit))


def test_odd_names_types_and_orders_pass(tmp_path):
    name = 'a*/ /* "\\??/ é@NAME@\n\\'
    model = onnx_model(
        "(bfloat16[n, 3] x, float[k, 3] w) => (y, z) { y = Identity(x)  z = Less(w, zero) }", zero=normal()
    )
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    folder = built(relaxvm.compile(model), tmp_path / "folder", "CFLAGS=-std=c11 -Wall -Werror")
    x, w = normal(2, 3).astype(ml_dtypes.bfloat16), normal(4, 3)
    y, z = outputs_of(folder, x, np.asfortranarray(w.astype(">f4")))
    assert (y.tobytes(), z.tolist()) == (x.tobytes(), (w < normal()).tolist())
    assert "input 'a*/ /* \"\\??/ é@NAME@\\n\\' has type float32" in example(folder, w, w).stderr


def test_an_export_for_aarch64_runs_under_qemu(tmp_path):
    runner = requirements.arm_compiler()
    text = """(uint8[n, 256] x, int64 trips) => (y) { p = MatMulInteger(x, w)  y = Loop(trips, true, p) <body = step
        (int64 i, bool go, int32[n, 64] old) => (bool go, int32[n, 64] next) { next = Add(old, p) }> }"""
    x, w = (np.random.default_rng(0).integers(0, 100, shape, np.int8) for shape in ((300, 256), (256, 64)))
    model = onnx_model(text, w=w, true=np.array(True))
    folder = built(relaxvm.compile(model, "llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-n1"), tmp_path / "folder")
    inputs = x.astype(np.uint8), np.int64(2)
    assert_close(outputs_of(folder, *inputs, runner=runner), [3 * x.astype(np.int32) @ w])
    assert "this CPU lacks dotprod" in example(folder, *inputs, runner=[*runner, "-cpu", "cortex-a53"]).stderr


def test_a_cpu_that_lacks_features_is_told_which(tmp_path):
    requirements.arm_compiler()  # which brings qemu for x86-64 too
    folder = built(relaxvm.compile(while_loop(), "llvm -mcpu=x86-64-v3"), tmp_path / "folder")
    result = example(folder, normal(2), np.float32(1), runner=["qemu-x86_64", "-cpu", "Nehalem"])
    assert result.returncode == 2
    assert result.stderr.endswith("this CPU lacks avx, avx2, bmi, bmi2, f16c, fma, lzcnt, movbe\n")


def test_every_feature_can_be_checked():
    assert {
        *target.AVX512.features,
        *(name for item in dot_instructions.EXTENSIONS for name in item.features),
    } == platform.FEATURES.keys()


def test_what_cannot_be_exported_is_refused(tmp_path):
    model = onnx_model("(float[4] x) => (int32[4] y) { y = com.microsoft.MurmurHash3<positive=0>(x) }")
    model.opset_import.add(domain="com.microsoft", version=1)
    onnx.save(model, tmp_path / "hash.onnx")
    onnx.save(onnx_model("(seq(float[2]) x) => (y) { y = SequenceLength(x) }"), tmp_path / "sequence.onnx")
    onnx.save(while_loop(), loop := tmp_path / "loop.onnx")
    for words, message in [
        (
            [tmp_path / "hash.onnx", "--offload", "onnxruntime"],
            r"the call of \w+, for node 'y' \(MurmurHash3\), is offloaded to",
        ),
        ([RELEASED / "version-2-cuda.rvm"], r"the call of \w+, .* runs on a GPU"),
        ([RELEASED / "version-4.rvm"], r"the call of vm\.builtin\.\w+, .* needs Python: .* compile the model again"),
        ([tmp_path / "sequence.onnx"], r"'x' is of type sequence\(float32\)"),
        ([loop, "--target", "llvm -mtriple=arm64-apple-darwin"], "not for a CPU with Linux"),
        ([loop, "--name", "my-model"], "must be a C identifier"),
        ([loop, "--name", "example"], "is taken"),
    ]:
        result = command("export", *words, "-o", tmp_path / "folder")
        assert (result.returncode, bool(re.search(message, result.stderr))) == (2, True), result.stderr
    assert not (tmp_path / "folder").exists()
    assert "cannot make the folder" in command("export", loop, "-o", loop).stderr
