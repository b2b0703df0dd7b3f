"""Element-wise math on complex tensors, as native math on their parts."""

import math

import pytest
import torch
from oracle import assert_same, cases, check_native

import torchwick

FORMULAS = {
    "a sum with a factor": lambda z, w, x: torch.add(z, w, alpha=2 - 1j) - w[0],
    "numbers": lambda z, w, x: -(z * 2 + 1j) / 3,
    "a real operand": lambda z, w, x: z * (1j * x).exp() + x,
    "conjugates": lambda z, w, x: z * w.conj() + z.conj_physical(),
    "a real result": lambda z, w, x: ((z * z + w) / w).abs(),
    "from reals": lambda z, w, x: torch.complex(x, x * 2) * torch.polar(x.abs(), x),
    "transposed": lambda z, w, x: z.T * w.T,
    "parts": lambda z, w, x: (z * w).real + (z / w).imag,
}


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
@cases("function", FORMULAS)
def test_it_is_native(function, dtype, each_vector_shape):
    z, w = torch.randn(2, 7, 37, dtype=dtype)
    check_native(function, z, w, z.real * 3, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("function", [torch.add, torch.sub, torch.div, lambda z, w: z.exp()])
def test_zeros_infinities_and_nan(function):
    parts = torch.tensor([0.0, -0.0, 1, -2, 89, -110, math.inf, -math.inf, math.nan])
    values = torch.complex(*torch.cartesian_prod(parts, parts).T)
    z, w = (side.contiguous() for side in torch.meshgrid(values, values, indexing="ij"))
    got, want = map(torch.view_as_real, (torchwick.compile(function)(z, w), function(z, w)))
    assert_same(got, want, atol=1e-5, rtol=1e-4)


def test_a_write_is_seen_by_a_later_use():
    def scale_the_real_part(z):
        product = z * z
        conjugate = product.conj()
        product.real.mul_(2)
        return product + 1, conjugate * z

    z = torch.randn(9, dtype=torch.complex64)
    assert_same(torchwick.compile(scale_the_real_part)(z), scale_the_real_part(z))
