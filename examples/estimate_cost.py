"""Estimates the FLOPs and peak memory of a training step without running it."""

import math
import weakref

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import torchwick

aten = torch.ops.aten


def product_flops(result, left, right):
    return 2 * result.numel() * left.shape[-1]


def attention_flops(query, key):
    return 4 * math.prod(query.shape) * key.shape[-2]


FLOPS = {
    aten.mm: product_flops,
    aten.bmm: product_flops,
    aten.addmm: lambda result, bias, left, right: product_flops(result, left, right),
    aten._scaled_dot_product_flash_attention_for_cpu: lambda result, query, key, *rest: attention_flops(query, key),
    aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda result, grad, query, key, *rest: (
        5 * attention_flops(query, key) // 2
    ),
}


class Meter(TorchDispatchMode):
    """Counts the matrix products, and follows each storage from the op that makes it until it is freed."""

    def __init__(self):
        super().__init__()
        self.flops = self.live_bytes = self.peak_bytes = 0
        self._storages = weakref.WeakSet()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op.overloadpacket in FLOPS:
            self.flops += FLOPS[op.overloadpacket](result, *args)
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, torch.Tensor):
                self._follow(tensor.untyped_storage())
        return result

    def _follow(self, storage):
        if storage not in self._storages:
            self._storages.add(storage)
            self._count(storage.nbytes())
            weakref.finalize(storage, self._count, -storage.nbytes())

    def _count(self, size):
        self.live_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)


def main():
    with torchwick.FakeMode(), Meter() as meter:
        layers = [nn.TransformerEncoderLayer(4096, 32, 16384, dropout=0, batch_first=True) for _ in range(24)]
        model = nn.Sequential(*layers)
        model(torch.randn(8, 2048, 4096)).mean().backward()
    print(f"parameters   {sum(weight.numel() for weight in model.parameters()) / 1e9:.2f} billion")
    print(f"one step     {meter.flops / 1e12:.1f} TFLOP")
    print(f"peak memory  {meter.peak_bytes / 2**30:.1f} GiB")


if __name__ == "__main__":
    main()
