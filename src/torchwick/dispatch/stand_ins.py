"""Types for a call that no rule covers, from eager's own kernel on made-up data."""

from __future__ import annotations

import contextlib
import functools
import traceback
from collections.abc import Iterable
from typing import Any

import torch

from torchwick.dispatch.fake_tensor import require_typed
from torchwick.dispatch.randomness import RandomState
from torchwick.dispatch.schema import OnCopies, argument, behaviour, is_custom, with_written_results, written_arguments
from torchwick.errors import NeedsData, Unsupported
from torchwick.host import background, torch_private
from torchwick.ir.graph import leaves, map_leaves
from torchwick.ir.types import CPU, TensorType
from torchwick.ops.table import PRIMITIVES, Call, Kind

_META = torch.device("meta")
_LARGEST_FRUGAL_STAND_IN = 2**18


def types_from_eager(call: Call, *, trust_errors: bool) -> Any:
    """The result's types, or eager's exception.

    A kernel may reject the made-up data and not the call. So, unless `trust_errors`, other data gets a turn, and then
    the meta kernel, which comes last because it is slow to load and not always right about strides.
    """
    if behaviour(call.op).is_random and background.is_in_a_job():  # a trial would draw beside the program
        return _run_on_meta(call)
    try:
        return _run(call, integer_fill=0)
    except Exception:
        with contextlib.suppress(Exception):
            return _run(call, integer_fill=1)
        if not trust_errors:
            with contextlib.suppress(Exception):
                return _run_on_meta(call)
        raise


def types_without_memory(call: Call, *, trust_errors: bool) -> Any:
    """Asks the meta kernel first, and lets the real one have the last word only where everything is small."""
    op = call.op
    given = list(leaves(TensorType, call[1:]))
    may_run = _are_small(given)
    if behaviour(op).is_random and behaviour(op).writes and len(given) == 1:  # initialisers, which need no meta kernel
        _run(Call(op, (TensorType.dense(given[0].dtype, ()), *call.args[1:]), call.kwargs), integer_fill=0)
        return given[0]
    try:
        types = _run_on_meta(call)
    except Exception as error:
        if may_run:
            return types_from_eager(call, trust_errors=trust_errors)
        if isinstance(error, NotImplementedError):
            raise _unknown_types(op) from error
        raise
    if may_run and _are_small(leaves(TensorType, types)):
        return types_from_eager(call, trust_errors=trust_errors)
    if op in PRIMITIVES and PRIMITIVES[op].kind is Kind.MATMUL and len({type.dtype for type in given}) > 1:
        _run(_shrunk(call), integer_fill=0)  # meta kernels accept mixtures of dtypes that real ones reject
    return types


def types_of_custom_op(call: Call) -> Any:
    """Only from a kernel that was registered for this purpose. The op's real one is never tried."""
    op, args, kwargs = call
    if isinstance(op, OnCopies):
        result = with_written_results(op.op, (), {}, types_of_custom_op(Call(op.op, args, kwargs)))
        return result, [target._replace(offset=0) for target in _written_types(op.op, args, kwargs)]
    if not torch_private.has_meta_kernel(op):
        raise _unknown_types(op)
    try:
        return _run_on_meta(call)
    except Exception as error:
        if any(frame.f_code is torch.library.get_ctx.__code__ for frame, _ in traceback.walk_tb(error.__traceback__)):
            raise NeedsData(op) from error  # it asked for a size that depends on the data
        if isinstance(error, NotImplementedError) or _lacks_fake_kernel(error):
            raise _unknown_types(op) from error
        raise


def _lacks_fake_kernel(error: Exception) -> bool:
    """`custom_op` always registers a meta kernel, which itself raises if it has been given no function to call."""
    *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
    return innermost.f_globals is torch.library.custom_op.__globals__


def _written_types(op: Any, args: Any, kwargs: Any) -> list[TensorType]:
    return list(leaves(TensorType, [argument(slot, args, kwargs) for slot in behaviour(op).writes]))


def _unknown_types(op: Any) -> Unsupported:
    remedy = "Give it a meta kernel, for example with torch.library.register_fake."
    return Unsupported(f"the types of the results of `{op}` are unknown", remedy)


def _are_small(types: Iterable[TensorType]) -> bool:
    return all(type.offset + max(type.span, type.numel) <= _LARGEST_FRUGAL_STAND_IN for type in types)


def _shrunk(call: Call) -> Call:
    def shrink(type: TensorType) -> TensorType:
        return TensorType.dense(type.dtype, [min(size, 1) for size in type.shape])

    return Call(call.op, *map_leaves(TensorType, shrink, call[1:]))


def _stand_in(type: TensorType, integer_fill: int) -> torch.Tensor:
    fill = 1 if type.dtype.is_floating_point or type.dtype.is_complex else integer_fill
    memory = torch.full([type.offset + type.span], fill, dtype=type.dtype, device=type.device)
    tensor = memory.as_strided(type.shape, type.strides, type.offset)
    torch_private.set_conj(tensor, type.conj)
    torch_private.set_neg(tensor, type.neg)
    return tensor


def _type(tensor: torch.Tensor) -> TensorType:
    require_typed(tensor)
    return TensorType.of(tensor, int(tensor.storage_offset()) if tensor.layout == torch.strided else 0)


def _run(call: Call, integer_fill: int) -> Any:
    if any(type.layout is not torch.strided for type in leaves(TensorType, call[1:])):
        raise Unsupported("sparse tensors cannot be captured")
    with torch_private.dispatch_disabled(), torch_private.functions_disabled():
        return _run_unobserved(call, integer_fill)


def _run_unobserved(call: Call, integer_fill: int) -> Any:
    op = call.op
    about = behaviour(call.op)
    args, kwargs = map_leaves(TensorType, functools.partial(_stand_in, integer_fill=integer_fill), call[1:])
    given = list(leaves(torch.Tensor, (args, kwargs)))
    types = [_type(tensor) for tensor in given]
    random_state = RandomState.used_by(call[1:]) if about.is_random else None
    try:
        # Without a tensor to dispatch on, a plain call would reach the real kernel.
        result = torch_private.call_meta_kernel(op, args, kwargs) if is_custom(op) else op(*args, **kwargs)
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
        is_new = tensor.layout == torch.strided and not any(tensor is target for target in written)
        if is_new and any(tensor.untyped_storage() is storage for storage in storages):
            raise Unsupported(f"`{op}` returns shared memory, though its schema says otherwise")


def _run_on_meta(call: Call) -> Any:
    device = call.kwargs.get("device") or next((type.device for type in leaves(TensorType, call[1:])), CPU)
    args, kwargs = map_leaves(TensorType, lambda type: type._replace(device=_META), call[1:])
    if "device" in (argument.name for argument in torch_private.schema(call.op).arguments if argument.kwarg_only):
        kwargs["device"] = _META
    kwargs = {key: None if isinstance(value, torch.Generator) else value for key, value in kwargs.items()}
    result = _run(Call(call.op, args, kwargs), integer_fill=0)
    return map_leaves(TensorType, lambda type: type._replace(device=device), result)
