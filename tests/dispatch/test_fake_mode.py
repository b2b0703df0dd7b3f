import copy
import pathlib
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from oracle import cases, outcome
from torch import nn

import torchwick
from torchwick import FakeMode, FakeTensor

HUGE = 2**20


def metadata(tensor):
    return tensor.shape, tensor.dtype, tensor.stride(), tensor.storage_offset(), tensor.device, tensor.requires_grad


def test_nothing_is_allocated_or_drawn():
    state = torch.get_rng_state()
    with FakeMode():
        x = torch.randn(HUGE, HUGE)
        results = x @ x, x.sort().values, x.uniform_(), torch.ones(HUGE).outer(torch.ones(HUGE)), x.T
    assert all(isinstance(result, FakeTensor) and result.shape == (HUGE, HUGE) for result in results)
    assert torch.equal(state, torch.get_rng_state())


def test_views_alias_as_in_eager():
    def views(x):
        return x[1:, ::2], x.T.reshape(-1), x.view(-1), x.contiguous(), x.detach(), x.clone(), x.split(2)[1], x + 0

    real = torch.ones(4, 6)
    with FakeMode() as mode:
        fake = mode.from_tensor(real)
        fake_views = views(fake)
    for got, want in zip(fake_views, views(real), strict=True):
        assert metadata(got) == metadata(want)
        assert (got._base is fake, torch._C._is_alias_of(got, fake)) == (
            want._base is real,
            torch._C._is_alias_of(want, real),
        )


ERRORS = {
    "broadcast": lambda x: x + x[1:],
    "matmul": lambda x: x @ x[1:],
    "mixed dtypes": lambda x: x @ x.double(),
    "view": lambda x: x.T.view(-1),
    "dimension": lambda x: x.sum(2),
    "index": lambda x: x[HUGE],
    "cast in place": lambda x: x.long().add_(x),
    "leaf in place": lambda x: x.requires_grad_().add_(1),
    "changed saved tensor": lambda x: x.requires_grad_().exp().add_(1).sum().backward(),
}


@cases("function", ERRORS)
@pytest.mark.parametrize("size", [3, HUGE])
def test_errors_are_eagers(function, size):
    want = outcome(function, torch.ones(3, 3))
    with FakeMode():
        assert outcome(function, torch.ones(size, size)) is want


@pytest.mark.parametrize("read", [bool, float, torch.Tensor.tolist, torch.Tensor.numpy, torch.nonzero, torch.unique])
def test_values_are_unknown(read):
    with FakeMode(), pytest.raises(torchwick.DataDependent, match="test_fake_mode"):
        read(torch.randn(1))


def test_small_literals_are_known_until_data_reaches_them():
    with FakeMode():
        step = torch.tensor(1.0)
        step += 2
        assert (step.item(), torch.arange(3).tolist()) == (3, [0, 1, 2])
        step.view(1).add_(torch.randn(1))
        assert outcome(step.item) is torchwick.DataDependent


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_from_tensor(device):
    mode, base = FakeMode(), torch.ones(4, 6, device=device, requires_grad=True)
    view, computed, parameter = base[1:].T, base * 2, nn.Parameter(base.detach())
    for real in (view, base, computed, parameter):
        fake = mode.from_tensor(real)
        assert fake is mode.from_tensor(real) is mode.from_tensor(fake)
        assert (metadata(fake), fake.is_leaf) == (metadata(real), real.is_leaf)
        assert isinstance(fake, nn.Parameter) == (real is parameter)
    assert mode.from_tensor(view)._base is mode.from_tensor(base)
    assert torch._C._is_alias_of(mode.from_tensor(parameter), mode.from_tensor(base))


def test_a_real_model_is_left_alone():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    before = copy.deepcopy(model.state_dict())
    with FakeMode():
        model(torch.randn(4, 3)).sum().backward()
        assert isinstance(model[0].weight.grad, FakeTensor)
    assert model[0].weight.grad is None
    torch.testing.assert_close(model.state_dict(), before)


def test_cuda_without_cuda():
    cuda = torch.device("cuda", 0)
    with FakeMode():
        model = copy.deepcopy(nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(144, 5))).cuda()
        x = torch.randn(2, 3, 8, 8, requires_grad=True)
        labels = torch.tensor([1, 2], device="cuda")
        F.cross_entropy(model(x.to("cuda"))[torch.arange(2)], labels).backward()
        torch.optim.AdamW(model.parameters()).step()
        assert (model[0].weight.grad.device, x.grad.device.type) == (cuda, "cpu")
        with torch.device("cuda"):
            y = torch.ones(2)
        made = y, y * torch.tensor(2.0), y.new_zeros(3), torch.ones_like(y), x.to(y), x.type_as(y), x.cpu().to(y.device)
        assert all(tensor.is_cuda and tensor.device == cuda for tensor in made)
        assert (y.cpu().is_cpu, y.cuda(1).device.index, y.to("cuda") is y) == (True, 1, True)
        with pytest.raises(RuntimeError, match="same device"):
            y + y.cpu()


def test_is_compiling():
    with FakeMode():
        assert torch.compiler.is_compiling() is True
    assert torch.compiler.is_compiling() is False


@pytest.mark.sweep
def test_a_7b_model_trains_in_under_a_gigabyte():
    script = pathlib.Path(__file__).with_name("large_model.py")
    finished = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stderr
    parameters, peak_bytes = map(int, finished.stdout.split())
    assert parameters > 6.7e9 and peak_bytes < 1e9
