"""A model library's own code, unpatched, at small sizes and with random weights."""

import pytest
import torch
import transformers
from oracle import assert_compiled, cases, check
from torch import nn

import torchwick

TEXT = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 100}
TEXT |= {"bos_token_id": 0, "eos_token_id": 0}
CONFIGS = {
    "bert": TEXT | {"intermediate_size": 64},
    "gpt2": TEXT,
    "llama": TEXT | {"intermediate_size": 64, "num_key_value_heads": 2},
    "resnet": {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 2]},
}


def inputs_for(model):
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(2, 3, 33, 40)}
    return {
        "input_ids": torch.randint(100, (2, 11)),
        "attention_mask": torch.ones(2, 11, dtype=torch.long).triu(-1).tril(8),
    }


def build(name):
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **CONFIGS[name])).eval()


def assert_close_outputs(got, want):
    assert type(got) is type(want) and list(got) == list(want)
    assert (got[0] - want[0]).abs().max() <= 1e-4 * want[0].abs().max()


@cases("name", {name: name for name in CONFIGS})
@torch.no_grad()
def test_models_compile_whole_and_read_live_data(name):
    model = build(name)
    compiled, inputs = torchwick.compile(model, fullgraph=True), inputs_for(model)
    assert_close_outputs(compiled(**inputs), model(**inputs))
    for weight in model.parameters():
        weight.data.add_(0.05 * torch.randn_like(weight))
    for tensor, fresh in zip(inputs.values(), inputs_for(model).values()):
        tensor.data.copy_(fresh)
    assert_close_outputs(compiled(**inputs), model(**inputs))
    assert_compiled(compiled, compiles=1, native=True)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@torch.no_grad()
def test_a_returned_cache_works_in_eager():
    model, ids = build("llama"), torch.randint(100, (1, 6))
    cache = torchwick.compile(model, fullgraph=True)(ids[:, :5]).past_key_values
    torch.testing.assert_close(model(ids[:, 5:], past_key_values=cache)[0], model(ids)[0][:, 5:])


@torch.no_grad()
def test_a_bad_token_leaves_the_model_usable():
    model = build("bert")
    compiled, inputs = torchwick.compile(model, fullgraph=True), inputs_for(model)
    with pytest.raises(IndexError):
        compiled(**inputs | {"input_ids": inputs["input_ids"] + 100})
    assert_close_outputs(compiled(**inputs), model(**inputs))
    assert_compiled(compiled, compiles=1, native=True)


@pytest.mark.parametrize("options", [{}, {"do_sample": True}, {"num_beams": 2}, {"cache_implementation": "static"}])
def test_generate(options):
    config = transformers.AutoConfig.for_model("llama", **CONFIGS["llama"] | {"eos_token_id": None})
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    compiled = torchwick.compile(model, fullgraph=True)
    for length in (3, 6, 4):
        ids, tokens = torch.randint(1, 100, (1, length)), []
        for each in (model, compiled):
            torch.manual_seed(length)
            tokens.append(each.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=6, **options))
        assert torch.equal(*tokens)
    stats = torchwick.stats(compiled)
    assert stats.compiles <= 4 and stats.kernels and not stats.eager_calls


@torch.no_grad()
def test_pytorchs_own_layers():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    check(encoder, torch.randn(2, 5, 8), native=True)
    for kind in (nn.LSTM, nn.GRU):
        check(kind(8, 6, num_layers=2, bidirectional=True), torch.randn(5, 2, 8))


@pytest.mark.parametrize("reverse", [False, True])
def test_associative_scan(reverse):
    from torch._higher_order_ops import associative_scan

    x = torch.randn(3, 7)
    compiled = torchwick.compile(lambda x: associative_scan(torch.add, x, 1, reverse), fullgraph=True)
    torch.testing.assert_close(compiled(x), x.flip(1).cumsum(1).flip(1) if reverse else x.cumsum(1))
