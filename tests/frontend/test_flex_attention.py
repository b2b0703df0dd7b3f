import pytest
import torch
from oracle import assert_compiled, assert_same, cases
from torch.nn.attention import flex_attention as flex

import torchwick

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse is deprecated")

SLOPES, DOCUMENTS = torch.rand(4), torch.arange(40) // 16
MODS = {
    "none": (None, True),
    "alibi": (lambda score, b, h, q, k: score + SLOPES[h] * (k - q), True),
    "causal": (lambda score, b, h, q, k: torch.where(q >= k, score, -torch.inf), True),
    "a floor for the future": (lambda score, b, h, q, k: torch.where(q >= k, score, -1.0), False),
    "soft cap": (lambda score, b, h, q, k: (score / 2).tanh() * 2, False),
    "negated": (lambda score, b, h, q, k: SLOPES[b] - score, False),
}


@pytest.fixture(autouse=True)
def _without_dynamo(monkeypatch):
    monkeypatch.setattr(flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)


def in_own_document(b, h, q, k):
    return (DOCUMENTS[q] == DOCUMENTS[k]) & (q > 0)


@pytest.mark.parametrize("is_masked", [False, True])
@cases("case", MODS)
def test_it_is_one_graph(case, is_masked):
    score_mod, is_a_bias = case
    blocks = flex.create_block_mask(in_own_document, None, None, 40, 40, "cpu", 8) if is_masked else None

    def attend(query, key, value):
        return flex.flex_attention(query.transpose(1, 2), key, value, score_mod, blocks, enable_gqa=True)

    operands = torch.randn(2, 40, 4, 16), *torch.randn(2, 2, 2, 40, 16)
    compiled = torchwick.compile(attend, fullgraph=True)
    assert_same(compiled(*operands), attend(*operands))
    assert_compiled(compiled, native=True)
    ops = {op for kernel in torchwick.explain(attend)(*operands).kernels for op in kernel.ops}
    assert (any("attention" in op for op in ops), "bmm" in ops) == (is_a_bias, not is_a_bias)


def test_the_log_of_each_total():
    def attend(x):
        return flex.flex_attention(x, x, x, MODS["alibi"][0], return_lse=True)

    x = torch.randn(1, 4, 9, 16)
    assert_same(torchwick.compile(attend, fullgraph=True)(x), attend(x))
