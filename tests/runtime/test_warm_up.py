"""`warm_up` compiles without calling."""

import pytest
import torch
from oracle import assert_compiled, assert_same
from torch import nn

import torchwick


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.places, self.mix = nn.Embedding(20, 16), nn.Embedding(40, 16), nn.Linear(16, 16)

    def forward(self, ids, mask):
        x = self.embed(ids) + self.places.weight[: ids.shape[1]]
        x = x * 2 if ids.shape[1] % 8 == 0 else x
        return (self.mix(x) * mask[..., None]).sum(1)


def batch(size, length):
    return torch.randint(20, (size, length)), torch.ones(size, length)


def test_it_changes_nothing():
    seen = []

    def step(x):
        seen.append(x.mul_(2).sum().item())
        print("called")
        return nn.functional.dropout(norm(x))

    norm, x = nn.BatchNorm1d(3), torch.ones(4, 3)
    compiled, state = torchwick.compile(step), torch.get_rng_state()
    assert torchwick.warm_up(compiled, x) is None
    assert not seen and x.eq(1).all() and not norm.num_batches_tracked and torch.get_rng_state().equal(state)
    with torchwick.set_stance("fail_on_recompile"):
        compiled(x)
    assert seen == [24]
    assert_compiled(compiled, compiles=1)


@pytest.mark.parametrize("stance", ["force_eager", "fail_on_recompile", "eager_on_recompile", "eager_then_compile"])
def test_it_compiles_under_any_stance(stance):
    compiled = torchwick.compile(lambda x, scale=1: x.sin() * scale)
    with torchwick.set_stance(stance):
        for _ in range(2):
            torchwick.warm_up(compiled, torch.ones(3), scale=2)
    assert_compiled(compiled, compiles=1, native=True)


def test_the_backward_pass_is_compiled_too():
    compiled, x = torchwick.compile(nn.Sequential(nn.Linear(4, 4), nn.Tanh())), torch.randn(2, 4)
    torchwick.warm_up(compiled, x)
    kernels = torchwick.stats(compiled).kernels
    compiled(x).sum().backward()
    assert torchwick.stats(compiled).kernels == kernels


RANGES = {0: (1, 5), 1: (1, 40)}


@pytest.mark.parametrize("dynamic", [True, {"ids": RANGES, "mask": RANGES}, {"ids": [0, 1], "mask": [0, 1]}])
@pytest.mark.parametrize("example", [(1, 7), (3, 16)])
@torch.no_grad()
def test_no_shape_in_the_range_compiles(example, dynamic):
    model = Encoder()
    compiled = torchwick.compile(model)
    torchwick.warm_up(compiled, *batch(*example), dynamic=dynamic)
    compiles = torchwick.stats(compiled).compiles
    torchwick.warm_up(compiled, *batch(*example), dynamic=dynamic)
    with torchwick.set_stance("fail_on_recompile"):
        for inputs in (batch(size, length) for size in range(1, 6) for length in range(1, 41)):
            assert_same(compiled(*inputs), model(*inputs), atol=1e-4, rtol=1e-4)
    assert_compiled(compiled, compiles, native=True)
    assert compiles <= 10


def test_sizes_that_are_equal_in_the_example_vary_apart():
    compiled = torchwick.compile(lambda pair: pair["a"].sum() + pair["b"].T.sum())
    torchwick.warm_up(
        compiled, pair={"a": torch.ones(4, 4), "b": torch.ones(4, 4)}, dynamic={"pair": {0: (2, 9), 1: (2, 9)}}
    )
    assert compiled(pair={"a": torch.ones(3, 7), "b": torch.ones(3, 7)}) == 42
    assert_compiled(compiled, compiles=1)


def test_a_size_that_python_needs():
    def rows(x):
        return [row * 2 for row in x.unbind()]

    compiled = torchwick.compile(rows)
    with pytest.raises(torchwick.GuardFailed, match="dimension 0 of `x` needs a variant for each size"):
        torchwick.warm_up(compiled, torch.ones(3, 2), dynamic={"x": [0]})
    torchwick.warm_up(compiled, torch.ones(3, 2), dynamic={"x": {0: (1, 4)}})
    with torchwick.set_stance("fail_on_recompile"):
        assert [len(compiled(torch.ones(count, 2))) for count in range(1, 5)] == [1, 2, 3, 4]


def test_what_cannot_be_warmed_up():
    def through_numpy(x):
        return torch.from_numpy((x + 1).numpy().cumsum())

    with pytest.raises(torchwick.GraphBreak, match=r"(?s)cannot be warmed up: `numpy`.*test_warm_up.py"):
        torchwick.warm_up(torchwick.compile(through_numpy), torch.ones(2))
    with pytest.raises(torchwick.GraphBreak, match="raised RuntimeError"):
        torchwick.warm_up(torchwick.compile(torch.mm), torch.ones(2, 3), torch.ones(2, 3))
    with pytest.raises(TypeError, match=r"takes a result of torchwick\.compile"):
        torchwick.warm_up(through_numpy, torch.ones(2))
    with pytest.raises(ValueError, match="`dynamic` names `y`"):
        torchwick.warm_up(torchwick.compile(through_numpy), torch.ones(2), dynamic={"y": [0]})
