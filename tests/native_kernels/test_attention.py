"""Attention in training: the totals that backward needs, the fused gradient, and dropout."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_same, cases, check, check_native, outcome
from torch.nn.attention import SDPBackend, sdpa_kernel

import torchwick
from torchwick.autograd.attention import scaled_dot_product_attention
from torchwick.ops.attention_dropout import dropout_attention, dropout_attention_backward

aten = torch.ops.aten
flash = aten._scaled_dot_product_flash_attention_for_cpu
flash_backward = aten._scaled_dot_product_flash_attention_for_cpu_backward

# Heads of queries and of keys, queries, keys, features, and how the keys are masked
SHAPES = {
    "one query": (2, 2, 1, 9, 8, None),
    "one key": (2, 1, 5, 1, 1, "causal"),
    "causal": (2, 2, 150, 150, 32, "causal"),
    "more keys": (4, 2, 37, 131, 70, "causal"),
    "more queries": (2, 2, 131, 21, 5, "causal"),
    "masked": (4, 1, 70, 33, 24, "mask"),
}


def operands(heads, shared, queries, keys, features, dtype=torch.float32):
    """The result's gradient, and then the queries, keys and values."""
    grad, query = torch.randn(2, 2, queries, heads, features, dtype=dtype).transpose(2, 3)
    return [part.clone() for part in (grad / 4, query, *torch.randn(2, 2, shared, keys, features, dtype=dtype))]


def additive_mask(queries, keys, dtype=torch.float32):
    mask = torch.randn(2, 1, queries, keys, dtype=dtype).masked_fill(torch.rand(queries, keys) < 0.3, -torch.inf)
    mask[0, 0, 0] = -torch.inf
    return mask


def flash_step(grad, q, k, v, mask=None, causal=False):
    out, log_total = flash(q, k, v, 0.0, causal, attn_mask=mask)
    return out, log_total, flash_backward(grad, q, k, v, out, log_total, 0.0, causal, attn_mask=mask)


def dropout_step(grad, *arguments):
    results = dropout_attention(*arguments)
    return results, dropout_attention_backward(grad, *results, *arguments)


def with_gradients(function, grad, *inputs, create_graph=False):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    torch.manual_seed(1)
    out = function(*inputs)
    return out, torch.autograd.grad(out, inputs, grad, create_graph=create_graph), torch.rand(1)


@cases("shape", SHAPES)
def test_totals_and_gradients(shape, each_vector_shape):
    *sizes, masking = shape
    mask = additive_mask(*sizes[2:4]) if masking == "mask" else None
    kernels = check_native(flash_step, *operands(*sizes), mask, masking == "causal").kernels
    assert (kernels == 2) == (operands(*sizes)[0].shape[2] > 1)  # one query is attended by reductions


@pytest.mark.parametrize("needed", range(4))
def test_one_result_alone(needed):
    def one(*tensors):
        _, log_total, grads = flash_step(*tensors, causal=True)
        return (*grads, log_total)[needed] * 2

    check_native(one, *operands(4, 2, 19, 19, 8))


def test_float64():
    check_native(flash_step, *operands(4, 2, 70, 33, 12, torch.float64), additive_mask(70, 33, torch.float64))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_gradients_are_rounded_once(dtype):
    """Eager rounds the weights too, so the reference is its float32 kernel on the same numbers."""
    grad, q, k, v = operands(4, 2, 37, 41, 16, dtype)
    arguments = grad, q, k, v, *flash(q, k, v, 0.0, True)
    compiled = torchwick.compile(lambda *tensors: flash_backward(*tensors, 0.0, True), fullgraph=True)
    want = flash_backward(*(tensor.float() for tensor in arguments), 0.0, True)
    assert_same(compiled(*arguments), tuple(part.to(dtype) for part in want))
    assert not torchwick.stats(compiled).fallbacks


@cases("causal", {"full": False, "causal": True})
def test_symbolic_sizes(causal, each_vector_shape):
    def step(grad, q, k, v, keep):
        return flash_step(grad, q, k, v, None, causal), dropout_step(grad, q, k, v, None, keep, 0.2, causal, None)

    def make(*sizes):
        return *operands(*sizes), torch.rand(2, sizes[0], *sizes[2:4]) > 0.2

    graph = torchwick.make_graph(step, mode="symbolic")(*make(6, 3, 5, 7, 11))
    compiled = torchwick.compile(lambda *given: graph(*given), fullgraph=True, dynamic=True)
    for sizes in [(6, 3, 5, 7, 11), (6, 3, 64, 48, 16), (12, 4, 150, 33, 21), (6, 3, 9, 200, 70)]:
        arguments = make(*sizes)
        assert_same(compiled(*arguments), step(*arguments))
    stats = torchwick.stats(compiled)
    assert (stats.compiles, stats.fallbacks) == (1, ())


@cases("shape", SHAPES)
def test_dropout_kernels_give_eagers_gradients(shape, each_vector_shape):
    *sizes, masking = shape
    (grad, *inputs), mask, causal = operands(*sizes), None, masking == "causal"
    if masking == "mask":
        mask = additive_mask(*sizes[2:4])
        mask[1, 0, 1] = torch.finfo(mask.dtype).min  # which makes the row's weights even
    want = with_gradients(
        lambda *qkv: F.scaled_dot_product_attention(*qkv, mask, 0.25, causal, scale=-0.2, enable_gqa=True),
        grad,
        *inputs,
    )
    torch.manual_seed(1)
    keep = torch.empty(2, sizes[0], *sizes[2:4], dtype=torch.bool).bernoulli_(0.75)
    arguments = grad, *inputs, mask, keep, 0.25, causal, -0.2
    graph = torchwick.make_graph(dropout_step, mode="fake")(*arguments)
    assert check_native(lambda *given: graph(*given), *arguments).kernels == 2
    for results, grads in (dropout_step(*arguments), torchwick.compile(lambda: graph(*arguments))()):
        assert_same((results[0], grads), (want[0].detach(), want[1]))


CALLS = {
    "causal": lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, dropout_p=0.1, is_causal=True),
    "boolean mask": lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, mask > 0, 0.5, scale=1),
    "groups": lambda q, k, v, mask: F.scaled_dot_product_attention(q, k[:, :2], v[:, 2:], mask, 0.1, enable_gqa=True),
    "aten": lambda q, k, v, mask: aten.scaled_dot_product_attention(q, k, v, mask[1], 0.1),
    "bfloat16": lambda *tensors: aten.scaled_dot_product_attention.default(*(t.bfloat16() for t in tensors), 0.1),
}


@cases("call", CALLS)
@cases("autocast", {"plain": False, "autocast": True})
def test_dropout_draws_eagers_mask_natively(call, autocast):
    with torch.no_grad(), torch.autocast("cpu", enabled=autocast):
        check(call, *operands(4, 4, 19, 23, 8)[1:], additive_mask(19, 23), native=True)


@cases("call", {"plain": lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, mask), **CALLS})
def test_a_compiled_call_has_a_native_backward(call):
    (grad, *inputs), mask = operands(4, 4, 19, 23, 8), additive_mask(19, 23)
    compiled, grad = torchwick.compile(call, fullgraph=True), grad.to(call(*inputs, mask).dtype)
    got, want = (with_gradients(lambda *qkv, f=f: f(*qkv, mask), grad, *inputs) for f in (compiled, call))
    assert_same(*([(out, [part.to(out.dtype) for part in grads], draw) for out, grads, draw in (got, want)]))
    assert not torchwick.stats(compiled).fallbacks


@pytest.mark.parametrize("backend", ["native", "eager"])
def test_dropout_can_be_differentiated_twice(backend):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=0.3, is_causal=True, enable_gqa=True)

    def twice(function):
        return lambda *qkv: torch.autograd.grad(function(*qkv), qkv[0], grad, create_graph=True)[0]

    (grad, *inputs), compiled = operands(4, 2, 9, 9, 8), torchwick.compile(attend, fullgraph=True, backend=backend)
    assert_same(with_gradients(compiled, grad, *inputs), with_gradients(attend, grad, *inputs))
    torch.testing.assert_close(*(with_gradients(twice(function), grad, *inputs) for function in (compiled, attend)))


@cases("create_graph", {"once": False, "to be differentiated again": True})
def test_autograd_records_the_gradient(create_graph):
    def gradients_by(attention):
        return lambda grad, *qkv: torch.autograd.grad(attention(*qkv, None, 0.2), qkv, grad, create_graph=create_graph)

    grad, *inputs = operands(2, 2, 9, 11, 8)
    inputs = [tensor.requires_grad_() for tensor in inputs]
    graph = torchwick.make_graph(gradients_by(scaled_dot_product_attention), mode="fake")(grad, *inputs)
    assert ("torchwick.dropout_attention_backward" in graph.ops()) != create_graph
    torch.manual_seed(1)
    want = gradients_by(F.scaled_dot_product_attention)(grad, *inputs)
    torch.manual_seed(1)
    torch.testing.assert_close(graph(grad, *inputs), want)


def test_a_traced_program_takes_the_same_route():
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=0.1, is_causal=True)

    inputs = operands(2, 2, 9, 9, 8)[1:]
    program = torchwick.trace(attend, tuple(inputs))
    stats = check(lambda *qkv: program(*qkv), *inputs, native=True)
    assert stats.kernels == check(attend, *inputs).kernels


UNCOVERED = {
    "three dimensions": lambda q, k, v, mask: F.scaled_dot_product_attention(q[0], k[0], v[0], dropout_p=0.1),
    "all dropped": lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, dropout_p=1.0),
    "narrow values": lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v[..., :3], dropout_p=0.1),
    "mask with gradients": lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, mask, 0.1),
}


@cases("call", UNCOVERED)
def test_other_calls_take_the_ordinary_way(call):
    check(call, *operands(4, 4, 5, 7, 8)[1:], torch.randn(5, 7, requires_grad=True))


REJECTED = {
    "causal and masked": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, q[0, 0, :, :7], 0.1, True),
    "groups unasked": lambda q, k, v: F.scaled_dot_product_attention(q, k[:, :2], v[:, :2], dropout_p=0.1),
    "mixed dtypes": lambda q, k, v: F.scaled_dot_product_attention(q, k.double(), v, dropout_p=0.1),
    "unknown keyword": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, dropout_p=0.1, mask=None),
    "switched off": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, dropout_p=0.1),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", REJECTED)
def test_what_eager_rejects_is_rejected(name):
    inputs = operands(4, 4, 5, 7, 8)[1:]
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION) if name == "switched off" else contextlib.nullcontext():
        error = outcome(REJECTED[name], *inputs)
        assert issubclass(error, Exception)
        assert outcome(torchwick.compile(REJECTED[name]), *inputs) is error
