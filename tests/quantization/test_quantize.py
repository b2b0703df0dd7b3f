"""`quantize`, and its result as an ordinary model."""

import copy
import gc
import io
import logging
import subprocess
import sys
import weakref

import pytest
import torch
from oracle import assert_compiled, assert_same, cases, check_native
from torch import nn

import torchwick
from torchwick.quantization.weights import QuantizedWeight

ERRORS = {"bfloat16": 0.01, "int8": 0.03, "int4": 0.15}
precisions = pytest.mark.parametrize("precision", ERRORS)
CLOSE = {"rtol": 1e-5, "atol": 1e-5}


def error(got, want):
    return ((got - want).norm() / want.norm()).item()


def precisions_in(model):
    return {name: each.precision for name, each in model.named_parameters() if isinstance(each, QuantizedWeight)}


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.hidden, self.head = nn.Embedding(50, 64), nn.Linear(64, 64), nn.Linear(64, 50)
        self.head.weight = self.table.weight

    def forward(self, tokens):
        return self.head(self.hidden(self.table(tokens)).tanh())


def tokens():
    return torch.randint(50, (3, 5))


def assert_as_near(got, eager, exact):
    """One last bit can flip an activation's rounding, so a whole model is held to its distance from float32."""
    assert got.shape == eager.shape and error(got, eager) < error(eager, exact)


@precisions
def test_a_model_shrinks_and_stays_near(precision):
    model, x = Tied(), tokens()
    exact, old = model(x).detach(), weakref.ref(model.hidden.weight)
    assert torchwick.quantize(model, precision) is model
    gc.collect()
    assert old() is None and model.head.weight is model.table.weight
    assert precisions_in(model) == {"table.weight": precision.replace("4", "8"), "hidden.weight": precision}
    weight = model.hidden.weight
    assert isinstance(weight, nn.Parameter) and (weight.shape, weight.dtype) == ((64, 64), torch.float32)
    stored = sum(getattr(weight, name).nbytes for name in weight.__tensor_flatten__()[0])
    assert 8 * stored / weight.numel() == {"bfloat16": 16, "int8": 8.5, "int4": 5}[precision]
    compiled = torchwick.compile(model, fullgraph=True)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert 0 < error(model(x), exact) < ERRORS[precision]
            assert_as_near(compiled(x), model(x), exact)
    assert_compiled(compiled, native=True)


@precisions
@pytest.mark.parametrize("token", [-1, 50, 64])
def test_a_token_out_of_range(precision, token):
    table = torchwick.quantize(nn.Embedding(50, 64), precision)
    check_native(table, tokens(), rtol=0, atol=0)
    for run in (table, torchwick.compile(table)):
        with pytest.raises(IndexError):
            run(torch.tensor([token]))


class Projection(nn.Module):
    def __init__(self, multiply, shape):
        super().__init__()
        self.multiply, self.matrix, self.offset = multiply, nn.Parameter(torch.randn(shape)), torch.randn(48)

    def forward(self, x):
        return self.multiply(x, self.matrix, self.offset)


PRODUCTS = {
    "addmm": (lambda x, w, b: torch.addmm(b, x.view(-1, 64), w), (64, 48)),
    "matmul": (lambda x, w, b: x @ w, (64, 64)),
    "by its transpose": (lambda x, w, b: x @ w.T + b, (48, 64)),
    "linear": (nn.functional.linear, (48, 64)),
}


@cases("product", PRODUCTS)
def test_a_layer_of_any_class(product):
    layer, x = Projection(*product), torch.randn(2, 3, 64)
    exact = layer(x).detach()
    assert precisions_in(torchwick.quantize(layer)) == {"matrix": "int8"} and error(layer(x), exact) < ERRORS["int8"]
    check_native(layer, x, rtol=1e-4, atol=1e-4)
    assert any("packed_product" in kernel.ops for kernel in torchwick.explain(layer)(x).kernels)


def test_examples_show_other_products_and_what_matters():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.matrix = nn.BatchNorm1d(64), nn.Parameter(torch.randn(64, 128))

        def forward(self, x):
            return self.norm(x) @ self.matrix

    loud = torch.where(torch.arange(64) % 16 == 0, 30.0, 1.0)
    model, x = Outer(), torch.randn(40, 64) * loud
    assert not precisions_in(torchwick.quantize(model, "int4"))
    exact = copy.deepcopy(model).eval()(x)
    even, shown = (torchwick.quantize(copy.deepcopy(model), "int4", examples=iter([(each,)])) for each in (x / loud, x))
    assert shown.training and not shown.norm.num_batches_tracked
    assert error(shown.eval()(x), exact) < 0.8 * error(even.eval()(x), exact)


def test_what_cannot_be_quantized_is_left_and_logged(caplog):
    layers = [nn.Linear(3, 8), nn.Conv2d(64, 64, 3, groups=2), nn.ConvTranspose2d(32, 32, 2)]
    layers += [nn.Linear(32, 4).double(), nn.Embedding(4, 32, max_norm=1), nn.LSTM(32, 32, bias=False)]
    model = nn.ModuleList([*layers, nn.Linear(32, 4, device="meta")])
    with caplog.at_level(logging.INFO, "torchwick"):
        assert not precisions_in(torchwick.quantize(model))
    assert all(f"`{place}.weight" in caplog.text for place in range(len(model)))


def test_a_convolution_of_an_image_gets_bfloat16():
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.Conv2d(32, 8, 3))
    assert precisions_in(torchwick.quantize(model)) == {"0.weight": "bfloat16", "1.weight": "int8"}


SKIPS = {"a name": ["1"], "a string": "0.head", "its last part": ("head",), "a wildcard": ["*.t?ble.weight"]}


@cases("skip", SKIPS)
def test_skip(skip):
    model = torchwick.quantize(nn.Sequential(Tied(), nn.Sequential(nn.Linear(50, 8))), skip=skip)
    assert set(precisions_in(model)) == {"0.hidden.weight", "0.table.weight" if skip == ["1"] else "1.0.weight"}


BAD = {
    "precision": ({"precision": "int3"}, ValueError, "unknown precision 'int3'.*'int8'"),
    "dtype": ({"precision": torch.int8}, ValueError, "unknown precision torch.int8"),
    "pattern": ({"skip": ["head", "haed"]}, ValueError, "'haed' matches no"),
    "module": ({"skip": [nn.Linear]}, TypeError, "name patterns"),
    "nan": ({}, ValueError, "`hidden.weight` holds NaN"),
    "example": ({"examples": [(torch.ones(1), 2)]}, TypeError, "positional"),
}


@cases("case", BAD)
def test_bad_input_changes_nothing(case):
    model = Tied()
    model.hidden.weight.data[3, 3] = torch.nan
    with pytest.raises(case[1], match=case[2]):
        torchwick.quantize(model, **case[0])
    assert not precisions_in(model) and model.training


@precisions
def test_copies_and_state(precision):
    model, x = torchwick.quantize(Tied(), precision), tokens()
    want, twin = model(x), copy.deepcopy(model)
    torch.save(model.state_dict(), file := io.BytesIO())
    model.hidden.weight.data.zero_()
    assert twin(x).equal(want) and twin.head.weight is twin.table.weight and not model(x).equal(want)
    plain = Tied()
    for other in (model, plain):
        other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert model(x).equal(want) and plain.hidden.weight.equal(model.hidden.weight.dequantize())
    model.load_state_dict((fresh := Tied()).state_dict())
    assert error(model(x), fresh(x)) < ERRORS[precision]


def test_a_change_to_a_weight_is_seen():
    layer, x = torchwick.quantize(nn.Linear(64, 16)), torch.randn(2, 64)
    compiled = torchwick.compile(layer, fullgraph=True)
    changes = [
        lambda: layer.weight.mul_(2),
        lambda: layer.weight.__setitem__(3, 0.0),
        lambda: setattr(layer.weight, "data", torch.randn(16, 64)),
        lambda: setattr(layer.weight, "data", layer.weight.clone().neg_()),
        lambda: layer.load_state_dict(nn.Linear(64, 16).state_dict()),
        lambda: layer.load_state_dict(torchwick.quantize(nn.Linear(64, 16)).state_dict(), assign=True),
    ]
    with torch.no_grad():
        for change in changes:
            before = [compiled(x) for _ in range(30)][-1]
            change()
            assert not layer(x).equal(before)
            assert_same(compiled(x), layer(x), **CLOSE)
    assert_compiled(compiled, native=True)


def test_other_ops_see_the_dequantized_weight():
    weight = torchwick.quantize(nn.Linear(64, 16), "int4").weight

    def uses(w):
        return w[2:5], w.sum(0), w * 2, w.t().flatten(), torch.cat([w, w]), w.long(), w @ torch.ones(64, 2)

    torch.testing.assert_close(uses(weight), uses(weight.dequantize()))
    check_native(lambda: uses(weight))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        nn.functional.linear(torch.ones(2, 63), weight)


def test_other_dtypes_and_autocast():
    layer, x = torchwick.quantize(nn.Linear(64, 16)), torch.randn(2, 64)
    with pytest.raises(RuntimeError, match="dtype"):
        layer(x.half())
    with torch.autocast("cpu"):
        assert layer(x).dtype == torch.bfloat16
        check_native(layer, x)
    assert precisions_in(layer.half()) == {"weight": "int8"} and layer(x.half()).dtype == torch.half
    check_native(layer, x.half())


def test_moving_and_sharing():
    layer, x = torchwick.quantize(nn.Linear(64, 16)), torch.randn(2, 64)
    want = layer(x)
    assert layer.share_memory().weight.codes.is_shared() and layer(x).equal(want)
    assert layer.weight.tolist() == layer.weight.numpy().tolist() == layer.weight.dequantize().tolist()
    torch.testing.assert_close(layer.double()(x.double()).float(), want)
    assert layer.to("meta")(x.double().to("meta")).shape == want.shape


def test_under_torch_func():
    layer, x = torchwick.quantize(nn.Linear(64, 16)), torch.randn(2, 64)
    torch.testing.assert_close(torch.vmap(layer)(x), layer(x))
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        torch.testing.assert_close(jacobian(layer)(x[0]), layer.weight.dequantize())


def test_a_whole_training_step():
    def step(x):
        (loss := model(x).square().sum()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    model, x = torchwick.quantize(nn.Linear(64, 16)), torch.randn(2, 64)
    optimizer, compiled = torch.optim.SGD(model.parameters(), 0.1), torchwick.compile(step, fullgraph=True)
    assert compiled(x) > compiled(x) > compiled(x)
    assert_compiled(compiled, native=True)


def test_attention_layers():
    layer, x = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True).eval(), torch.randn(2, 5, 64)
    with torch.no_grad():
        exact = layer(x)
        compiled = torchwick.compile(torchwick.quantize(layer), fullgraph=True)
        assert_as_near(compiled(x), layer(x), exact)
    assert "self_attn.out_proj.weight" in precisions_in(layer)
    assert_compiled(compiled, native=True)


GRADIENTS = {
    "linear": (lambda: nn.Linear(64, 24), (2, 3, 64)),
    "convolution": (lambda: nn.Conv2d(32, 8, 3, 2, 1), (2, 32, 5, 6)),
}


@precisions
@cases("case", GRADIENTS)
def test_gradients_are_those_of_the_dequantized_layer(precision, case):
    plain, x = case[0](), torch.randn(case[1], requires_grad=True)
    layer = torchwick.quantize(copy.deepcopy(plain), precision)
    plain.weight.data = layer.weight.dequantize()
    arriving = torch.randn_like(plain(x))
    want = torch.autograd.grad(plain(x), (x, plain.bias), arriving)
    compiled = torchwick.compile(layer, fullgraph=True)
    for run in (layer, compiled, torchwick.compile(layer, backend="eager"), torchwick.export(layer, (x,))):
        torch.testing.assert_close(torch.autograd.grad(run(x), (x, layer.bias), arriving), want, **CLOSE)
    assert_compiled(compiled, native=True)


def language_model(name="Llama"):
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = getattr(transformers, f"{name}Config")(vocab_size=50, bos_token_id=1, eos_token_id=2, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("name", ["Llama", "GPT2"])
def test_generate(name):
    model, settings = torchwick.quantize(language_model(name)), {"max_new_tokens": 4, "do_sample": False}
    assert all(isinstance(weight, QuantizedWeight) for weight in model.parameters() if weight.ndim == 2)
    compiled, prompt = torchwick.compile(model, fullgraph=True), tokens()[:1]
    assert compiled.generate(prompt, **settings).equal(model.generate(prompt, **settings))
    assert_compiled(compiled, native=True)


def test_training_adapters():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(torchwick.quantize(language_model(), "int4"), peft.LoraConfig(r=4)).train()
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 0.02)
    compiled, x, losses = torchwick.compile(model, fullgraph=True), tokens(), []
    for _ in range(8):
        losses.append(compiled(input_ids=x, labels=x).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] - 0.05
    assert_compiled(compiled, compiles=1)
    before = model(input_ids=x).logits
    assert error(model.merge_and_unload()(input_ids=x).logits, before) < ERRORS["int4"]


@precisions
def test_export_save_and_load(precision, tmp_path):
    model, x = Tied().eval(), tokens()
    exact = model(x).detach()
    torchwick.save(torchwick.export(torchwick.quantize(model, precision), (x[:2, :3],), dynamic=True), tmp_path / "net")
    program = torchwick.load(tmp_path / "net")
    with torch.no_grad():
        assert_as_near(program(x), model(x), exact)
    assert program.state_dict()["hidden.weight.codes"].equal(model.hidden.weight.codes)
    assert_compiled(program, native=True)


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic", "trace"])
def test_the_other_entry_points(mode):
    layer, x = torchwick.quantize(nn.Linear(64, 16)), torch.randn(2, 64)
    graph = torchwick.trace(layer, (x,)) if mode == "trace" else torchwick.make_graph(layer, mode=mode)(x)
    assert_same(graph(x * 2), layer(x * 2), **CLOSE)


def test_a_state_dict_opens_in_a_new_process(tmp_path):
    torch.save(torchwick.quantize(nn.Linear(64, 16)).state_dict(), tmp_path / "state")
    script = "import sys, torch, torchwick; print(torch.load(sys.argv[1])['weight'])"
    assert b"QuantizedWeight(int8" in subprocess.check_output([sys.executable, "-c", script, tmp_path / "state"])
