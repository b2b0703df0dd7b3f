import math

import pytest
import torch
import torch.nn.functional as F
from oracle import cases, check_native

import torchwick

SPECIAL = torch.tensor([0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 1e-40, 3e38, -3e38, math.inf, -math.inf, math.nan])


@pytest.mark.parametrize("name", ["exp", "log", "log1p", "tanh", "erf", "sigmoid"])
def test_vector_math_is_within_a_few_ulps(name):
    magnitudes = torch.cat([torch.logspace(-30, 30, 20_001), torch.linspace(0, 87, 100_001)])
    x = torch.cat([magnitudes, -magnitudes, SPECIAL])
    function = getattr(torch, name)
    got = torchwick.compile(function, fullgraph=True)(x)
    torch.testing.assert_close(got, function(x.double()).float(), rtol=4 * 2**-23, atol=1e-37, equal_nan=True)


@pytest.mark.parametrize(
    "name",
    ["add", "sub", "mul", "div", "maximum", "minimum", "remainder", "fmod", "floor_divide", "copysign", "lt", "ne"],
)
def test_special_values_in_binary_ops(name):
    values = SPECIAL[~(SPECIAL.abs() == 3e38) & ~((SPECIAL != 0) & (SPECIAL.abs() < 1e-30))]
    check_native(getattr(torch, name), values[:, None].clone(), values)


SIGNED_ZEROS = {
    "neg": lambda x: -x,
    "times zero": lambda x: x * 0,
    "plus zero": lambda x: x + 0,
    "from zero": lambda x: 0 - x,
    "abs": torch.abs,
    "round": torch.round,
    "tanh": torch.tanh,
    "erf": torch.erf,
    "sum of one": lambda x: x[:, None].sum(1),
}


@cases("function", SIGNED_ZEROS)
def test_the_sign_of_zero(function):
    x = torch.tensor([0.0, -0.0, 0.25, -0.25])
    assert torch.equal(torchwick.compile(function, fullgraph=True)(x).signbit(), function(x).signbit())


def test_nan_and_infinity_pass_through_reductions():
    x = torch.randn(4, 37)
    x[0, 20], x[1, 3], x[2] = math.nan, math.inf, -math.inf
    check_native(lambda x: (x.amax(1), x.min(1), x.argmax(1), x.sum(1), x.softmax(1), x.logsumexp(1), x.relu()), x)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64])
def test_integers_wrap_and_divide_as_in_eager(dtype):
    info = torch.iinfo(dtype)
    a = torch.tensor([info.min + 1, info.max, 0, 7, 100, info.max - 6], dtype=dtype)
    b = torch.tensor([1, 3, -2, -7, 100]).to(dtype)[:, None]

    def arithmetic(a, b):
        return (a + b).long(), (a * b).double(), a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), -a, a.sum()

    check_native(arithmetic, a, b)


def test_promotion():
    def mixed(flags, small, halves, wide_scalar):
        return flags + 1, flags * 0.5, small + 300, small / 2, halves * wide_scalar, small + wide_scalar, small > 2.5

    small = torch.arange(4, dtype=torch.int16)
    check_native(mixed, small > 1, small, small.bfloat16(), torch.tensor(1.5, dtype=torch.float64))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_explicit_cast_rounds(dtype):
    check_native(lambda x: x.to(dtype).float() - x, torch.cat([torch.randn(99), SPECIAL]), rtol=0, atol=0)


def test_empty_and_zero_dimensional_inputs():
    check_native(
        lambda e, s: (e.sum(0), e.prod(0), e.any(), e * 2, s.sum(), s.softmax(0), e.t() @ e),
        torch.ones(0, 3),
        torch.tensor(2.0),
    )


def test_a_long_sum_stays_accurate():
    check_native(lambda x: (x.sum(), x.mean()), torch.full((3_000_000,), 0.1))


def test_a_norm_survives_a_large_mean():
    x = torch.randn(4, 256) + 1000
    got = torchwick.compile(lambda x: F.layer_norm(x, [256]), fullgraph=True)(x)
    torch.testing.assert_close(got, F.layer_norm(x.double(), [256]).float(), rtol=0, atol=1e-3)
