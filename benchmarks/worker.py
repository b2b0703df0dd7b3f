"""Holds one workload under one system, and answers "warm up" and "round" with a time, and "memory" with its size."""

import sys
import time

import torch
from processes import WARM_UP_CALLS, answering, memory, one_round, seconds_per_call
from systems import SYSTEMS, require_native
from workloads import MODELS, PROGRAMS


def operations(program, args):
    """Those of its products and convolutions."""
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        program(*args)
    return counter.get_total_flops()


def main(workload, system, threads, dtype="float32"):
    answer = answering()
    torch.set_num_threads(int(threads))
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    program, args = (MODELS | PROGRAMS)[workload]()
    wanted = program(*args)  # which also brings the weights into memory
    if dtype != "float32":
        program.to(getattr(torch, dtype))

    system, *precision = system.split()
    start = time.perf_counter()
    run = SYSTEMS[system](program, args, *precision)
    made = time.perf_counter()
    result = run(*args)
    first_call = time.perf_counter() - (made if precision else start)  # quantizing is done once, beforehand
    if system == "torchwick":
        require_native(run)
    error = result - wanted
    errors = {"error": float(error.abs().max() / wanted.abs().max()), "l2": float(error.norm() / wanted.norm())}
    answer({"first_call": first_call} | errors)
    for request in map(str.strip, sys.stdin):
        if request == "round":
            answer(one_round(run, args))
        elif request == "warm up":
            answer(seconds_per_call(run, args, WARM_UP_CALLS))
        else:
            answer(memory() | ({"operations": operations(program, args)} if system == "eager" else {}))


if __name__ == "__main__":
    main(*sys.argv[1:])
