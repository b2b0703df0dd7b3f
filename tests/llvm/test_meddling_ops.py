"""A custom op between native partitions may not hand them a tensor that they were not made for."""

import pytest
import torch
from oracle import assert_same

import torchwick

LIBRARY = torch.library.Library("meddling", "DEF")
LIBRARY.define("shrink(Tensor x) -> Tensor")
LIBRARY.impl("shrink", torch.empty_like, "Meta")


def shrink(x):
    result = x * 2
    x.data = torch.ones(1)
    return result


LIBRARY.impl("shrink", shrink, "CPU")
SHRINK = torch.ops.meddling.shrink.default


def test_an_operand_that_an_op_shrinks_is_not_read_past_its_end():
    def function(x):
        hidden = x + 1
        return SHRINK(hidden) * 2 + hidden

    x = torch.arange(100_000.0)
    with pytest.warns(torchwick.TraceWarning, match="changed its operand"):
        assert_same(torchwick.compile(function)(x), function(x))
