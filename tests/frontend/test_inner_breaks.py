"""A break inside code that an operator, an attribute or an iterator calls leaves both of its sides compiled."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
import random
import traceback

import pytest
import torch
from oracle import assert_same, cases, outcome
from torch import nn

import torchwick
from torchwick import graph_break

CAPTURED = []


def work(x):
    """Notes whether the tensor op was captured, or run by CPython."""
    CAPTURED.append(torchwick.is_compiling())
    return x * 2 + 1


def split(x):
    x = work(x)
    graph_break()
    return work(x)


def steps(x, count=3):
    for _ in range(count):
        x = split(x)
        yield x
    return work(x)


def delegating(x):
    last = yield from steps(x)
    yield work(last)


def echo(x):
    try:
        while True:
            try:
                x = split((yield x))
            except KeyError:
                x = split(-x)
    finally:
        split(x)


@contextlib.contextmanager
def managed(x, log):
    log.append(split(x))
    try:
        yield work(x)
    finally:
        log.append(split(-x))


def conversing(x):
    talker = echo(x)
    return next(talker), talker.send(x + 1), talker.throw(KeyError()), talker.close(), next(talker, "over")


def in_a_context_manager(x):
    log = []
    with managed(x, log) as y:
        log.append(split(y))
    return log


def looping(items):
    total = 0
    for item in items:
        total = total + work(item)
    return total


def unpacking(x):
    a, b = steps(x, 2)
    first, *rest = steps(b)
    return a, first, rest, [a, *steps(a)], torch.add(*steps(x, 2))


def interleaved(x):
    one, other = steps(x), steps(-x)
    return [next(one), next(other), next(one), next(other), list(one), next(one, None)]


def changing_its_item(x):
    x = x.clone()
    for _ in range(3):
        yield x
        x.add_(split(x))


def handling(x):
    def inner():
        try:
            raise KeyError("inner")
        except KeyError:
            yield split(x)
            y = split(x)
            try:
                raise
            except KeyError as error:
                yield y, error.args

    try:
        raise IndexError("outer")
    except IndexError:
        items = list(inner())
        try:
            raise
        except IndexError as error:
            return items, error.args


def failing(x):
    def inner():
        yield work(x)
        yield int("ab"[random.getrandbits(1)])

    items = []
    try:
        items.extend(inner())
    except ValueError:
        items.append(work(x))
    return items


class Countdown:
    def __init__(self, x):
        self.x, self.left = x, 2

    def __iter__(self):
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        self.x, self.left = split(self.x), self.left - 1
        return self.x


class Described:
    def __get__(self, box, cls):
        return split(box.x)

    def __set__(self, box, value):
        box.x = split(value)


class Box:
    described = Described()

    def __init__(self, x):
        self.x = x

    @property
    def value(self):
        return split(self.x)

    @value.setter
    def value(self, x):
        self.x = split(x)

    @property
    def declined(self):
        self.x = split(self.x)
        raise AttributeError("declined")

    @functools.cached_property
    def cached(self):
        return split(self.x)

    def __getattr__(self, name):
        return name, split(self.x)

    def __add__(self, other):
        self.x = split(self.x)
        return NotImplemented if isinstance(other, Right) else self.x + other

    def __lt__(self, other):
        return split(self.x) < other

    def __neg__(self):
        return split(-self.x)

    def __getitem__(self, key):
        return split(self.x)[key]

    def __setitem__(self, key, value):
        self.x = split(value)

    def __contains__(self, item):
        self.x = split(self.x)
        return item

    def __len__(self):
        self.x = split(self.x)
        return 2

    def __iter__(self):
        return steps(split(self.x))

    def __enter__(self):
        return split(self.x)

    def __exit__(self, *exception):
        self.x = split(self.x)
        return True


class Right:
    def __radd__(self, box):
        return split(box.x)


class Layer(nn.Module):
    def __init__(self, x):
        super().__init__()
        self.x = split(x)


@dataclasses.dataclass
class Record:
    x: torch.Tensor

    def __post_init__(self):
        self.x = split(self.x)


def assigning(x):
    box = Box(x)
    box.value = x + 1
    box.described = box.x
    box[0] = box.x
    return box.x


def asking(x):
    box = Box(x)
    return 1 in box, 0 not in box, not box, "yes" if box else "no", len(box), bool(box), box.x


def leaving(x):
    box = Box(x)
    with box as y:
        raise KeyError(y)
    return y, box.x


PROGRAMS = {
    "for": lambda x: looping(steps(x)),
    "yield from": lambda x: looping(delegating(x)),
    "send, throw and close": conversing,
    "two generators": interleaved,
    "list and tuple": lambda x: (list(steps(x)), tuple(steps(x))),
    "sum and prod": lambda x: (sum(steps(x)), math.prod(split(y) for y in (x, -x))),
    "sum of one tensor": lambda x: sum(changing_its_item(x)),
    "any and max": lambda x: (any(len(y) > 9 for y in steps(x)), max(steps(x), key=lambda y: len(split(y)))),
    "other consumers": lambda x: (
        dict(zip("abc", steps(x))),
        sorted(steps(x), key=len),
        "".join(str(len(y)) for y in steps(x)),
        list(collections.deque(steps(x), 2)),
    ),
    "unpacking": unpacking,
    "enumerate and zip": lambda x: [n * a + b for n, (a, b) in enumerate(zip(steps(x), [x, -x, x], strict=True), 1)],
    "map and filter": lambda x: list(filter(lambda y: len(split(y)), map(split, [x, -x]))),
    "itertools": lambda x: list(itertools.islice(itertools.chain(steps(x, 1), itertools.accumulate(steps(x))), 3)),
    "contextmanager": in_a_context_manager,
    "handlers": handling,
    "a step that raises": failing,
    "__next__": lambda x: (looping(Countdown(x)), next(Countdown(x))),
    "__iter__": lambda x: looping(Box(x)),
    "__init__": lambda x: (Layer(x).x, Record(x)),
    "attributes": lambda x: (Box(x).value, Box(x).described, Box(x).cached, Box(x).absent, Box(x).declined),
    "getattr": lambda x: (getattr(Box(x), "value", None), hasattr(Box(x), "value")),
    "assignments": assigning,
    "operators": lambda x: (Box(x) + 1, Box(x) + Right(), Box(x) < 9, 9 > Box(x), -Box(x), Box(x)[1:]),  # noqa: SIM300
    "truth": asking,
    "with": leaving,
}


@cases("program", PROGRAMS)
def test_both_sides_are_compiled(program):
    compiled = torchwick.compile(program)
    for call in range(4):
        x, compiles = torch.rand(4), torchwick.stats(compiled).compiles
        CAPTURED.clear()
        want = program(x)
        count = len(CAPTURED)
        CAPTURED.clear()
        assert_same(compiled(x), want)
        assert [True] * count == CAPTURED
        assert call < 3 or torchwick.stats(compiled).compiles == compiles
    stats = torchwick.stats(compiled)
    assert (stats.breaks, stats.eager_calls) == (1, 0) and stats.kernels


def test_a_long_generator_reuses_its_pieces():
    def function(x, count):
        return sum(y / (number + 1) for number, y in enumerate(split(x) for _ in range(count)))

    compiled, x = torchwick.compile(function), torch.rand(4)
    assert_same(compiled(x, 10), function(x, 10))
    compiles = torchwick.stats(compiled).compiles
    assert_same(compiled(x, 100), function(x, 100))
    assert torchwick.stats(compiled).compiles <= compiles + 1 and not torchwick.stats(compiled).eager_calls


def test_an_abandoned_generator_is_closed_on_time():
    def function(x):
        def inner():
            try:
                yield from steps(x)
            finally:
                log.append("closed")

        log = []
        for y in inner():
            log.append(y)
            break
        log.append("after")
        return log

    compiled, x = torchwick.compile(function), torch.rand(4)
    for _ in range(2):
        assert_same(compiled(x), function(x))


def test_a_generator_goes_on_outside_the_call():
    def function(x):
        running = steps(x)
        return next(running), running

    def drive(function):
        first, running = function(torch.ones(2))
        return first, type(running), list(running), outcome(next, running)

    assert_same(drive(torchwick.compile(function)), drive(function))


def test_a_failure_in_a_resumed_generator_has_eagers_effects_and_the_users_line():
    def function(x, index, log):
        def inner():
            try:
                graph_break()
                log.append("between")
                yield x[index]
            finally:
                log.append("closed")

        return list(inner())

    compiled, log = torchwick.compile(function), []
    with pytest.raises(IndexError) as caught:
        compiled(torch.zeros(2), torch.tensor([5]), log)
    assert log == ["between", "closed"]
    assert "yield x[index]" in "".join(traceback.format_exception(caught.value))


def test_a_failure_just_after_a_generator_is_let_go_of():
    compiled = torchwick.compile(lambda x, table: next(steps(x)) + table["absent"])
    with pytest.raises(KeyError):
        compiled(torch.ones(2), {})


def test_a_yield_in_a_branch_on_a_tensor():
    def function(x):
        def inner():
            if x.sum() > 0:
                yield work(x)
            yield -x

        return list(inner())

    compiled = torchwick.compile(function)
    for x in (torch.ones(2), -torch.ones(2)):
        assert_same(compiled(x), function(x))
    assert not torchwick.stats(compiled).eager_calls
