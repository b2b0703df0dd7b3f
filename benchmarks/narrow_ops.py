"""Single ops in bfloat16 and float16 beside eager, forward and with their gradients."""

import argparse
import functools

import torch
import torch.nn.functional as F
from processes import alternating, seconds_per_call
from reporting import report, table

import torchwick

THREADS, SECONDS = 2, 0.5


def convolution(**settings):
    return functools.partial(F.conv2d, **settings)


def channels_last(*shape):
    return torch.randn(shape).to(memory_format=torch.channels_last)


# Each with its operands, or their shapes.
OPS = {
    "linear": (F.linear, (128, 768), (3072, 768), (3072,)),
    "linear, 1 row": (F.linear, (1, 2048), (2048, 2048)),
    "linear, 8 rows": (F.linear, (8, 2048), (2048, 2048)),
    "linear, 2048 rows": (F.linear, (2048, 384), (384, 384)),
    "mm": (torch.mm, (1024, 1024), (1024, 1024)),
    "mm, odd sizes": (torch.mm, (301, 515), (515, 257)),
    "mm, 1 row": (torch.mm, (1, 768), (768, 3072)),
    "bmm": (torch.bmm, (24, 128, 64), (24, 64, 128)),
    "convolution 3x3": (convolution(padding=1), (4, 128, 28, 28), (128, 128, 3, 3)),
    "convolution 3x3, channels last": (
        convolution(padding=1),
        channels_last(4, 128, 28, 28),
        channels_last(128, 128, 3, 3),
    ),
    "convolution 1x1": (F.conv2d, (4, 256, 28, 28), (128, 256, 1, 1)),
    "convolution, strided": (convolution(stride=2, padding=1), (4, 64, 56, 56), (128, 64, 3, 3)),
    "convolution of an image": (convolution(stride=2, padding=3), (2, 3, 224, 224), (64, 3, 7, 7)),
    "convolution, depthwise": (convolution(padding=1, groups=128), (4, 128, 28, 28), (128, 1, 3, 3)),
    "convolution, transposed": (functools.partial(F.conv_transpose2d, stride=2), (2, 128, 28, 28), (128, 64, 2, 2)),
    "convolution 1-d": (F.conv1d, (2, 128, 1500), (128, 128, 3)),
    "attention": (F.scaled_dot_product_attention, *[(2, 12, 197, 64)] * 3),
    "attention, causal": (functools.partial(F.scaled_dot_product_attention, is_causal=True), *[(1, 8, 1024, 64)] * 3),
    "layer_norm": (lambda x, weight: F.layer_norm(x, weight.shape, weight), (1024, 768), (768,)),
    "batch_norm": (lambda x: F.batch_norm(x, None, None, training=True), (8, 64, 56, 56)),
    "softmax": (lambda x: x.softmax(-1), (2048, 512)),
    "gelu": (F.gelu, (1024, 1024)),
    "silu": (F.silu, (1024, 1024)),
    "add": (torch.add, (1024, 1024), (1024, 1024)),
    "sum": (lambda x: x.sum(-1), (1024, 1024)),
    "max_pool2d": (lambda x: F.max_pool2d(x, 2), (8, 64, 56, 56)),
}


def gain(op, operands, dtype, is_training):
    operands = [torch.randn(each) if isinstance(each, tuple) else each for each in operands]
    operands = [each.to(dtype).requires_grad_(is_training) for each in operands]
    grad = torch.randn_like(op(*operands))

    def step(function):
        result = function(*operands)
        return torch.autograd.grad(result, operands, grad) if is_training else result

    compiled = torchwick.compile(lambda *args: op(*args), fullgraph=True)
    runs = [functools.partial(step, function) for function in (op, compiled)]
    runs[1]()
    eager, ours = alternating(runs, max(3, int(SECONDS / sum(map(seconds_per_call, runs)))))
    torchwick.reset()
    return f"{eager / ours:.2f}x"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", nargs="+", choices=OPS, default=OPS, metavar="OP")
    parser.add_argument("--dtypes", nargs="+", choices=["bfloat16", "float16"], default=["bfloat16", "float16"])
    options = parser.parse_args()
    torch.set_num_threads(THREADS)
    columns = [(dtype, is_training) for dtype in options.dtypes for is_training in (False, True)]
    rows = [
        [name, *(gain(OPS[name][0], OPS[name][1:], getattr(torch, dtype), trains) for dtype, trains in columns)]
        for name in options.ops
    ]
    report("narrow ops", table(["Op", *(dtype + ", with gradients" * trains for dtype, trains in columns)], rows))


if __name__ == "__main__":
    main()
