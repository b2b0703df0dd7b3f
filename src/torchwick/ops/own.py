"""The few ops that ATen lacks. Offsets in them count from their first operand, not from the start of its storage."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchwick.ir.types import Size, TensorType
from torchwick.ops.table import Call, Kind, primitive
from torchwick.ops.views import alias, view


class OwnOp:
    """An op defined by a Python function, which is also how it runs on PyTorch's kernels."""

    def __init__(self, run: Callable[..., Any], name: str | None = None) -> None:
        self.run = run
        self.name = name or f"torchwick.{run.__name__}"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(*args, **kwargs)

    def __repr__(self) -> str:
        return self.name


@OwnOp
def data(x: torch.Tensor) -> torch.Tensor:
    """`x.data`: unlike `detach`, it hides writes from autograd's version counter."""
    return x.data


@OwnOp
def window(x: torch.Tensor, shape: Sequence[Size], strides: Sequence[Size], offset: Size) -> torch.Tensor:
    """Any chain of views of `x`, as one."""
    return x.as_strided(shape, strides, x.storage_offset() + offset)


@OwnOp
def overwrite(x: torch.Tensor, source: torch.Tensor, strides: Sequence[Size], offset: Size) -> torch.Tensor:
    """A copy of `x`, with the same strides, in which one window holds `source`."""
    result = exact_copy(x)
    window(result, source.shape, strides, offset).copy_(source)
    return result


@OwnOp
def check(holds: torch.Tensor) -> None:
    """Fails the whole graph, whose caller then lets eager raise the proper error."""
    if not holds:
        raise RuntimeError("a check on the data failed")


def exact_copy(x: torch.Tensor) -> torch.Tensor:
    return x.new_empty_strided(x.shape, x.stride()).copy_(x)


view(data)(alias)
view(window)(TensorType.viewed)


@primitive(overwrite, kind=Kind.EFFECT)
class Overwrite:
    @staticmethod
    def rule(call: Call, x: TensorType, *where: Any) -> TensorType:
        return x._replace(offset=0)


@primitive(check, kind=Kind.EFFECT)
class Check:
    @staticmethod
    def rule(call: Call, holds: TensorType) -> None:
        return None
