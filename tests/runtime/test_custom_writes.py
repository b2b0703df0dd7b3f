"""A `torch.library` op that has effects runs exactly when eager would run it, even if the graph around it fails."""

import pytest
import torch
from oracle import assert_same, cases, outcome

import torchwick

seen = []


@torch.library.custom_op("custom_writes::count", mutates_args=["x"])
def count(x: torch.Tensor) -> None:
    seen.append(x.tolist())
    x.add_(1)
    if x.sum() > 100:
        raise OverflowError


@torch.library.custom_op("custom_writes::note", mutates_args=())
def note(x: torch.Tensor) -> None:
    seen.append(x.tolist())


note.register_fake(lambda x: None)

PROGRAMS = {
    "before a check": lambda x, at: (count(x), x[at] * 2),
    "after a check": lambda x, at: (x[at] * 2, count(x)),
    "before a read": lambda x, at: (count(x), [x + 1] * int(at.item() % 2)),
    "raising": lambda x, at: (count(x.mul_(at)), x * 2),
    "without writes": lambda x, at: (note(x * 2), x[at]),
}


@cases("program", PROGRAMS)
@pytest.mark.parametrize("backend", ["native", "eager"])
def test_it_runs_once(program, backend):
    def observe(run):
        seen.clear()
        x = torch.ones(2)
        return [outcome(run, x, torch.tensor([at])) for at in (0, 1, 500, 1)], x, seen.copy()

    compiled = torchwick.compile(program, backend=backend)
    assert_same(observe(compiled), observe(program))
    assert torchwick.stats(compiled).compiles > 1
