"""What a program does under `trace` and `make_graph` without passing PyTorch's dispatcher."""

import concurrent.futures
import copy
import io
import pickle
import sys

import pytest
import torch
from entries import GRAPHS, TRACES
from oracle import assert_same, cases
from torch import nn
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint

import torchwick

RECORDERS = {"trace": TRACES["trace"], **GRAPHS}
COMPUTING = {name: RECORDERS[name] for name in ("trace", "real")}
STEPS = torch.arange(12.0).view(6, 2)


def padded(x):
    return rnn.pad_packed_sequence(rnn.PackedSequence(STEPS, x.long().flip(0)))[0]


READING = {
    "legacy constructor": lambda x: torch.Tensor([x[0], x[1]]) * 2,
    "legacy integers": lambda x: torch.LongTensor([x[0].long()]),
    "new": lambda x: x.new([x[0], x[1]]),
    "a list as an index": lambda x: STEPS[[x[0].long(), x[1].long()], 0],
    "sparse": lambda x: torch.sparse_coo_tensor([[0]], [x[0]], (1,), check_invariants=False).to_dense(),
    "parameter": lambda x: nn.Parameter(x, requires_grad=False) * 2,
    "parameter of a view": lambda x: nn.Parameter(x[0], requires_grad=False) * 2,
    "tensor_split": lambda x: torch.arange(6).tensor_split(x.long())[1] * 1,
    "packed": padded,
    "shallow copy": lambda x: copy.copy(x) + 1,
    "as_subclass": lambda x: x.as_subclass(torch.Tensor) + 1,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)) + 1,
    "formatted": lambda x: x * float(f"{x[0]:.1f}"),
    "formatted item": lambda x: x * float(f"{x[0].item():.1f}"),
    "text": lambda x: f"got {x}",
    "repr": lambda x: repr(x + 1),
    "text of one number": lambda x: f"{x[0]}",
    "text of a size": lambda x: f"{x.shape[0]} rows",
    "offset": lambda x: x * x.storage_offset(),
    "address": lambda x: x * (x.const_data_ptr() % 8),
}


@cases("function", READING)
@cases("capture", RECORDERS)
def test_the_examples_values_are_never_frozen(function, capture):
    example, other = torch.tensor([2.0, 4.0]), torch.tensor([0, 1.0, 5.0])[1:]
    for x in (example, other):
        try:
            got = capture(function, example)(x)
        except torchwick.Error:
            continue
        assert_same(got, function(x))


@cases("capture", RECORDERS)
def test_a_deep_copy_is_recorded(capture):
    weight = torch.ones(2)

    def function(x):
        copies = copy.deepcopy({"x": x, "again": x, "weight": weight})
        return copies["x"].add_(1) * copies["again"] + copies["weight"] + x

    program, x = capture(function, torch.zeros(2)), torch.arange(2.0)
    weight.add_(1)
    assert_same(program(x), function(x))
    with pytest.raises(torchwick.Error, match="share memory"):
        capture(lambda x: copy.deepcopy([x, x[:1]]), x)


def test_a_shallow_copy_shares_memory():
    x = torch.ones(2)
    torchwick.trace(lambda x: copy.copy(x).add_(1), torch.zeros(2))(x)
    assert x.tolist() == [2, 2]


@cases("capture", COMPUTING)
def test_what_is_only_printed_needs_no_check(capture, capsys):
    def report(x):
        print(f"{x.sum():.2f}", x, f"{x}")
        return x * 2

    program = capture(report, torch.ones(2))
    assert capsys.readouterr().out == "2.00 tensor([1., 1.]) tensor([1., 1.])\n"
    assert_same(program(torch.zeros(2)), torch.zeros(2))


def test_a_trace_formats_numbers(capsys):
    def report(x):
        print(f"{x.sum().item() / 4:.2f} {x.numel():03d}")
        return x * 2

    assert_same(torchwick.trace(report, torch.ones(2))(torch.zeros(2)), torch.zeros(2))
    assert capsys.readouterr().out == "0.50 002\n" and "__format__" not in vars(torch.SymFloat)


# Seeding


def forked(x):
    with torch.random.fork_rng(devices=[]):
        first = torch.rand(3)
    return x + first - 2 * torch.rand(3)


def seeded(x):
    first = torch.rand(3)
    torch.manual_seed(0)
    return x + first - 2 * torch.rand(3)


def seeded_at_once(x):
    torch.manual_seed(0)
    return x + torch.rand(3)


def seeded_last(x):
    torch.manual_seed(7)
    return x + 1


def own_generator(x):
    generator = torch.Generator().manual_seed(5)
    return x + torch.rand(3, generator=generator) - 2 * torch.rand(3, generator=generator)


SHARED = torch.Generator()


def reseed():
    SHARED.manual_seed(0)


def checkpointed(x):
    x = x.detach().requires_grad_()
    y = checkpoint(lambda x: nn.functional.dropout(x.exp()).square(), x, use_reentrant=False)
    return torch.autograd.grad(y.sum(), x)[0]


SEEDING = {
    "fork_rng": forked,
    "manual_seed": seeded,
    "the seed that there was": seeded_at_once,
    "nothing is drawn": seeded_last,
    "own generator": own_generator,
    "shared generator": lambda x: x + torch.rand(3, generator=SHARED),
    "shared generator, seeded": lambda x: reseed() or x + torch.rand(3, generator=SHARED),
}


def stream(function):
    torch.manual_seed(1)
    SHARED.manual_seed(2)
    return function(torch.ones(3)), function(torch.ones(3)), torch.rand(2), torch.rand(2, generator=SHARED)


@cases("function", SEEDING)
@cases("capture", RECORDERS)
def test_seeding_is_repeated(function, capture):
    torch.manual_seed(0)
    reseed()
    assert_same(stream(capture(function, torch.ones(3))), stream(function))


def test_a_checkpoint_draws_the_same_mask_twice():
    graph = torchwick.make_graph(checkpointed)(torch.ones(3))
    torch.testing.assert_close(stream(graph), stream(checkpointed))


@pytest.mark.parametrize("count", [0, 1, 624, 1000])
def test_a_capture_leaves_eagers_state(count):
    states = []
    for run in (lambda f, x: f(x), torchwick.trace):
        torch.manual_seed(3)
        run(lambda x: x + torch.rand(count).sum() + torch.rand(count).sum() if count else x, torch.ones(1))
        states.append(torch.get_rng_state())
    assert_same(*states)


def test_another_threads_draws_are_no_seeding():
    def draws(x):
        pool.submit(torch.rand, 5000).result()
        return x + torch.rand(1)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        traced = torchwick.trace(draws, torch.ones(3))
    assert_same(stream(traced), stream(lambda x: x + torch.rand(1)))


@pytest.mark.parametrize("threads", [1, 2])
def test_seeding_that_cannot_be_repeated_is_refused(threads, monkeypatch):
    monkeypatch.setattr("threading.active_count", lambda: threads)
    torch.rand(1)
    state = torch.get_rng_state()
    with pytest.raises(torchwick.Error, match="state from outside"):
        torchwick.trace(lambda x: torch.set_rng_state(state) or x + torch.rand(1), torch.ones(1))
    with pytest.raises(torchwick.Error, match="use again"):
        torchwick.trace(lambda x: torch.seed() and x + torch.rand(1), torch.ones(1))
    with pytest.raises(torchwick.Error, match="seeds a generator"):
        torchwick.save(torchwick.trace(seeded, torch.ones(3)), io.BytesIO())


LIBRARY = torch.library.Library("unseen", "DEF")
LIBRARY.define("noise(Tensor x) -> Tensor")
LIBRARY.impl("noise", torch.rand_like, "CPU")


def test_a_custom_op_may_draw_without_saying_so():
    noise = torch.ops.unseen.noise.default
    assert_same(stream(torchwick.make_graph(noise)(torch.ones(3))), stream(noise))


def test_a_debuggers_hook_is_kept():
    def hook(frame, event, arg):
        seen.add(frame.f_code)

    def add(x, y):
        return x + y

    seen, before, x = set(), sys.gettrace(), torch.ones(2)
    sys.settrace(hook)
    try:
        torchwick.trace(add, (x, x))
        assert sys.gettrace() is hook and add.__code__ in seen
    finally:
        sys.settrace(before)
