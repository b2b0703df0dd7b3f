"""Takes nested arguments and results apart. Beyond pytrees, it opens any plain object that holds tensors."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from torchwick.host.torch_private import pytree


class Structure(NamedTuple):
    tree: Any
    objects: tuple[tuple[type, Structure] | None, ...]  # for each leaf of the tree, how it was opened further

    def rebuilt(self, leaves: Iterable[Any]) -> Any:
        given = iter(leaves)
        return pytree.tree_unflatten(
            [_rebuilt_object(*how, given) if how else next(given) for how in self.objects], self.tree
        )


def _rebuilt_object(cls: Any, structure: Structure, leaves: Iterator[Any]) -> Any:
    if cls is torch.Size:
        return cls(structure.rebuilt(leaves))
    made: Any = cls.__new__(cls)
    vars(made).update(structure.rebuilt(leaves))
    return made


def flatten(
    nested: Any, is_leaf: Callable[[Any], bool] = lambda part: False, ancestors: tuple[Any, ...] = ()
) -> tuple[list[Any], Structure]:
    # A pytree would turn a Size into a tuple.
    tips, tree = pytree.tree_flatten(nested, lambda part: type(part) is torch.Size or is_leaf(part))
    leaves: list[Any] = []
    objects: list[tuple[type, Structure] | None] = []
    for tip in tips:
        opens = type(tip) is torch.Size or (
            not is_leaf(tip) and _is_plain_object(tip) and not any(tip is outer for outer in ancestors)
        )
        if opens:
            inner, structure = flatten(
                tuple(tip) if type(tip) is torch.Size else dict(vars(tip)), is_leaf, (*ancestors, tip)
            )
            opens = type(tip) is torch.Size or any(isinstance(leaf, torch.Tensor) for leaf in inner)
        leaves += inner if opens else [tip]
        objects.append((type(tip), structure) if opens else None)
    return leaves, Structure(tree, tuple(objects))


def _is_plain_object(value: Any) -> bool:
    if isinstance(value, torch.Tensor | torch.nn.Module) or not hasattr(value, "__dict__"):
        return False
    cls: Any = type(value)
    return cls.__new__ is object.__new__ or cls is types.SimpleNamespace


def is_same_constant(first: Any, second: Any) -> bool:
    """For leaves that are no tensors. 1 is not 1.0, and 0.0 is not -0.0."""
    if first is second or type(first) is not type(second):
        return first is second
    return repr(first) == repr(second) if isinstance(first, float | complex) else (first == second) is True
