"""Lowers `bernoulli_` to a draw of bits. The draw needs no tensor, so it never cuts a partition of native code."""

from __future__ import annotations

import math
from typing import Any

from torchwick.dispatch import schema
from torchwick.dispatch.handler import Args, Handler, Kwargs
from torchwick.ir.scalar import DTYPES
from torchwick.ir.types import CPU
from torchwick.ops import bits
from torchwick.ops.table import aten

random_bits = schema.TypedOp(
    bits.draw_bits, "torchwick.random_bits", lambda args: bits.bits_type(*args[:2]), schema.Behaviour(is_random=True)
)


class MasksAsBits:
    def __init__(self, below: Handler) -> None:
        self.below = below

    def handle(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        if op is not aten.bernoulli_.float or kwargs.get("generator") is not None:
            return self.below.handle(op, args, kwargs)
        target = args[0]
        probability = args[1] if args[1:] else 0.5
        type = target.tensor_type
        if not (type.ndim and type.numel and type.is_dense and type.dtype in DTYPES and type.device == CPU):
            return self.below.handle(op, args, kwargs)
        order = list(range(type.ndim)) if type.is_contiguous else type.order  # eager draws in the order of memory
        shape = [type.shape[dim] for dim in order]
        words = self.below.handle(random_bits, (math.prod(shape[:-1]), shape[-1], probability), {})
        mask = self.below.handle(bits.unpack_bits, (words, shape[-1]), {})
        mask = self.below.handle(aten.view.default, (mask, shape), {})
        mask = self.below.handle(aten.permute.default, (mask, [order.index(dim) for dim in sorted(order)]), {})
        return self.below.handle(aten.copy_.default, (target, mask), {})
