import warnings

import pytest
import torch
from oracle import assert_same, cases, check, check_native, outcome, scenario

import torchwick

ENTRY_POINTS = {
    "compile": lambda function, x: torchwick.compile(function, fullgraph=True),
    "real": lambda function, x: torchwick.make_graph(function)(x),
    "symbolic": lambda function, x: torchwick.make_graph(function, mode="symbolic")(x),
    "trace": torchwick.trace,
}


def make(rank, kind):
    x = torch.arange(2.0**rank).reshape([2] * rank)
    return x if kind == "real" else (x * (1 + 2j)).conj() if kind == "conjugate" else x * (1 + 2j)


@cases("capture", ENTRY_POINTS)
@pytest.mark.parametrize("name", ["T", "mT", "H", "mH", "real", "imag", "data"])
@pytest.mark.parametrize("kind", ["real", "complex", "conjugate"])
@pytest.mark.filterwarnings("ignore:.*deprecated:UserWarning")
def test_view_attributes_are_read_and_written(name, kind, capture):
    def function(x):
        view = getattr(x, name)
        before = view * 2
        return before, view.fill_(2), x + 1, view.is_conj(), view.is_neg()

    for rank in range(5):
        mine, theirs = make(rank, kind), make(rank, kind)
        got = outcome(lambda: capture(function, make(rank, kind))(mine))  # noqa: B023
        assert_same((got, mine), (outcome(function, theirs), theirs))


def test_an_attributes_warning_comes_on_every_call():
    def count_warnings(function):
        with warnings.catch_warnings(record=True, action="always") as caught:
            function(torch.ones(2, 2, 2))
        return [(warning.category, str(warning.message)[:30]) for warning in caught]

    def transposed(x):
        return x.T + 1

    compiled = torchwick.compile(transposed, fullgraph=True)
    torch.set_warn_always(True)
    try:
        assert count_warnings(compiled) == count_warnings(compiled) == count_warnings(transposed) != []
    finally:
        torch.set_warn_always(False)


def test_metadata():
    def describe(x):
        y = x.t() + 1
        return y.shape, y.stride(), y.dtype, y.device, y.ndim, y.is_contiguous(), y.numel(), len(y), y.is_cpu

    check(describe, torch.randn(2, 3))


@scenario(compiles=3)
def test_results_follow_the_layout_of_each_input(wrap):
    run = wrap(lambda x: (x * 2, x.clone(), x.double(), x.contiguous(), torch.zeros_like(x), x.softmax(1)))
    x = torch.randn(2, 3, 4, 5)
    return [run(layout) for layout in (x, x.to(memory_format=torch.channels_last), x.permute(3, 1, 0, 2))]


@scenario(compiles=1)
def test_to_copies_only_when_it_must(wrap):
    x = torch.ones(3)
    results = wrap(lambda x: (x.to(torch.float32), x.to("cpu"), x.to(copy=True), x.to(torch.int8), x.type_as(x)))(x)
    return results, [result is x for result in results]


@scenario(compiles=2)
def test_other_devices_run_on_pytorchs_kernels(wrap):
    run = wrap(lambda x: (x @ x.T + torch.ones(2, device=x.device)).relu())
    return run(torch.ones(2, 3, device="meta")), run(torch.ones(2, 3))


def test_inputs_with_offsets_gaps_and_broadcasts():
    check_native(lambda a, b: a * b + a.sum(0), torch.randn(9, 8)[1::2, 3:], torch.randn(5).expand(4, 5))
