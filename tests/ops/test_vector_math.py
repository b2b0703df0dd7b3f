"""The math functions over their whole range, against arithmetic with many more digits."""

import itertools
import math

import pytest
import torch
from mpmath import mp
from oracle import assert_compiled, check_native

import torchwick

SPECIAL = [0.0, -0.0, 1, -1, 2, -2, 3, 0.5, -0.5, 1e-45, 3e38, math.inf, -math.inf, math.nan]
# The largest error, in units in the last place.
UNARY = dict.fromkeys(["exp", "exp2", "log", "log2", "log10"], 1)
UNARY |= dict.fromkeys(["expm1", "log1p", "sin", "cos", "acos", "atan", "cosh", "asinh", "lgamma"], 2)
UNARY |= dict.fromkeys(["tan", "asin", "sinh", "acosh", "atanh"], 3) | dict.fromkeys(["tanh", "erf", "erfc"], 6)
BINARY = {"pow": 1, "atan2": 2, "hypot": 2}
EXACT = {
    "exp2": lambda x: 2**x,
    "log2": lambda x: mp.log(x, 2),
    "lgamma": lambda x: mp.loggamma(x).real,
    "pow": mp.power,
}
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def samples(dtype, count=100):
    integer = torch.int32 if dtype == torch.float32 else torch.int64
    anywhere = torch.randint(torch.iinfo(integer).min, torch.iinfo(integer).max, (count,), dtype=integer).view(dtype)
    near_zeros_of_sine = (torch.randint(300_000, (count,)).double() * (math.pi / 2)).to(dtype)
    normal = [torch.randn(count, dtype=dtype) * scale for scale in (1, 5, 50, 400)]
    return torch.cat([anywhere, near_zeros_of_sine, 1 + normal[0] / 1000, *normal])


@dtypes
@pytest.mark.parametrize("name", UNARY | BINARY)
def test_accuracy_and_special_values(name, dtype):
    function = getattr(torch, name)
    arity = 1 + (name in BINARY)
    special = torch.tensor(list(itertools.product(SPECIAL, repeat=arity)), dtype=dtype).T
    operands = [samples(dtype), samples(dtype).flip(0) / 16][:arity]
    operands = [torch.cat(parts) for parts in zip(operands, special)]
    compiled = torchwick.compile(function, fullgraph=True)
    got = compiled(*operands)
    assert_compiled(compiled, native=(name, dtype) != ("lgamma", torch.float64))

    rounded = function(*(operand.double() for operand in operands)).to(dtype)
    is_plain = rounded.isfinite() & (rounded != 0) & torch.stack(operands).isfinite().all(0)
    is_plain &= (rounded.abs() != 1) & (rounded != 2)  # where mpmath would take long over a huge argument
    torch.testing.assert_close(got[~is_plain], rounded[~is_plain], equal_nan=True)
    assert got[rounded == 0].signbit().equal(rounded[rounded == 0].signbit())
    units = rounded.abs().nextafter(torch.tensor(math.inf, dtype=dtype)) - rounded.abs()
    with mp.workprec(120):
        for found, unit, *given in zip(*(part[is_plain].tolist() for part in (got, units, *operands))):
            exact = (EXACT.get(name) or getattr(mp, name))(*map(mp.mpf, given))
            if 0 not in given:  # mpmath's has no sign
                assert abs(found - exact) <= (UNARY | BINARY)[name] * unit, given


@dtypes
def test_whole_powers_and_their_logarithms_are_exact(dtype):
    bases, exponents = torch.arange(-12, 13, dtype=dtype)[:, None], torch.arange(7, dtype=dtype)
    assert torchwick.compile(torch.pow, fullgraph=True)(bases, exponents).equal(bases.long() ** exponents.long())
    for base, logarithm in ((2, torch.log2), (10, torch.log10)):
        powers = (base ** torch.arange(11)).to(dtype)
        assert torchwick.compile(logarithm, fullgraph=True)(powers).equal(torch.arange(11))


@dtypes
def test_fmod_is_exact(dtype):
    a, b = samples(dtype), samples(dtype).flip(0)
    a, b = a[(usable := a.isfinite() & (b != 0) & ~b.isnan())], b[usable]
    assert torchwick.compile(torch.fmod, fullgraph=True)(a, b).tolist() == list(map(math.fmod, a.tolist(), b.tolist()))


@dtypes
def test_nextafter(dtype):
    values = torch.tensor(SPECIAL, dtype=dtype)
    check_native(torch.nextafter, values[:, None].clone(), values, rtol=0, atol=0)
