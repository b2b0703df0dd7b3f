"""A call that fails raises what eager raises, after eager's effects and no others."""

import pytest
import torch
from oracle import assert_same, cases, outcome
from torch import nn

import torchwick


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head, self.calls = nn.Embedding(10, 8), nn.Linear(8, 3), []

    def forward(self, ids, features, before, after):
        self.calls.append(ids.shape)
        before += 1
        scores = self.head(self.table(ids) + features)
        after += 1
        return scores


GOOD_IDS, GOOD_FEATURES = torch.tensor([[1, 9, 0]]), torch.ones(3, 8)
BAD = {
    "id too large": (torch.tensor([[1, 10, 0]]), GOOD_FEATURES),
    "id far too large": (torch.tensor([[1, 2**62, 0]]), GOOD_FEATURES),
    "negative id": (torch.tensor([[1, -1, 0]]), GOOD_FEATURES),
    "float ids": (GOOD_IDS.float(), GOOD_FEATURES),
    "shape": (GOOD_IDS, torch.ones(4, 8)),
    "dtype": (GOOD_IDS, GOOD_FEATURES.double()),
    "device": (GOOD_IDS, GOOD_FEATURES.to("meta")),
    "no tensor": (GOOD_IDS, None),
}


@cases(("ids", "features"), BAD)
@pytest.mark.parametrize("backend", ["native", "eager"])
@pytest.mark.parametrize("warm", [False, True])
@torch.no_grad()
def test_bad_input(ids, features, backend, warm):
    model = Tagger()
    compiled = torchwick.compile(model, fullgraph=True, backend=backend)

    def observe(run, *inputs):
        model.calls.clear()
        counters = torch.zeros(2), torch.zeros(2)
        return outcome(run, *inputs, *counters), counters, model.calls.copy()

    if warm:
        observe(compiled, GOOD_IDS, GOOD_FEATURES)
    want = observe(model, ids, features)
    assert isinstance(want[0], type)
    assert_same(observe(compiled, ids, features), want)
    assert_same(observe(compiled, GOOD_IDS, GOOD_FEATURES), observe(model, GOOD_IDS, GOOD_FEATURES))
    assert torchwick.stats(compiled).eager_calls == 0


FAILURES = {
    "unused bad index": lambda x, n: (x[n + 99], x + 1)[1],
    "gather": lambda x, n: x.gather(0, n - 1),
    "division by zero": lambda x, n: n // n,
    "remainder by zero": lambda x, n: 5 % n,
    "an op without a native kernel": lambda x, n: torch.linalg.cholesky(-torch.eye(2) * x[0]),
    "after a draw": lambda x, n: torch.rand(3)[n + 3],
    "the program's own": lambda x, n: {}["missing"],
}


@cases("program", FAILURES)
def test_failures_that_depend_on_data(program):
    def observe(run):
        torch.manual_seed(0)
        return outcome(run, torch.ones(3), torch.zeros(2, dtype=torch.long)), torch.rand(1)

    want = observe(program)
    assert isinstance(want[0], type)
    assert_same(observe(torchwick.compile(program, fullgraph=True)), want)


def test_the_most_negative_integer_over_minus_one_does_not_trap():
    lowest = torch.tensor([torch.iinfo(torch.int64).min])
    assert torchwick.compile(lambda a, b: a // b, fullgraph=True)(lowest, torch.tensor([-1])) == lowest


def test_a_write_to_a_broadcast_tensor_is_refused():
    with pytest.raises(RuntimeError, match="more than one element"):
        torchwick.compile(lambda x: x.add_(1))(torch.zeros(1).expand(3))


def test_a_write_to_an_inference_tensor_is_refused():
    with torch.inference_mode():
        x = torch.zeros(3)
    with pytest.raises(RuntimeError, match="inference tensor"):
        torchwick.compile(lambda x: x.add_(1))(x)
