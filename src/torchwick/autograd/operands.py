"""Checks the tensors that a backward graph is about to get, since anyone may have changed them after the guards ran."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from torchwick.host import torch_private
from torchwick.host.pysource import FunctionWriter, tuple_of
from torchwick.ir.graph import Graph
from torchwick.ir.symbolic import FUNCTIONS
from torchwick.ir.types import TensorType

Layout = tuple[tuple[int, ...], tuple[int, ...], TensorType]  # a shape, its strides, and the rest of the type

_PLAIN_CLASSES = (torch.Tensor, torch.nn.Parameter)
with torch.inference_mode(False):  # the program may be in any mode when this is imported
    _PLAIN_KEYS = torch_private.dispatch_keys(torch.empty(0, device="cpu"))


def layouts_of(graph: Graph) -> Callable[..., Sequence[Layout]]:
    """Those of the graph's inputs, as a function of its symbols."""
    writer = FunctionWriter("layouts", FUNCTIONS)
    types = [value.type for value in graph.inputs]
    layouts = (f"({type.shape}, {type.strides}, {writer.constant(type)})" for type in types)
    return writer.build(map(repr, graph.outer_symbols), [f"return {tuple_of(layouts)}"])


def fitted(tensors: Sequence[Any], layouts: Sequence[Layout], fills: bool = False) -> list[Any] | None:
    """The same values in the given layouts, or None if one cannot be had. If it `fills`, zeros stand for None."""
    found = []
    for tensor, (shape, strides, expected) in zip(tensors, layouts):
        if tensor is None:
            found.append(torch.empty_strided(shape, strides, dtype=expected.dtype).zero_() if fills else None)
            continue
        if type(tensor) not in _PLAIN_CLASSES or tensor.dtype is not expected.dtype or tensor.is_nested:
            return None
        if tensor.shape != shape or not has_its_memory(tensor):
            return None
        is_plain = torch_private.dispatch_keys(tensor) == _PLAIN_KEYS and not (expected.conj or expected.neg)
        if not (is_plain and tensor.stride() == strides):
            tensor = _laid_out(tensor, expected._replace(shape=shape, strides=strides, offset=0))
            if tensor is None:
                return None
        found.append(tensor)
    return found


def _laid_out(tensor: torch.Tensor, expected: TensorType) -> torch.Tensor | None:
    if (tensor.layout, tensor.device) != (expected.layout, expected.device):
        return None
    if tensor.layout is not torch.strided:
        return tensor
    if torch_private.is_wrapped(tensor) or _storage_of(tensor) is None:
        return None
    found = TensorType.of(tensor)
    if (found.conj, found.neg) == (expected.conj, expected.neg) and found.has_strides(expected.strides):
        return tensor
    if expected.conj or expected.neg or expected.may_overlap:
        return None
    return torch.empty_strided(expected.shape, expected.strides, dtype=expected.dtype).copy_(tensor)


def has_its_memory(tensor: torch.Tensor) -> bool:
    """False once its storage has been resized to less than it covers, as sharding libraries do."""
    if (storage := _storage_of(tensor)) is None:
        return True
    span = tensor.numel() if tensor.is_contiguous() else TensorType.of(tensor).span
    return not span or (tensor.storage_offset() + span) * tensor.itemsize <= storage.nbytes()


def require_memory(tensors: Iterable[torch.Tensor]) -> None:
    """PyTorch's own kernels would not all notice."""
    if not all(map(has_its_memory, tensors)):
        raise RuntimeError("the storage of a tensor that the gradient of a compiled function needs has been freed")


def _storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """A sparse or a batched tensor has none."""
    try:
        return tensor.untyped_storage()
    except RuntimeError:
        return None


def is_same_data(tensor: torch.Tensor, snapshot: torch.Tensor) -> bool:
    """Whether nothing has been assigned to the tensor's `.data` since the snapshot was detached from it."""
    if torch_private.dispatch_keys(tensor) != torch_private.dispatch_keys(snapshot):
        return False
    if tensor.layout is not torch.strided:
        return True
    is_alike = (
        tensor.dtype is snapshot.dtype and tensor.shape == snapshot.shape and tensor.stride() == snapshot.stride()
    )
    return is_alike and torch_private.read_only_address(tensor) == torch_private.read_only_address(snapshot)
