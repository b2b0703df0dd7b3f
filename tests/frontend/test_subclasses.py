"""Tensor subclasses that wrap plain tensors are traced through."""

import pytest
import torch
from oracle import assert_compiled, assert_same, cases
from torch import nn
from torch.utils._python_dispatch import return_and_correct_aliasing

import torchwick

calls = []
SETTINGS = {"gain": 3}


def unwrapped(value):
    if isinstance(value, list | tuple):
        return type(value)(map(unwrapped, value))
    return value.inner if isinstance(value, Wrapper) else value


class Wrapper(torch.Tensor):
    """Every result is wrapped again."""

    def __new__(cls, inner, label="a"):
        return cls._make_wrapper_subclass(cls, inner.shape, strides=inner.stride(), dtype=inner.dtype)

    def __init__(self, inner, label="a"):
        self.inner, self.label = inner, label

    def __tensor_flatten__(self):
        return ["inner"], self.label

    @classmethod
    def __tensor_unflatten__(cls, parts, label, shape, strides):
        return cls(parts["inner"], label)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        calls.append(op)
        result = op(*unwrapped(args), **kwargs)
        return return_and_correct_aliasing(op, args, kwargs, cls(result)) if torch.is_tensor(result) else result


class Amplified(Wrapper):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        calls.append((function.__name__, types, kwargs))
        if function is nn.functional.linear:
            return function(*unwrapped(args)) * SETTINGS["gain"]
        if function in {torch.Tensor.ndim.__get__}:
            return 7
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))


def plainly(result):
    if isinstance(result, tuple):
        return tuple(map(plainly, result))
    return (type(result), result.label, result.shape, result.inner) if isinstance(result, Wrapper) else result


def assert_like_eager(compiled, function, *args):
    """Down to each call that the subclass hears, which guards must not add to."""
    for _ in range(25):
        calls.clear()
        got, heard = compiled(*args), calls.copy()
        calls.clear()
        want = function(*args)
        assert heard == calls
    assert_same(plainly(got), plainly(want))


PROGRAMS = {
    "operators": lambda x, w: (x + w, 2 * w, w @ x.t(), (w > 0) & (x > 0), -w),
    "functions": lambda x, w: (torch.cat([x, w], dim=1), nn.functional.softmax(w, 0), torch.ops.aten.mul(w, x)),
    "linear": lambda x, w: nn.functional.linear(x, w),
    "views": lambda x, w: (w.T.sin(), w[1:].sum(), w.view(-1).cos(), w.data * 2),
    "metadata": lambda x, w: (x * w.shape[0] + w.ndim, w.size(1), w.dtype, w.is_cpu, isinstance(w, Wrapper), len(w)),
    "attributes": lambda x, w: (x + w.inner, w.label, type(w)(x.exp(), "new")),
}


@pytest.mark.parametrize("kind", [Wrapper, Amplified])
@cases("program", PROGRAMS)
def test_one_graph(kind, program):
    compiled = torchwick.compile(program, fullgraph=True)
    for _ in range(2):
        assert_like_eager(compiled, program, torch.randn(3, 4), kind(torch.randn(3, 4)))
    assert_compiled(compiled, compiles=1, native=True)


def test_what_an_override_reads_is_guarded(monkeypatch):
    layer, x = nn.Linear(4, 3), torch.randn(2, 4)
    layer.weight = nn.Parameter(Amplified(layer.weight.detach()))
    compiled = torchwick.compile(layer, fullgraph=True)
    changes = [
        lambda: None,
        lambda: monkeypatch.setitem(SETTINGS, "gain", 5),
        lambda: layer.weight.inner.mul_(2),
        lambda: setattr(layer.weight, "inner", torch.randn(3, 4)),
        lambda: monkeypatch.delattr(Amplified, "__torch_function__"),
    ]
    with torch.no_grad():
        for change in changes:
            change()
            assert_like_eager(compiled, layer, x)
    assert_compiled(compiled, native=True)


def test_overrides_that_the_caller_has_disabled():
    compiled, inputs = torchwick.compile(PROGRAMS["linear"], fullgraph=True), (torch.ones(2, 4), torch.ones(3, 4))
    assert_like_eager(compiled, PROGRAMS["linear"], inputs[0], Amplified(inputs[1]))
    with torch._C.DisableTorchFunctionSubclass():
        assert_like_eager(compiled, PROGRAMS["linear"], inputs[0], Amplified(inputs[1]))


def test_dynamic_sizes():
    def program(x):
        return Wrapper(x.sin()) * 2

    compiled = torchwick.compile(program, fullgraph=True, dynamic=True)
    for rows in (3, 5, 8):
        assert_like_eager(compiled, program, torch.randn(rows, 2))
    assert_compiled(compiled, compiles=1, native=True)


def test_gradients_pass_through_torch_function():
    x, w = torch.randn(2, 4, requires_grad=True), Amplified(torch.randn(3, 4))
    compiled = torchwick.compile(PROGRAMS["linear"], fullgraph=True)
    assert_same(*(torch.autograd.grad(run(x, w).sin().sum(), x) for run in (compiled, PROGRAMS["linear"])))
    assert_compiled(compiled, native=True)


class Opaque(Wrapper):
    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        calls.append(op)
        return torch.from_numpy(op(*unwrapped(args), **kwargs).numpy() + 1)


BREAKS = {
    "native code": (lambda x: x.exp() * Opaque(x.sin()) + 1, "`numpy` reaches"),
    "a write": (lambda x: Wrapper(x.sin()).mul_(2).inner.exp(), "changed in place"),
    "its gradient": (lambda x: Wrapper(x.sin()).requires_grad_().exp().inner, "subclass"),
    "another's gradient": (lambda x: (Wrapper(x.sin()) * x.cos().requires_grad_()).inner, "gradients are needed"),
}


@cases("case", BREAKS)
def test_what_cannot_be_traced_is_a_break(case):
    compiled, x = torchwick.compile(case[0]), torch.randn(3, 2)
    assert_like_eager(compiled, case[0], x)
    assert_compiled(compiled)
    with pytest.raises(torchwick.GraphBreak, match=case[1]):
        torchwick.compile(case[0], fullgraph=True)(x)


def test_a_view_that_is_returned_is_made_for_real():
    compiled, wrapper = torchwick.compile(lambda x, w: (x.sin(), w.t())), Wrapper(torch.randn(3, 2))
    assert compiled(torch.ones(2), wrapper)[1]._base is wrapper
    assert_compiled(compiled, native=True)


def test_pytorchs_own_pair_of_tensors_as_an_argument_of_any_size():
    from torch.testing._internal.two_tensor import TwoTensor

    def program(pair):
        return (pair.t() @ pair).relu(), pair[1:].exp()

    compiled = torchwick.compile(program, fullgraph=True)
    for rows in (3, 4, 5, 9):
        pair = TwoTensor(torch.randn(rows, 7), torch.randn(rows, 7))
        assert_same(*([(each.a, each.b, each.shape) for each in run(pair)] for run in (compiled, program)))
    assert_compiled(compiled, compiles=2, native=True)


def test_storage_offsets():
    def program(x):
        return x.storage_offset(), x[1:].storage_offset(), x.sin()[2:].storage_offset()

    compiled, memory = torchwick.compile(program, fullgraph=True), torch.randn(20)
    for start in (0, 3, 5, 11):
        assert compiled(memory[start : start + 4]) == (start, start + 1, 2)
    assert_compiled(compiled, compiles=2)


def test_what_export_refuses():
    layer, x = nn.Linear(4, 3), torch.randn(2, 4)
    layer.weight = nn.Parameter(Amplified(layer.weight.detach()), requires_grad=False)
    with pytest.raises(torchwick.GraphBreak, match=r"changes `.*calls`"):
        torchwick.export(layer, (x,))
    with pytest.raises(torchwick.GraphBreak, match="it is an argument"):
        torchwick.export(torch.sin, (Wrapper(x),))
