"""Runs seeded random differentiable programs, changes their tensors between the passes, and compares with eager."""

import collections
import multiprocessing
import pathlib
import random
import sys

import torch

import torchwick

sys.path.append(str(pathlib.Path(__file__).parent.parent))
from fuzzing import start_fuzzing

CALLS = 4
ARGUMENTS = "x", "y", "w", "v"

PRELUDE = """
import torch
import torch.nn.functional as F

class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.factor = b
        return a * 1

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor.detach(), None

class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a):
        ctx.save_for_backward(a)
        return a * a

    @staticmethod
    def backward(ctx, grad):
        (a,) = ctx.saved_tensors
        return grad * (3 * a if torch.is_grad_enabled() else 2 * a)
"""
EXPRESSIONS = (
    "{a}.sin()", "{a}.tanh()", "{a}.relu()", "({a} / 4).exp()", "{a} + 1", "-{a}", "{a} * 2", "{a}.softmax(-1)",
    "{a} + {b}", "{a} - {b}", "{a} * {b}", "({a} * {b}).cos()", "{a} @ {b} / 3", "F.linear({a}, {b}, {c}[0]) / 3",
    "{a} + {b}.sum(0)", "{a}.detach() * {b}", "{a}.data * {b}", "torch.where({a} > 0, {b}, {c})", "{a}.clone()",
    "F.layer_norm({a}, (3,), {b}[0], {c}[1], eps=0.5)", "torch.cat([{a}[:1], {b}[1:]])", "({a} + {b}).mul_({c})",
    "Scaled.apply({a}, {b}.detach())", "Square.apply({a})", "{a}.t()", "{a}[:]", "{a}.detach()",
)  # fmt: skip
SIDES = ("{a}", "{a}", "torch.zeros(3, 3, dtype=x.dtype)", "{a}.sin()", "{a} * {b}", "{a} + {b}", "Square.apply({a})")
TESTS = ("gate[0] > 0", "gate[1] > 0", "gate[0] > 0 and gate[1] > 0", "gate[0] > 0 or gate[1] > 0")


def program(seed):
    """Its text, and whether it has a branch or a loop."""
    choices, names, lines = random.Random(seed), list(ARGUMENTS), []
    has_branches = choices.random() < 0.4

    def filled(templates):
        return choices.choice(templates).format(**{key: choices.choice(names + names[-2:] * 2) for key in "abc"})

    for number in range(choices.randint(1, 6)):
        name, kind = f"t{number}", choices.random() if has_branches else 1
        if kind < 0.25:
            lines.append(f"{name} = {filled(SIDES)} if {choices.choice(TESTS)} else {filled(SIDES)}")
        elif kind < 0.35:
            lines += [f"if {choices.choice(TESTS)}:", f"    {name}, {name}b = {filled(SIDES)}, {filled(SIDES)}"]
            lines += ["else:", f"    {name}, {name}b = {filled(SIDES)}, {filled(SIDES)}"]
            names.append(f"{name}b")
        elif kind < 0.45:
            lines += [f"{name}, left = {filled(SIDES)}, gate[2]", "while left > 0:"]
            step = choices.choice((f"{name}.sin()", f"{name} + {{b}}", f"Square.apply({name}.tanh() * {{b}})"))
            lines.append(f"    {name}, left = {filled([step])}, left - 1")
        elif kind < 0.5:
            lines.append(f"{name} = {filled(['{a} + (1 if {b}.requires_grad else 2)'])}")
        else:
            lines.append(f"{name} = {filled(EXPRESSIONS)}")
        names.append(name)
    results = {names[-1], *choices.sample(names[len(ARGUMENTS) - 1 :], choices.randint(0, 2))}
    if choices.random() < 0.2:
        lines += [f"if {names[-1]}.requires_grad:", f"    {names[-1]}.sum().backward(retain_graph=True)"]
    lines.append(f"return {', '.join(sorted(results))},")
    body = "".join(f"\n    {line}" for line in lines)
    return f"{PRELUDE}\ndef main(gate, {', '.join(ARGUMENTS)}):{body}\n", has_branches


# Between the passes


def assign(make):
    def change(tensor):
        tensor.data = make(tensor.data)

    return change


def write(action):
    def change(tensor):
        with torch.no_grad():
            action(tensor)

    return change


def release_and_restore(tensor):
    storage = tensor.untyped_storage()
    contents = storage.clone()
    storage.resize_(0)
    storage.resize_(contents.nbytes()).copy_(contents)


def hook(tensor):
    if tensor.requires_grad:
        tensor.register_hook(lambda grad: grad if grad is None else grad.t().contiguous().t() * 2)


UNSEEN_CHANGES = {
    "data = other": assign(lambda data: data * 2),
    "data = transposed": assign(lambda data: data.t().contiguous().t()),
    "data = with gaps": assign(lambda data: data.repeat(1, 2)[:, ::2]),
    "data = stub": assign(lambda data: data.new_ones(1, 1)),
    "data = float32": assign(lambda data: data.float()),
    "release and restore": release_and_restore,
    "hook": hook,
}
WRITES = {
    "data.mul_": lambda tensor: tensor.data.mul_(2),
    "add_": write(lambda tensor: tensor.add_(1)),
    "set_": write(lambda tensor: tensor.set_(tensor * 2)),
    "tracked mul_": lambda tensor: tensor.mul_(2),
}
SEEDS = {
    "plain": lambda seed: seed,
    "transposed": lambda seed: seed.t().contiguous().t(),
    "expanded": lambda seed: seed[:1].expand(3, 3),
    "negated": torch._neg_view,
}


def described(tensors):
    """For each, what autograd knows of it, the first that is the same object, and the first that shares its memory."""

    def first(test):
        return next(place for place, other in enumerate(tensors) if test(other))

    return [
        (
            tensor.requires_grad,
            tensor.is_leaf,
            first(lambda other, tensor=tensor: other is tensor),
            first(lambda other, tensor=tensor: other.untyped_storage() is tensor.untyped_storage()),
            tensor.detach().clone(),
        )
        for tensor in tensors
    ]


def backward_pass(choices, leaves, results, may_repeat, must_retain, steps):
    tracked = [result for result in results if result.requires_grad and result.shape == (3, 3)]
    if not tracked:
        return None
    roots = choices.sample(tracked, choices.randint(1, len(tracked)))
    kind = choices.choice(list(SEEDS))
    seeds = [SEEDS[kind](torch.randn(3, 3, dtype=root.dtype)) for root in roots]
    targets = [tensor for tensor in (*leaves, *results) if tensor.requires_grad]
    targets = choices.sample(targets, choices.randint(1, min(2, len(targets))))
    way = choices.choice(("backward", "backward", "grad", "grad", "twice" if may_repeat else "grad"))
    retains = choices.random() < 0.3 or must_retain
    places = [next(place for place, each in enumerate((*leaves, *results)) if each is x) for x in (*roots, *targets)]
    steps.append(f"{way} from {places[: len(roots)]} to {places[len(roots) :]}, {kind} seeds, retain_graph={retains}")
    if way == "backward":
        torch.autograd.backward(roots, seeds, retain_graph=retains)
        return [None if leaf.grad is None else leaf.grad.clone() for leaf in leaves]
    found = torch.autograd.grad(roots, targets, seeds, retains or way == "twice", way == "twice", allow_unused=True)
    again = [grad.square().sum() for grad in found if grad is not None and grad.requires_grad]
    if way == "twice" and again:
        return found, torch.autograd.grad(again, targets, allow_unused=True, retain_graph=True)
    return found


def observe(seed, wrap):
    """The compiled function, and for each call its steps and what they gave."""
    (text, has_branches), namespace, calls = program(seed), {}, []
    exec(compile(text, f"program_{seed}.py", "exec"), namespace)
    run, kinds = wrap(namespace["main"]), random.Random(-seed).choices(("leaf", "computed", "plain"), k=2)
    for call in range(CALLS):
        choices, steps, seen = random.Random(f"{seed} {call}"), [], []
        calls.append((steps, seen))
        torch.manual_seed(seed + call)
        leaves = [torch.randn(3, 3).double().requires_grad_(kind != "plain") for kind in (*kinds, "leaf", "leaf")]
        args = [leaf + 1 if kind == "computed" else leaf for leaf, kind in zip(leaves, (*kinds, "leaf", "leaf"))]
        gate = torch.tensor([choices.choice((-1, 1)), choices.choice((-1, 1)), choices.randint(0, 2)])
        # A pass on PyTorch's kernels repeats the forward pass, and so does a branch's. They need the inputs' values.
        writes = choices.random() < 0.4
        changes = WRITES if writes else UNSEEN_CHANGES
        steps.append(f"gate {gate.tolist()}, inputs {kinds}")
        try:
            results = run(gate, *args)
            seen.append(described([*args, *results]))
            for passes_left in reversed(range(choices.randint(1, 4))):
                if choices.random() < 0.4 and not (writes and has_branches):
                    name, place = choices.choice(list(changes)), choices.randrange(len(args) + len(results))
                    steps.append(f"{name} on {place}")
                    changes[name]([*args, *results][place])
                    seen.append(None)
                must_retain = has_branches and passes_left > 0  # a branch frees what it saved as a whole
                # After a cast, eager's second derivatives go to another accumulator than its first.
                may_repeat = not writes and all(tensor.dtype is torch.float64 for tensor in (*args, *results))
                seen.append(backward_pass(choices, leaves, results, may_repeat, must_retain, steps))
        except RuntimeError as error:
            seen.append(Raised(error))
    return run, calls


class Raised:
    def __init__(self, error):
        self.text = str(error)[:200]

    def __repr__(self):
        return f"raised: {self.text}"


def agree(got, want):
    if type(got) is not type(want):
        return False
    if isinstance(want, list | tuple):
        return len(got) == len(want) and all(map(agree, got, want))
    if isinstance(want, torch.Tensor):
        is_alike = (got.shape, got.dtype) == (want.shape, want.dtype)
        return is_alike and torch.allclose(got, want, rtol=1e-5, atol=1e-6, equal_nan=True)
    return isinstance(want, Raised) or got == want


def verdict(seed):
    """What became of the program, and a report if it differs from eager."""
    compiled, mine = observe(seed, torchwick.compile)
    for (steps, got), (_, want) in zip(mine, observe(seed, lambda function: function)[1]):
        for step, pair in enumerate(zip(got, want)):
            if not agree(*pair):
                text = program(seed)[0].removeprefix(PRELUDE)
                return "WRONG", f"seed {seed}:{text}{steps[: step + 1]}\ngot  {pair[0]}\nwant {pair[1]}\n"
    stats = torchwick.stats(compiled)
    return "partly eager" if stats.eager_calls else "with breaks" if stats.breaks else "whole", ""


def main():
    seeds, jobs = start_fuzzing("fuzz_gradients", __doc__, count=5_000)
    counts = collections.Counter()
    with multiprocessing.get_context("fork").Pool(jobs, maxtasksperchild=20) as pool:
        for outcome, report in pool.imap_unordered(verdict, seeds, 25):
            counts[outcome] += 1
            print(report, end="", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    return int("WRONG" in counts)


if __name__ == "__main__":
    sys.exit(main())
