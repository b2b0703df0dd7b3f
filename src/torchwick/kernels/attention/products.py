"""What the products in both attention kernels share."""

from __future__ import annotations

from torchwick.ir.index import Var
from torchwick.ir.scalar import Scalar
from torchwick.ir.types import Size
from torchwick.kernels.emitter import Emitter
from torchwick.kernels.gemm.microkernels import Form, microkernel_for
from torchwick.kernels.gemm.strips import Rows, copied, in_place
from torchwick.kernels.gemm.tiles import Tile, choose_tile
from torchwick.kernels.gemm.words import exact_forms, factor_for
from torchwick.kernels.ir.builder import Builder
from torchwick.kernels.ir.values import Integer
from torchwick.schedule.kernels import Attention


def tile_for(emitter: Emitter, kernel: Attention, N: Size, K: Size) -> Tile:
    """For operands in the working dtype."""
    return choose_tile(microkernel_for(emitter.target, Form.OUTER, kernel.queries.dtype), N, K)


def for_inputs(emitter: Emitter, kernel: Attention, tile: Tile) -> Tile:
    """One of the same shape, for a product of two inputs, which may be bfloat16."""
    micro = microkernel_for(emitter.target, Form.OUTER, tile.dtype, *map(exact_forms, (kernel.keys, kernel.queries)))
    return (
        tile._replace(micro=micro) if micro.lanes == tile.lanes and (tile.rows, tile.vectors) in micro.tiles else tile
    )


def visible_keys(k: Builder, kernel: Attention, query_stop: Integer) -> Integer:
    """How many keys the queries before `query_stop` may see, rounded up to whole pairs."""
    return k.min((query_stop + 1) & -2, kernel.key.extent) if kernel.causal else k.size(kernel.key.extent)


def in_memory(emitter: Emitter, tile: Tile, operand: Scalar, m: Var, k: Var) -> Rows:
    """Keys or values as A. If they must be converted, that is done here, and not for each strip."""
    factor = factor_for(tile.micro, operand, [k])
    return in_place(emitter, factor, m) or copied(emitter, factor, m, (0, m.extent), m.extent)
