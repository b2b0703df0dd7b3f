"""A slice of `make memory`, and what becomes of dropped weights."""

import gc
import weakref

import pytest
import torch
from hardening import memory
from torch import nn

import torchwick


@pytest.mark.parametrize(("count", "trains"), [(2000, False), (600, True)])
def test_memory_is_flat_over_calls(count, trains):
    assert memory.is_flat(grown := memory.over_calls(count, trains), count), grown


def test_memory_is_flat_over_models():
    assert memory.is_flat(grown := memory.over_models(4), 4), grown


@torchwick.compile
def apply(model, x):
    return model(x)


USES = {
    "module": torchwick.compile,
    "method": lambda model: torchwick.compile(model.forward),
    "closure": lambda model: torchwick.compile(lambda x: model(x)),
    "argument of a function that lives on": lambda model: lambda x: apply(model, x),
    "parametrized": lambda model: torchwick.compile(nn.utils.parametrizations.weight_norm(model)),
    "trace": lambda model: torchwick.trace(model, (torch.ones(2, 4),)),
    "export": lambda model: torchwick.export(model, (torch.ones(2, 4),)),
}


def test_a_replaced_models_weights_are_freed():
    models = [nn.Linear(4, 4)]
    compiled, weights = torchwick.compile(lambda x: models[0](x)), weakref.ref(models[0].weight)
    for _ in range(30):
        compiled(torch.ones(4))
    models[0] = nn.Linear(4, 4, bias=False)
    compiled(torch.ones(4))
    gc.collect()
    assert weights() is None


def test_a_dropped_models_weights_are_freed():
    def used(use):
        run = use(model := nn.Linear(4, 4))
        for _ in range(30):
            run(torch.ones(2, 4)).sum().backward()
        return [weakref.ref(weight.untyped_storage()) for weight in model.parameters()]

    storages = {name: used(use) for name, use in USES.items()}
    gc.collect()
    gc.collect()  # for what a class held
    assert [name for name, weights in storages.items() if any(weight() is not None for weight in weights)] == []
