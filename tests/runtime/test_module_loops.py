"""A loop in a module's own method gets its caches appended to in place, and is compiled in the end."""

import copy
import itertools
import types
import warnings

import pytest
import torch
import transformers
from oracle import assert_same, cases, check_native
from torch import nn

import torchwick
from torchwick.llvm import appending
from torchwick.runtime import loops


@pytest.fixture(autouse=True)
def soon(monkeypatch):
    monkeypatch.setattr(loops, "SAMPLING", 3)
    monkeypatch.setattr(loops, "WORTH_COMPILING", 10**9)
    monkeypatch.setattr(loops, "PASSES_PER_COMPILE", 1)
    monkeypatch.setattr(appending, "_LEAST_BYTES", 0)
    monkeypatch.setattr(appending, "_WORTH_A_COMPILE", 0)


class Decoder(nn.Module):
    def forward(self, x, cache):
        cache.keys = torch.cat([cache.keys, x[:, None].sin()], 1)
        cache.values = torch.cat([cache.values, x[:, None].cos()], 1)
        return (cache.keys * cache.values).mean(1) + x

    def decode(self, x, steps, between=lambda cache, step: None):
        cache = types.SimpleNamespace(keys=torch.ones(2, 3, 4), values=torch.zeros(2, 3, 4))
        seen = []
        for step in range(steps):
            x = self(x, cache).tanh()
            seen.append(between(cache, step))
        return x, cache.keys, cache.values, seen


def noticed(model):
    compiled = torchwick.compile(model)
    compiled.decode(torch.randn(2, 4), 6)
    return compiled


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_cache_stays_where_it_is(mode):
    with mode():
        model, x = Decoder(), torch.randn(2, 4)
        compiled = noticed(model)
        *got, addresses = compiled.decode(x, 60, lambda cache, step: cache.keys.data_ptr())
        assert_same(tuple(got), model.decode(x, 60)[:3])
    assert sum(before != after for before, after in itertools.pairwise(addresses)) < 10
    assert got[1].untyped_storage().nbytes() == got[1].nbytes and not appending.loops
    assert torchwick.stats(compiled).compiles <= 3


def test_appending_goes_on_after_a_step_whose_cache_was_kept():
    def between(cache, step):
        return cache.keys.data_ptr(), cache.keys if step == 5 else None

    seen = noticed(Decoder()).decode(torch.randn(2, 4), 40, between)[3]
    assert len({address for address, _ in seen[-10:]}) <= 2 and seen[-1][0] == seen[-2][0]


def crop(cache):
    cache.keys, cache.values = cache.keys[:, :-2], cache.values[:, :-2]


def reorder(cache):
    cache.keys, cache.values = cache.keys.flip(0), cache.values.flip(0)


def replace_the_data(cache):
    cache.keys.data = cache.keys * 2


def crop_and_keep(cache):
    whole = cache.keys
    crop(cache)
    return whole


MEDDLING = {
    "keeps it": lambda cache: cache.keys,
    "keeps a view": lambda cache: cache.values[0],
    "keeps its memory": lambda cache: cache.keys.detach(),
    "keeps an array": lambda cache: cache.keys.numpy(),
    "crops it": crop,
    "crops it and keeps the whole": crop_and_keep,
    "reorders it": reorder,
    "replaces its data": replace_the_data,
    "writes to it": lambda cache: cache.keys.mul_(0.5).sum(),
}


@cases("meddle", MEDDLING)
def test_what_the_loop_does_to_a_cache_has_eagers_effect(meddle):
    """Whatever was kept is written to later, which the newer cache must not see, and the other way round."""

    def run(model):
        kept = []

        def between(cache, step):
            if step == 16 and (found := meddle(cache)) is not None:
                kept.append(torch.as_tensor(found))
            if step == 17:
                cache.values.add_(1), cache.keys.add_(1), [each.neg_() for each in kept]

        return model.decode(x, 24, between)[:3], [each.contiguous() for each in kept]

    model, x = Decoder(), torch.randn(2, 4)
    assert_same(run(noticed(model)), run(model))


def test_a_cache_that_is_passed_back_and_forth_keeps_eagers_strides():
    class Functional(nn.Module):
        def forward(self, past):
            return torch.cat([past, past.new_ones(2, 1, 4)], 1)

        def decode(self, past, steps):
            for _ in range(steps):
                past = self(past)
                past.view(-1).mul_(2)
            return past

    model, past = Functional(), torch.randn(2, 3, 4)
    compiled = torchwick.compile(model)
    for _ in range(2):
        assert_same(compiled.decode(past, 9), model.decode(past, 9))


def test_code_after_a_break_sees_eagers_strides():
    class Breaking(Decoder):
        def forward(self, x, cache):
            x = super().forward(x, cache)
            torchwick.graph_break()
            return x + cache.keys.view(-1)[5]

    model, x = Breaking(), torch.randn(2, 4)
    assert_same(noticed(model).decode(x, 12), model.decode(x, 12))


def test_an_error_leaves_ordinary_tensors():
    def fail(cache, step):
        if step == 9:
            raise KeyError(cache)

    with pytest.raises(KeyError) as caught:
        noticed(Decoder()).decode(torch.randn(2, 4), 12, fail)
    assert caught.value.args[0].keys.is_contiguous() and not appending.loops


def test_the_loop_is_compiled_without_a_word(monkeypatch):
    monkeypatch.setattr(loops, "WORTH_COMPILING", 30)
    model, x = Decoder(), torch.randn(2, 4)
    compiled = torchwick.compile(model, fullgraph=True)
    compiled.decode(x, 9), compiled.decode(x, 24)
    before = torchwick.stats(compiled)
    with warnings.catch_warnings(action="error"):
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_same(compiled.decode(x, 24), model.decode(x, 24))
        assert torchwick.stats(compiled) == before
        for steps in (24, 40):
            assert_same(compiled.decode(x, steps), model.decode(x, steps))
        settled = torchwick.stats(compiled)
        assert_same(compiled.decode(-x, 40), model.decode(-x, 40))
    assert settled.kernels > before.kernels and settled.breaks == settled.eager_calls == 0
    assert torchwick.stats(compiled) == settled


def test_a_loop_is_compiled_only_as_fast_as_it_repays_that(monkeypatch):
    monkeypatch.setattr(loops, "WORTH_COMPILING", 3)
    monkeypatch.setattr(loops, "PASSES_PER_COMPILE", 20)
    model, x = Decoder(), torch.randn(2, 4)
    compiled, counts = noticed(model), []
    for _ in range(3):
        assert_same(compiled.decode(x, 20), model.decode(x, 20))
        counts.append(torchwick.stats(compiled.torchwick_compiler.parts["loop", "decode"]).compiles)
    assert counts == [0, 1, 2]


def test_the_method_is_still_the_classes(monkeypatch):
    class Own(Decoder):
        pass

    model, x = Own(), torch.randn(2, 4)
    compiled = noticed(model)
    check_native(lambda x: compiled.decode(x, 3)[:3], x)
    assert_same(copy.deepcopy(compiled).decode(x, 3), model.decode(x, 3))
    Own.decode = lambda self, x, steps: steps
    assert compiled.decode(x, 7) == 7


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.3}])
def test_generate(options, monkeypatch):
    monkeypatch.setattr(loops, "WORTH_COMPILING", 12)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 50}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes)).eval()
    compiled, ids = torchwick.compile(model), torch.randint(3, 50, (2, 5))

    def generate(model):
        torch.manual_seed(0)
        return model.generate(ids, min_new_tokens=9, max_new_tokens=20, pad_token_id=0, **options)

    for _ in range(2):
        assert generate(compiled).equal(generate(model))
    assert torchwick.stats(compiled.torchwick_compiler.parts["loop", "_sample"]).kernels


@pytest.mark.parametrize("invert", [False, True])
def test_isin(invert):
    ids = torch.randint(6, (5, 7)).t()
    check_native(lambda ids, ends: torch.isin(ids, ends, invert=invert), ids, torch.tensor([[2], [4]]))
