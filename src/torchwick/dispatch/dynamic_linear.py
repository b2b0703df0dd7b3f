"""`torch.ao`'s dynamically quantized linear layer, as an op on plain tensors that a graph and a file can hold.

It runs on PyTorch's kernel, whose weights are packed into an opaque object that never changes.
"""

from __future__ import annotations

import warnings
import weakref
from typing import Any

import torch

from torchwick.dispatch.schema import Behaviour, TypedOp
from torchwick.host import torch_private
from torchwick.ir.types import TensorType

# By the id of the codes, for as long as they live: the versions of the parts, and their packed form.
_packed: dict[int, tuple[Any, Any]] = {}


def unpacked(packed: Any) -> tuple[torch.Tensor | None, ...]:
    """The codes, scales and zero points of the weight, and the bias."""
    with warnings.catch_warnings(action="ignore"), torch.no_grad():  # quantized dtypes are deprecated
        weight, bias = torch.ops.quantized.linear_unpack(packed)
        if weight.qscheme() == torch.per_tensor_affine:
            scaling = torch.tensor(weight.q_scale(), dtype=torch.float64), torch.tensor(weight.q_zero_point())
        else:
            scaling = weight.q_per_channel_scales(), weight.q_per_channel_zero_points()
        parts = weight.int_repr(), *scaling, None if bias is None else bias.detach()
    _remember(parts, packed)
    return parts


def _versions(parts: tuple[Any, ...]) -> Any:
    return [None if part is None else (id(part), torch_private.version_of(part)) for part in parts]


def _remember(parts: tuple[Any, ...], packed: Any) -> None:
    if id(parts[0]) not in _packed:
        weakref.finalize(parts[0], _packed.pop, id(parts[0]))
    _packed[id(parts[0])] = _versions(parts), packed


def _run(x: torch.Tensor, reduces_range: bool, *parts: Any) -> Any:
    versions, packed = _packed.get(id(parts[0]), (None, None))
    if versions != _versions(parts):
        _type_of(x, reduces_range, *parts)
        with warnings.catch_warnings(action="ignore"):
            packed = torch.ops.quantized.linear_prepack(torch_private.quantized_tensor(*parts[:3]), parts[3])
        _remember(parts, packed)
    return torch.ops.quantized.linear_dynamic(x.detach(), packed, reduces_range)


def _type_of(x: Any, reduces_range: bool, codes: Any, scales: Any, zero_points: Any, bias: Any) -> TensorType:
    """For tensors or their types."""
    fits = x.ndim >= 2 and codes.ndim == 2 and (x.dtype, codes.dtype) == (torch.float32, torch.int8)
    per_row = [part for part in (scales, zero_points) if part.ndim] + [bias] * (bias is not None)
    if not (fits and x.shape[-1] == codes.shape[1] and all(part.shape == codes.shape[:1] for part in per_row)):
        raise RuntimeError("the input of a dynamically quantized layer does not fit its weight")
    return TensorType.dense(torch.float32, (*x.shape[:-1], codes.shape[0]))


dynamic_linear = TypedOp(_run, "torchwick.dynamic_linear", lambda args: _type_of(*args), Behaviour())
dynamic_linear.opaque = True
