"""`nonzero`, reads and writes through a mask, `bincount` and `topk`, as native code."""

import pytest
import torch
from oracle import assert_compiled, assert_same, cases, check_native

import torchwick


def rewritten(x):
    y, mask = x.clone(), x > 0
    y[mask] = x[mask].sqrt()
    y[:, mask[0, :, 0]] += 1
    return y


def with_gradient(x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(x[x > 0].square().sum() + x[:, x[0] > 0].sum(), x)


COUNTED = {
    "nonzero": lambda x: x.relu().nonzero(),
    "where": lambda x: torch.where(x.permute(2, 0, 1) > 0.5),
    "a mask of all": lambda x: x[x > 0] * 2,
    "a mask of rows": lambda x: x[x[..., 0] > 0].sum(0),
    "a mask of columns": lambda x: x[:, :, x[0, 0] > 0],
    "a mask that is broadcast": lambda x: x.masked_select(x[0] > 0),
    "bincount": lambda x: (x.flatten().abs() * 9).int().bincount(),
    "bincount with weights": lambda x: (x.flatten().abs() * 2).long().bincount(x.flatten(), 50),
    "writes": rewritten,
    "a gradient": with_gradient,
}


@cases("function", COUNTED)
def test_natively_and_for_any_count(function, each_vector_shape):
    compiled = torchwick.compile(function, fullgraph=True, dynamic=True)
    with torch.no_grad():
        for shape in ((5, 37, 21), (5, 37, 21), (3, 41, 30)):
            x = torch.randn(shape)
            assert_same(compiled(x), function(x), atol=1e-4, rtol=1e-4)
    assert_compiled(compiled, compiles=1, native=True)


@pytest.mark.parametrize("length", [1, 2, 16, 33])
def test_every_count_of_a_short_mask(length):
    def pick(x, count):
        return x[torch.arange(length).flip(0) < count]

    compiled, x = torchwick.compile(pick, fullgraph=True), torch.randn(length)
    for count in map(torch.tensor, range(length, -1, -1)):
        assert_same(compiled(x, count), pick(x, count))
    assert_compiled(compiled)


def test_bad_data_raises_as_in_eager():
    def assign(x, values):
        x[x > 0] = values

    count, put = torchwick.compile(torch.bincount), torchwick.compile(assign)
    count(torch.tensor([1, 4]))
    put(torch.ones(3), torch.zeros(3))
    with pytest.raises(RuntimeError, match="non-negative"):
        count(torch.tensor([-1, 4]))
    with pytest.raises(RuntimeError, match="shape mismatch"):
        put(x := torch.tensor([1.0, -1, 1]), torch.zeros(3))
    assert x.tolist() == [1, -1, 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int16])
@pytest.mark.parametrize(("count", "dim", "largest"), [(1, -1, True), (3, 0, False), (8, 1, True)])
def test_topk_orders_ties_as_eager_does(dtype, count, dim, largest):
    x = torch.randn(40, 30, 9) * 20
    x[::3, ::4, 2] = torch.nan
    check_native(lambda x: x.topk(count, dim, largest), x.to(dtype))
