"""Once a function is hot, most guards give way to a snapshot of memory. Every change must still be noticed."""

import collections
import gc
import types
import weakref

import pytest
import torch
from oracle import assert_compiled, assert_same, cases
from torch import nn

import torchwick
from torchwick.frontend.guards import fast_path

SHIFT = 1.0
HOT = fast_path._FIRST_SNAPSHOT + 2


class Slotted:
    __slots__ = ("value",)


def build():
    def helper(x, factor=2.0, *, offset=0.5):
        return x * factor + offset + captured

    def recapture():
        nonlocal captured
        captured = 9.0

    class Base(nn.Module):
        bonus = 1.0

    class Net(Base):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(3, 3), nn.Dropout(1.0), nn.Linear(3, 3)).eval()
            self.items, self.order = [1.0, 2.0], collections.OrderedDict(a=2.0, b=3.0)
            self.settings, self.slotted, self.names = types.SimpleNamespace(scale=2.0), Slotted(), {"a"}
            self.slotted.value, self.table, self.recapture, self.helper = 1.0, torch.randn(3, 3), recapture, helper

        def forward(self, x):
            x = helper(self.body(x)) * self.settings.scale + sum(self.items) + self.bonus + SHIFT + self.slotted.value
            return x * next(iter(self.order.values())) + ("b" in self.names), self.table * 2

    captured = 3.0
    return Net()


CHANGES = {
    "a weight's values": lambda net: net.body[0].weight.data.mul_(2),
    "a weight's memory": lambda net: setattr(net.body[0].weight, "data", torch.randn(3, 3).t()),
    "a weight": lambda net: setattr(net.body[0], "weight", nn.Parameter(torch.randn(3, 3))),
    "a submodule": lambda net: net.body.__setitem__(2, nn.Tanh()),
    "the mode": lambda net: net.train(),
    "a hook": lambda net: net.body[0].register_forward_hook(lambda module, args, result: result * 3),
    "a tensor's shape": lambda net: net.table.unsqueeze_(0),
    "a tensor's dtype": lambda net: setattr(net.table, "data", net.table.double()),
    "requires_grad": lambda net: net.table.requires_grad_(),
    "a list's item": lambda net: net.items.__setitem__(1, 5.0),
    "a list's length": lambda net: net.items.extend([1.0] * 50),
    "the order of a dict": lambda net: net.order.move_to_end("a"),
    "a set": lambda net: net.names.add("b"),
    "a namespace": lambda net: setattr(net.settings, "scale", 4.0),
    "a slot": lambda net: setattr(net.slotted, "value", 4.0),
    "a class attribute": lambda net: setattr(type(net), "bonus", 7.0),
    "the bases": lambda net: setattr(type(net), "__bases__", (type("Other", (nn.Module,), {"bonus": 5.0}),)),
    "the class": lambda net: setattr(net.body[1], "__class__", nn.Tanh),
    "the whole __dict__": lambda net: setattr(net.body[0], "__dict__", vars(nn.Linear(3, 3))),
    "a default": lambda net: setattr(net.helper, "__defaults__", (5.0,)),
    "a keyword default": lambda net: net.helper.__kwdefaults__.update(offset=4.0),
    "a cell": lambda net: net.recapture(),
    "a global": lambda net: globals().update(SHIFT=SHIFT + 1),
}


def full_runs(compiled, monkeypatch):
    runs = []
    for variant in compiled.torchwick_compiler._entry.variants:
        real = variant.check._in_full
        monkeypatch.setattr(variant.check, "_in_full", lambda *args, real=real: runs.append(1) or real(*args))
    return runs


@cases("change", CHANGES)
def test_a_change_after_the_snapshot_is_noticed(change):
    net, x = build(), torch.randn(2, 3)
    compiled = torchwick.compile(net, fullgraph=True, backend="eager")
    for _ in range(HOT):
        before = compiled(x)
    assert compiled.torchwick_compiler._entry.variants[0].check._snapshot.uses[0]
    change(net)
    assert_same(compiled(x), net(x))
    with pytest.raises(AssertionError):
        assert_same(before, net(x))
    assert_compiled(compiled)


def test_what_keeps_changing_is_left_to_the_guards(monkeypatch):
    net, x = build(), torch.randn(2, 3)
    compiled = torchwick.compile(net, fullgraph=True, backend="eager")

    def run_while_changing(count):
        for number in range(count):
            globals()["PASS"], net.table = number, torch.randn(3, 3)
            assert_same(compiled(x), net(x))

    run_while_changing(HOT + 30)
    runs = full_runs(compiled, monkeypatch)
    run_while_changing(10)
    assert not runs
    assert_compiled(compiled, compiles=1)


def test_a_snapshot_keeps_no_argument_and_goes_with_its_model():
    net, x = build(), torch.randn(2, 3)
    compiled, argument, weight = torchwick.compile(net, backend="eager"), weakref.ref(x), weakref.ref(net.table)
    for _ in range(HOT):
        compiled(x)
    del x
    gc.collect()
    assert argument() is None
    del net, compiled
    gc.collect()
    assert weight() is None
