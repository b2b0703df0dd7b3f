"""What this machine can do at best: multiply-adds on registers, and reads from memory."""

import concurrent.futures
import ctypes
import time

import torch

from torchwick.native.codegen.builder import Builder
from torchwick.native.codegen.instructions import Instructions
from torchwick.native.jit import jit_for
from torchwick.native.target import host

CHAINS, STREAMS, TRIES = 12, 4, 7


def kernel(reads_memory):
    """It takes a number of steps, and a buffer of floats."""
    builder = Builder(["i64 %steps", "ptr %data"])
    instructions = Instructions(builder, host().lanes())
    type = instructions.type(torch.float32)
    count = STREAMS if reads_memory else CHAINS

    def load(position):
        return builder.emit(f"load {type}, ptr {builder.offset(type, '%data', position)}, align 4")

    factor, starts = load(0), [builder.integer("mul", "%steps", stream) for stream in range(count)]
    with builder.loop(0, "%steps", carried=[(type, load(chain + 1)) for chain in range(count)]) as loop:
        for chain, start in enumerate(starts):
            term = load(builder.integer("add", start, loop.counter)) if reads_memory else factor
            loop.carried[chain] = instructions.apply("fma", torch.float32, term, factor, loop.carried[chain])
    for chain, total in enumerate(loop.carried):
        builder.do(f"store {type} {total}, ptr {builder.offset(type, '%data', chain)}, align 4")
    function = builder.finish("probe")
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
