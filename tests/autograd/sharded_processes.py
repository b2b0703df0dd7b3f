"""One of the processes of `test_distributed.py`, for `DTensor` and for collectives that stay in a graph."""

import functools
import sys

import pytest
import torch
import torch.distributed as dist
from autograd import two_processes
from oracle import assert_compiled, assert_same
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, parallel

import torchwick

WIDTH, HEAD = 24, 4
TOLERANCE = {"rtol": 1e-4, "atol": 1e-5}


@functools.cache
def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def collectives_so_far():
    return dist.group.WORLD._get_sequence_number_for_group()


def compare(scenario, fullgraph=True, compiles=None, is_compiled=True, counts=True):
    """Also that it makes as many collectives as eager does."""
    wrapped, outcomes = [], []

    def wrap(function):
        wrapped.append(torchwick.compile(function, fullgraph=fullgraph))
        return wrapped[-1]

    for each in (lambda function: function, wrap if is_compiled else lambda function: function):
        torch.manual_seed(0)
        before = collectives_so_far()
        outcomes.append((scenario(each), counts and collectives_so_far() - before))
    assert_same(*reversed(outcomes), **TOLERANCE)
    for compiled in wrapped:
        assert_compiled(compiled, compiles, native=True)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        normed = self.first(x)
        heads = [layer(normed).unflatten(-1, (-1, HEAD)).transpose(1, 2) for layer in (self.q, self.k, self.v)]
        x = x + self.out(nn.functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.second(x))))


def in_tensor_parallel():
    model = nn.Sequential(Block(), Block())
    plan = {name: parallel.ColwiseParallel() for name in ("q", "k", "v", "up")}
    for block in model:
        parallel.parallelize_module(block, mesh(), plan | dict.fromkeys(("out", "down"), parallel.RowwiseParallel()))
    return model


def fully_sharded():
    model = nn.Sequential(Block(), Block())
    for part in (*model, model):
        fully_shard(part, mesh=mesh())
    torch.manual_seed(dist.get_rank())
    return model


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def training(make, steps=4, wraps_the_step=False):
    def scenario(wrap):
        model = make()
        optimizer = torch.optim.SGD(model.parameters(), 0.05, foreach=False)
        forward = model if wraps_the_step else wrap(model)

        def step(x):
            loss = forward(x).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        step = wrap(step) if wraps_the_step else step
        losses = [step(torch.randn(2, 6, WIDTH)) for _ in range(steps)]
        return losses, [whole(weight.detach()) for weight in model.parameters()]

    return scenario


def inference(wrap):
    model = wrap(in_tensor_parallel().eval())
    with torch.no_grad():
        return [model(torch.randn(2, length, WIDTH)) for length in (6, 6, 9)]


def dtensors_in_and_out(wrap):
    @wrap
    def run(x, weight):
        product = (x.relu() @ weight.T).redistribute(placements=[Replicate()])
        assert product.placements == (Replicate(),) and x.placements != (Shard(0),) and product.shape[0] == 5
        return product.tanh(), x * 2, DTensor.from_local(x.to_local().sum(1), x.device_mesh, [Partial()]).full_tensor()

    x, weight = (distribute_tensor(torch.randn(rows, 6), mesh(), [Shard(1)]).requires_grad_() for rows in (5, 4))
    seen = []
    for _ in range(2):
        results = run(x, weight)
        gradients = torch.autograd.grad(sum(whole(result).sum() for result in results), [x, weight])
        seen += [(type(each), getattr(each, "placements", None), whole(each).detach()) for each in results[:2]]
        seen += [results[2].detach() + 0, *map(whole, gradients)]
    return seen


def in_one_graph(wrap):
    count = dist.get_world_size()

    @wrap
    def run(x, total):
        mine = x.sin() + dist.get_rank()
        dist.all_reduce(mine, op=dist.ReduceOp.MAX)
        dist.broadcast(total, src=1)
        parts = [torch.empty_like(x) for _ in range(count)]
        dist.all_gather(parts, mine * x + total)
        swapped = torch.empty(count * len(x))
        dist.all_to_all_single(swapped, torch.cat(parts) + dist.get_rank())
        return functional.all_reduce(swapped * 2, "sum", dist.group.WORLD) + 1

    torch.manual_seed(dist.get_rank())
    total = torch.randn(3)
    return [run(torch.randn(3), total) for _ in range(25)], total


def looks_up(table, positions):
    table = table[positions[:1]] + table
    dist.all_reduce(table)
    return table[positions] * 2


def failures_before_and_after():
    outcomes = []
    for run in (looks_up, torchwick.compile(looks_up)):
        before = collectives_so_far()
        calls = [torch.tensor(positions) for positions in ([0, 1], [7, 1], [0, 7], [2, 2])]
        results = [two_processes._failure(run, torch.arange(3.0), positions) for positions in calls]
        outcomes.append((results, collectives_so_far() - before))
    assert_same(*outcomes)


def a_failure_under_fullgraph():
    compiled, before = torchwick.compile(looks_up, fullgraph=True), collectives_so_far()
    with pytest.raises(torchwick.Error, match="failed after one of its collectives"):
        compiled(torch.ones(3), torch.tensor([0, 7]))
    assert collectives_so_far() == before + 1


def a_repeated_forward_pass():
    """Anomaly mode repeats it. A second derivative cannot be had, and must not pass for zero."""
    model, x, counts = in_tensor_parallel(), torch.randn(2, 6, WIDTH, requires_grad=True), []
    compiled = torchwick.compile(model, fullgraph=True)
    for run in (model, compiled):
        before, loss = collectives_so_far(), run(x).square().mean()
        with torch.autograd.set_detect_anomaly(True, check_nan=False):
            counts.append((torch.autograd.grad(loss, x)[0] + 0, collectives_so_far() - before))
    assert_same(*counts, **TOLERANCE)
    with pytest.raises(torchwick.Error, match="no second derivative"):
        torch.autograd.grad(compiled(x).sum(), x, create_graph=True)


def one_process_compiles_again():
    """The others wait in their next collective meanwhile."""

    def scenario(wrap):
        model = wrap(in_tensor_parallel())
        results = []
        for count in range(3):
            if count == dist.get_rank():
                torchwick.reset()
            results.append(model(torch.ones(2, 6, WIDTH)).detach() + 0)
        return results

    compare(scenario)


SCENARIOS = {
    "tensor parallel": lambda: compare(training(in_tensor_parallel, steps=24), compiles=1),
    "tensor parallel, with one process compiled": lambda: compare(
        training(in_tensor_parallel), is_compiled=dist.get_rank() == 0
    ),
    "tensor parallel, the whole step": lambda: compare(training(in_tensor_parallel, wraps_the_step=True), False),
    "fully_shard": lambda: compare(training(fully_sharded), fullgraph=False),
    "inference": lambda: compare(inference, compiles=2),
    "DTensors in and out": lambda: compare(dtensors_in_and_out, compiles=1, counts=False),
    "in one graph": lambda: compare(in_one_graph, compiles=1),
    "failures before and after": failures_before_and_after,
    **{
        each.__name__: each for each in (a_failure_under_fullgraph, a_repeated_forward_pass, one_process_compiles_again)
    },
}


if __name__ == "__main__":
    two_processes.main(*sys.argv[1:], SCENARIOS)
