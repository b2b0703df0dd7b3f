"""A slice of `make memory`, and what becomes of dropped weights."""

import gc
import weakref

import pytest
import torch
from host import memory
from oracle import assert_compiled
from torch import nn

import torchwick
from torchwick.llvm import workspace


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


@pytest.fixture
def blocks(monkeypatch):
    """Weak references to the large blocks of working memory that are made."""

    def allocate(size):
        block = real(size)
        if size > workspace._LARGE:
            made.append(weakref.ref(block.owner))
        return block

    gc.collect()
    workspace.release_all()
    made, real = [], workspace._allocate
    monkeypatch.setattr(workspace, "_allocate", allocate)
    return made


def wide_model():
    return torchwick.compile(nn.Sequential(nn.Linear(4, 1024), nn.ReLU(), nn.Linear(1024, 4)).requires_grad_(False))


LARGE, SMALL = torch.ones(10_000, 4), torch.ones(3, 4)


def test_the_memory_of_one_large_call_is_given_back_at_once(blocks):
    model = wide_model()
    model(LARGE)
    assert [block() for block in blocks] == [None]
    assert_compiled(model, native=True)


@pytest.mark.parametrize("is_dropped", [False, True])
def test_memory_that_calls_keep_needing_is_kept_until_they_stop(blocks, is_dropped):
    model = wide_model()
    for x in [LARGE, SMALL, SMALL] * 6:
        model(x)
    assert [block() is not None for block in blocks] == [False, True]
    if is_dropped:
        del model
        gc.collect()
    else:
        for _ in range(40):
            model(SMALL)
    assert blocks[1]() is None
