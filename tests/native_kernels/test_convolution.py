"""The gradients of convolution and pooling, transposed convolution, and products that are cut into blocks."""

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_compiled, assert_same, cases, check_native

import torchwick
from torchwick.ops.table import DECOMPOSITIONS, INTERNAL

aten = torch.ops.aten

# The image, the weight, and then stride, padding, dilation and groups.
LAYERS = {
    "3x3": ((3, 8, 13, 11), (20, 8, 3, 3), 1, 1, 1, 1),
    "small maps": ((5, 90, 4, 4), (21, 90, 3, 3), 1, 1, 1, 1),
    "stem": ((2, 3, 33, 48), (16, 3, 7, 7), 2, 3, 1, 1),
    "strided 1x1": ((2, 24, 8, 7), (40, 24, 1, 1), 2, 0, 1, 1),
    "wide padding": ((2, 4, 6, 5), (5, 4, 2, 2), 1, 3, 1, 1),
    "dilated groups": ((2, 6, 12, 13), (9, 2, 3, 2), 2, 1, 2, 3),
    "depthwise": ((2, 6, 9, 17), (6, 1, 3, 3), 1, 1, 1, 6),
    "strided depthwise": ((2, 6, 9, 17), (6, 1, 3, 3), 2, 1, 1, 6),
    "1-d": ((2, 5, 41), (7, 5, 4), 3, 2, 1, 1),
    "3-d": ((2, 2, 5, 6, 7), (4, 2, 2, 3, 3), 2, 1, 1, 1),
}


def whole_numbers(*shape, dtype=torch.float32):
    """Sums of these are exact in any order."""
    return torch.randint(-3, 4, shape).to(dtype)


def with_gradients(stride, padding, dilation, groups, rank, transposed=False, wanted=(True, True, True)):
    extra = [stride - 1 if transposed else 0] * rank
    settings = [stride] * rank, [padding] * rank, [dilation] * rank, transposed, extra, groups

    def run(x, w, bias):
        y = torch.convolution(x, w, bias, *settings)
        gradients = aten.convolution_backward(y.clamp(-2, 2), x, w, bias.shape, *settings, list(wanted))
        return y, [gradient for gradient, is_wanted in zip(gradients, wanted) if is_wanted]

    return run


@cases("layer", LAYERS)
def test_convolution_gradients(layer, each_vector_shape):
    image, kernel, *settings = layer
    run = with_gradients(*settings, rank=len(image) - 2)
    check_native(run, whole_numbers(*image), whole_numbers(*kernel), whole_numbers(kernel[0]))


@cases("layer", {name: LAYERS[name] for name in ("3x3", "stem", "dilated groups", "1-d")})
def test_transposed_convolution_and_its_gradients(layer):
    (images, channels, *plane), kernel, *settings = layer
    run = with_gradients(*settings, rank=len(plane), transposed=True)
    check_native(run, whole_numbers(images, kernel[0], *plane), whole_numbers(*kernel), whole_numbers(channels))


@pytest.mark.parametrize(("stride", "dtype"), [(1, torch.float32), (2, torch.float64), (2, torch.bfloat16)])
def test_channels_last_and_other_dtypes(stride, dtype):
    x = whole_numbers(2, 4, 7, 6, dtype=dtype).to(memory_format=torch.channels_last)
    run = with_gradients(stride, 1, 1, 1, rank=2)
    check_native(run, x, whole_numbers(5, 4, 3, 3, dtype=dtype), whole_numbers(5, dtype=dtype))


@pytest.mark.parametrize("stride", [1, 2])
def test_a_depthwise_layer_with_channels_last_runs_on_vectors(stride, monkeypatch, tmp_path):
    x = whole_numbers(2, 32, 7, 6).to(memory_format=torch.channels_last)
    weight, bias = whole_numbers(32, 1, 5, 5), whole_numbers(32)
    check_native(with_gradients(stride, 2, 1, 32, rank=2), x, weight, bias)
    monkeypatch.setenv("TORCHWICK_DUMP", str(tmp_path))
    check_native(lambda x, weight: F.conv2d(x, weight, None, stride, 2, groups=32), x, weight)
    sums = [line for line in next(tmp_path.glob("*/*-loops.*")).read_text().splitlines() if "fma" in line]
    assert sums and all("f32x" in line for line in sums)


def test_only_the_wanted_gradients_are_computed():
    arguments = whole_numbers(2, 4, 7, 6), whole_numbers(5, 4, 1, 1), whole_numbers(5)
    masks = (True, True, True), (False, True, False)
    every, one = (check_native(with_gradients(1, 0, 1, 1, rank=2, wanted=mask), *arguments) for mask in masks)
    assert one.kernels == every.kernels - 2


def pooling_gradients(size, stride, padding, dilation, ceil_mode):
    def run(x):
        window = [size, size], [stride, stride], [padding, padding]
        best, indices = aten.max_pool2d_with_indices(x, *window, [dilation, dilation], ceil_mode)
        mean, bins = aten.avg_pool2d(x, *window, ceil_mode, ceil_mode), F.adaptive_avg_pool2d(x, (size, 7 * stride))
        return (
            aten.max_pool2d_with_indices_backward(best, x, *window, [dilation, dilation], ceil_mode, indices),
            aten.avg_pool2d_backward(mean, x, *window, ceil_mode, ceil_mode, None),
            aten._adaptive_avg_pool2d_backward(bins, x),
        )

    return run


@pytest.mark.parametrize("window", [(3, 2, 1, 1, False), (2, 2, 0, 1, True), (3, 1, 0, 2, False), (2, 3, 0, 2, True)])
def test_pooling_gradients(window, each_vector_shape):
    check_native(pooling_gradients(*window), torch.randn(2, 3, 9, 19))


@torch.no_grad()
@pytest.mark.parametrize("stride", [1, 2])
def test_symbolic_sizes(stride):
    convolve, pool = with_gradients(stride, 1, 1, 1, rank=2), pooling_gradients(3, 2, 1, 1, False)
    w, bias = whole_numbers(10, 4, 3, 3), whole_numbers(10)

    def run(x):
        return convolve(x, w, bias), pool(x)[:2]

    compiled = torchwick.compile(run, fullgraph=True, dynamic=True)
    for images, *plane in [(2, 12, 14), (5, 16, 16), (3, 33, 21)]:
        x = whole_numbers(images, 4, *plane)
        assert_same(compiled(x), run(x))
    assert_compiled(compiled, compiles=1, native=True)


@pytest.mark.parametrize(
    ("images", "side", "window", "stride"),
    [(1, 7, 3, 1), (1, 14, 1, 1), (2, 5, 3, 1), (1, 21, 3, 2), (1, 3, 1, 1), (1, 1, 1, 1)],
)
def test_small_images_with_pixels_left_over(images, side, window, stride, each_vector_shape):
    x, weight = whole_numbers(images, 256, side, side), whole_numbers(67, 256, window, window)
    check_native(lambda x, weight: F.conv2d(x, weight, None, stride, window // 2).relu(), x, weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("tokens", [65, 66, 133])
def test_linear_layers_with_tokens_left_over(tokens, dtype, each_vector_shape):
    x, first, second = (whole_numbers(*shape, dtype=dtype) for shape in ((tokens, 128), (256, 128), (203, 256)))
    check_native(lambda x, first, second: F.linear(F.linear(x, first).clamp(-3, 3), second), x, first, second)


@pytest.mark.parametrize("sizes", [(1100, 37, 150), (70, 2100, 131), (600, 900, 20)])
def test_products_of_a_backward_pass(sizes, each_vector_shape):
    rows, depth, columns = sizes

    def products(a, b, at, bt):
        return a @ b, at.t() @ b, at.t() @ bt.t(), (a @ bt.t()).relu()

    a, b = whole_numbers(rows, depth), whole_numbers(depth, columns)
    check_native(products, a, b, a.t().contiguous(), b.t().contiguous())


def test_max_pooling_picks_the_same_positions_among_ties_and_nans():
    x = whole_numbers(2, 3, 9, 19)
    x[x == 3], x[x < 0] = torch.nan, -torch.inf
    check_native(lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True), x)


@pytest.mark.parametrize("transposed", [False, True])
def test_the_primitives_also_run_on_pytorchs_kernels(transposed):
    convolve = with_gradients(2, 1, 1, 2, rank=2, transposed=transposed)
    pool = pooling_gradients(3, 2, 1, 1, True)
    arguments = whole_numbers(2, 4, 7, 9), whole_numbers(4, 2, 3, 3), whole_numbers(4)

    def run(x, w, bias):
        return convolve(x, w, bias), pool(x)

    graph = torchwick.make_graph(run, decompositions={op: DECOMPOSITIONS[op] for op in INTERNAL})(*arguments)
    assert {"torchwick.interleave", "torchwick.route"} <= set(graph.ops())
    assert_same(graph(*arguments), run(*arguments))


THIN_LAYERS = {
    "7x7 depthwise": ((1, 9, 23, 29), (9, 1, 7, 7), 1, 3, 1, 9),
    "strided depthwise": ((2, 20, 37, 40), (20, 1, 3, 3), 2, 1, 1, 20),
    "dilated depthwise": ((2, 12, 19, 19), (12, 1, 5, 5), 1, 4, 2, 12),
    "too large to pad": ((1, 9, 250, 250), (9, 1, 3, 3), 2, 1, 1, 9),
    "three channels": ((2, 5, 13, 21), (3, 5, 3, 3), 1, 1, 1, 1),
    "small groups": ((2, 8, 11, 35), (8, 2, 3, 3), 1, 1, 1, 4),
}


@pytest.mark.parametrize("format", [torch.contiguous_format, torch.channels_last])
@cases("layer", THIN_LAYERS)
def test_thin_convolutions(layer, format):
    image, kernel, *settings = layer
    x = whole_numbers(*image).contiguous(memory_format=format)
    check_native(with_gradients(*settings, rank=2), x, whole_numbers(*kernel), whole_numbers(kernel[0]))


def test_a_thin_convolution_of_any_size(each_vector_shape):
    weight = whole_numbers(24, 1, 3, 3)
    compiled = torchwick.compile(lambda x: F.conv2d(x, weight, padding=1, groups=24), dynamic=True)
    for plane in ((9, 40), (2, 3), (3, 17), (70, 66)):
        x = whole_numbers(2, 24, *plane)
        assert_same(compiled(x), F.conv2d(x, weight, padding=1, groups=24))
    assert_compiled(compiled, native=True)
