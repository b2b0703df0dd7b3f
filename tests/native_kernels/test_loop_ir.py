"""The loop IR by itself: what it prints, what its checker refuses, and that it runs."""

import ctypes
import pathlib
import re

import pytest
import torch
from oracle import cases

import torchwick
from torchwick.host.target import host
from torchwick.kernels.ir.builder import Builder
from torchwick.kernels.ir.checker import MalformedKernel, check_function
from torchwick.kernels.ir.printer import text_of
from torchwick.kernels.ir.values import Type, pointer
from torchwick.llvm.jit import jit_for
from torchwick.llvm.renderer import render

FLOATS = pointer(torch.float32)


def positive_sum():
    k = Builder("positive_sum")
    count, x = k.parameter("count"), k.parameter("x", FLOATS)
    total = [k.constant(0.0, Type(torch.float32))]
    with k.loop(0, count, carry=total) as i:
        with k.when(x[i] < 0.0):
            x[i] = 0.0
        total[0] += x[i]
    return k.finish(total[0])


PRINTED = """\
function positive_sum(count: i64, x: f32*):
  v0: f32 = 0.0
  for i_2 in range(0, count):
    v3: f32* = x + i_2
    v4: f32 = load(v3)
    v5: bool = v4 < 0.0
    if v5:
      v6: f32* = x + i_2
      store(v6, 0.0)
    v7: f32* = x + i_2
    v8: f32 = load(v7)
    v9: f32 = v0 + v8
    v0 = v9
  return v0"""


def test_it_prints_as_its_loops():
    assert text_of(positive_sum()) == PRINTED


@pytest.mark.parametrize("count", [0, 4])
def test_it_runs(count):
    jit_for(host()).add(rendered := render(positive_sum()))
    run = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_int64, ctypes.c_void_p)(jit_for(host()).address(rendered.name))
    x = torch.tensor([1.0, -2.0, 3.0, -4.0])
    want = x[:count].relu()
    assert run(count, x.data_ptr()) == want.sum()
    assert x[:count].equal(want)


def test_equal_functions_have_one_name():
    assert render(positive_sum()).name == render(positive_sum()).name


def escapes_its_loop(k, x):
    with k.loop(0, 4) as i:
        inner = x[i]
    x[0] = inner


def changes_a_carried_type(k, x):
    total = [x[0]]
    with k.loop(0, 4, carry=total):
        total[0] = total[0].to(torch.float64)


FAULTS = {
    "mixed dtypes": lambda k, x: x[0] + x[1].to(torch.float64),
    "mixed lanes": lambda k, x: x.load(4) * x[0],
    "a store of another dtype": lambda k, x: x.store(x[0].to(torch.int32)),
    "a mask of other lanes": lambda k, x: x.load(8, k.first_lanes(3, 4)),
    "a shift of floats": lambda k, x: x[0] << 1,
    "a call with too few arguments": lambda k, x: k.call(positive_sum(), 3),
    "a value out of scope": escapes_its_loop,
    "a carried type": changes_a_carried_type,
}


@cases("fault", FAULTS)
def test_the_checker_refuses(fault):
    k = Builder("faulty")
    fault(k, k.parameter("x", FLOATS))
    with pytest.raises(MalformedKernel, match="faulty"):
        check_function(k.finish())


def test_only_the_llvm_package_holds_llvm_text():
    package = pathlib.Path(torchwick.__file__).parent
    text = re.compile(r"\bllvm\.[a-z.]+\{|getelementptr|shufflevector|\bicmp\b|\bi64 %")
    assert {path.parent.name for path in package.rglob("*.py") if text.search(path.read_text())} == {"llvm"}
