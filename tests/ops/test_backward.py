"""The ops that autograd's formulas and the optimizers call run natively, with eager's values and strides."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_compiled, assert_same, cases, check_native

import torchwick


def gradients_of(function):
    def gradients(cotangent, *inputs):
        return torch.autograd.grad(function(*inputs), inputs, cotangent)

    return gradients


def example(function, shapes, layout=lambda x: x):
    inputs = [layout(torch.randn(shape) * 2).requires_grad_() for shape in shapes]
    return torch.randn(function(*inputs).shape), *inputs


def check_gradients(function, shapes, layout=lambda x: x):
    torch.manual_seed(0)
    args = example(function, shapes, layout)
    graph = torchwick.make_graph(gradients_of(function))(*args)
    check_native(graph, *(arg.detach() for arg in args), rtol=1e-5, atol=1e-5)


def reversed_layout(x):
    order = list(reversed(range(x.ndim)))
    return x.permute(order).contiguous().permute(order)


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


def written_through_a_view(x):
    y = x * 2
    y[1:, 2:5].mul_(x[:-1, :3])
    y[0].sigmoid_()
    return y[1:]


NAMES = ("relu", "relu6", "gelu", "silu", "tanh", "sigmoid", "hardtanh", "leaky_relu", "elu", "selu", "celu", "glu")
NAMES += ("softplus", "mish", "hardswish", "hardsigmoid", "hardshrink", "softshrink", "logsigmoid")
ACTIVATIONS = {name: getattr(F, name) for name in NAMES} | {
    "gelu by tanh": functools.partial(F.gelu, approximate="tanh"),
    "elu in place": lambda x: F.elu(x * 1, 0.7, inplace=True),
    "logit": lambda x: torch.logit(x, 0.1),
    "lgamma": lambda x: x.lgamma(),
    "prelu": lambda x: F.prelu(x, torch.arange(x.shape[1]) / 8),
    "softmax": lambda x: x.softmax(0),
    "log_softmax": lambda x: x.log_softmax(1),
    "slice": lambda x: x[1:, :-3],
    "stepped slice": lambda x: x[:, 1::3],
    "select": lambda x: x[:, -2],
    "diagonal": lambda x: x.diagonal(1),
    "writes through views": written_through_a_view,
}


@cases("layout", {"contiguous": lambda x: x, "transposed": reversed_layout})
@cases("function", ACTIVATIONS)
def test_activations_and_views(function, layout):
    check_gradients(function, [(5, 18)], layout)


@cases("function", ACTIVATIONS)
def test_kinks_and_values_that_are_not_finite(function):
    """There are whole vectors of them, since eager's loop over the rest treats NaN differently."""
    x = torch.tensor([0, 1, -1, 3, -3, 6, 0.5, -0.5, 0.1, 20, 21, 100, -1e30, math.inf, -math.inf, math.nan]).repeat(
        4, 1
    )
    args = torch.randn(function(x).shape), x.requires_grad_()
    check_native(torchwick.make_graph(gradients_of(function))(*args), *(arg.detach() for arg in args))


def batch_norm(training):
    return lambda x, *affine: F.batch_norm(x, torch.full([6], 0.5), torch.full([6], 2.0), *affine, training=training)


IMAGE = (3, 6, 5, 4)
NORMS = {
    "layer": (lambda x, *affine: F.layer_norm(x, (5, 4), *affine), [IMAGE, (5, 4), (5, 4)]),
    "layer of a vector": (lambda x, *affine: F.layer_norm(x, (7,), *affine), [(7,)] * 3),
    "plain layer": (lambda x: F.layer_norm(x, (4,)), [IMAGE]),
    "group": (lambda x, *affine: F.group_norm(x.contiguous(), 2, *affine), [IMAGE, (6,), (6,)]),
    "batch": (batch_norm(True), [IMAGE, (6,), (6,)]),
    "plain batch": (batch_norm(True), [(9, 6)]),
    "batch in eval mode": (batch_norm(False), [IMAGE, (6,), (6,)]),
    "instance": (lambda x, *affine: F.instance_norm(x, None, None, *affine), [IMAGE, (6,), (6,)]),
}


@cases("layout", {"contiguous": lambda x: x, "channels last": channels_last, "reversed": reversed_layout})
@cases("case", NORMS)
def test_norms(case, layout):
    check_gradients(*case, layout)


# Eager sums a layer norm's parameter gradients in 16 bits, so they are no oracle here.
FROZEN_LAYER = (lambda x: F.layer_norm(x, (4,), torch.arange(4.0), torch.ones(4)), [IMAGE])


@cases("case", {name: NORMS[name] for name in ("group", "batch", "batch in eval mode")} | {"layer": FROZEN_LAYER})
def test_norms_take_float32_parameters_beside_a_16_bit_input(case):
    torch.manual_seed(0)
    cotangent, x, *parameters = example(*case)
    args = cotangent.bfloat16(), x.detach().bfloat16().requires_grad_(), *parameters
    graph = torchwick.make_graph(gradients_of(case[0]))(*args)
    check_native(graph, *(arg.detach() for arg in args))


RESAMPLINGS = {
    "overlapping windows": lambda x: x.unfold(2, 3, 2),
    "windows with gaps": lambda x: x.unfold(1, 2, 3),
    "reflected": lambda x: F.pad(x, (3, 1, 0, 2), "reflect"),
    "reflected rows": lambda x: F.pad(x[0], (2, 3), "reflect"),
    "replicated": lambda x: F.pad(x, (3, -1, 6, 2), "replicate"),
    "replicated volume": lambda x: F.pad(x, (1, 1, 0, 2, 2, 0), "replicate"),
    "shuffled": lambda x: F.pixel_shuffle(x[:, :4], 2),
    "doubled": lambda x: F.interpolate(x, scale_factor=2),
    "stretched and shrunk": lambda x: F.interpolate(x, (17, 3)),
}


@cases("layout", {"contiguous": lambda x: x, "channels last": channels_last, "reversed": reversed_layout})
@cases("function", RESAMPLINGS)
def test_resampling(function, layout):
    check_gradients(function, [IMAGE], layout)


def labels(x):
    return torch.arange(x[:, 0].numel()).view(x[:, 0].shape) % x.shape[1]


LOSSES = {name: getattr(F, f"{name}_loss") for name in ("mse", "huber", "smooth_l1")} | {
    "soft_margin": lambda x, y, **options: F.soft_margin_loss(x + y, y.detach().sign(), **options),
    "binary": lambda x, y, **options: F.binary_cross_entropy(x.sigmoid(), y.sigmoid(), **options),
    "classes": lambda x, y, **options: F.cross_entropy((x + y)[..., 0, 0], labels(x[..., 0, 0]), **options),
    "pixels": lambda x, y, **options: F.cross_entropy(x + y, labels(x), torch.arange(6.0), ignore_index=2, **options),
}


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@cases("function", LOSSES)
def test_losses(function, reduction):
    check_gradients(functools.partial(function, reduction=reduction), [IMAGE, IMAGE])


DYNAMIC = {name: (function, [IMAGE]) for name, function in (ACTIVATIONS | RESAMPLINGS).items()}
DYNAMIC |= {name: (function, [IMAGE, IMAGE]) for name, function in LOSSES.items()}
DYNAMIC |= {name: case for name, case in NORMS.items() if case[1][0] == IMAGE}


@cases("case", DYNAMIC)
def test_one_backward_pass_serves_every_batch_size(case):
    function, shapes = case
    compiled = torchwick.compile(function, fullgraph=True)
    for batch in (7, 8, 9, 11):
        torch.manual_seed(0)
        args = example(function, [(batch, *shape[1:]) if shape == IMAGE else shape for shape in shapes])
        torch.testing.assert_close(gradients_of(compiled)(*args), gradients_of(function)(*args), rtol=1e-5, atol=1e-5)
    assert_compiled(compiled, compiles=2)
    assert not torchwick.stats(compiled).fallbacks


@cases("norm", {"batch": torch.nn.BatchNorm2d, "instance": torch.nn.InstanceNorm2d})
def test_running_statistics_follow_eager(norm):
    mine, theirs = (norm(6, momentum=0.3, track_running_stats=True) for _ in range(2))
    compiled = torchwick.compile(mine, fullgraph=True)
    with torch.no_grad():
        for batch in (3, 4, 5):
            x = torch.randn(batch, 6, 5, 4) + 3
            assert_same(compiled(x), theirs(x))
    assert_same(mine.state_dict(), theirs.state_dict())
    assert [buffer._version for buffer in mine.buffers()] == [buffer._version for buffer in theirs.buffers()]
    assert_compiled(compiled, compiles=2, native=True)


def adam_like(weights, grads, means, rate):
    total = torch.stack(torch._foreach_norm(grads)).norm()
    torch._foreach_mul_(grads, (1 / total).clamp(max=1))
    torch._foreach_lerp_(means, grads, rate)
    spreads = torch._foreach_sqrt(torch._foreach_addcmul(torch._foreach_abs(means), grads, grads, 1 - rate))
    torch._foreach_maximum_(spreads, 0.1)
    torch._foreach_div_(spreads, [rate + 1, rate + 2])
    torch._foreach_addcdiv_(weights, means, spreads, [-rate, -2 * rate])
    torch._foreach_addcmul_(weights, means, grads, torch.arange(2.0) + 3)
    torch._foreach_add_(weights, grads, alpha=rate)
    torch._foreach_copy_(means, torch._foreach_pow(2.0, grads))
    torch._foreach_zero_(grads)
    return torch._foreach_max(weights)


def test_foreach_ops_take_numbers_and_sizes_that_vary():
    compiled = torchwick.compile(adam_like, fullgraph=True)
    for size, rate in [(3, 0.1), (4, 0.2), (5, 0.7), (6, 0.4)]:
        theirs = [[torch.randn(size, 7), torch.randn(9)] for _ in range(3)]
        mine = [[tensor.clone() for tensor in group] for group in theirs]
        assert_same(compiled(*mine, rate), adam_like(*theirs, rate))
        assert_same(mine, theirs)
    assert_compiled(compiled, compiles=2, native=True)
