"""`explain` names what limits a kernel, for a planted example of each cause. No test here depends on real time."""

import numpy as np
import pytest

import relaxvm
from relaxvm import VirtualMachine, ir
from relaxvm.contrib_byoc.packed import runtime
from relaxvm.partition.reads import Reads
from relaxvm.tools.explain import roofline
from relaxvm.vm.profiling.metrics import Duration, Percent, is_builtin
from tests.support import module_of, normal, onnx_model

pytestmark = [pytest.mark.optimized, pytest.mark.usefixtures("more_reuse")]


@pytest.fixture(autouse=True)
def every_kernel_is_slow(monkeypatch):
    profile = VirtualMachine.profile

    def on_a_made_up_clock(vm, *args, **options):
        report = profile(vm, *args, **options)
        for call in report.calls:
            time = 1 if is_builtin(call) else getattr(vm._program, "slowness", 1) * 1e5
            call |= {"Duration (us)": Duration(time), "Percent": Percent(0 if is_builtin(call) else 50)}
        return report

    monkeypatch.setattr(VirtualMachine, "profile", on_a_made_up_clock)
    monkeypatch.setattr(roofline, "measure", lambda *_: roofline.Roofline(100, 10))


def explained(executable, *args, threads=1):
    report = relaxvm.explain(VirtualMachine(executable, threads=threads), "main", *args, repeat=1, warmup=0)
    return [call["Limited by"] for call in report.calls if "Limited by" in call], "\n".join(report.warnings)


def shuffled_into_a_convolution():
    text = """(float[1, 64, 32, 32] x) => (y) {
        s = DepthToSpace<blocksize = 2, mode = "CRD">(x)  y = Conv<pads = [1, 1, 1, 1]>(s, w) }"""
    return onnx_model(text, w=normal(16, 16, 3, 3)), normal(1, 64, 32, 32)


def test_a_reshuffle_that_is_fused_into_a_convolution_is_blamed_and_not_its_config(monkeypatch):
    model, x = shuffled_into_a_convolution()
    sound = relaxvm.compile(model)
    assert "gathers" not in explained(sound, x)[0][-1]
    monkeypatch.setattr(Reads, "become_gathers", lambda *_: False)
    limits, warnings = explained(planted := relaxvm.compile(model), x)
    assert "gathers" in limits[-1] and "rows=" not in warnings
    assert "gathering single elements, because it reads through the " in warnings and "(outputs=)" in warnings
    assert "gathers" not in explained(relaxvm.compile(model, outputs=["y", "s"]), x)[0][-1]  # the advice works

    object.__setattr__(planted.program, "slowness", 9)
    found = relaxvm.diff(sound, planted, inputs={"x": x}, rounds=4)
    assert "gathers" in found.regressions[0].new_limits and "now gathers" in found.table()
    reports = (relaxvm.explain(VirtualMachine(item), "main", x, repeat=1) for item in (planted, sound))
    assert "gathers" in relaxvm.diff(*reports).improvements[0].lifted_limits


def test_positions_from_data_along_the_last_axis_are_gathers_and_whole_rows_are_not():
    x, at = normal(300, 300), np.arange(300)[::-1]
    for axis, is_named in ((1, True), (0, False)):
        limits, warnings = explained(
            relaxvm.compile(module_of(lambda x, at, a=axis: ir.gather(x, at, a), x, at)), x, at
        )
        assert (limits == ["gathers"], "positions that come from data" in warnings) == (is_named, is_named)


def test_divisions():
    def body(x):
        return ir.compute(x.shape, lambda i, j: x[i, j * j % x.shape[1] * 7 % x.shape[1] * j % x.shape[1]])

    limits, warnings = explained(relaxvm.compile(module_of(body, ("float32", ["n", "m"]))), normal(200, 300))
    assert "divisions" in limits[0] and "dividing indices" in warnings and "(shapes=)" in warnings


def test_idle_lanes_are_judged_by_the_sizes_of_the_call():
    executable = relaxvm.compile(module_of(lambda x: ir.cumsum(x, 0), ("float32", ["n", "m"])))
    assert explained(executable, normal(300, 256))[0] == [""]
    limits, warnings = explained(executable, normal(30_000, 1))
    assert limits == ["idle lanes"] and "of the vectors' lanes; give it a longer last axis" in warnings


def test_too_few_parallel_items_are_judged_by_the_threads():
    executable = relaxvm.compile(module_of(ir.softmax, ("float32", ["n", "m"])))
    assert [explained(executable, normal(rows, 1 << 18), threads=threads)[0] for rows, threads in ((1, 1), (2, 2))] == [
        [""]
    ] * 2
    limits, warnings = explained(executable, normal(1, 1 << 18), threads=2)
    assert limits == ["too few parallel items"] and "1 piece for 2 threads" in warnings


def test_calls_into_python(monkeypatch):
    monkeypatch.setitem(runtime._FUNCTIONS, "mine", np.sort)
    x = normal(9)
    limits, warnings = explained(
        relaxvm.compile(module_of(lambda x: ir.call_packed("mine", x, dtype=x.dtype, shape=[9]), x)), x
    )
    assert limits[0] == "a call into Python" and "it calls 'mine' in Python" in warnings and "ir.compute" in warnings
    text = "(float[9] x) => (y) { t = Cast<to = 8>(x)  y = Cast<to = 1>(t) }"
    limits, warnings = explained(relaxvm.compile(onnx_model(text), offload=["onnxruntime"]), x)
    assert limits[0] == "a call into Python" and "it calls onnxruntime through Python" in warnings
