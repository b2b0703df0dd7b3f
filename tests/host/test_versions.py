"""Releases of PyTorch, Python and llvmlite that are newer than any tested."""

import ast
import pathlib
import re
import subprocess
import sys
import warnings

import llvmlite
import pytest
import torch
from oracle import assert_compiled, assert_same

import torchwick
from torchwick.frontend.bytecode import decoder
from torchwick.frontend.library import registry
from torchwick.host import compatibility, torch_private
from torchwick.llvm import emitting
from torchwick.runtime import native

pytestmark = pytest.mark.usefixtures("uncached")

MISSING_NAMES = pathlib.Path(__file__).with_name("missing_names.py")


@pytest.fixture
def warned(monkeypatch):
    """The warnings given in a process that has been told of nothing yet."""
    monkeypatch.setattr(compatibility, "_told", set())
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield caught


@pytest.mark.skipif(compatibility.PYTORCH.is_newer_than_tested, reason="it may lack something")
def test_a_tested_pytorch_lacks_nothing(warned):
    torch.compiler.disable(torch.sin)  # loads Dynamo, whose names are checked only then
    torch_private.check_before_capture()
    assert not warned
    assert not any(map(compatibility.is_lost, compatibility.Feature))


def test_private_names_are_not_used_directly():
    def is_private(node):
        return node.attr.startswith("_") and not node.attr.endswith("__") and ast.unparse(node).startswith("torch.")

    files = pathlib.Path(torchwick.__file__).parent.rglob("*.py")
    sources = [source for source in map(pathlib.Path.read_text, files) if re.search(r"torch[.\w]*\._[^_]", source)]
    nodes = (node for source in sources for node in ast.walk(ast.parse(source)))
    assert [ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute) and is_private(node)] == []


def test_a_missing_name_gives_eagers_results_and_one_warning():
    names = ["torch._C._is_tracing", "llvmlite.binding.parse_assembly"]
    subprocess.run([sys.executable, MISSING_NAMES, *names], check=True)


def test_missing_names_cost_only_their_features():
    script = """if True:
        import warnings, torch
        torch.__version__ = "2.99.0"
        del torch._fused_sgd_, torch._C._swap_tensor_impl, torch._C._autograd._get_current_graph_task_keep_graph
        with warnings.catch_warnings(record=True, action="always") as caught:
            import torchwick
            for function in (torch.sin, torch.cos):
                run, x = torchwick.compile(function, fullgraph=True), torch.ones(3, requires_grad=True)
                torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (run, function)))
                stats = torchwick.stats(run)
                assert stats.kernels and not stats.fallbacks and not stats.eager_calls, stats
        (message,) = (str(warning.message) for warning in caught if warning.category is torchwick.TraceWarning)
        assert "PyTorch 2.99.0" in message and "_fused_sgd_" in message and "_swap_tensor_impl" in message, message
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_an_unknown_python_gives_one_warning(warned, monkeypatch):
    monkeypatch.setattr(decoder, "VERSION", (3, 99))
    x = torch.randn(3)
    for function in (lambda x: x + 1, lambda x: x * 2):
        run = torchwick.compile(function, fullgraph=True)
        assert_same(run(x), function(x))
        assert torchwick.stats(run).eager_calls == 1
    (warning,) = warned
    assert "Python 3.99" in str(warning.message) and "Upgrade torchwick" in str(warning.message)
    with pytest.raises(torchwick.Error, match=r"Python 3\.99"):
        torchwick.export(torch.sin, (x,))


def test_the_tested_pythons_are_the_decoders():
    assert (compatibility.PYTHON.oldest, compatibility.PYTHON.newest) == (
        decoder.SUPPORTED_VERSIONS[0],
        decoder.SUPPORTED_VERSIONS[-1],
    )


def test_ir_that_a_newer_llvmlite_rejects_gives_one_warning(warned, monkeypatch):
    monkeypatch.setattr(llvmlite, "__version__", "0.99.0")
    monkeypatch.setattr(emitting, "module_text", lambda functions: "no longer IR")
    x = torch.randn(7)
    for function in (lambda x: x.sin() * 1.0625, lambda x: x.cos() * 1.1875):  # constants that no other test compiles
        run = torchwick.compile(function, fullgraph=True)
        assert_same(run(x), function(x))
        assert torchwick.stats(run).fallbacks
    (warning,) = warned
    assert "llvmlite 0.99.0" in str(warning.message)


def test_a_fault_names_an_untested_version(warned, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    monkeypatch.setattr(native, "lower", None)
    assert_same(torchwick.compile(torch.neg)(torch.ones(2)), -torch.ones(2))
    (warning,) = warned
    assert "PyTorch 2.99.0" in str(warning.message)


@pytest.mark.parametrize(
    ("args", "kwargs", "is_handled"),
    [
        ((), {}, True),
        ((2, None), {"mode": "plain", "strict": False}, True),
        ((), {"scale": 3, "offset": None}, True),
        ((2, 1), {}, False),
        ((), {"mode": "other"}, False),
        ((), {"strict": 0}, False),
    ],
)
def test_a_handler_survives_new_options(args, kwargs, is_handled, monkeypatch):
    def newer(x, scale=2, offset=None, *, mode="plain", strict=False):
        return x * scale + (offset or 0) + (mode != "plain")

    def handler(vm, x, scale=2):
        handled.append(True)
        return vm.call(torch.mul, x, scale)

    handled, x = [], torch.randn(3)
    monkeypatch.setitem(registry.HANDLERS, id(newer), None)
    monkeypatch.setattr(registry, "is_library", lambda file: True)
    registry.handles(newer)(handler)
    run = torchwick.compile(lambda x: newer(x, *args, **kwargs), fullgraph=True)
    assert_same(run(x), newer(x, *args, **kwargs))
    assert_compiled(run)
    assert bool(handled) == is_handled
