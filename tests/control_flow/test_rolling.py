"""Python loops that become one scan, and those that must not."""

import pathlib
import subprocess
import sys

import pytest
import torch
from oracle import assert_compiled, assert_same, cases, outcome
from torch import nn

import torchwick

CELL = nn.LSTMCell(3, 3).requires_grad_(False)


def stacked(x, h):
    states = []
    for t in range(x.shape[0]):
        h = (h * 0.5 + x[t]).tanh()
        states.append(h)
    return torch.stack(states, dim=1), h


def over_rows(x, h):
    state = None
    for row in x:
        state = CELL(row * h, state)
    return state


def concatenated(x, h):
    x, parts = x.transpose(0, 1), [h]
    for t in range(1, x.size(1)):
        h = h * 0.5 + x[:, t] - x[:, t - 1]
        parts.append(h[:, :2])
    return torch.cat(parts, -1)


def backwards_into_a_buffer(x, h):
    returns = torch.zeros_like(x)
    for t in range(len(x) - 1, -1, -1):
        h = x[t] + 0.9 * h
        returns[t] = h
    return returns


def in_steps_of_two(x, h):
    out = x.clone()
    for t in range(0, len(x), 2):
        out[t, 0] += h.sum(0)
        h = h * x[-1 - t].cos()
    return out, h


def handing_on(x, h):
    previous = x[0] * 1
    for _ in range(len(x)):
        h, previous = (h - previous * 0.5).sin(), h
    return h, previous


def under_two_names(x, h):
    with torch.autocast("cpu", enabled=False):
        for t in range(len(x)):
            last = h = (h + x[t]).sin()
    return last is h, h


def nested(x, h):
    for t in range(len(x)):
        for u in range(len(x)):
            h = h * 0.9 + x[t] * x[u] * 0.01
    return h


def with_the_counter(x, h):
    for t in range(len(x)):
        h = h * 0.5 + x[t] * (0.1 * t)
    return h


ROLLED = [stacked, over_rows, concatenated, backwards_into_a_buffer, in_steps_of_two, handing_on, under_two_names]


def operands(length, takes_gradients=False):
    return torch.randn(length, 2, 3, requires_grad=takes_gradients), torch.randn(2, 3, requires_grad=takes_gradients)


@pytest.mark.parametrize("program", [*ROLLED, nested, with_the_counter])
def test_two_compiles_serve_every_length(program):
    compiled = torchwick.compile(program, fullgraph=True)
    for length in (6, 9, 12, 51, 200):
        args = operands(length)
        assert_same(compiled(*args), program(*args), atol=1e-4, rtol=1e-4)
    assert_compiled(compiled, compiles=2, native=True)


@pytest.mark.parametrize("program", ROLLED)
def test_gradients(program):
    def gradients(function, args):
        results = [part for part in torch.utils._pytree.tree_leaves(function(*args)) if torch.is_tensor(part)]
        return torch.autograd.grad(sum(part.square().sum() for part in results), args)

    compiled = torchwick.compile(program, fullgraph=True, dynamic=True)
    for length in (13, 31):
        args = operands(length, takes_gradients=True)
        assert_same(gradients(compiled, args), gradients(program, args), atol=1e-4, rtol=1e-4)
    # Autograd could tell that one result was made from the other, so that loop is unrolled.
    assert_compiled(compiled, compiles=2 if program is handing_on else 1, native=True)


def test_a_long_loop_of_fixed_length_has_few_kernels():
    compiled, args = torchwick.compile(stacked, fullgraph=True), operands(1000)
    assert_same(compiled(*args), stacked(*args))
    assert_compiled(compiled, native=True)
    assert torchwick.stats(compiled).kernels < 10


def reads_its_list(x, h):
    states = [h]
    for t in range(len(x)):
        states.append(states[-1] * x[t])
    return torch.stack(states)


def returns_its_list(x, h):
    states = []
    for t in range(len(x)):
        states.append(x[t] + h)
    return states


def shares_its_list(x, h):
    alias = states = []
    for t in range(len(x)):
        states.append(x[t] + h)
    return torch.stack(states), len(alias)


def counts(x, h):
    total = 0
    for t in range(len(x)):
        h, total = h + x[t], total + 2
    return h, total, t


def differs_at_the_end(x, h):
    for t in range(len(x)):
        h = h.sum() if t == len(x) - 1 else h * x[t]
    return h


def reads_what_it_wrote(x, h):
    out = x.clone()
    for t in range(1, len(x)):
        out[t] = out[t - 1] * 0.5 + h
    return out


def writes_its_argument(x, h):
    for t in range(len(x)):
        x[t] = h
        h += 1
    return h


def keeps_a_view(x, h):
    for t in range(len(x)):
        h = x[t]
    h.zero_()
    return x


def grows(x, h):
    for t in range(len(x)):
        h = torch.cat([h, x[t]])
    return h


def has_an_effect(x, h):
    log = {"passes": 0}
    for t in range(len(x)):
        log["passes"] += 1
        h = h + x[t]
    return h, log


def goes_too_far(x, h):
    for t in range(len(x) + 1):
        h = h + x[t]
    return h


def breaks_before_joining(x, h):
    states = []
    for t in range(len(x)):
        states.append(x[t] + h)
    torchwick.graph_break()
    return torch.stack(states)


UNROLLED = [reads_its_list, returns_its_list, shares_its_list, counts, differs_at_the_end, reads_what_it_wrote]
UNROLLED += [writes_its_argument, keeps_a_view, grows, has_an_effect, goes_too_far, breaks_before_joining]


@cases("program", {program.__name__: program for program in UNROLLED})
def test_loops_whose_passes_may_differ(program):
    compiled = torchwick.compile(program, dynamic=True)
    for length in (5, 7):
        theirs = operands(length)
        mine = [tensor.clone() for tensor in theirs]
        assert_same(outcome(compiled, *mine), outcome(program, *theirs))
        assert_same(mine, list(theirs))
    assert program is goes_too_far or not torchwick.stats(compiled).eager_calls


@pytest.mark.sweep
def test_random_loops():
    command = [sys.executable, pathlib.Path(__file__).with_name("fuzz_loops.py"), "--count", "60"]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stdout + finished.stderr
