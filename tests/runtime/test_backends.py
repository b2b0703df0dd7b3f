"""torchwick behind `torch.compile`, and other back ends behind torchwick."""

import copy
import importlib.metadata
import pathlib
import tomllib

import pytest
import torch
import torch._dynamo
from oracle import assert_compiled, assert_same
from torch import nn
from torch._dynamo.backends import registry

import torchwick


@pytest.fixture
def served(tmp_path, monkeypatch):
    """Installs the project's entry points, and gives what Dynamo is handed for each of its graphs."""
    project = tomllib.loads((pathlib.Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (info := tmp_path / "entry-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: entry\nVersion: 1\n")
    entries = (f"{name} = {target}" for name, target in project["entry-points"]["torch_dynamo_backends"].items())
    (info / "entry_points.txt").write_text("\n".join(["[torch_dynamo_backends]", *entries]))
    monkeypatch.syspath_prepend(tmp_path)
    registry._discover_entrypoint_backends.cache_clear()
    registry._discover_entrypoint_backends()
    module = importlib.import_module(importlib.metadata.entry_points(group="torch_dynamo_backends")["torchwick"].module)
    made, compile = [], module.compile
    monkeypatch.setattr(module, "compile", lambda *args, **kw: made.append(compile(*args, **kw)) or made[-1])
    yield made
    torch._dynamo.reset()


def mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 2))


@pytest.mark.parametrize("dynamic", [None, True])
def test_torch_compile_serves_any_size_natively(served, dynamic):
    model = mlp()
    compiled = torch.compile(model, backend="torchwick", dynamic=dynamic, mode="max-autotune")
    with torch.no_grad():
        for rows in (3, 4, 5, 9, 11):
            x = torch.randn(rows, 6)
            assert_same(compiled(x), model(x))
    for piece in served:
        assert_compiled(piece, native=True)
    assert 0 < sum(torchwick.stats(piece).compiles for piece in served) <= 3


def test_torch_compile_trains_with_backward_inside_the_step(served):
    def step(model, x):
        loss = model(x).square().mean()
        loss.backward()
        return loss

    model, x = mlp(), torch.randn(4, 6)
    twin, compiled = copy.deepcopy(model), torch.compile(step, backend="torchwick")
    for _ in range(2):
        assert_same(compiled(twin, x), step(model, x))
    assert_same([p.grad for p in twin.parameters()], [p.grad for p in model.parameters()])
    (piece,) = served  # Dynamo has not gone on to trace our own backward
    assert_compiled(piece, native=True)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torch_compile_with_dynamos_own_operators(served):
    def function(x):
        with torch.no_grad():
            scale = x.sum()
        y = torch.utils.checkpoint.checkpoint(torch.cos, Doubled.apply(x) * scale, use_reentrant=False)
        return torch.cond(scale > 0, lambda y: y * 2, lambda y: y * 3, (y,)).sum()

    compiled = torch.compile(function, backend="torchwick")
    for sign in (1, -1):
        x = (torch.rand(3) * sign).requires_grad_()
        assert_same(torch.autograd.grad(compiled(x), x), torch.autograd.grad(function(x), x))


def test_dynamo_calls_a_compiled_model_without_tracing_the_compiler():
    model, x, seen = mlp(), torch.randn(3, 6), []
    inner = torchwick.compile(model)
    outer = torch.compile(lambda x: inner(x.sin()).cos(), backend=lambda module, _: seen.append(module) or module)
    assert_same(outer(x), model(x.sin()).cos())
    assert_compiled(inner, compiles=1, native=True)
    assert len(seen) == 2


def test_what_torch_compile_was_given_becomes_part_of_our_capture():
    model, x, seen = mlp(), torch.randn(3, 6), []
    inner, function = (torch.compile(part, backend=seen.append) for part in (model, lambda x: x.sin()))
    outer = torchwick.compile(lambda x: inner(function(x)), fullgraph=True)
    assert_same(outer(x), model(x.sin()))
    assert not seen


def test_what_dynamo_has_patched_is_still_captured_whole():
    def step(model, optimizer):
        model[:3](x).sum().backward()  # the slice is a new module
        optimizer.step()

    torch.compile(torch.sin, backend="eager")(x := torch.randn(3, 6))
    models = [model := mlp(), copy.deepcopy(model)]
    for run, model in zip((torchwick.compile(step, fullgraph=True), step), models):
        run(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
    assert_same(*(model.state_dict() for model in models))


def running_once(seen):
    def backend(module, example_inputs):
        assert isinstance(module, torch.fx.GraphModule)
        module.graph.lint()
        module.graph.eliminate_dead_code()
        module.recompile()
        module(*example_inputs)
        seen.append(module)
        return module.forward

    return backend


def test_a_callable_gets_each_piece_and_keeps_gradients():
    model, seen = mlp(), []

    def function(x):
        y = model(x)
        torchwick.graph_break()
        return {"loss": y.sum() / x.shape[0]}

    compiled = torchwick.compile(function, backend=running_once(seen))
    for rows in (3, 4, 5):
        x = torch.randn(rows, 6)
        got, want = (torch.autograd.grad(run(x)["loss"], list(model.parameters())) for run in (compiled, function))
        assert_same(got, want)
    assert_compiled(compiled, compiles=4)
    assert len(seen) == 4
    assert torch.ops.aten.addmm.default in [node.target for node in seen[0].graph.nodes]


def test_running_the_examples_leaves_no_trace():
    def function(x):
        return x.add_(1) + torch.rand(3)

    mine, theirs = torch.zeros(3), torch.zeros(3)
    got = torchwick.compile(function, backend=running_once([]))(mine)
    torch.manual_seed(0)
    assert_same((got, mine), (function(theirs), theirs))


def test_a_foreign_graph_that_fails_writes_once():
    def function(x, index):
        return x.add_(1)[index]

    compiled, x = torchwick.compile(function, backend=lambda module, _: module), torch.zeros(3)
    compiled(x, torch.tensor([0]))
    with pytest.raises(IndexError):
        compiled(x, torch.tensor([7]))
    assert x.tolist() == [2, 2, 2]


def test_a_foreign_graph_checks_sizes_that_come_from_data():
    def function(x):
        kept = x[x > 0]
        return kept.sum() if kept.shape[0] > 1 else x.new_full((), -1.0)

    compiled = torchwick.compile(function, backend=running_once([]))
    for values in ([1, 2, 3], [1, 2, -3], [1, -2, -3], [-1, -2, -3]):
        x = torch.tensor(values).float()
        assert_same(compiled(x), function(x))


def test_a_foreign_graph_holds_branches_and_grad_modes():
    def function(x):
        with torch.enable_grad():
            return x.sin() if x.sum() > 0 else x.cos()

    compiled = torchwick.compile(function, backend=running_once([]), fullgraph=True)
    for sign in (1, -1):
        x = (torch.rand(3) * sign).requires_grad_()
        with torch.no_grad():
            got, want = compiled(x), function(x)
        assert_same(torch.autograd.grad(got.sum(), x), torch.autograd.grad(want.sum(), x))
    assert_compiled(compiled, compiles=1)
