"""Custom ops, tensor subclasses and reduced precision."""

import contextlib

import pytest
import torch
from oracle import assert_compiled, assert_same, cases, check
from torch import nn
from torch.utils._pytree import tree_map_only

import torchwick


@torch.library.custom_op("ecosystem::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.detach().numpy() ** 3)


cube.register_fake(lambda x: torch.empty_like(x))
cube.register_autograd(
    lambda ctx, grad: 3 * ctx.saved_tensors[0] ** 2 * grad,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]),
)


@torch.library.custom_op("ecosystem::bump", mutates_args=["x"])
def bump(x: torch.Tensor, by: float) -> None:
    x.numpy()[...] += by


@torch.library.custom_op("ecosystem::positives", mutates_args=())
def positives(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0]


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, op, x):
        with torch._C._AutoDispatchBelowAutograd():
            return op(x)

    @staticmethod
    def backward(ctx, grad):
        return None, grad / 2


library = torch.library.Library("ecosystem", "FRAGMENT")
library.define("whole(Tensor x) -> Tensor")
library.impl("whole", torch.sin, "CompositeExplicitAutograd")
library.impl("whole", lambda x: Halved.apply(torch.ops.ecosystem.whole, x), "Autograd")
library.define("in_parts(Tensor x) -> Tensor")
library.impl("in_parts", lambda x: Halved.apply(torch.sin, x), "Autograd")


def test_custom_ops_stay_in_the_graph():
    def function(x):
        y = cube(x + 1)
        bump(y, 2.0)
        bump(x, 1.0)
        return y * x

    assert "ecosystem.cube.default" in check(function, torch.randn(5)).fallbacks


def test_a_custom_op_without_a_fake_is_a_break():
    compiled = torchwick.compile(lambda x: positives(x - 1) * 2)
    for x in (torch.arange(4.0), torch.arange(4.0) + 1):
        assert_same(compiled(x), positives(x - 1) * 2)
    assert_compiled(compiled)


CAPTURES = {
    "native": lambda function, x: torchwick.compile(function, fullgraph=True),
    "eager": lambda function, x: torchwick.compile(function, fullgraph=True, backend="eager"),
    "callable": lambda function, x: torchwick.compile(function, fullgraph=True, backend=lambda module, _: module),
    "make_graph": lambda function, x: torchwick.make_graph(function)(x),
    "fake": lambda function, x: torchwick.make_graph(function, mode="fake")(x),
    "trace": lambda function, x: torchwick.trace(function, (x,)),
}


@cases("captured", CAPTURES)
def test_a_custom_op_keeps_its_gradient(captured):
    def function(x):
        return (cube(x * 2) * x).sum()

    def derivatives(run):
        (once,) = torch.autograd.grad(run(x), x)
        (first,) = torch.autograd.grad(run(x), x, create_graph=True)
        return once, first, torch.autograd.grad(first.sum(), x)

    x = torch.randn(4, requires_grad=True)
    assert_same(derivatives(captured(function, x)), derivatives(function))


@pytest.mark.parametrize("backend", ["native", "eager"])
@pytest.mark.parametrize("op", [torch.ops.ecosystem.whole, torch.ops.ecosystem.in_parts], ids=str)
def test_an_op_with_an_autograd_kernel_of_its_own(op, backend):
    x = torch.randn(4, requires_grad=True)
    compiled = torchwick.compile(lambda x: (op(x) * x).sum(), backend=backend)
    assert_same(torch.autograd.grad(compiled(x), x), torch.autograd.grad((op(x) * x).sum(), x))


@pytest.mark.parametrize("is_inside", [False, True])
def test_as_strided_counts_from_the_storage_in_gradients_too(is_inside):
    def gradient(y, x):
        return torch.autograd.grad(y.sum(), x)[0]

    def function(x):
        y = x.as_strided((2,), (1,), 2) * 2
        return gradient(y, x) if is_inside else y

    x = torch.arange(6.0)[2:].requires_grad_()
    with pytest.warns(torchwick.TraceWarning, match="as_strided") if is_inside else contextlib.nullcontext():
        result = torchwick.compile(function)(x)
    assert (result if is_inside else gradient(result, x)).tolist() == [2, 2, 0, 0]


calls = []


class Loud(torch.Tensor):
    """Its results are of its class too."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        calls.append(function)
        return super().__torch_function__(torch.cos if function is torch.sin else function, types, args, kwargs)


class Scaled(torch.Tensor):
    """Like a quantized weight, it gives plain results."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        wrapper = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        calls.append(op)
        if op is torch.ops.aten.detach.default:
            return cls(args[0].inner)
        return op(*tree_map_only(cls, lambda tensor: tensor.inner * 3, args), **(kwargs or {}))


SUBCLASSES = {"function": lambda tensor: tensor.as_subclass(Loud), "dispatch": Scaled}


def assert_like_eager(compiled, function, *args):
    for _ in range(2):
        calls.clear()
        got, heard = compiled(*args), calls.copy()
        calls.clear()
        want = function(*args)
        assert heard == calls
        assert_same(got, want)


@cases("wrap", SUBCLASSES)
def test_a_subclass_as_an_argument(wrap):
    def function(plain, special):
        y = (plain * 2).exp() + torch.sin(special) * special.shape[0]
        return y, nn.functional.softmax(special, 0), isinstance(special, Loud), torch.cat([plain, special]), plain + 1

    compiled = torchwick.compile(function)
    for special in (wrap(torch.randn(3)), torch.randn(3)):
        assert_like_eager(compiled, function, torch.randn(3), special)
    assert_compiled(compiled)
    with pytest.raises(torchwick.GraphBreak, match="subclass"):
        torchwick.compile(function, fullgraph=True)(torch.randn(3), wrap(torch.randn(3)))


@cases("wrap", SUBCLASSES)
def test_a_subclass_as_a_parameter(wrap):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh()), torch.randn(2, 4)
    model[2].weight = nn.Parameter(wrap(model[2].weight.detach()))
    compiled = torchwick.compile(model)
    assert_like_eager(compiled, model, x)
    assert_same(*(torch.autograd.grad(run(x).sum(), list(model.parameters())) for run in (compiled, model)))
    assert_compiled(compiled)
    assert torchwick.stats(compiled).kernels


@cases("wrap", SUBCLASSES)
def test_a_subclass_in_a_branch(wrap):
    def function(x, special):
        return x + special if x.sum() > 0 else special * 2

    compiled = torchwick.compile(function)
    for sign in (1, -1):
        assert_like_eager(compiled, function, torch.ones(3) * sign, wrap(torch.randn(3)))


def test_a_subclass_that_spreads_everywhere_is_left_to_eager():
    model, x = nn.Sequential(*(nn.Tanh() for _ in range(40))), torch.randn(3).as_subclass(Loud)
    scope = {"torch": torch}
    exec("def chain(x):\n" + " x = torch.sin(x)\n" * 40 + " return x", scope)
    compiled = torchwick.compile(scope["chain"])
    with pytest.warns(torchwick.TraceWarning, match="subclass"):
        assert_like_eager(compiled, scope["chain"], x)
    assert torchwick.stats(compiled).compiles < 20
    assert_like_eager(torchwick.compile(model), model, x)


def small_network():
    return nn.Sequential(
        nn.Conv1d(3, 4, 3), nn.ReLU(), nn.Linear(6, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 4), nn.Softmax(-1)
    ).eval()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_sixteen_bit_models(dtype):
    with torch.no_grad():
        check(small_network().to(dtype), torch.randn(2, 3, 8, dtype=dtype), atol=4 * torch.finfo(dtype).eps, rtol=0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*deprecated:UserWarning")
@pytest.mark.parametrize("dtype", [torch.qint8, pytest.param(torch.float16, marks=pytest.mark.linux)], ids=str)
def test_dynamically_quantized_models(dtype):
    model = torch.ao.quantization.quantize_dynamic(small_network(), {nn.Linear}, dtype)
    compiled = torchwick.compile(model)
    with torch.no_grad():
        for rows in (2, 2, 3):
            x = torch.randn(rows, 3, 8)
            assert_same(compiled(x), model(x))
    assert_compiled(compiled)
    assert torchwick.stats(compiled).kernels


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_statically_quantized_models():
    quantization, x = torch.ao.quantization, torch.randn(5, 4)
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 4), nn.ReLU(), quantization.DeQuantStub(), nn.Tanh())
    model.qconfig = quantization.default_qconfig
    quantization.prepare(model.eval(), inplace=True)(x)
    compiled = torchwick.compile(quantization.convert(model, inplace=True))
    for _ in range(2):
        assert_same(compiled(x), model(x))
