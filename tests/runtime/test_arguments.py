"""A program that was written for `torch.compile` works with one word changed."""

import inspect
import logging
import re
import subprocess
import sys
import warnings

import pytest
import torch
from oracle import assert_compiled, assert_same

import torchwick

X = torch.ones(2)
SET_STANCES = pytest.mark.parametrize("set_stance", [torchwick.set_stance, torch.compiler.set_stance])


@pytest.mark.parametrize(
    ("ours", "theirs"), [(torchwick.compile, torch.compile), (torchwick.set_stance, torch.compiler.set_stance)]
)
def test_every_argument_of_pytorchs_is_accepted(ours, theirs):
    assert inspect.signature(theirs).parameters.keys() <= inspect.signature(ours).parameters.keys()


def test_pytorchs_defaults_give_native_code():
    defaults = {name: parameter.default for name, parameter in inspect.signature(torch.compile).parameters.items()}
    compiled = torchwick.compile(**defaults | {"backend": None})(torch.neg)
    assert_same(compiled(X), -X)
    assert_compiled(compiled, native=True)


def test_a_name_and_a_limit(caplog):
    compiled = torchwick.compile(
        lambda x, text: x * len(text), name="scaler", recompile_limit=1, isolate_recompiles=True
    )
    with (
        caplog.at_level(logging.DEBUG, "torchwick"),
        pytest.warns(torchwick.TraceWarning, match="`scaler`.*limit of 1"),
    ):
        assert_same([compiled(X, "a"), compiled(X, "bb")], [X, X * 2])
    assert "`scaler` has compiled" in caplog.text


@pytest.mark.parametrize(
    ("key", "meant"),
    [("chek", "check"), ("Check", "check"), ("checks", "check"), ("recompile-limit", "recompile_limit")],
)
def test_a_misspelt_option_warns(key, meant):
    with pytest.warns(torchwick.TraceWarning, match=f"(?s){key}.*Did you mean '{meant}'") as caught:
        torchwick.compile(torch.neg, options={key: 1})
    assert [warning.filename for warning in caught] == [__file__]


def test_inductors_options_do_not_warn():
    with warnings.catch_warnings(action="error", category=torchwick.TraceWarning):
        compiled = torchwick.compile(torch.neg, options=dict.fromkeys(torch._inductor.list_options(), True))
    assert_same(compiled(X), -X)


def test_options_must_be_a_dict():
    with pytest.raises(TypeError, match="must be a dict"):
        torchwick.compile(torch.neg, options=["check"])


@SET_STANCES
@pytest.mark.parametrize("stance", ["eager_then_compile", "aot_eager_then_compile"])
def test_a_delayed_compile_knows_what_varies(set_stance, stance):
    compiled = torchwick.compile(lambda x, shift: x + shift)
    with set_stance(stance):
        for size in (2, 3, 4, 5):
            assert_same(compiled(torch.ones(size), shift=size), torch.ones(size) + size)
    assert (torchwick.stats(compiled).compiles, torchwick.stats(compiled).eager_calls) == (1, 1)


@SET_STANCES
def test_a_forced_back_end(set_stance):
    def backend(module, example_inputs):
        modules.append(module)
        return module

    compiled, modules = torchwick.compile(torch.neg), []
    for forced in ("eager", backend, backend):
        with set_stance(force_backend=forced, skip_guard_eval_unsafe=True):
            assert_same(compiled(X), -X)
    stats = torchwick.stats(compiled)
    assert (stats.compiles, stats.kernels, len(modules)) == (2, 0, 1)
    compiled(X)
    assert torchwick.stats(compiled).kernels == 1


@pytest.mark.parametrize("arguments", [{"stance": "force_eager", "force_backend": "eager"}, {"force_backend": "tvm"}])
def test_a_back_end_that_cannot_be_forced(arguments):
    with pytest.raises(ValueError, match="backend"):
        torchwick.set_stance(**arguments)


@SET_STANCES
def test_a_stance_as_a_decorator(set_stance):
    compiled = torchwick.compile(torch.neg)
    eager = set_stance("force_eager")(lambda x: compiled(x))
    assert_same(eager(X), -X)
    assert torchwick.stats(compiled).compiles == 0
    compiled(X)
    assert_compiled(compiled)


RESETS = """
import sys, torch, torchwick
from torch.compiler import reset

compiled = torchwick.compile(torch.neg, backend="eager")
for times, forget in enumerate([reset, reset, lambda: torch._dynamo.reset()]):
    compiled(torch.ones(2))
    assert torchwick.stats(compiled).compiles == 1 and ("torch._dynamo" in sys.modules) == bool(times)
    forget()
    assert torchwick.stats(compiled).compiles == 0
"""


def test_pytorchs_reset_is_honoured_even_if_it_is_what_loads_dynamo():
    subprocess.run([sys.executable, "-c", RESETS], check=True)


def test_the_version():
    assert re.fullmatch(r"\d+\.\d+\.\d+", torchwick.__version__)


def test_a_delayed_compile_with_every_size_dynamic():
    compiled = torchwick.compile(torch.neg, dynamic=True)
    with torchwick.set_stance("eager_then_compile"):
        for size in (2, 3, 4):
            assert_same(compiled(torch.ones(size)), -torch.ones(size))
    assert torchwick.stats(compiled).compiles == 1
