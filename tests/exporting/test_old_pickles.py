"""What version 0.1.0 pickled still loads, though it names modules and attributes inside the package.

That version wrote `pickled_by_0.1.0.pt` with `torch.save`, from the functions below and an example of shape (2, 3).
"""

import pathlib
import pickle

import pytest
import torch
from oracle import assert_compiled, assert_same, cases
from torch import nn

import torchwick


def model(x):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.GELU(), nn.Linear(4, 2)).requires_grad_(False)(x)


def branching(x):
    return torchwick.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x * 2, (x,)), {"size": x.shape[0]}


def looping(x):
    return torchwick.scan(lambda carry, row: (carry + row, carry * row), torch.zeros(3), x)


COMPILED = ["module", "module on the eager back end", "checked module", "exported", "traced", "exported branch"]
ORIGINALS = dict.fromkeys([*COMPILED, "graph"], model)
ORIGINALS |= {"exported branch": branching, "graph of a branch": branching, "graph of a scan": looping}


@pytest.fixture
def loaded():
    return torch.load(pathlib.Path(__file__).with_name("pickled_by_0.1.0.pt"), weights_only=False)


@cases("name", {name: name for name in ORIGINALS})
def test_it_runs_and_pickles_again(name, loaded):
    x = torch.rand(2, 3)
    for run in (loaded[name], pickle.loads(pickle.dumps(loaded[name]))):
        assert_same([run(x), run(-x)], [ORIGINALS[name](x), ORIGINALS[name](-x)])
        if name in COMPILED:
            assert_compiled(run)


def test_counts_and_errors(loaded):
    assert loaded["stats"] == torchwick.stats(torchwick.compile(torch.neg))
    assert type(loaded["error"]) is torchwick.GuardFailed


def test_public_functions_that_a_module_held():
    for module, name in [("dispatch.control_flow", "cond"), ("frontend.markers", "graph_break")]:
        assert pickle.loads(f"ctorchwick.{module}\n{name}\n.".encode()) is getattr(torchwick, name)
