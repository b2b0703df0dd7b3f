"""The option "check"."""

import copy

import pytest
import torch
from oracle import assert_same

import torchwick
from torchwick.runtime import backends
from torchwick.runtime.verifying import difference

CHECK = {"check": True}


@pytest.fixture
def faulty(monkeypatch):
    """A back end that takes `cos` for `sin`."""

    def backend(graph, tape, tally):
        nodes = list(map(copy.copy, graph.nodes))
        for node in nodes:
            node.op = torch.ops.aten.cos.default if node.op is torch.ops.aten.sin.default else node.op
        return backends.native_backend(graph.with_nodes(nodes), tape, tally)

    monkeypatch.setitem(backends.BACKENDS, "native", backend)


def test_effects_writes_and_draws_happen_once(capsys):
    def step(x, view, log, generator):
        log.append("step")
        print("step")
        x.add_(torch.rand(4) + torch.rand(4, generator=generator))
        return view * 2 if x.sum() > 0 else view - 1

    seen = []
    for run in (step, torchwick.compile(step, options=CHECK, fullgraph=True)):
        torch.manual_seed(0)
        x, log, generator = torch.ones(4), [], torch.Generator().manual_seed(1)
        results = [run(x, view, log, generator) for view in (x[1:], torch.ones(3))]
        seen.append((results, x, log, torch.rand(1), torch.rand(1, generator=generator), capsys.readouterr().out))
    assert_same(*seen)


def test_a_training_step_with_statistics_and_dropout():
    def step(net, x):
        net(x).square().sum().backward()

    net, x = torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Dropout()), torch.randn(4, 3)
    seen = []
    for run in (
        step,
        torchwick.compile(step, options=CHECK),
        lambda net, x: step(torchwick.compile(net, options=CHECK), x),
    ):
        torch.manual_seed(0)
        run(mine := copy.deepcopy(net), x)
        seen.append((dict(mine.state_dict()), mine[0].weight.grad))
    assert_same(seen[1:], [seen[0]] * 2)


@pytest.mark.parametrize("dynamic", [False, True])
def test_it_names_the_first_op_and_undoes_the_writes(faulty, dynamic):
    def wave(x, total, log):
        log.append(1)
        y = (x * 2).sin()
        total.add_(y.exp().sin().sum() / x.shape[0])

    total, log = torch.zeros(()), []
    with pytest.raises(torchwick.Error, match=r"`aten.sin.default` is the first.*\n.*y = \(x \* 2\).sin\(\)"):
        torchwick.compile(wave, options=CHECK, dynamic=dynamic)(torch.ones(5), total, log)
    assert total == 0 and not log


def test_it_looks_past_loops_and_sizes_from_data(faulty):
    def settle(x):
        while x.max() > 1:
            x = x / 2
        kept = x[x > 0.3] * x.sum().item()
        return kept.sin().sum() + 1

    with pytest.raises(torchwick.Error, match=r"`aten.sin.default` is the first.*\n.*return kept.sin"):
        torchwick.compile(settle, options=CHECK, dynamic=True)(torch.arange(6.0))


def test_it_finds_the_op_right_after_a_loop_whose_sizes_vary(faulty):
    def settle(x):
        return torchwick.while_loop(lambda x: x.max() > 1, lambda x: (x / 2,), (x,))[0].sin() + x

    with pytest.raises(torchwick.Error, match=r"`aten.sin.default` is the first"):
        torchwick.compile(settle, options=CHECK, dynamic=True)(torch.arange(6.0))


def test_bad_input_raises_eagers_error():
    with pytest.raises(IndexError):
        torchwick.compile(lambda x, index: x[index], options=CHECK)(torch.ones(2), torch.tensor([5]))


def test_what_counts_as_a_difference():
    special = torch.tensor([float("nan"), float("inf"), 1.0])
    assert not difference(special + 1e-6, special)
    assert "2 of 3" in difference(special.roll(1)[[1, 0, 2]], special)
    assert difference(torch.tensor([10**9 + 1]), torch.tensor([10**9]))
