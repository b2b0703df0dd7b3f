"""`nn.TransformerEncoder` and its layers, whose fast paths are ops that only PyTorch can run.

The ordinary path is captured instead. It differs in one way: on its fast path the encoder drops the padding, and puts
zeros back in its place.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchwick.frontend.library.interface import CallContext
from torchwick.frontend.library.registry import handles
from torchwick.frontend.values import MISSING, TailCall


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
    return TailCall(vm.heap.constant(_encode_without_padding), (encoder, src, src_key_padding_mask), {})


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


def _encode_without_padding(encoder: Any, src: Tensor, padding: Tensor) -> Tensor:
    """Each sequence keeps as many places as its mask leaves, counted from its start."""
    is_padding = padding != 0
    lengths = is_padding.logical_not().sum(1, keepdim=True)
    dropped = torch.arange(src.shape[1], device=src.device) >= lengths
    hidden = dropped
    if getattr(encoder, "mask_check", True):  # then nothing is dropped unless all padding is at the ends
        dropped = dropped & (dropped == is_padding).all()
        hidden = is_padding
    output = src.masked_fill(dropped.unsqueeze(-1), 0)
    bias = torch.zeros_like(hidden, dtype=src.dtype).masked_fill(hidden, -torch.inf)
    for layer in encoder.layers:
        output = layer(output, src_mask=None, is_causal=False, src_key_padding_mask=bias)
    output = output.masked_fill(dropped.unsqueeze(-1), 0)
    return output if encoder.norm is None else encoder.norm(output)
