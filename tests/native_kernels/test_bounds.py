"""No kernel touches memory outside its buffers: each is put against a page that cannot be read."""

import ctypes
import mmap
import sys

import pytest
import torch
from hypothesis import given, settings, strategies
from native_kernels.families import FAMILIES
from oracle import assert_compiled, cases
from torch.nn import functional

import torchwick
from torchwick.llvm import allocating, workspace

PAGE = mmap.PAGESIZE


def forbid(address):
    page = ctypes.c_void_p(address), ctypes.c_size_t(PAGE)
    if sys.platform == "win32":
        assert ctypes.windll.kernel32.VirtualProtect(*page, 1, ctypes.byref(ctypes.c_ulong()))
    else:
        assert ctypes.CDLL(None).mprotect(*page, 0) == 0


def fenced_bytes(count, at_end):
    room = -(-count // PAGE) * PAGE
    memory = torch.frombuffer(mmap.mmap(-1, room + 2 * PAGE), dtype=torch.uint8)
    for fence in (0, PAGE + room):
        forbid(memory.data_ptr() + fence)
    return memory[PAGE + (room - count if at_end else 0) :][:count]


def fenced(shape, strides, dtype, at_end):
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
    return fenced_bytes(span * dtype.itemsize, at_end).view(dtype).as_strided(shape, strides)


def laid_out(shape, layout):
    if layout == "reversed":
        return torch.empty(shape[::-1]).stride()[::-1]
    return torch.empty([size * 2 + 1 for size in shape] if layout == "gaps" else shape).stride()


sizes = strategies.sampled_from([1, 2, 3, 7, 9, 17, 31, 50])
layouts = strategies.sampled_from(["contiguous", "reversed", "gaps"])


@cases("family", FAMILIES)
@settings(max_examples=4)
@given(strategies.tuples(sizes, sizes, sizes, strategies.integers(1, 3)), layouts, strategies.booleans())
def test_kernels_stay_inside_their_buffers(family, extents, layout, at_end):
    function, shapes = family
    check_fenced(function, shapes(*extents), layout, at_end)


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("stride", [1, 2])
def test_leftover_columns_and_broken_runs_stay_inside_their_buffers(stride, at_end):
    def layers(image, kernel, tokens, weight):
        return functional.conv2d(image, kernel, stride=stride), functional.linear(weight, tokens)

    check_fenced(
        layers, [(1, 32, 6 * stride + 2, 6 * stride + 2), (67, 32, 2, 2), (67, 128), (203, 128)], "contiguous", at_end
    )


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.bool])
def test_whole_loads_of_narrow_cells_stay_in_their_pages(dtype, at_end):
    def moves(x):
        return functional.pad(x, (3, 9, 2, 2)), x.flip(1), x[:, ::2].clone(), x.amax(1)

    check_fenced(moves, [(211, 21)], "contiguous", at_end, dtype)


def check_fenced(function, shapes, layout, at_end, dtype=torch.float32):
    tensors = [
        (torch.randn(shape) / 2 if dtype.is_floating_point else torch.randint(3, shape)).to(dtype) for shape in shapes
    ]
    tensors = [fenced(x.shape, laid_out(x.shape, layout), x.dtype, at_end).copy_(x) for x in tensors]
    want, compiled = function(*tensors), torchwick.compile(function, fullgraph=True)

    def borrow(size):
        memory = fenced_bytes(size, at_end)
        return workspace.Workspace(memory.data_ptr(), size, memory)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "empty_strided", lambda shape, strides, dtype: fenced(shape, strides, dtype, at_end))
        patch.setattr(allocating, "maker_of", lambda type: None)
        patch.setattr(workspace, "borrow", borrow)
        patch.setattr(workspace, "give_back", id)
        got = compiled(*tensors)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert_compiled(compiled)
    assert torchwick.stats(compiled).kernels
