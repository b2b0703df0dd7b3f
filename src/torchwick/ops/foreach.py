"""The `_foreach_*` ops, each of which is an ordinary op applied to every tensor of its lists in turn."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from torchwick.ir.scalar import FLOATS
from torchwick.ops.table import aten, require

Tensors = list[torch.Tensor]

_PREFIX = "aten::_foreach_"


def _multiply_in_place(x: torch.Tensor, factor: Any) -> None:
    """Unlike `mul_`, it rounds a number to the dtype of `x` first, as a product does with its left operand."""
    if x.dtype in FLOATS[2:] and not isinstance(factor, torch.Tensor | complex):
        x.copy_(torch.mul(factor, x))
    else:
        x.mul_(factor)


# Those whose ordinary op has another name, or takes its last argument by keyword.
_IRREGULAR: dict[str, Callable[..., Any]] = {
    "norm": lambda x, order=2, dtype=None: torch.linalg.vector_norm(x, order, dtype=dtype),
    "powsum": lambda x, order=2, dtype=None: aten.linalg__powsum.default(x, order, dtype=dtype),
    "mul_": _multiply_in_place,
    "maximum": torch.clamp_min,
    "maximum_": torch.Tensor.clamp_min_,
    "minimum": torch.clamp_max,
    "minimum_": torch.Tensor.clamp_max_,
    "addcmul": lambda x, a, b, value=1: x.addcmul(a, b, value=value),
    "addcmul_": lambda x, a, b, value=1: x.addcmul_(a, b, value=value),
    "addcdiv": lambda x, a, b, value=1: x.addcdiv(a, b, value=value),
    "addcdiv_": lambda x, a, b, value=1: x.addcdiv_(a, b, value=value),
}


def _with_factors(xs: Tensors, firsts: Tensors, seconds: Tensors, factors: torch.Tensor) -> tuple[Tensors, ...]:
    """`addcmul` and `addcdiv` may take their numbers from a vector. Multiplying by them saves reading it in Python."""
    require(factors.shape == (len(xs),) and factors.is_contiguous() and factors.is_floating_point())
    require(all(part.dtype == xs[0].dtype and part.dtype in FLOATS[:2] for part in (*xs, *firsts, *seconds)))
    require(all(first.is_contiguous() for first in firsts))
    return xs, [first * factor for first, factor in zip(firsts, factors.to(xs[0].dtype).unbind())], seconds


def per_tensor(op: Any) -> Callable[..., Any] | None:
    """The decomposition of a `_foreach_*` op. They are too many to look up when the table is filled."""
    return _per_tensor(op) if getattr(op, "namespace", None) == "aten" else None


@functools.cache
def _per_tensor(op: Any) -> Callable[..., Any] | None:
    if not op.name().startswith(_PREFIX) or op.name().endswith("out"):
        return None
    name = op.name().removeprefix(_PREFIX).partition(".")[0]
    in_place = name.endswith("_")
    ordinary = _IRREGULAR.get(name) or getattr(torch.Tensor if in_place else torch, name, None) or getattr(aten, name)

    def decomposition(*args: Any, **kwargs: Any) -> Tensors | None:
        lengths = {len(arg) for arg in args if isinstance(arg, list | tuple)}
        require(len(lengths) == 1 and 0 not in lengths)
        if len(args) == 4 and isinstance(args[3], torch.Tensor):
            args = _with_factors(*args)
        require(not any(isinstance(arg, torch.Tensor) and arg.ndim for arg in args))  # a lone one is a number for all
        columns = [arg if isinstance(arg, list | tuple) else [arg] * max(lengths) for arg in args]
        results = [ordinary(*row, **kwargs) for row in zip(*columns)]
        return None if in_place else results

    return decomposition
