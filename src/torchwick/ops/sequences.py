"""Packed sequences and bags of embeddings, as ordinary indexing. Each function declines before it records anything."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torchwick.ir.scalar import FLOATS
from torchwick.ops import primitives
from torchwick.ops.indexing import INDEX_DTYPES
from torchwick.ops.table import require

_SUM, _MEAN = 0, 1


class Packing(NamedTuple):
    """Where the rows of a packed sequence lie in a padded one, whose first dimensions are time and batch."""

    rows: Tensor  # for each padded place, or zero
    is_present: Tensor
    count: Any  # of the rows

    def unpacked(self, packed: Tensor) -> Tensor:
        return packed[self.rows]

    def packed(self, padded: Tensor) -> Tensor:
        targets = torch.where(self.is_present, self.rows, self.count).flatten()
        places = targets.new_zeros(self.count + 1).index_put([targets], torch.arange(targets.shape[0]))
        return padded.flatten(0, 1)[places.narrow(0, 0, self.count)].contiguous()


def packed_places(batch_sizes: Tensor, batch: Any, count: Any) -> Packing:
    shrinks = (batch_sizes[1:] <= batch_sizes[:-1]).all() & (batch_sizes[-1] > 0)
    primitives.check(shrinks & (batch_sizes[0] == batch) & (batch_sizes.sum() == count))
    members = torch.arange(batch)
    is_present = members < batch_sizes[:, None]
    starts = batch_sizes.cumsum(0) - batch_sizes
    return Packing(torch.where(is_present, starts[:, None] + members, 0), is_present, count)


def pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    require(x.ndim >= 2 and x.numel() and lengths.dtype == torch.int64 and lengths.shape == (x.shape[1 - batch_first],))
    x = x.transpose(0, 1) if batch_first else x
    primitives.check((lengths[1:] <= lengths[:-1]).all() & (lengths[-1] > 0) & (lengths[0] <= x.shape[0]))
    is_present = torch.arange(x.shape[0])[:, None] < lengths
    sizes = is_present.sum(1)
    return x[is_present.nonzero().unbind(1)].contiguous(), sizes[sizes > 0]


def pad(data: Tensor, batch_sizes: Tensor, batch_first: bool, filler: Any, length: Any) -> tuple[Tensor, Tensor]:
    require(data.ndim and data.numel() and batch_sizes.dtype == torch.int64 and batch_sizes.ndim == 1)
    require(0 < batch_sizes.shape[0] <= length and isinstance(filler, int | float))
    packing = packed_places(batch_sizes, batch_sizes[0].item(), data.shape[0])
    is_present = packing.is_present.view(*packing.rows.shape, *[1] * (data.ndim - 1))
    padded = torch.where(is_present, packing.unpacked(data), data.new_full((), filler))
    padded = functional.pad(padded, [0, 0] * data.ndim + [0, length - batch_sizes.shape[0]], value=filler).contiguous()
    return padded.transpose(0, 1) if batch_first else padded, packing.is_present.sum(0)


def embedding_bag(table: Tensor, indices: Tensor, offsets: Tensor, *options: Any) -> Tensor:
    """Takes the arguments of `torch.embedding_bag`, and gives its first result."""
    by_frequency, mode, is_sparse, factors, has_last_offset, padding = options
    require(mode in (_SUM, _MEAN) and not by_frequency and not is_sparse and padding is None)
    require(table.ndim == 2 and table.numel() and table.dtype in FLOATS[:2] and indices.dtype in INDEX_DTYPES)
    require(indices.ndim == offsets.ndim == 1 and offsets.dtype == indices.dtype)
    require(indices.numel() and offsets.numel() > has_last_offset)
    require(factors is None or (mode == _SUM and factors.shape == indices.shape and factors.dtype == table.dtype))
    count = indices.shape[0]
    bounds = offsets if has_last_offset else functional.pad(offsets, (0, 1), value=count)
    starts, stops = bounds[:-1], bounds[1:]
    primitives.check((bounds[0] == 0) & (bounds[-1] == count) & (starts <= stops).all())
    begun = indices.new_zeros(count + 1).index_add(0, starts, torch.ones_like(starts))
    bags = begun.narrow(0, 0, count).cumsum(0) - 1
    rows = functional.embedding(indices, table)
    rows = rows if factors is None else rows * factors[:, None]
    sums = table.new_zeros(starts.shape[0], table.shape[1]).index_add(0, bags, rows)
    return sums if mode == _SUM else sums / (stops - starts).clamp(min=1)[:, None]
