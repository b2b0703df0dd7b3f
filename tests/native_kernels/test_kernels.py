"""Sizes that leave ragged tiles, panels and vectors, and sizes large enough to be shared between threads."""

import math

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_compiled, assert_same, cases, check_native

import torchwick
from torchwick.kernels import elementwise
from torchwick.kernels.generating import generate
from torchwick.kernels.ir.printer import text_of
from torchwick.llvm import calls

pytestmark = pytest.mark.usefixtures("each_vector_shape")


@pytest.mark.parametrize(
    "sizes", [(1, 33, 70), (2, 1, 2), (7, 19, 65), (131, 257, 97), (50, 2500, 150), (300, 40, 700)]
)
def test_matmul_in_every_layout(sizes):
    rows, depth, columns = sizes

    def products(x, w, v, bias):
        return F.linear(x, w, bias).relu(), torch.addmm(bias, x, v), x.t().contiguous().t() @ v

    x, w = torch.randn(rows, depth) / math.sqrt(depth), torch.randn(columns, depth)
    check_native(products, x, w, w.t().contiguous(), torch.randn(columns))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int64])
def test_batched_matmul_in_other_dtypes(dtype):
    check_native(torch.matmul, torch.randint(-3, 4, (3, 21, 10)).to(dtype), torch.randint(-3, 4, (3, 10, 35)).to(dtype))


CONVOLUTIONS = {
    "3x3": ((2, 8, 13, 11), (20, 8, 3, 3), {"padding": 1}),
    "1x1": ((1, 70, 15, 15), (37, 70, 1, 1), {}),
    "strided": ((1, 3, 61, 45), (16, 3, 7, 7), {"stride": 2, "padding": 3}),
    "strided 1x1": ((1, 24, 14, 14), (40, 24, 1, 1), {"stride": 2}),
    "deep": ((1, 300, 7, 7), (30, 300, 3, 3), {"padding": 1}),
    "dilated groups": ((2, 6, 12, 12), (9, 2, 3, 2), {"groups": 3, "dilation": 2, "padding": (2, 0)}),
    "depthwise": ((1, 12, 17, 17), (12, 1, 3, 3), {"groups": 12, "padding": 1}),
    "1-d": ((2, 5, 40), (7, 5, 4), {"stride": 3}),
    "3-d": ((1, 2, 5, 6, 7), (4, 2, 2, 3, 3), {"padding": 1}),
}


@cases(("image", "kernel", "options"), CONVOLUTIONS)
def test_convolution(image, kernel, options):
    convolve = getattr(F, f"conv{len(image) - 2}d")
    x, w = torch.randn(image), torch.randn(kernel) / math.sqrt(math.prod(kernel[1:]))
    check_native(lambda x, w, b: convolve(x, w, b, **options).relu(), x, w, torch.randn(kernel[0]))


def test_channels_last_convolution_and_pooling():
    def block(x, w):
        h = F.conv2d(x, w, padding=1)
        return F.max_pool2d(h, 3, 2, 1, return_indices=True), F.avg_pool2d(h, 2), F.adaptive_avg_pool2d(h, (3, 5))

    check_native(block, torch.randn(2, 4, 11, 9).to(memory_format=torch.channels_last), torch.randn(6, 4, 3, 3) / 6)


@pytest.mark.parametrize(("queries", "keys"), [(1, 9), (37, 37), (70, 131)])
def test_attention(queries, keys):
    def attend(q, k, v, mask):
        attention = F.scaled_dot_product_attention
        return attention(q, k, v, mask, enable_gqa=True), attention(q, k, v, is_causal=True, enable_gqa=True)

    mask = torch.rand(2, 1, queries, keys) > 0.3
    mask[0, 0, 0] = False
    check_native(attend, torch.randn(2, 4, queries, 24), *torch.randn(2, 2, 2, keys, 24), mask)


@pytest.mark.parametrize("shape", [(3, 1), (5, 17), (300, 701)])
def test_reductions_along_each_dimension(shape):
    def along(x, dim):
        return x.mean(dim), x.max(dim), x.softmax(dim), x.cumsum(dim), x.var(dim, correction=0)

    check_native(lambda x: (along(x, 0), along(x, 1)), torch.randn(shape))
    check_native(lambda x: (x.mean(), x.argmin(), (x > 0).sum()), torch.randn(shape))


def test_gathers_and_concatenation():
    def pick(table, ids):
        rows = F.embedding(ids, table)
        return torch.cat([rows, table[ids - 3, :5], rows.gather(-1, ids[..., None])], -1), table.index_select(1, ids[0])

    check_native(pick, torch.randn(30, 37), torch.randint(30, (4, 19)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(2, 67, 101), (7, 128, 1000)])
def test_products_with_few_rows(each_vector_shape, dtype, rows, depth, columns):
    x, weight, bias = (torch.randint(-2, 3, shape).to(dtype) for shape in ((rows, depth), (columns, depth), (columns,)))
    check_native(lambda x, weight, bias: torch.nn.functional.linear(-x, weight, bias).relu(), x, weight, bias)


@pytest.mark.parametrize("length", [5, 300, 2048])
def test_a_costly_row_is_computed_once(length, monkeypatch, uncached):
    def normed(x, gate):
        h = x * gate.sigmoid() * gate
        return h * h.square().mean(-1, keepdim=True).rsqrt(), x.softmax(-1)

    def exponentials():
        """For each kernel, the places that compute one. Each rounds once."""
        functions = []
        monkeypatch.setattr(calls, "generate", lambda *args: functions.append(generate(*args)) or functions[-1])
        check_native(normed, torch.randn(70, length), torch.randn(70, length))
        return [text_of(generated.function).count("rint(") for generated in functions]

    kept = exponentials()
    monkeypatch.setattr(elementwise, "with_row_kept", lambda emitter, kernel, along: kernel)
    saves = [0 < once < twice for once, twice in zip(kept, exponentials(), strict=True)]
    assert saves == [True, True] or length == 5  # the vectors may run across such short rows, and then none is kept


@pytest.mark.parametrize("heads", [2, 6])
def test_attention_for_one_query(heads):
    def attend(query, key, value, mask):
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)

    mask = torch.rand(3, 1, 1, 21) < torch.tensor([0.0, 0.5, 1.0]).view(3, 1, 1, 1)
    check_native(attend, torch.randn(3, 1, heads, 16).transpose(1, 2), *torch.randn(2, 3, 2, 21, 16), mask)


def test_a_large_sum():
    """Beside float64, since on some processors eager's own rounding is past the tolerance."""

    def totals(x):
        return x.sum(), x.t().norm(), x.mean()

    compiled, x = torchwick.compile(totals, fullgraph=True), torch.rand(512, 600)
    assert_same(compiled(x), tuple(total.float() for total in totals(x.double())))
    assert_compiled(compiled, native=True)


WITH_EDGES = {
    "padded": lambda x: F.pad(x, (1, 2, 3, 0, 0, 1), value=7).abs(),
    "cropped": lambda x: F.pad(x, (-3, 5, 2, -1)) + 1,
    "reflected": lambda x: F.pad(x, (2, 1, 1, 3), "reflect"),
    "flipped": lambda x: F.pad(x, (4, 0, 0, 2)).flip(1, 2) * 2,
    "every other": lambda x: F.pad(x, (3, 4, 5, 0))[:, ::2, 1::3] * 2,
    "shifted": lambda x: F.pad(x, (1, 1))[..., 2:] - F.pad(x, (0, 0, 1, 0))[:, :-1] + F.pad(x, (1, 1))[..., :-2],
    "along the shared loop": lambda x: F.pad(x, (0, 0, 0, 0, 9, 2)) * 2,
    "one row": lambda x: F.pad(x.flatten(), (11, 3)) * 2,
}


@pytest.mark.parametrize("name", WITH_EDGES)
def test_a_loop_is_split_at_the_edges_of_padding(name, monkeypatch, uncached):
    monkeypatch.setattr(elementwise, "_MANY_ELEMENTS", 1)
    for shape, dtype in (((3, 6, 5), torch.float64), ((21, 65, 131), torch.bfloat16), ((40, 9, 23), torch.float32)):
        check_native(WITH_EDGES[name], torch.randint(-9, 9, shape).to(dtype))


def test_the_pieces_of_a_split_loop_need_no_tests(monkeypatch, uncached):
    functions = []
    monkeypatch.setattr(calls, "generate", lambda *args: functions.append(generate(*args)) or functions[-1])
    check_native(lambda x: F.pad(x, (16, 32, 1, 1)) + 1, torch.randn(800, 512))
    assert ["select" in text_of(generated.function) for generated in functions] == [False]
