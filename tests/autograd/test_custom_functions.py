"""A custom backward sees its own pass: the grad mode, and the tensors and Python values as they are by then."""

import types

import pytest
import torch
from autograd.checks import compare, follows_eager, leaf, on_both_backends
from oracle import outcome
from torch.autograd import Function, grad
from torch.autograd.function import once_differentiable

import torchwick


class Scale(Function):
    """Its backward calls whatever it is given."""

    @staticmethod
    def forward(ctx, x, holder, read):
        ctx.holder, ctx.read = holder, read
        return x * 1

    @staticmethod
    def backward(ctx, arrived):
        return arrived * ctx.read(ctx.holder), None, None


HOLDERS = {
    "tensor": (lambda: torch.ones(()), lambda held: held, lambda held: held.add_(1)),
    "tensor's data": (lambda: torch.ones(()), lambda held: held, lambda held: setattr(held, "data", held + 1)),
    "dict": (lambda: {"k": 1.0}, lambda held: held["k"], lambda held: held.update(k=held["k"] + 1)),
    "list": (lambda: [1.0], lambda held: held[-1], lambda held: held.append(held[-1] + 1)),
    "object": (lambda: types.SimpleNamespace(k=1), lambda held: held.k, lambda held: setattr(held, "k", held.k + 1)),
    "module": (
        lambda: torch.nn.BatchNorm1d(1),
        lambda held: held.running_var,
        lambda held: setattr(held, "running_var", held.running_var + 1),
    ),
}


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("kind", HOLDERS)
def test_state_on_the_context_is_read_late(kind, inside):
    make, read, change = HOLDERS[kind]

    def scenario(wrap):
        holder, x = make(), leaf(3)

        def step(x):
            loss = Scale.apply(x.sin(), holder, read).sum()
            change(holder)
            return grad(loss, x)

        run, seen = wrap(step if inside else lambda x: Scale.apply(x.sin(), holder, read)), []
        for changes in (True, False, True):
            result = run(x)
            if changes and not inside:
                change(holder)
            seen.append(result if inside else grad(result.sum(), x))
        return seen

    compare(scenario, fullgraph=kind != "tensor's data")


@on_both_backends()
def test_a_class_attribute_is_read_late(wrap):
    class Reverse(Function):
        strength = 1.0

        @staticmethod
        def forward(ctx, x):
            return x.view_as(x)

        @staticmethod
        def backward(ctx, arrived):
            return -Reverse.strength * arrived

    @wrap
    def run(x, strength):
        Reverse.strength = strength
        return Reverse.apply(x.sin()) + 1

    x = leaf(3)
    results = [run(x, strength) for strength in (2.0, 3.0, 4.0)]
    return [grad(result.sum(), x) for result in results]


def test_unchanged_state_leaves_the_backward_native():
    holder, x = types.SimpleNamespace(k=1.5), leaf(3)
    run = torchwick.compile(lambda x, read: Scale.apply(x + 1, holder, read), fullgraph=True)
    for holder.k in (1.5, 2.5, 3.5):
        given = x * 1
        result = run(given, HOLDERS["object"][1])
        given.detach().zero_()  # which a pass on PyTorch's kernels would refuse
        assert grad(result.sum(), x)[0].tolist() == [holder.k] * 3


def square(slope):
    class Square(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.shape = x.shape
            return x * x

        backward = staticmethod(slope)

    return Square


def by_mode(ctx, arrived):
    (x,) = ctx.saved_tensors
    return (arrived * 2 * (x if torch.is_grad_enabled() else x.detach() * 5)).view(ctx.shape)


def partly_constant(ctx, arrived):
    with torch.no_grad():
        factor = ctx.saved_tensors[0] * 2
    return arrived * factor * ctx.saved_tensors[0]


@once_differentiable
def only_once(ctx, arrived):
    return arrived * 2 * ctx.saved_tensors[0]


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("slope", [by_mode, partly_constant, only_once])
def test_create_graph(slope, inside):
    function = square(slope)

    def scenario(wrap):
        forward = (lambda x: function.apply(x).sin()) if inside else wrap(lambda x: function.apply(x).sin())

        def first(x):
            return grad(forward(x).sum(), x, create_graph=True)[0]

        run = wrap(first) if inside else first
        xs = [leaf(size) for size in (2, 3)]
        return [(grad(forward(x).sum(), x), outcome((run(x) + x).sum().backward), x.grad) for x in xs]

    compare(scenario, native=False, fullgraph=slope is not only_once)


@follows_eager(native=False)
def test_a_custom_function_on_what_a_loop_carries(wrap):
    function = square(by_mode)

    @wrap
    def run(x, weight, passes):
        total = x + 1
        while passes > 0:
            total, passes = function.apply(total.tanh()) * weight, passes - 1
        return total * weight

    weight = leaf(3)
    return [grad(run(torch.randn(3), weight, torch.tensor(passes)).sum(), weight) for passes in (0, 1, 3)]


@follows_eager()
def test_a_function_that_saves_nothing_can_be_passed_twice(wrap):
    class Negate(Function):
        forward = staticmethod(lambda ctx, x: x + 1)
        backward = staticmethod(lambda ctx, arrived: -arrived)

    x = leaf(3)
    loss = wrap(lambda x: Negate.apply(x).sum())(x)
    loss.backward(), loss.backward()
    return x.grad


@on_both_backends()
def test_a_result_on_the_context(wrap):
    class Exponential(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.result = x.exp()
            return ctx.result

        backward = staticmethod(lambda ctx, arrived: arrived * ctx.result)

    run, x = wrap(lambda x: Exponential.apply(x)), leaf(3)
    (slope,) = grad(run(x).sum(), x, create_graph=True)
    return grad(slope.sum(), x), grad(run(x).mul_(2).sum(), x)


@follows_eager()
def test_a_tensor_on_the_context_that_each_call_writes_to(wrap):
    holder, x = torch.ones(()), leaf(3)
    run = wrap(lambda x: Scale.apply(x, holder.add_(1), HOLDERS["tensor"][1]).sum())
    return [grad(loss, x) for loss in (run(x), run(x))]


@follows_eager(fullgraph=False)
def test_a_context_that_is_kept_elsewhere(wrap):
    contexts = []

    class Listed(Function):
        @staticmethod
        def forward(ctx, x):
            contexts.append(ctx)
            ctx.factor = 1
            return x + 1

        backward = staticmethod(lambda ctx, arrived: arrived * ctx.factor)

    x = leaf(3)
    loss = wrap(lambda x: Listed.apply(x.sin()).sum())(x)
    contexts[0].factor = 3
    return grad(loss, x)


def test_an_object_on_the_context_that_the_call_goes_on_to_change():
    def function(x):
        holder = {"k": 1.0}
        result = Scale.apply(x, holder, HOLDERS["dict"][1])
        holder["k"] = 5.0
        return result

    x = leaf(3)
    with pytest.warns(torchwick.TraceWarning):
        assert grad(torchwick.compile(function)(x).sum(), x)[0].tolist() == [5.0] * 3
