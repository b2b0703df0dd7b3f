"""A native backward that fails: only a failed check may go unreported."""

import warnings

import pytest
import torch
from oracle import assert_compiled, assert_same

import torchwick
from torchwick.autograd.nodes import Backward
from torchwick.errors import CheckFailed


def loss(x):
    return x.sin().sum()


def gradient(function, x):
    return torch.autograd.grad(function(x), x)


@pytest.fixture
def failing_with(monkeypatch):
    """Makes every native backward raise an error, and gives a list with an entry for each time that one did."""

    def patch(error):
        def run(*args):
            runs.append(args)
            raise error

        runs = []
        monkeypatch.setattr(Backward, "compile", lambda self: run)
        return runs

    return patch


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_failed_check_is_rerun_quietly(fullgraph, failing_with):
    runs = failing_with(CheckFailed("an index is out of range"))
    compiled = torchwick.compile(loss, fullgraph=fullgraph)
    x = torch.randn(3, requires_grad=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_same(gradient(compiled, x), gradient(loss, x))
    assert len(runs) == 1
    assert_compiled(compiled, native=True)


@pytest.mark.parametrize("kind", [RuntimeError, KeyError])
def test_a_fault_is_rerun_with_one_warning(kind, failing_with):
    runs = failing_with(kind("a fault"))
    compiled = torchwick.compile(loss)
    x = torch.randn(3, requires_grad=True)
    with pytest.warns(torchwick.TraceWarning, match="a fault") as warned:
        found = [gradient(compiled, x) for _ in range(2)]
    assert_same(found, [gradient(loss, x)] * 2)
    assert (len(runs), len(warned)) == (2, 1)


def test_a_fault_is_raised_under_fullgraph(failing_with):
    failing_with(RuntimeError("a fault"))
    result = torchwick.compile(loss, fullgraph=True)(torch.randn(3, requires_grad=True))
    with pytest.raises(torchwick.Error, match="a fault"):
        result.backward()
