"""PyTorch's markers for its own compiler are honoured."""

import random

import numpy
import pytest
import torch
from oracle import assert_compiled, assert_same, cases, check, scenario

import torchwick

X = torch.arange(3.0)


def marker(name, spelling):
    import torch._dynamo

    return getattr(torch.compiler if spelling == "public" else torch._dynamo, name)


@pytest.mark.parametrize("spelling", ["public", "private"])
def test_a_constant_result_is_worked_out_once_for_each_compile(spelling):
    calls = []

    @marker("assume_constant_result", spelling)
    def scale(name, options):
        calls.append(name)
        return random.Random(len(name)).randrange(options[0], 100), torch.ones(3)

    def run(x, name):
        factor, offset = scale(name, [2])
        return min(x.sum(), 1.0), x * factor + offset  # the `min` makes the capture start again

    compiled = torchwick.compile(run, fullgraph=True)
    results = [compiled(X, name) for name in ("a", "a", "bc", "a")]
    assert calls == ["a", "bc"]
    assert_same(results, [run(X, name) for name in ("a", "a", "bc", "a")])
    assert_compiled(compiled, compiles=2)


def test_a_constant_method_gets_real_tensors():
    class Model(torch.nn.Module):
        @torch.compiler.assume_constant_result
        def largest(self, x):
            return max(x.tolist())

        def forward(self, x):
            return x / self.largest(x + 1)

    compiled = torchwick.compile(Model(), fullgraph=True)
    assert_same([compiled(X), compiled(X * 2)], [X / 3, X * 2 / 3])


@pytest.mark.parametrize("spelling", ["public", "private"])
def test_a_function_that_is_allowed_in_the_graph_needs_no_interpreting(spelling):
    @marker("allow_in_graph", spelling)
    def shift(x, by):
        torchwick.graph_break()
        return x.sin() + int(numpy.arange(by).sum()), by

    compiled, x = torchwick.compile(lambda x: shift(x * 2, 4)[0].sum(), fullgraph=True), X.clone().requires_grad_()
    assert_same(compiled(x), shift(x * 2, 4)[0].sum())
    assert_same(torch.autograd.grad(compiled(x), x)[0], 2 * (X * 2).cos())
    assert_compiled(compiled, compiles=1, native=True)


@scenario(compiles=2)
def test_an_allowed_function_that_can_be_interpreted_stays_guarded(wrap):
    settings = {"name": "neg"}
    run = wrap(torch.compiler.allow_in_graph(lambda x: getattr(x, settings["name"])()))
    first = run(X)
    settings["name"] = "exp"
    return first, run(X)


WEIGHT = torch.ones(3, requires_grad=True)
UNRECORDABLE = {
    "values": lambda x: torch.from_numpy(x.numpy() * 2),
    "weight": lambda x: x * WEIGHT * int(numpy.ones(2).sum()),
}


@cases("function", UNRECORDABLE)
def test_an_allowed_function_that_fakes_cannot_serve_has_a_break(function):
    compiled = torchwick.compile(torch.compiler.allow_in_graph(function))
    for x in (X, -X):
        assert_same(compiled(x), function(x))
    assert_compiled(compiled)


def test_a_nested_region_is_part_of_the_graph():
    class Block(torch.nn.Linear):
        @torch.compiler.nested_compile_region
        def forward(self, x):
            return super().forward(x).relu()

    check(torch.nn.Sequential(Block(3, 3), Block(3, 3)), X, native=True)
