"""A size or a number becomes a symbol on its second value."""

import math
import types

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_compiled, assert_same, cases, outcome

import torchwick

WEIGHT = torch.randn(5, 8)
SIZES = {
    "layer": lambda x: F.linear(x, WEIGHT).softmax(1).mean(0),
    "arithmetic": lambda x: (
        x.view(*x.shape[:1], -1) / (x.size(0) * 2 + 1),
        x.shape[1] // 2,
        -x.shape[0],
        x.shape[:2].numel(),
    ),
    "factories": lambda x: torch.arange(x.shape[1])[:, None] + torch.ones(x.shape[1:]) * float(x.shape[0]),
    "slices": lambda x: torch.cat([x[:, : math.ceil(x.shape[1] / 2)], x[:, -1:]], 1),
    "questions": lambda x: (
        isinstance(x.shape[0], int),
        x.shape == x.neg().shape,
        x.shape[0] is None,
        0 in x.shape,
        x + 1,
    ),
    "unused text": lambda x: (f"shape {x.shape}, {x.shape[0]} rows", x + 1)[1],
}


@cases("function", SIZES)
@pytest.mark.parametrize(("dynamic", "compiles"), [(None, 2), (True, 1), (False, 4)])
def test_sizes(function, dynamic, compiles):
    compiled = torchwick.compile(function, fullgraph=True, dynamic=dynamic)
    for shape in [(3, 6, 8), (4, 9, 8), (7, 7, 8), (20, 33, 8)]:
        x = torch.randn(shape)
        assert_same(compiled(x), function(x))
    assert_compiled(compiled, compiles, native=True)


NEEDS_THE_VALUE = {
    "range": lambda x, n: [x + step for step in range(n)],
    "text": lambda x, n: (x + 1, {"n3": 0}.get(f"n{n}"), str(n), "%d" % n),  # noqa: UP031
    "key": lambda x, n: {3: x}.get(n, -x),
    "repeat": lambda x, n: [x] * n,
    "method": lambda x, n: x * n.bit_length(),
    "division": lambda x, n: x * (6 // n),
    "tensor division": lambda x, n: x.long() // n,
    "index": lambda x, n: x[n] + 1,
    "overflow": lambda x, n: torch.full([2], n * 60, dtype=torch.uint8),
    "size": lambda x, n: torch.ones(n - 1),
    "power": lambda x, n: (x.abs() ** n, (x * 3).long() ** n),
}


@cases("function", NEEDS_THE_VALUE)
def test_whatever_depends_on_a_numbers_value_still_does(function):
    compiled, x = torchwick.compile(function, fullgraph=True), torch.randn(4)
    for number in (2, 3, 1, 0, 5, -1, 3):
        assert_same(outcome(compiled, x, number), outcome(function, x, number))
    assert_compiled(compiled)


def test_counters_and_rates():
    def step(x, state, rate):
        state.count += 1
        return x * rate + state.count / 2

    compiled, mine, theirs = torchwick.compile(step, fullgraph=True), *(types.SimpleNamespace(count=0) for _ in "ab")
    for rate in (0.1, 0.2, 0.3, -7.5, 1e-9):
        assert_same(compiled(torch.ones(3), mine, rate), step(torch.ones(3), theirs, rate))
    assert type(mine.count) is int and mine.count == 5
    assert_compiled(compiled, compiles=2, native=True)


def test_a_branch_on_a_size_is_guarded():
    def function(x):
        return x + 1 if len(x) > 4 else x - 1

    compiled = torchwick.compile(function, fullgraph=True, dynamic=True)
    for size in (2, 9, 4, 5, 1, 0):
        assert_same(compiled(torch.ones(size)), function(torch.ones(size)))
    assert_compiled(compiled, compiles=4)


def test_a_position_that_varies():
    def step(cache, x, position):
        cache[:, position] = x
        cache[..., position, 0] += 1
        return cache[None, 0, position] * 2, cache[position - 1]

    compiled, mine, theirs = torchwick.compile(step, fullgraph=True), torch.zeros(9, 9, 3), torch.zeros(9, 9, 3)
    for position in range(2, 9):
        x = torch.randn(9, 3)
        assert_same((compiled(mine, x, position), mine), (step(theirs, x, position), theirs))
    assert_compiled(compiled, compiles=2, native=True)


def test_an_op_without_a_rule_whose_result_is_small_in_the_example():
    def function(x):
        return torch.combinations(x + 1) * 2, torch.nonzero(x < 1) + 1

    compiled = torchwick.compile(function, fullgraph=True, dynamic=True)
    for size in (2, 3, 4, 2, 6):
        x = torch.arange(float(size))
        assert_same(compiled(x), function(x))
    assert_compiled(compiled, compiles=2)
    assert set(torchwick.stats(compiled).fallbacks) == {"aten.combinations.default", "aten.nonzero.default"}
