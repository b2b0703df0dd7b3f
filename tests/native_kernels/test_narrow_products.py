"""Products in bfloat16, int8 and int4, through every microkernel. Instructions that are absent get expanded."""

import dataclasses
import logging

import llvmlite.binding as llvm
import pytest
import torch
from oracle import assert_compiled, assert_same, cases, check_native
from torch import nn

import torchwick
from torchwick.host import target
from torchwick.kernels.gemm import microkernels, packed_tiles, tiles
from torchwick.kernels.ir import dots
from torchwick.llvm import emitting, trials
from torchwick.llvm.renderer import render
from torchwick.ops import packed
from torchwick.ops.quantized import BITS, Format
from torchwick.runtime import runners

FEATURES = {
    "avx512 bf16 vnni": target.AVX512_BF16 | target.AVX512_VNNI,
    "avx512": target.AVX512,
    "avx vnni": target.AVX_VNNI,
    "avx2": target.AVX2,
    "neon bf16 dot": target.NEON_BF16 | target.NEON_DOT,
    "neon i8mm": target.NEON_I8MM,
    "neon": target.NEON,
}
precisions = pytest.mark.parametrize("precision", BITS)
CLOSE = {"rtol": 1e-5, "atol": 1e-5}


def forget_kernels():
    for cached in (packed_tiles.packed_tile, tiles.strided_tile, trials.trusted):
        cached.cache_clear()


@pytest.fixture(params=FEATURES)
def each_microkernel(request, monkeypatch, uncached):
    features = FEATURES[request.param]
    shaped = dataclasses.replace(target.host(), features=features)
    if not features <= target.host().features:
        monkeypatch.setattr(dots.Instruction, "__call__", dots.Instruction.expanded)
    monkeypatch.setattr(runners, "host", lambda: shaped)
    monkeypatch.setattr(packed, "multiplies_bfloat16", lambda: "bf16" in request.param)
    forget_kernels()
    yield
    assert trials.trusted(shaped) == shaped
    forget_kernels()


def quantized(layer, precision):
    assert type(torchwick.quantize(layer.eval(), precision).weight) is not nn.Parameter
    return layer


@precisions
def test_every_microkernel(precision, each_microkernel):
    linear, convolution = (quantized(each, precision) for each in (nn.Linear(128, 75), nn.Conv2d(40, 20, 2, padding=1)))
    inputs = torch.randn(11, 128), torch.randn(1, 40, 2, 3)
    check_native(lambda x, image: (linear(x), convolution(image)), *inputs, **CLOSE)


def test_ordinary_bfloat16_products(each_microkernel):
    def products(a, b, c):
        return a @ b.t(), a.t() @ c, a[:, 1:] @ b.t()[1:]

    operands = [torch.randint(-3, 4, shape).bfloat16() for shape in ((20, 24), (37, 24), (20, 18))]
    check_native(products, *operands, rtol=0, atol=0)


def whole_numbers(*shape, dtype=torch.bfloat16):
    """Their sums are exact, in whatever order they are added."""
    return torch.randint(-2, 3, shape).to(dtype)


def convolve(x, weight, **settings):
    result = nn.functional.conv2d(x, weight, **settings)
    window = [[settings.get(name, usual)] * 2 for name, usual in (("stride", 1), ("padding", 0), ("dilation", 1))]
    grads = torch.ops.aten.convolution_backward(result.sign(), x, weight, None, *window, False, [0, 0], 1, [1, 1, 0])
    return result, *grads[:2]


def test_bfloat16_convolution_and_gemv(each_microkernel):
    def products(x, weight, rows, matrix):
        return nn.functional.conv2d(x, weight, padding=1), rows @ matrix.t()

    shapes = (1, 3, 5, 7), (9, 3, 3, 3), (3, 70), (21, 70)
    check_native(products, *(whole_numbers(*shape) for shape in shapes), rtol=0, atol=0)


CONVOLUTIONS = {
    "a remainder": ((1, 32, 7, 7), (20, 32, 3, 3), {"padding": 1}),
    "an odd K": ((2, 3, 21, 19), (17, 3, 3, 3), {"stride": 2}),
    "blocks of K": ((1, 261, 9, 20), (70, 261, 3, 3), {"dilation": 2}),
    "many pixels": ((3, 8, 30, 31), (40, 8, 1, 1), {}),
}


@cases("case", CONVOLUTIONS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_16_bit_convolutions(case, dtype, layout):
    x, weight = (whole_numbers(*shape, dtype=dtype).to(memory_format=layout) for shape in case[:2])
    compiled = torchwick.compile(lambda x, weight: convolve(x, weight, **case[2]), fullgraph=True)
    for got, want in zip(compiled(x, weight), convolve(x.float(), weight.float(), **case[2])):
        assert got.equal(want.to(dtype))
    assert_compiled(compiled, native=True)


def test_an_odd_k_reads_nothing_past_its_end():
    """Whatever follows is NaN."""

    def products(a, b):
        return a @ b, a @ b.t().contiguous().t(), b.t() @ a.t(), a[:2] @ b

    compiled = torchwick.compile(products, fullgraph=True, dynamic=True)
    for M, K, N in ((20, 7, 33), (18, 64, 5), (40, 4099, 17), (14, 3, 70)):
        a, b = (torch.full((rows + 2, columns + 3), torch.nan).bfloat16() for rows, columns in ((M, K), (K, N)))
        a, b = a[:M, :K].copy_(whole_numbers(M, K)), b[:K, :N].copy_(whole_numbers(K, N))
        want = [each.bfloat16() for each in products(a.float(), b.float())]
        for run in (compiled, torchwick.compile(lambda a, b: products(a, b), dynamic=False)):
            assert all(map(torch.equal, run(a, b), want))
    assert_compiled(compiled, native=True)


ATTENTIONS = {"odd": (37, 41, 15, False), "causal": (131, 131, 32, True), "more keys": (33, 70, 8, True)}


@cases("case", ATTENTIONS)
def test_bfloat16_attention_is_as_accurate_as_eager(case):
    queries, keys, features, is_causal = case

    def attend(*operands):
        return nn.functional.scaled_dot_product_attention(*operands, is_causal=is_causal, enable_gqa=True)

    operands = [torch.randn(2, *shape, features).bfloat16() for shape in ((4, queries), (2, keys), (2, keys))]
    exact, compiled = attend(*(each.float() for each in operands)), torchwick.compile(attend, fullgraph=True)
    assert (compiled(*operands) - exact).norm() <= 1.02 * (attend(*operands) - exact).norm()
    assert_compiled(compiled, native=True)


LAYERS = {
    "one row": (lambda: nn.Linear(576, 1536, bias=False), (1, 576)),
    "one column": (lambda: nn.Linear(64, 1), (2, 3, 64)),
    "a vector": (lambda: nn.Linear(33, 17), (33,)),
    "many rows": (lambda: nn.Linear(96, 40), (700, 96)),
    "a long K": (lambda: nn.Linear(9000, 48), (70, 9000)),
    "1-d": (lambda: nn.Conv1d(40, 20, 3, dilation=2), (2, 40, 19)),
    "strided": (lambda: nn.Conv2d(32, 48, (3, 2), stride=2, padding=(1, 0)), (2, 32, 9, 12)),
    "same padding": (lambda: nn.Conv2d(64, 130, 3, padding="same"), (64, 20, 20)),
    "3-d": (lambda: nn.Conv3d(20, 8, 2, padding=1), (1, 20, 3, 4, 5)),
}


@precisions
@cases("case", LAYERS)
def test_shapes(precision, case):
    layer = quantized(case[0](), precision).requires_grad_(False)
    check_native(lambda x: layer(x).relu(), torch.randn(case[1]), **CLOSE)


@precisions
def test_layouts_and_dtypes(precision):
    linear, convolution = quantized(nn.Linear(64, 24), precision), quantized(nn.Conv2d(32, 16, 3), precision)
    narrow = quantized(nn.Linear(64, 24).bfloat16(), precision)

    def layers(x, image):
        return linear(x.t()).t().contiguous(), linear(x.t()[::2]), convolution(image)

    check_native(layers, torch.randn(64, 21), torch.randn(2, 32, 6, 7).to(memory_format=torch.channels_last), **CLOSE)
    check_native(narrow, torch.randn(5, 64).bfloat16())


@precisions
def test_a_residual_that_is_also_multiplied(precision):
    first, second = (quantized(nn.Conv2d(32, 32, 1, bias=False), precision) for _ in range(2))
    for layer in (first, second):
        layer.weight.copy_(torch.eye(32)[:, :, None, None].roll(1, 0))

    def block(x):
        hidden = first(x) + 1 / 3
        return second(hidden) + hidden

    check_native(block, torch.randint(2, (2, 32, 5, 9)).float(), **CLOSE)


@precisions
def test_dynamic_sizes(precision):
    linear, convolution = quantized(nn.Linear(64, 40), precision), quantized(nn.Conv2d(32, 16, 3, 2, 1), precision)

    def layers(x, image):
        return linear(x), convolution(image)

    compiled = torchwick.compile(layers, fullgraph=True, dynamic=True)
    with torch.no_grad():
        for rows, height, width in ((6, 9, 8), (2, 5, 7), (3, 12, 30), (301, 40, 6)):
            inputs = torch.randn(rows, 64), torch.randn(1, 32, height, width)
            assert_same(compiled(*inputs), layers(*inputs), **CLOSE)
    assert_compiled(compiled, compiles=1, native=True)


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_the_largest_sums_do_not_wrap_around(precision):
    layer = nn.Linear(128, 32, bias=False)
    signs = torch.cat([torch.ones(8, 128), -torch.ones(8, 128), torch.randn(16, 128).sign()])
    layer.weight.data = signs * (torch.arange(128) % 32 > 0)
    check_native(quantized(layer, precision), torch.cat([signs, signs.relu()]), rtol=1e-5, atol=1e-4)


@precisions
def test_what_is_not_finite_stays_so(precision):
    layer, x = quantized(nn.Linear(128, 20), precision), torch.randn(8, 128)
    x[:4, 70] = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf])
    x[4], x[5], x[6] = 0, 1e-42, x[6] * 1e36
    with torch.no_grad():
        for result in (layer(x), torchwick.compile(layer, fullgraph=True)(x)):
            assert not result[:4].isfinite().any() and result[4:].isfinite().all()
            assert result[4].equal(layer.bias)


REAL_TARGETS = {
    "vdpbf16ps": ("avx512", "+avx512bf16", target.AVX512_BF16, 16),
    "vpdpbusd": ("avx512", "+avx512vnni", target.AVX512_VNNI, 8),
    "{vex}\tvpdpbusd": ("avx2", "+avxvnni", target.AVX_VNNI, 4),
    "vpmaddubsw": ("avx2", "", target.AVX2, 8),
    "bfdot": ("neon", "+neon,+bf16", target.NEON_BF16, 16),
    "smmla": ("neon", "+neon,+dotprod,+i8mm", target.NEON_I8MM, 8),
    "sdot": ("neon", "+neon,+dotprod", target.NEON_DOT, 8),
}


@pytest.mark.parametrize("instruction", REAL_TARGETS)
def test_compiling_for_the_real_target(instruction):
    baseline, enabled, features, bits = REAL_TARGETS[instruction]
    real = dataclasses.replace(target.BASELINES[baseline], llvm_features=enabled, features=features)
    tile = tiles.largest_tile(microkernels.packed_microkernel(real, bits, torch.bfloat16))
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    function = render(packed_tiles.packed_tile(tile, Format(bits, 2 if bits == 16 else 32), False, real.registers))
    assert emitting.assembly([function], emitting.target_machine(real)).count(instruction) >= tile.rows * tile.vectors


def test_a_microkernel_that_gives_wrong_sums_gives_way(monkeypatch, caplog, uncached):
    right = microkernels.packed_microkernel(target.host(), 8, torch.int32)
    wrong = right._replace(features=frozenset(["faulty"]), multiply_add=lambda *step: right.multiply_add(*step) + 1)
    rows = [wrong, *microkernels.MICROKERNELS]
    for module in (microkernels, trials):
        monkeypatch.setattr(module, "MICROKERNELS", rows)
    faulty = dataclasses.replace(target.host(), features=target.host().features | wrong.features)
    monkeypatch.setattr(runners, "host", lambda: faulty)
    with caplog.at_level(logging.WARNING, "torchwick"):
        check_native(quantized(nn.Linear(64, 16), "int8"), torch.randn(3, 64), **CLOSE)
    assert "faulty give wrong sums" in caplog.text
