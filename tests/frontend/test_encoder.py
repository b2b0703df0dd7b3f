"""PyTorch's layers that take other paths in inference, or when they are told that they are being compiled."""

import contextlib

import pytest
import torch
from oracle import assert_compiled, assert_same, cases, check, outcome
from torch import nn

import torchwick
from torchwick.frontend.library import encoder as handlers

pytestmark = pytest.mark.filterwarnings("ignore:.*nested.tensor", "ignore:Support for mismatched")

PADDINGS = torch.tensor(
    [
        [[0, 0, 0, 0], [0, 1, 1, 1]],
        [[0, 0, 1, 1], [0, 0, 0, 1]],
        [[1, 0, 0, 0], [0, 1, 0, 1]],
        [[0, 0, 0, 1], [1, 1, 1, 1]],
    ]
).bool()


def encoder(**options):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2, **options).eval()


@contextlib.contextmanager
def without_fast_path():
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


@pytest.fixture(params=["padded", "packed"])
def either_way(request, monkeypatch, uncached):
    if request.param == "packed":
        monkeypatch.setattr(handlers, "_WORTH_PACKING", 0)


@cases("options", {"plain": {}, "norm": {"norm": nn.LayerNorm(8)}, "unchecked": {"mask_check": False}})
@torch.no_grad()
def test_one_graph_zeroes_the_padding_when_eager_does(options, either_way):
    model, x = encoder(**options), torch.randn(2, 4, 8)
    compiled = torchwick.compile(model, fullgraph=True)
    for padding in PADDINGS:
        assert_same(compiled(x, src_key_padding_mask=padding), model(x, src_key_padding_mask=padding))
    x[1, 1:] = torch.nan
    assert_same(compiled(x, None, PADDINGS[0]), model(x, None, PADDINGS[0]))
    assert_compiled(compiled, compiles=2, native=True)


@cases("mode", {"gradients": torch.enable_grad, "inference": torch.inference_mode, "switched off": without_fast_path})
def test_modes(mode, either_way):
    with mode():
        check(encoder(), torch.randn(2, 4, 8), None, PADDINGS[0])


@torch.no_grad()
def test_other_conditions():
    x = torch.randn(2, 4, 8)
    check(encoder(enable_nested_tensor=False), x, None, PADDINGS[0])
    check(encoder(), x, torch.ones(4, 4).triu(1).bool(), PADDINGS[0])
    check(encoder(), x, None, PADDINGS[0] * -1e4)


@torch.no_grad()
def test_a_large_input_is_packed_for_any_lengths():
    model, x = encoder(), torch.randn(64, 128, 8)
    compiled = torchwick.compile(model, fullgraph=True)
    for _ in range(3):
        padding = torch.arange(128) >= torch.randint(1, 129, (64, 1))
        assert_same(compiled(x, None, padding), model(x, None, padding))
    assert_compiled(compiled, compiles=1, native=True)
    assert any("nonzero" in str(graph.ir.nodes) for graph in torchwick.explain(model)(x, None, padding).graphs)


@torch.no_grad()
def test_many_encoders_are_one_graph(either_way):
    model = encoder()

    def repeated(x, paddings):
        for padding in paddings:
            x = model(x, None, padding)
        return x

    compiled, x, paddings = torchwick.compile(repeated, fullgraph=True), torch.randn(2, 4, 8), [PADDINGS[0]] * 18
    assert_same(compiled(x, paddings), repeated(x, paddings), atol=1e-4, rtol=1e-4)
    assert_compiled(compiled, compiles=1, native=True)


def test_a_hook_that_is_always_called_sees_an_exception():
    class Failing(nn.Module):
        def forward(self, x):
            raise KeyError

    model, seen = Failing(), []
    model.register_forward_hook(lambda module, args, output: seen.append(output), always_call=True)
    run = torchwick.compile(lambda x: (outcome(model, x), x + 1), fullgraph=True)
    assert run(torch.ones(2))[0] is KeyError and seen == [None]
    assert_compiled(run)
