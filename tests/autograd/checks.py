"""Runs a piece of training twice, in eager and compiled, and compares all that it observed."""

import pytest
import torch
from oracle import assert_same

import torchwick


def compare(scenario, *, native=True, most_compiles=None, backend="native", fullgraph=True, **tolerance):
    """`scenario(wrap)` calls `wrap` on whatever is to be compiled."""
    wrapped = []

    def wrap(function):
        wrapped.append(torchwick.compile(function, fullgraph=fullgraph, backend=backend))
        return wrapped[-1]

    torch.manual_seed(0)
    want = scenario(lambda function: function)
    torch.manual_seed(0)
    assert_same(scenario(wrap), want, **tolerance)
    assert wrapped
    for stats in map(torchwick.stats, wrapped):
        assert 0 < stats.compiles <= (most_compiles or stats.compiles) and not stats.eager_calls, stats
        if native and backend == "native":
            assert stats.kernels and not stats.fallbacks, stats


def follows_eager(**options):
    """Turns a scenario into a test."""
    return lambda scenario: lambda: compare(scenario, **options)


def on_both_backends(**options):
    def decorate(scenario):
        @pytest.mark.parametrize("backend", ["native", "eager"])
        def test(backend):
            compare(scenario, backend=backend, **options)

        return test

    return decorate


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def gradients(module):
    return [None if parameter.grad is None else parameter.grad.clone() for parameter in module.parameters()]


def error_from(function, *args, **kwargs):
    """The first words of its RuntimeError, or None."""
    try:
        function(*args, **kwargs)
    except RuntimeError as error:
        return str(error).split()[:6]
    return None
