"""The argument `dynamic` of `export` and `warm_up`: which dimensions vary, and within what ranges."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torchwick.ir.symbolic import Symbolic
from torchwick.ir.types import TensorType, dense_strides

LARGEST_PROBE = 2**25  # elements of the arguments, for a size that is only tried


class Group(NamedTuple):
    """Dimensions that vary in step: those inside one argument that have the same position and example."""

    argument: str
    dim: int
    example: int
    least: int
    most: int | None
    is_named: bool  # the user asked for it, so it is an error if the model fixes it

    def allows(self, size: int) -> bool:
        return self.least <= size <= (math.inf if self.most is None else self.most)


Groups = list[dict[int, Group]]  # for each input, by dimension
Sizes = dict[Group, int]


def declared(dynamic: Any, arguments: Mapping[str, Sequence[int]], examples: Sequence[torch.Tensor]) -> Groups:
    """`arguments` has, for each name, the places among the examples of the tensors in it."""
    if type(dynamic) is not bool and not isinstance(dynamic, Mapping):
        raise TypeError(f"`dynamic` must be a bool, or a dict from argument name to dimensions, not {dynamic!r}")
    groups: Groups = [{} for _ in examples]
    for name, dims in (dict.fromkeys(arguments, dynamic) if type(dynamic) is bool else dynamic).items():
        if name not in arguments:
            raise ValueError(f"`dynamic` names `{name}`, but the arguments are ({', '.join(arguments)})")
        inputs = arguments[name]
        if not inputs and dims and type(dynamic) is not bool:
            raise ValueError(f"`{name}` holds no tensor, so it has no dimension that could vary")
        for dim, bounds in _ranges(name, dims, [examples[position].ndim for position in inputs]).items():
            having = [position for position in inputs if -examples[position].ndim <= dim < examples[position].ndim]
            if not having:
                raise ValueError(f"`dynamic` names dimension {dim} of `{name}`, which has no such dimension")
            for position in having:
                shape = examples[position].shape
                group = Group(name, dim % len(shape), shape[dim], *bounds, is_named=dims is not True)
                if group.allows(group.example):
                    groups[position][group.dim] = group
                elif group.is_named:
                    raise ValueError(f"dimension {dim} of `{name}` is {shape[dim]} in the example, outside its range")
    return [dict(sorted(dims.items())) for dims in groups]


def _ranges(name: str, dims: Any, ranks: list[int]) -> dict[int, tuple[int, int | None]]:
    if dims is None or type(dims) is bool:
        dims = range(max(ranks, default=0) if dims else 0)
    elif type(dims) is int:
        dims = [dims]
    if isinstance(dims, list | tuple | set | range) and all(type(dim) is int for dim in dims):
        dims = dict.fromkeys(dims)
    if not isinstance(dims, Mapping) or not all(type(dim) is int for dim in dims):
        raise TypeError(f"`dynamic` takes for `{name}` a list of dimensions, or a dict from dimension to (min, max)")
    return {dim: _bounds(name, dim, bounds) for dim, bounds in dims.items()}


def _bounds(name: str, dim: int, bounds: Any) -> tuple[int, int | None]:
    if isinstance(bounds, range) and bounds.step == 1:
        bounds = bounds.start, bounds.stop - 1
    bounds = (None, None) if bounds is None else bounds
    if isinstance(bounds, tuple | list) and len(bounds) == 2 and all(n is None or type(n) is int for n in bounds):
        least = 1 if bounds[0] is None else bounds[0]
        most = bounds[1]
        if 0 <= least <= (least if most is None else most):
            return least, most
    raise ValueError(f"the range of dimension {dim} of `{name}` must be None or (min, max), not {bounds!r}")


def resized(example: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Repeats or cuts the example's values, which a capture may look at."""
    type = TensorType.of(example)
    values = example.detach()
    for dim, (old, new) in enumerate(zip(example.shape, shape)):
        if old != new:
            positions = torch.arange(new, device=example.device) % max(old, 1)
            values = values.index_select(dim, positions) if values.numel() else example.new_zeros(shape)
    order = type.order if type.is_dense and not type.is_contiguous else None
    return (
        values.new_empty_strided(shape, dense_strides(shape, order)).copy_(values).requires_grad_(example.requires_grad)
    )


def edges_of(guard: Symbolic) -> Iterator[int]:
    """The sizes around which a comparison may change its answer."""
    difference = guard.comparison[1] - guard.comparison[2] if guard.comparison else None
    terms = (difference.terms or {}) if type(difference) is Symbolic else {}
    for factor in (factor for atoms, factor in terms.items() if atoms):
        edge = abs(terms.get((), 0) // factor)
        yield from (size for size in (edge - 1, edge, edge + 1) if 1 < size <= LARGEST_PROBE)
