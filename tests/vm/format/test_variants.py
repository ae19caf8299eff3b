"""One executable for several CPUs."""

import json
import pickle

import numpy as np
import pytest

import relaxvm
from relaxvm import Error
from relaxvm.codegen.target import parse_target
from relaxvm.vm import platform
from tests.support import RUNNABLE_TARGETS, assert_close, command, normal, onnx_model, run

TABLE, W = normal(4096, 48), normal(48, 48)
MODEL = onnx_model("(int64[n] at) => (y) { rows = Gather(table, at)  y = MatMul(rows, w) }", table=TABLE, w=W)
ARM = "llvm -mtriple=aarch64-linux-gnu"
SSE2, AVX2, AVX512 = (f"llvm -mtriple=x86_64-linux-gnu -mcpu=x86-64{level}" for level in ("", "-v3", "-v4"))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("variants") / "model.rvm"
    relaxvm.compile(MODEL, [AVX2, ARM, AVX512, SSE2]).save(path)
    return path


def pretend(monkeypatch, target):
    machine = parse_target(target)
    monkeypatch.setattr(platform, "host_triple", lambda: machine.triple)
    monkeypatch.setattr(platform, "host_features", lambda: frozenset(machine.features))
    return machine.platform


@pytest.mark.parametrize("target", [SSE2, AVX2, AVX512, ARM])
def test_each_machine_picks_its_best_and_loses_none(saved, target, monkeypatch, tmp_path):
    pickled = pickle.dumps(relaxvm.load(saved))
    expected = pretend(monkeypatch, target)
    assert relaxvm.load(saved).program.platform == pickle.loads(pickled).program.platform == expected
    relaxvm.load(saved).save(tmp_path / "again.rvm")
    assert (tmp_path / "again.rvm").read_bytes() == saved.read_bytes()


def test_each_variant_that_this_machine_can_run_is_right(tmp_path):
    relaxvm.compile(MODEL, [ARM, *RUNNABLE_TARGETS]).save(tmp_path / "model.rvm")
    whole, at = relaxvm.load(tmp_path / "model.rvm"), np.int64([7, 4095, 0])
    for executable in (whole, *(relaxvm.Executable([variant]) for variant in whole.variants[1:])):
        assert_close(run(executable, at), [TABLE[at] @ W], atol=1e-4)


def test_equal_constants_are_stored_once(saved):
    assert saved.stat().st_size < 1.25 * TABLE.nbytes


def test_a_machine_that_can_run_none_says_why_of_each(monkeypatch):
    executable = relaxvm.compile(MODEL, [AVX512, ARM])
    pretend(monkeypatch, AVX2)
    with pytest.raises(Error, match=r"this CPU lacks avx512f.*; and for aarch64.*, but this machine is x86_64"):
        relaxvm.VirtualMachine(executable)


def test_what_cannot_be_a_list_of_cpus():
    with pytest.raises(Error, match=r"unknown target \[\]"):
        relaxvm.compile(MODEL, [])


@pytest.mark.gpu
def test_a_gpu_cannot_be_a_variant():
    with pytest.raises(Error, match="only CPUs can share"):
        relaxvm.compile(MODEL, ["llvm", "cuda -arch=sm_90"])


def test_the_command_takes_several_targets(tmp_path):
    (model := tmp_path / "model.onnx").write_bytes(MODEL.SerializeToString())
    targets = "--target", AVX2, "--target", ARM
    command("compile", model, "-o", tmp_path / "a.rvm", *targets, "--dump", tmp_path)
    described = json.loads(command("inspect", tmp_path / "a.rvm", "--json").stdout)
    assert [item["triple"].split("-")[0] for item in described["variants"]] == ["x86_64", "aarch64"]
    assert "fmla" in "".join(path.read_text() for path in tmp_path.glob("variant-2/kernels/*.s"))
