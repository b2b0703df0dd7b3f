"""Whole captures in the disk cache: another process uses them, and never one that is stale."""

import json
import os
import pathlib
import subprocess
import sys
import urllib.parse

import pytest
import torch
from oracle import assert_compiled, assert_same, cases
from torch import nn

import torchwick

HERE = pathlib.Path(__file__).parent
# Each `EDIT(a, b)` is `a` in the first process, and `b` in one that must notice.
LIBRARY = """
def helper(x):
    return x + EDIT(1, 2)
"""
SUBJECT = """
import contextlib, enum, functools, logging, torch, torchwick, library
from torch import nn

SCALE = EDIT(2, 3)
TABLE = {"a": EDIT(1.0, 1.5)}

class Mode(enum.IntEnum):
    FAST = EDIT(1, 2)

class Base(nn.Module):
    def extra(self, x):
        return x

class Other(nn.Module):
    def extra(self, x):
        return -x

class Derived(EDIT(Base, Other)):
    def forward(self, x):
        return self.extra(x) * 2

class WithAttribute(nn.Module):
    gain = EDIT(2, 5)
    def forward(self, x):
        return x * self.gain

def defaults(x, shift=EDIT(1, 4)):
    return x + shift

def closure(step):
    return lambda x: x * step

def nested(x):
    return sum(x * EDIT(2, 7) for _ in range(2))

def with_a_break(x):
    y = x.sin()
    torchwick.graph_break()
    return (lambda: y * EDIT(2, 3))()

def hooked():
    layer = nn.Linear(3, 3)
    EDIT(None, layer.register_forward_hook(lambda module, args, out: out + 1))
    return layer, [(X,)]

def patched():
    EDIT(None, setattr(torch, "cosh", torch.sinh))
    return lambda x: torch.cosh(x), [(X,)]

def trained():
    model = nn.Sequential(nn.Linear(3, 8), nn.EDIT(Tanh, GELU)(), nn.Dropout(), nn.Linear(8, 2))
    return model, [(torch.randn(rows, 3),) for rows in (4, 5, 6)]

def looped(x):
    while x.sum() < EDIT(100, 300):
        x = x * 2 + torch.tensor([1.0, 2.0, 3.0])
    return x[x > 0].sort().values

X = torch.ones(2, 3)
def on_x(function):
    return lambda: (function, [(X,)])

PROGRAMS = {
    "source": on_x(lambda x: x * EDIT(2, 3)), "nested code": on_x(nested), "library": on_x(lambda x: library.helper(x)),
    "global": on_x(lambda x: x * SCALE),
    "item": on_x(lambda x: x * TABLE["a"]), "enum": on_x(lambda x: x * int(Mode.FAST)),
    "base": on_x(Derived()), "class attribute": on_x(WithAttribute()), "default": on_x(defaults),
    "closure": on_x(closure(EDIT(2, 3))), "break": on_x(with_a_break), "hook": hooked, "patch": patched,
    "training": trained, "loop": on_x(looped), "default dtype": on_x(lambda x: x.long() / 3),
    "autocast": on_x(lambda x: x @ x.T), "grad mode": on_x(nn.Linear(3, 2)), "global hook": on_x(nn.Sigmoid()),
    "attention's kernel": on_x(lambda x: nn.functional.scaled_dot_product_attention(*[x[None, None]] * 3)),
}

@contextlib.contextmanager
def setting(name):
    with contextlib.ExitStack() as stack:
        if EDIT(False, True):
            if name == "default dtype":
                torch.set_default_dtype(torch.float64)
                stack.callback(torch.set_default_dtype, torch.float32)
            if name == "global hook":
                stack.enter_context(nn.modules.module.register_module_forward_hook(lambda module, args, out: -out))
            stack.enter_context({
                "autocast": lambda: torch.autocast("cpu"), "grad mode": torch.no_grad,
                "attention's kernel": lambda: nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH),
            }.get(name, contextlib.nullcontext)())
        yield

def observed(function, args):
    torch.manual_seed(1)
    result = function(*args)
    return result, result.requires_grad and torch.autograd.grad(result.sum(), list(function.parameters()))
"""


def edited(text, side):
    while "EDIT(" in text:
        before, _, rest = text.partition("EDIT(")
        first, _, rest = rest.partition(", ")
        end = next(at for at in range(len(rest)) if rest[: at + 1].count(")") > rest[: at + 1].count("("))
        text = before + (first, rest[:end])[side] + rest[end + 1 :]
    return text


@pytest.mark.sweep
def test_another_process_uses_them_unless_anything_has_changed(tmp_path):
    def run(place, side):
        (folder := tmp_path / place).mkdir()
        for name, text in (("subject", SUBJECT), ("library", LIBRARY)):
            (folder / f"{name}.py").write_text(edited(text, side))
        changes = {"TORCHWICK_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        command = [sys.executable, HERE / "stored_program.py", folder]
        return json.loads(subprocess.check_output(command, env=os.environ | changes))

    loaded, _ = run("built here", 0)
    assert not any(loaded.values())
    assert run("deployed there", 0) == [dict.fromkeys(loaded, True), False]
    assert run("edited", 1)[0] == loaded


def mlp():
    return nn.Sequential(nn.Linear(5, 9), nn.ReLU(), nn.Linear(9, 2))


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHWICK_CACHE_DIR", str(tmp_path))
    return tmp_path / "code"


def test_a_second_model_of_the_same_build_gets_the_first_ones_capture(own_cache):
    for number, model in enumerate([mlp(), mlp()]):
        compiled, x = torchwick.compile(model), torch.randn(4, 5)
        assert_same(compiled(x), model(x))
        assert torchwick.stats(compiled).loaded == number
        model[1] = nn.Tanh()
        assert_same(compiled(x), model(x))
        assert_compiled(compiled, compiles=2, native=True)


def scaled_by_library(x):
    return torch.ops.stored.scaled(x)


@torch.library.custom_op("stored::scaled", mutates_args=())
def _scaled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


_scaled.register_fake(torch.empty_like)
UNSTORABLE = {
    "an address": lambda x: x + id(mlp) % 7,
    "an address as text": lambda x: (x + 1, "{}".format(mlp)),  # noqa: UP032
    "a hash": lambda x: x + hash("text") % 7,
    "the order of a set": lambda x: (x + 1, list({"a", "b", "c"})),
    "a custom op": scaled_by_library,
}


@cases("function", UNSTORABLE)
def test_what_only_this_process_has_is_not_stored(function, own_cache):
    for compiled in (torchwick.compile(function), torchwick.compile(function)):
        assert_same(compiled(torch.ones(2)), function(torch.ones(2)))
    assert (torchwick.stats(compiled).compiles, torchwick.stats(compiled).loaded) == (1, 0)


def test_a_stored_variant_that_assumed_other_data_is_not_counted(own_cache):
    def repeated(x, count):
        return [x + 1] * int(count)

    for count in (2, 3):
        compiled = torchwick.compile(repeated)
        assert len(compiled(torch.ones(2), torch.tensor(count))) == count
        assert_compiled(compiled, compiles=1)


def test_any_lost_entry_costs_only_a_compile(own_cache):
    x = torch.randn(4, 5)
    torchwick.compile(mlp())(x)
    for path in list(own_cache.iterdir()):
        path.write_bytes(path.read_bytes()[:-3])
        compiled = torchwick.compile(model := mlp())
        assert_same(compiled(x), model(x))
        assert_compiled(compiled, native=True)


@pytest.mark.parametrize("is_full", [False, True])
def test_an_entry_that_a_librarys_cache_lacks_is_made(own_cache, is_full):
    def function(x):
        return x + len(urllib.parse.urlsplit("scheme://place").scheme)

    x = torch.ones(3)
    function(x)
    torchwick.compile(function, fullgraph=True)(x)
    urllib.parse.urlsplit.cache_clear()
    for number in range(urllib.parse.urlsplit.cache_info().maxsize if is_full else 0):
        urllib.parse.urlsplit(str(number))
    again = torchwick.compile(function, fullgraph=True)
    assert again(x).equal(x + 6) and torchwick.stats(again).loaded == 1
