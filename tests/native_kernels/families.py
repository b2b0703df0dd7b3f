"""A small program for each family of kernel, with the shapes of its arguments for any four sizes."""

import torch
from torch.nn import functional


def with_gradients(function):
    def both(*tensors):
        with torch.enable_grad():
            leaves = [tensor.detach().requires_grad_() for tensor in tensors]
            result = function(*leaves)
            return result.detach(), torch.autograd.grad(result.sin().sum(), leaves)

    return both


def positions(x, count):
    return (x.detach().abs() * 1000).long() % count


def attention(q, k, v):
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def convolution(x, w):
    return functional.conv2d(x, w, stride=1 + len(w) % 2, padding=1)


def many_launches(x):
    for _ in range(12):
        x = (x - x.mean(0)).softmax(1).cumsum(0)
    return x


FAMILIES = {
    "many launches": (many_launches, lambda a, b, c, d: [(a, b)]),
    "loops": (lambda x, y: (x * y).tanh().t().contiguous(), lambda a, b, c, d: [(a, b), (b,)]),
    "moves": (lambda x, y: functional.pad(torch.cat([x, y], 1), (1, 2)).flip(0), lambda a, b, c, d: [(a, b), (a, c)]),
    "norms": (with_gradients(lambda x: x.softmax(0).log_softmax(1)), lambda a, b, c, d: [(a, b)]),
    "scan": (lambda x: x.cumsum(0), lambda a, b, c, d: [(a, b)]),
    "gather and scatter": (
        with_gradients(lambda x, y: x[positions(y, len(x))] * y[:, None]),
        lambda a, b, c, d: [(a, b), (c,)],
    ),
    "matmul": (with_gradients(functional.linear), lambda a, b, c, d: [(a, b), (c, b), (c,)]),
    "batched matmul": (torch.bmm, lambda a, b, c, d: [(d, a, b), (d, b, c)]),
    "convolution": (with_gradients(convolution), lambda a, b, c, d: [(2, d, a, b), (c, d, 3, 3)]),
    "pooling": (with_gradients(lambda x: functional.max_pool2d(x, 3, 2, 1)), lambda a, b, c, d: [(2, d, a, b)]),
    "attention": (with_gradients(attention), lambda a, b, c, d: [(1, d, a, c), (1, d, b, c), (1, d, b, c)]),
}
