"""Attention, which must be caught above autograd to keep it whole when it has dropout."""

from __future__ import annotations

import functools
from typing import Any

import torch

from torchwick.autograd.attention import attend
from torchwick.frontend.library.interface import CallContext
from torchwick.frontend.library.registry import handles_each
from torchwick.frontend.objects import tensors
from torchwick.frontend.values import MISSING
from torchwick.ops.table import aten


@handles_each(
    torch.nn.functional.scaled_dot_product_attention,
    aten.scaled_dot_product_attention,
    aten.scaled_dot_product_attention.default,
)
def attention(function: Any, vm: CallContext, /, *args: Any, **kwargs: Any) -> Any:
    dropout = args[4] if len(args) > 4 else kwargs.get("dropout_p", 0.0)
    if (type(dropout) in (int, float) and dropout == 0) or vm.plan.is_exported:
        return MISSING
    vm.heap.query(torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed)
    stand_in = functools.update_wrapper(functools.partial(attend, function), function, ["__name__"], [])
    return tensors.call_operator(vm, stand_in, *args, **kwargs)
