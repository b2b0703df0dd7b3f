"""A plain branch or loop on a tensor stays in one native graph.

PYTEST_DONT_REWRITE, since a rewritten `assert` is not a plain one.
"""

import pytest
import torch
from oracle import assert_compiled, assert_same, outcome

import torchwick


def chain(x):
    if x.sum() > 1:
        y = x * 2
    elif x.sum() > 0 and x[0] > 0.3:
        y = x.sin()
    else:
        y = -x
    return y + 1


def early_return(x):
    if not (x > 0).all():
        return {"y": x.abs(), "tag": "same"}
    x = x.log()
    return {"y": x + 1, "tag": "same"}


def expressions(x):
    return (x.exp() if x[0] > 0 else x.cos()) * 2, (x[0] > 0) and (x[1] > 0.5), (x[0] > 0) or (x[1] > 0.5)


def in_a_callee_and_a_for(x):
    for scale in (1, 2):
        if x.max() > scale:
            continue
        x = chain(x) * scale
    return x


def numbers(x):
    scale, count = (0.5, 1) if x.sum() > 0 else (2.0, 7)
    return x * scale + count, count


def counted_loop(x):
    steps = 0
    while x.abs().max() < 20:
        x = x * 2 if x[0] > 0 else x * 3
        steps += 1
    return x * steps, steps


def limited_loop(x):
    steps = 0
    while x.abs().max() < 20 and steps < 4:
        x, steps = x * 2, steps + 1
    return x, steps


def limit_first(x):
    steps = 0
    while steps < 4 and x.abs().max() < 20:
        x, steps = x * 2 if steps % 2 == 0 else x * 3, steps + 1
    return x + 1, steps


def leaves_a_for(x):
    for step in range(5):  # noqa: B007
        x = x * 2
        if x.sum() > 5:
            break
    return x, step


def leaves_a_for_with_an_else(x):
    for step in range(9, 0, -2):
        if x.sum() > 20:
            x = -x
            break
        x = x + step / 4
    else:
        x = x.sin()
    return x + 1


def returns_from_a_for(x):
    for _ in range(1000):
        x = x * 1.5
        if x.sum() > 9:
            return x - 1
    return x.sign()


def sizes_from_data(x):
    kept = x[x.abs() > 0.01]
    return kept * 2, x[: int(x.abs().argmax()) + 2] + x.max().item(), torch.nonzero(x + 5).sum()


TWO_WAYS_OUT = limited_loop, limit_first, leaves_a_for, leaves_a_for_with_an_else, returns_from_a_for
INPUTS = [torch.tensor(values) for values in ([0.9, 0.8, 2.0], [0.4, 0.1, 0.1], [-1.0, -2.0, 0.5], [30.0, 0.2, 0.1])]


@pytest.mark.parametrize(
    "program", [chain, early_return, expressions, in_a_callee_and_a_for, numbers, counted_loop, *TWO_WAYS_OUT]
)
def test_one_graph_takes_every_path(program):
    compiled = torchwick.compile(program, fullgraph=True)
    for x in INPUTS:
        assert_same(compiled(x), program(x))
    assert_compiled(compiled, compiles=1, native=True)


@pytest.mark.parametrize(
    "program", [chain, in_a_callee_and_a_for, leaves_a_for_with_an_else, lambda x: counted_loop(x)[0]]
)
def test_gradients(program):
    compiled = torchwick.compile(program, fullgraph=True)
    for x in (x.clone().requires_grad_() for x in INPUTS):
        seed = torch.rand_like(program(x))
        assert_same(torch.autograd.grad(compiled(x), x, seed), torch.autograd.grad(program(x), x, seed))


def test_sizes_from_data_stay_in_the_graph():
    compiled = torchwick.compile(sizes_from_data, fullgraph=True)
    for x in [*INPUTS, torch.zeros(3), torch.tensor([0.0, 0.0, 1.0])]:
        assert_same(compiled(x), sizes_from_data(x))
    assert_compiled(compiled)


def test_an_assert_becomes_a_check():
    def function(x):
        assert (x > 0).all(), "negative"
        if x.max() > 9:
            raise OverflowError
        return x + 1

    compiled = torchwick.compile(function, fullgraph=True)
    for x in INPUTS:
        assert_same(outcome(compiled, x), outcome(function, x))
    assert_compiled(compiled, compiles=1, native=True)


def other_shapes(x):
    return x[:1] if x.sum() > 0 else x


def other_objects(x):
    first, second = [x], [-x]
    chosen = first if x.sum() > 0 else second
    chosen.append(1)
    return first, second


def leaves_a_for_over_a_tuple(x):
    for scale in (2, 3, 4):
        x = x * scale
        if x.sum() > 5:
            break
    return x, scale


def leaves_a_shared_range(x):
    steps = iter(range(5))
    for _ in steps:
        x = x * 2
        if x.sum() > 5:
            break
    return x, list(steps)


@pytest.mark.parametrize("program", [other_shapes, other_objects, leaves_a_for_over_a_tuple, leaves_a_shared_range])
def test_any_other_branch_is_a_break(program):
    compiled = torchwick.compile(program)
    for x in INPUTS:
        assert_same(compiled(x), program(x))
    assert torchwick.stats(compiled).breaks and not torchwick.stats(compiled).eager_calls


def test_a_branchs_result_may_be_the_very_object_that_went_in():
    def function(x):
        y = z = x if x.sum() > 0 else -x
        first, second = (x * 2,) * 2 if x[0] > 0 else (x + 1, x + 2)
        return y is x, y is z, first is second

    compiled = torchwick.compile(function)
    assert [compiled(x) for x in INPUTS] == [function(x) for x in INPUTS]


def test_a_truth_that_python_reads_is_checked_in_the_graph():
    def function(x):
        is_positive = (x > 0).all().item()
        return x[:1] + 1 if is_positive else x * 2, is_positive, not x[0] > 0.5

    compiled = torchwick.compile(function, fullgraph=True)
    for x in INPUTS * 2:
        assert_same(compiled(x), function(x))
    assert_compiled(compiled, compiles=3, native=True)


def test_a_loop_writes_through_a_name_that_it_moves():
    def function(x, kept):
        z, left = x + 1, x.max()
        while left > 0:
            left = left - 1
            z += x
            z = kept
        return kept

    x = torch.tensor([4.0, 1.0])
    assert_same(torchwick.compile(function)(x, torch.zeros(2)), function(x, torch.zeros(2)))
