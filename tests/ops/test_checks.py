"""What eager refuses is refused, also once a number has become symbolic."""

import math

import torch
import torch.nn.functional as F
from oracle import assert_compiled, assert_same, cases, check_native, outcome

import torchwick

HALVES, FLOATS, BYTES = (torch.arange(-1, 3).to(dtype) for dtype in (torch.half, torch.float32, torch.int8))
FIRST = torch.tensor([0])

# A function, its tensor, three numbers that eager accepts, and one that it refuses.
NUMBERS = {
    "masked_fill": (lambda x, n: x.masked_fill(x > 0, n), HALVES, (0.5, 2.5, -6e4), -1e9),
    "masked_fill_ of one element": (lambda x, n: x.clone().masked_fill_(x > 0, n), HALVES[3:], (2, 3, -9), 70_000),
    "fill_": (lambda x, n: x.clone().fill_(n), HALVES, (0.5, 2.5, -6e4), 1e5),
    "full": (lambda x, n: x + torch.full([4], n, dtype=x.dtype), BYTES, (2, 3, -128), 128),
    "pad": (lambda x, n: torch.constant_pad_nd(x, (1, 1), n), HALVES[:1], (0.5, 2.5, -9.0), 1e5),
    "scatter": (lambda x, n: x.scatter(0, FIRST, n), HALVES[:1], (0.5, 2.5, -9.0), 1e5),
    "alpha": (lambda x, n: x.add(x, alpha=n), FLOATS, (0.5, 2.5, -1e30), 1e39),
    "threshold": (lambda x, n: F.threshold(x, 0, n), FLOATS, (0.5, 2.5, -1e30), 1e39),
    "softshrink": (F.softshrink, FLOATS, (0.5, 0.7, 1e30), -1.0),
    "celu": (F.celu, FLOATS, (2, 3, 9), 0),
    "celu's reciprocal": (F.celu, FLOATS, (0.5, 2.5, 1e-3), 1e-50),
    "power": (lambda x, n: x.abs() ** (n * 1.0), HALVES, (0.3, 0.7, 2.5), 1e300),
    "divisor": (lambda x, n: x // n, BYTES, (2, 3, 100), 0),
    "divisor that wraps": (lambda x, n: x % n, BYTES, (2, 3, 100), 512),
    "unused result": (lambda x, n: (F.softshrink(x, n), x + 1)[1], FLOATS, (0.5, 0.7, 9.0), -1.0),
    "unused int": (lambda x, n: (int(n * n), x + n)[1], FLOATS.double(), (0.5, 0.7, 9.0), 1e200),
    "unused square": (lambda x, n: (n**2, x + n)[1], FLOATS.double(), (0.5, 0.7, 9.0), 1e200),
}


@cases("case", NUMBERS)
def test_a_number_that_turns_invalid(case):
    function, x, accepted, refused = case
    error = outcome(function, x, refused)
    assert isinstance(error, type)
    assert outcome(torchwick.compile(function), x, refused) is error
    compiled = torchwick.compile(function)
    for number in accepted:
        assert_same(compiled(x, number), function(x, number))
    assert_compiled(compiled, compiles=2, native=True)
    assert outcome(compiled, x, refused) is error


def test_a_constant_that_overflows_is_captured_only_once():
    def function(x):
        return x.masked_fill(x > 0, -1e9).softmax(-1)

    compiled = torchwick.compile(function)
    assert outcome(compiled, HALVES) is outcome(compiled, HALVES) is RuntimeError
    assert_compiled(compiled, compiles=1)
    assert_same(compiled(FLOATS), function(FLOATS))
    assert outcome(torchwick.compile(function, fullgraph=True), HALVES) is RuntimeError


def test_a_bound_that_does_not_fit():
    """Some versions of PyTorch refuse it, and others saturate it."""

    def function(x, n):
        return x.clamp(max=n)

    compiled = torchwick.compile(function)
    for n in (2, 3, -128, 300, -129):
        assert_same(outcome(compiled, BYTES, n), outcome(function, BYTES, n))
    assert_compiled(compiled)


def test_a_number_from_data_that_turns_invalid():
    def function(x, limit):
        return F.softshrink(x, limit.item())

    compiled = torchwick.compile(function)
    for limit in map(torch.tensor, (0.5, 0.7, -1.0, math.nan)):
        assert_same(outcome(compiled, FLOATS, limit), outcome(function, FLOATS, limit))
    assert_compiled(compiled)


def test_a_tensor_as_alpha_must_fit():
    compiled = torchwick.compile(lambda x, alpha: x.add(x, alpha=alpha), fullgraph=True)
    assert_same(compiled(FLOATS, torch.tensor(2.0, dtype=torch.float64)), FLOATS * 3)
    assert outcome(compiled, FLOATS, torch.tensor(1e300, dtype=torch.float64)) is RuntimeError
    assert_compiled(compiled, compiles=1, native=True)


def test_an_overflow_that_eager_allows_stays_native():
    check_native(lambda x: (x.new_full([], 1e9), x + 1e9, x.masked_fill(x > 0, -math.inf)), HALVES)


def _encode(labels):
    return F.one_hot(labels, 3)


ENTRIES = {
    "compile": lambda labels: torchwick.compile(_encode, fullgraph=True),
    "trace": lambda labels: torchwick.trace(_encode, labels),
    "export": lambda labels: torchwick.export(_encode, (labels,)),
}


@cases("entry", ENTRIES)
def test_one_hot_checks_its_labels(entry):
    labels = torch.tensor([[0, 2], [1, 1]]).t()
    run = entry(labels)
    assert_same(run(labels), _encode(labels))
    assert_compiled(run, native=True)
    assert outcome(run, labels + 1) is outcome(run, labels - 1) is RuntimeError


def test_one_hot_counts_its_classes():
    compiled = torchwick.compile(lambda labels: F.one_hot(labels), fullgraph=True)
    for labels in map(torch.tensor, ([0, 2], [4, 1])):
        assert_same(compiled(labels), F.one_hot(labels))
    assert_compiled(compiled, native=True)
    assert outcome(compiled, torch.tensor([2, -1])) is RuntimeError


def test_one_hot_needs_no_data_on_another_device():
    with torchwick.FakeMode():
        assert _encode(torch.zeros(2, dtype=torch.int64, device="meta")).shape == (2, 3)
