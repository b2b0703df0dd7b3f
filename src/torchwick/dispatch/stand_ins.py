"""Types for a call that no rule covers, from eager's own kernel on made-up data."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch

from torchwick import torch_private
from torchwick.dispatch.fake_tensor import require_strided
from torchwick.dispatch.randomness import RandomState
from torchwick.dispatch.schema import behaviour, written_arguments
from torchwick.errors import Unsupported
from torchwick.ir.graph import leaves, map_leaves
from torchwick.ir.types import CPU, TensorType
from torchwick.ops.table import Call

_META = torch.device("meta")


def types_from_eager(call: Call, *, trust_errors: bool) -> Any:
    """The result's types, or eager's exception.

    A kernel may reject the made-up data and not the call. So, unless `trust_errors`, other data gets a turn, and then
    the meta kernel, which comes last because it is slow to load and not always right about strides.
    """
    try:
        return _run(call, integer_fill=0)
    except Exception:
        with contextlib.suppress(Exception):
            return _run(call, integer_fill=1)
        if not trust_errors:
            with contextlib.suppress(Exception):
                return _run_on_meta(call)
        raise


def _stand_in(type: TensorType, integer_fill: int) -> torch.Tensor:
    fill = 1 if type.dtype.is_floating_point or type.dtype.is_complex else integer_fill
    memory = torch.full([type.offset + type.span], fill, dtype=type.dtype, device=type.device)
    tensor = memory.as_strided(type.shape, type.strides, type.offset)
    torch_private.set_conj(tensor, type.conj)
    torch_private.set_neg(tensor, type.neg)
    return tensor


def _type(tensor: torch.Tensor) -> TensorType:
    require_strided(tensor)
    return TensorType.of(tensor, int(tensor.storage_offset()))


def _run(call: Call, integer_fill: int) -> Any:
    op, about = call.op, behaviour(call.op)
    args, kwargs = map_leaves(TensorType, functools.partial(_stand_in, integer_fill=integer_fill), call[1:])
    given = list(leaves(torch.Tensor, (args, kwargs)))
    types = [_type(tensor) for tensor in given]
    random_state = RandomState.used_by(call[1:]) if about.is_random else None
    try:
        result = op(*args, **kwargs)
    finally:
        if random_state:
            random_state.restore()
    if not about.changes_metadata and [_type(tensor) for tensor in given] != types:
        raise Unsupported(f"`{op}` resizes one of its arguments", "Pass a tensor of the right shape, or none.")
    if not about.is_view:
        _require_fresh(op, result, given, written_arguments(op, args, kwargs))
    if isinstance(result, bool | int | float | complex):
        raise Unsupported(f"`{op}` returns a Python value")
    return map_leaves(torch.Tensor, _type, result)


def _require_fresh(op: Any, result: Any, given: list[torch.Tensor], written: list[torch.Tensor]) -> None:
    storages = [tensor.untyped_storage() for tensor in given]
    for tensor in leaves(torch.Tensor, result):
        require_strided(tensor)
        if not any(tensor is target for target in written):
            if any(tensor.untyped_storage() is storage for storage in storages):
                raise Unsupported(f"`{op}` returns shared memory, though its schema says otherwise")
            storages.append(tensor.untyped_storage())


def _run_on_meta(call: Call) -> Any:
    device = next((type.device for type in leaves(TensorType, call[1:])), CPU)
    args, kwargs = map_leaves(TensorType, lambda type: type._replace(device=_META), call[1:])
    kwargs = {key: None if isinstance(value, torch.Generator) else value for key, value in kwargs.items()}
    result = _run(Call(call.op, args, kwargs), integer_fill=0)
    return map_leaves(TensorType, lambda type: type._replace(device=device), result)
