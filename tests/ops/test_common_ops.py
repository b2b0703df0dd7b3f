"""Resizing, sampling, scattering, sorting and their kin: natively, with gradients, and for any size."""

import functools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_compiled, assert_same, cases, check, check_native

import torchwick

CLOSE = {"atol": 5e-5, "rtol": 1e-4}
WINDOW = torch.hann_window(12)


def with_gradient(function, x):
    result = function(x := x.detach().requires_grad_())
    weights = torch.arange(result.numel()).cos().view(result.shape)
    return result, torch.autograd.grad(result, x, weights)[0].contiguous()


def grid_of(x):
    return x[:, :2, 1:, :-2].permute(0, 2, 3, 1)


def places_in(x):
    return (x.detach().abs() * 3).long().clamp(max=2)


OF_ANY_SIZE = {
    "nearest": lambda x: F.interpolate(x, scale_factor=2.0),
    "bilinear": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "bilinear, by a fraction": lambda x: F.interpolate(x, scale_factor=0.7, mode="bilinear"),
    "bilinear, of one pixel": lambda x: F.interpolate(x.mean((2, 3), True), x.shape[-2:], mode="bilinear"),
    "bicubic": lambda x: F.interpolate(x, (31, 5), mode="bicubic", align_corners=True),
    "bicubic, to a few pixels": lambda x: F.interpolate(x, (2, 1), mode="bicubic"),
    "nearest, to a few pixels": lambda x: F.interpolate(x, (3, 2)),
    "channels last": lambda x: F.interpolate(x.contiguous(memory_format=torch.channels_last), (7, 40), mode="bilinear"),
    "antialiased": lambda x: F.interpolate(x, (5, 40), mode="bilinear", antialias=True),
    "antialiased bicubic": lambda x: F.interpolate(x, (40, 4), mode="bicubic", antialias=True),
    "trilinear": lambda x: F.interpolate(x[None], scale_factor=2, mode="trilinear"),
    "grid_sample": lambda x: F.grid_sample(x, grid_of(x), align_corners=False),
    "grid_sample, to the border": lambda x: F.grid_sample(x, grid_of(x), padding_mode="border", align_corners=True),
    "grid_sample, nearest": lambda x: F.grid_sample(x, grid_of(x), "nearest", align_corners=False),
    "nearest, by a fraction": lambda x: F.interpolate(x, (47, 5)),
    "reflection": lambda x: F.pad(x, (2, 3, 0, 4), "reflect"),
    "replication": lambda x: F.pad(x[None], (1, 0, 2, 2, 5, 1), "replicate"),
    "flip": lambda x: x.flip(1, 3).cumsum(2),
    "cdist": lambda x: torch.cdist(x[0], x[1], 1),
    "max_pool1d": lambda x: F.max_pool1d(x[0], 3, 2),
    "diff": lambda x: x.diff(dim=2),
    "scatter_reduce": lambda x: x.scatter_reduce(1, places_in(x), x * 2, "amax", include_self=False),
    "scatter_reduce, a mean": lambda x: x.scatter_reduce(1, places_in(x), x * 2, "mean"),
}


@cases("function", OF_ANY_SIZE)
def test_natively_and_for_any_size(function):
    compiled = torchwick.compile(function, fullgraph=True)
    for plane in ((11, 13), (14, 18), (20, 22)):
        x = torch.randn(2, 3, *plane)
        assert_same(with_gradient(compiled, x), with_gradient(function, x), **CLOSE)
    assert_compiled(compiled, compiles=2, native=True)


def test_a_spectrogram_of_any_length():
    def power(x):
        return torch.stft(x, 16, 4, 12, WINDOW, return_complex=True).abs()

    compiled = torchwick.compile(power, fullgraph=True)
    for length in (100, 131, 64):
        assert_same(compiled(x := torch.randn(2, length)), power(x), **CLOSE)
    assert_compiled(compiled, compiles=2)
    assert torchwick.stats(compiled).fallbacks == ("aten._fft_r2c.default",)


def test_complex_rotation_of_any_length():
    def rotated(x, angles):
        turned = torch.view_as_complex(x.unflatten(-1, (-1, 2))) * torch.polar(torch.ones_like(angles), angles)
        return torch.view_as_real(turned).flatten(-2), turned.angle(), turned

    compiled = torchwick.compile(rotated, fullgraph=True)
    for length in (5, 7, 9):
        operands = torch.randn(length, 3, 8).transpose(0, 1), torch.randn(length, 4)
        assert_same(compiled(*operands), rotated(*operands))
    assert_compiled(compiled, compiles=2, native=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32, torch.uint8, torch.bool], ids=str)
@pytest.mark.parametrize(("dim", "descending"), [(-1, False), (0, True)])
def test_long_sorts_keep_eagers_order(dtype, dim, descending):
    x = (torch.randn(40, 50) * 3).round()
    if dtype.is_floating_point:
        x[3, :6] = x[:6, 3] = torch.tensor([math.nan, -0.0, math.inf, -math.nan, 0.0, -math.inf])
    stats = check(lambda x: tuple(x.sort(dim=dim, descending=descending, stable=True)), x.to(dtype))
    assert stats.fallbacks == ("numpy.sort",)


@pytest.mark.parametrize("shape", [(20, 100), (2000,)])
def test_an_unstable_sort_orders_ties_as_eager_does(shape):
    x = torch.randn(shape)
    x[3:9].round_()
    assert check(lambda x: tuple(x.sort(descending=True)), x).fallbacks == ("numpy.sort",)


@pytest.mark.parametrize("options", [{"mode": "sum"}, {"mode": "mean"}, {"mode": "sum", "include_last_offset": True}])
def test_bags_of_embeddings(options):
    def bags(offsets, table):
        factors = table[:6, 0] if options["mode"] == "sum" else None
        return F.embedding_bag(torch.tensor([4, 4, 0, 7, 1, 2]), table, offsets, per_sample_weights=factors, **options)

    compiled, table = torchwick.compile(bags, fullgraph=True), torch.randn(8, 5)
    for offsets in ([0, 2, 2, 6], [0, 0, 5, 6]):
        got, want = (functools.partial(function, torch.tensor(offsets)) for function in (compiled, bags))
        assert_same(with_gradient(got, table), with_gradient(want, table))
    assert_compiled(compiled, compiles=1, native=True)
    with pytest.raises(RuntimeError):
        compiled(torch.tensor([1, 2, 2, 6]), table.requires_grad_())


@pytest.mark.parametrize("settings", [(1, 6, 6), (2, 7, 6), (3, 4, 2), (1, (1, 9), (1, 4))])
def test_a_convolution_whose_outer_taps_meet_only_padding(settings):
    check_native(
        lambda x, w: F.conv2d(x, w, None, *settings), torch.randn(2, 3, 4, 5), torch.randn(4, 3, 3, 3), **CLOSE
    )


@pytest.mark.parametrize("columns", [2, 3, 4])
def test_columns_of_points(columns, each_vector_shape):
    check_native(lambda x: torch.stack([part.sin() * x[:, 0] for part in x.unbind(1)], 1), torch.randn(70, columns))


def test_a_number_is_assigned_through_a_mask():
    def assign(x):
        y = x.mT * 2
        y[y < -1] = 0
        y[y[:, 0, 0] > 0] = 1.5
        x[:, x[0] > 0] = -1
        return y

    check_native(assign, torch.randn(6, 4, 5))


def test_a_size_that_a_custom_op_takes_from_data():
    @torch.library.custom_op("common_ops::positives", mutates_args=())
    def positives(x: torch.Tensor) -> torch.Tensor:
        return x[x > 0]

    positives.register_fake(lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()))
    compiled = torchwick.compile(lambda x: positives(x.sin()) * 2, fullgraph=True)
    for x in (*torch.randn(3, 50), -torch.ones(50)):
        assert_same(compiled(x), positives(x.sin()) * 2)
    assert_compiled(compiled, compiles=2)


def random_crop(x):
    side = round(torch.empty(1).uniform_(10, 30).item())
    return F.interpolate(x[..., :side, :side], (16, 16), mode="bilinear", antialias=True)


def python_random(x):
    start = random.randrange(2, 9)
    return x[..., start : start + 20] * random.uniform(1, 2) + random.randint(1, 1000)


@functools.lru_cache
def halved(shape):
    return [*shape[:-1], 2, shape[-1] // 2]


IN_ONE_GRAPH = {
    "a crop of a random size": random_crop,
    "Python's random numbers": python_random,
    "a distribution": lambda x: torch.distributions.Categorical(logits=x).log_prob(x.argmax(-1)),
    "tolist of a constant": lambda x: x.sum(torch.arange(2, x.ndim).tolist()),
    "cached arithmetic on a shape": lambda x: x.reshape(halved(x.shape)) + 1,
}


@cases("function", IN_ONE_GRAPH)
def test_one_graph_serves_every_call(function):
    compiled = torchwick.compile(function, fullgraph=True, dynamic=True)
    for seed in range(8):
        x, seen = torch.randn(2, 3, 32, 32 + 2 * seed), []
        for each in (compiled, function):
            torch.manual_seed(seed)
            random.seed(seed)
            seen.append((each(x), random.getstate()))
        assert_same(*seen, **CLOSE)
    assert_compiled(compiled, compiles=1)


def test_a_decision_from_pythons_random_stream_draws_once():
    def sometimes(x):
        return x.flip(0) if random.random() < 0.5 else x * random.choice([2, 3])

    compiled, x, seen = torchwick.compile(sometimes, fullgraph=True), torch.arange(3.0), []
    for each in (compiled, sometimes):
        random.seed(1)
        seen.append([each(x) for _ in range(30)])
    assert_same(*seen)
    assert_compiled(compiled, compiles=3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
@pytest.mark.parametrize("count", [2, 3, 4])
def test_coordinates_are_stacked_in_one_kernel(count, dtype, each_vector_shape):
    parts = torch.randint(3, (count, 5, 37)).to(dtype).unbind()
    assert check_native(lambda *parts: torch.stack([part * parts[0] for part in parts], -1), *parts).kernels <= 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
def test_running_sums_along_a_row(dtype, each_vector_shape):
    check_native(lambda x: x.cumsum(-1), torch.randint(-2, 3, (3, 101)).to(dtype))


def test_circular_padding_copies_nothing_twice():
    assert check_native(lambda x: F.pad(x, (1, 2, 2, 1), "circular"), torch.randn(2, 3, 9, 8)).kernels <= 6
