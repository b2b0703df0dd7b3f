"""Runs seeded random programs under CPython and under torchwick, and compares results, effects and exceptions."""

import collections
import contextlib
import io
import multiprocessing
import pathlib
import random
import sys
import time
import types
import warnings

import torch
from programs import PRELUDE, program

import torchwick

sys.path.append(str(pathlib.Path(__file__).parent.parent))
from fuzzing import start_fuzzing

CALLS = 3
PROGRESS_SECONDS = 10


def described(value, tensors):
    """Values, and for each tensor the first one seen that shares its memory."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        owner = next(n for n, seen in enumerate(tensors) if seen.untyped_storage() is value.untyped_storage())
        return type(value), value.dtype, value.tolist(), owner, value.is_inference()
    if isinstance(value, dict | list | tuple):
        return type(value), [described(part, tensors) for part in (value.items() if isinstance(value, dict) else value)]
    return type(value), value


def observe(seed, wrap):
    namespace, choices, seen = {}, random.Random(seed), []
    exec(compile(program(seed), f"program_{seed}.py", "exec"), namespace)
    run, state = wrap(namespace["main"]), types.SimpleNamespace(count=1, flag=True)
    torch.manual_seed(seed)
    for _ in range(CALLS):
        size = choices.choice((3, 3, 4, 5))
        x, y, state.value, item = (torch.randint(-3, 4, [size]).double() for _ in range(4))
        y = choices.choice((y, y, y, x, x[:]))
        items, table, log = [item], {"a": item + 1}, []
        with contextlib.redirect_stdout(io.StringIO()) as printed, warnings.catch_warnings():
            warnings.filterwarnings(choices.choice(("always", "always", "error")), "careful")
            warnings.showwarning = lambda message, category, file, line, *ignored: print(message, file, line)
            try:
                result = run(x, y, choices.choice((1, 1, 2, 0)), state, items, table, log)
            except Exception as error:
                result = type(error)
        effects = x, y, vars(state), items, table, log, namespace["TOTAL"], printed.getvalue(), torch.is_grad_enabled()
        seen.append(described((result, effects, namespace["MISSES"], torch.rand(())), []))
    return run, seen


def verdict(seed):
    compiled, got = observe(seed, torchwick.compile)
    if got != observe(seed, lambda function: function)[1]:
        return seed, "WRONG"
    stats = torchwick.stats(compiled)
    return (
        seed,
        "partly eager"
        if stats.eager_calls
        else "with breaks"
        if stats.breaks
        else "whole"
        if stats.compiles
        else "always raises",
    )


def show_progress(counts, total, seconds):
    done = counts.total()
    left = seconds * (total - done) / done
    line = f"{done:,} of {total:,} programs, {counts['WRONG']} wrong, about {left / 60:.0f} min to go"
    print(line, file=sys.stderr, flush=True)


def main():
    seeds, jobs = start_fuzzing("fuzz", __doc__, count=20_000)
    counts = collections.Counter()
    started = shown = time.monotonic()
    with multiprocessing.get_context("fork").Pool(jobs, maxtasksperchild=20) as pool:
        for seed, outcome in pool.imap_unordered(verdict, seeds, 25):
            counts[outcome] += 1
            if outcome == "WRONG":
                print(f"seed {seed} differs from CPython:{program(seed).removeprefix(PRELUDE)}", flush=True)
            elif outcome == "partly eager":
                print(f"seed {seed} was not wholly compiled", flush=True)
            if time.monotonic() - shown > PROGRESS_SECONDS:
                shown = time.monotonic()
                show_progress(counts, len(seeds), shown - started)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    return int("WRONG" in counts)


if __name__ == "__main__":
    sys.exit(main())
