"""The tensor classes, called as in `torch.LongTensor(2, 3)`. Like `x.new`, they take sizes, data or a tensor."""

from __future__ import annotations

from typing import Any

import torch

from torchwick.dispatch.literals import TENSOR_CLASSES
from torchwick.frontend.library.interface import CallContext
from torchwick.frontend.library.registry import handles_each
from torchwick.frontend.objects import tensors


@handles_each(*(getattr(torch, name) for name in TENSOR_CLASSES))
def construct(cls: Any, vm: CallContext, /, *args: Any, **kwargs: Any) -> Any:
    return tensors.call_operator(vm, cls, *args, **kwargs)
