"""What an op's schema says about aliasing and effects. It drives every layer's one generic handler."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchwick.host import torch_private
from torchwick.ir.types import TensorType
from torchwick.ops.primitives import PrimitiveOp, exact_copy
from torchwick.ops.table import PRIMITIVES, Kind, aten

Slot = tuple[int, str]  # an argument's position and name

RESIZING = (aten.resize_, aten.resize_as_)

# Aliasing and writes that the schemas leave out.
_UNDECLARED_VIEWS = (aten._unsafe_view.default, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default)
_RUNNING_STATISTICS: tuple[Slot, ...] = ((3, "running_mean"), (4, "running_var"))
_BATCH_NORMS = ("aten::native_batch_norm", "aten::cudnn_batch_norm", "aten::miopen_batch_norm")


@dataclass(frozen=True)
class Behaviour:
    is_view: bool = False  # its results share the memory of its first argument
    writes: tuple[Slot, ...] = ()
    returns: tuple[Slot | None, ...] = ()  # for each result, the written argument that it is
    changes_metadata: bool = False  # like `t_`
    is_random: bool = False
    reads_values: bool = False  # the data decides its result's shape, or it returns a Python value
    is_composite: bool = False
    is_batch_norm: bool = False  # in training it writes to its running statistics
    may_return: tuple[int, ...] = ()  # the arguments whose memory its results share on some runs


class TypedOp(PrimitiveOp):
    """An op outside the op table, which brings its own type rule and behaviour. It takes tensors and numbers."""

    def __init__(
        self, run: Callable[..., Any], name: str, type_rule: Callable[[tuple[Any, ...]], Any], about: Behaviour
    ) -> None:
        super().__init__(run, name)
        self.type_rule = type_rule  # from the arguments, with types in place of tensors
        self.behaviour = about


class Arrival(TypedOp):
    """Starts a backward pass in a joint graph. Its results are the gradients that autograd brings."""

    def __init__(self, types: Sequence[TensorType]) -> None:
        super().__init__(NotImplementedError, "torchwick.arrival", lambda args: tuple(types), Behaviour())


# By id, since an ATen op hashes in Python. Each entry holds its op, so that the id stays its own.
_behaviours: dict[int, tuple[Any, Behaviour]] = {}


def behaviour(op: Any) -> Behaviour:
    if known := _behaviours.get(id(op)):
        return known[1]
    if isinstance(op, TypedOp):
        return op.behaviour
    return _behaviours.setdefault(id(op), (op, _fixed_behaviour(op)))[1]


def _fixed_behaviour(op: Any) -> Behaviour:
    if isinstance(op, OnCopies):
        return Behaviour(is_random=behaviour(op.op).is_random)
    if isinstance(op, PrimitiveOp):
        return Behaviour(is_view=op in PRIMITIVES and PRIMITIVES[op].kind is Kind.VIEW)
    schema = torch_private.schema(op)
    written = [
        (frozenset(argument.alias_info.before_set), (position, argument.name))
        for position, argument in enumerate(schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]
    aliases = [result.alias_info for result in schema.returns]
    value_tags = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
    return Behaviour(
        is_view=op in _UNDECLARED_VIEWS or any(alias and not alias.is_write for alias in aliases),
        writes=tuple(slot for _, slot in written),
        returns=tuple(dict(written).get(frozenset(a.before_set)) if a and a.is_write else None for a in aliases),
        changes_metadata=torch.Tag.inplace_view in op.tags,
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
        reads_values=not value_tags.isdisjoint(op.tags)
        or op is aten._pack_padded_sequence.default,  # which lacks its tag
        is_composite=torch_private.is_composite(op),
        is_batch_norm=op.name() in _BATCH_NORMS,
    )


def is_custom(op: Any) -> bool:
    """Whether the op comes from outside ATen, so that running it may do anything."""
    return getattr(op.op if isinstance(op, OnCopies) else op, "namespace", "aten") != "aten"


def argument(slot: Slot, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[slot[0]] if slot[0] < len(args) else kwargs.get(slot[1])


def written_slots(op: Any, args: tuple[Any, ...]) -> tuple[Slot, ...]:
    about = behaviour(op)
    return _RUNNING_STATISTICS if about.is_batch_norm and args[5] else about.writes


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The tensors whose data or metadata a call changes."""
    found: list[Any] = []
    for slot in written_slots(op, args):
        target = argument(slot, args, kwargs)
        found += target if isinstance(target, list | tuple) else [] if target is None else [target]
    return found


def with_written_results(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
    """`result`, in which whatever the op returns of its own arguments is taken from these arguments."""
    returns = behaviour(op).returns
    if not any(returns):
        return result
    parts = [result] if len(returns) == 1 else result
    parts = [part if slot is None else argument(slot, args, kwargs) for part, slot in zip(parts, returns)]
    return parts[0] if len(returns) == 1 else tuple(parts)


def functional_twin(op: Any) -> Any:
    """For `add_`, the overload of `add` with the same arguments; None when there is none."""
    return None if isinstance(op, PrimitiveOp) else _find_twin(op)


@functools.cache
def _find_twin(op: Any) -> Any:
    if op.namespace != "aten" or behaviour(op).writes != ((0, "self"),):
        return None

    packet = getattr(torch.ops.aten, op.overloadpacket.__name__.removesuffix("_"), None)
    overloads = [getattr(packet, name) for name in packet.overloads()] if packet else []
    return next((twin for twin in overloads if _signature(twin) == _signature(op) and not behaviour(twin).writes), None)


@functools.cache
def without_out(op: Any) -> Any:
    """For `maximum.out`, the overload that returns its result instead; None when there is none."""
    if isinstance(op, PrimitiveOp) or op.namespace != "aten" or [name for _, name in behaviour(op).writes] != ["out"]:
        return None
    wanted = [part for part in _signature(op) if part[0] != "out"]
    overloads = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    return next((twin for twin in overloads if _signature(twin) == wanted and not behaviour(twin).writes), None)


def _signature(op: Any) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in torch_private.schema(op).arguments]


class OnCopies(PrimitiveOp):
    """The functional form of any op that writes: it writes to copies, and returns its result along with them."""

    def __init__(self, op: Any) -> None:
        super().__init__(self._run, str(op))
        self.op = op

    def _run(self, *args: Any, **kwargs: Any) -> tuple[Any, list[torch.Tensor]]:
        arguments = list(args)
        for slot in written_slots(self.op, args):
            target = argument(slot, args, kwargs)
            copy = [*map(exact_copy, target)] if isinstance(target, list) else _copy_of_optional(target)
            if slot[0] < len(args):
                arguments[slot[0]] = copy
            else:
                kwargs[slot[1]] = copy
        result = self.op(*arguments, **kwargs)
        return with_written_results(self.op, (), {}, result), written_arguments(self.op, tuple(arguments), kwargs)


def _copy_of_optional(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else exact_copy(tensor)


on_copies: Callable[[Any], OnCopies] = functools.cache(OnCopies)
