"""After a branch or a loop on a tensor, autograd and identity are those of the path taken."""

import pytest
import torch
from autograd.checks import compare, follows_eager, leaf
from oracle import cases, outcome
from torch.autograd import grad

import torchwick

SIGNS = torch.ones(()), -torch.ones(())


def accumulates(sign, x, w):
    total = torch.zeros(3)
    while sign > 0:
        total, sign = total + x * w, sign - 0.5
    return (total,)


def halves(sign, x, w):
    while sign > 0:
        x, sign = x / 2, sign - 0.5
    return (x,)


def reads_tracking(sign, x, w):
    y = x * w if sign > 0 else torch.zeros(3)
    return (x + (y * 2).requires_grad + y.is_leaf * 2,)


def returns_its_operand_too(sign, x, w):
    hidden = x + w
    return hidden, hidden if sign > 0 else hidden + 1


def chooses_without_gradients(sign, x, w):
    with torch.no_grad():
        chosen = w if sign > 0 else x * 2
    return (x * chosen + chosen.requires_grad,)


VISIBLE = {
    "without gradients": chooses_without_gradients,
    "a constant side": lambda sign, x, w: ((x * w if sign > 0 else torch.zeros(3)) + 1,),
    "the argument": lambda sign, x, w: (x if sign > 0 else x * w,),
    "a view of the argument": lambda sign, x, w: (x[:] if sign > 0 else x * w,),
    "one result twice": lambda sign, x, w: (x + w,) * 2 if sign > 0 else (x + 1, w + 1),
    "or": lambda sign, x, w: ((sign + 1) or x.sum(),),
    "cond": lambda sign, x, w: (torchwick.cond(sign > 0, lambda: x, lambda: x * w),),
    "while_loop": lambda sign, x, w: torchwick.while_loop(lambda x, n: n > 0, lambda x, n: (x * w, n - 1), (x, sign))[
        :1
    ],
    **{function.__name__: function for function in (accumulates, halves, reads_tracking, returns_its_operand_too)},
}


def slopes(result, inputs):
    return [None if slope is None else slope.contiguous() for slope in grad(result.sum(), inputs, allow_unused=True)]


def facts(results, others):
    everything = [*others, *results]
    return [
        (result.is_leaf, [(result is x, result.untyped_storage() is x.untyped_storage()) for x in everything])
        for result in results
    ]


@cases("function", VISIBLE)
def test_a_difference_that_shows_is_kept(function):
    def scenario(wrap):
        run, seen = wrap(function), []
        for sign in SIGNS * 2:
            x, w = leaf(3), leaf(3)
            results = run(sign, x, w)
            found = outcome(slopes, results[-1], (x, w))
            seen.append(([result.detach() for result in results], facts(results, (x, w)), found))
        return seen

    compare(scenario, native=False, most_compiles=2)


def skips_a_layer(sign, x, w):
    hidden = x + 1
    if sign > 0:
        hidden = hidden * w
    return (hidden,)


def keeps_a_statistic(sign, x, w):
    return (x * w, x.detach() * 2) if sign > 0 else (x + 1, x.detach() + 1)


INVISIBLE = {
    "an optional term": lambda sign, x, w: (x * 2 + (x * w if sign > 0 else torch.zeros(3)),),
    "independent results": lambda sign, x, w: (x.sin(), w.sqrt()) if sign > 0 else (x.cos(), w.log()),
    **{function.__name__: function for function in (skips_a_layer, keeps_a_statistic)},
}


@cases("function", INVISIBLE)
def test_any_other_branch_stays_one_graph(function):
    def scenario(wrap):
        run, seen = wrap(function), []
        for sign in SIGNS:
            x, w = leaf(3), torch.zeros(3, requires_grad=True)
            results = run(sign, x, w)
            results[0].add_(1)
            seen.append((results, slopes(results[0], (x, w))))
        return seen

    compare(scenario, most_compiles=1)


@follows_eager()
def test_a_result_that_may_be_what_another_was_made_from(wrap):
    @wrap
    def run(sign, x):
        hidden = x.sin()
        return hidden if sign > 0 else hidden + 1, hidden.exp()

    pairs = [run(sign, leaf(3)) for sign in SIGNS]
    return [grad((chosen * other).sum(), chosen) for chosen, other in pairs]


@follows_eager()
def test_a_hook_behind_the_other_side_is_not_called(wrap):
    run, x, w, seen = wrap(lambda sign, x, w: x * (w * 2) if sign > 0 else x + 1), leaf(3), leaf(3), []
    w.register_hook(lambda gradient: seen.append(gradient * 1))
    for sign in SIGNS:
        run(sign, x, w).sum().backward()
    return seen


def avoids_infinity(sign, x):
    root = x.sqrt()
    return ((root * 2 if sign > 0 else x * 3) + x).sum()


def writes_through_a_result(sign, x):
    hidden = x + 1
    chosen = hidden if sign > 0 else hidden + 1
    chosen.mul_(3)
    return (hidden + chosen).sum()


def may_be_constant(sign, x):
    return (x * 2).sum() if sign > 0 else torch.zeros(())


def differentiates_twice(sign, x):
    return grad(((x + 1).tanh() if sign > 0 else x.exp()).sum(), x, create_graph=True)[0].sum()


@pytest.mark.parametrize("function", [avoids_infinity, writes_through_a_result, may_be_constant, differentiates_twice])
def test_a_backward_pass_inside(function):
    def scenario(wrap):
        run, seen = wrap(lambda sign, x: function(sign, x).backward()), []
        for sign in SIGNS:
            x = torch.tensor([0.0, 1.0], requires_grad=True)
            seen.append((outcome(run, sign, x), x.grad))
        return seen

    compare(scenario, native=False, fullgraph=function is not may_be_constant)


@follows_eager(native=False)
def test_a_write_to_one_of_two_results_that_may_be_the_same(wrap):
    @wrap
    def run(sign, x):
        first, second = (x * 2,) * 2 if sign > 0 else (x + 1, x + 2)
        first.add_(1)
        return second + 1

    return [run(sign, torch.ones(2)) for sign in SIGNS]


@cases("function", {name: VISIBLE[name] for name in ("a constant side", "the argument", "halves")})
def test_export_keeps_the_branch(function):
    x, w = leaf(3), leaf(3)
    program = torchwick.export(function, (SIGNS[0], x, w))
    for sign in SIGNS:
        (got,), (want,) = program(sign, x, w), function(sign, x, w)
        assert (got.tolist(), got.requires_grad, got is x) == (
            pytest.approx(want.tolist()),
            want.requires_grad,
            want is x,
        )


@follows_eager()
def test_the_other_sides_operand_is_not_used_up(wrap):
    @wrap
    def run(sign, x):
        hidden = x.sin()
        return hidden, (hidden * x if sign > 0 else x.cos()).sum()

    x = leaf(3)
    hidden, loss = run(SIGNS[1], x)
    loss.backward(), hidden.sum().backward()
    return x.grad
