"""What this machine can do at best: multiply-adds on registers, and reads from memory."""

import concurrent.futures
import ctypes
import time

import torch

from torchwick.host.target import host
from torchwick.kernels.ir.builder import Builder
from torchwick.kernels.ir.values import pointer
from torchwick.llvm.jit import jit_for
from torchwick.llvm.renderer import render

CHAINS, STREAMS, TRIES = 12, 4, 7


def kernel(reads_memory):
    """It takes a number of steps, and a buffer of floats."""
    k = Builder("probe")
    steps, data = k.parameter("steps"), k.parameter("data", pointer(torch.float32))
    lanes, count = host().lanes(), STREAMS if reads_memory else CHAINS

    def load(position):
        return (data + position * lanes).load(lanes)

    factor, starts = load(0), [steps * stream for stream in range(count)]
    totals = [load(chain + 1) for chain in range(count)]
    with k.loop(0, steps, carry=totals) as i:
        for chain, start in enumerate(starts):
            term = load(start + i) if reads_memory else factor
            totals[chain] = term.apply("fma", factor, totals[chain])
    for chain, total in enumerate(totals):
        data[chain * lanes] = total
    function = render(k.finish())
    jit_for(host()).add(function)
    return ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p)(jit_for(host()).address(function.name))


def best_seconds(function, steps, buffers):
    times = []
    with concurrent.futures.ThreadPoolExecutor(len(buffers)) as pool:
        for _ in range(TRIES):
            start = time.perf_counter()
            list(pool.map(lambda buffer: function(steps, buffer.data_ptr()), buffers))
            times.append(time.perf_counter() - start)
    return min(times)


def peak(threads):
    """In floating-point operations a second."""
    steps, buffers = 30_000_000, [torch.zeros(1024) for _ in range(threads)]
    return 2 * CHAINS * host().lanes() * steps * threads / best_seconds(kernel(False), steps, buffers)


def bandwidth(threads):
    """In bytes a second."""
    buffers = [torch.zeros(2**28 // threads) for _ in range(threads)]
    steps = buffers[0].numel() // (STREAMS * host().lanes())
    return sum(buffer.nbytes for buffer in buffers) / best_seconds(kernel(True), steps, buffers)
