"""A step that cannot be captured costs one split, wherever it is."""

import asyncio
import contextlib
import contextvars
import io
import itertools
import logging
import random
import traceback

import numpy
import pytest
import torch
from oracle import assert_same, logged, outcome
from torch import nn

import torchwick
from torchwick import graph_break

PROGRAMS = {}
WEIGHT = torch.ones(4, 4, requires_grad=True)
DEPTH = contextvars.ContextVar("depth", default=0)


def with_breaks(count):
    return lambda function: PROGRAMS.setdefault(function, count) and function


@with_breaks(1)
def in_a_nested_call(x):
    def inner(y, *, shift):
        z = y.sin()
        graph_break()
        return z + shift

    return (x * 2 + inner(x + 1, shift=x.cos())).relu()


@with_breaks(1)
def in_a_loop(x):
    seen = []
    for number, (a, b) in enumerate(zip(range(8), itertools.chain([x], [x * 2] * 9))):
        graph_break()
        x = x + a * b
        seen.append(number)
    return x, seen


@with_breaks(1)
def in_a_comprehension(x):
    return {key: (graph_break(), value + 1)[1] for key, value in {"a": x, "b": -x}.items()}


@with_breaks(1)
def while_a_list_grows(x):
    items = [x]
    for item in items:
        graph_break()
        if len(items) < 3:
            items.append(item * 2)
    return items


@with_breaks(1)
def in_modes(x):
    weight = WEIGHT * 1
    token = DEPTH.set(1)
    with torch.no_grad(), torch.autocast("cpu"):
        y = x[None] @ weight
        graph_break()
        z = x[None] @ weight * DEPTH.get()
    return y, z, x @ weight, token is not None, DEPTH.set(0) is not None


@with_breaks(1)
def in_a_with(x):
    log = []
    with logged(log) as depth:
        graph_break()
        x = x + depth
    return x, log


@with_breaks(1)
def in_a_try(x):
    try:
        y = x + 1
        int(str(id(object))[:0] + "ab"[random.getrandbits(1)])
    except ValueError:
        y = y * 2
    finally:
        x = x - 1
    return x, y


@with_breaks(1)
def in_a_handler(x):
    try:
        try:
            raise KeyError("first")
        except KeyError:
            graph_break()
            x = x + 1
            raise
    except KeyError as error:
        return x, error.args


@with_breaks(1)
def in_a_generator(x):
    def powers():
        y = x
        for _ in range(3):
            y = y * x
            graph_break()
            yield y

    total = 0
    for power in powers():
        total = total + power
    return total


class Base(nn.Module):
    def forward(self, x):
        graph_break()
        return x + 1


class Derived(Base):
    def forward(self, x):
        graph_break()
        return super().forward(x * 2)


NET = nn.Sequential(nn.Tanh(), Derived(), nn.ReLU())


@with_breaks(2)
def in_modules(x):
    return NET(x) - 1


@with_breaks(1)
def at_a_disabled_function(x):
    return DISABLED(x + 1) * 2


@with_breaks(2)
def at_pytorchs_markers(x):
    torch._dynamo.graph_break()
    return THEIR_DISABLED(x + 1) * 2


DISABLED = torchwick.disable(lambda x: x * torchwick.is_compiling())
THEIR_DISABLED = torch.compiler.disable(lambda x: x * torchwick.is_compiling())


@with_breaks(1)
def at_pythons_random_stream(x):
    return torch.rand(4) * random.getrandbits(8) + x


@with_breaks(3)
def at_numpy(x):
    return torch.from_numpy(numpy.cumsum((x * 2).numpy())) + numpy.sqrt(2.0)


@with_breaks(1)
def among_the_arguments_of_native_methods(x):
    return dict.fromkeys("ab", x.add(graph_break() or 1))


@with_breaks(1)
def at_a_branch_with_effects(x):
    log = []
    if x.sum() > 0:
        log.append("positive")
    return x * 2, log


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_breaks(program):
    compiled = torchwick.compile(program)
    for seed, sign in enumerate((1, -1, 1)):
        x, results = sign * torch.rand(4), []
        for function in (program, compiled):
            torch.manual_seed(seed)
            random.seed(seed)
            results.append(function(x))
        assert_same(*results)
    stats = torchwick.stats(compiled)
    assert (stats.breaks, stats.eager_calls) == (PROGRAMS[program], 0)
    with pytest.raises(torchwick.GraphBreak):
        torchwick.compile(program, fullgraph=True)(x)


def test_a_loop_reuses_its_pieces():
    def function(x, count):
        for step in range(count):
            x = x * 2 + step
            graph_break()
        return x

    compiled = torchwick.compile(function)
    assert_same(compiled(torch.ones(2), 10), function(torch.ones(2), 10))
    compiles = torchwick.stats(compiled).compiles
    assert_same(compiled(torch.ones(2), 40), function(torch.ones(2), 40))
    assert compiles <= 5 and torchwick.stats(compiled).compiles <= compiles + 1


def test_gradients_cross_breaks_custom_functions_and_hooks():
    class Doubling(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x + 1)
        backward = staticmethod(lambda ctx, grad: 2 * grad)

    def function(x):
        y = x.sin()
        y.register_hook(lambda grad: grad + 1)
        y += Doubling.apply(x)
        return (y * x).sum()

    x, compiled = torch.randn(3, requires_grad=True), torchwick.compile(function)
    assert_same(torch.autograd.grad(compiled(x), x), torch.autograd.grad(function(x), x))
    assert torchwick.stats(compiled).eager_calls == 0


def test_a_failure_after_a_break_has_eagers_effects_and_the_users_line():
    def function(x, index, log):
        log.append("before")
        graph_break()
        x.add_(1)
        log.append("between")
        picked = x[index]
        log.append("after")
        return picked

    compiled, x, log = torchwick.compile(function), torch.zeros(2), []
    with pytest.raises(IndexError) as caught:
        compiled(x, torch.tensor([5]), log)
    assert (x.tolist(), log) == ([1, 1], ["before", "between"])
    assert "picked = x[index]" in "".join(traceback.format_exception(caught.value))
    assert_same(compiled(x, torch.tensor([1]), log), torch.tensor([2.0]))


def test_a_returned_generator_matches_and_writes_cells_and_globals():
    def start(x):
        def running():
            global LAST
            nonlocal x
            while True:
                match {1: x, "size": x.shape}:
                    case {1: torch.Tensor(ndim=rank), "size": [int(size)]}:
                        LAST = x = x + rank + size
                yield x, LAST

        return running()

    got, want = (
        list(itertools.islice(run(torch.ones(2)), 3)) for run in (torchwick.compile(start, fullgraph=True), start)
    )
    assert_same(got, want)


def test_a_returned_generator_is_lazy_and_real():
    def start(x, log):
        def inner():
            try:
                yield x + 1
            except KeyError:
                return "caught"

        def outer():
            try:
                yield (yield from inner())
            finally:
                log.append("closed")

        return outer()

    def drive(function):
        log = []
        running = function(torch.ones(2), log)
        seen = [type(running), next(running), running.throw(KeyError()), list(log)]
        running.close()
        return seen, log, outcome(next, running)

    assert_same(drive(torchwick.compile(start, fullgraph=True)), drive(start))


def test_printing_values_needs_no_break():
    logger = logging.Logger("breaks")

    def function(x):
        y = x * 2
        print(y, f"{y.sum():.1f} of {len(x)}", x.shape)
        logger.warning("total %d", y.sum())
        y.add_(1)
        print(y.max().item())
        return y

    def printed(function):
        with contextlib.redirect_stdout(io.StringIO()) as stream:
            logger.handlers = [logging.StreamHandler(stream)]
            for size in (2, 3, 4):
                function(torch.arange(float(size)))
        return stream.getvalue()

    compiled = torchwick.compile(function, fullgraph=True)
    assert printed(compiled) == printed(function)
    assert torchwick.stats(compiled).compiles == 2


def test_functions_that_cannot_be_resumed_run_whole_in_cpython():
    async def later(x):
        return x + 1

    def names(x):
        doubled = x * 2  # noqa: F841
        return sorted(vars())

    def function(x):
        return asyncio.run(later(x * 2)), names(x), list[int] | tuple[int]

    compiled = torchwick.compile(function)
    assert_same(compiled(torch.ones(2)), function(torch.ones(2)))
    assert torchwick.stats(compiled).kernels and not torchwick.stats(compiled).eager_calls


def side_that_fits(limit, draw):
    while (side := round(draw() * 30) + 2) > limit:
        pass
    return {"side": side}


@pytest.mark.parametrize("draw", [lambda: torch.rand(()).item(), random.random])
def test_rejection_sampling_compiles_once(draw):
    def crop(x):
        side = side_that_fits(12, draw)["side"]
        return (x[:side, :side] * 2).sum(0)

    compiled, x = torchwick.compile(crop), torch.randn(16, 16)
    for seed in range(20):
        results = []
        for function in (compiled, crop):
            torch.manual_seed(seed), random.seed(seed)
            results.append((function(x), draw()))
        assert_same(*results)
    stats = torchwick.stats(compiled)
    assert (stats.compiles, stats.breaks, stats.eager_calls) == (2, 1, 0) and stats.kernels


def test_a_random_loop_that_works_on_tensors_stays_in_the_graph():
    def some_layers(x):
        for _ in range(2):
            if random.random() < 0.5:
                x = x.sin()
        return x

    compiled = torchwick.compile(lambda x: some_layers(x) + 1)
    random.seed(0)
    got = compiled(torch.ones(3))
    random.seed(0)
    assert_same(got, some_layers(torch.ones(3)) + 1)
    assert torchwick.stats(compiled).breaks == 0
