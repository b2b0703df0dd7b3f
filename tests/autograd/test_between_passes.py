"""Whatever happens to a tensor between the forward and the backward pass, the gradient or the error is eager's."""

import pathlib
import subprocess
import sys

import pytest
import torch
from autograd.checks import compare, follows_eager, gradients, leaf
from autograd.fuzz_gradients import verdict
from oracle import cases, outcome
from torch import nn
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint

import torchwick


def quiet(action, *args, **kwargs):
    return outcome(lambda: action(*args, **kwargs))


def assign(make):
    return lambda tensor: setattr(tensor, "data", make(tensor.data))


def untracked(action):
    return torch.no_grad()(action)


CHANGES = [
    assign(lambda data: data * 2),
    assign(lambda data: data.double()),
    assign(lambda data: data.new_zeros(1)),
    assign(lambda data: data.transpose(0, -1).contiguous().transpose(0, -1)),
    assign(lambda data: torch._neg_view(data)),
    lambda tensor: tensor.data.mul_(2),
    lambda tensor: tensor.data.resize_(1000),
    untracked(lambda tensor: tensor.add_(1)),
    untracked(lambda tensor: tensor.set_(torch.ones(2))),
    lambda tensor: tensor.requires_grad_(False),
]
LAYERS = {
    "through a view": (lambda x, w: nn.functional.linear(x, w).tanh(), (2, 3), (3, 3)),
    "as an object": (lambda x, w: (x * w).sin(), (2, 3), (2, 3)),
    "both ways": (lambda x, w: nn.functional.linear(x * w, w).sin(), (3, 3), (3, 3)),
    "convolution": (lambda x, w: torch.conv2d(x, w).relu(), (1, 2, 4, 4), (2, 2, 3, 3)),
}


@cases("layer", LAYERS)
def test_a_changed_weight(layer):
    def scenario(wrap):
        run, seen = wrap(layer[0]), []
        for change in CHANGES:
            x, weight = leaf(*layer[1]), leaf(*layer[2])
            loss = run(x, weight).sum()
            change(weight)
            seen.append((quiet(loss.backward, inputs=[x]), None if x.grad is None else x.grad.contiguous()))
        return seen

    compare(scenario)


@follows_eager()
def test_the_backward_pass_does_not_reuse_what_the_forward_made_from_a_weight(wrap):
    weight = leaf(3)
    loss = wrap(lambda w: (w.sin() + w.cos()).sum())(weight)
    weight.data.mul_(2)
    return grad(loss, weight)


@follows_eager()
def test_a_changed_result(wrap):
    @wrap
    def run(x):
        hidden, mask = x.exp(), x > 0
        return hidden, mask, (hidden * hidden * mask).sum()

    seen = []
    for place in (0, 1):
        for change in (assign(torch.zeros_like), assign(lambda data: data[:1]), lambda tensor: tensor.zero_()):
            x = leaf(4)
            results = run(x)
            change(results[place])
            seen.append(quiet(grad, results[2], x))
    return seen


@follows_eager(native=False)
def test_a_changed_weight_in_a_branch(wrap):
    run, seen = wrap(lambda x, w: x @ w.t() if x.sum() > 0 else x * w), []
    for sign in (1, -1):
        x, weight = (torch.rand(3, 3) * sign).requires_grad_(), leaf(3, 3)
        loss = run(x, weight).sum()
        weight.data = weight.data * 2
        seen.append(grad(loss, x)[0].contiguous())
    return seen


@follows_eager()
def test_a_checkpoint_recomputes_from_the_new_weight(wrap):
    layer, x = nn.Linear(3, 3), leaf(2, 3)
    loss = wrap(lambda x: checkpoint(lambda x: layer(x).sin(), x, use_reentrant=False))(x).sum()
    layer.weight.data = layer.weight.data * 2
    return grad(loss, x)


def test_a_weight_that_is_swapped_away():
    x, weight = leaf(2, 3), torch.ones(3, 3)
    loss = torchwick.compile(nn.functional.linear, fullgraph=True)(x, weight).sum()
    outcome(torch.utils.swap_tensors, weight, torch.zeros(1))  # eager's graph would refuse it
    assert grad(loss, x)[0].tolist() == [[3.0] * 3] * 2


@pytest.mark.parametrize("released", ["input", "gradient"])
def test_a_freed_storage_is_an_error(released):
    x, seed = leaf(64), torch.ones(64)
    result = torchwick.compile(lambda x: (x * x).exp(), fullgraph=True)(x)
    {"input": x, "gradient": seed}[released].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError):
        result.backward(seed)


@follows_eager(fullgraph=False, native=False)
def test_a_gradient_of_an_argument_by_another(wrap):
    x = leaf(3)
    return wrap(lambda loss, x: grad(loss * 2, x, allow_unused=True))(x.sin().sum(), x)


@follows_eager()
def test_statistics_that_a_later_call_updates(wrap):
    norm = nn.BatchNorm1d(3)
    run = wrap(norm)
    (run(leaf(4, 3)).sin() + run(leaf(4, 3))).square().sum().backward()
    return gradients(norm)


class Tagged(torch.Tensor):
    pass


@follows_eager()
def test_odd_gradients(wrap):
    run, x, seed = wrap(lambda x: x * x.detach()), leaf(3, 3), torch.randn(3, 3)
    seeds = [seed.t(), seed[0].expand(3, 3), torch._neg_view(seed), seed.to_sparse(), seed.as_subclass(Tagged)]
    seen = [grad(run(x), x, each)[0] for each in (*seeds, torch._efficientzerotensor((3, 3)))]
    result = run(x)
    result.register_hook(assign(lambda data: data.double()))
    seen.append(grad(result, x, seed.clone())[0])
    return [each.to_dense().as_subclass(torch.Tensor).clone(memory_format=torch.contiguous_format) for each in seen]


@pytest.mark.parametrize("unpack", [lambda x: x[:1], torch.Tensor.double, torch.Tensor.to_sparse, torch.zeros_like])
def test_a_saving_hook_gives_back_something_else(unpack):
    x = leaf(8)
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved, unpack):
        result = torchwick.compile(lambda x: x * x, fullgraph=True)(x)
    wanted = torch.zeros(8) if unpack is torch.zeros_like else 2 * x.detach()
    torch.testing.assert_close(grad(result.sum(), x)[0], wanted)


# What a pass uses up


@follows_eager(native=False)
def test_a_second_pass_fails_only_where_eager_saved_something(wrap):
    functions = [lambda x: x + 1, lambda x: x * 2, lambda x: x.t().sum(0), lambda x: x + 1 if x.sum() > 0 else -x]
    x = leaf(2, 2)
    losses = [wrap(function)(x).sum() for function in functions]
    return [(grad(loss, x)[0].contiguous(), type(quiet(grad, loss, x))) for loss in losses]


@follows_eager()
def test_a_pass_uses_up_only_what_it_reaches(wrap):
    run, seen = wrap(lambda x, y, z: (x.sin() + y.exp().sin() + z).sum()), []
    for order in ([0, 1, 2, 2, 0], [2, 1, 1, 0], [slice(None), 2, 1]):
        args = leaf(1), leaf(1), leaf(1)
        loss = run(*args)
        seen += [quiet(grad, loss, args[place]) for place in order]
    x, y, z = leaf(1), leaf(1), leaf(1)
    loss = run(x, y, z)
    untracked(x.add_)(1)
    return seen, grad(loss, y), quiet(grad, loss, x)


@follows_eager()
def test_a_second_derivative_by_a_result(wrap):
    @wrap
    def run(x):
        hidden = x.tanh()
        return hidden, (hidden**3).sum()

    x = leaf(3)
    hidden, loss = run(x)
    slopes = grad(loss, (hidden, x), create_graph=True)
    return [grad(slope.sum(), (hidden, x), retain_graph=True) for slope in slopes]


@follows_eager()
def test_anomaly_mode_sees_a_nan_that_is_masked_later(wrap):
    x = torch.tensor([-1.0, 1.0], requires_grad=True)
    loss = (wrap(lambda x: x.relu().sqrt() * 0)(x)).sum()
    with torch.autograd.set_detect_anomaly(True):
        return quiet(loss.backward)


@pytest.mark.parametrize("inside", [False, True])
def test_grad_dtype(inside):
    def scenario(wrap):
        def loss_of(weight, x):
            return (weight * x).sum() + (weight * x.flip(0)).sum()

        run, seen = wrap((lambda *args: loss_of(*args).backward()) if inside else loss_of), []
        for dtype in (torch.bfloat16, torch.float32, None):
            weight = torch.ones(3, dtype=torch.bfloat16, requires_grad=True)
            weight.grad_dtype = dtype
            for x in torch.randn(25, 3):  # past the start of the guards' fast path
                run(weight, x) if inside else run(weight, x).backward()
            seen.append(weight.grad)
        return seen

    compare(scenario)


# The fuzzer


@pytest.mark.parametrize("seed", range(6))
def test_a_random_program(seed):
    assert verdict(seed) in (("whole", ""), ("with breaks", ""))


@pytest.mark.sweep
def test_many_random_programs():
    command = [sys.executable, pathlib.Path(__file__).with_name("fuzz_gradients.py"), "--count", "200"]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    assert finished.returncode == 0 and "eager" not in finished.stdout, finished.stdout + finished.stderr
