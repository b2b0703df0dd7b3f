"""Holds one workload under one system, and times a round of calls for each line on its standard input."""

import json
import os
import statistics
import sys
import time

import torch
from systems import SYSTEMS
from workloads import MODELS, PROGRAMS

ROUND_SECONDS = 1.0
BATCH_SECONDS = 1e-3  # short calls are timed in batches, so that the clock's own cost does not count


def seconds_per_call(run, args, calls):
    start = time.perf_counter()
    for _ in range(calls):
        run(*args)
    return (time.perf_counter() - start) / calls


def one_round(run, args):
    calls = max(1, int(BATCH_SECONDS / min(seconds_per_call(run, args, 1) for _ in range(2))))
    samples, end = [], time.perf_counter() + ROUND_SECONDS
    while len(samples) < 3 or time.perf_counter() < end:
        samples.append(seconds_per_call(run, args, calls))
    return statistics.median(samples)


def main(workload, system, threads):
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # libraries print
    torch.set_num_threads(int(threads))
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    program, args = (MODELS | PROGRAMS)[workload]()
    wanted = program(*args)  # which also brings the weights into memory

    start = time.perf_counter()
    run = SYSTEMS[system](program, args)
    result = run(*args)
    first_call = time.perf_counter() - start
    error = float((result - wanted).abs().max() / wanted.abs().max())
    print(json.dumps({"first_call": first_call, "error": error}), file=answers)
    for _ in sys.stdin:
        print(json.dumps(one_round(run, args)), file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
