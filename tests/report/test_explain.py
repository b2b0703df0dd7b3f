"""What `explain` says, and that it changes nothing."""

import doctest
import inspect
import linecache
import pathlib
import random

import pytest
import torch
from oracle import assert_same, cases

import torchwick

SCALE = 2


def source(found):
    return linecache.getline(*found.location).strip()


def test_the_manual():
    text = (pathlib.Path(__file__).parents[2] / "docs/diagnostics.md").read_text().replace("```", "")
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    results = runner.run(doctest.DocTestParser().get_doctest(text, {}, "diagnostics", "diagnostics.md", 0))
    assert results.attempted and not results.failed


def test_the_function_runs_once(capsys):
    def step(x, log):
        log.append(len(log))
        print("step")
        x.add_(torch.rand(3))
        torchwick.graph_break()
        return x * 2

    seen = []
    for run in (step, lambda *args: torchwick.explain(step)(*args).result):
        torch.manual_seed(0)
        x, log = torch.ones(3), []
        seen.append((run(x, log), x, log, torch.rand(1), capsys.readouterr().out))
    assert_same(*seen)


def test_breaks_and_fallbacks_have_their_lines():
    def noisy(x):
        y = x.sin() * random.getrandbits(1)
        return y.sort().values

    report = torchwick.explain(noisy)(torch.ones(3))
    assert [graph.ops() for graph in report.graphs] == [["aten.sin.default"], ["aten.mul.Tensor", "aten.sort.default"]]
    (found,), (fallback,) = report.breaks, report.fallbacks
    assert "Random.getrandbits" in found.cause and found.remedy and source(found).startswith("y = ")
    assert fallback.op == "aten.sort.default" and source(fallback).startswith("return")
    assert found.cause in str(report) and "return y.sort().values" in str(report)


@pytest.mark.parametrize("threads", [1, 2])
def test_kernel_times(threads):
    def layer(x, weight):
        hidden = (x @ weight).relu()
        return hidden.softmax(-1)

    earlier, x, weight = torch.get_num_threads(), torch.randn(64, 512), torch.randn(512, 64)
    torch.set_num_threads(threads)
    try:
        explained = torchwick.explain(layer)
        explained(x, weight)
        report = explained(x, weight)
    finally:
        torch.set_num_threads(earlier)
    assert_same(report.result, layer(x, weight), atol=1e-4, rtol=1e-3)
    first = inspect.getsourcelines(layer)[1]
    lines = [(kernel.name.split()[0], [at.line - first for at in kernel.locations]) for kernel in report.kernels]
    assert lines == [("matmul", [1]), ("reduction", [2])]
    assert all(kernel.calls == 2 and 0 < kernel.seconds < 10 for kernel in report.kernels)


ONES = torch.ones(2, 3)
CHANGES = {
    "size": (ONES, torch.ones(4, 3), "shape [2, 3], and now is a float32 tensor of shape [4, 3]"),
    "dtype": (ONES, ONES.long(), "now is an int64 tensor"),
    "strides": (ONES, torch.ones(3, 2).t(), "with strides (1, 2)"),
    "class": (ONES, None, "it was a plain Tensor"),
    "text": ("a", "b is c0", "it was 'a', and now is 'b is c0'"),
    "float": (0.5, 1.5, "it was 0.5, and now is 1.5"),
    "length": ((ONES,), (ONES, ONES), "it had length 1, and now has length 2"),
}


@cases("change", CHANGES)
def test_a_recompile_names_what_changed(change):
    explained = torchwick.explain(lambda x, given: x + 1)
    explained(torch.ones(1), change[0])
    (found,) = explained(torch.ones(1), change[1]).recompiles
    assert found.cause.startswith("`given` has changed") and change[2] in found.cause and found.remedy


def test_something_already_compiled(monkeypatch):
    class Net(torch.nn.Module):
        def forward(self, x):
            x = x + self.shift
            torchwick.graph_break()
            return x * SCALE

    net = Net()
    compiled = torchwick.compile(net, backend="eager")
    for net.shift in (1, 2):
        compiled(ONES)
    before = torchwick.stats(compiled)
    assert [found.cause for found in torchwick.explain(compiled)(ONES).recompiles] == [
        "`self.shift` has changed: it was 1, and now is 2"
    ]
    monkeypatch.setitem(globals(), "SCALE", 3)
    earlier, now = torchwick.explain(compiled)(ONES).recompiles
    assert source(earlier) == "x = x + self.shift" and source(now) == "return x * SCALE"
    assert now.cause == "`SCALE` has changed: it was 2, and now is 3"
    assert torchwick.stats(compiled) == before


def test_modes_and_sizes_that_vary():
    explained = torchwick.explain(torchwick.compile(lambda x: x + 1, dynamic=True, backend="eager"))
    explained(torch.ones(3))
    explained(torch.ones(1))
    with torch.no_grad():
        small, mode = explained(torch.ones(1)).recompiles
    assert small.cause == "it assumed that x.size(0) >= 2; x.size(0) is now 1"
    assert mode.cause == "grad mode has changed: it was on, and now is off"


def test_only_a_size_that_has_become_small_is_blamed_on_that():
    explained = torchwick.explain(lambda x: x + 1)
    for shape in ((1, 18), (1, 15), (1, 1, 1)):
        found = explained(torch.ones(shape)).recompiles
    assert [("0 and 1" in each.remedy, "second value" in each.remedy) for each in found] == [(0, 1), (0, 0)]
    explained = torchwick.explain(lambda x: x + 2)
    explained(torch.ones(3, 18))
    assert "0 and 1" in explained(torch.ones(1, 18)).recompiles[0].remedy


def test_a_decision_on_a_size_names_its_own_line():
    def inner(x):
        if x.shape[0] % 4:
            return x + 1
        return x - 1

    explained = torchwick.explain(torchwick.compile(lambda x: inner(x * 2), dynamic=True))
    explained(torch.ones(8))
    (found,) = explained(torch.ones(9)).recompiles
    assert source(found) == "if x.shape[0] % 4:"


def test_a_recompile_is_explained_by_the_nearest_variant():
    explained = torchwick.explain(lambda x, name: x + len(name))
    explained(ONES, "a")
    explained(ONES.double(), "a")
    assert explained(ONES, "bc").recompiles[-1].cause == "`name` has changed: it was 'a', and now is 'bc'"


def test_a_variable_that_is_closed_over():
    factor = 2
    explained = torchwick.explain(lambda x: x * factor)
    assert "`factor` is 2" in [guard.text for guard in explained(ONES).guards if not guard.is_routine]
    factor = 3
    assert explained(ONES).recompiles[0].cause == "`factor` has changed: it was 2, and now is 3"


def test_a_call_that_runs_eagerly_says_why():
    report = torchwick.explain(lambda x: eval("x + 1"))(ONES)
    assert report.eager and not report.graphs and "Ran eagerly" in str(report) and report.to_html()
    assert_same(report.result, ONES + 1)


def test_training():
    net = torch.nn.Linear(3, 2)
    torchwick.explain(net)(ONES).result.sum().backward()
    assert_same(net.bias.grad, torch.full([2], 2.0))


def test_errors():
    with pytest.raises(TypeError, match="not a int"):
        torchwick.explain(3)
    with pytest.raises(IndexError):
        torchwick.explain(lambda x, index: x[index])(ONES, torch.tensor([5]))
