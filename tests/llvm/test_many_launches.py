"""Many launches run from a table, and do all that they would if each were written out."""

import pytest
import torch
from oracle import assert_compiled, assert_same

import torchwick
from torchwick.llvm import launcher

pytestmark = pytest.mark.usefixtures("without_disk_cache")


@pytest.fixture
def without_disk_cache(monkeypatch):
    monkeypatch.setenv("TORCHWICK_CACHE_MB", "0")


@pytest.fixture
def tables(monkeypatch):
    """The number of rows of each."""
    lengths, each_row = [], launcher.each_row
    monkeypatch.setattr(launcher, "each_row", lambda k, rows: lengths.append(len(rows)) or each_row(k, rows))
    return lengths


def layers(x, weights):
    for weight in weights:
        x = (x @ weight).softmax(1) - x.mean(0)
    return x


def square_weights(count):
    return [torch.nn.Parameter(torch.randn(64, 64), requires_grad=False) for _ in range(count)]


@pytest.mark.parametrize("dynamic", [False, True])
def test_small_and_shared_kernels(tables, dynamic):
    compiled, weights = torchwick.compile(layers, dynamic=dynamic), square_weights(15)
    for rows in (3, 700):
        x = torch.randn(rows, 64)
        assert_same(compiled(x, weights), layers(x, weights), atol=1e-4, rtol=1e-3)
    assert_compiled(compiled, 1 if dynamic else 2, native=True)
    assert len(tables) == torchwick.stats(compiled).compiles


def test_a_failed_check_leaves_the_arguments_alone(tables):
    def program(x, weights, rows, total):
        total += layers(x, weights)[rows]

    compiled, weights, x = torchwick.compile(program), square_weights(15), torch.randn(5, 64)
    compiled(x, weights, torch.tensor([4]), total := torch.zeros(1, 64))
    assert_same(total, layers(x, weights)[4:].clone(), atol=1e-4, rtol=1e-3)
    before = total.clone()
    with pytest.raises(IndexError):
        compiled(x, weights, torch.tensor([5]), total)
    assert total.equal(before) and tables


def test_each_side_of_a_branch(tables):
    def program(x, weights):
        return layers(x, weights[:8]) if x.sum() > 0 else layers(-x, weights[8:])

    compiled, weights = torchwick.compile(program, fullgraph=True), square_weights(16)
    for x in (torch.rand(90, 64), -torch.rand(90, 64)):
        assert_same(compiled(x, weights), program(x, weights), atol=1e-4, rtol=1e-3)
    assert_compiled(compiled, 1, native=True)
    assert tables
