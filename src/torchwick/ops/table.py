"""The op table, and the vocabulary in which its entries are written.

A rule covers only the calls that it is sure about, and declines the rest with `require`. A declined call gets its
types, or its exception, from eager's own kernel, and later runs on that kernel. So no rule restates an error message.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

from torchwick.host import torch_private
from torchwick.ir import scalar
from torchwick.ir.graph import leaves, map_leaves
from torchwick.ir.index import ZERO, Index, Point, Var
from torchwick.ir.scalar import Scalar
from torchwick.ir.symbolic import Symbolic
from torchwick.ir.symint import TORCH_NUMBERS, from_torch, type_of
from torchwick.ir.types import CPU, Shape, Size, TensorType
from torchwick.ops.domains import guard_domain

aten: Any = torch_private.aten

Definition = TypeVar("Definition", bound=Callable[..., Any])


class Kind(enum.Enum):
    VIEW = enum.auto()  # shares its operand's memory; its type says all there is to say
    POINTWISE = enum.auto()  # reads its operands at its own position, after broadcasting
    GATHER = enum.auto()  # reads its operands, if it has any, at computed positions
    REDUCTION = enum.auto()
    MATMUL = enum.auto()  # its element holds one `dot`
    ATTENTION = enum.auto()
    SCAN = enum.auto()
    COMPACTION = enum.auto()  # lists the positions at which its element is true
    QUANTIZE = enum.auto()  # makes one record of words from each group of its operand
    SCATTER = enum.auto()  # copies its first operand, and writes to the copy at computed positions
    EFFECT = enum.auto()  # a write or a check


class Declined(Exception):
    """A rule or decomposition does not cover these arguments."""


def require(holds: object) -> None:
    if not holds:
        raise Declined


class Call(NamedTuple):
    """An op and its arguments, with types in place of tensors."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def probe(self) -> torch.dtype:
        """The result's dtype, from eager's kernel on tiny tensors: exact, and no promotion table to keep.

        It leaves guards that keep each symbolic number among the values that the kernel accepts.
        """
        with torch_private.dispatch_disabled():
            arguments = map_leaves(TensorType, miniature, (self.args, self.kwargs))
        dtype = self._try(arguments, {})
        if dtype is None:
            raise Declined
        dtypes = {dtype, *(type.dtype for type in leaves(TensorType, self[1:]))}
        for number in dict.fromkeys(leaves(Symbolic, arguments)):
            guard_domain(number, functools.partial(self._accepts, arguments, number), dtypes)
        return dtype

    def _accepts(self, arguments: Any, number: Symbolic, value: Any) -> bool:
        return self._try(arguments, {number: value}) is not None

    def _try(self, arguments: Any, values: dict[Symbolic, Any]) -> torch.dtype | None:
        args, kwargs = map_leaves(Symbolic, lambda number: values.get(number, number.example), arguments)
        try:
            with torch_private.dispatch_disabled():
                dtype: torch.dtype = self.op(*args, **kwargs).dtype
        except Exception:
            return None
        return dtype


def require_accepted(op: Any, *args: Any, **kwargs: Any) -> None:
    """For a decomposition whose parts would take numbers that the op itself refuses."""
    arguments = map_leaves(TORCH_NUMBERS, from_torch, map_leaves(torch.Tensor, type_of, (args, kwargs)))
    Call(op, *arguments).probe()


def miniature(type: TensorType) -> torch.Tensor:
    """Some kernels skip their checks for a single element, so a larger tensor keeps more than one."""
    return torch.ones([2 if size > 1 else int(size) for size in type.shape], dtype=type.dtype, device=CPU)


class Operand:
    """A tensor argument as an element function sees it: index it to get an expression."""

    def __init__(self, type: TensorType, read: Callable[[Point], Scalar]) -> None:
        self.type = type
        self._read = read
        self.dtype = type.dtype
        self.shape = type.shape

    def __getitem__(self, point: Sequence[Index]) -> Scalar:
        """The element at `point`, broadcasting as PyTorch does."""
        if self.type.numel == 0:
            return scalar.const(0, self.dtype)
        aligned = point[len(point) - len(self.shape) :]
        return self._read(tuple(map(_broadcast, aligned, self.shape)))


def _broadcast(index: Index, size: Size) -> Index:
    """Asking whether a symbolic size is 1 leaves a guard, which an index that is known to fit has no need of."""
    return index if (type(size) is not int and index.is_within(size)) or size != 1 else ZERO


@dataclass(frozen=True)
class At:
    """The element that an element function is asked for."""

    type: TensorType
    point: Point
    new_var: Callable[[Size], Var]
    output: int = 0  # which result, for an op with several


class Tiling(NamedTuple):
    """A result seen as a batch of matrices: `point` is the element at these variables."""

    batch: tuple[Var, ...]
    row: Var
    column: Var
    point: Point


@dataclass(frozen=True)
class Primitive:
    kind: Kind
    rule: Callable[..., Any]  # (Call, *arguments) -> result types
    element: Callable[..., Any] | None = None  # (At, *arguments) -> Scalar
    tiling: Callable[..., Tiling] | None = None  # (At, *arguments), for a matmul
    precondition: Callable[..., torch.Tensor | None] | None = None  # (*arguments) -> what must be true of the data


PRIMITIVES: dict[Any, Primitive] = {}
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}
INTERNAL: set[Any] = set()  # these decompose into ops that only the back end has a use for


def primitive(*ops: Any, kind: Kind) -> Callable[[type], type]:
    """Registers a class whose static methods are the fields of a `Primitive`."""

    def register(definition: type) -> type:
        parts = {name: getattr(definition, name, None) for name in ("element", "tiling", "precondition")}
        PRIMITIVES.update(dict.fromkeys(ops, Primitive(kind, definition.rule, **parts)))  # type: ignore[attr-defined]
        return definition

    return register


def composite(*ops: Any, internal: bool = False) -> Callable[[Definition], Definition]:
    """Registers a function over tensors as the meaning of ops. It must give eager's strides too."""

    def register(definition: Definition) -> Definition:
        DECOMPOSITIONS.update(dict.fromkeys(ops, definition))
        INTERNAL.update(ops if internal else ())
        return definition

    return register


def wrap_dim(dim: int, ndim: int) -> int:
    """A dimension counted from the front. As in eager, a 0-d tensor accepts 0 and -1."""
    require(-max(ndim, 1) <= dim < max(ndim, 1))
    return dim % max(ndim, 1)


def replaced(items: Sequence[Any], position: int, *new: Any) -> tuple[Any, ...]:
    """`items` with one of them replaced by any number of others."""
    return (*items[:position], *new, *items[position + 1 :])


def per_dimension(setting: Sequence[int], count: int) -> Shape:
    """A window's size, stride or padding, which may be given once for all dimensions."""
    require(len(setting) in (1, count))
    return tuple(setting) * (count // len(setting))


def none_negative(*sizes: Size) -> bool:
    """`min` would compare symbolic sizes with each other, and guard their order."""
    return all(size >= 0 for size in sizes)
