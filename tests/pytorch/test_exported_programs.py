"""`relaxvm.compile` of a `torch.export.ExportedProgram`, and of its file."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim, export

import relaxvm
from relaxvm import Error, VirtualMachine
from tests.support import assert_close, command, normal


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def exported(function, x, sizes=None):
    return export(Function(function).eval(), (torch.from_numpy(x),), dynamic_shapes=sizes and (sizes,))


def eager(model, x):
    return model(torch.from_numpy(x)).detach().numpy()


def test_a_program_and_its_file_keep_their_dynamic_sizes_and_their_modules(tmp_path):
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh())
    program = exported(model, normal(3, 4), {0: Dim("batch", max=50)})
    torch.export.save(program, tmp_path / "model.pt2")
    assert command("compile", tmp_path / "model.pt2", "-o", tmp_path / "model.rvm").returncode == 0
    for executable in (relaxvm.compile(program), relaxvm.load(tmp_path / "model.rvm")):
        vm = VirtualMachine(executable)
        for x in (normal(1, 4), normal(50, 4)):
            assert_close(vm.run({"x": x}), [eager(model, x)])
        assert "function.0, function.1" in vm.profile("main", x).table()
        with pytest.raises(Error, match=r"exported for other sizes: it needs x_0 <= 50; .* is 51"):
            vm.run({"x": normal(51, 4)})


def test_what_the_tracing_assumed_of_sizes_is_checked():
    program = exported(lambda x: x + 1 if x.shape[0] != 7 else x - 1, normal(6), {0: Dim.AUTO})
    main = VirtualMachine(relaxvm.compile(program))["main"]
    assert main(np.zeros(9, np.float32)).tolist() == [1] * 9
    with pytest.raises(Error, match="exported for other sizes"):
        main(normal(7))
    main = VirtualMachine(relaxvm.compile(exported(torch.neg, normal(7), {0: 2 * Dim("half", max=9) + 1})))["main"]
    assert main(normal(5)).shape == (5,)
    with pytest.raises(Error, match="an axis of 6 must be 5"):
        main(normal(6))


def test_branches_and_sizes_that_depend_on_data():
    def function(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))[x > 0]

    main = VirtualMachine(relaxvm.compile(exported(function, normal(4))))["main"]
    for x in (np.float32([1, -1, 2, 3]), np.float32([1, -9, 2, -3])):
        assert_close([main(x)], [(np.sin if x.sum() > 0 else np.cos)(x)[x > 0]])


def test_the_cache_follows_the_weights(tmp_path):
    model, x = nn.Linear(4, 4), normal(3, 4)
    program = exported(model, x)
    for step in (0, 0, 1):
        model.bias.data += step
        assert_close(VirtualMachine(relaxvm.compile(program, cache=tmp_path)).run({"x": x}), [eager(model, x)])
    assert len([*tmp_path.iterdir()]) == 2


def test_what_cannot_be_compiled_gets_a_message(tmp_path):
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "weights.pt2")
    (tmp_path / "page.pt2").write_text("<!doctype html>")
    for model, message in [
        (nn.Linear(2, 2), "give it to torch.export.export first"),
        (exported(lambda x: x.add_(1) * 2, normal(3)), "changes 'x' in place"),
        (export(nn.BatchNorm1d(4), (torch.randn(3, 4),)), r"call model\.eval\(\)"),
        (tmp_path / "weights.pt2", "is not a program from torch.export.save"),
        (tmp_path / "page.pt2", "it is a web page"),
        (tmp_path / "absent.pt2", "cannot read"),
    ]:
        with pytest.raises(Error, match=message):
            relaxvm.compile(model)
