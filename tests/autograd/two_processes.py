"""One of the two processes of `test_distributed.py`. It prints the outcome of each scenario as a line of JSON."""

import datetime
import json
import sys
import traceback
import warnings

import torch
import torch.distributed as dist
from autograd.checks import compare, gradients
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel

import torchwick


class Net(nn.Module):
    def __init__(self, has_spare):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Dropout(0.2), nn.Linear(6, 1))
        self.spare = nn.Linear(4, 1) if has_spare else None

    def forward(self, x, uses_spare):
        return self.body(x) + self.spare(x) if uses_spare else self.body(x)


def data_parallel(place, finds_unused=False):
    def scenario(wrap):
        net = Net(finds_unused)
        model = DistributedDataParallel(wrap(net) if place == "around" else net, find_unused_parameters=finds_unused)
        model = wrap(model) if place == "compiled" else model
        optimizer, seen = optim.SGD(net.parameters(), 0.1, momentum=0.9), []

        def step(xs, uses_spare):
            with model.no_sync():
                model(xs[0], uses_spare).square().mean().backward()
            local = gradients(net)
            loss = model(xs[1], uses_spare).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return local, loss.detach()

        step = wrap(step) if place == "inside" else step
        torch.manual_seed(dist.get_rank())
        for count in range(4):
            seen.append(step(torch.randn(2, 5, 4), finds_unused and count == 1 + dist.get_rank()))
        weights = [torch.empty(6, 4) for _ in range(2)]
        dist.all_gather(weights, net.body[0].weight.detach())
        assert torch.equal(*weights)
        if place == "inside" and hasattr(step, "torchwick_compiler"):
            assert _runs_no_matmul_eagerly(lambda: step(torch.randn(2, 5, 4), False))
        elif place == "inside":
            step(torch.randn(2, 5, 4), False)
        return seen, dict(net.state_dict())

    return lambda: compare(scenario, fullgraph=place != "inside")


def _runs_no_matmul_eagerly(step):
    with torch.profiler.profile() as profile:
        step()
    return {"aten::mm", "aten::addmm"}.isdisjoint(event.name for event in profile.events())


def collectives(scenario):
    def counted(wrap):
        group = dist.group.WORLD
        before = group._get_sequence_number_for_group()
        torch.manual_seed(dist.get_rank())
        return scenario(wrap), group._get_sequence_number_for_group() - before

    return lambda: compare(counted, fullgraph=False, native=False)


def in_order(wrap):
    @wrap
    def run(x):
        first, second = x.sin() * dist.get_rank(), x.cos()
        dist.all_reduce(first)
        pending = dist.all_reduce(second, dist.ReduceOp.MAX, async_op=True)
        third = first / dist.get_world_size() + x
        dist.broadcast(third, 1)
        pending.wait()
        dist.barrier()
        parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, second * third + x)
        return torch.cat(parts) * 2

    return [run(torch.randn(size)) for size in (3, 3, 4, 5)]


def as_operators(wrap):
    @wrap
    def run(x, name):
        operators = torch.ops._c10d_functional
        return operators.wait_tensor(operators.all_reduce(x * 2, "sum", name))[x.long()] + 1

    name = dist.group.WORLD.group_name
    return run(torch.rand(3), name), _failure(run, torch.rand(3) + 7, name), run(torch.rand(3), name)


def _failure(function, *args):
    try:
        return function(*args)
    except IndexError as error:
        return str(error)


def before_a_failure(wrap):
    @wrap
    def run(total, positions):
        total += 1
        dist.all_reduce(total)
        return total[positions] * 2

    total = torch.randn(3)
    return [_failure(run, total, torch.tensor([place])) for place in (0, 7, 1, 9)], total


def among_reads_of_data(wrap):
    @wrap
    def run(x):
        total = x[x > 0].sum()
        dist.all_reduce(total)
        count = int(total.item()) % 3
        for _ in range(count):
            dist.all_reduce(x)
        return x * count

    return [run(torch.randn(8)) for _ in range(5)]


class Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, arrived):
        total = arrived.clone()
        dist.all_reduce(total)
        return total


def in_a_backward(wrap):
    run, x = wrap(lambda x: Summed.apply(x.sin()).exp().sum()), torch.randn(3, requires_grad=True)
    return [torch.autograd.grad(run(x), x) for _ in range(2)]


SCENARIOS = {
    **{f"DDP {place}": data_parallel(place) for place in ("around", "compiled", "inside")},
    **{f"DDP {place}, with unused parameters": data_parallel(place, True) for place in ("around", "inside")},
    **{each.__name__: collectives(each) for each in (in_order, as_operators, before_a_failure)},
    **{each.__name__: collectives(each) for each in (among_reads_of_data, in_a_backward)},
}


def main(rank, count, store, scenarios=SCENARIOS):
    torch.set_num_threads(1)
    warnings.simplefilter("error", torchwick.TraceWarning)
    timeout = datetime.timedelta(seconds=30)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=int(count), rank=int(rank))
    for name, run in scenarios.items():
        try:
            run()
            failure = None
        except Exception:
            failure = traceback.format_exc()
        print(json.dumps([name, failure]), flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
