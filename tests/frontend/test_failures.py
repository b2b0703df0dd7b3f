"""A step that cannot be captured is a quiet break. A fault of the interpreter never is."""

import functools
import operator
import warnings

import pytest
import torch
from oracle import assert_same, cases, outcome

import torchwick
from torchwick.frontend.objects import protocols


def _faulty(x):
    return x + (1 in [1])


def _catches_everything(x):
    try:
        return _faulty(x)
    except BaseException:
        return x - 1


# Between the fault and the capture lies code that takes exceptions for the program's.
SURROUNDINGS = {
    "nothing": _faulty,
    "a handler": _catches_everything,
    "native code": lambda x: sorted([[x], [x]], key=lambda held: len(_faulty(held[0])))[0][0] + 1,
    "a generator": lambda x: next(_faulty(x) for _ in range(1)),
    "a tensor op": lambda x: torchwick.cond(x.sum() > 0, _faulty, _faulty, (x,)),
}


@cases("function", SURROUNDINGS)
def test_a_fault_is_no_break(function, monkeypatch):
    def fail(*args):
        raise KeyError("a fault")

    monkeypatch.setattr(protocols, "contains", fail)
    x = torch.ones(2)
    compiled = torchwick.compile(function, backend="eager")
    with pytest.warns(torchwick.TraceWarning, match="a fault"):
        assert_same(compiled(x), x + 1)
    assert not torchwick.stats(compiled).breaks
    with pytest.raises(torchwick.Error) as raised:
        torchwick.compile(function, backend="eager", fullgraph=True)(x)
    assert type(raised.value.__cause__) is KeyError


def _holds_itself():
    items = []
    items.append(items)
    return repr(items)


UNUSUAL_CALLS = {
    "a form that the handler lacks": lambda: list(iter([1, 2].pop, 1)),
    "too many arguments": lambda: len([], []),
    "no receiver": lambda: list.append(),
    "a wrong receiver": lambda: torch.Tensor.register_hook(3, abs),
    "a container's method": lambda: {}.get(),
    "a generator's method": lambda: (item for item in ()).send(),
    "an attribute's name": lambda: object().__getattribute__([]),
    "a native constructor": lambda: operator.attrgetter(3),
    "an empty partial": lambda: functools.partial(),
    "an unbound super": lambda: super(int).__thisclass__,
    "a class without members": lambda: type("Made", (), 0),
    "a grad mode": lambda: torch.set_grad_enabled("yes"),
    "a list that holds itself": _holds_itself,
}


@cases("step", UNUSUAL_CALLS)
def test_an_unusual_call_is_no_fault(step):
    def function(x):
        return x + 1, outcome(step), x * 2

    x = torch.ones(2)
    compiled = torchwick.compile(function, backend="eager")
    with warnings.catch_warnings(action="error"):
        assert_same(compiled(x), function(x))
    stats = torchwick.stats(compiled)
    assert stats.compiles and not stats.eager_calls
