"""Runs seeded random chains of ops eagerly and compiled, on awkward numbers, and compares values and exceptions."""

import collections
import faulthandler
import multiprocessing
import pathlib
import sys
from concurrent.futures import ProcessPoolExecutor

import torch
from chains import NAMESPACE, chain

import torchwick

sys.path.append(str(pathlib.Path(__file__).parent.parent))
from fuzzing import start_fuzzing

BATCH = 400
ROUNDINGS = 4


def outcome(function, arguments):
    try:
        return function(**arguments)
    except Exception as error:
        return type(error)


def is_close(got, want, terms):
    """Floats may be a rounding apart, or a few at the scale of any terms that were added up."""
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return False
    if not want.is_floating_point():
        return torch.equal(got, want)
    limits = torch.finfo(want.dtype)
    sizes = [term.double().nan_to_num(0, 0, 0).abs().sum().item() for term in ([want, *terms] if terms else [])]
    absolute = limits.eps * (limits.tiny + min(ROUNDINGS * sum(sizes), limits.max))
    return torch.allclose(got.double(), want.double(), limits.eps, absolute, equal_nan=True)


def difference(steps, arguments, got, want):
    """Each step is judged from the compiled results before it, so that no later one magnifies a rounding."""
    if isinstance(got, type) or isinstance(want, type):
        return None if got is want else f"it gives {got}, and eager {want}"
    values = NAMESPACE | arguments
    for (name, (expression, terms)), result in zip(steps.items(), got):
        expected = eval(expression, values)
        if not is_close(result, expected, [values[term] for term in terms]):
            return f"{name} = {expression} is {result}, and in eager {expected}"
        values[name] = result
    return None


def verdict(seed):
    program, namespace = chain(seed), dict(NAMESPACE)
    exec(compile(program.source, f"chain_{seed}.py", "exec"), namespace)
    compiled = torchwick.compile(namespace["main"])
    for arguments in program.calls:
        got, want = outcome(compiled, arguments), outcome(namespace["main"], arguments)
        if found := difference(program.steps, arguments, got, want):
            return "WRONG", f"seed {seed}: {found}\n{program.source}\n{arguments}\n"
    stats = torchwick.stats(compiled)
    return "native" if stats.kernels else "without native code" if stats.compiles else "always raises", ""


def verdicts(seeds, jobs):
    """Machine code is never unloaded, so each batch gets new processes. One that crashes ends the run."""
    for start in range(0, len(seeds), BATCH):
        with ProcessPoolExecutor(jobs, multiprocessing.get_context("fork"), faulthandler.enable) as pool:
            yield from pool.map(verdict, seeds[start : start + BATCH])


def main():
    seeds, jobs = start_fuzzing("fuzz_numerics", __doc__, count=5_000)
    torch.set_printoptions(precision=10, threshold=12, edgeitems=2, linewidth=200)
    counts = collections.Counter()
    for kind, report in verdicts(seeds, jobs):
        counts[kind] += 1
        if report:
            print(report, flush=True)
    print(", ".join(f"{count} {kind}" for kind, count in counts.most_common()))
    return int("WRONG" in counts)


if __name__ == "__main__":
    sys.exit(main())
