"""The partitioner, through the example plug-in and a few backends made on the spot."""

import json
import re
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest

import relaxvm
from relaxvm import Error, VirtualMachine, ir, plugins
from relaxvm.byoc import Backend, Match, Pattern, Rule
from tests.support import (
    assert_close,
    checked,
    in_a_new_process,
    kernel_calls,
    kernel_names,
    module_of,
    normal,
    onnx_model,
    refusals,
    run,
)

EXAMPLE = Path(__file__).parents[2] / "examples" / "blas_backend"
X = normal(3, 4)


@pytest.fixture
def example(tmp_path, monkeypatch):
    """The example's entry points, as installing it would register them. Gives the path that Python needs."""
    groups = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]["entry-points"]
    info = tmp_path / "site" / "example-0.1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: example\nVersion: 0.1\n")
    lines = [f"[{group}]\nblas = {points['blas']}\nbroken = absent:thing\n" for group, points in groups.items()]
    (info / "entry_points.txt").write_text("".join(lines))
    for folder in (EXAMPLE, info.parent):
        monkeypatch.syspath_prepend(folder)
    return f"{EXAMPLE}:{info.parent}"


def network(body, outputs="y"):
    """`dense(x)` in the body stands for a MatMul and an Add."""
    text = re.sub(r"(\w+) = dense\((\w+)\)", r"\1_ = MatMul(\2, w)  \1 = Add(\1_, b)", body)
    return onnx_model(f"(float[n, 4] x) => ({outputs}) {{ {text} }}", w=normal(4, 4), b=normal(4))


def calls(executable):
    return [(call.kind, " ".join(node.name for node in call.nodes)) for call in kernel_calls(executable)]


def test_neighbours_merge_into_one_call(example):
    executable = checked(network("a = dense(x)  r = Relu(a)  c = dense(r)  y = Tanh(c)"), X, offload=["blas"])
    assert calls(executable) == [("blas", "a_ a r c_ c"), ("llvm", "y")]
    assert kernel_names(executable)[0] == "fused_matmul_add_relu_matmul_add_blas"


def test_an_intermediate_that_is_used_elsewhere_ends_the_match(example):
    executable = checked(network("a = dense(x)  y = Relu(a)", outputs="y, a"), X, offload=["blas"])
    assert calls(executable) == [("blas", "a_ a"), ("llvm", "y")]
    assert refusals(executable) == {"y": "the result of node 'a' (Add) is also used elsewhere"}


@pytest.fixture
def register(monkeypatch):
    halves, load = {}, plugins.load
    monkeypatch.setattr(plugins, "load", lambda group, name: halves.get((group, name)) or load(group, name))

    def register(name, *rules, compile=None, runtime=Summing, merges=False):
        backend = Backend(device="cpu", rules=rules, compile=compile or compile_sums, merges=merges)
        halves.update({(plugins.BACKENDS, name): backend, (plugins.RUNTIMES, name): runtime})
        return name

    return register


A, B = Pattern(), Pattern()
SUM = Rule("sum", A + B)


def compile_sums(matches):
    terms = {}
    for found in matches:
        terms[found.result] = [term for part in (A, B) for term in terms.get(found[part], [found[part]])]
    return None, terms[matches[-1].result]


class Summing:
    def __init__(self, device):
        pass

    def prepare(self, spec, operands):
        def run(*addresses):
            *terms, output = map(type(operands[0]).view, operands, addresses)
            output[...] = sum(terms)

        return run


def test_merging_never_makes_a_cycle(register):
    model = network("a = Add(x, b)  t = Tanh(a)  c = Add(a, t)  d = Add(c, c)  y = Add(d, c)")
    executable = checked(model, X, offload=[register("sums", SUM, merges=True)])
    assert calls(executable) == [("sums", "a"), ("llvm", "t"), ("sums", "c d y")]
    assert len(calls(checked(model, X, offload=[register("sums", SUM)]))) == 5


def test_earlier_backends_choose_first(example, register):
    model, sums = network("y = dense(x)"), register("sums", SUM)
    assert calls(checked(model, X, offload=["blas", sums])) == [("blas", "y_ y")]
    assert calls(checked(model, X, offload=[sums, "blas"])) == [("llvm", "y_"), ("sums", "y")]
    executable = checked(network("a = dense(x)  y = Relu(a)"), X, offload=[sums, "blas"])
    assert refusals(executable) == {"y": "node 'a' (Add) went to sums"}


def test_a_match_stays_within_its_branch(example):
    def body(x, c):
        outside = x @ normal(4, 4, seed=1)
        return ir.if_else(c, lambda: ir.relu(x @ normal(4, 4) + X[0]), lambda: outside + X[0])

    module = module_of(body, X, ("bool", []))
    executable = relaxvm.compile(module, offload=["blas"])
    assert [kind for kind, _ in calls(executable)].count("blas") == 1
    for condition in (True, False):
        assert_close(run(executable, X, condition), run(relaxvm.compile(module), X, condition))


def test_a_saved_file_runs_with_the_runtime_alone_and_inspect_says_why_nodes_were_left(example, tmp_path):
    onnx.save(network("a = dense(x)  m = MatMul(a, w)  y = Add(m, x)"), tmp_path / "model.onnx")
    saved = tmp_path / "model.rvm"
    in_a_new_process(
        "-m", "relaxvm", "compile", tmp_path / "model.onnx", "-o", saved, "--offload=blas", PYTHONPATH=example
    )
    script = (
        "import sys, relaxvm; relaxvm.VirtualMachine(relaxvm.load(sys.argv[1]))['main']([[1] * 4]); print(*sys.modules)"
    )
    modules = in_a_new_process("-c", script, saved, PYTHONPATH=example).stdout.split()
    assert {"blas_runtime", "blas_patterns", "relaxvm.ir"} & {*modules} == {"blas_runtime"}
    assert "there is no backend named 'blas'; install the package" in in_a_new_process("-c", script, saved).stderr

    reason = "its weights or its bias are not constant"
    assert (
        f"Not offloaded:\n  node 'y' (Add), to blas: {reason}"
        in in_a_new_process("-m", "relaxvm", "inspect", saved).stdout
    )
    description = json.loads(in_a_new_process("-m", "relaxvm", "inspect", saved, "--json").stdout)
    assert description["calls"][0] == {"name": "fused_matmul_add_blas", "backend": "blas", "nodes": ["a_", "a"]}
    assert {"node": "y", "backend": "blas", "reason": reason} in description["not_offloaded"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offload": ["tensorrt"]}, "no backend named 'tensorrt'.*'cudnn', 'cublas', 'dnnl', 'onnxruntime', 'blas'"),
        ({"offload": ["broken"]}, "cannot load the backend 'broken' from absent:thing"),
        ({"offload": ["cudnn"]}, "the backend 'cudnn' needs the target 'cuda'"),
        ({"offload": ["dnnl"], "target": "cuda -arch=sm_90"}, "the backend 'dnnl' needs the target 'llvm'"),
        ({"offload": 3}, "offload must be a list of backends' names"),
    ],
)
def test_bad_choices_are_explained(options, message, example):
    with pytest.raises(Error, match=message):
        relaxvm.compile(network("y = dense(x)"), **options)


@pytest.mark.parametrize(
    ("rule", "compile", "message"),
    [
        (Rule("sum", A + B, lambda found: 1 / 0), None, "ZeroDivisionError"),
        (Rule("sum", A + B, lambda found: True), None, "must return a reason or None, not True"),
        (Rule("sum", A + B, lambda found: False), None, "must return a reason or None, not False"),
        (Rule("anything", A), None, "matches a value, but no operator"),
        (SUM, lambda matches: (np.ones(2), []), "not JSON serializable"),
        (SUM, lambda matches: (None, [-matches[0].result]), "asks for a value that it computes itself"),
    ],
)
def test_a_faulty_backend_is_named(rule, compile, message, register):
    with pytest.raises(Error, match=rf"node 'y' \(Add\): the backend 'faulty' failed: .*{message}"):
        relaxvm.compile(network("y = Add(x, b)"), offload=[register("faulty", rule, compile=compile)])


def test_a_faulty_runtime_is_named_and_leaves_the_vm_usable(register):
    class Picky(Summing):
        def prepare(self, spec, operands):
            return super().prepare(spec, operands) if operands[0].shape[0] == 3 else lambda *_: [][0]

    main = VirtualMachine(relaxvm.compile(network("y = Add(x, b)"), offload=[register("picky", SUM, runtime=Picky)]))[
        "main"
    ]
    with pytest.raises(Error, match=r"node 'y' \(Add\), on picky: IndexError"):
        main(X[:2])
    assert_close([main(X)], [X + normal(4)])


def test_a_misspelt_primitive_is_refused():
    with pytest.raises(Error, match=r"no primitive named 'MatMul'; there are .*matmul"):
        Match("MatMul", A, B)
