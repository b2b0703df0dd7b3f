import dataclasses
import threading

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_same, cases, outcome
from torch import nn

import torchwick
from torchwick import make_graph

every_mode = pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])


def replays(function, mode, example, *others):
    graph = make_graph(function, mode=mode)(*example)
    for args in (example, *others):
        want = function(*args)
        assert_same(graph(*args), want)
        assert_same(graph.to_fx()(*args), want)
    return graph


@every_mode
def test_nested_arguments_and_results(mode):
    @dataclasses.dataclass
    class Pair:
        left: torch.Tensor
        label: str

    def function(table, pair, scale):
        return {
            "sum": table["a"] + table["b"][1] * scale,
            "pair": Pair(-pair.left, pair.label),
            "shape": pair.left.shape,
        }

    def arguments():
        return {"a": torch.randn(3), "b": [None, torch.randn(3)]}, Pair(torch.randn(2), "label"), 2

    graph = replays(function, mode, arguments(), arguments())
    table, pair, _ = arguments()
    assert_same(graph(table, scale=2, pair=pair), function(table, pair, 2))
    for bad in [(table, pair, 3), (table, pair, 2.0), (table, pair), ({"a": table["a"]}, pair, 2)]:
        with pytest.raises(torchwick.GuardFailed):
            graph(*bad)


def test_the_printed_graph():
    def layer(x, weight):
        return F.linear(x, weight).relu()

    line = layer.__code__.co_firstlineno + 1
    assert str(make_graph(layer, mode="symbolic")(torch.ones(5, 4), nn.Parameter(torch.ones(3, 4), False))) == (
        "graph(x: f32[s0,s1], weight: f32[3,4]):\n"
        "  assume s1 == 4\n"
        f"  %0: f32[4,3]{{1,4}} = t(weight)  # test_make_graph.py:{line}\n"
        f"  %1: f32[s0,3] = mm(x, %0)  # test_make_graph.py:{line}\n"
        f"  %2: f32[s0,3] = relu(%1)  # test_make_graph.py:{line}\n"
        "  return %2"
    )


@every_mode
def test_one_tensor_in_two_places(mode):
    x = torch.ones(2)
    replays(torch.sub, mode, (x, x), (x, x * 3))


@every_mode
def test_closed_over_tensors_are_read_live(mode):
    layer, x = nn.Linear(3, 2), torch.randn(4, 3)
    graph = make_graph(layer, mode=mode)(x)
    assert {id(tensor) for tensor in graph.constants} == {id(layer.weight), id(layer.bias)}
    layer.weight.data.mul_(2)
    assert_same(torch.autograd.grad(graph(x).sum(), layer.weight), torch.autograd.grad(layer(x).sum(), layer.weight))


@pytest.mark.parametrize(("mode", "batches"), [("real", 1), ("fake", 0), ("symbolic", 0)])
def test_only_real_mode_has_effects(mode, batches):
    norm, state = nn.BatchNorm1d(3), torch.get_rng_state()
    graph = make_graph(lambda x: norm(x + torch.rand(4, 3)), mode=mode)(torch.ones(4, 3))
    assert (norm.num_batches_tracked, torch.equal(state, torch.get_rng_state())) == (batches, not batches)
    graph(torch.ones(4, 3))
    assert norm.num_batches_tracked == batches + 1


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.conv = nn.Embedding(20, 8), nn.Conv1d(8, 8, 3, padding=1)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, activation="gelu", batch_first=True)

    def forward(self, ids):
        h = self.conv(self.layer(self.embed(ids)).transpose(1, 2))
        return F.cross_entropy(h[:, :, 1:].transpose(1, 2).flatten(0, 1), ids[:, 1:].flatten() % 8)


@every_mode
def test_forward_and_backward_are_one_graph(mode):
    model = Block()

    def step(ids):
        return torch.autograd.grad(model(ids), list(model.parameters()))

    others = [(torch.randint(20, shape),) for shape in ([(3, 9), (5, 5)] if mode == "symbolic" else [(2, 6)])]
    graph = replays(step, mode, (torch.randint(20, (2, 6)),), *others)
    assert "aten.convolution_backward.default" in graph.ops()


def test_backward_leaves_no_fake_in_a_real_parameter():
    layer = nn.Linear(3, 1)

    def step(x):
        layer(x).sum().backward()
        return layer.weight.grad

    graph = make_graph(step, mode="fake")(torch.ones(2, 3))
    assert layer.weight.grad is None
    assert_same(graph(torch.ones(2, 3)), torch.full((1, 3), 2.0))


SYMBOLIC = {
    "reshape": lambda x: x.reshape(-1, x.shape[0]).t().flatten() * x.shape[1],
    "factories": lambda x: x + torch.arange(x.shape[1]) + torch.ones(x.shape[0], 1).tril(),
    "slices": lambda x: torch.cat([x[:, 1:], x[:, : x.shape[1] // 2], x[:, -1:]], 1)[::2],
    "floats": lambda x: x / x.shape[1] ** 0.5 + x.shape[0] / 3,
    "no rule": lambda x: x.sort().values.cumprod(0).topk(3).values.view(-1),
    "convolution": lambda x: F.max_pool2d(F.conv2d(x[None, None], torch.ones(2, 1, 3, 3), padding=1), 2).flatten(1),
    "sizes": lambda x: (x.numel() + 1, x.shape[0] > 4),
}


@cases("function", SYMBOLIC)
def test_a_symbolic_graph_replays_at_other_sizes(function):
    replays(function, "symbolic", (torch.randn(6, 6),), (torch.randn(9, 7),), (torch.randn(4, 20),))


@pytest.mark.parametrize(
    "bad", [torch.ones(3, 2), torch.ones(5, 1), torch.ones(5), torch.ones(2, 5).T, torch.ones(5, 2).int()]
)
def test_a_symbolic_graph_refuses_what_it_did_not_assume(bad):
    graph = make_graph(lambda x: x.add_(1) if x.shape[0] > 4 else x, mode="symbolic")(torch.ones(6, 3))
    with pytest.raises(torchwick.GuardFailed):
        graph(bad)
    assert (bad == 1).all()


def test_a_failed_guard_names_the_size_and_the_line():
    def function(x):
        return x + 1 if x.shape[0] > 4 else x

    graph = make_graph(function, mode="symbolic")(torch.ones(6))
    with pytest.raises(torchwick.GuardFailed, match=r"(?s)s0 > 4, where s0 is x.size\(0\).*return x \+ 1 if"):
        graph(torch.ones(3))


READS = {
    "bool": lambda x: x + 1 if x[0] > 0 else x,
    "item": lambda x: x * x[0].item(),
    "float": lambda x: x * float(x[0]),
    "index": lambda x: x * [1, 2, 3][x[0].long()],
    "tolist": lambda x: x * x.tolist()[0],
    "numpy": lambda x: x * torch.from_numpy(x.numpy().copy()),
    "equal": lambda x: x * torch.equal(x, torch.ones(2)),
    "mask": lambda x: x * len(x[x > 0]),
}


@cases("function", READS)
def test_a_value_that_python_reads_is_never_baked_in(function):
    graph = replays(function, "real", (torch.ones(2),))
    with pytest.raises(torchwick.GuardFailed, match="test_make_graph"):
        graph(-torch.ones(2))
    for mode in ("fake", "symbolic"):
        with pytest.raises(torchwick.DataDependent, match="test_make_graph"):
            make_graph(function, mode=mode)(torch.ones(2))


UNSEEN = {
    "a list of tensors": lambda x: torch.tensor([x[0], x[1]]),
    "an address": lambda x: x * x.data_ptr(),
    "assigned data": lambda x: setattr(x, "data", x + 1),
}


@every_mode
@cases("function", UNSEEN)
def test_what_cannot_be_recorded_is_refused(function, mode):
    with pytest.raises(torchwick.Error):
        make_graph(function, mode=mode)(torch.ones(2))


def test_a_tensor_made_behind_the_dispatchers_back_is_refused():
    with pytest.raises(torchwick.Error, match="cannot be recorded"):
        make_graph(lambda x: nn.Parameter(x + 1) * 2)(torch.ones(2))


def test_a_failed_check_undoes_earlier_writes():
    graph, x = make_graph(lambda x: x + 1 if x.sub_(1).sum() > 0 else x)(torch.full([2], 5.0)), torch.zeros(2)
    assert outcome(graph, x) is torchwick.GuardFailed
    assert x.tolist() == [0, 0]


CONVERSIONS = {
    "to": lambda x: x.to(torch.float64),
    "double": lambda x: x.double(),
    "type_as": lambda x: x.type_as(DOUBLE),
    "to a tensor": lambda x: x.to(DOUBLE),
    "type": lambda x: x.type(torch.float64),
    "to with a device": lambda x: x.to("cpu", torch.float64),
}
DOUBLE = torch.ones(1, dtype=torch.float64)
CAPTURES = {mode: lambda f, x, mode=mode: make_graph(f, mode=mode)(x) for mode in ("real", "fake", "symbolic")}
CAPTURES["trace"] = lambda f, x: torchwick.trace(f, x).graph


@cases("capture", CAPTURES)
@cases("convert", CONVERSIONS)
def test_a_conversion_is_one_differentiable_node(convert, capture):
    graph, x = capture(convert, torch.ones(3)), torch.randn(3, requires_grad=True)
    assert (graph.ops(), graph.constants) == (["aten._to_copy.default"], ())
    assert graph.nodes[0].inputs[0].name == "x"
    assert_same(torch.autograd.grad(graph(x).sum(), x)[0], torch.ones(3))
    assert capture(convert, DOUBLE.clone()).ops() == []


@cases("capture", CAPTURES)
def test_factories_and_literals_are_fresh_on_each_replay(capture):
    graph = capture(
        lambda x: (torch.zeros(3).add_(x), torch.tensor([1.0, 2, 3]).mul_(x), torch.tensor(1)), torch.full([3], 2.0)
    )
    for run in (graph, graph, graph.to_fx(), graph.to_fx()):
        results = run(torch.ones(3))
        assert_same(results, (torch.ones(3), torch.tensor([1.0, 2, 3]), torch.tensor(1)))
        results[2].add_(1)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x

    @staticmethod
    def backward(ctx, grad):
        return -ctx.scale * grad, None


def boundaries(x):
    with torch.no_grad():
        frozen = x.exp()
    return x * frozen + x.detach() * x + (x * 2).detach_() + Reversed.apply(x, 3) + x


@cases("capture", CAPTURES)
def test_gradient_boundaries_survive(capture):
    graph, x = capture(boundaries, torch.ones(3)), torch.randn(3, requires_grad=True)
    want = torch.autograd.grad(boundaries(x).sum(), x)
    assert_same(torch.autograd.grad(graph(x).sum(), x), want)
    assert_same(torch.autograd.grad(graph.to_fx()(x).sum(), x), want)


@cases("capture", CAPTURES)
def test_is_compiling_on_this_thread_only(capture):
    seen = []

    def note():
        seen.append((torch.compiler.is_compiling(), torchwick.is_compiling()))

    def function(x):
        note()
        other = threading.Thread(target=note)
        other.start()
        other.join()
        return x

    capture(function, torch.ones(2))
    note()
    assert seen == [(True, True), (False, False), (False, False)]


@cases("capture", CAPTURES)
def test_a_graph_can_be_captured_and_compiled_in_turn(capture):
    layer, x = nn.Linear(3, 3).requires_grad_(False), torch.randn(2, 3)
    graph = capture(lambda x: {"y": layer(x).relu()}, x)
    assert_same(make_graph(graph, mode="symbolic")(x)(x), {"y": layer(x).relu()})
    compiled = torchwick.compile(graph, fullgraph=True)
    assert_same(compiled(x), {"y": layer(x).relu()})
    assert torchwick.stats(compiled).kernels == 1


def test_bad_arguments():
    with pytest.raises(ValueError, match="unknown mode"):
        make_graph(torch.neg, mode="meta")
    with pytest.raises(TypeError, match="function or a module"):
        make_graph(3)
