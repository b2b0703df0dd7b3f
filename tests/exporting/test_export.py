"""Each program is compared with eager as it is exported, and again after it has been saved and loaded."""

import collections
import copy
import dataclasses
import pickle
import types

import pytest
import torch
import transformers
from oracle import assert_same, cases
from torch import nn

import torchwick


@pytest.fixture
def reloaded(tmp_path):
    def reload(program):
        torchwick.save(program, tmp_path / "program")
        return torchwick.load(tmp_path / "program")

    return reload


def plain_if(x):
    if x.sum() > 0:
        return x.sin()
    return x.cos() * 2


def plain_while(x):
    steps = 0
    while x.abs().max() > 0.5:
        x, steps = x / 2, steps + 1
    return x * steps


def scanned(x):
    return torchwick.scan(lambda total, row: (total + row.tanh(), total * row), x.new_zeros(x.shape[1]), x)


def asks_sizes(x):
    if x.shape[0] == 1:
        return x + 1
    return x * 2 if x.shape[0] > 6 else x.squeeze() * 3


def inner_no_grad(x):
    with torch.no_grad():
        scale = x.abs().mean()
    return x * scale + x.detach() + x.data


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos() / grad.shape[0]


def attends(x):
    heads = x[None, None]
    return nn.functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.25)


FUNCTIONS = {
    "if": plain_if,
    "while": plain_while,
    "scan": scanned,
    "sizes": asks_sizes,
    "no_grad": inner_no_grad,
    "custom function": lambda x: Rounded.apply(x * 3) * x,
    "random": lambda x: nn.functional.dropout(x, 0.5) + torch.randn_like(x),
    "attention with dropout": attends,
    "numbers": lambda x: (x / x.shape[0] ** 0.5, x.shape, x.numel() // 2, None, "text", x),
    "item": lambda x: x * x.max().item(),
    "no rule": lambda x: x.sort(0).values + torch.tensor([1.0, 2.0, -float("inf"), 4.0]).exp(),
}


def observed(function, x):
    x = x.clone().requires_grad_()
    torch.manual_seed(1)
    result = function(x)
    first = result[0] if type(result) is tuple else result
    return result, torch.autograd.grad(first.square().sum(), x)


@cases("function", FUNCTIONS)
def test_values_and_gradients_at_other_sizes(function, reloaded):
    program = torchwick.export(function, (torch.randn(3, 4),), dynamic={"x": [0]})
    loaded = reloaded(program)
    assert loaded.graph.ops() == program.graph.ops()
    for run, x in [(program, torch.rand(9, 4)), (loaded, -torch.rand(9, 4)), (loaded, torch.rand(1, 4))]:
        assert_same(observed(run, x), observed(function, x))
    with torch.no_grad():
        loaded(x)
    assert not torchwick.stats(loaded).eager_calls and torchwick.stats(loaded).kernels


LAYERS = {
    "recurrent": lambda: nn.LSTM(4, 3, batch_first=True),
    "resampling": lambda: nn.Sequential(nn.Upsample(scale_factor=2, mode="linear"), nn.Tanh()),
}


@cases("make", LAYERS)
def test_layers_whose_cpp_would_fix_every_size(make, reloaded):
    layer, x = make(), torch.randn(3, 7, 4)
    program = reloaded(torchwick.export(layer, (torch.randn(2, 5, 4),), dynamic={"input": {0: (2, 9), 1: (2, 9)}}))
    assert_same(observed(program, x), observed(layer, x))


def test_sizes_that_depend_on_data(reloaded):
    def positive(x):
        return x[x > 0] * 2

    program = reloaded(torchwick.export(positive, (torch.tensor([1.0, -1.0, 2.0]),), dynamic=True))
    for x in ([1.0, 2.0, 3.0, -4.0, 5.0], [1.0, -1.0], [-1.0, -1.0]):
        assert_same(program(torch.tensor(x)), positive(torch.tensor(x)))


def test_an_assertion_names_its_line(reloaded):
    def root(x):
        if (x < 0).any():
            raise ValueError("negative")
        return x.sqrt()

    program = reloaded(torchwick.export(root, (torch.ones(2),)))
    assert_same(program(torch.ones(2)), torch.ones(2))
    with pytest.raises(torchwick.GuardFailed, match=rf"test_export\.py>:{root.__code__.co_firstlineno + 1}"):
        program(-torch.ones(2))


class Tracker(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3)
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, images):
        self.calls.add_(1)
        return self.norm(self.conv(images)).mean((2, 3)) * self.calls


@cases("capture", {"export": lambda *call: torchwick.export(*call, dynamic={"images": [0]}), "trace": torchwick.trace})
def test_training_updates_weights_and_buffers(capture, reloaded):
    model = Tracker()
    program = reloaded(capture(model, (torch.randn(1, 2, 5, 5),)))
    assert list(program.state_dict()) == list(model.state_dict())
    for images in torch.randn(2, 4, 2, 5, 5):
        for module in (model, program):
            optimizer = torch.optim.SGD(module.parameters(), 0.1)
            module(images).square().sum().backward()
            optimizer.step()
    assert_same(dict(program.state_dict()), dict(model.state_dict()), atol=1e-5, rtol=1e-4)
    assert program.calls == model.calls


def test_writes_reach_an_argument_of_any_layout(reloaded):
    def bump(x):
        return x.add_(1).reshape(-1) * 2

    program = reloaded(torchwick.export(bump, (torch.ones(2, 3),)))
    mine, theirs = (torch.arange(6.0).view(3, 2).T for _ in range(2))
    assert_same(program(mine), bump(theirs))
    assert_same(mine, theirs)


def affine(x, shift, *, pair, scale=2):
    return x * scale + shift + pair["a"][0]


WRONG_CALLS = {
    "`shift` is missing": lambda run, x, pair: run(x, pair=pair, scale=3),
    "`other` is not one": lambda run, x, pair: run(x, x[0], pair=pair, scale=3, other=1),
    "`x` was given twice": lambda run, x, pair: run(x, x[0], x=x, pair=pair, scale=3),
    "3 arguments by position": lambda run, x, pair: run(x, x[0], pair),
    "`scale` must be 3, .* is 4": lambda run, x, pair: run(x, x[0], pair=pair, scale=4),
    "`shift` must be a tensor, and is 1.0": lambda run, x, pair: run(x, 1.0, pair=pair, scale=3),
    r"`shift` must be f32\[3\], and is f64\[3\]": lambda run, x, pair: run(x, x[0].double(), pair=pair, scale=3),
    r"`shift` must be f32\[3\], and is f32\[2\]": lambda run, x, pair: run(x, x[0, :2], pair=pair, scale=3),
    "dimension 0 of `x` must be from 1 to 8, and is 10": lambda run, x, p: run(x.repeat(5, 1), x[0], pair=p, scale=3),
    r"`pair\['a'\]` must be a tuple or list of 1": lambda run, x, pair: run(x, x[0], pair={"a": []}, scale=3),
}


def test_arguments_go_by_position_or_name_and_wrong_ones_are_named(reloaded):
    x, pair = torch.randn(2, 3), {"a": [torch.randn(3)]}
    program = torchwick.export(affine, (x,), {"shift": x[0], "pair": pair, "scale": 3}, dynamic={"x": {0: (1, 8)}})
    for run in (program, reloaded(program)):
        want = affine(x, x[1], pair=pair, scale=3)
        assert_same(run(x, x[1], scale=3, pair=pair), want)
        assert_same(run(pair=pair, shift=x[1], x=x, scale=3), want)
        for message, call in WRONG_CALLS.items():
            with pytest.raises(torchwick.GuardFailed, match=message):
                call(run, x, pair)


def test_sizes_that_must_agree():
    program = torchwick.export(lambda x, y: torch.cat([x, x[:1]]) + y, (torch.ones(2), torch.ones(3)), dynamic=True)
    assert program(torch.ones(1), torch.ones(2)).tolist() == [2, 2]
    with pytest.raises(torchwick.GuardFailed, match=r"assumes .* y.size\(0\) = 4"):
        program(torch.ones(4), torch.ones(4))


def test_a_size_that_the_model_fixes_cannot_be_declared():
    with pytest.raises(torchwick.GuardFailed, match="dimension 1 of `input` cannot vary: the model fixes it at 4"):
        torchwick.export(nn.Linear(4, 2), (torch.ones(3, 4),), dynamic={"input": [0, 1]})
    for dynamic in ({"y": [0]}, {"input": [2]}, {"input": {0: (4, 9)}}, {"input": {0: "n"}}):
        with pytest.raises(ValueError, match="`y`|`input`"):  # noqa: RUF043
            torchwick.export(nn.Linear(4, 2), (torch.ones(3, 4),), dynamic=dynamic)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        self.total = self.total + x
        return x


HISTORY = []
REFUSED = {
    r"changes `.*total`": Counting(),
    "changes `.*HISTORY`": lambda x: HISTORY.append(x),
    "calls `print`": lambda x: print(x),
    "hooks a gradient": lambda x: (x.detach().requires_grad_() * 2).register_hook(abs) and x,
    "text that shows a tensor": lambda x: f"{x}",
    "no tuple, list, dict": lambda x: collections.deque([x + 1]),
    "numpy": lambda x: x.numpy(),
    "sides differ": lambda x: x if x.sum() > 0 else x[:1],
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_a_program_would_not_repeat_is_refused(message, capsys):
    with pytest.raises(torchwick.GraphBreak, match=message):
        torchwick.export(REFUSED[message], (torch.ones(2),))
    assert not HISTORY and not capsys.readouterr().out


def test_an_argument_that_could_change_unseen_is_refused():
    with pytest.raises(torchwick.GraphBreak, match="`seen` is a set"):
        torchwick.export(lambda x, seen: x * len(seen), (torch.ones(2), {1}))


def test_a_custom_backward_is_never_silently_missing():
    def rounds(x, scale):
        return Rounded.apply(x * scale.mul_(2))

    program = torchwick.export(rounds, (torch.ones(2), torch.ones(2)))
    with pytest.raises(torchwick.Error, match="`x` needs a gradient"):
        program(torch.ones(2, requires_grad=True), torch.ones(2))


Pair = collections.namedtuple("Pair", ["low", "high"])


@dataclasses.dataclass(frozen=True, slots=True)
class Summary:
    ends: Pair
    rest: object


def test_classes_that_are_present_come_back(reloaded):
    def summarise(x):
        return Summary(Pair(x.min(), x.max()), [x.max(0), types.SimpleNamespace(size=x.shape[0])])

    x = torch.randn(3)
    got, want = reloaded(torchwick.export(summarise, (x,)))(x), summarise(x)
    assert type(got) is Summary
    assert_same((got.ends, got.rest), (want.ends, want.rest))


def test_a_decoders_prefill_and_step_share_weights(reloaded):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    model, ids = transformers.LlamaForCausalLM(config).eval(), torch.randint(32, (2, 5))
    with torch.no_grad():
        program = torchwick.export(
            {"prefill": model, "step": model},
            {"prefill": (ids,), "step": (ids[:, :1],)},
            {"step": {"cache": model(ids).cache}},
            dynamic={"prefill": {"input_ids": [1]}, "step": {"cache": [2]}},
        )
        program, ids = reloaded(program), torch.randint(32, (2, 9))
        assert program.lm_head.weight is program.model.embed_tokens.weight
        assert list(program.methods) == ["prefill", "step"]
        want, cache = model(ids).logits, program.prefill(ids[:, :7]).cache
        for position in (7, 8):
            got = program.step(ids[:, position, None], cache=cache)
            torch.testing.assert_close(got.logits[:, 0], want[:, position])
    assert type(got) is transformers.modeling_outputs.CausalLMOutputWithPast
    with pytest.raises(torchwick.Error, match="prefill, step"):
        program(ids)


def test_modules_whose_names_clash_go_under_their_methods():
    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    x = torch.ones(1, 2)
    methods = {"encode": first, "decode": lambda x: second(x)}
    program = torchwick.export(methods, dict.fromkeys(methods, (torch.ones(3, 2),)), dynamic={"x": [0]})
    assert list(program.state_dict()) == ["encode.weight", "encode.bias", "decode.weight", "decode.bias"]
    assert_same(program.decode(x), second(x))


@cases("capture", {"export": torchwick.export, "trace": torchwick.trace})
def test_pickles_and_copies(capture):
    model, x = nn.Sequential(nn.Linear(2, 2), nn.ReLU()), torch.ones(3, 2)
    program = capture(model, (x,))
    for twin in (pickle.loads(pickle.dumps(program)), copy.deepcopy(program)):
        assert_same(twin(x), model(x))
        assert next(twin.parameters()) is not model[0].weight
    assert_same(pickle.loads(pickle.dumps(program.graph))(x), model(x))
    assert_same(program.graph.to_fx()(x), model(x))
