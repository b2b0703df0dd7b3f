import pytest
import torch
from oracle import cases, check, check_native, scenario

import torchwick


def swap(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)


def fill_cache(cache, new):
    cache[2] = new[0]
    cache[:, 1:3] *= 2
    return cache.sum(0)


def shift_rows(a, b):
    a[1:] = a[:-1].clone()
    return a + b


def with_out_argument(a, b):
    return torch.add(a, 1, out=b) * 2


WRITES = {
    "swap": swap,
    "slices": fill_cache,
    "shift": shift_rows,
    "chain": lambda a, b: a.add_(b).relu_().mul_(a),
    "transposed": lambda a, b: a.T[0].fill_(2),
    "broadcast and convert": lambda a, b: a.copy_(b[0].long()),
    "through data": lambda a, b: a.data.sub_(b) + a,
    "through contiguous": lambda a, b: a.contiguous().zero_() + b,
    "masked": lambda a, b: a.masked_fill_(b > 0, -1),
}


@cases("program", WRITES)
def test_writes_to_arguments(program):
    check_native(program, torch.randn(4, 5), torch.randn(4, 5))


@cases("program", WRITES | {"out": with_out_argument, "no kernel": lambda a, b: a.digamma_().add_(b)})
@pytest.mark.parametrize("backend", ["native", "eager"])
def test_writes_on_both_back_ends(program, backend):
    check(program, torch.randn(4, 5), torch.randn(4, 5), backend=backend)


@scenario()
def test_arguments_that_share_memory_on_some_calls(wrap):
    run = wrap(lambda a, b: a.add_(1) * b)
    base = torch.arange(8.0)
    pairs = [(base[:4].clone(), base[4:].clone()), (base[:4], base[2:6]), (base[:4], base[4:]), (base[:4],) * 2]
    return [(run(a, b), base.clone()) for a, b in pairs]


@scenario(compiles=1)
def test_results_alias_exactly_what_eagers_do(wrap):
    x = torch.ones(2, 3)
    results = wrap(lambda x: (x, x + 0, x * 1, x.clone(), x.t(), x.float(), x[0], *(x + 1).unbind(), x + 1))(x)
    for number, result in enumerate(results):
        result.add_(10**number)
    return results, x, [result is x for result in results]


@scenario(compiles=1)
def test_a_whole_view_of_a_written_tensor_is_an_object_of_its_own(wrap):
    x = torch.ones(3)
    view, local, local_view = wrap(lambda x: (x.view(3).add_(1), y := x * 2, y.view(3).add_(1)))(x)
    return view, view is x, local_view, local_view is local, view.zero_(), x


@scenario(compiles=1)
def test_literals_and_factories_start_fresh(wrap):
    run = wrap(lambda x: (torch.tensor([1.0, 2.0]).add_(x), torch.zeros(2).add_(x), torch.tensor([3.0])))
    first = run(torch.ones(2))
    first[2].add_(5)
    return first, run(torch.ones(2))


@scenario(compiles=1)
def test_a_buffer_advances_once_per_call(wrap):
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            self.total += x
            return self.total * 2

    counter = wrap(Counter())
    return [counter(torch.arange(3.0)) for _ in range(3)], counter.total


@pytest.mark.parametrize(("write", "counts"), [(lambda x: x.add_(1), True), (lambda x: x.data.add_(1), False)])
def test_autograd_notices_the_writes_that_it_would_in_eager(write, counts):
    x = torch.ones(3)
    torchwick.compile(write, fullgraph=True)(x)
    assert bool(x._version) == counts


@scenario(compiles=1)
def test_random_ops_keep_eagers_stream(wrap):
    run = wrap(lambda x: (torch.rand(3), torch.nn.functional.dropout(x), torch.randn_like(x) + x)[1:])
    return run(torch.ones(20)), torch.rand(2), run(torch.ones(20))
