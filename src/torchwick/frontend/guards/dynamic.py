"""Which sizes and numbers vary. Each is taken to be fixed until a second value turns up."""

from __future__ import annotations

import collections
import contextlib
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
import torch

from torchwick.ir.types import TensorType

LARGEST_INT = 2**62
# Schedulers change it, often only after many steps. Waiting for that would cost one more compile.
_LEARNING_RATE = re.compile(r"param_groups\[-?\d+\]\.lr$")


class DynamicValues:
    """What the captures at one place have seen, by the way that the program reaches each value."""

    def __init__(self, dynamic: bool | None = None) -> None:
        self.dynamic = dynamic
        self.expects_sequences = False  # tensors of integers are token ids, whose sizes vary from the first call
        self.varying_result: str | None = None  # the label of a value whose numbers vary from the first call
        self._first: dict[Any, Any] = {}
        self._first_sizes: set[int] = set()  # of those that vary
        self._varying: set[Any] = set()
        self._present: dict[Any, Any] = {}
        self._declared: Mapping[int, Mapping[int, Any]] = {}  # by the id of a tensor: a key for each size that varies

    def earlier(self, key: Any, value: Any) -> Any:
        """For something that varies, the first value that it had; otherwise None."""
        self._present.setdefault(key, value)
        first = self._first.get(key, value)
        if self.dynamic is not False and type(first) is type(value) and first != value:
            self._varying.add(key)
        return first if key in self._varying else None

    def end_capture(self) -> None:
        self._first = self._present | self._first
        self._present = {}

    @contextlib.contextmanager
    def declaring(self, varying: Mapping[int, Mapping[int, Any]]) -> Iterator[None]:
        self._declared = varying
        try:
            yield
        finally:
            self._declared = {}

    def summary(self) -> str:
        """Equal for histories from which captures would be alike."""
        varying = sorted(map(repr, self._varying))
        return repr((self._first, varying, list(self._declared.values()), self.expects_sequences, self.varying_result))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_declared": {}}

    def absorb(self, other: DynamicValues) -> None:
        self._first = other._first | self._first
        self._varying |= other._varying
        self._first_sizes |= other._first_sizes

    def number_varies(self, label: str, value: Any, is_argument: bool) -> bool:
        """A float of zero or NaN never does, since equality cannot guard it."""
        if type(value) in (float, numpy.float64) and self.dynamic is not False and _LEARNING_RATE.search(label):
            return bool(0 < abs(value) < math.inf)
        if type(value) not in (int, float) or not label or label.endswith("()"):
            return False
        varies = self.earlier(label, value) is not None or bool(self.dynamic and is_argument)
        varies |= self.dynamic is None and bool(self.varying_result and label.startswith(self.varying_result))
        return varies and (abs(value) < LARGEST_INT if type(value) is int else 0 < abs(value) < math.inf)

    def _is_likely_to_vary(self, key: Any, size: int, tensor: torch.Tensor) -> bool:
        """For a size that is new here. A cache first turns up with the length that an earlier call's input had."""
        if self.dynamic is not None or size < 2 or key in self._first:
            return False
        holds_ids = self.expects_sequences and tensor.dtype in (torch.int64, torch.int32)
        return holds_ids or (bool(self._first) and size in self._first_sizes)

    def takes_gradients(self, tensor: torch.Tensor) -> bool:
        return tensor.requires_grad

    def tensor_type(self, label: str, tensor: torch.Tensor, symbol: Any) -> TensorType | None:
        """None if nothing about it varies. `symbol(key, example, method, dim)` gives one symbol for each key.

        Sizes that have changed in step share a symbol, so that a model's layers stay alike.
        """
        type = TensorType.of(tensor)
        seen = collections.Counter[Any]()
        is_given = not isinstance(tensor, torch.nn.Parameter) and not label.startswith("self.")
        everything = self.dynamic and is_given

        def vary(part: str, dim: int, number: int) -> int:
            if part == "size" and is_given and self._is_likely_to_vary((label, type.ndim, part, dim), number, tensor):
                self._varying.add((label, type.ndim, part, dim))
            first = self.earlier((label, type.ndim, part, dim), number)
            if part == "size" and first is not None and first >= 2:
                self._first_sizes.add(first)
            if part == "size" and number >= 2 and (key := self._declared.get(id(tensor), {}).get(dim)):
                self._varying.add((label, type.ndim, part, dim))
                seen[key] += 1
                return symbol(key, number, part, dim)  # type: ignore[no-any-return]
            if number < 2 or (first is None and not everything) or (part == "stride" and type.is_dense):
                return number
            seen[first, number] += 1
            return symbol((first, number, seen[first, number]), number, part, dim)  # type: ignore[no-any-return]

        shape = tuple(vary("size", dim, size) for dim, size in enumerate(type.shape))
        strides = tuple(vary("stride", dim, stride) for dim, stride in enumerate(type.strides))
        if not seen and not any((label, type.ndim, "stride", dim) in self._varying for dim in range(type.ndim)):
            return None
        if type.is_dense:
            strides = type.dense_strides_for(shape)
        return type._replace(shape=shape, strides=strides)
