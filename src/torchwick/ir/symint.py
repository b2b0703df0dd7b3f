"""Symbolic numbers inside `torch.SymInt` and its kin, in which form PyTorch's C++ and the program handle them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from torchwick.errors import Unsupported
from torchwick.ir.symbolic import Symbolic, apply, example_of, negated, specialised
from torchwick.ir.types import TensorType

TORCH_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_COPIES_DATA = "tensor_new.cpp"  # where PyTorch cuts a symbolic int to 32 bits

# PyTorch's names for our operators.
_OPERATORS = {name: name for name in ("add", "sub", "mul", "mod", "eq", "ne", "lt", "le", "gt", "ge", "and_", "or_")}
_OPERATORS |= {
    name: name for name in ("lshift", "rshift", "abs", "floor", "ceil", "trunc", "floordiv", "truediv", "pow")
}
_OPERATORS |= {"int_floordiv": "floordiv", "int_truediv": "truediv", "float_truediv": "truediv"}
_OPERATORS |= {"float_pow": "pow", "pow_by_natural": "pow", "sym_and": "and_", "sym_or": "or_"}
_OPERATORS |= {"bitwise_and": "and_", "bitwise_or": "or_", "bitwise_xor": "xor"}
_OPERATORS |= {"sym_min": "min", "sym_max": "max", "sym_float": "float", "sym_int": "trunc"}


class _Node:
    """The object that PyTorch asks about a symbolic number. `value` may also be a plain one."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def is_int(self) -> bool:
        return type(example_of(self.value)) is int

    def is_float(self) -> bool:
        return type(example_of(self.value)) is float

    def is_bool(self) -> bool:
        return type(example_of(self.value)) is bool

    def is_constant(self) -> bool:
        return type(self.value) is not Symbolic

    def is_nested_int(self) -> bool:
        return False

    def has_hint(self) -> bool:
        return True

    def maybe_as_int(self) -> int | None:
        return self.value if type(self.value) is int else None

    def statically_known_true(self, *place: Any) -> bool:
        return self.value is True

    def _truth(self, *place: Any) -> bool:
        return bool(self.value)

    def _specialised(self, *place: Any) -> Any:
        return specialised(self.value)

    def guard_int(self, file: str = "", line: int = 0) -> Any:
        number = specialised(self.value)
        if file.endswith(_COPIES_DATA) and not -(2**31) <= number < 2**31:
            cause = "a tensor is made from a list with a dynamic int of more than 32 bits"
            raise Unsupported(cause, "Use torch.tensor.")
        return number

    def _wrap(self, number: Any) -> _Node:
        return _Node(number)

    def _itself(self) -> _Node:
        return self

    def _graph_repr(self) -> str:
        if type(self.value) is Symbolic:
            self.value.scope.shown.add(repr(self.value))
        return repr(self.value)

    bool_ = guard_bool = guard_or_false = guard_or_true = guard_size_oblivious = expect_true = _truth
    int_ = guard_float = _specialised
    wrap_int = wrap_float = wrap_bool = _wrap
    clone = pos = _itself
    str = _graph_repr

    def neg(self) -> _Node:
        return _Node(-self.value)

    def round(self, digits: int | None = None) -> _Node:
        return _Node(apply("round", self.value, *([] if digits is None else [digits])))

    def is_integer(self) -> _Node:
        return _Node(apply("eq", apply("mod", self.value, 1), 0))

    def sym_sqrt(self) -> _Node:
        return _Node(apply("pow", self.value, 0.5))

    def sym_not(self) -> _Node:
        return _Node(negated(self.value))

    def sym_ite(self, then: _Node, otherwise: _Node) -> _Node:
        return then if self.value else otherwise

    def _has_layout(self, sizes: list[_Node], strides: list[_Node], test: Callable[[TensorType], bool]) -> _Node:
        shape, steps = (tuple(node.value for node in nodes) for nodes in (sizes, strides))
        return _Node(test(TensorType(torch.float32, shape, steps)))


def _operate(op: str, *nodes: _Node) -> _Node:
    return _Node(apply(op, *[node.value for node in nodes]))


_LAYOUT_TESTS: dict[str, Callable[[TensorType], bool]] = {
    "is_contiguous": lambda type: type.is_contiguous,
    "is_non_overlapping_and_dense": lambda type: type.is_dense,
    "is_channels_last_contiguous_2d": lambda type: type.ndim == 4 and type.is_dense_channels_last,
    "is_channels_last_contiguous_3d": lambda type: type.ndim == 5 and type.is_dense_channels_last,
    "is_channels_last_strides_2d": lambda type: type.ndim == 4 and type.looks_channels_last,
    "is_channels_last_strides_3d": lambda type: type.ndim == 5 and type.looks_channels_last,
}

for _name, _op in _OPERATORS.items():
    setattr(_Node, _name, lambda *nodes, _op=_op: _operate(_op, *nodes))
for _name, _test in _LAYOUT_TESTS.items():
    setattr(_Node, _name, functools.partialmethod(_Node._has_layout, test=_test))


class HashableSize(torch.SymInt):
    """Programs use sizes as keys of caches, which a plain `SymInt` refuses to be."""

    def __hash__(self) -> int:
        return hash(int(self))

    def __format__(self, spec: str) -> str:
        return format(int(self), spec) if spec else str(self)


def for_torch(number: Any) -> Any:
    if type(number) is not Symbolic:
        return number
    return (HashableSize, *TORCH_NUMBERS[1:])[(int, float, bool).index(type(number.example))](_Node(number))


def from_torch(number: Any) -> Any:
    return number.node.value if isinstance(number, TORCH_NUMBERS) else number


def type_of(tensor: torch.Tensor) -> TensorType:
    """Of a real tensor, whose offset counts as zero, or of a fake."""
    type: TensorType | None = getattr(tensor, "tensor_type", None)
    return type or TensorType.of(tensor)
