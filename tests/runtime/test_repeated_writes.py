"""A layer is repeated around its inner calls that write, and gives what interpreting each layer would."""

import copy
import random

import pytest
import torch
import transformers
from oracle import assert_compiled, assert_same, cases

import torchwick
from torchwick.frontend.vm.writing_calls import WritingCalls

pytestmark = pytest.mark.usefixtures("uncached")

LAYERS, ODD = 7, 4


class Store:
    """Each method but the first does something else for one layer."""

    def __init__(self):
        self.rows = [torch.ones(1, 4) for _ in range(LAYERS)]
        self.scale = 1.5
        self.context = None
        self.calls = 0
        self.factors = [2.0]

    def update(self, x, number, options=None):
        self.rows[number] = torch.cat([self.rows[number], x])
        return self.rows[number]

    def shortens(self, x, number):
        rows = self.update(x, number)
        return rows[:2] if number == ODD else rows

    def raises(self, x, number):
        rows = self.update(x, number)
        if number == ODD:
            raise KeyError(number)
        return rows

    def rescales(self, x, number):
        self.scale = 3.0 if number == ODD else 1.5
        return self.update(x, number)

    def reshapes(self, x, number):
        rows = self.update(x, number)
        if number == ODD:
            x.unsqueeze_(0)
        return rows

    def overwrites(self, x, number):
        if number == ODD:
            x.mul_(2)
        return self.update(x, number)

    def breaks(self, x, number):
        if number == ODD:
            self.scale = float(x.numpy().size)
        return self.update(x, number)

    def gives_its_operand(self, x, number):
        rows = self.update(x, number)[-len(x) :].clone()
        return x if number == ODD else rows

    def edits(self, x, number, options):
        if number == ODD:
            options["factor"] = 5.0
        return self.update(x, number)

    def enter(self, context):
        self.context = context

    def grows(self, x, number):
        if number == ODD and len(self.factors) == 1:
            self.factors.append(3.0)
        return self.update(x, number)

    def count(self):
        self.calls += 1


def with_method(name):
    def body(self, x, store):
        try:
            rows = getattr(store, name)(x, self.number)
        except KeyError:
            return -x
        return x + rows.mean(0) * len(rows) * x.ndim * store.scale * (2 if rows is x else 1)

    return body


def with_options(self, x, store):
    options = {"factor": 2.0, "operand": x}
    return store.edits(x, self.number, options).mean(0) + options["operand"] * options["factor"]


def lends_a_dict(self, x, store):
    options = {"operand": x}
    return x + store.update(x, self.number, options=options).sum(0)


def in_a_context(self, x, store):
    store.enter({"layer": (self.linear, 2)})
    linear, factor = store.context["layer"]
    store.enter(None)
    return linear(x) * factor


def changes_its_context(self, x, store):
    store.enter(context := {"factor": 2})
    context["factor"] = 3
    return x * store.context["factor"]


def also_uses_its_number(self, x, store):
    return x * self.number + store.update(x, self.number).mean(0)


def chooses_its_number(self, x, store):
    return x + store.update(x, self.number if self.is_own else self.other).mean(0)


def iterates(self, x, store):
    for factor in store.factors:
        x = x * factor + store.grows(x, self.number).mean(0)
    return x


def counts(self, x, store):
    store.count()
    return x * 2 if store.calls == ODD else x + 1


ALIKE = {
    "a cache": with_method("update"),
    "a dict that it only lends": lends_a_dict,
    "a context": in_a_context,
    "a write in place": with_method("overwrites"),
    "a choice of two numbers": chooses_its_number,
}
UNLIKE = {
    **{name: with_method(name) for name in ("shortens", "raises", "rescales", "reshapes", "gives_its_operand")},
    **{body.__name__: body for body in (with_options, changes_its_context, also_uses_its_number)},
    **{body.__name__: body for body in (iterates, counts)},
}


class Layer(torch.nn.Module):
    def __init__(self, number, bodies):
        super().__init__()
        self.number, self.other, self.is_own = number, LAYERS - 1 - number, False
        self.bodies = bodies
        self.linear = torch.nn.Linear(4, 4)

    def forward(self, x, store):
        for body in self.bodies:
            x = body(self, self.linear(x).tanh(), store).view(-1, 4)
        return x


@pytest.fixture
def made_again(monkeypatch):
    calls, again = [], WritingCalls.again
    monkeypatch.setattr(WritingCalls, "again", lambda self, call, *rest: calls.append(call) or again(self, call, *rest))
    return calls


def check(*bodies, fullgraph=True):
    layers = [Layer(number, bodies) for number in range(LAYERS)]

    def model(x, store):
        for layer in layers:
            x = layer(x, store)
        return x

    compiled, x = torchwick.compile(model, backend="eager", fullgraph=fullgraph), torch.randn(3, 4)
    for _ in range(2):
        stores = Store(), Store()
        assert_same(compiled(x, stores[0]), model(x, stores[1]))
        assert_same(*map(vars, stores))
        layers[2].number = layers[2].other = 0
    assert not torchwick.stats(compiled).eager_calls


@pytest.mark.parametrize("gradients", [False, True])
@cases("body", ALIKE)
def test_alike_layers_are_repeated(body, gradients, made_again):
    with torch.set_grad_enabled(gradients and body is not ALIKE["a write in place"]):
        check(body)
    assert len(made_again) >= LAYERS - 1


@torch.no_grad()
@cases("body", UNLIKE)
def test_a_layer_that_goes_another_way(body):
    check(body)


@torch.no_grad()
def test_a_break_inside_the_inner_call():
    check(with_method("breaks"), fullgraph=False)


@torch.no_grad()
@pytest.mark.parametrize("seed", range(8))
def test_mixtures(seed):
    choose = random.Random(seed)
    check(*choose.sample([*ALIKE.values()] * 3 + [*UNLIKE.values()], 3))


@torch.no_grad()
def test_a_decoder_with_its_cache(made_again):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 50}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=LAYERS, **sizes)).eval()
    compiled, ids = torchwick.compile(copy.deepcopy(model)), torch.tensor([[5, 6, 7]])
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    got, want = (each.generate(ids, **options).logits for each in (compiled, model))
    assert_same(got, want, atol=1e-5, rtol=1e-4)
    assert_compiled(compiled, native=True)
    assert sum(bool(call.handed_on) for call in made_again) >= 2 * (LAYERS - 1)
