"""Random `for` loops over tensors, rolled wherever they can be, against eager: values, aliasing and gradients."""

import argparse
import pathlib
import random
import sys
import warnings

import torch

import torchwick
from torchwick.frontend.control_flow import rolling

sys.path.append(str(pathlib.Path(__file__).parent.parent))
from oracle import assert_same, outcome
from strictness import raise_faults

HEADS = ["range(n)"] * 3 + ["range(1, n)", "range(n - 1, -1, -1)", "range(0, n, 2)"]
POSITIONS = ["t"] * 3 + ["t - 1", "-t", "n - 1 - t", "t // 2", "0"]
OPERANDS = ["a", "a", "b", "c", "w", "x[{i}]", "x[{i}]", "y[:, {i}]"] * 3 + ["out[{i}]", "b.t().t()"]
FORMULAS = ["({e} + {e} * 0.5).sin()", "({e} * {e}).sin()", "({e} @ w).tanh()", "{e}.cos()"] * 4
FORMULAS += ["({e} * 0.1 * t).cos()", "{e}.detach()", "torch.rand(2, 2)"]
STATEMENTS = ["a = {e}", "b = {e}", "c = {e}"] * 5 + ["ys.append({e})", "out[{i}] = {e}"] * 2
STATEMENTS += ["out[{i}] += {e}", "a, b = b, a", "a = b = {e}", "b, c = a, b", "b += {e} * 0.1", "if t > 0: a = {e}"]
STATEMENTS += ["if t % 2: a = {e}", "if a.sum() > 0: b = {e}", "for u in range(n): a = (a + x[u] * {e}).sin()"]
AFTERWARDS = ["pass"] * 3 + ["if not a.requires_grad: a.add_(1)", "out.mul_(2)"]
RESULTS = ["a", "b", "c", "out", "torch.stack(ys, 1)", "torch.cat(ys)", "a is b"]
PROGRAM = """\
def program(x, y, w, a, b):
    n, a, c, out, ys = len(x), a * 1, b * 2, torch.zeros_like(x), [w * 1]
    for t in {head}:
        {body}
    {afterwards}
    return {results},
"""


class Writer:
    """Fills each {e} of a template with an expression, and each {i} with a position."""

    def __init__(self, seed):
        self.random, self.depth = random.Random(seed), 0

    def __getitem__(self, kind):
        self.depth += 1
        is_leaf = self.depth > 2 or self.random.random() < 0.15
        text = self.random.choice(POSITIONS if kind == "i" else OPERANDS if is_leaf else FORMULAS).format_map(self)
        self.depth -= 1
        return text

    def program(self):
        choose = self.random.choice
        body = "\n        ".join(choose(STATEMENTS).format_map(self) for _ in range(self.random.randint(1, 4)))
        results = ", ".join(self.random.sample(RESULTS, self.random.randint(1, 4)))
        return PROGRAM.format(head=choose(HEADS), body=body, afterwards=choose(AFTERWARDS), results=results)


def observe(function, operands, tracked):
    operands = [tensor.clone().requires_grad_(wanted) for tensor, wanted in zip(operands, tracked)]
    torch.manual_seed(0)
    results = function(*operands)
    tensors = list(filter(torch.is_tensor, results))
    storages = [tensor.untyped_storage().data_ptr() for tensor in tensors + operands]
    if losses := [tensor.square().sum() for tensor in tensors if tensor.requires_grad]:
        sum(losses).backward()
    gradients = [None if tensor.grad is None else tensor.grad.contiguous() for tensor in operands]
    return results, list(map(storages.index, storages)), [tensor.detach() for tensor in operands], gradients


def is_right(seed):
    writer, namespace = Writer(seed), {"torch": torch}
    exec(source := writer.program(), namespace)
    functions = torchwick.compile(namespace["program"], dynamic=seed % 2 == 0), namespace["program"]
    tracked = [seed % 4 < 2 and writer.random.random() < 0.6 for _ in range(5)]
    for length in (6, 7):
        torch.manual_seed(seed)
        operands = torch.randn(length, 2, 2), torch.randn(2, length, 2), *torch.randn(3, 2, 2)
        try:
            assert_same(*(outcome(observe, each, operands, tracked) for each in functions), atol=2e-3, rtol=2e-3)
        except AssertionError as error:
            print(f"seed {seed}, length {length}: {error}\n{source}", flush=True)
            return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=2000)
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    raise_faults()
    rolling._FEWEST_FIXED_PASSES = rolling._FEWEST_PASSES_IN_PYTHON = rolling._FEWEST_FIXED_OPS = 0
    wrong = sum(not is_right(seed) for seed in range(options.first, options.first + options.count))
    print(f"{options.count} programs, {wrong} wrong")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
