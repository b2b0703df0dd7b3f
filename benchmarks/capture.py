"""Times `make_graph` beside PyTorch's `make_fx` on BERT-base with a padding mask, each in a process of its own."""

import concurrent.futures
import itertools
import multiprocessing
import statistics
import time

import torch
from reporting import duration, report, table
from workloads import MODELS

REPEATS = 6


def make_graph(mode):
    from torchwick import make_graph

    return lambda model, args: make_graph(model, mode=mode)(*args)


def make_fx(mode):
    from torch.fx.experimental.proxy_tensor import make_fx

    return lambda model, args: make_fx(model, tracing_mode=mode, _allow_non_fake_inputs=True)(*args)


@torch.no_grad()
def seconds(tool, mode):
    """Of the first capture, and the median of the later ones. Imports are left out."""
    model, args = MODELS["bert"]()
    capture, times = tool(mode), []
    for _ in range(REPEATS):
        start = time.perf_counter()
        graph = capture(lambda *args: model(*args), args)
        times.append(time.perf_counter() - start)
    torch.testing.assert_close(graph(*args), model(*args), atol=1e-4, rtol=1e-4)
    return times[0], statistics.median(times[1:])


def main():
    rows = []
    for mode in ("fake", "symbolic"):
        with concurrent.futures.ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
        ) as pool:
            theirs, ours = pool.map(seconds, (make_fx, make_graph), (mode, mode))
        cells = [(duration(slow), duration(fast), f"{slow / fast:.1f}x") for slow, fast in zip(theirs, ours)]
        rows.append([mode, *itertools.chain(*cells)])
    columns = ([f"`make_fx`, {when}", f"`make_graph`, {when}", "Ratio"] for when in ("first", "later"))
    report("capture", table(["Mode", *itertools.chain(*columns)], rows))


if __name__ == "__main__":
    main()
