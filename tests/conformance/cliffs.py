"""Times each native op of PyTorch's OpInfo database beside eager, on one thread, and lists the slow cases.

A large case is one of the database's samples with its tensors tiled. The small one is that sample itself.
"""

import argparse
import contextlib
import itertools
import math
import multiprocessing
import os
import statistics
import sys
import time
import warnings

import torch
from samples import entries, samples, unwrap_seeding
from torch.utils import _pytree as pytree

import torchwick

ELEMENTS = 500_000
LEAST_RATIO = 0.8
FEWEST_ROUNDS, MOST_ROUNDS, SECONDS = 5, 50, 0.03
# A call of compiled code costs some microseconds, and so a case that eager does sooner is small.
LARGE_SECONDS, LONGEST_SECONDS = 50e-6, 0.05
WINDOWED = ("conv", "pool", "interpolate", "upsample", "embedding", "pad", "unfold", "pixel")
DTYPES = torch.float32, torch.float64, torch.bfloat16, torch.int64


def tiled_everywhere(tensors, elements):
    largest = max(tensors, key=torch.numel)
    factor = round((elements / largest.numel()) ** (1 / sum(size > 1 for size in largest.shape)))
    return [x.repeat([factor if size > 1 else 1 for size in x.shape]) if x.ndim else x for x in tensors]


def tiled_images(tensors, elements):
    """Weights and channels stay as they are."""
    first = tensors[0]
    factor = round((elements / first.numel()) ** (1 / max(first.ndim - 1, 1)))
    return [
        x.repeat([1 if dim == 1 else factor for dim in range(x.ndim)]) if x.shape == first.shape else x for x in tensors
    ]


def seconds(function, tensors):
    start = time.perf_counter()
    function(*tensors)
    return time.perf_counter() - start


def is_native(sample):
    compiled = torchwick.compile(sample.function)
    with contextlib.suppress(Exception):
        sample.run(compiled)
    return has_only_kernels(compiled)


def has_only_kernels(compiled):
    stats = torchwick.stats(compiled)
    return stats.kernels and not (stats.fallbacks or stats.breaks or stats.eager_calls)


def enlarged(op, dtype):
    """The samples with the most dimensions come first."""
    found = [each for each in samples(op, dtype, 24) if each.tensors and all(x.numel() for x in each.tensors)]
    found = [each for each in found if each.tensors[0].numel() > 1 and each.tensors[0].layout is torch.strided]
    tilings = [tiled_images] if any(word in op.name for word in WINDOWED) else [tiled_everywhere, tiled_images]
    for sample in sorted(found, key=lambda each: -sum(size > 1 for size in each.tensors[0].shape))[:2]:
        for tiling in tilings if is_native(sample) else ():
            with contextlib.suppress(Exception):
                # In steps, since the work or the result may grow much faster than the operands.
                for elements in (ELEMENTS // 256, ELEMENTS // 64, ELEMENTS // 16, ELEMENTS // 4, ELEMENTS):
                    tensors = tiling(sample.tensors, elements)
                    if min(seconds(sample.function, tensors) for _ in range(2)) > LONGEST_SECONDS / 8:
                        break
                yield sample, tensors
                break


def with_backward(function):
    def run(*tensors):
        results = [x for x in pytree.tree_leaves(function(*tensors)) if torch.is_tensor(x) and x.requires_grad]
        inputs = [x for x in tensors if x.requires_grad]
        return torch.autograd.grad(results, inputs, [x.detach() for x in results], allow_unused=True)

    return run


def ratio(function, tensors, wrap=lambda function: function):
    """Eager's time over ours, and eager's. None unless all of it is native."""
    compiled = torchwick.compile(function)
    contenders = wrap(function), wrap(compiled)
    try:
        contenders[0](*tensors)
    except Exception:
        return None
    contenders[1](*tensors)
    if not has_only_kernels(compiled):
        return None
    times = []
    while len(times) < FEWEST_ROUNDS or (len(times) < MOST_ROUNDS and sum(map(sum, times)) < SECONDS):
        times.append([seconds(each, tensors) for each in contenders])
    theirs, ours = map(min, zip(*times))
    return theirs / ours, theirs


def cases(op):
    for dtype in (dtype for dtype in DTYPES if op.supports_dtype(dtype, "cpu")):
        if (found := next(enlarged(op, dtype), None)) is None:
            return
        sample, tensors = found
        name = f"{str(dtype).removeprefix('torch.')} {[list(x.shape) for x in tensors]}"
        yield name, ratio(sample.function, tensors)
        if dtype is torch.float32:
            yield "small", ratio(sample.function, sample.tensors)
            transposed = [x.mT.contiguous().mT if x.ndim > 1 else x for x in tensors]
            yield f"{name}, transposed", ratio(sample.function, transposed)
            if tensors[0].ndim == 4:
                last = [x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in tensors]
                yield f"{name}, channels last", ratio(sample.function, last)
            tracked = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
            yield f"{name}, with gradients", ratio(sample.function, tracked, with_backward)


def time_entry(name):
    return [(name, case, *result) for case, result in cases(entries()[name]) if result]


def main():
    parser = argparse.ArgumentParser(prog="cliffs", description=__doc__)
    parser.add_argument("names", nargs="*", help="the entries to time; all by default")
    parser.add_argument("--jobs", type=int, default=os.cpu_count() or 1, help="run this many processes at once")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    os.environ["TORCHWICK_CACHE_MB"] = "0"
    unwrap_seeding()
    if unknown := set(options.names) - entries().keys():
        parser.error(f"no such entry: {', '.join(sorted(unknown))}")
    large, small = [], []
    with multiprocessing.get_context("fork").Pool(options.jobs, maxtasksperchild=40) as pool:
        for row in itertools.chain.from_iterable(pool.imap_unordered(time_entry, options.names or entries())):
            name, case, speed, theirs = row
            if case == "small":
                small.append(row)
            elif theirs >= LARGE_SECONDS:
                large.append(row)
                if speed < LEAST_RATIO:
                    print(f"{speed:4.2f}x of {theirs * 1e6:6.0f} us  {name} {case}", flush=True)
    slow = [row for row in large if row[2] < LEAST_RATIO]
    for size, part in (("large", large), ("small", small)):
        median = statistics.median([row[2] for row in part] or [math.nan])
        print(f"{len(part)} {size} cases of {len({row[0] for row in part})} ops: the median is {median:.2f}x eager")
    print(f"{len(slow)} large cases are below {LEAST_RATIO}x")
    return int(bool(slow))


if __name__ == "__main__":
    sys.exit(main())
