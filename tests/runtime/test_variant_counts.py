"""What need not cost a compile."""

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_compiled, assert_same

import torchwick


def test_dropout_serves_rows_of_any_number_of_words():
    def step(x):
        return F.dropout(x, 0.25) * x

    compiled = torchwick.compile(step, dynamic=True)
    for columns in (7, 32, 33, 130, 2):
        x = torch.randn(3, columns, requires_grad=True)
        results = []
        for function in (compiled, step):
            torch.manual_seed(columns)
            result = function(x)
            results.append((result, torch.autograd.grad(result.sum(), x)))
        assert_same(*results)
    assert_compiled(compiled, 1, native=True)


def test_any_number_of_arguments_may_be_read_as_numbers():
    def scaled(x, factors, count):
        count += 1
        for factor in factors:
            x = x * factor.item()
        return x

    compiled = torchwick.compile(scaled, fullgraph=True)
    for _ in range(2):
        x, factors = torch.randn(5), [torch.rand((), dtype=torch.float64) + 0.5 for _ in range(40)]
        assert_same(compiled(x, factors, torch.zeros(())), scaled(x, factors, torch.zeros(())))
    assert_compiled(compiled, 1)


def test_an_argument_is_read_as_it_is_after_a_write():
    def choose(x, count, same):
        count += 1
        return x + 1 if same.item() > 0.5 else x - 1

    compiled = torchwick.compile(choose, fullgraph=True)
    count = torch.zeros(())
    assert_same(compiled(torch.zeros(2), count, count.view(1)), torch.ones(2))
    assert_compiled(compiled, 1)


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(50, 8)

    def forward(self, ids, past=None):
        new = self.embedding(ids)
        keys = new if past is None else torch.cat([past, new], 1)
        return (new[:, -1:] @ keys.mT).softmax(-1) @ keys @ self.embedding.weight.T, keys

    @torch.no_grad()
    def generate(self, ids):
        past, scores = None, []
        for step in range(4):
            logits, past = self(ids, past)
            scores.append(logits)
            ids = torch.full((1, 1), step)
        return torch.cat(scores, 1)


@pytest.mark.parametrize("length", [5, 8])  # the second is also the width of the cache
def test_a_modules_own_method_needs_one_compile_for_prompts_and_one_for_steps(length):
    model = Decoder()
    compiled = torchwick.compile(model)
    for ids in (torch.randint(50, (1, length)), torch.randint(50, (1, 11))):
        assert_same(compiled.generate(ids), model.generate(ids), atol=1e-4, rtol=1e-4)
    assert_compiled(compiled, 2, native=True)


@torch.no_grad()
def test_a_cache_of_the_prompts_length_varies_from_its_first_call():
    model = Decoder()
    compiled = torchwick.compile(model)
    _, past = compiled(torch.randint(50, (1, 5)), None)
    for step in range(4):
        want = model(torch.full((1, 1), step), past)
        assert_same(got := compiled(torch.full((1, 1), step), past), want, atol=1e-4, rtol=1e-4)
        past = got[1]
    assert_compiled(compiled, 2, native=True)


def test_a_function_that_takes_the_model_first_is_no_method_of_it():
    def predict(model, ids):
        return model(ids)

    compiled = torchwick.compile(Decoder(), fullgraph=True)
    with torch.no_grad():
        for length in (4, 5):
            predict(compiled, torch.ones(2, length, dtype=torch.long))
    assert_compiled(compiled, 2)
