"""The public table of decompositions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from torchwick.dispatch.inference import covers
from torchwick.errors import Error
from torchwick.host import torch_private
from torchwick.ir.graph import map_leaves
from torchwick.ir.symint import TORCH_NUMBERS, from_torch
from torchwick.ops import primitives
from torchwick.ops.table import DECOMPOSITIONS, INTERNAL, aten

Function = TypeVar("Function", bound=Callable[..., Any])
Table = dict[Any, Callable[..., Any]]


def _total(op: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """The op table's functions cover only the calls that they are sure about. This one leaves the rest to the op."""

    @functools.wraps(function)
    def decomposition(*args: Any, **kwargs: Any) -> Any:
        is_covered = covers(op, *map_leaves(TORCH_NUMBERS, from_torch, (args, kwargs)))
        return (function if is_covered else op)(*args, **kwargs)

    return decomposition


def _to_copy(x: torch.Tensor, **options: Any) -> Any:
    """A change of dtype, a change of device and a change of layout, each only where it is asked for."""
    if options.get("pin_memory") or {x.layout, options.get("layout") or x.layout} != {torch.strided}:
        return aten._to_copy.default(x, **options)
    dtype = options.get("dtype") or x.dtype
    device = torch.device(options.get("device") or x.device)
    format = options.get("memory_format") or torch.preserve_format
    result = x if dtype == x.dtype else primitives.convert(x, dtype)
    result = result if device == x.device else primitives.move(result, device)
    return result.clone(memory_format=format) if result is x or format != torch.preserve_format else result


_TABLE: Table = {
    op: _total(op, function)
    for op, function in DECOMPOSITIONS.items()
    if not isinstance(op, primitives.PrimitiveOp) and op not in INTERNAL
}
_TABLE[aten._to_copy.default] = _to_copy


def _overloads(op: Any) -> list[Any]:
    if isinstance(op, torch_private.OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    if not isinstance(op, torch_private.OpOverload):
        raise TypeError(f"a decomposition is for an op such as torch.ops.aten.silu, not for {op!r}")
    return [op]


def by_overload(table: Mapping[Any, Callable[..., Any]]) -> Table:
    return {overload: function for op, function in table.items() for overload in _overloads(op)}


def decompositions(*ops: Any) -> Table:
    """A new table from each named op, or all its overloads, to its decomposition. With no ops, it has them all."""
    table = {} if ops else dict(_TABLE)
    for op in ops:
        found = {overload: _TABLE[overload] for overload in _overloads(op) if overload in _TABLE}
        if not found:
            raise Error(f"there is no decomposition of `{op}`\n  Add one with torchwick.register_decomposition.")
        table |= found
    return table


def register_decomposition(op: Any) -> Callable[[Function], Function]:
    """A decorator that puts a function over tensors into the table that `decompositions` reads."""
    overloads = _overloads(op)

    def register(function: Function) -> Function:
        _TABLE.update(dict.fromkeys(overloads, function))
        return function

    return register
