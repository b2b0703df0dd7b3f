"""Python's `min` and `max` of a 0-d tensor and a number."""

import math

import pytest
import torch
from oracle import assert_compiled, assert_same, cases

import torchwick

X = torch.tensor([1.0, -2.0, 3.0])

ARITHMETIC = {
    "clip": lambda x, t: x * min(1.0, 2 / t),
    "floor": lambda x, t: x / max(t, 1.5),
    "int": lambda x, t: max(t, 1) - x,
    "both": lambda x, t: x * min(max(t, 0.7), 1.3),
    "numbers first": lambda x, t: x * (1 - min(t, 0.9) * 2),
    "two": lambda x, t: x + max(t, 1.0) * min([2, t, 1.5]),
    "in place": lambda x, t: x.clone().mul_(min(t, 1.0)),
}
OTHER = {
    "returned": lambda x, t: min(t, 1.0),
    "class": lambda x, t: x * isinstance(max(t, 1.0), float),
    "identity": lambda x, t: x * (max(t, 1.0) is t),
    "dtype depends on the winner": lambda x, t: x.long() * max(t, 1),
    "divides by zero": lambda x, t: x * (1 / max(t, 0)),
    "argument": lambda x, t: x.clamp(max=min(t, 1.0)),
    "written": lambda x, t: x * [t := t.clone(), max(t, 1.0)][1].__radd__(1.0),
}


def check_each_winner(function, x, values=(0.5, 4.0, 1.0, 0.25)):
    compiled = torchwick.compile(function, fullgraph=True)
    for t in map(torch.tensor, values):
        assert_same(compiled(x, t), function(x, t))
    return compiled


@cases("function", ARITHMETIC)
def test_arithmetic_has_one_graph_for_both_winners(function):
    compiled = check_each_winner(function, X, (0.5, 4.0, 1.0, math.nan, math.inf))
    assert_compiled(compiled, compiles=1, native=True)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int64])
def test_the_number_keeps_its_precision(dtype):
    compiled = check_each_winner(lambda x, t: x * max(t, 1.1), X.to(dtype))
    assert_compiled(compiled, compiles=1)
    if dtype is torch.float64:
        assert compiled(X.double(), torch.tensor(0.0))[0].item() == 1.1


@cases("function", OTHER)
def test_any_other_use_gets_the_winner_itself(function):
    assert_compiled(check_each_winner(function, X))


def test_the_side_that_lost_gets_no_gradient():
    def scale(x):
        return x / max(x.square().sum().sqrt(), 1e-3)

    compiled = torchwick.compile(scale, fullgraph=True)
    for x in (X.clone().requires_grad_(), torch.zeros(3, requires_grad=True)):
        assert_same(*(torch.autograd.grad(function(x).sum(), x) for function in (compiled, scale)))
    assert_compiled(compiled)
