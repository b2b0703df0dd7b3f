"""Runs BERT-base over many batch sizes and lengths, and times its symbolic graph beside static ones."""

import random
import statistics
import time

import torch
from workloads import MODELS

import torchwick

TIMED_SHAPES = [(1, 128), (2, 8), (4, 57), (16, 32), (2, 512)]
ROUNDS = 5


def batch(size, length):
    ids = torch.randint(1000, 20000, (size, length))
    return ids, torch.ones_like(ids).tril(length - 2)


def seconds(run, args):
    start = time.perf_counter()
    run(*args)
    return time.perf_counter() - start


@torch.no_grad()
def main():
    torch.set_num_threads(2)
    model, _ = MODELS["bert"]()
    symbolic, static = (torchwick.compile(model, fullgraph=True, dynamic=dynamic) for dynamic in (None, False))
    shapes = [(1, 8), (1, 512), (2, 300), (3, 9), (5, 64), (8, 17), (16, 8), (16, 100), *TIMED_SHAPES]
    random.Random(0).shuffle(shapes)
    for shape in shapes:
        args = batch(*shape)
        wanted = model(*args)
        assert (symbolic(*args) - wanted).abs().max() <= 1e-4 * wanted.abs().max(), shape
    print(f"{len(shapes)} shapes in random order took {torchwick.stats(symbolic).compiles} compiles.\n")
    print("| Batch, length | Static | Symbolic | Ratio |\n| --- | --- | --- | --- |")
    for shape in TIMED_SHAPES:
        args = batch(*shape)
        static(*args)
        rounds = [(seconds(static, args), seconds(symbolic, args)) for _ in range(ROUNDS)]
        fixed, varying = map(statistics.median, zip(*rounds))
        ratio = statistics.median(slow / fast for fast, slow in rounds)
        print(f"| {shape[0]}, {shape[1]} | {fixed * 1e3:.0f} ms | {varying * 1e3:.0f} ms | {ratio:.2f}x |")


if __name__ == "__main__":
    main()
