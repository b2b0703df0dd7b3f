"""`nn.TransformerEncoder` and its layers, whose fast paths are ops that only PyTorch can run.

The ordinary path is captured instead. It differs in one way: on its fast path the encoder drops the padding, and puts
zeros back in its place. For a large input, so do we between one attention and the next.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.frontend.library.interface import CallContext
from torchwick.frontend.library.registry import handles
from torchwick.frontend.values import MISSING, TailCall
from torchwick.host import torch_private
from torchwick.ir.symbolic import example_of

_WORTH_PACKING = 65_536  # elements


@handles(torch.backends.mha.get_fastpath_enabled)
def has_fast_path(vm: CallContext) -> Any:
    is_layer_asking = vm.frame is not None and vm.frame.globals.get("__package__") == "torch.nn.modules"
    return False if is_layer_asking else MISSING


@handles(torch.nn.TransformerEncoder.forward)
def encode(
    vm: CallContext,
    encoder: Any,
    src: Any,
    mask: Any = None,
    src_key_padding_mask: Any = None,
    is_causal: Any = None,
) -> Any:
    if mask is not None or src_key_padding_mask is None or vm.modes.device is not None:
        return MISSING
    if not vm.call_polyfill(_drops_padding, encoder, src, src_key_padding_mask):
        return MISSING
    is_large = type(src) is FakeTensor and example_of(src.tensor_type.numel) >= _WORTH_PACKING
    packs = is_large and vm.plan.is_native and vm.can_spare_a_size_from_data
    return TailCall(vm.heap.constant(_encode_without_padding), (encoder, src, src_key_padding_mask, packs), {})


# These are interpreted.


def _drops_padding(encoder: Any, src: Tensor, padding: Tensor) -> bool:
    """All of eager's conditions but one, which depends on the mask's values."""
    first = encoder.layers[0]
    if not torch.backends.mha.get_fastpath_enabled() or not getattr(encoder, "use_nested_tensor", False):
        return False
    if first.training or torch.is_autocast_enabled() or src.device.type == "meta":
        return False
    if src.dim() != 3 or padding.shape != src.shape[:2]:
        return False
    if padding.dtype != torch.bool and not padding.is_floating_point():
        return False
    tensors = [src, first.self_attn.in_proj_weight, first.self_attn.in_proj_bias]
    for part in (first.self_attn.out_proj, first.norm1, first.norm2, first.linear1, first.linear2):
        tensors += [part.weight, part.bias]
    return not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))


def _encode_without_padding(encoder: Any, src: Tensor, padding: Tensor, packs: bool) -> Tensor:
    """Each sequence keeps as many places as its mask leaves, counted from its start."""
    is_padding = padding != 0
    lengths = is_padding.logical_not().sum(1, keepdim=True)
    dropped = torch.arange(src.shape[1], device=src.device) >= lengths
    hidden = dropped
    if getattr(encoder, "mask_check", True):  # then nothing is dropped unless all padding is at the ends
        dropped = dropped & (dropped == is_padding).all()
        hidden = is_padding
    bias = torch.zeros_like(hidden, dtype=src.dtype).masked_fill(hidden, -torch.inf)
    if packs and all(_is_plain(layer) for layer in encoder.layers):
        output = _on_kept_rows(encoder.layers, src, dropped, bias)
    else:
        output = src.masked_fill(dropped.unsqueeze(-1), 0)
        for layer in encoder.layers:
            output = layer(output, src_mask=None, is_causal=False, src_key_padding_mask=bias)
        output = output.masked_fill(dropped.unsqueeze(-1), 0)
    return output if encoder.norm is None else encoder.norm(output)


def _is_plain(layer: Any) -> bool:
    attention = layer.self_attn
    if type(layer) is not nn.TransformerEncoderLayer or type(attention) is not nn.MultiheadAttention:
        return False
    if layer.norm_first or not attention.batch_first or attention.in_proj_weight is None:
        return False
    if attention.bias_k is not None or attention.add_zero_attn:
        return False
    parts = layer, attention, layer.linear1, layer.linear2, layer.norm1, layer.norm2
    if any(part.training or "forward" in vars(part) for part in parts):
        return False
    return not any(getattr(part, table) for part in parts for table in torch_private.MODULE_HOOK_TABLES)


def _on_kept_rows(layers: Any, src: Tensor, dropped: Tensor, bias: Tensor) -> Tensor:
    is_kept = dropped.logical_not().flatten()
    kept = is_kept.nonzero()[:, 0]
    places = (is_kept.cumsum(0) - 1).clamp(min=0).view(dropped.shape)

    def padded(rows: Tensor) -> Tensor:
        return rows[places].masked_fill(dropped.unsqueeze(-1), 0)

    rows = src.flatten(0, 1)[kept]
    if rows.shape[0] == 0:
        return torch.zeros_like(src, memory_format=torch.contiguous_format)
    for layer in layers:
        attention = layer.self_attn
        projected = padded(functional.linear(rows, attention.in_proj_weight, attention.in_proj_bias))
        queries, keys, values = projected.unflatten(2, (3, attention.num_heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(queries, keys, values, bias[:, None, None])
        mixed = mixed.transpose(1, 2).flatten(2).flatten(0, 1)[kept]
        rows = layer.norm1(rows + functional.linear(mixed, attention.out_proj.weight, attention.out_proj.bias))
        rows = layer.norm2(rows + layer.linear2(layer.activation(layer.linear1(rows))))
    return padded(rows)
