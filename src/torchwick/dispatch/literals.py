"""The calls that copy Python numbers into a tensor, before the dispatcher sees anything."""

from __future__ import annotations

from typing import Any

import torch

from torchwick.ir.graph import map_leaves
from torchwick.ir.symbolic import specialised
from torchwick.ir.symint import TORCH_NUMBERS, from_torch

_KINDS = ("", "Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")
TENSOR_CLASSES = frozenset(f"{kind}Tensor" for kind in _KINDS)

_OF_SIZES_OR_NUMBERS = TENSOR_CLASSES | {"new"}
_OF_NUMBERS = frozenset(["tensor", "as_tensor", "asarray", "new_tensor"])
_INDEXING = frozenset(["__getitem__", "__setitem__"])
FROM_DATA = _OF_NUMBERS | _OF_SIZES_OR_NUMBERS | _INDEXING  # by name


def with_static_data(name: str, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Specialises each symbolic number that the call would copy. PyTorch would do so too, but cut it to 32 bits."""
    if name in _OF_NUMBERS:
        return _static(args), _static(kwargs)
    if name in _OF_SIZES_OR_NUMBERS:  # bare numbers, or a `torch.Size`, are sizes
        return tuple(map(_static_sequence, args)), kwargs
    if name in _INDEXING:
        tensor, key, *value = args
        key = tuple(map(_static_sequence, key)) if type(key) is tuple else _static_sequence(key)
        return (tensor, key, *map(_static_sequence, value)), kwargs
    return args, kwargs


def _static(tree: Any) -> Any:
    tree = map_leaves(torch.Size, lambda sizes: torch.Size(map(int, sizes)), tree)
    return map_leaves(TORCH_NUMBERS, lambda number: specialised(from_torch(number)), tree)


def _static_sequence(argument: Any) -> Any:
    return _static(argument) if type(argument) in (list, tuple) else argument
