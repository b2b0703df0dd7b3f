"""Random chains of views, read and written."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import check

STEPS = [
    lambda x, n: x.transpose(n % x.ndim, -1),
    lambda x, n: x.unsqueeze(n % (x.ndim + 1)),
    lambda x, n: x.narrow(n % x.ndim, x.shape[n % x.ndim] // 3, (x.shape[n % x.ndim] + 1) // 2),
    lambda x, n: x[..., :: n % 3 + 1],
    lambda x, n: x.select(n % x.ndim, -1) if x.ndim > 1 else x,
    lambda x, n: x.flatten(n % x.ndim),
    lambda x, n: x.unflatten(-1, (2, -1)) if x.shape[-1] % 2 == 0 else x,
    lambda x, n: x.diagonal() if x.ndim > 1 else x,
    lambda x, n: x.chunk(2, n % x.ndim)[-1],
]
COPYING_STEPS = [
    lambda x, n: x.unsqueeze(0).expand(2, *x.shape),
    lambda x, n: x.flip(n % x.ndim),
    lambda x, n: x + n,
    lambda x, n: torch.cat([x, -x], n % x.ndim),
    lambda x, n: torch.nn.functional.pad(x, (n % 3, 1)),
    lambda x, n: x.unfold(-1, (x.shape[-1] + 1) // 2, 2),
    lambda x, n: x - x.amax(n % x.ndim, keepdim=True),
]


def chains(steps):
    return st.lists(st.tuples(st.sampled_from(steps), st.integers(0, 11)), max_size=5)


def follow(x, chain):
    for step, number in chain:
        x = step(x, number)
    return x


def numbered():
    return torch.arange(120.0).view(4, 5, 6)


@given(chains(STEPS + COPYING_STEPS))
def test_reads(chain):
    check(lambda x: follow(x * 2, chain) + 1, numbered(), native=True)


@given(chains(STEPS), chains(STEPS), st.booleans())
def test_a_write_shows_in_every_other_view(written, read, is_argument):
    def program(x):
        x = x if is_argument else x + 1
        watcher = follow(x, read)
        before = watcher * 1
        follow(x, written).mul_(-2)
        return before, watcher + 0, x

    check(program, numbered(), native=True)
