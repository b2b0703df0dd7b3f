"""Parts of the standard library that lean on native code, and still need no break."""

import collections
import functools
import operator

import torch
from oracle import assert_same, check, scenario

import torchwick

SCALED_SUM = operator.methodcaller("add", torch.ones(2), alpha=2)


def test_counter():
    def function(x):
        counts = collections.Counter("abca")
        counts.update(["b", "b"])
        counts["z"] += 1
        others = counts - collections.Counter(a=1), collections.Counter({"a": 1})
        return x * counts["a"], counts, counts.most_common(2), counts.total(), sorted(counts.elements()), others

    check(function, torch.ones(2))


def test_methodcaller():
    check(lambda x: (operator.methodcaller("sum", 0, keepdim=True)(x), SCALED_SUM(x)), torch.ones(2))


def test_getters_and_callers_cross_a_break():
    def function(x):
        first, add = operator.itemgetter(0), operator.methodcaller("add", x * 2, alpha=3)
        torchwick.graph_break()
        return add(first(x))

    compiled = torchwick.compile(function)
    assert_same(compiled(torch.ones(2)), function(torch.ones(2)))
    assert not torchwick.stats(compiled).eager_calls


@scenario(compiles=2)
def test_singledispatch_notices_a_new_registration(wrap):
    @functools.singledispatch
    def shifted(value):
        return value + 1

    run, x = wrap(lambda x: shifted(x) * shifted(2)), torch.ones(2)
    seen = [run(x), run(x)]
    shifted.register(torch.Tensor, lambda value: value - 3)
    return [*seen, run(x)]
