"""Records attention with dropout as a mask and one op, where eager takes about twenty and stores the scores."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchwick.autograd.regions import call_in_forward
from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.host import torch_private
from torchwick.ir.graph import Graph
from torchwick.ir.scalar import working_dtype
from torchwick.ir.symint import type_of
from torchwick.ir.types import CPU
from torchwick.ops import primitives
from torchwick.ops.attention import require_operands
from torchwick.ops.attention_dropout import dropout_attention, dropout_attention_backward
from torchwick.ops.table import Declined, aten, require

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_OPTIONS = ("scale", "enable_gqa")


def attend(ordinary: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Stands for `ordinary`, a form of `scaled_dot_product_attention`, which gets the calls not covered."""
    given = dict(zip(_PARAMETERS, args))
    try:
        require(len(args) == len(given) and given.keys().isdisjoint(kwargs))
        given |= kwargs
        require(set(_PARAMETERS[:3]) <= given.keys() <= {*_PARAMETERS, *_OPTIONS})
        return _attend(**given)
    except Declined:
        pass
    return ordinary(*args, **kwargs)


@primitives.PrimitiveOp
def scaled_dot_product_attention(*args: Any, **kwargs: Any) -> Any:
    return attend(aten.scaled_dot_product_attention.default, *args, **kwargs)


def with_attention_fused(graph: Graph) -> Graph | None:
    """For a traced graph, which keeps attention whole, to be replayed into a capture. None if it has no attention."""
    whole = aten.scaled_dot_product_attention.default
    if not any(node.op is whole for node in graph.nodes):
        return None
    nodes = list(map(copy.copy, graph.nodes))
    for node in nodes:
        node.op = scaled_dot_product_attention if node.op is whole else node.op
    return graph.with_nodes(nodes)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: Any = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Declines before it records anything."""
    require(isinstance(dropout_p, float | torch.SymFloat) and 0 < dropout_p < 1)
    require(isinstance(scale, int | float | torch.SymInt | torch.SymFloat | None))
    require(type(is_causal) is type(enable_gqa) is bool and (attn_mask is None or not is_causal))
    require(torch.backends.cuda.math_sdp_enabled() and not torch_private.transforms_active())
    _require_tensors(query, key, value, attn_mask)
    require(enable_gqa or query.shape[1] == key.shape[1])

    dtype = _autocast_dtype(query)
    query, key, value = (operand.to(dtype).to(working_dtype(dtype)) for operand in (query, key, value))
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()), -math.inf)
    elif attn_mask is not None:
        attn_mask = attn_mask.to(_autocast_dtype(attn_mask)).to(query.dtype)
    dropout = float(dropout_p)
    scale = None if scale is None else float(scale)
    # Eager draws into a tensor of the scores' dtype, but the stream is the same for every dtype.
    keep = torch.empty((*query.shape[:3], key.shape[2]), dtype=torch.bool, device=CPU).bernoulli_(1 - dropout)
    arguments = query, key, value, attn_mask, keep, dropout, is_causal, scale
    out: Tensor = attention_as_one_node(*arguments)[0]
    return out.to(dtype)


@primitives.PrimitiveOp
def attention_as_one_node(*arguments: Any) -> Any:
    """`dropout_attention`, which autograd sees as a single step."""
    if not primitives.needs_autograd(arguments):
        return dropout_attention(*arguments)
    # The native `apply` passes by the hook that would record this as a custom function of the program's.
    return torch_private.native_apply.__get__(None, _DropoutAttention)(*arguments)


dropout_attention.with_autograd = attention_as_one_node


def _autocast_dtype(operand: Tensor) -> torch.dtype:
    is_cast = torch.is_autocast_enabled("cpu") and operand.is_floating_point() and operand.dtype != torch.float64
    return torch.get_autocast_dtype("cpu") if is_cast else operand.dtype


def _require_tensors(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> None:
    operands = [query, key, value] if mask is None else [query, key, value, mask]
    require(all(isinstance(operand, FakeTensor) for operand in operands))
    types = [type_of(operand)._replace(dtype=_autocast_dtype(operand)) for operand in operands]
    require(all(type.device == CPU and type.layout is torch.strided and not type.neg for type in types))
    require(types[0].dtype.itemsize > 2 or not torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed())
    bias = None
    if mask is not None:
        require(not primitives.needs_autograd(mask))
        bias = types[3]._replace(dtype=torch.float32) if mask.dtype == torch.bool else types[3]
    require_operands(types[0], types[1], types[2], bias)


class _DropoutAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        results = tuple(call_in_forward(dropout_attention, arguments))
        ctx.save_for_backward(*results, *arguments[:5])
        ctx.settings = arguments[5:]
        ctx.mark_non_differentiable(*results[1:])
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        if grads[0] is None:
            return (None,) * len(ctx.needs_input_grad)
        # Autograd cannot see into a primitive, so a gradient that will be differentiated takes PyTorch's ops.
        pull = dropout_attention_backward.run if torch.is_grad_enabled() else dropout_attention_backward
        return *pull(grads[0], *ctx.saved_tensors, *ctx.settings), *[None] * 5
