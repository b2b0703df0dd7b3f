"""Scatters, dropout masks, and writes to the caller's tensors that are made in place."""

import pytest
import torch
from oracle import assert_compiled, assert_same, cases, check_native
from torch.nn import functional

import torchwick
from torchwick.llvm import workspace

SCATTERS = {
    "rows, repeated": lambda x, at, y: x.index_put((at,), y, accumulate=True),
    "columns, from the end": lambda x, at, y: x.t().index_put((torch.arange(20)[:, None], at - 9), y[0, :1]),
    "one value": lambda x, at, y: x.index_put((at,), y[0, 0]),
    "index_add": lambda x, at, y: x.index_add(0, at, y, alpha=2),
    "scatter_add, to one place": lambda x, at, y: x.scatter_add(0, at[:1, None].expand(30, 20), y),
    "scatter_add, in one dimension": lambda x, at, y: x[:, 0].clone().scatter_add(0, at, y[:, 0]),
    "scatter": lambda x, at, y: x.scatter(1, at[:9, None], 7.0),
    "what it reads, it writes": lambda x, at, y: (z := x * 2).scatter_add_(0, at[:, None], z.gather(0, at[:, None])),
}


@cases("scatter", SCATTERS)
def test_scatters(each_vector_shape, scatter):
    check_native(scatter, torch.randn(9, 20), torch.randint(9, [30]), torch.randn(30, 20))


@pytest.mark.parametrize("position", [9, -1])
def test_a_bad_position_raises_and_writes_nothing(position):
    compiled, cache = torchwick.compile(lambda cache, at, row: cache.index_copy_(0, at, row)), torch.zeros(9, 4)
    compiled(cache, torch.tensor([2]), torch.ones(1, 4))
    before = cache.clone()
    with pytest.raises(IndexError):
        compiled(cache, torch.tensor([position]), torch.ones(1, 4))
    assert cache.equal(before) and before.sum() == 4
    assert_compiled(compiled, native=True)


@pytest.mark.parametrize("shape", [(7,), (3, 50, 70), (129, 64)])
def test_dropout_draws_eagers_masks_and_leaves_eagers_state(each_vector_shape, shape):
    def dropped(x):
        return functional.dropout(x, 0.1) + 1, functional.dropout(x.transpose(0, -1), 0.7)

    compiled, x, seen = torchwick.compile(dropped, fullgraph=True), torch.randn(shape), []
    for run in (compiled, dropped):
        torch.manual_seed(3)
        seen.append((torch.randn(3), run(x), run(x), torch.get_rng_state()))
    assert_same(*seen)
    assert_compiled(compiled, native=True)


def swap(a, b):
    kept = a.clone()
    a.copy_(b + 1)
    b.copy_(kept * 2)


def averages(a, b):
    a.lerp_(b, 0.1)
    b.mul_(0.9).addcmul_(a, a)
    return a.sum()


WRITES = {
    "a swap": swap,
    "one after the other": averages,
    "from its own transpose": lambda a, b: a.copy_(a.t() * b),
    "from its own product": lambda a, b: a.sub_(a @ b, alpha=0.01),
    "from its own rows": lambda a, b: a.div_(a.abs().sum(1, keepdim=True)),
    "the old value is read later": lambda a, b: (old := a * 1, a.add_(b), old.flip(0) + a)[2],
    "a part": lambda a, b: (a[3:5].copy_(b[:2]), a.sum(0))[1],
}


@cases("write", WRITES)
def test_writes_to_arguments(write):
    check_native(write, torch.randn(70, 70), torch.randn(70, 70), rtol=1e-4, atol=1e-3)


def test_an_optimizer_is_one_pass_and_needs_no_copy_of_the_weights():
    weight = torch.nn.Parameter(torch.randn(1000, 1000))
    weight.grad, optimizer = torch.randn(1000, 1000), torch.optim.AdamW([weight])
    optimizer.step()
    workspace.release_all()

    @torchwick.compile(fullgraph=True)
    def step(x):
        loss = x.sum()
        optimizer.step()
        return loss.item()

    assert step(torch.ones(3)) == 3
    # The loss; eager's check that the step size fits in float32; the pass; the count, which waits for that check.
    assert torchwick.stats(step).kernels <= 4
    assert workspace.borrow(0).size < weight.nbytes / 100
