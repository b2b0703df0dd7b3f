"""The iterators of `itertools` and the builtins, whole and across a break."""

import copy
import itertools
import operator

import pytest
import torch
from oracle import assert_same, cases, check

import torchwick


def source(log, count=6):
    for number in range(count):
        log.append(number)
        yield number


def is_small(number):
    return number % 4 < 2


MAKERS = {
    "accumulate": lambda log: itertools.accumulate(source(log)),
    "accumulate from": lambda log: itertools.accumulate(source(log), operator.sub, initial=5),
    "chain": lambda log: itertools.chain("ab", (), source(log)),
    "chain of a number": lambda log: itertools.chain("ab", 1, "cd"),
    "from_iterable": lambda log: itertools.chain.from_iterable(range(n) for n in source(log)),
    "combinations": lambda log: itertools.combinations(source(log), r=2),
    "with replacement": lambda log: itertools.combinations_with_replacement("abc", 2),
    "compress": lambda log: itertools.compress(source(log), [1, 0, 1, 1]),
    "count": lambda log: itertools.count(0.1, step=0.2),
    "cycle": lambda log: itertools.cycle(source(log, 3)),
    "cycle of nothing": lambda log: itertools.cycle([]),
    "dropwhile": lambda log: itertools.dropwhile(is_small, source(log)),
    "enumerate": lambda log: enumerate(source(log), start=2),
    "filter": lambda log: filter(None, source(log)),
    "filterfalse": lambda log: itertools.filterfalse(is_small, source(log)),
    "groupby": lambda log: ((key, list(group)) for key, group in itertools.groupby(source(log), is_small)),
    "stale groups": lambda log: (list(group) for _, group in list(itertools.groupby("aabcc"))),
    "islice": lambda log: itertools.islice(source(log), 3),
    "islice with steps": lambda log: itertools.islice(source(log, 9), 1, 7, 4),
    "islice of nothing": lambda log: itertools.islice(source(log), 4, 2),
    "map that fails once": lambda log: map(lambda a, b: b // (a - 2), source(log), range(10, 20)),
    "pairwise": lambda log: itertools.pairwise(source(log)),
    "permutations": lambda log: itertools.permutations("abc"),
    "product": lambda log: itertools.product(source(log, 2), repeat=3),
    "repeat": lambda log: itertools.repeat("a", times=4),
    "starmap": lambda log: map(pow, source(log), source(log)),
    "takewhile": lambda log: itertools.takewhile(is_small, source(log)),
    "tee": lambda log: itertools.chain(*itertools.tee(source(log, 3))),
    "copy of a tee": lambda log: copy.copy(itertools.tee(source(log, 3))[0]),
    "zip of a shorter": lambda log: zip(source(log), "ab", strict=True),
    "zip of a longer": lambda log: zip(source(log, 2), "ab", "abc", strict=True),
    "zip_longest": lambda log: itertools.zip_longest("ab", source(log, 4), fillvalue="-"),
}


def take(iterator, count, log):
    for _ in range(count):
        try:
            log.append(next(iterator))
        except (StopIteration, TypeError, ValueError, ZeroDivisionError) as error:
            log.append(type(error))


@cases("make", MAKERS)
@pytest.mark.parametrize("breaks", [0, 1])
def test_items_and_laziness(make, breaks):
    def function(x):
        log = []
        iterator = make(log)
        log.append(type(iterator))
        take(iterator, 2, log)
        if breaks:
            torchwick.graph_break()
        take(iterator, 6, log)
        return x + 1, log

    compiled = torchwick.compile(function, backend="eager")
    for _ in range(2):
        assert_same(compiled(torch.ones(2)), function(torch.ones(2)))
    stats = torchwick.stats(compiled)
    assert (stats.breaks, stats.eager_calls) == (breaks, 0)


@cases("make", MAKERS)
def test_a_returned_iterator_goes_on(make):
    def function(log):
        iterator = make(log)
        take(iterator, 1, log)
        return iterator

    def drive(function):
        log = []
        take(function(log), 7, log)
        return log

    assert drive(torchwick.compile(function, fullgraph=True)) == drive(function)


@pytest.mark.parametrize(("kind", "method"), [(list, "extend"), (list, "__iadd__"), (set, "update"), (dict, "update")])
def test_a_container_keeps_what_it_got_before_the_iterator_raised(kind, method):
    def fill(x):
        def pairs():
            yield 1, len(container)
            yield 2, len(container)
            raise ValueError

        container = kind()
        try:
            getattr(container, method)(pairs())
        except ValueError:
            x = x + 1
        return x, container

    check(fill, torch.ones(2))
