"""Loops whose passes run in machine code, and the gradients of scans."""

import signal
import threading

import pytest
import torch
from oracle import assert_compiled, assert_same, cases, check_native
from torch import nn

import torchwick
from torchwick.llvm import loops
from torchwick.schedule import pipeline
from torchwick.schedule.kernels import Matmul


@pytest.fixture
def native_runs(monkeypatch):
    """The passes of each run of a native loop."""
    runs, run_passes = [], loops.NativeLoop._run_passes

    def counted(self, args):
        results = run_passes(self, args)
        runs.append(results[1])
        return results

    monkeypatch.setattr(loops.NativeLoop, "_run_passes", counted)
    return runs


def recurrence(weight, h, xs):
    return torchwick.scan(lambda h, x: ((h @ weight + x).tanh(), h.sum(1)), h, xs)


@pytest.mark.parametrize("width", [4, 256])
@pytest.mark.parametrize("work_per_call", [1, 10**9])
def test_a_scan_is_native(width, work_per_call, native_runs, monkeypatch):
    monkeypatch.setattr(loops, "known_at_most", lambda *sizes: False)
    monkeypatch.setattr(loops, "WORK_PER_POLL", work_per_call)
    operands = torch.randn(width, width) / width, torch.randn(33, width), torch.randn(33, 7, width).transpose(0, 1)
    check_native(recurrence, *operands, atol=1e-4, rtol=1e-4)
    assert native_runs == [7, 7]


@pytest.mark.parametrize("size", [3, 400_000])
def test_a_while_loop_is_native(size, native_runs):
    def halve(x):
        while x.max() > 1:
            x = x / 2
        return x

    compiled = torchwick.compile(halve, fullgraph=True)
    for top in (100.0, 0.5, 2.0):
        x = torch.linspace(0, top, size)
        assert_same(compiled(x), halve(x))
    assert native_runs[0] >= 6  # the bytecode may have the first pass apart
    assert_compiled(compiled, compiles=1, native=True)


def test_a_check_that_fails_in_some_pass_gives_eagers_error():
    def walk(table, places):
        return torchwick.scan(lambda total, place: (total + table[place], total), table[:1], places)

    compiled, table = torchwick.compile(walk, fullgraph=True), torch.arange(4.0)
    assert_same(compiled(table, places := torch.tensor([[1], [3], [0]])), walk(table, places))
    with pytest.raises(IndexError):
        compiled(table, torch.tensor([[1], [4], [0]]))


def test_one_pass_hands_on_the_very_tensor():
    def shift(a, b, xs):
        return torchwick.scan(lambda pair, x: ((pair[1], pair[0] + x), x), (a, b), xs)[0]

    a, b = torch.zeros(2), torch.ones(2)
    assert torchwick.compile(shift, fullgraph=True)(a, b, torch.ones(1, 2))[0].data_ptr() == b.data_ptr()


def test_tensors_that_only_change_places_are_never_copied():
    def swap(a, b, xs):
        return torchwick.scan(lambda pair, x: (pair[::-1], pair[0] + x), (a, b), xs)[0]

    a, b = torch.zeros(2), torch.ones(2)
    assert torchwick.compile(swap, fullgraph=True)(a, b, torch.ones(5, 2))[0].data_ptr() == b.data_ptr()


def test_ctrl_c_stops_an_endless_native_loop(native_runs):
    def spin(x):
        while x.sum() > 0:
            x = x * 0.5 + 1
        return x

    compiled = torchwick.compile(spin, fullgraph=True)
    compiled(-torch.ones(2))
    threading.Timer(0.2, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        compiled(torch.ones(2))
    assert_compiled(compiled, native=True)


def gradients_of(function, *operands):
    results = torch.utils._pytree.tree_leaves(function(*operands))
    return torch.autograd.grad(sum(result.sum() for result in results), operands, allow_unused=True)


STEPS = {
    "the last carry": lambda w, h, xs: recurrence(w, h, xs)[0],
    "the items": lambda w, h, xs: recurrence(w, h, xs)[1],
    "an unused carry": lambda w, h, xs: torchwick.scan(lambda h, x: (h * 2, x @ w), h, xs)[1],
    "an infinite carry that is dropped": lambda w, h, xs: torchwick.scan(lambda h, x: (h / (x * 0), x @ w), h, xs)[1],
    "two carries that swap": lambda w, h, xs: torchwick.scan(lambda p, x: ((p[1] @ w, p[0] * x), x), (h, h * h), xs)[0][
        0
    ],
    "a counter": lambda w, h, xs: torchwick.scan(lambda p, x: ((p[0] // 1 + 1, p[1] * x), x), (h.detach(), h), xs)[0][
        1
    ],
}


@pytest.mark.parametrize("length", [1, 2, 3, 9])
@cases("program", STEPS)
def test_the_gradient_of_a_scan_is_native(program, length):
    operands = [torch.randn(shape, requires_grad=True) for shape in ((3, 3), (2, 3), (length, 2, 3))]
    compiled = torchwick.compile(program, fullgraph=True)
    torch.testing.assert_close(
        gradients_of(compiled, *operands), gradients_of(program, *operands), atol=1e-4, rtol=1e-4
    )
    assert_compiled(compiled, native=True)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_gradient_of_a_wide_weight_is_one_product_over_all_steps(is_transposed):
    def program(w, h, xs):
        return recurrence(w.T if is_transposed else w, h, xs)[1]

    operands = [(torch.randn(shape) / 4).requires_grad_() for shape in ((20, 20), (2, 20), (9, 2, 20))]
    compiled = torchwick.compile(program, fullgraph=True)
    assert_same(*(gradients_of(each, *operands)[0].contiguous() for each in (compiled, program)), atol=1e-4, rtol=1e-4)
    assert_compiled(compiled, native=True)


LAYERS = {
    "lstm": lambda: nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True),
    "lstm with a projection": lambda: nn.LSTM(3, 4, 2, proj_size=2, bias=False),
    "gru": lambda: nn.GRU(3, 4, 2, dropout=0.5),
    "rnn": lambda: nn.RNN(3, 4, bidirectional=True),
    "rnn with relu": lambda: nn.RNN(3, 4, nonlinearity="relu", batch_first=True),
}


def results_and_gradients(function, layer, x, *more):
    torch.manual_seed(1)
    results = function(x, *more)
    total = sum(result.square().sum() for result in torch.utils._pytree.tree_leaves(results))
    return results, torch.autograd.grad(total, [x, *layer.parameters()])


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@cases("make", LAYERS)
def test_a_recurrent_layer_compiles_once_for_all_lengths(make):
    layer = make()
    compiled = torchwick.compile(layer, fullgraph=True, dynamic=True)
    for length in (7, 12):
        x = torch.randn((2, length, 3) if layer.batch_first else (length, 2, 3), requires_grad=True)
        got, want = (results_and_gradients(function, layer, x) for function in (compiled, layer))
        assert_same(got[0], want[0], atol=1e-5, rtol=1e-4)
        torch.testing.assert_close(got[1], want[1], atol=1e-4, rtol=1e-4)
    assert_compiled(compiled, compiles=1, native=True)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("is_bidirectional", [False, True])
def test_a_wide_lstm_with_a_batch_takes_eagers_kernel_for_all_lengths(is_bidirectional):
    layer = nn.LSTM(5, 128, 2, batch_first=True, bidirectional=is_bidirectional).requires_grad_(False)
    compiled = torchwick.compile(layer, fullgraph=True, dynamic=True)
    for batch, length in ((3, 7), (4, 12)):
        x, state = torch.randn(batch, length, 5), torch.randn(2, 2 + 2 * is_bidirectional, batch, 128).unbind()
        assert_same(compiled(x, state), layer(x, state))
    assert_compiled(compiled, compiles=1)
    assert "mkldnn_rnn_layer" in str(torchwick.stats(compiled).fallbacks)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_packed_sequences(kind):
    def tag(x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        outputs, state = layer(packed)
        return nn.utils.rnn.pad_packed_sequence(outputs, batch_first=True, padding_value=-1.0, total_length=12)[
            0
        ], state

    layer, compiled = kind(3, 4, 2, bidirectional=True), torchwick.compile(tag, fullgraph=True)
    x = torch.randn(3, 11, 3, requires_grad=True)
    for lengths in ([9, 2, 7], [1, 10, 10], [8, 8, 3]):
        got, want = (results_and_gradients(each, layer, x, torch.tensor(lengths)) for each in (compiled, tag))
        assert_same(got[0], want[0], atol=1e-5, rtol=1e-4)
        torch.testing.assert_close(got[1], want[1], atol=1e-4, rtol=1e-4)
    assert_compiled(compiled, compiles=1)
    with pytest.raises(RuntimeError, match="greater than 0"):
        compiled(x, torch.tensor([5, 0, 2]))


def test_a_recurrent_layer_refuses_what_eager_does():
    layer = nn.GRU(3, 4)
    run = torchwick.compile(lambda x, h: torch.gru(x, h, list(layer.parameters()), True, 1, 0.0, False, False, False))
    with pytest.raises(RuntimeError):
        run(torch.randn(5, 2, 3), torch.randn(1, 3, 4))


def test_a_cheap_branch_stays_inside_the_loop(native_runs):
    def step(x, item):
        return torchwick.cond(item.sum() > 0, lambda: x * 2 + item, lambda: (x - item).tanh()), x.sum()

    check_native(lambda x, items: torchwick.scan(step, x, items), torch.randn(3), torch.randn(9, 3))
    assert native_runs == [9, 9]


def test_an_argument_that_two_branches_pass_on_is_not_copied():
    def twice(x):
        for _ in range(2):
            x = x.sin() if x.sum() > 0 else x
        return x

    x = -torch.ones(2)
    assert torchwick.compile(twice, fullgraph=True)(x).data_ptr() == x.data_ptr()


def test_a_branch_that_is_not_taken_cannot_fail_or_be_seen():
    def pick(x, place):
        y = x * 2
        found = x[place] if place.max() < 3 else y[:1] * 0
        return found, y, (y if x.sum() > 0 else y + 1)

    compiled, x = torchwick.compile(pick, fullgraph=True), torch.ones(3)
    for place in torch.tensor([[1], [7]]):
        assert_same(got := compiled(x, place), pick(x, place))
        assert got[1].data_ptr() == got[2].data_ptr()
    assert_compiled(compiled, compiles=1, native=True)


def costly_sides(weight, table, h, xs):
    def step(h, x):
        def even():
            return (h @ weight).tanh() @ weight

        def odd():
            inner = torchwick.cond(h.sum() > 0, lambda: h.softmax(-1) @ weight.T, lambda: table[x // 2] + h @ weight)
            return inner.sin()

        h = torchwick.cond(x % 2 == 0, even, odd)
        return h, h.sum(1)

    return torchwick.scan(step, h, xs)


@pytest.mark.parametrize("width", [8, 300])
def test_a_loop_with_costly_branches_is_native(width, native_runs):
    operands = torch.randn(width, width) / width**0.5, torch.randn(5, width), torch.randn(40, width)
    steps = torch.tensor([[1], [100], [3], [5], [-200], [7], [9], [0]])  # the even ones would be out of range
    check_native(costly_sides, *operands, steps, atol=1e-3, rtol=1e-3)
    assert native_runs == [8, 8]


def test_only_the_side_that_is_taken_is_checked():
    def pick(x, index, test):
        return torchwick.cond(test, lambda: x[index].cumsum(0), lambda: x[:2].flip(0))

    compiled = torchwick.compile(pick)
    x, outside = torch.randn(5), torch.tensor([1, 7])
    assert_same(compiled(x, outside, torch.tensor(False)), x[:2].flip(0))
    assert_compiled(compiled, native=True)
    with pytest.raises(IndexError):
        compiled(x, outside, torch.tensor(True))


def test_the_kernels_of_the_other_side_are_skipped(monkeypatch):
    plans, schedule = [], pipeline.schedule
    monkeypatch.setattr(pipeline, "schedule", lambda *args, **_: plans.append(schedule(*args, True)) or plans[-1])
    monkeypatch.setenv("TORCHWICK_CACHE_MB", "0")
    x, weight = torch.ones(20, 200), torch.ones(200, 200).triu()
    check_native(lambda x: torchwick.cond(x.sum() > 0, lambda: x @ weight, lambda: x @ weight.T), x)
    products = [launch for launch in plans[0].launches if isinstance(launch.kernel, Matmul)]
    assert [[holds for _, holds in launch.conditions] for launch in products] == [[True], [False]]


def spring(position, speed, stiffness, unused, steps):
    def step(position, speed, left):
        return position + speed / 10, speed - (stiffness * position).sin() / 10, left - 1

    return torchwick.while_loop(lambda position, speed, left: left > 0, step, (position, speed, steps))[0] * 2


def test_the_gradient_of_a_while_loop_is_native(native_runs):
    compiled = torchwick.compile(spring, fullgraph=True)
    operands = [torch.randn(5, requires_grad=True) for _ in range(4)]
    for steps in (6, 0, 1, 2, 3, 50):
        got, want = (
            torch.autograd.grad(function(*operands, torch.tensor(steps)).square().sum(), operands, allow_unused=True)
            for function in (compiled, spring)
        )
        assert_same(got, want, atol=1e-4, rtol=1e-4)
    assert_compiled(compiled, compiles=1, native=True)
    assert native_runs[-4:] == [50, 50, 50, 49]
