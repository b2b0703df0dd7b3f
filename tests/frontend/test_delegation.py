"""`yield from` passes `throw` and `close` on to any iterator that has them."""

import contextlib

import pytest
import torch
from oracle import assert_same, cases, check

import torchwick


class Bare:
    def __init__(self, x, log):
        self.x, self.log = x, log

    def __iter__(self):
        return self

    def __next__(self):
        return self.x + 1


class Polite(Bare):
    def close(self):
        self.log.append("closed")

    def throw(self, error):
        self.log.append(type(error).__name__)
        return self.x * 2


class Ending(Bare):
    def close(self):
        raise KeyError

    def throw(self, error):
        raise StopIteration(self.x * 3)


class Forwarding(Bare):
    def __getattr__(self, name):
        self.log.append(name)
        return self.x


class Breaking(Polite):
    def close(self):
        torchwick.graph_break()
        super().close()


ITERATORS = {kind.__name__: kind for kind in (Bare, Polite, Ending, Forwarding)}


def passing_on(iterator):
    yield (yield from iterator)


def closed_and_thrown_into(kind):
    def run(x):
        log = []
        for finish in (lambda running: running.close(), lambda running: running.throw(ValueError())):
            running = passing_on(kind(x, log))
            log.append(next(running))
            try:
                log.append(finish(running))
            except (KeyError, TypeError, ValueError) as error:
                log.append(f"raised {type(error).__name__}")
            with contextlib.suppress(KeyError):
                running.close()
        return log

    return run


@cases("kind", ITERATORS)
def test_in_one_graph(kind):
    check(closed_and_thrown_into(kind), torch.rand(3))


def test_with_a_break_inside_close():
    function, x = closed_and_thrown_into(Breaking), torch.rand(3)
    compiled = torchwick.compile(function)
    assert_same(compiled(x), function(x))
    assert torchwick.stats(compiled).compiles and not torchwick.stats(compiled).eager_calls


@pytest.mark.parametrize("breaks", [False, True])
def test_an_abandoned_generator_closes_its_delegate_on_time(breaks):
    def function(x):
        log = []
        for y in passing_on(Polite(x, log)):
            if breaks:
                torchwick.graph_break()
            log.append(y)
            break
        log.append("after")
        return log

    x = torch.rand(3)
    with contextlib.nullcontext() if breaks else pytest.warns(torchwick.TraceWarning, match="left suspended"):
        assert_same(torchwick.compile(function)(x), function(x))
