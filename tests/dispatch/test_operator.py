import pytest
import torch
from oracle import assert_same, check
from torch.utils._python_dispatch import TorchDispatchMode

import torchwick
from torchwick import Layer, Operator

X = torch.arange(3.0)


def twice_with(*fallthroughs):
    twice = Operator("twice")
    twice.impl(Layer.BACKEND)(lambda function, x: function(function(x)))
    for layer in fallthroughs:
        twice.fallthrough(layer)
    return twice


ABOVE_BACKEND = [layer for layer in Layer if layer is not Layer.BACKEND]


def under_fake_mode(twice):
    with torchwick.FakeMode():
        return twice(torch.sin, torch.ones(2))


MEETS = {
    Layer.AUTOGRAD: lambda twice: twice(torch.sin, X.clone().requires_grad_()),
    Layer.FUNCTIONALIZE: lambda twice: torchwick.trace(lambda x: twice(torch.sin, x), X, force_outplace=True),
    Layer.TRACE: lambda twice: torchwick.make_graph(lambda x: twice(torch.sin, x))(X),
    Layer.FAKE: under_fake_mode,
}


@pytest.mark.parametrize("layer", MEETS)
def test_a_missing_implementation_is_named(layer):
    twice = twice_with(*(other for other in ABOVE_BACKEND if other is not layer))
    with pytest.raises(torchwick.Error, match=rf"(?s)`twice`.*Layer\.{layer.name}.*test_operator"):
        MEETS[layer](twice)
    twice.fallthrough(layer)
    assert MEETS[layer](twice) is not None


def test_the_backend_is_required():
    with pytest.raises(torchwick.Error, match=r"`empty`.*Layer\.BACKEND"):
        Operator("empty")(X)
    with pytest.raises(ValueError, match="cannot fall through"):
        Operator("empty").fallthrough(Layer.BACKEND)
    with pytest.raises(TypeError, match="Layer or a class"):
        Operator("empty").impl("cpu")


def test_calling_again_goes_down_and_nesting_starts_afresh():
    twice, visits = twice_with(), []
    for layer in (Layer.AUTOGRAD, Layer.TRACE):
        twice.impl(layer)(lambda *args, layer=layer: visits.append(layer.name) or twice(*args))
    x = X.clone().requires_grad_()
    graph = torchwick.make_graph(lambda x: twice(lambda y: twice(torch.neg, y), x))(x)
    assert graph.ops() == ["aten.neg.default"] * 4
    assert visits == ["AUTOGRAD", "TRACE"] * 3


def test_an_implementation_for_a_mode():
    class Counting(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return op(*args, **(kwargs or {}))

    class Special(Counting):
        pass

    twice = twice_with()
    with Special(), pytest.raises(torchwick.Error, match=r"`twice`.*Special"):
        twice(torch.neg, X)

    @twice.impl(Counting)
    def count(mode, function, x):
        mode.calls += 1
        return twice(function, x)

    with Special() as outer, Counting() as inner:
        assert_same(twice(torch.neg, X), X)
    assert (outer.calls, inner.calls) == (1, 1)


def test_an_implementation_for_fakes_gives_types_and_never_values():
    positives = Operator("count_positives")
    positives.impl(Layer.BACKEND)(lambda x: torch.tensor(len(x[x > 0])))
    positives.impl(Layer.FAKE)(lambda x: x.new_empty((), dtype=torch.long))
    positives.fallthrough(Layer.TRACE)
    graph = torchwick.make_graph(lambda x: positives(x) + 1, mode="fake")(X)
    assert graph.ops() == ["count_positives", "aten.add.Tensor"]
    assert (graph(X), graph(-X)) == (3, 1)


def test_under_compile():
    twice = twice_with(*ABOVE_BACKEND)
    check(lambda x: twice(lambda y: twice(torch.sin, y) + x, x), X, native=True)
    with pytest.raises(torchwick.GraphBreak, match=r"`twice`.*Layer\.FUNCTIONALIZE"):
        torchwick.compile(twice_with(), fullgraph=True)(torch.sin, X)
