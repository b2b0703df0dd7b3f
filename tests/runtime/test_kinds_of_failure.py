"""A check that fails is rerun quietly. A bug in running code is not mistaken for one."""

import pytest
import torch
from oracle import assert_compiled, assert_same

import torchwick
from torchwick.llvm import workspace


def repeated(x, count):
    return (x @ x).softmax(-1) * 2 if count.item() > 2 else (x @ x).softmax(-1)


X = torch.ones(100, 100)


def test_a_failed_check_tries_another_variant():
    compiled = torchwick.compile(repeated, fullgraph=True)
    for count in map(torch.tensor, (1, 3, 1, 3)):
        assert_same(compiled(X, count), repeated(X, count))
    assert_compiled(compiled)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_bug_is_no_miss(fullgraph, monkeypatch):
    def function(x, count):
        return (x @ x).softmax(-1) * len(range(count.item()))

    compiled, count = torchwick.compile(function, fullgraph=fullgraph), torch.tensor(3)
    compiled(X, count)
    monkeypatch.setattr(workspace, "borrow", None)
    told = pytest.raises(torchwick.Error) if fullgraph else pytest.warns(torchwick.TraceWarning)
    with told as caught:
        assert_same([compiled(X, count), compiled(X, count)], [function(X, count)] * 2)
    (message,) = [str(caught.value)] if fullgraph else [str(warning.message) for warning in caught]
    assert "its compiled code failed with InternalError" in message
    assert torchwick.stats(compiled).compiles == 1
