"""Runs seeded random programs of views and writes on sliced and aliased arguments, under each entry point.

It compares with eager the results, which tensors share memory, and what the arguments and a weight hold afterwards.
"""

import argparse
import collections
import os
import pathlib
import random
import sys
import warnings

import torch

import torchwick

sys.path.append(str(pathlib.Path(__file__).parent.parent))
from entries import ENTRIES, GRAPHS, TRACES, reloaded
from strictness import raise_faults

CALLS = 4
CAPTURES = ENTRIES | {"dynamic": lambda model, *args: reloaded(torchwick.export(model, args, dynamic=True))}

# Every value is a matrix of integers in float64, so results are exact. `{a}` and `{b}` are earlier values.
SQUARES = [
    "{a}.t()",
    "{a}.contiguous()",
    "{a}.t().contiguous()",
    "{a}.reshape(-1).view({a}.shape)",
    "{a}.flatten().unflatten(0, {a}.shape)",
    "{a}.ravel().view_as({a})",
    "{a}.reshape_as({b})",
    "{a}[None, None].to(memory_format=torch.contiguous_format)[0, 0]",
    "{a}[:1].expand_as({a})",
    "{a}.as_strided({a}.shape, {a}.stride()[::-1])",
    "{a}.detach()",
    "{a}.clone()",
    "{a}.flip(0)",
    "{a}.cumsum(1)",
    "{a} * 2",
    "{a} + {b}",
    "{a} @ {b} % 7",
    "torch.nn.functional.linear({a}[None], {b}, {b}[0])[0] % 7",
    "torch.zeros_like({a}).add_({b})",
    "torch.randint_like({a}, 5)",
    "{a} if {a}.is_contiguous() else {a}.contiguous()",
    "{a} * 2 if {a} is {b} else {a} + 1",
]
PARTS = [
    "{a}",
    "{a}",
    "{a}[0]",
    "{a}[:, 1]",
    "{a}[1:, :2]",
    "{a}.diagonal()",
    "{a}.reshape(-1)[::2]",
    "{a}[:2].flatten()",
]
WRITES = ["{part}.add_(1)", "{part}.mul_(2)", "{part}.neg_()", "{part}.fill_(3)", "{part}.sub_({b}[1, 1] * 2)"]
WRITES += ["{a}.copy_({b} + 1)", "{a}[0] = {b}[:, 2] * 3", "{a}.clamp_({b} % 5)"]

# Each takes a square matrix of side `n` out of one of side `2 * n`.
LAYOUTS = {
    "dense": lambda m, n: m.view(-1)[: n * n].view(n, n),
    "shifted": lambda m, n: m.view(-1)[2 : n * n + 2].view(n, n),
    "transposed": lambda m, n: m.view(-1)[: n * n].view(n, n).t(),
    "corner": lambda m, n: m[:n, :n],
    "middle": lambda m, n: m[1 : n + 1, 1 : n + 1],
    "every other": lambda m, n: m[::2, 1::2],
    "columns": lambda m, n: m[n:, :n].t(),
    "expanded": lambda m, n: m[0, :n].expand(n, n),
    "sliding": lambda m, n: m[0].unfold(0, n, 1)[:n],
}
RELATIONS = ["apart", "apart", "one memory", "identical", "the weight"]


def program(rng):
    names, lines = ["x", "y", "x", "y", "self.weight"], []

    def filled(template):
        a, b = rng.choice(names[-3:] + names), rng.choice(names)
        return template.format(a=a, b=b, part=rng.choice(PARTS).format(a=a))

    for number in range(rng.randint(2, 7)):
        if rng.random() < 0.3:
            lines.append(filled(rng.choice(WRITES)))
        else:
            lines.append(f"v{number} = {filled(rng.choice(SQUARES))}")
            names.append(f"v{number}")
    lines.append("return " + ", ".join(filled(rng.choice(["{part}", "{a} - {b}"])) for _ in range(2)))
    return "def forward(self, listed, y):\n    x = listed[0]\n" + "".join(f"    {line}\n" for line in lines)


def model_of(source):
    namespace = {"torch": torch}
    exec(compile(source, "program.py", "exec"), namespace)
    model = type("Model", (torch.nn.Module,), {"forward": namespace["forward"]})()
    model.register_buffer("weight", torch.zeros(3, 3, dtype=torch.float64))
    return model


def arguments(call, module):
    """The two arguments, and all the memory that the call can reach."""
    first, second, relation = call
    memories = [torch.arange(start, start + 36, dtype=torch.float64).view(6, 6) for start in (0, 40)]
    module.weight.copy_(torch.arange(9).view(3, 3))
    x, y = LAYOUTS[first](memories[0], 3), LAYOUTS[second](memories[relation == "apart"], 3)
    of_weight = module.weight if second == "dense" else module.weight.t()
    return ([x], {"identical": x, "the weight": of_weight}.get(relation, y)), [*memories, module.weight]


def observed(run, call, module):
    args, memories = arguments(call, module)
    torch.manual_seed(0)
    results = run(*args)
    storages = [tensor.untyped_storage().data_ptr() for tensor in (*memories, *results)]
    return [tensor.tolist() for tensor in (*memories, *results)], list(map(storages.index, storages))


def eager(source, call):
    """None where eager raises, as it does for a write to an expanded tensor, or has no one answer."""
    model = model_of(source)
    writes_to_repeats = "sliding" in call and any(word in source for word in ("_(", "] = "))
    try:
        return None if writes_to_repeats else observed(model, call, model)
    except RuntimeError:
        return None


def may_refuse(source, entry):
    """A program takes any layout, unless Python decided something from it. A bare graph takes only the example's."""
    asks = " is " in source or "is_contiguous" in source or ("memory_format" in source and entry in TRACES)
    may_overreach = entry == "dynamic" and "as_strided" in source  # at sizes that are not square, which `save` refuses
    return asks or may_overreach or entry in GRAPHS


def verdicts(seed):
    """For each call of one program under one entry point: the outcome, and the example and the call."""
    rng, entry = random.Random(seed), entry_for(seed)
    source = program(rng)
    calls = [(*rng.choices(list(LAYOUTS), k=2), rng.choice(RELATIONS)) for _ in range(4 * CALLS)]
    calls[0] = rng.choice([calls[0], ("dense", "dense", "apart")])
    wanted = [(call, want) for call in calls if (want := eager(source, call))][:CALLS]
    if not wanted:
        return
    model, example = model_of(source), wanted[0][0]
    try:
        run = CAPTURES[entry](model, *arguments(example, model)[0])
    except torchwick.Error as error:
        yield "refused" if may_refuse(source, entry) else f"FAILED to capture: {error}", example, example
        return
    for call, want in wanted:
        try:
            got = observed(run, call, run if isinstance(run, torch.nn.Module) else model)
            outcome = "agreed" if got == want else "FAILED to agree"
        except torchwick.GuardFailed as error:
            outcome = "refused" if may_refuse(source, entry) else f"FAILED by refusing: {error}"
        except Exception as error:
            outcome = f"FAILED with {error!r}"
        yield outcome, example, call


def entry_for(seed):
    return random.Random(-seed).choice([*CAPTURES, "export", "loaded export", "loaded export"])


def fuzz(seeds):
    """Prints each failure, and gives the number of calls with each outcome."""
    counts = collections.Counter()
    with warnings.catch_warnings(action="ignore"):
        for seed in seeds:
            for outcome, example, call in verdicts(seed):
                counts[outcome.split()[0]] += 1
                if outcome.startswith("FAILED"):
                    print(f"seed {seed}, {entry_for(seed)}: {outcome}\nexample {example}, call {call}")
                    print(program(random.Random(seed)), flush=True)
                    break
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=5000)
    options = parser.parse_args()
    raise_faults()
    torch.set_num_threads(1)
    os.environ["TORCHWICK_CACHE_MB"] = "0"
    counts = fuzz(range(options.first, options.first + options.count))
    print(", ".join(f"{count} calls {outcome}" for outcome, count in counts.most_common()))
    return int("FAILED" in counts)


if __name__ == "__main__":
    sys.exit(main())
