"""What native code does in another way on each system: starting PyTorch's threads, and reading the clock."""

from __future__ import annotations

import torch

from torchwick.host.openmp import LOCATION
from torchwick.host.target import Target
from torchwick.kernels.ir.builder import Builder
from torchwick.kernels.ir.statements import Function
from torchwick.kernels.ir.values import BYTES, INT, INT32, Integer, Value

_MONOTONIC_CLOCKS = {"linux": 1, "darwin": 6}


def run_on_team(k: Builder, target: Target, body: Function, argument: Value, threads: Integer) -> None:
    size = k.operand(threads, INT).to(torch.int32)
    if target.system != "windows":
        k.call_c("GOMP_parallel", None, k.function(body), argument, size, k.constant(0, INT32))
        return
    member = Builder("member")
    member.parameters("global_thread", "thread", type=BYTES)
    member.call(body, member.parameter("argument", argument.type))
    location, thread = _caller(k)
    k.call_c("__kmpc_push_num_threads", None, location, thread, size)
    k.call_c("__kmpc_fork_call", None, location, k.constant(1, INT32), k.function(member.finish()), argument)


def barrier(k: Builder, target: Target) -> None:
    if target.system == "windows":
        k.call_c("__kmpc_barrier", None, *_caller(k))
    else:
        k.call_c("GOMP_barrier", None)


def _caller(k: Builder) -> tuple[Value, Value]:
    """The first two arguments of Intel's OpenMP, which on Windows lacks GNU's interface."""
    location = k.c_variable(LOCATION, torch.uint8)
    return location, k.call_c("__kmpc_global_thread_num", INT32, location)


def nanoseconds(k: Builder, target: Target) -> Value:
    reading = k.stack(2, torch.int64)
    if target.system != "windows":
        k.call_c("clock_gettime", INT32, k.constant(_MONOTONIC_CLOCKS[target.system], INT32), reading)
        return reading[0] * 10**9 + reading[1]
    k.call_c("QueryPerformanceCounter", INT32, reading)
    k.call_c("QueryPerformanceFrequency", INT32, reading + 1)
    ticks, rate = reading[0], reading[1]
    return ticks // rate * 10**9 + ticks % rate * 10**9 // rate
