"""Lowers `x[mask] = values` with no size from data. One value needs no list of places, and more give their count."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from torchwick.dispatch.dispatcher import Dispatcher, Route
from torchwick.dispatch.handler import Args, Handler, Kwargs
from torchwick.dispatch.inference import call_of
from torchwick.ir.scalar import DTYPES, FLOATS
from torchwick.ir.sizes import known_at_most
from torchwick.ir.types import CPU, TensorType
from torchwick.ops import masking, primitives
from torchwick.ops.table import aten

_WRITES = aten.index_put_.default, aten._index_put_impl_.default


class MaskedWrites:
    def __init__(self, below: Handler) -> None:
        self.below = below

    def handle(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        if op not in (*_WRITES, aten.index_put.default):
            return self.below.handle(op, args, kwargs)
        target, indices, values = args[:3]
        adds = any(args[3:4])
        whole, of_indices, of_values = call_of(op, args[:3], {}).args
        if (dim := masking.masked_dimension(whole, of_indices)) is None or whole.device != CPU:
            return self.below.handle(op, args, kwargs)
        *skipped, mask = indices
        inner = whole.ndim - dim - of_indices[-1].ndim
        if of_values.dtype != whole.dtype or target.memory in (values.memory, mask.memory):
            return self.below.handle(op, args, kwargs)
        if of_values.ndim == 0 and op in _WRITES and not adds:
            for _ in range(inner):
                mask = self.below.handle(aten.unsqueeze.default, (mask, -1), {})
            return self.below.handle(aten.masked_fill_.Tensor, (target, mask, values), {})
        if not _has_a_row_for_each(whole, of_values, inner, adds):
            return self.below.handle(op, args, kwargs)
        count = values.shape[-1 - inner]

        def checked(found: Tensor) -> Any:
            primitives.check(found == count)
            return count

        with Dispatcher(Route(self.below), takes_every_op=True):
            places = [*skipped, *masking.coordinates(mask, checked)]
        return self.below.handle(_WRITES[0] if op in _WRITES else op, (target, places, values, adds), {})


def _has_a_row_for_each(whole: TensorType, values: TensorType, inner: int, adds: bool) -> bool:
    is_native = whole.dtype in (FLOATS[:2] if adds else DTYPES) and whole.is_dense and whole.numel and not whole.neg
    return bool(is_native) and values.ndim > inner and known_at_most(2, values.shape[-1 - inner])
