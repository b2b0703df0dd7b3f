"""No precision or range is lost on the way into a graph."""

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_compiled, assert_same, cases, check, check_native

import torchwick

EXACT = {"rtol": 0, "atol": 0}
NARROW = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])

FROM_AN_INT = {
    "tensor": lambda x, n: (torch.tensor(n), torch.tensor([[n, 1]]), torch.tensor([n], dtype=torch.float64)),
    "methods": lambda x, n: (torch.as_tensor((n,)), torch.asarray([n]), x.new_tensor([n]), x.new([n, n])),
    "by keyword": lambda x, n: torch.tensor(data=[n]),
    "sizes": lambda x, n: torch.tensor(torch.Size([n, 2])),
    "filled": lambda x, n: (torch.full([2], n), x.masked_fill(x > 1, n), torch.arange(n, n + 2), x + n, x + n == n + 1),
}


@cases("function", FROM_AN_INT)
def test_a_dynamic_int_keeps_all_its_bits(function):
    compiled, x = torchwick.compile(function, fullgraph=True), torch.arange(3)
    for n in (5, 2**32 + 1, -(2**40), 2**53 + 1):
        assert_same(compiled(x, n), function(x, n), **EXACT)
    assert_compiled(compiled)


def test_a_listed_index_does_not_wrap_around():
    compiled, x = torchwick.compile(lambda x, n: x[[n]]), torch.arange(3)
    assert [compiled(x, n).item() for n in (1, 2)] == [1, 2]
    with pytest.raises(IndexError):
        compiled(x, 2**32)
    assert_compiled(compiled)


def test_python_arithmetic_does_not_wrap_around():
    def function(x, n):
        return x + n * n // (n - 1), x * (n * n * n % 1000), x * (n * n / 7), n * n

    compiled, x = torchwick.compile(function, fullgraph=True), torch.arange(3)
    for n in (5, 6, 2**40):
        assert_same(compiled(x, n), function(x, n))
    assert_compiled(compiled, compiles=2)


def test_a_dynamic_float_stays_a_double():
    def function(x, p):
        return x * p, x + p, x.clamp(min=p), x.masked_fill(x > 0, p), torch.full([2], p, dtype=x.dtype), x == p

    compiled, x = torchwick.compile(function, fullgraph=True), torch.tensor([0.0, 0.1, 3.0], dtype=torch.float64)
    for p in (0.3, 0.1, 1e-300, 1e300):
        assert_same(compiled(x, p), function(x, p), **EXACT)
    assert_compiled(compiled, compiles=2, native=True)


@pytest.mark.parametrize("entry", ["trace", "export"])
def test_a_program_keeps_a_large_product_of_a_size(entry):
    def function(x):
        return x + torch.tensor(x.shape[0] * 10**10)

    x = torch.ones(3)
    program = torchwick.trace(function, x) if entry == "trace" else torchwick.export(function, (x,), dynamic=True)
    assert_same(program(x), function(x))


def test_trace_refuses_a_large_int_that_it_cannot_keep():
    with pytest.raises(torchwick.Error):
        torchwick.trace(lambda x: x + torch.LongTensor([x.shape[0] * 10**10]), torch.ones(3))


@NARROW
def test_only_a_factor_on_the_right_escapes_rounding(dtype):
    def function(x, s, count):
        scaled = x * s, x / s, x // s, x * count, x / count, x.clone().mul_(s), x * 1.0009
        return *scaled, s * x, s / x, x + s, x < s, torch.mul(1.0009, x)

    x = torch.linspace(0.01, 0.9, 64).to(dtype)
    for factor in (1.0009, 65536.0):
        check_native(function, x, torch.tensor(factor), torch.tensor([70_001]), **EXACT)


@NARROW
def test_numbers_are_rounded_where_eager_rounds_them(dtype):
    def function(x):
        copies = [x.clone()]
        torch._foreach_mul_(copies, 0.999)
        return copies, x.add(x, alpha=-0.999), x.sub(x, alpha=0.999), F.threshold(x, 0.49999, 9)

    check_native(function, (torch.arange(64) / 32).to(dtype), **EXACT)


@NARROW
def test_a_mean_rounds_only_its_result(dtype):
    x = torch.tensor([[80_000.0, 0, 0, 0], [1000.3, -1000, 0, 0]])
    check_native(lambda x: (x.mean(dtype=dtype), x.mean(1, dtype=dtype), x.sum(1, dtype=dtype)), x, **EXACT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_equal_values_have_no_spread(dtype):
    def function(x):
        norms = F.layer_norm(x, x.shape[-1:], eps=1e-30), F.group_norm(x, 3, eps=1e-30), F.instance_norm(x, eps=1e-30)
        return *norms, F.batch_norm(x, None, None, training=True, eps=1e-30), x.var(-1), x.std((0, 2))

    compiled = torchwick.compile(function, fullgraph=True)
    x = torch.tensor([0.7, 3.3, 41.7], dtype=dtype)[:, None].repeat(2, 1, 777)
    assert not any(result.any() for result in compiled(x))
    assert_compiled(compiled, native=True)


def test_a_large_offset_costs_a_norm_no_more_than_in_eager():
    def function(x):
        return F.layer_norm(x, [768])

    x = torch.randn(32, 768) + 1e5
    compiled = torchwick.compile(function, fullgraph=True)
    mine, theirs = ((run(x) - function(x.double())).abs().max() for run in (compiled, function))
    assert mine <= theirs
    assert torchwick.stats(compiled).kernels == 1


def test_a_dynamic_float_meets_a_single_half():
    def function(x, number):
        return x.copysign(number), x + number

    compiled, x = torchwick.compile(function, fullgraph=True), torch.zeros((), dtype=torch.half)
    for number in (0.3, -0.7, 1.2):
        assert_same(compiled(x, number), function(x, number), **EXACT)
    assert_compiled(compiled, compiles=2, native=True)


def test_a_loss_overflows_where_eagers_does():
    x = torch.tensor([300.0, 0, 0, 0], dtype=torch.half)
    check_native(F.mse_loss, x, torch.zeros_like(x))


def test_new_makes_tensors_in_the_graph():
    def function(x):
        sized = x.new(x.shape[0], 2), x.new(x.size()), x.new(size=(2, 3)), x.data.new(4), x.new(3, device="cpu")
        return [tensor.fill_(2) for tensor in sized], x.new(), x.new([1, 2]), x.new(x.shape).zero_(), x.new(x)

    check(function, torch.ones(3, 4, dtype=torch.int16), native=True)
    compiled = torchwick.compile(function, fullgraph=True)
    for rows in (2, 3, 4):
        assert_same(compiled(torch.ones(rows, 2)), function(torch.ones(rows, 2)))
    assert_compiled(compiled, compiles=2)


def test_tensor_classes_make_tensors_in_the_graph():
    def function(x, n):
        sized = torch.Tensor(2, 3), torch.FloatTensor(x.size()), type(x)(n % 3 + 2), torch.BoolTensor(2)
        return [tensor.fill_(1) for tensor in sized], torch.LongTensor([n]), torch.Tensor([[1, 2]]), torch.Tensor(x) + 1

    compiled, x = torchwick.compile(function, fullgraph=True), torch.ones(2)
    for n in (2, 3, 2**40):
        assert_same(compiled(x, n), function(x, n))
    assert_compiled(compiled, native=True)


@pytest.mark.parametrize("computes_filter", [False, True])
def test_the_stride_of_a_single_channel_decides_a_convolutions_format(computes_filter):
    def function(x, weight):
        return torch.conv1d(x, (x * x.flip(0))[..., :3] if computes_filter else weight, stride=2, padding=1)

    compiled, weight = torchwick.compile(function, fullgraph=True), torch.randn(4, 1, 3)
    for batch in (3, 4, 5):
        x = torch.randn(batch, batch + 11, 1).movedim(-1, 1)
        assert_same(compiled(x, weight), function(x, weight))
    assert_compiled(compiled)


def test_a_group_norm_of_channels_last_data_gives_its_parameters_gradients():
    """Eager's kernel may crash on this layout, so the oracle gets a contiguous copy."""
    layer, x, grad = torch.nn.GroupNorm(2, 4), torch.randn(2, 4, 3, 3), torch.randn(2, 4, 3, 3)
    compiled, parameters = torchwick.compile(layer, fullgraph=True), list(layer.parameters())
    result = compiled(x.contiguous(memory_format=torch.channels_last))
    assert_same(torch.autograd.grad(result, parameters, grad), torch.autograd.grad(layer(x), parameters, grad))
    assert_compiled(compiled)
