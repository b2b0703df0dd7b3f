"""Whether a graph applies to some tensors, which layouts it wants them in, and why not."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torchwick.errors import GuardFailed, describe
from torchwick.host.pysource import FunctionWriter, tuple_of
from torchwick.ir import graph as ir
from torchwick.ir.symbolic import FUNCTIONS, Symbolic, substituted
from torchwick.ir.symint import type_of
from torchwick.ops.primitives import PrimitiveOp

_REMEDY = "Export it again with inputs like these, and declare in `dynamic` the dimensions that vary."


class Limit(NamedTuple):
    """The declared range of one dimension of one input."""

    input: int
    dim: int
    least: int
    most: int | None


def _readers(graph: ir.Graph) -> dict[Symbolic, tuple[int, str, int]]:
    """Where each symbol of the inputs is first found."""
    found: dict[Symbolic, tuple[int, str, int]] = {}
    for part in ("size", "stride"):
        for position, value in enumerate(graph.inputs):
            for dim, number in enumerate[Any](value.type.shape if part == "size" else value.type.strides):
                if type(number) is Symbolic and number.is_symbol:
                    found.setdefault(number, (position, part, dim))
    return found


def layouts_for(graph: ir.Graph) -> Callable[..., Any]:
    """A function of the inputs' shapes. It gives None if the graph does not apply to them, and otherwise the strides
    that each input must have, or None for one that may have any. Guards on strides are left to the replay."""
    writer = FunctionWriter("layouts", FUNCTIONS)
    names = [f"shape{n}" for n in range(len(graph.inputs))]
    sizes = {symbol: place for symbol, place in _readers(graph).items() if place[1] == "size"}

    def is_known(numbers: Any) -> bool:
        return all(number.symbols <= sizes.keys() for number in ir.leaves(Symbolic, numbers))

    def require(condition: str) -> None:
        writer.lines.append(f"if not ({condition}): return")

    for symbol, (position, _, dim) in sizes.items():
        require(f"len({names[position]}) > {dim}")
        writer.lines.append(f"{symbol} = {names[position]}[{dim}]")
        require(f"{symbol} >= {symbol.bounds[0]}")
    for name, value in zip(names, graph.inputs):
        require(f"{name} == {tuple_of(map(repr, value.type.shape))}")
    for guard in filter(is_known, graph.guards):
        require(guard.text)
    strides = (tuple_of(map(repr, v.type.strides)) if is_known(v.type.strides) else "None" for v in graph.inputs)
    writer.lines.append(f"return {tuple_of(strides)}")
    return writer.build(names)


def has_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> bool:
    if tensor.layout is not torch.strided or tensor.stride() == strides:
        return True
    return all(size == 1 or have == want for size, have, want in zip(tensor.shape, tensor.stride(), strides))


def laid_out(tensor: torch.Tensor, strides: tuple[int, ...] | None) -> torch.Tensor:
    """A copy, if its strides are others."""
    if strides is None or has_strides(tensor, strides):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


@PrimitiveOp
def with_strides(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """For the operand of a kernel that cannot take any other."""
    if len(strides) != tensor.ndim:
        raise RuntimeError("a tensor needs one stride for each dimension")
    return laid_out(tensor, tuple(strides))


def require_in_range(graph: ir.Graph, limits: Sequence[Limit], tensors: Sequence[torch.Tensor]) -> None:
    for value, tensor in zip(graph.inputs, tensors):
        if tensor.dtype != value.type.dtype or tensor.ndim != value.type.ndim:
            raise _wrong_type(value, tensor)
    for position, dim, least, most in limits:
        size = tensors[position].shape[dim]
        if size < least or (most is not None and size > most):
            wanted = f"at least {least}" if most is None else f"from {least} to {most}"
            cause = f"dimension {dim} of `{graph.inputs[position].name}` must be {wanted}, and is {size}"
            raise GuardFailed(describe(cause, None, _REMEDY))


def _wrong_type(value: ir.Value, tensor: torch.Tensor, detail: str = "") -> GuardFailed:
    wanted, found = (type.contiguous() for type in (value.type, type_of(tensor)))
    dtypes = f" ({found.dtype} in place of {wanted.dtype})" if found.dtype != wanted.dtype else ""
    return GuardFailed(describe(f"`{value.name}` must be {wanted}{detail}, and is {found}{dtypes}", None, _REMEDY))


def why_not(graph: ir.Graph, tensors: Sequence[torch.Tensor]) -> GuardFailed:
    """For tensors of the right ranks that no variant takes. `graph` is the most general one."""
    return next(_objections(graph, tensors), GuardFailed(f"the program has no graph for these sizes\n  {_REMEDY}"))


def _objections(graph: ir.Graph, tensors: Sequence[torch.Tensor]) -> Iterator[GuardFailed]:
    readers = _readers(graph)
    numbers = {symbol: getattr(tensors[position], part)(dim) for symbol, (position, part, dim) in readers.items()}

    def legend(subject: Any) -> str:
        symbols = sorted({symbol for number in ir.leaves(Symbolic, subject) for symbol in number.symbols}, key=repr)
        places = ((symbol, *readers[symbol]) for symbol in symbols)
        listed = [f"{s} = {graph.inputs[n].name}.{part}({dim}) = {numbers[s]}" for s, n, part, dim in places]
        return f", where {', '.join(listed)}" if listed else ""

    for value, tensor in zip(graph.inputs, tensors):
        if tuple(substituted(size, numbers) for size in value.type.shape) != tensor.shape:
            yield _wrong_type(value, tensor, legend(value.type.shape))
    for guard, location in graph.guards.items():
        if not substituted(guard, numbers):
            yield GuardFailed(describe(f"the program assumes that {guard}{legend(guard)}", location, _REMEDY))
    for symbol, number in numbers.items():
        if number < symbol.bounds[0]:
            cause = f"the program has no graph for these sizes with {symbol} below {symbol.bounds[0]}{legend(symbol)}"
            yield GuardFailed(describe(cause, None, _REMEDY))
