import pytest
import torch
from oracle import assert_compiled, assert_same, cases
from torch.nn.attention import flex_attention as flex

import torchwick

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse is deprecated")

SLOPES, DOCUMENTS = torch.rand(4), torch.arange(40) // 16
MODS = {
    "none": None,
    "alibi": lambda score, b, h, q, k: score + SLOPES[h] * (k - q),
    "causal": lambda score, b, h, q, k: torch.where(q >= k, score, -torch.inf),
    "a floor for the future": lambda score, b, h, q, k: torch.where(q >= k, score, -1.0),
    "soft cap": lambda score, b, h, q, k: (score / 2).tanh() * 2,
    "negated": lambda score, b, h, q, k: SLOPES[b] - score,
}


@pytest.fixture(autouse=True)
def _without_dynamo(monkeypatch):
    monkeypatch.setattr(flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)


def in_own_document(b, h, q, k):
    return (DOCUMENTS[q] == DOCUMENTS[k]) & (q > 0)


@pytest.mark.parametrize("is_masked", [False, True])
@cases("score_mod", MODS)
def test_it_is_one_graph(score_mod, is_masked):
    blocks = flex.create_block_mask(in_own_document, None, None, 40, 40, "cpu", 8) if is_masked else None

    def attend(query, key, value):
        return flex.flex_attention(query.transpose(1, 2), key, value, score_mod, blocks, enable_gqa=True)

    operands = torch.randn(2, 40, 4, 16), *torch.randn(2, 2, 2, 40, 16)
    compiled = torchwick.compile(attend, fullgraph=True)
    assert_same(compiled(*operands), attend(*operands))
    assert_compiled(compiled, native=True)
    (kernel,) = (kernel for kernel in torchwick.explain(attend)(*operands).kernels if "attention_scores" in kernel.ops)
    assert "masked_attention" in kernel.ops


MASKS = {
    "causal": lambda b, h, q, k: q >= k,
    "a window and a prefix": lambda b, h, q, k: ((q - k).abs() < 20) | (k < 3),
    "stripes that differ by head": lambda b, h, q, k: (k // 32 + h + b) % 3 == 0,
    "nothing for late queries": lambda b, h, q, k: (q < 70) & (k > 100),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@cases("mask", MASKS)
def test_masks_that_hide_whole_blocks(mask, dtype, each_vector_shape):
    table = torch.randn(500)

    def attend(query, key, value, blocks):
        return flex.flex_attention(query, key, value, lambda s, b, h, q, k: s + table[q - k], blocks, return_lse=True)

    compiled = torchwick.compile(attend, fullgraph=True)
    tolerance = {"atol": 0.02, "rtol": 0.02} if dtype == torch.bfloat16 else {}
    for queries, keys in ((150, 201), (131, 170)):
        blocks = flex.create_block_mask(mask, 2, 3, queries, keys, "cpu")
        operands = *(torch.randn(2, 3, length, 8).to(dtype) for length in (queries, keys, keys)), blocks
        assert_same(compiled(*operands), attend(*operands), **tolerance)
    assert_compiled(compiled, native=True)


def test_a_hidden_block_is_never_read():
    def attend(x, value):
        return flex.flex_attention(x, x, value, block_mask=blocks)

    blocks = flex.create_block_mask(lambda b, h, q, k: k < 64, None, None, 256, 256, "cpu")
    x, value = torch.randn(2, 1, 2, 256, 8)
    want = attend(x, value)
    value[:, :, 64:] = torch.nan
    assert_same(torchwick.compile(attend, fullgraph=True)(x, value), want)


def test_the_log_of_each_total():
    def attend(x):
        return flex.flex_attention(x, x, x, MODS["alibi"], return_lse=True)

    x = torch.randn(1, 4, 9, 16)
    assert_same(torchwick.compile(attend, fullgraph=True)(x), attend(x))
