"""What we assume of `DTensor`. Its module is slow to import, so nothing here does that."""

from __future__ import annotations

import functools
import math
import sys
from typing import Any

import torch


def module() -> Any:
    """None unless the program has imported it, and it has the private names that are used here."""
    found = sys.modules.get("torch.distributed.tensor")
    slots = getattr(getattr(found, "DTensor", None), "__slots__", ())
    return found if {"_local_tensor", "_spec"} <= set(slots) else None


def is_dtensor(value: Any) -> bool:
    return type(value).__name__ == "DTensor" and type(value) is getattr(module(), "DTensor", None)


def local_of(dtensor: Any) -> Any:
    return dtensor._local_tensor


def spec_of(dtensor: Any) -> Any:
    """Its mesh, its placements, and the type of the whole."""
    return dtensor._spec


def has_spec(dtensor: Any, spec: Any) -> bool:
    own = dtensor._spec
    return own is spec or (own.mesh is spec.mesh and own == spec)


def wrapped(local: torch.Tensor, spec: Any, requires_grad: bool = False) -> Any:
    """Autograd knows of no link between the two."""
    return module().DTensor(local, spec, requires_grad=requires_grad)


@functools.lru_cache(1024)
def _gradient_spec(spec: Any, mesh: int) -> Any:
    placements = tuple(module().Replicate() if each.is_partial() else each for each in spec.placements)
    strides = tuple(math.prod(max(size, 1) for size in spec.shape[dim + 1 :]) for dim in range(len(spec.shape)))
    return type(spec)(spec.mesh, placements, spec.tensor_meta._replace(stride=strides))


def gradient_spec(spec: Any) -> Any:
    """A local gradient always means this one: placed like its tensor, except that it is never partial."""
    return _gradient_spec(spec, id(spec.mesh))


class _Unwrap(torch.autograd.Function):
    """`to_local`, with a backward that takes a tenth of the time."""

    @staticmethod
    def forward(ctx: Any, dtensor: Any) -> Any:
        ctx.spec = dtensor._spec
        ctx.set_materialize_grads(False)
        return dtensor._local_tensor.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return grads[0] if grads[0] is None else wrapped(grads[0].contiguous(), gradient_spec(ctx.spec))


def unwrapped(dtensor: Any) -> Any:
    """Its local tensor, from which gradients flow on."""
    if not dtensor.requires_grad:
        return dtensor._local_tensor.detach()
    with torch.enable_grad():
        return _Unwrap.apply(dtensor)  # type: ignore[no-untyped-call]


def rewrapped(local: torch.Tensor, spec: Any) -> Any:
    """The other way round."""
    with torch.set_grad_enabled(local.requires_grad):
        return module().DTensor.from_local(local, spec.mesh, spec.placements, shape=spec.shape, stride=spec.stride)
