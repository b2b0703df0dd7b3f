import copy
import inspect
import pickle
import warnings

import pytest
import torch
from oracle import assert_compiled, assert_same
from torch import nn

import torchwick
from torchwick.frontend.vm import interpreter


def uses_an_address(x):
    y = x + 1
    return y * (y.data_ptr() > 0)


UNCAPTURED_LINE = uses_an_address.__code__.co_firstlineno + 2


def test_code_that_cannot_be_captured_runs_eagerly_and_warns_once():
    def reads_its_frame(x):
        return eval("x + 1")

    compiled, x = torchwick.compile(reads_its_frame), torch.ones(2)
    with pytest.warns(torchwick.TraceWarning, match="eval") as caught:
        results = [compiled(x) for _ in range(3)]
    assert_same(results, [x + 1] * 3)
    line = reads_its_frame.__code__.co_firstlineno + 1
    assert [(warning.filename, warning.lineno) for warning in caught] == [(__file__, line)]
    assert torchwick.stats(compiled).eager_calls == 3


def test_fullgraph_names_the_line_and_the_cause():
    with pytest.raises(torchwick.GraphBreak, match=rf"(?s)data_ptr.*test_api.py:{UNCAPTURED_LINE} +return y \* "):
        torchwick.compile(uses_an_address, fullgraph=True)(torch.ones(2))


def test_decorators_and_methods():
    class Scaler:
        factor = 3

        @torchwick.compile(fullgraph=True)
        def scale(self, x, *, shift=0):
            """Scales."""
            return x * self.factor + shift

    assert_same(Scaler().scale(torch.ones(2), shift=1), torch.full([2], 4.0))
    assert (Scaler.scale.__name__, Scaler.scale.__doc__) == ("scale", "Scales.")
    assert_compiled(Scaler.scale, native=True)


@pytest.mark.parametrize(("backend", "native"), [("native", 1), ("inductor", 1), ("eager", 0), ("aot_eager", 0)])
def test_back_ends(backend, native):
    compiled = torchwick.compile(torch.neg, backend=backend, mode="max-autotune", options={"max_autotune": True})
    assert_same(compiled(torch.ones(2)), -torch.ones(2))
    stats = torchwick.stats(compiled)
    assert (stats.compiles, stats.kernels, stats.fallbacks) == (1, native, () if native else ("aten.neg.default",))


def test_disable():
    compiled = torchwick.compile(uses_an_address, fullgraph=True, disable=True)
    assert_same(compiled(torch.ones(2)), torch.full([2], 2.0))
    assert torchwick.stats(compiled).compiles == 0


@pytest.mark.parametrize("arguments", [{"backend": "tvm"}, {"mode": "fast"}, {"options": {"recompile_limit": 0}}])
def test_bad_settings(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments)).removesuffix("s")):
        torchwick.compile(torch.neg, **arguments)


def test_bad_subjects():
    with pytest.raises(TypeError, match="not a Tensor"):
        torchwick.compile(torch.ones(2))
    with pytest.raises(TypeError, match=r"result of torchwick\.compile"):
        torchwick.stats(uses_an_address)


def test_reset():
    compiled = torchwick.compile(torch.neg)
    compiled(torch.ones(2))
    torchwick.reset()
    assert torchwick.stats(compiled).compiles == 0
    compiled(torch.ones(2))
    assert_compiled(compiled, compiles=1)


def test_compiles_that_do_not_pay_stop_until_one_does():
    compiled, x = torchwick.compile(lambda x, text: x * len(text), backend="eager"), torch.ones(2)
    with pytest.warns(torchwick.TraceWarning, match="none of its last 12 compiles"):
        assert [compiled(x, "a" * count)[0] for count in range(20)] == list(range(20))
    assert (torchwick.stats(compiled).compiles, torchwick.stats(compiled).eager_calls) == (12, 8)
    assert [compiled(x, "a" * count)[0] for count in range(20)] == list(range(20))
    assert (torchwick.stats(compiled).compiles, torchwick.stats(compiled).eager_calls) == (20, 8)


def test_past_the_recompile_limit_new_calls_run_eagerly():
    compiled = torchwick.compile(lambda x, text: x * len(text), options={"recompile_limit": 2})
    with pytest.warns(torchwick.TraceWarning, match="limit of 2.*`text` has changed"):
        results = [compiled(torch.ones(()), text) for text in ("a", "bb", "ccc", "a")]
    assert results == [1, 2, 3, 1]
    assert (torchwick.stats(compiled).compiles, torchwick.stats(compiled).eager_calls) == (2, 1)


@torch.no_grad()
def test_a_compiled_module_is_still_the_module():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Dropout()), torch.randn(2, 3)
    compiled = torchwick.compile(model, fullgraph=True).eval()
    assert isinstance(compiled, nn.Sequential) and not model.training
    assert list(compiled.state_dict()) == list(model.state_dict())
    for twin in (compiled, copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))):
        assert_same(twin(x), model(x))
        assert_compiled(twin, native=True)


@torch.no_grad()
def test_nested_compiled_code_joins_the_outer_graph():
    inner, layer = torchwick.compile(torch.sin), torchwick.compile(nn.Linear(2, 2))
    outer, x = torchwick.compile(lambda x: layer(inner(x)) + 1, fullgraph=True), torch.ones(2)
    result = outer(x)
    assert_compiled(outer, compiles=1, native=True)
    assert torchwick.stats(inner).compiles == torchwick.stats(layer).compiles == 0
    assert_same(result, layer(x.sin()) + 1)


def test_an_active_mode_sees_every_op():
    from torch.utils.flop_counter import FlopCounterMode

    compiled = torchwick.compile(lambda x: x @ x)
    compiled(torch.ones(4, 4))
    with FlopCounterMode(display=False) as counter, warnings.catch_warnings(action="ignore"):
        compiled(torch.ones(4, 4))
    assert counter.get_total_flops() == 128


@pytest.mark.parametrize("set_stance", [torchwick.set_stance, torch.compiler.set_stance])
def test_stances(set_stance):
    compiled, x = torchwick.compile(torch.neg), torch.ones(2)
    compiled(x)
    with set_stance("fail_on_recompile"):
        assert_same(compiled(x), -x)
        with pytest.raises(torchwick.GuardFailed, match="fail_on_recompile"):
            compiled(x.double())
    with set_stance("eager_on_recompile"):
        assert_same((compiled(x), compiled(x.double())), (-x, -x.double()))
    with set_stance("force_eager"):
        assert_same(compiled(x.int()), -x.int())
    assert (torchwick.stats(compiled).compiles, torchwick.stats(compiled).eager_calls) == (1, 1)
    with pytest.raises(ValueError, match="unknown stance"):
        torchwick.set_stance("lazy")


def test_a_program_too_long_to_trace_runs_eagerly_and_names_its_loop(monkeypatch):
    def counts(x):
        for _ in range(1000):
            x = x + 1
        return x

    monkeypatch.setattr(interpreter, "MOST_STEPS", 100)
    with pytest.warns(torchwick.TraceWarning, match=r"(?s)more than 100 steps.*x = x \+ 1"):
        assert torchwick.compile(counts)(torch.zeros(())) == 1000


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, x, scale=1):
        return self.decoder(x) * scale

    def generate(self, x):
        return self.forward(self(self.encoder(x)))


@torch.no_grad()
def test_a_modules_own_methods_use_compiled_code():
    model, x = Translator(), torch.randn(2, 3)
    compiled = torchwick.compile(model, fullgraph=True)
    assert_same(compiled.generate(x), model.generate(x))
    assert_compiled(compiled, compiles=3, native=True)
    assert compiled.encoder is model.encoder and type(model.encoder) is nn.Linear
    assert inspect.signature(compiled.forward) == inspect.signature(model.forward)
    outer = torchwick.compile(compiled.generate, fullgraph=True)
    assert_same(outer(x), model.generate(x))
    assert_compiled(outer, compiles=1, native=True)
