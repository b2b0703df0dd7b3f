"""Runs BERT-base over many batch sizes and lengths, and times its symbolic graph beside static ones."""

import random
import statistics

import torch
from processes import seconds_per_call
from reporting import duration, report, table
from workloads import MODELS

import torchwick

TIMED_SHAPES = [(1, 128), (2, 8), (4, 57), (16, 32), (2, 512)]
ROUNDS = 5


def batch(size, length):
    ids = torch.randint(1000, 20000, (size, length))
    return ids, torch.ones_like(ids).tril(length - 2)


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
    compiles, rows = torchwick.stats(symbolic).compiles, []
    for shape in TIMED_SHAPES:
        args = batch(*shape)
        static(*args)
        rounds = [(seconds_per_call(static, args), seconds_per_call(symbolic, args)) for _ in range(ROUNDS)]
        ratio = statistics.median(slow / fast for fast, slow in rounds)
        times = (duration(statistics.median(column)) for column in zip(*rounds))
        rows.append([f"{shape[0]}, {shape[1]}", *times, f"{ratio:.2f}x"])
    summary = f"{len(shapes)} shapes in random order take **{compiles} compiles**."
    report("sizes", summary, table(["Batch, length", "Static", "Symbolic", "Ratio"], rows))


if __name__ == "__main__":
    main()
