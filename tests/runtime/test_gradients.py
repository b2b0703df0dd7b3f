import torch
from oracle import assert_same, scenario
from torch import nn

import torchwick


def gradients(module):
    return [None if parameter.grad is None else parameter.grad.clone() for parameter in module.parameters()]


@scenario(compiles=1)
def test_training_follows_eager(wrap):
    net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 1))
    run, optimizer, losses = wrap(net), torch.optim.SGD(net.parameters(), 0.1), []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(run(torch.randn(6, 4)).square().mean())
        losses[-1].backward()
        optimizer.step()
    return losses, dict(net.state_dict())


@scenario(compiles=3)
def test_freezing_and_grad_mode(wrap):
    net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1))
    run, x, seen = wrap(net), torch.randn(2, 3), []
    for frozen in (False, True):
        net.zero_grad()
        net[0].requires_grad_(not frozen)
        run(x).sum().backward()
        seen.append(gradients(net))
    with torch.no_grad():
        return seen, run(x)


@scenario(compiles=1)
def test_detach_and_inner_no_grad_cut_gradients(wrap):
    @wrap
    def run(x):
        with torch.no_grad():
            scale = x.norm()
        return x / scale * x.detach(), scale

    x = torch.randn(4, requires_grad=True)
    y, scale = run(x)
    return scale, torch.autograd.grad(y.sum(), x)


@scenario(compiles=1)
def test_double_backward(wrap):
    x = torch.randn(4, requires_grad=True)
    (slope,) = torch.autograd.grad(wrap(lambda x: x.sin() * x)(x).sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), x)


@scenario(compiles=2)
def test_autocast(wrap):
    layer = nn.Linear(4, 4)
    run, x = wrap(layer), torch.randn(2, 4)
    with torch.autocast("cpu"):
        narrow = run(x)
    narrow.sum().backward()
    return narrow, gradients(layer), run(x)


@scenario(compiles=1)
def test_inference_mode(wrap):
    with torch.inference_mode():
        result = wrap(nn.Linear(4, 4))(torch.randn(2, 4))
    return result, result.is_inference()


def test_nested_branches_with_dropout_have_a_native_backward():
    layer, x, seen = nn.Sequential(nn.Linear(64, 64), nn.Dropout(0.5)), torch.randn(40, 64, requires_grad=True), []

    def sometimes(x):
        if torch.rand(()) < 0.8:
            x = layer(x) if torch.rand(()) < 0.5 else x * 2
        return x + 1

    compiled = torchwick.compile(sometimes, fullgraph=True)
    for run in (sometimes, compiled):
        torch.manual_seed(0)
        steps = [torch.autograd.grad(run(x).square().sum(), [x, layer[0].bias], allow_unused=True) for _ in range(12)]
        seen.append((steps, torch.rand(1)))
    assert_same(*seen, rtol=1e-4, atol=1e-4)
    assert {grads[1] is None for grads in steps} == {True, False}
    assert not any("mm" in op for op in torchwick.stats(compiled).fallbacks)


@scenario(compiles=1)
def test_attention_with_dropout_inside_a_branch(wrap):
    @wrap
    def run(q, k, v):
        if q.square().sum() > 0:
            q = nn.functional.scaled_dot_product_attention(q, k, v, dropout_p=0.2)
        return q

    operands = [torch.randn(2, 2, 8, 4, requires_grad=True) for _ in range(3)]
    return [grad.contiguous() for grad in torch.autograd.grad(run(*operands).square().sum(), operands)]
