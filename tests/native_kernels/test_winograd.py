"""3 by 3 convolutions in float32 that have enough channels and pixels."""

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_compiled, assert_same, cases, check_native

import torchwick
from torchwick.kernels.gemm import winograd
from torchwick.llvm import calls

pytestmark = pytest.mark.usefixtures("uncached")

# Images, channels, height, width, and filters
SHAPES = {
    "one block": (1, 48, 12, 14, 64),
    "blocks of channels": (1, 304, 14, 14, 50),
    "several images": (5, 64, 6, 10, 96),
    "one patch in a row": (2, 48, 40, 2, 130),
    "long rows": (1, 48, 4, 210, 48),
}


@pytest.fixture(autouse=True)
def is_used(monkeypatch):
    uses, transform = [], winograd._result_transform
    monkeypatch.setattr(winograd, "_result_transform", lambda *form: uses.append(form) or transform(*form))
    calls.kernel_code.cache_clear()
    yield
    assert uses


def operands(images, channels, height, width, filters):
    """Small whole numbers, which the transforms keep exact."""
    shapes = (images, channels, height, width), (filters, channels, 3, 3), (filters,)
    return [torch.randint(-3, 4, shape).float() for shape in shapes]


def layer(x, weight, bias):
    return F.conv2d(x, weight, bias, padding=1)


@cases("shape", SHAPES)
def test_shapes(shape, each_vector_shape):
    check_native(lambda *given: layer(*given).relu(), *operands(*shape), rtol=0, atol=0)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_gradients_and_layouts(layout):
    x, weight, bias = operands(2, 48, 10, 8, 64)
    given = [each.requires_grad_() for each in (x.to(memory_format=layout), weight.to(memory_format=layout), bias)]
    compiled = torchwick.compile(lambda *given: layer(*given), fullgraph=True)
    got, want = ([y := run(*given), torch.autograd.grad(y, given, y.sign())] for run in (compiled, layer))
    assert_same(got, want, rtol=0, atol=0)
    assert_compiled(compiled, native=True)


def test_computed_operands_and_any_number_of_images():
    def network(x, weight, bias):
        hidden = F.conv2d(x[:, :, 1:-1], weight.flip(0) * 2).sign()
        return F.conv_transpose2d(hidden, weight, padding=1) + hidden

    compiled = torchwick.compile(network, fullgraph=True)
    for images in (2, 3, 9):
        given = operands(images, 48, 14, 12, 48)
        assert_same(compiled(*given), network(*given), rtol=0, atol=0)
    assert_compiled(compiled, compiles=2, native=True)


@pytest.mark.parametrize("channels", [48, 304])
def test_what_is_not_finite_is_as_in_eager(channels):
    x, weight, bias = operands(1, channels, 12, 12, 48)
    x[0, 5, 2, 3], x[0, -1, 7, 0], x[0, 0, 11, 11] = torch.inf, -torch.inf, torch.nan
    x[0, 9, 5:7, 8] = 2.0**127  # their sum overflows
    weight[:, 9] = 0
    check_native(layer, x, weight, bias, rtol=0, atol=0)


def test_the_error_is_like_that_of_the_direct_sum():
    given = torch.randn(1, 256, 14, 14), torch.randn(64, 256, 3, 3), torch.randn(64)
    exact = layer(*(each.double() for each in given))
    assert (torchwick.compile(layer)(*given) - exact).norm() < 1e-6 * exact.norm()
