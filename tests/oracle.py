"""Comparisons with eager PyTorch and CPython."""

import contextlib
import copy
import dataclasses

import pytest
import torch

import torchwick


def significant_strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1 and tensor.numel()]


def assert_same(got, want, **tolerance):
    """Types, structure, values, dtypes, strides and whether gradients are tracked."""
    assert type(got) is type(want)
    if isinstance(want, torch.Tensor):
        assert (got.shape, got.dtype, got.device) == (want.shape, want.dtype, want.device)
        assert significant_strides(got) == significant_strides(want)
        assert got.requires_grad == want.requires_grad
        if not want.is_meta:
            torch.testing.assert_close(got, want, equal_nan=True, **tolerance)
    elif isinstance(want, dict):
        assert_same(list(got.items()), list(want.items()), **tolerance)
    elif isinstance(want, list | tuple):
        assert len(got) == len(want)
        for pair in zip(got, want):
            assert_same(*pair, **tolerance)
    elif dataclasses.is_dataclass(want) and not isinstance(want, type):
        assert_same(vars(got), vars(want), **tolerance)
    else:
        assert got == want


def assert_compiled(compiled, compiles=None, native=False):
    stats = torchwick.stats(compiled)
    assert stats.compiles and not stats.eager_calls
    assert compiles in (None, stats.compiles)
    if native:
        assert stats.kernels and not stats.fallbacks


def check(function, *args, native=False, backend="native", **tolerance):
    """Runs eager and compiled twice each, on copies of the arguments, and compares results and arguments."""
    compiled = torchwick.compile(function, fullgraph=True, backend=backend)
    for seed in range(2):
        mine, theirs = copy.deepcopy(args), copy.deepcopy(args)
        torch.manual_seed(seed)
        want = function(*theirs)
        torch.manual_seed(seed)
        assert_same(compiled(*mine), want, **tolerance)
        assert_same(mine, theirs, **tolerance)
    assert_compiled(compiled, native=native)
    return torchwick.stats(compiled)


def check_native(function, *args, **tolerance):
    with torch.no_grad():
        return check(function, *args, native=True, **tolerance)


def check_scenario(scenario, compiles=None):
    """`scenario(wrap)` returns all that it observed. It runs once with `wrap` doing nothing, and once compiling."""
    wrapped = []

    def wrap(function):
        wrapped.append(torchwick.compile(function, fullgraph=True))
        return wrapped[-1]

    torch.manual_seed(0)
    want = scenario(lambda function: function)
    torch.manual_seed(0)
    assert_same(scenario(wrap), want)
    assert wrapped
    for compiled in wrapped:
        assert_compiled(compiled, compiles)


def scenario(compiles=None):
    """Turns a scenario into a test."""

    def decorate(function):
        def test():
            check_scenario(function, compiles)

        return test

    return decorate


def cases(name, table):
    """Parametrizes a test by the values of a dict, with its keys as the ids."""
    return pytest.mark.parametrize(name, table.values(), ids=table.keys())


def outcome(function, *args):
    """The result, or the class of the exception."""
    try:
        return function(*args)
    except Exception as error:
        return type(error)


@contextlib.contextmanager
def logged(log):
    log.append("enter")
    try:
        yield len(log)
    finally:
        log.append("exit")
