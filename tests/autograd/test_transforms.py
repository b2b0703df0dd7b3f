"""`torch.func` inside `compile`, around it, and under `make_graph`."""

import pytest
import torch
from autograd.checks import compare, follows_eager, gradients, leaf, on_both_backends
from oracle import assert_compiled, assert_same, cases
from torch import func, nn

import torchwick

WEIGHT = torch.linspace(-1, 1, 9).view(3, 3)


def vector(x):
    return (x @ WEIGHT).tanh() * x + 2 * x.softmax(-1)


def scalar(x):
    return vector(x).square().sum()


def pulled_back(function, x):
    result, pull = func.vjp(function, x)
    return result, pull(x.cos()), pull(result)


# Each takes `wrap`, which is applied to the innermost function.
_USES = {
    "grad": lambda wrap, x: func.grad(wrap(scalar))(x),
    "grad_and_value": lambda wrap, x: func.grad_and_value(wrap(scalar))(x),
    "vmap": lambda wrap, x: func.vmap(wrap(vector))(x),
    "vmap by columns": lambda wrap, x: torch.vmap(wrap(vector), in_dims=1, out_dims=1)(x.t()),
    "jvp": lambda wrap, x: func.jvp(wrap(vector), (x,), (x.cos(),)),
    "vjp": lambda wrap, x: pulled_back(wrap(vector), x),
    "jacrev": lambda wrap, x: func.jacrev(wrap(vector))(x[0]),
    "jacfwd": lambda wrap, x: func.jacfwd(wrap(vector))(x[0]),
    "hessian": lambda wrap, x: func.hessian(wrap(scalar))(x[0]),
    "vmap of grad": lambda wrap, x: func.vmap(func.grad(wrap(scalar)))(x),
    "grad of vmap": lambda wrap, x: func.grad(lambda x: func.vmap(wrap(scalar))(x).sum())(x),
    "jvp of grad": lambda wrap, x: func.jvp(func.grad(wrap(scalar)), (x,), (x.cos(),)),
}


def unchanged(function):
    return function


@pytest.mark.parametrize("place", ["inside", "around"])
@cases("use", _USES)
def test_with_compile(use, place):
    def scenario(wrap):
        run = wrap(lambda x: use(unchanged, x)) if place == "inside" else lambda x: use(wrap, x)
        return [run(torch.randn(rows, 3)) for rows in (4, 5)]

    compare(scenario, native=place == "inside")


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
@cases("use", _USES)
def test_with_make_graph(use, mode):
    graph, x = torchwick.make_graph(lambda x: use(unchanged, x), mode=mode)(torch.randn(4, 3)), torch.randn(4, 3)
    assert_same(graph(x), use(unchanged, x))


def per_sample_gradients(net, weights, xs, labels):
    def loss_of(weights, x, label):
        logits = func.functional_call(net, weights, (x[None],))
        return nn.functional.mse_loss(logits, label[None]), logits

    return func.vmap(func.grad(loss_of, has_aux=True), in_dims=(None, 0, 0))(weights, xs, labels)


@pytest.mark.parametrize("place", ["inside", "around", "real", "fake", "symbolic"])
def test_functional_call(place):
    net = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.ReLU(), nn.Linear(4, 2))
    own, compiled = dict(net.named_parameters()), torchwick.compile(net, fullgraph=True)

    def arguments():
        return {name: torch.randn_like(weight) for name, weight in own.items()}, torch.randn(5, 3), torch.randn(5, 2)

    def run(*args):
        return per_sample_gradients(compiled if place == "around" else net, *args)

    if place == "inside":
        run = compiled = torchwick.compile(run, fullgraph=True)
    elif place != "around":
        run = torchwick.make_graph(run, mode=place)(*arguments())
    for args in (arguments(), arguments()):
        assert_same(run(*args), per_sample_gradients(net, *args))
    assert all(weight is own[name] for name, weight in net.named_parameters())
    if place in ("inside", "around"):
        assert_compiled(compiled, compiles=1, native=place == "inside")


@on_both_backends()
def test_gradients_flow_through_a_transform(wrap):
    net = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1))

    @wrap
    def adapted_loss(x):
        weights = dict(net.named_parameters())
        slopes = func.grad(lambda weights: func.functional_call(net, weights, x).square().sum())(weights)
        return func.functional_call(net, {name: weights[name] - 0.1 * slopes[name] for name in weights}, x).sum()

    adapted_loss(torch.randn(2, 3)).backward()
    return gradients(net)


@follows_eager(native=False)
def test_a_tangent_that_is_zero_meets_infinity(wrap):
    mask = torch.tensor([0, -torch.inf, 0])
    return wrap(lambda x: func.jvp(lambda x: ((x + mask) * 2).exp(), (x,), (x,)))(torch.randn(3))


@follows_eager(native=False)
def test_randomness_under_vmap(wrap):
    def noisy(x):
        return nn.functional.dropout(x) + torch.rand(3)

    x = leaf(4, 3)
    return wrap(func.vmap(noisy, randomness="different"))(x), func.vmap(wrap(noisy), randomness="different")(x)


@follows_eager()
def test_an_ensemble(wrap):
    weights, _ = func.stack_module_state([nn.Linear(3, 2) for _ in range(3)])
    code = nn.Linear(3, 2, device="meta")
    results = wrap(func.vmap(lambda weights, x: func.functional_call(code, weights, x), (0, None)))(weights, leaf(4, 3))
    return results, torch.autograd.grad(results.sum(), list(weights.values()))


class Halved(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.sin())
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = jvp = staticmethod(lambda ctx, arrived: arrived / 2)


@pytest.mark.filterwarnings("ignore::torchwick.TraceWarning")
@cases("use", {name: _USES[name] for name in ("vmap of grad", "jvp")})
def test_a_custom_function_keeps_its_own_rules(use):
    def halved(function):
        return lambda x: function(Halved.apply(x))

    x = torch.randn(4, 3)
    assert_same(torchwick.compile(lambda x: use(halved, x))(x), use(halved, x))
    assert_same(use(lambda function: torchwick.compile(halved(function), fullgraph=True), x), use(halved, x))


def test_vmap_over_scalars_beside_python_numbers():
    function, x = torch.vmap(lambda x: (x / 2).tanh() * 2.5), torch.randn(5)
    torch.testing.assert_close(torchwick.compile(function, fullgraph=True)(x), function(x))
