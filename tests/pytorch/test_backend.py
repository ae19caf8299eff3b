"""`torch.compile(backend="relaxvm")`, against eager PyTorch."""

import copy
import gc
import inspect
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

import relaxvm
from relaxvm import Error, pipeline
from relaxvm.pytorch import machine


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield


@pytest.fixture
def builds(monkeypatch):
    """The executables so far."""
    made, compile = [], pipeline.compile
    monkeypatch.setattr(
        pipeline, "compile", lambda *args, **options: made.append(compile(*args, **options)) or made[-1]
    )
    return made


def compiled(model, **options):
    return torch.compile(model, backend="relaxvm", **options)


def agree(ours, model, *args):
    assert_close(ours(*args), model(*args), rtol=1e-4, atol=1e-5)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3)

    def forward(self, x):
        return torch.relu(self.bn1(self.conv1(x)) + x)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer3, self.fc = nn.Sequential(Block(), Block()), nn.Linear(3, 5)

    def forward(self, image):
        return self.fc(self.layer3(image).mean((2, 3)))


def test_dynamic_sizes_stay_dynamic_and_profiles_name_the_modules(builds):
    model = Network().eval()
    ours = compiled(model, dynamic=True, options={"threads": 1})
    for shape in [(2, 3, 8, 9), (4, 3, 17, 5), (5, 3, 6, 30)]:
        agree(ours, model, torch.randn(shape))
    assert [spec.shape for spec in builds[0].inputs] == [("image_0", 3, "image_2", "image_3")] and len(builds) == 1
    report = relaxvm.pytorch.profile(ours, torch.randn(2, 3, 8, 9))
    assert any(call["Nodes"].startswith("layer3.1.conv1, layer3.1.bn1, layer3.1.add") for call in report.calls)
    assert report.configuration["Number of threads"] == 1


def test_weights_are_packed_once_and_again_when_they_change(builds):
    model, x = nn.Sequential(nn.Linear(4, 40), nn.BatchNorm1d(40)).eval(), torch.randn(3, 4)
    ours = compiled(model)
    changes = [
        lambda: None,
        lambda: model.load_state_dict({name: value + 1 for name, value in model.state_dict().items()}),
        lambda: model[0].weight[17, 1].add_(5),
        lambda: model[0].weight.data.mul_(2),
        lambda: setattr(model[0].bias, "data", torch.randn(40)),
        lambda: setattr(model[0], "weight", nn.Parameter(torch.randn(40, 4))),
        lambda: model[1].running_mean.add_(1),
    ]
    for count, change in enumerate(changes, 1):
        change()
        agree(ours, model, x)
        agree(ours, model, x)
        assert len(builds) == count
    model[1].running_mean.add_(1)  # by now it is an input
    agree(ours, model, x)
    assert len(builds) == len(changes)


def test_models_of_one_class_keep_their_own_weights_until_they_die(builds):
    models, x = [nn.Sequential(nn.Linear(4, 4), nn.ReLU()) for _ in range(2)], torch.randn(3, 4)
    for model in models * 2:
        agree(compiled(model), model, x)
    assert len(builds) == 2
    del models, model
    gc.collect()
    assert not [
        item for item in gc.get_objects() if type(item) is machine.Machine and item._vm._program is builds[0].program
    ]


def test_a_model_that_was_made_in_inference_mode():
    with torch.inference_mode():
        model, x = nn.Sequential(nn.Linear(4, 4)), torch.randn(3, 4)
        agree(ours := compiled(model), model, x)
        model[0].weight.neg_()
        agree(ours, model, x)


def test_tensors_pass_without_copies():
    x = torch.randn(3, 4)
    array = machine._to_array(x)
    assert array.ctypes.data == machine._from_array(array, x).data_ptr() == x.data_ptr()


def test_mutations_aliases_and_strides_are_eagers():
    def function(x, total):
        total += x.sum()
        y = (x + 1).t()
        return y, y[1], x[1], x.shape[0] * 2, None

    x, totals = torch.randn(3, 4), [torch.zeros(()), torch.zeros(())]
    results, expected = compiled(function, dynamic=True)(x, totals[0]), function(x, totals[1])
    assert_close((results, totals[0]), (expected, totals[1]), check_stride=True)
    results[1].zero_()
    assert not results[0][1].any() and results[2].data_ptr() == x[1].data_ptr()


def test_numbers_that_change_from_call_to_call(builds):
    def function(x, count, scale):
        return torch.arange(abs(count)).sum() + x * scale + count

    ours, x = compiled(function, dynamic=True), torch.randn(3)
    for count, scale in [(3, 0.5), (7, 0.5), (5, 0.25), (-2, 1.5), (0, 1.5), (1, 3.0)]:
        agree(ours, function, x, count, scale)


def test_sizes_that_the_exporter_specializes_on():
    def function(x):
        return F.adaptive_avg_pool2d(x, 3)

    ours = compiled(function, dynamic=True)
    for side in (6, 9, 7, 6):
        agree(ours, function, torch.randn(2, 4, side, side + 6))


def test_graph_breaks_give_one_profile():
    def function(x):
        y = x.sin()
        return y.exp() if y.sum() > 0 else y.cos()

    agree(ours := compiled(function), function, x := torch.ones(5))
    assert {"exp (graph 2)", "sin (graph 1)"} <= {call["Name"] for call in relaxvm.pytorch.profile(ours, x).calls}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.int16, torch.complex64])
def test_types(dtype):
    def function(x):
        return x + x

    agree(compiled(function), function, (torch.randn(4, 3) * 9).to(dtype).t())


def test_autocast():
    model, x = nn.Sequential(nn.Linear(8, 8)), torch.randn(3, 8)
    with torch.autocast("cpu"):
        assert_close(compiled(model)(x), model(x), rtol=2e-2, atol=2e-2)


def test_attention_and_linear_layers_fuse(builds):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.up = nn.Linear(32, 32), nn.Linear(32, 64)

        def forward(self, x, cache):
            query = self.query(x).unflatten(2, (4, 8)).transpose(1, 2)
            mixed = F.scaled_dot_product_attention(query, cache, cache, is_causal=True, enable_gqa=True)
            return F.gelu(self.up(mixed.transpose(1, 2).flatten(2)))

    agree(compiled(model := Layer()), model, torch.randn(2, 5, 32), torch.randn(2, 2, 5, 8))
    names = list(builds[0].program.kernels)
    assert "fused_matmul_add_gelu" in names and any("attention" in name for name in names)


def test_resizing_gets_its_own_kernel(builds):
    def function(x):
        return F.interpolate(x, scale_factor=2, mode="bilinear")

    agree(compiled(function, dynamic=True), function, torch.randn(2, 3, 5, 7))
    assert "resample" in builds[0].program.kernels


def test_many_operators():
    def function(x, ids):
        image = x.reshape(2, 2, 6, 4)
        return [
            *(x.cumsum(1), x.flip(0), x.roll(2, 1), x.tril(), x.sort().values, *x.topk(3), x.argmax(1), x.var(1)),
            *(x[ids], x[:, ids], x.index_put((ids,), torch.ones(())), x.gather(1, ids[None]), F.one_hot(ids, 8)),
            *(x.masked_fill(x > 0, -1), x.clamp(-0.5, 0.5), x.logsumexp(0), x.repeat(2, 1), x.unfold(1, 3, 2) + 1),
            *(F.silu(x), F.softplus(x), F.hardswish(x), F.elu(x), F.normalize(x), F.rms_norm(x, [12]), F.glu(x)),
            *(ids // 2, ids % 3, -ids // 3, ids / 2, x.round(), x.sign(), x.any(1), torch.einsum("ab,cb->ac", x, x)),
            *(x.amax(), x.sort(stable=True).indices, torch.cdist(x, x), x.fmax(x.log()), F.instance_norm(image)),
            *(F.adaptive_max_pool2d(image, 1), F.adaptive_max_pool2d(image, 2), F.interpolate(image, scale_factor=1.7)),
            *(F.interpolate(image, scale_factor=2, mode=mode) for mode in ("nearest", "bilinear")),
            *(
                F.avg_pool2d(image, 2),
                F.max_pool2d(image, 3, 2, 1),
                F.group_norm(image, 2),
                F.pixel_unshuffle(image, 2),
            ),
            *(F.pad(image, (1, 2, 0, 1), "reflect"), F.conv_transpose2d(image, image, stride=2), F.unfold(image, 2)),
        ]

    agree(compiled(function, fullgraph=True), function, torch.randn(8, 12), torch.tensor([5, 0, 3]))


@torch.library.custom_op("example::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)


class Twice(nn.Module):
    def forward(self, x):
        return twice(x)


def test_what_cannot_run_gets_a_message():
    x = torch.randn(3, 4)
    with torch.enable_grad(), pytest.raises(Error, match=r"need gradients.*torch\.no_grad"):
        compiled(nn.Sequential(nn.Linear(4, 4)))(x)
    with pytest.raises(Error, match=r"the operator example\.twice\.default, in the module '1', is not supported"):
        compiled(nn.Sequential(nn.ReLU(), Twice()))(x)
    with pytest.raises(Error, match=r"avg_pool2d\.default is not supported with that value of divisor_override"):
        compiled(lambda x: F.avg_pool2d(x[None], 2, divisor_override=1))(x)
    with pytest.raises(Error, match="there is no option 'fast'"):
        compiled(lambda x: x + 1, options={"fast": True})(x)
    with pytest.raises(Error, match=r"node '0' \(Gather\): index 9 is outside an axis of size 5"):
        compiled(nn.Sequential(nn.Embedding(5, 2)))(torch.tensor([9]))
    with pytest.raises(Error, match="ran no graph on relaxvm"):
        relaxvm.pytorch.profile(torch.sin, x)


def test_batch_norm_in_training_mode_updates_its_statistics():
    model, x = nn.Sequential(nn.BatchNorm1d(4)), torch.randn(6, 4)
    ours = compiled(twin := copy.deepcopy(model))
    for _ in range(2):
        agree(ours, model, x)
    assert_close(twin.state_dict(), model.state_dict())


def test_cuda_tensors_pick_the_cuda_target(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    with FakeTensorMode():
        first, second, meta = (torch.empty(2, device=device) for device in ("cuda:0", "cuda:1", "meta"))
    assert machine.placement([torch.ones(1), 3, second]) == ("cuda -arch=sm_90", "cuda:1")
    for tensors in ([first, second], [meta]):
        with pytest.raises(Error, match="runs on the CPU or on one CUDA device"):
            machine.placement(tensors)


def test_a_second_start_exports_nothing(monkeypatch, tmp_path):
    model, x = nn.Sequential(nn.Linear(4, 4)), torch.randn(3, 4)
    agree(compiled(model, options={"cache": tmp_path}), model, x)
    torch.compiler.reset()
    monkeypatch.delattr(torch.export, "export")
    agree(compiled(model, options={"cache": tmp_path}), model, x)


def test_compiling_onnx_does_not_import_pytorch():
    script = "import sys, relaxvm.onnxruntime, relaxvm.cli; relaxvm.compile; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_the_public_names_stay():
    """`tests/compatibility` lists the others, without PyTorch."""
    assert {"backend", "profile"} <= {*relaxvm.pytorch.__all__}
    assert [*inspect.signature(relaxvm.pytorch.profile).parameters] == ["model", "args", "kwargs"]
