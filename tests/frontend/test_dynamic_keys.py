"""One capture serves each name that picks a module of the same build, and a name's other uses stay eager's."""

import collections

import pytest
import torch
from oracle import assert_compiled, assert_same, cases, outcome
from torch import nn

import torchwick

pytestmark = pytest.mark.usefixtures("uncached")

NAMES = "default", "second", "third"


class Layer(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.heads = nn.ModuleDict({name: nn.Linear(3, 3) for name in NAMES})
        self.scales = dict.fromkeys(NAMES, 2.0)
        self.notes = {}
        self.counts = collections.defaultdict(int)
        self.active = [NAMES[0]]
        self.kind = "default"
        self.second = 5
        self.use = use

    def forward(self, x):
        known = self.heads.keys()
        for name in self.active:
            if isinstance(name, str) and name in known and self.kind == "default" and "ult" in self.kind:
                x = x + self.heads[name](x) * self.scales[name] + self.use(self, name)
        return x


def stack(use=lambda layer, name: 0):
    return nn.Sequential(*(Layer(use) for _ in range(4))).requires_grad_(False)


def choose(model, *names):
    for layer in model:
        layer.active = list(names)


@torch.no_grad()
def test_one_compile_serves_every_name_even_a_later_one():
    model, x = stack(), torch.randn(2, 3)
    model[1].active = model[2].active = model[0].active
    compiled = torchwick.compile(model, fullgraph=True)
    compiled(x)
    for name in (*NAMES, "later") * 3:
        for layer in model if name not in model[0].heads else ():
            layer.heads[name], layer.scales[name] = nn.Linear(3, 3).requires_grad_(False), 2.0
        choose(model, name)
        for _ in range(6):  # until the guards have their fast path
            assert_same(compiled(x), model(x))
    assert_compiled(compiled, compiles=1)


@cases(
    "change",
    {
        "one layer's name": lambda layer: layer.active.__setitem__(0, "third"),
        "an unknown name": lambda layer: layer.active.__setitem__(0, "absent"),
        "no string": lambda layer: layer.active.__setitem__(0, 1),
        "two names": lambda layer: layer.active.append("third"),
        "another class": lambda layer: layer.heads.__setitem__("second", nn.Tanh()),
        "another module": lambda layer: layer.heads.__setitem__("second", nn.Linear(3, 3).requires_grad_(False)),
        "a module gone": lambda layer: layer.heads.pop("second"),
        "another scale": lambda layer: layer.scales.update(second=-1.0),
        "a scale gone": lambda layer: layer.scales.pop("second"),
        "a string that only looks like a name": lambda layer: setattr(layer, "kind", "second"),
    },
)
@torch.no_grad()
def test_what_a_name_leads_to_is_guarded(change):
    model, x = stack(), torch.randn(2, 3)
    compiled = torchwick.compile(model)
    compiled(x)
    choose(model, "second")
    for _ in range(8):
        compiled(x)
    assert_compiled(compiled, compiles=1)
    change(model[2])
    assert_same(outcome(compiled, x), outcome(model, x))


def noting(layer, name):
    layer.notes[name] = len(layer.notes)
    return layer.notes[name]


def rescaling(layer, name):
    layer.scales["second"] = 3.0
    return layer.scales[name]


def missing(layer, name):
    try:
        return layer.notes[name]
    except KeyError as error:
        return len(error.args[0])


def matching(layer, name):
    match name:
        case "second":
            return 1
        case str():
            return 2


def keeping(layer, name):
    layer.notes["last"] = name
    return 0


@cases(
    "use",
    {
        "equal": lambda layer, name: name == "second",
        "equal, reflected": lambda layer, name: "second" != name,  # noqa: SIM300
        "equal to another": lambda layer, name: name == layer.kind,
        "identical": lambda layer, name: name is layer.kind,
        "ordered": lambda layer, name: name < "s",
        "length": lambda layer, name: len(name),
        "method": lambda layer, name: name.startswith("s"),
        "argument": lambda layer, name: "the second".endswith(name),
        "joined": lambda layer, name: len("-".join(layer.active)),
        "added": lambda layer, name: len("a" + name),
        "formatted": lambda layer, name: len(f"{name}!") + len(f"{layer.active}") + len("%s" % name),  # noqa: UP031
        "letters": lambda layer, name: (sum(map(ord, name)) + ord(name[0])) % 7,
        "in a tuple": lambda layer, name: name in ("second", None),
        "in a list with objects": lambda layer, name: name in [layer, "second"],
        "in a set": lambda layer, name: name in {"second", "other"},
        "in a string": lambda layer, name: name in "a second",
        "key of a new dict": lambda layer, name: {"second": 1}.get(name, 2) + len({name: 1, "second": 2}),
        "part of a key": lambda layer, name: {("second", 1): 1}.get((name, 1), 2),
        "lists that are equal": lambda layer, name: layer.active == ["second"],
        "attribute": lambda layer, name: getattr(layer, name, 0),
        "type": lambda layer, name: type(name) is str and bool(name),
        "abstract type": lambda layer, name: isinstance(name, collections.abc.Sequence),
        "position": lambda layer, name: list(layer.heads.keys()).index(name) + sorted(layer.scales).index(name),
        "default": lambda layer, name: layer.counts[name] + len(layer.counts),
        "written": noting,
        "after a write": rescaling,
        "missing": missing,
        "matched": matching,
        "kept": keeping,
    },
)
@torch.no_grad()
def test_other_uses_of_a_name(use):
    def run(wrap):
        torch.manual_seed(0)
        model, x, seen = stack(use), torch.randn(2, 3), []
        called = wrap(model)
        for name in NAMES:
            choose(model, name)
            seen += [called(x), dict(model[1].notes), dict(model[1].counts)]
        return seen, called

    got, compiled = run(lambda model: torchwick.compile(model, fullgraph=True))
    assert_same(got, run(lambda model: model)[0])
    assert_compiled(compiled)


def appending(layer, name):
    if len(layer.active) < 2:
        layer.active.append("third")
    return 0


@cases(
    "use",
    {
        "identity": lambda layer, name: layer.active is layer.notes["first"],
        "address": lambda layer, name: id(layer.active) == id(layer.notes["first"]),
        "write": appending,
    },
)
@torch.no_grad()
def test_layers_that_share_their_list_of_names_at_first(use):
    def run(wrap):
        torch.manual_seed(0)
        model, x, shared = stack(use), torch.randn(2, 3), [NAMES[0]]
        for layer in model:
            layer.active = layer.notes["first"] = shared
        called = wrap(model)
        first = called(x)
        choose(model, "second")
        return (first, called(x), shared, [layer.active for layer in model]), called

    got, compiled = run(lambda model: torchwick.compile(model, fullgraph=True))
    assert_same(got, run(lambda model: model)[0])
    assert_compiled(compiled)


def test_a_name_across_a_break():
    model, x = stack(lambda layer, name: torch.compiler.disable(len)(name)), torch.randn(2, 3)
    compiled = torchwick.compile(model)
    for name in NAMES:
        choose(model, name)
        assert_same(compiled(x), model(x))
    assert torchwick.stats(compiled).breaks


def test_lora_adapters_share_a_compile_and_get_their_own_gradients():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["0", "2"], init_lora_weights=False)
    model = peft.get_peft_model(nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4)), config)
    for name in NAMES[1:]:
        model.add_adapter(name, config)
    compiled, x = torchwick.compile(model, fullgraph=True), torch.randn(3, 8)

    def result_and_gradients(call):
        model.zero_grad()
        (result := call(x)).sum().backward()
        return result, [weight.grad for weight in model.parameters()]

    assert_same(result_and_gradients(compiled), result_and_gradients(model))
    for name in NAMES * 2:
        model.set_adapter(name)
        assert_same(result_and_gradients(compiled), result_and_gradients(model))
    assert_compiled(compiled, compiles=1)
