"""A repeated layer is interpreted, lowered and scheduled once, and gives what doing so for each would."""

import collections

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_compiled, assert_same, cases

import torchwick
from torchwick.frontend.vm import repeats
from torchwick.ir.printer import format_graph
from torchwick.passes import lowering
from torchwick.passes.copying import copy_period
from torchwick.runtime import native
from torchwick.schedule import pipeline
from torchwick.schedule.fusion import Fusion

pytestmark = pytest.mark.usefixtures("uncached")

LAYERS = 9
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


class Layer(torch.nn.Module):
    special = None

    def __init__(self):
        super().__init__()
        self.norm = torch.nn.LayerNorm(16)
        self.up = torch.nn.Linear(16, 32)
        self.down = torch.nn.Linear(32, 16)
        self.activation = F.gelu
        self.options = {"scales": [0.5, 1.0]}

    def forward(self, x, shift=0.0):
        change = self.down(self.activation(self.up(self.norm(x) + shift)))
        for scale in self.options["scales"]:
            change = change * scale
        if self.up is type(self).special or self.up.weight.requires_grad is False:
            change = -change
        return x + change


class Stack(torch.nn.Module):
    def __init__(self, body=None):
        super().__init__()
        self.layers = torch.nn.ModuleList(Layer() for _ in range(LAYERS))
        self.body = body or plain

    def forward(self, x):
        return self.body(self.layers, x)


def plain(layers, x):
    for layer in layers:
        x = layer(x)
    return x


@pytest.fixture
def repeated(monkeypatch):
    """Counts the calls that were not interpreted, by the number of their entries."""
    counts = collections.Counter()
    run_ops = repeats.Repeats._run_ops

    def counting(self, record, matching):
        counts[len(record.entries)] += 1
        return run_ops(self, record, matching)

    monkeypatch.setattr(repeats.Repeats, "_run_ops", counting)
    return counts


@pytest.fixture
def sampled(monkeypatch):
    """Has an entry for each schedule that was made from a sample, after comparing it with the whole one."""
    found = []
    from_a_sample = pipeline._planned_from_a_sample

    def compared(partition, roots, target):
        if planned := from_a_sample(partition, roots, target):
            found.append(planned.bound == pipeline._planned(partition, Fusion(partition, roots), target).bound)
        return planned

    monkeypatch.setattr(pipeline, "_planned_from_a_sample", compared)
    return found


@torch.no_grad()
def test_copied_periods_are_what_lowering_each_gives(monkeypatch):
    captured, copied = [], []
    monkeypatch.setattr(native, "lower", lambda graph, **_: captured.append(graph) or lowering.lower(graph))
    torchwick.compile(Stack(with_every_state))(torch.randn(6, 16))
    monkeypatch.setattr(lowering, "copy_period", lambda *args: copied.append(copy_period(*args)) or copied[-1])
    with_copies = format_graph(lowering.lower(captured[0]))
    monkeypatch.setattr(lowering, "copy_period", lambda *args: None)
    assert with_copies == format_graph(lowering.lower(captured[0]))
    assert len(copied) >= LAYERS - 3 and all(copied)


@pytest.mark.parametrize("dynamic", [False, True])
@torch.no_grad()
def test_alike_layers_are_done_once(repeated, sampled, dynamic):
    model, x = Stack(), torch.randn(6, 16)
    compiled = torchwick.compile(model, dynamic=dynamic)
    assert_same(compiled(x), model(x), **CLOSE)
    assert_compiled(compiled, 1, native=True)
    assert repeated[max(repeated)] >= LAYERS - 2 and sampled == [True]


def test_gradients_pass_through_repeated_layers(repeated):
    model, x = Stack(), torch.randn(6, 16)
    compiled = torchwick.compile(model)
    got, want = (torch.autograd.grad(each(x).square().mean(), list(model.parameters())) for each in (compiled, model))
    assert_same(got, want, **CLOSE)
    assert_compiled(compiled, 1, native=True)
    assert repeated


CHANGES = {
    "an activation": lambda layer, patch: setattr(layer, "activation", torch.tanh),
    "a number in a list": lambda layer, patch: layer.options["scales"].__setitem__(0, 2.0),
    "a list's length": lambda layer, patch: layer.options["scales"].append(3.0),
    "a submodule's number": lambda layer, patch: setattr(layer.norm, "eps", 0.5),
    "a submodule": lambda layer, patch: setattr(layer, "norm", torch.nn.Identity()),
    "no bias": lambda layer, patch: setattr(layer.up, "bias", None),
    "a frozen weight": lambda layer, patch: layer.up.requires_grad_(False),
    "a hook": lambda layer, patch: layer.down.register_forward_hook(lambda module, args, result: result * 2),
    "a hook before": lambda layer, patch: layer.register_forward_pre_hook(lambda module, args: args[0] + 1),
    "its own forward": lambda layer, patch: setattr(layer.norm, "forward", torch.sin),
    "a class attribute": lambda layer, patch: patch.setattr(Layer, "special", layer.up),
}


@cases("change", CHANGES)
@pytest.mark.parametrize("place", [1, 5])
@torch.no_grad()
def test_each_layer_has_its_own_guards(change, place, monkeypatch):
    model, x = Stack(), torch.randn(6, 16)
    compiled = torchwick.compile(model, backend="eager")
    for _ in range(30):  # until the guards have their fast path
        before = compiled(x)
    change(model.layers[place], monkeypatch)
    assert not torch.allclose(before, model(x))
    assert_same(compiled(x), model(x), **CLOSE)
    assert_compiled(compiled, 2)


@cases(
    "write",
    {
        "attribute": lambda shared: setattr(shared, "negative_slope", 0.5),
        "table of hooks": lambda shared: shared._forward_hooks.__setitem__(0, tripled),
    },
)
@torch.no_grad()
def test_a_write_between_layers_to_what_they_share(write, repeated):
    class Sharer(torch.nn.Module):
        def forward(self, x):
            return shared(x) - 1

    def model(x):
        for number, layer in enumerate(layers):
            if number == 4:
                write(shared)
            x = layer(x)
        return x

    layers, x, results = [Sharer() for _ in range(LAYERS)], torch.randn(6), []
    for call in (compiled := torchwick.compile(model, fullgraph=True), model):
        shared = torch.nn.LeakyReLU()
        results.append(call(x))
    assert_same(*results)
    assert_compiled(compiled)
    assert repeated


def tripled(module, args, result):
    return result * 3


def with_a_write(layers, x):
    for number, layer in enumerate(layers):
        layer.options["scales"][0] = 0.1 * number
        x = layer(x)
    return x


def with_a_counter(layers, x):
    count = x[:, :1]
    for layer in layers:
        x, count = layer(x), count * 0.5 + 1
    return x + count


def with_values_from_before(layers, x):
    shifts = [(x[:1] * number).sin() for number in range(len(layers))]
    for layer, shift in zip(layers, shifts):
        x = layer(x, shift)
    return x


def with_every_state(layers, x):
    return [x := layer(x) for layer in layers]


def with_every_state_joined(layers, x):
    return torch.stack(with_every_state(layers, x)).sum(0)


def with_a_long_skip(layers, x):
    states = [x, x]
    for layer in layers:
        states.append(layer(states[-1]) + states[-2])
    return states[-1] + states[4]


def with_changing_modes(layers, x):
    for number, layer in enumerate(layers):
        with torch.autocast("cpu", enabled=number == 4):
            x = layer(x)
    return x


def with_one_tensor_twice(layers, x):
    for number, layer in enumerate(layers):
        x = layer(x, x if number < 4 else x * 2)
    return x


def with_one_layer(layers, x):
    for _ in layers:
        x = layers[0](x)
    return x


def with_a_break(layers, x):
    for number, layer in enumerate(layers):
        x = layer(x)
        if number == 6:
            torchwick.graph_break()
    return x


BODIES = {name.replace("_", " "): body for name, body in globals().items() if name.startswith("with_")}


@cases("body", BODIES)
@torch.no_grad()
def test_what_surrounds_the_layers(body):
    model, x = Stack(body), torch.randn(6, 16)
    compiled = torchwick.compile(model)
    assert_same(compiled(x), model(x), **({"atol": 0.05, "rtol": 0.05} if body is with_changing_modes else CLOSE))
    assert torchwick.stats(compiled).kernels and not torchwick.stats(compiled).eager_calls


def test_a_call_whose_op_fails_the_second_time_raises_as_in_eager():
    def bump(x):
        try:
            return x.add_(1)
        except RuntimeError:
            return x + 2

    def both(x):
        return bump((x * 1).expand(3)[:1]), bump((x * 1).expand(3))

    x = torch.ones(1)
    assert_same(torchwick.compile(both)(x), both(x))


def test_a_value_read_in_a_call_is_read_again():
    def decided(x, flag):
        return x + 1 if flag else x * 3

    def both(x):
        return decided(x, torch.tensor(True)), decided(x, torch.tensor(False))

    compiled, x = torchwick.compile(both, fullgraph=True), torch.ones(2)
    assert_same(compiled(x), both(x))
    assert_compiled(compiled, 1)


class Settings:
    def __init__(self):
        self.values = {"scale": 2.0}

    def __getattr__(self, name):
        return self.values[name]


@pytest.mark.parametrize("changed_at", [None, 6])
def test_a_call_without_tensors_is_repeated_until_what_it_reads_changes(repeated, changed_at):
    def program(x, settings):
        for number in range(LAYERS):
            if number == changed_at:
                settings.values["scale"] = 3.0
            x = x * settings.scale
        return x

    compiled, x = torchwick.compile(program, fullgraph=True), torch.randn(3)
    assert_same(compiled(x, Settings()), program(x, Settings()))
    assert repeated.total() >= 4


class Heads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = torch.nn.Linear(4, 4)

    def forward(self, x):
        return self.mix(x.t().contiguous().reshape(-1, 4)).view(x.shape).float() + x.reshape(-1).view(x.shape)


def test_an_exported_layer_is_repeated_and_serves_any_strides(repeated):
    model = torch.nn.Sequential(*(Heads() for _ in range(LAYERS)))
    program = torchwick.export(model, (torch.randn(6, 8),))
    assert repeated[max(repeated)] >= LAYERS - 3
    for x in (torch.randn(6, 8), torch.randn(8, 6).t()):
        assert_same(program(x), model(x), **CLOSE)
    repeated.clear()
    torchwick.compile(model)(torch.randn(6, 8))  # now that export's handlers are there
    assert repeated[max(repeated)] >= LAYERS - 3


def routed(layer, x):
    values, _ = x.kthvalue(2)
    return layer(x * values.mean().tanh())


def with_routing(layers, x):
    for layer in layers:
        x = routed(layer, x)
    return x


@torch.no_grad()
def test_an_op_with_new_symbols_each_time_keeps_only_its_own_call_from_repeating(repeated):
    model, x = Stack(with_routing), torch.randn(6, 16)
    compiled = torchwick.compile(model, dynamic=True)
    assert_same(compiled(x), model(x), **CLOSE)
    assert_compiled(compiled, 1)
    assert max(repeated.values()) >= LAYERS - 2
