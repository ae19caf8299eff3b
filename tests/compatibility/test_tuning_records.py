"""Databases that a release wrote still select their configs."""

import json
import warnings
from pathlib import Path

import pytest

import relaxvm
from relaxvm import pipeline
from relaxvm.codegen.tuning.key import workload_key
from relaxvm.ir import dims, ops, printer
from relaxvm.ir.types import TensorType
from relaxvm.ir.window import WindowAxis
from tests.compatibility.tuned_models import MODELS, TARGET
from tests.support import normal, onnx_model

RELEASED = Path(__file__).parents[1] / "vm" / "released"


def as_noted(config):
    """A record's stages, as a kernel's note has them: the first template, and later stages' settings numbered."""
    first, *later = ({name: value for name, value in stage.items() if name != "template"} for stage in config)
    for number, stage in enumerate(later, 2):
        first |= {f"{name}{number}": value for name, value in stage.items()}
    return config[0]["template"], first


@pytest.mark.parametrize("name", MODELS)
def test_released_records_select_their_configs(name):
    path = RELEASED / f"tuning-1-{name}.jsonl"
    records = [json.loads(line) for line in path.read_text().splitlines()]
    defaults, winners = (
        {record["kernel"]: as_noted(record["config"]) for record in records if record["outcome"] == outcome}
        for outcome in ("default", "won")
    )
    assert winners and all(config != defaults[kernel] for kernel, config in winners.items())
    with warnings.catch_warnings(action="error"):
        executable = relaxvm.compile(MODELS[name](), TARGET, tuning=path, threads=1)
    notes = executable.program.debug_info.kernels
    tuned = {kernel: (note.template, note.config) for kernel, note in notes.items() if note.choice == "tuned"}
    expected = defaults | winners
    if name == "symbolic_attributes":  # its product now reads in place, which adds a setting, at its default
        expected["matmul"][1]["copy"] = 0
    assert tuned == expected


@pytest.mark.parametrize("name", MODELS)
def test_keys_do_not_depend_on_any_printer(name, monkeypatch):
    recipe = pipeline.Recipe.of(TARGET, (), None, winograd=True)
    body = recipe.module_of(MODELS[name](), None).functions["main"].body
    for _, run in recipe.graph_passes([]) + recipe.kernel_passes(as_released=True):
        run(body)
    for owner, attribute in [
        (dims, "format_dim"),
        (dims, "join_terms"),
        (dims.Symbolic, "__repr__"),
        (printer, "format_attribute"),
        (TensorType, "__str__"),
        (TensorType, "__repr__"),
        (WindowAxis, "__repr__"),
    ]:
        monkeypatch.setattr(owner, attribute, lambda *_: "restyled")
    keys = {workload_key(*node.regions) for node in body.nodes if node.op is ops.FUSED}
    lines = (RELEASED / f"tuning-1-{name}.jsonl").read_text().splitlines()
    assert {json.loads(line)["workload"] for line in lines} <= keys


def default_and_tuned(model, kernel, workload, config, folder):
    """The kernel's notes without and with a released record, whose key is `workload`."""
    records = map(json.loads, (RELEASED / "tuning-1-chain.jsonl").read_text().splitlines())
    record = next(record for record in records if record["outcome"] == "won")
    (folder / "old.jsonl").write_text(json.dumps(record | {"workload": workload, "config": [config]}) + "\n")
    with warnings.catch_warnings(action="error"):
        return [
            relaxvm.compile(model, TARGET, tuning=path, threads=1).program.debug_info.kernels[kernel]
            for path in (None, folder / "old.jsonl")
        ]


def test_a_record_for_a_channels_last_kernel_applies_to_a_channels_first_model(tmp_path):
    """By default such a model is no longer transposed, so its kernel has another key."""
    model = onnx_model("(float[1, 8, 20, 20] x) => (y) { y = Conv<group=8>(x, w) }", w=normal(8, 1, 3, 3))
    config = {"template": "windows", "columns": 3}
    default, tuned = default_and_tuned(model, "conv2d", "fa2812e63eda6095", config, tmp_path)
    assert (default.template, tuned.template, tuned.config) == ("planar", "windows", {"columns": 3})


def test_a_record_applies_to_a_product_whose_transpose_is_no_longer_fused(tmp_path):
    body = "t = Transpose<perm=[2, 0, 1]>(x)  y = MatMul(t, w)"
    model = onnx_model(f"(float[20, 24, 4] x, float[4, 24, 32] w) => (y) {{ {body} }}")
    config = {"template": "matmul", "rows": 3, "vectors": 1, "block": 64}
    default, tuned = default_and_tuned(model, "matmul", "4e8424f8e0eedc8f", config, tmp_path)
    assert "transpose" not in tuned.graph
    assert (tuned.choice, tuned.config["rows"], tuned.config["vectors"]) == ("tuned", 3, 1)
    assert default.config["rows"] != 3
