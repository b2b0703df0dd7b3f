"""Autograd as users know it, through and inside compiled code."""

import gc
import weakref

import pytest
import torch
from autograd.checks import compare, error_from, follows_eager, gradients, leaf, on_both_backends
from oracle import assert_same
from torch import nn
from torch.autograd import Function, grad
from torch.utils.checkpoint import checkpoint

import torchwick

# Custom functions. Each backward differs from its forward's true derivative, so that ignoring it would show.


class Pair(Function):
    @staticmethod
    def forward(ctx, x, y, factor):
        ctx.save_for_backward(x, y)
        ctx.factor = factor
        return x * y, x + y

    @staticmethod
    def backward(ctx, product, total):
        x, y = ctx.saved_tensors
        return product * y * ctx.factor + total, product * x - total if ctx.needs_input_grad[1] else None, None


class Exponential(Function):
    @staticmethod
    def forward(x):
        return x.exp(), x > 0, x.floor()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output[0], output[1])
        ctx.mark_non_differentiable(output[2])

    @staticmethod
    def backward(ctx, arrived, *unused):
        result, positive = ctx.saved_tensors
        return arrived * result * (positive + 2)


class Reverse(Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, arrived):
        return -arrived


@on_both_backends()
def test_function_with_several_outputs(wrap):
    run, x, y = wrap(lambda x, y: Pair.apply(x.sin(), y, 3)), leaf(4), leaf(4)
    product, total = run(x, y)
    return (
        grad(product.sum(), (x, y), retain_graph=True),
        grad((product * total).sum(), (x, y)),
        grad(run(x, y.detach())[1].sum(), x),
    )


@on_both_backends()
def test_function_that_saves_its_outputs_twice_differentiated(wrap):
    x = leaf(5)
    results = wrap(lambda x: Exponential.apply(x * 2))(x)
    (slope,) = grad(results[0].square().sum(), x, create_graph=True)
    return results, slope, grad(slope.sum(), x)


@on_both_backends()
def test_function_in_a_backward_inside(wrap):
    @wrap
    def run(x, y):
        (Pair.apply(Reverse.apply(x), y, 2)[0] * Exponential.apply(y)[0]).sum().backward()

    x, y = leaf(3), leaf(3)
    run(x, y), run(x, y)
    return x.grad, y.grad


@follows_eager(fullgraph=False)
def test_function_whose_backward_has_side_effects(wrap):
    seen = []

    class Noting(Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, arrived):
            seen.append(arrived.clone())
            return arrived

    run, x = wrap(lambda x: Noting.apply(x.sin()).cos()), leaf(3)
    for _ in range(2):
        y = run(x)
        seen.append(len(seen))
        y.sum().backward()
    return seen, x.grad


@follows_eager(fullgraph=False)
def test_function_that_writes_in_place(wrap):
    class Doubling(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            return x.mul_(2)

        @staticmethod
        def backward(ctx, arrived):
            return arrived * 3

    x = leaf(3)
    return grad(wrap(lambda x: Doubling.apply(x.sin()).cos())(x).sum(), x)


# Hooks


@follows_eager()
def test_hooks_on_results_and_inputs(wrap):
    def both(x):
        hidden = x.sin()
        return hidden, hidden.exp()

    x, seen = leaf(3), []
    x.register_hook(lambda gradient: seen.append(gradient.clone()))
    hidden, last = wrap(both)(x)
    hidden.register_hook(lambda gradient: gradient * 2)
    hidden.retain_grad(), last.retain_grad()
    last.square().sum().backward()
    return seen, hidden.grad, last.grad, x.grad


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("hooks, retains", [(True, False), (False, True), (True, True)])
def test_hooks_on_intermediates(inside, hooks, retains):
    def scenario(wrap):
        seen, x = [], leaf(3)

        @wrap
        def run(x):
            hidden = x.sin()
            if retains:
                hidden.retain_grad()
            if hooks:
                hidden.register_hook(lambda gradient: seen.append(gradient * 1))
                hidden.register_hook(lambda gradient: gradient * 2)
            loss = hidden.exp().sum()
            if inside:
                loss.backward()
            return hidden, loss

        for _ in range(2):
            hidden, loss = run(x)
            if not inside:
                loss.backward()
            seen.append(hidden.grad if retains else None)
        return seen, x.grad

    compare(scenario)


@follows_eager(fullgraph=False)
def test_a_hook_that_is_removed(wrap):
    @wrap
    def run(x):
        hidden = x.sin()
        handle, loss = hidden.register_hook(lambda gradient: gradient * 2), hidden.exp().sum()
        (slope,) = grad(loss, hidden, retain_graph=True)
        handle.remove()
        loss.backward()
        return slope

    x = leaf(3)
    return run(x), x.grad


@follows_eager(native=False)
def test_saved_tensors_that_come_back_in_another_layout(wrap):
    x = leaf(3, 4)
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.t().contiguous(), torch.t):
        result = wrap(lambda x: x.sin() * x)(x)
    return grad(result.sum(), x)[0].contiguous()


@follows_eager()
def test_hooks_on_parameters_with_a_backward_inside(wrap):
    weight, seen = leaf(3), []
    weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    weight.register_post_accumulate_grad_hook(lambda tensor: seen.append(tensor.grad.clone()))
    run = wrap(lambda x: (weight * x).sum().backward())
    run(torch.randn(3)), run(torch.randn(3))
    return seen


@follows_eager(fullgraph=False)
def test_backward_hooks_of_a_module(wrap):
    net, seen = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1)), []
    net[1].register_full_backward_hook(lambda module, inputs, outputs: seen.append((inputs, outputs)))
    run = wrap(net)
    for _ in range(2):
        run(torch.randn(2, 3)).sum().backward()
    return seen, gradients(net)


# The graph's lifetime


@on_both_backends()
def test_retain_graph_and_the_error_without_it(wrap):
    x = leaf(3)
    loss = wrap(lambda x: x.exp().sin().sum())(x)
    loss.backward(retain_graph=True)
    loss.backward()
    return x.grad, error_from(loss.backward)


@on_both_backends()
def test_a_second_backward_after_one_inside(wrap):
    @wrap
    def run(x, retain):
        loss = x.exp().sum()
        loss.backward(retain_graph=retain)
        return loss

    x = leaf(3)
    return error_from(run(x, False).backward), error_from(run(x, True).backward), x.grad


@follows_eager(native=False)
def test_a_new_leaf_as_a_result(wrap):
    @wrap
    def run(x):
        made = torch.ones(4, requires_grad=True)
        return made, made * x

    made, product = run(torch.randn(4))
    product.sum().backward()
    return made.is_leaf, made.grad


@follows_eager()
def test_independent_outputs_one_by_one(wrap):
    x, y = leaf(3), leaf(3)
    first, second = wrap(lambda x, y: (x.exp().sum(), y.tanh().sum()))(x, y)
    first.backward()
    untouched = y.grad
    second.backward()
    return untouched, x.grad, y.grad


@follows_eager()
def test_gradient_of_one_output_by_another(wrap):
    @wrap
    def run(x):
        hidden = x.tanh()
        return hidden, (hidden * hidden * x).sum()

    x = leaf(3)
    hidden, loss = run(x)
    return grad(loss, (hidden, x))


@follows_eager()
def test_equal_gradients_do_not_share_memory(wrap):
    leaves, seed = [leaf(4), leaf(4), leaf(2, 2)], torch.ones(4)
    wrap(lambda a, b, c: a + b + c.view(4))(*leaves).backward(seed)
    leaves[0].grad.mul_(2)
    return [each.grad for each in leaves], seed


@follows_eager()
def test_aliased_outputs_changed_in_place(wrap):
    @wrap
    def run(x):
        whole = x * 2
        return whole, whole[1:], whole.t()

    x = leaf(3, 2)
    whole, rows, flipped = run(x)
    rows.mul_(3)
    flipped[0].add_(x[:, 1])
    return whole, grad(whole.square().sum(), x)


@follows_eager()
def test_an_alias_of_an_input_changed_in_place(wrap):
    x = leaf(4)
    given = x * 1
    part, other = wrap(lambda x: (x[1:3], x + 1))(given)
    part.mul_(5)
    return given, grad((given * other).sum(), x)


@pytest.mark.parametrize("changed", ["input", "result"])
@pytest.mark.parametrize(
    "function", [torch.exp, torch.sin, lambda x: x * 2 + 1, lambda x: (x + 1).sin() * 2, lambda x: x.relu().t()]
)
def test_a_write_is_an_error_only_if_eager_saved_the_tensor(function, changed):
    def scenario(wrap):
        x = leaf(3, 2)
        given = x * 1
        result = wrap(function)(given)
        (given if changed == "input" else result).mul_(2)
        return error_from(result.sum().backward), x.grad

    compare(scenario)


@follows_eager()
def test_a_weight_changed_between_the_passes(wrap):
    layer = nn.Linear(3, 3)
    loss = wrap(layer)(leaf(2, 3)).sum()
    with torch.no_grad():
        layer.weight.add_(1)
    return error_from(loss.backward)


@follows_eager(fullgraph=False)
def test_an_argument_with_a_history_changed_inside(wrap):
    x = leaf(3)
    given = x * 2
    result = wrap(lambda x: x.mul_(3).sin())(given)
    return grad((given + result).sum(), x)


@pytest.mark.parametrize("ending", ["backward", "dropped", "twice", "inside"])
def test_nothing_keeps_activations_alive(ending):
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Dropout(0.5), nn.Linear(4, 4), nn.Sigmoid())

    def step(x):
        result = net(x)
        result.sum().backward()
        return result

    run = torchwick.compile(step if ending == "inside" else net, fullgraph=True)
    for _ in range(3):  # the first calls compile, which may leave garbage
        gc.collect(0)
        gc.disable()
        try:
            x = torch.randn(2, 4)
            result = run(x)
            watched = [weakref.ref(tensor.untyped_storage()) for tensor in (x, result)]
            if ending == "twice":
                grad(result.sum(), net[0].weight, create_graph=True)[0].sum().backward()
            if ending == "backward":
                result.sum().backward()
                del x
                alive = watched[0]() is not None
            else:
                del result, x
                alive = any(storage() is not None for storage in watched)
        finally:
            gc.enable()
    assert not alive


# Double backward


def penalty(net, x):
    (slope,) = grad(net(x).square().sum(), x, create_graph=True)
    return slope.square().sum()


class Branching(nn.Linear):
    def forward(self, x):
        return torchwick.cond(x.sum() > 0, lambda x: (x @ self.weight).sin(), lambda x: (x * self.bias).tanh(), (x,))


_TWICE = {
    "dropout": lambda: nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.Tanh()),
    "batch norm": lambda: nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh()),
    "layer norm": lambda: nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.GELU()),
    "cond": lambda: nn.Sequential(Branching(4, 4)),
}


@pytest.mark.parametrize("backend", ["native", "eager"])
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("kind", _TWICE)
def test_double_backward(kind, inside, backend):
    def scenario(wrap):
        net, x = _TWICE[kind]().double(), torch.randn(6, 4).double().requires_grad_()
        loss = wrap(penalty)(net, x) if inside else penalty(wrap(net), x)
        loss.backward()
        return loss, x.grad, gradients(net), dict(net.state_dict()), torch.rand(1)

    compare(scenario, backend=backend, native=False)


def test_gradcheck():
    run = torchwick.compile(lambda x, y: (x @ y).tanh() * x, fullgraph=True)
    args = [torch.randn(2, 2, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    assert torch.autograd.gradcheck(run, args, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(run, args, check_batched_grad=True)


@on_both_backends()
def test_a_gradient_penalty_in_one_graph(wrap):
    net = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3), nn.Tanh())
    wrap(lambda x: penalty(net, x.detach().requires_grad_()).backward())(torch.randn(3, 4))
    return gradients(net)


# Modes, and kinds of parameter


@follows_eager()
def test_inner_no_grad_and_enable_grad(wrap):
    @wrap
    def run(x):
        with torch.no_grad():
            scale = x.norm()
            with torch.enable_grad():
                tracked = x.sin()
        return x / scale + tracked, scale

    x = leaf(4)
    y, scale = run(x)
    return scale, grad(y.sum(), x)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("place", ["inside", "around", "whole step"])
def test_checkpoint(place, reentrant):
    def scenario(wrap):
        net, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.GELU(), nn.Linear(4, 4)), leaf(3, 4)

        def loss_of(net, x):
            return checkpoint(net, x.sin(), use_reentrant=reentrant).square().sum()

        if place == "whole step":
            wrap(lambda x: loss_of(net, x).backward())(x)
        else:
            (wrap(loss_of)(net, x) if place == "inside" else loss_of(wrap(net), x)).backward()
        return gradients(net), x.grad, torch.rand(1)

    compare(scenario)


@on_both_backends()
def test_checkpoints_around_one_function_at_two_sizes(wrap):
    run, xs = wrap(lambda x: (x.sin() * x.sum(0)).exp()), [leaf(2, 3), leaf(4, 3)]
    return grad(sum(checkpoint(run, x, use_reentrant=False).sum() for x in xs), xs)


@follows_eager(fullgraph=False, native=False)
def test_a_checkpoint_updates_statistics_twice(wrap):
    norm = nn.BatchNorm1d(3)
    wrap(lambda x: checkpoint(norm, x * 2, use_reentrant=False).sin())(leaf(4, 3)).sum().backward()
    return dict(norm.state_dict()), gradients(norm)


@pytest.mark.parametrize("place", ["around", "inside", "whole step"])
def test_autocast(place):
    def scenario(wrap):
        net, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2)), torch.randn(3, 4)

        def loss_of(net):
            with torch.autocast("cpu"):
                return (net(x) + net(x * 2)).float().sum()

        if place == "whole step":
            wrap(lambda: loss_of(net).backward())()
        else:
            (wrap(loss_of)(net) if place == "inside" else loss_of(wrap(net))).backward()
        return gradients(net)

    compare(scenario, native=False, rtol=1.6e-2, atol=1e-2)  # the gradients pass through bfloat16


class Mixed(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        self.table = nn.Embedding(5, 4, sparse=sparse)
        self.frozen, self.unused, self.head = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4), nn.Linear(4, 5)
        if not sparse:
            self.head.weight = self.table.weight

    def forward(self, tokens):
        self.unused(self.table(tokens))
        return self.head(self.frozen(self.table(tokens)).tanh()).square().mean()


@pytest.mark.parametrize("inside", [False, True])
def test_frozen_tied_and_unused_parameters(inside):
    def scenario(wrap):
        net, tokens = Mixed(), torch.tensor([1, 3, 1])
        wrap(lambda: net(tokens).backward())() if inside else wrap(net)(tokens).backward()
        return gradients(net)

    compare(scenario)


@pytest.mark.parametrize("inside", [False, True])
def test_sparse_embeddings(inside):
    def scenario(wrap):
        net, tokens = Mixed(sparse=True), torch.tensor([1, 3, 1])
        run = wrap(lambda: net(tokens).backward()) if inside else wrap(net)
        for _ in range(2):
            run() if inside else run(tokens).backward()
        return net.table.weight.grad.is_sparse, net.table.weight.grad.to_dense(), net.head.weight.grad

    compare(scenario, native=False, fullgraph=not inside)


@pytest.mark.parametrize("inside", [False, True])
def test_an_lstm(inside):
    def scenario(wrap):
        net, x = nn.LSTM(3, 3), torch.randn(4, 2, 3)
        wrap(lambda: net(x)[0].sum().backward())() if inside else wrap(net)(x)[0].sum().backward()
        return gradients(net)

    compare(scenario, native=False)


# Control flow and sizes


def by_cond(x, a, b):
    return torchwick.cond(x.sum() > 0, lambda: (x * a).sin(), lambda: (x * b).cos())


def by_if(x, a, b):
    if x.sum() > 0:
        return (x * a).sin()
    return (x * b).cos()


def by_while_loop(x, a, b):
    return torchwick.while_loop(lambda y: y.abs().sum() < 20, lambda y: (y * 2 + a.abs() * y,), (x * b,))[0]


def by_while(x, a, b):
    y = x * b
    while y.abs().sum() < 20:
        y = y * 2 + a.abs() * y
    return y


def by_scan(x, a, b):
    last, each = torchwick.scan(lambda carry, item: ((carry * a + item).tanh(), carry * item), b, x)
    return last + each.sum(0)


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("function", [by_cond, by_if, by_while_loop, by_while, by_scan])
def test_gradients_through_control_flow(function, inside):
    def scenario(wrap):
        run, seen = wrap((lambda *args: function(*args).sum().backward()) if inside else function), []
        for scale in (1, -1, 30):
            args = (torch.rand(3) * scale).requires_grad_(), leaf(3), leaf(3)
            run(*args) if inside else run(*args).sum().backward()
            seen.append([arg.grad for arg in args])
        return seen

    compare(scenario, native=function in (by_cond, by_if), most_compiles=2 if inside else 1)


@follows_eager(most_compiles=2)
def test_changing_sizes(wrap):
    net = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Dropout(0.2), nn.Softmax(1))
    run = wrap(net)
    losses = [run(torch.randn(size, size + 1, 4)).square().sum() for size in (2, 3, 5, 9)]
    return [grad(loss, net[0].weight) for loss in losses]


@pytest.mark.parametrize("inside", [False, True])
def test_sizes_that_depend_on_data(inside):
    def scenario(wrap):
        def loss_of(x):
            return x[x > 0].exp().mean()

        run, xs = wrap((lambda x: loss_of(x).backward()) if inside else loss_of), [leaf(12) for _ in range(3)]
        for x in xs:
            run(x) if inside else run(x).backward()
        return [x.grad for x in xs]

    compare(scenario, native=False, most_compiles=1)


def test_a_traced_program_trains_natively():
    net = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3), nn.GELU(), nn.Linear(4, 1))
    program = torchwick.trace(net, torch.randn(2, 4))
    for size in (2, 3, 6):
        x, seen = leaf(size, 4), []
        for model in (program, net):
            torch.manual_seed(size)
            seen.append(grad(model(x).square().sum(), [x, *model.parameters()]))
        assert_same(*seen)
    stats = torchwick.stats(program)
    assert stats.kernels and not stats.fallbacks and not stats.eager_calls


@pytest.mark.parametrize("function", [lambda x, w: ((x * 2)[0],), lambda x, w: (x[0], x * w)])
def test_a_view_that_is_returned_can_take_a_tracked_write(function):
    seen = []
    for each in (torchwick.compile(function, fullgraph=True), function):
        weight = torch.full([2], 3.0, requires_grad=True)
        view = each(torch.ones(3, 2), weight)[0]
        view.mul_(weight).sum().backward()
        seen.append((view, weight.grad))
    torch.testing.assert_close(*seen)
