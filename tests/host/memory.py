"""Checks that memory is flat over many calls, and over many models that are compiled and dropped."""

import ctypes
import gc
import os
import pathlib
import sys
from typing import NamedTuple

import torch
from torch import nn

import torchwick


class Usage(NamedTuple):
    megabytes: float
    blocks: int  # of Python's allocator


def usage():
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # what is free, but not yet given back, is no leak
    pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
    return Usage(pages * os.sysconf("SC_PAGE_SIZE") / 1e6, sys.getallocatedblocks())


def growth(work, warm_up, count):
    for _ in range(warm_up):
        work()
    before = usage()
    for _ in range(count):
        work()
    return Usage(*(after - earlier for after, earlier in zip(usage(), before)))


class Network(nn.Module):
    """It has native code, a fallback op, a break and a branch."""

    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, width), nn.GELU(), nn.LayerNorm(width), nn.Linear(width, 8))

    def forward(self, x):
        y = self.layers(x).sort().values
        torchwick.graph_break()
        return {"loss": (y.sin() if x.sum() > 0 else y.cos()).sum()}


def over_calls(count, trains=False):
    def call():
        with torch.set_grad_enabled(trains):
            loss = compiled(x)["loss"]
        if trains:
            loss.backward()

    compiled, x = torchwick.compile(Network(16)), torch.randn(4, 8)
    return growth(call, 100, count)


def over_models(count):
    def use_one():
        compiled = torchwick.compile(Network(4096))
        for _ in range(25):  # so that its guards get hot
            loss = compiled(torch.ones(4, 8))["loss"]
        loss.backward()

    return growth(use_one, 2 + count // 10, count)


def is_flat(grown, count):
    """Nothing is left behind each time, beyond a few blocks in CPython's own tables."""
    return grown.megabytes < 8 and grown.blocks < 500 + count // 100


if __name__ == "__main__":
    torch.set_num_threads(1)
    runs = [
        ("calls", 100_000, over_calls),
        ("training steps", 20_000, lambda count: over_calls(count, trains=True)),
        ("models", 200, over_models),
    ]
    verdicts = []
    for name, count, run in runs:
        verdicts.append(is_flat(grown := run(count), count))
        print(f"{count:,} {name}: {grown.megabytes:+.1f} MB, {grown.blocks:+,} blocks", flush=True)
    sys.exit(not all(verdicts))
