import pytest

import relaxvm
from benchmarks import models
from relaxvm import Error, Report, VirtualMachine, ir
from relaxvm.tools.explain import roofline
from relaxvm.vm.profiling.metrics import Duration
from tests import requirements
from tests.support import assert_close, both_devices, kernel_names, module_of, normal, onnx_model, run

pytestmark = [pytest.mark.optimized, pytest.mark.usefixtures("more_reuse")]

ROOF = roofline.Roofline(gflops=100, gigabytes_per_second=10)


@pytest.fixture
def made_up_machine(monkeypatch):
    """Each kernel takes a millisecond."""
    profile = VirtualMachine.profile

    def on_a_made_up_clock(*args, **options):
        report = profile(*args, **options)
        for call in report.calls:
            call["Duration (us)"] = Duration(1000)
            call["Percent"] = type(call["Percent"])(100 / len(report.calls))
        return report

    monkeypatch.setattr(VirtualMachine, "profile", on_a_made_up_clock)
    monkeypatch.setattr(roofline, "measure", lambda *_: ROOF)


def explained(executable, *args):
    report = relaxvm.explain(VirtualMachine(executable, threads=1), "main", *args, repeat=1, warmup=0)
    return report, [call for call in report.calls if "Template" in call]


def layers(x):
    return ir.softmax(ir.relu(x @ normal(256, 1024) + normal(1024)))


@both_devices
def test_work_is_counted_for_the_sizes_of_this_call(target, made_up_machine):
    executable = relaxvm.compile(module_of(layers, ("float32", ["n", 256])), target)
    report, (product, softmax) = explained(executable, normal(96, 256))
    assert (product["FLOPs"], softmax["FLOPs"]) == (96 * 1024 * (2 * 256 + 2), 96 * 1024 * 5)
    assert (product["Bytes"], softmax["Bytes"]) == pytest.approx(
        (4 * (96 * 1280 + 257 * 1024), 8 * 96 * 1024), rel=0.03
    )
    assert (product["GFLOP/s"], product["Roofline (%)"]) == pytest.approx([product["FLOPs"] / 1e6] * 2)
    assert softmax["Roofline (%)"] == pytest.approx(softmax["Bytes"] / 1e5)
    assert (product["Bound by"], softmax["Bound by"]) == ("arithmetic", "memory")
    assert (product["Template"], product["Choice"], product["Config"][:5]) == ("matmul", "default", "rows=")
    share = f"{100 / len(report.calls):.0f}%"
    assert report.warnings == [f"softmax takes {share} of the time, but runs at 8% of its roofline (default rows)"]
    assert f"Warning: {report.warnings[0]}" in report.table()
    assert report.tir["softmax"].startswith("def softmax(in0: float32[")
    assert Report.from_json(report.json()) == report


def test_memory_is_what_is_alive_at_once_and_what_was_planned(made_up_machine):
    def body(x):
        for _ in range(6):
            x = ir.softmax(x)
        return x

    settings = explained(relaxvm.compile(module_of(body, x := normal(10, 100))), x)[0].configuration
    assert (settings["Peak live memory (bytes)"], settings["Constants (bytes)"]) == (2 * 4000, 0)
    assert 2 * 4000 <= settings["Planned memory (bytes)"] < 3 * 4000


@pytest.mark.parametrize("offload", [[], ["dnnl"]])
def test_resnet18_has_its_well_known_flops(offload, made_up_machine):
    if offload:
        requirements.onednn()
    _, calls = explained(relaxvm.compile(models.resnet(18), offload=offload), *models.images(2).values())
    assert sum(call["FLOPs"] for call in calls) == pytest.approx(2 * 2 * 1.814e9, rel=0.005)
    assert {call["Choice"] for call in calls} == ({"default", "generic", "library"} if offload else {"default"})


def test_a_lookup_is_charged_only_for_the_rows_that_it_reads(made_up_machine):
    executable = relaxvm.compile(module_of(lambda at: ir.gather(normal(5000, 16), at), ("int64", [4])))
    assert explained(executable, [1, 2, 3, 4])[1][0]["Bytes"] == 2 * 4 * 16 * 4 + 32


@both_devices
def test_the_machine_is_really_measured(target, monkeypatch):
    monkeypatch.setattr(roofline, "_GPU_BLOCKS", 2)
    monkeypatch.setattr(roofline, "_RUNS", 1)
    report, _ = explained(relaxvm.compile(module_of(ir.relu, normal(4)), target), normal(4))
    assert min(report.configuration[key] for key in ("Peak GFLOP/s", "Bandwidth (GB/s)")) > 0


NETWORK = """(float[n, 16, 12, 12] x) => (y, z) { a = Conv<pads=[1, 1, 1, 1]>(x, w)  r = Relu(a)
    b = Conv<pads=[1, 1, 1, 1]>(r, w)  s = Relu(b)  c = Conv<pads=[1, 1, 1, 1]>(s, w)  t = Relu(c)
    m = MatMul(t, v)  z = Softmax(m)  y = Exp(x) }"""
WEIGHTS = {"w": normal(16, 16, 3, 3) / 12, "v": normal(12, 40)}
X = normal(2, 16, 12, 12)


@pytest.fixture(scope="module")
def default_results():
    return run(relaxvm.compile(onnx_model(NETWORK, **WEIGHTS)), X)


@pytest.mark.parametrize(
    ("target", "node", "config"),
    [
        ("llvm", "b", {"template": "conv", "rows": 1, "vectors": 1}),
        ("llvm", "s", {"template": "winograd", "rows": 11, "vectors": 3}),
        ("llvm", "b", {"template": "generic"}),
        ("llvm", "m", {"rows": 16, "vectors": 8}),
        ("llvm", "z", {"template": "generic"}),
        pytest.param("cuda", "b", {"rows": 128, "columns": 64}, marks=pytest.mark.gpu),
        pytest.param("cuda", "m", {"template": "columns"}, marks=pytest.mark.gpu),
    ],
)
def test_a_forced_config_changes_one_kernel_and_no_result(target, node, config, default_results, made_up_machine):
    executable = relaxvm.compile(onnx_model(NETWORK, **WEIGHTS), target, configs={node: config})
    assert_close(run(executable, X), default_results, atol=1e-4)
    (forced,) = (call for call in explained(executable, X)[1] if call["Choice"] == "forced")
    assert node in forced["Nodes"].split(", ")
    assert {f"{name}={value}" for name, value in config.items()} <= {
        f"template={forced['Template']}",
        *forced["Config"].split(","),
    }


def test_a_kernels_name_forces_every_call_of_it(made_up_machine):
    def body(x):
        return ir.relu(ir.relu(x @ normal(40, 40)) @ normal(40, 40, seed=1)) @ normal(40, 8)

    executable = relaxvm.compile(module_of(body, x := normal(9, 40)), configs={"fused_matmul_relu": {"rows": 2}})
    assert kernel_names(executable) == ["fused_matmul_relu", "fused_matmul_relu", "matmul"]
    assert [call["Choice"] for call in explained(executable, x)[1]] == ["forced", "forced", "default"]


@pytest.mark.parametrize(
    ("configs", "message"),
    [
        ({"absent": {"rows": 2}}, "'absent': no generated kernel has that name or that node"),
        ({"y": {"rows": 2}}, "'y': its kernel has nothing to set"),
        ({"m": {"rows": 0}}, r"node 'm' \(MatMul\): rows must be one of 1 to 16, not 0"),
        ({"m": {"depth": 2}}, "the template 'matmul' has no 'depth'; it has template, rows, vectors"),
        ({"m": {"template": "winograd"}}, "its template cannot be 'winograd'; it is 'matmul'"),
        ({"m": 3}, "configs must be a dict"),
    ],
)
def test_a_config_that_cannot_be_forced_is_refused(configs, message):
    with pytest.raises(Error, match=message):
        relaxvm.compile(onnx_model(NETWORK, **WEIGHTS), configs=configs)
