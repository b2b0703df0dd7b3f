"""Each ATen op once, by family: a primitive's type rule and meaning, or a decomposition into primitives.

Importing the families fills the tables in `table`.
"""

from torchwick.ops import (
    attention,
    convolution,
    factories,
    indexing,
    matmul,
    movement,
    norms,
    own,
    pointwise,
    pooling,
    reductions,
    views,
)

__all__ = [
    "attention",
    "convolution",
    "factories",
    "indexing",
    "matmul",
    "movement",
    "norms",
    "own",
    "pointwise",
    "pooling",
    "reductions",
    "views",
]
