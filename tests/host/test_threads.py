import concurrent.futures
import threading

import pytest
import torch
from host.pausing import PATIENCE, paused
from oracle import assert_compiled, assert_same
from torch import nn

import torchwick
from torchwick.llvm import jit

pytestmark = pytest.mark.usefixtures("uncached")


def together(function, inputs):
    barrier = threading.Barrier(len(inputs))

    def call(x):
        barrier.wait(PATIENCE)
        return function(x)

    with concurrent.futures.ThreadPoolExecutor(len(inputs)) as pool:
        return list(pool.map(call, inputs))


class Split(nn.Linear):
    def forward(self, x):
        y = super().forward(x).tanh()
        torchwick.graph_break()
        return (y * x).sum()


@pytest.mark.parametrize("entry", ["__call__", "forward"])
def test_threads_share_every_piece_and_backward(entry):
    def gradients(run):
        return lambda x: torch.autograd.grad(getattr(run, entry)(x), list(model.parameters()))

    model, inputs = Split(5, 5), list(torch.randn(6, 3, 5))
    compiled, alone = torchwick.compile(model), torchwick.compile(model)
    assert_same(together(gradients(compiled), inputs), list(map(gradients(model), inputs)))
    gradients(alone)(inputs[0])
    assert torchwick.stats(compiled) == torchwick.stats(alone)
    assert_compiled(compiled, compiles=2)


def test_a_ready_caller_does_not_wait_for_a_compile(monkeypatch):
    model, x = nn.Linear(4, 4), torch.randn(3, 4)
    compiled = torchwick.compile(lambda x: model(x.float()).cos().sum())
    want = torch.autograd.grad(compiled(x), model.weight)
    with paused(monkeypatch, jit.Jit, "add_after", lambda: compiled(x.double())) as other:
        for _ in range(50):  # past the call on which the guards would be made quicker
            assert_same(torch.autograd.grad(compiled(x), model.weight), want)
        assert not other.done()
    assert_same(other.result(), compiled(x))
    assert_compiled(compiled, compiles=2)


@pytest.mark.parametrize("threads", [1, 3])
def test_repeated_calls_are_bit_identical(threads):
    def step():
        loss = compiled(x).square().sum()
        return [loss, *torch.autograd.grad(loss, list(model.parameters()))]

    layers = nn.Embedding(9, 96), nn.Linear(96, 200), nn.LayerNorm(200), nn.Conv1d(70, 8, 3), nn.Softmax(1)
    model, x, usual = nn.Sequential(*layers), torch.randint(9, (4, 70)), torch.get_num_threads()
    compiled = torchwick.compile(model, fullgraph=True)
    torch.set_num_threads(threads)
    try:
        first = step()
        for _ in range(25):
            assert_same(step(), first, rtol=0, atol=0)
    finally:
        torch.set_num_threads(usual)
