"""Ops that stand for a program's questions about a tensor's layout or identity, which no dispatcher sees.

A replay asks them again. When a graph is captured for native code they are asked of fakes, and so cost nothing later.
"""

from __future__ import annotations

import contextvars
import operator
from collections.abc import Callable

import torch

from torchwick.errors import GuardFailed
from torchwick.ops.primitives import PrimitiveOp

# A capture puts its own test here, which leaves a guard.
identity_test: contextvars.ContextVar[Callable[[object, object], bool]] = contextvars.ContextVar(
    "identity_test", default=operator.is_
)


class Check(PrimitiveOp):
    """It has no result, and may raise `GuardFailed`."""


@Check
def expect_identity(first: torch.Tensor, second: torch.Tensor, is_same: bool) -> None:
    if identity_test.get()(first, second) != is_same:
        were, are = ("they were", "are not") if is_same else ("they were not", "are")
        raise GuardFailed(f"the program asked whether two tensors are one object: {were}, and now they {are}")


@Check
def expect_contiguous(x: torch.Tensor, memory_format: torch.memory_format, is_contiguous: bool) -> None:
    if x.is_contiguous(memory_format=memory_format) != is_contiguous:
        raise GuardFailed(f"the program read {is_contiguous} from `is_contiguous`, which now gives {not is_contiguous}")


@Check
def expect_offset(x: torch.Tensor, offset: int) -> None:
    """Only a real tensor can answer, since a fake input's offset counts as zero."""
    if (found := x.storage_offset()) != offset:
        raise GuardFailed(f"the program read {offset} from `storage_offset`, which now gives {found}")


@PrimitiveOp
def stride(x: torch.Tensor, dim: int) -> int:
    return x.stride(dim)
