"""Tensors on a GPU, and handing graphs to Inductor."""

import copy
import shutil

import pytest
import torch
from oracle import assert_compiled, assert_same, cases
from torch import nn

import torchwick
from torchwick.runtime import native

TOLERANCE = {"rtol": 1e-3, "atol": 1e-4}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(8, 8), nn.BatchNorm1d(8)

    def forward(self, x):
        return self.norm(self.linear(x)).relu().view(-1, 2, 4).softmax(-1).flatten() / x.shape[0]


def with_gradients(run, model, x):
    result = run(x)
    return result, torch.autograd.grad(result.square().sum(), model.linear.weight), model.norm.running_mean.clone()


def test_another_device_warns_once_and_names_the_way_out(monkeypatch):
    monkeypatch.setattr(native, "_other_devices", lambda graph: {"cuda"})
    compiled = torchwick.compile(torch.sin)
    with pytest.warns(torchwick.TraceWarning, match="(?s)`cuda` are not optimised.*Inductor") as warned:
        for size in (1, 2, 3):
            assert_same(compiled(torch.ones(size)), torch.ones(size).sin())
    assert len(warned) == 1


@pytest.mark.sweep
@pytest.mark.skipif(not shutil.which("c++"), reason="Inductor needs a C++ compiler")
@pytest.mark.parametrize("device", DEVICES)
def test_handing_graphs_to_inductor(device):
    handed = []

    def inductor(module, example_inputs):
        handed.append(module)
        return torch.compile(module, dynamic=True, fullgraph=True)

    theirs = Net().to(device)
    mine = copy.deepcopy(theirs)
    compiled = torchwick.compile(mine, backend=inductor, dynamic=True, fullgraph=True)
    for rows in (3, 5, 9):
        x = torch.randn(rows, 8, device=device)
        with torch.compiler.set_stance("default" if rows == 3 else "fail_on_recompile"):
            got = with_gradients(compiled, mine, x)
        assert type(got[0].grad_fn).__name__ == "CompiledFunctionBackward"
        assert_same(got, with_gradients(theirs, theirs, x), **TOLERANCE)
    assert_compiled(compiled, 1)
    assert len(handed) == 1


ENTRY_POINTS = {
    "compile": lambda model, x: torchwick.compile(model, fullgraph=True),
    "export": lambda model, x: torchwick.export(model, (x,)),
    "trace": lambda model, x: torchwick.trace(model, (x,)),
    "make_graph": lambda model, x: torchwick.make_graph(model)(x),
}


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:.*are not optimised:torchwick.TraceWarning")
@cases("capture", ENTRY_POINTS)
def test_cuda_gives_eagers_results(capture):
    model, x = Net().cuda().eval(), torch.randn(5, 8, device="cuda")
    assert_same(with_gradients(capture(model, x), model, x), with_gradients(model, model, x), **TOLERANCE)


@pytest.mark.cuda
def test_cuda_keeps_its_random_stream_and_warns():
    def noisy(x):
        return nn.functional.dropout(x) + 1 if x.sum() > 0 else torch.rand_like(x)

    compiled, results = torchwick.compile(noisy, fullgraph=True), []
    with pytest.warns(torchwick.TraceWarning, match="`cuda` are not optimised"):
        for run in (compiled, noisy):
            torch.manual_seed(0)
            results.append([run(torch.full([9], sign, device="cuda")) for sign in (1.0, -1.0)])
    assert_same(*results)
