"""Models that are long, deep or large: they work up to the stated limits, and are refused beyond them."""

import numpy as np
import pytest
from onnx import helper

import relaxvm
from benchmarks.chains import KINDS, WIDTH, chain
from relaxvm import Error, ir, limits
from tests.support import checked, module_of, normal, onnx_model, run


def nested(depth, operator):
    """The innermost graph adds 1."""
    body = f"r{depth} = Add({'x' if operator == 'If' else f's{depth - 1}'}, one)"
    for at in reversed(range(depth)):
        if operator == "If":
            branches = (
                f"then_branch = a () => (r{at + 1}) {{ {body} }}, else_branch = b () => (n{at}) {{ n{at} = Neg(x) }}"
            )
            body = f"r{at} = If(go) <{branches}>"
        else:
            step = f"step (int64 i{at}, bool c{at}, float[2] s{at}) => (c{at}, r{at + 1}) {{ {body} }}"
            body = f"r{at} = Loop(two, go, {f's{at - 1}' if at else 'x'}) <body = {step}>"
    return onnx_model(f"(float[2] x, bool go) => (r0) {{ {body} }}", one=np.float32(1), two=np.int64(2))


@pytest.mark.parametrize(("operator", "limit"), [("If", limits.MAX_NESTING), ("Loop", limits.MAX_LOOP_NESTING)])
def test_nesting_works_up_to_its_limit(operator, limit):
    (y,) = run(relaxvm.compile(nested(limit, operator)), np.float32([1, 2]), np.array(True))
    assert y.tolist() == ([2, 3] if operator == "If" else [1 + 2**limit, 2 + 2**limit])
    with pytest.raises(Error, match=f"nest more than {limit} deep"):
        relaxvm.compile(nested(limit + 1, operator))


def test_graphs_nested_beyond_what_python_or_protobuf_could_follow():
    model = onnx_model("(float x) => (y) { y = Neg(x) }")
    graph = model.graph
    for _ in range(2000):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch", type=5).g
    graph.SetInParent()
    with pytest.raises(Error, match="nest more than"):
        relaxvm.compile(model)


def calling(*bodies):
    """Function n calls those that `bodies[n]` lists, and the graph calls the last."""
    model = onnx_model(f"(float x) => (y) {{ y = local.f{len(bodies) - 1}(x) }}")
    model.opset_import.add(domain="local", version=1)
    for number, callees in enumerate(bodies):
        nodes = [
            helper.make_node(f"f{name}", [f"v{at}"], [f"v{at + 1}"], domain="local") for at, name in enumerate(callees)
        ]
        nodes.append(helper.make_node("Neg", [f"v{len(callees)}"], ["out"]))
        model.functions.append(helper.make_function("local", f"f{number}", ["v0"], ["out"], nodes, model.opset_import))
    return model


def test_functions_that_would_never_finish_inlining():
    assert run(relaxvm.compile(calling([], [0, 0])), np.float32(3)) == [-3]
    with pytest.raises(Error, match="calls itself"):
        relaxvm.compile(calling([1], [0]))
    with pytest.raises(Error, match=f"more than {limits.MAX_NODES} nodes"):
        relaxvm.compile(calling([], *([number] * 10 for number in range(12))))


def test_the_builder_may_nest_as_deeply_as_python_can():
    def branches(x, depth):
        return ir.if_else(x > 0, lambda: branches(x, depth - 1), lambda: x) if depth else x

    with pytest.raises(Error, match="recursion limit"):
        module_of(lambda x: branches(x, 500), ("float32", []))
    module, callee = ir.Module(), None
    for number in reversed(range(600)):

        def body(x, callee=callee):
            return ir.call(callee, x) if callee else -x

        body.__name__ = f"f{number}"
        callee = module.function(x=("float32", []))(body)
    executable = relaxvm.compile(module)
    vm = relaxvm.VirtualMachine(executable, mode="bytecode")
    with pytest.raises(Error, match="recursion limit"):
        vm["f0"](1)
    assert vm["f550"](1) == relaxvm.VirtualMachine(executable)["f0"](1) == -1


def test_rank_works_up_to_its_limit():
    x = normal(2, *[1] * (limits.MAX_RANK - 2), 2)
    text = f"(float[{', '.join(map(str, x.shape))}] x) => (y) {{ t = Transpose(x)  y = Add(x, t) }}"
    checked(onnx_model(text), x)
    with pytest.raises(Error, match=r"node 'y' \(Unsqueeze\): a tensor may have at most 32 axes, not 33"):
        relaxvm.compile(onnx_model(text.replace("Add(x, t)", "Unsqueeze(t, first)"), first=np.int64([0])))
    with pytest.raises(Error, match=r"input 'x': .* at most 32 axes, not 5000"):
        relaxvm.compile(onnx_model(f"(float[{', '.join('1' * 5000)}] x) => (y) {{ y = Neg(x) }}"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(float[1, 2, 2, 2] x) => (y) { y = LRN<size = 1000000000000>(x) }", "more than 50000 steps"),
        ("(float[2] x, int64[1000000000] sizes) => (y) { y = Expand(x, sizes) }", "too long for a list of sizes"),
        ("(float[2] x) => (y) { y = ReduceSum<keepdims = 2>(x) }", "'keepdims' must be 0 or 1, not 2"),
    ],
)
def test_attributes_and_sizes_beyond_reason(text, message):
    with pytest.raises(Error, match=f"node 'y'.*{message}"):
        relaxvm.compile(onnx_model(text))


@pytest.mark.parametrize(
    "step", ["Slice(v{}, one, last, zero)", "Slice(v{}, back, one, zero, back)", "Slice(v{}, zero, last, zero, two)"]
)
def test_sizes_that_are_worked_out_from_each_other_many_times(step):
    nodes = "  ".join(f"v{at + 1} = {step.format(at)}" for at in range(70))
    constants = {"zero": 0, "one": 1, "two": 2, "back": -1, "last": 2**63 - 1}
    model = onnx_model(
        f"(float[n] v0) => (v70) {{ {nodes} }}", **{name: np.int64([n]) for name, n in constants.items()}
    )
    checked(model, normal(200))


@pytest.mark.parametrize("kind", KINDS)
def test_a_chain_longer_than_the_recursion_limit(kind):
    checked(chain(kind, 1200), normal(3, WIDTH))


@pytest.mark.slow
def test_a_chain_of_20000_nodes(monkeypatch):
    monkeypatch.delenv("RELAXVM_VERIFY")  # which would take most of the time
    checked(chain("elementwise", 20_000), normal(3, WIDTH))
