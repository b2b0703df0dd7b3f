"""Each ATen op once, by family: a primitive's type rule and meaning, or a decomposition into primitives.

Importing the families fills the tables in `table`.
"""

from torchwick.ops import (
    activations,
    attention,
    attention_dropout,
    backward,
    convolution,
    factories,
    indexing,
    losses,
    matmul,
    max_pooling,
    movement,
    norms,
    packed,
    pointwise,
    pooling,
    primitives,
    rearranging,
    reductions,
    scattering,
    special,
    views,
)

__all__ = [
    "activations",
    "attention",
    "attention_dropout",
    "backward",
    "convolution",
    "factories",
    "indexing",
    "losses",
    "matmul",
    "max_pooling",
    "movement",
    "norms",
    "packed",
    "pointwise",
    "pooling",
    "primitives",
    "rearranging",
    "reductions",
    "scattering",
    "special",
    "views",
]
