"""The layer that answers each op with fakes of the types that eager would return."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any

import torch

from torchwick.dispatch import inference, schema
from torchwick.dispatch.fake_tensor import FakeTensor, Memory
from torchwick.dispatch.handler import Args, Kwargs
from torchwick.errors import Unsupported
from torchwick.host import torch_private
from torchwick.ir.graph import leaves, map_leaves
from torchwick.ir.symbolic import Scope, Symbolic, example_of, is_same, specialised, substituted
from torchwick.ir.types import CPU, TensorType, dense_strides
from torchwick.ops.table import Call, aten

_LARGEST_LITERAL = 64
# Ops whose results have the shape of their operand, and those that take a count for one of its dimensions.
_OF_ONE_SHAPE = aten.sort, aten.cummax, aten.cummin, aten.cumprod, aten.logcumsumexp
_COUNTED = aten.topk, aten.multinomial


@dataclass(frozen=True)
class Faking:
    frugal: bool = False  # it never allocates at full size
    folds_literals: bool = False  # it computes small tensors that depend on no input, so that Python may read them
    scope: Scope | None = None  # where sizes that no rule gives may get symbols of their own
    guesses_sizes: bool = False  # without one, they may be taken for sizes of the operands
    shares_storage: bool = False  # so that PyTorch itself sees which fakes alias

    def handle(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        about = schema.behaviour(op)
        fakes = list(leaves(FakeTensor, (args, kwargs)))
        is_literal = self.folds_literals and _is_literal(op, fakes)
        if is_literal and about.reads_values and (result := _fold(op, args, kwargs)) is not None:
            return map_leaves(torch.Tensor, _literal, result)
        if about.changes_metadata and (op.overloadpacket is aten.set_ or args[0].constant is not None):
            raise Unsupported(f"`{op}` changes the size or layout of a tensor in place", "Use the out-of-place form.")
        call = inference.call_of(op, args, kwargs)
        try:
            types = self._types(call)
        except RuntimeError as error:
            error.refuses_number = inference.is_covered_but_for_a_number(call)  # type: ignore[attr-defined]
            raise
        if about.changes_metadata:
            args[0].retype(types)
        memory = args[0].memory if about.is_view else None
        result = map_leaves(TensorType, lambda type: FakeTensor.of_type(type, memory), types)
        result = schema.with_written_results(op, args, kwargs, result)
        for fake in leaves(FakeTensor, result) if isinstance(op, schema.TypedOp) else ():
            fake.may_be_another = True
        for view in leaves(FakeTensor, result) if about.is_view and self.shares_storage else ():
            torch_private.share_storage(view, args[0])
        stays_literal = is_literal and _attach_payloads(op, args, kwargs, result)
        for target in schema.written_arguments(op, args, kwargs):
            target.memory.is_literal &= stays_literal
            target.memory.is_absent_gradient = False
        return result

    def _types(self, call: Call) -> Any:
        return inference.infer(call, self._types_without_rule)

    def _types_without_rule(self, call: Call) -> Any:
        if moved := inference.moved_type(call):
            return moved
        if inference.is_elsewhere(call, self.frugal):
            return inference.types_elsewhere(call, self._types)
        if not any(True for _ in leaves(Symbolic, [*call[1:], *map(list, leaves(TensorType, call[1:]))])):
            return inference.types_without_rule(call, self.frugal)
        types = inference.types_without_rule(with_numbers(call, example_of), self.frugal)
        about = schema.behaviour(call.op)
        if about.writes and not about.changes_metadata and isinstance(types, TensorType | None):
            return types
        if not (about.is_view or about.changes_metadata or isinstance(types, list)):
            if self.scope:
                return map_leaves(TensorType, lambda type: _generalised(type, call, self.scope), types)
            if self.guesses_sizes and (guessed := _in_sizes_of_operands(types, call)) is not None:
                return guessed
        with_numbers(call, specialised)
        return types


def with_numbers(call: Call, number: Any) -> Call:
    arguments = map_leaves(TensorType, lambda type: type.map_sizes(number), call[1:])
    return Call(call.op, *map_leaves(Symbolic, number, arguments))


def _generalised(example: TensorType, call: Call, scope: Any) -> TensorType:
    """A symbolic type for a result of which only one example is known. Every replay checks it against the real one.

    Element-wise ops, gradients and some others follow an argument. Any other size gets a symbol, which replay reads.
    """
    packet = getattr(call.op, "overloadpacket", None)
    if example.ndim and (packet in _OF_ONE_SHAPE or (packet in _COUNTED and type(call.args[1]) is int)):
        shape = list(call.args[0].shape)
        if packet in _COUNTED:
            shape[call.args[2] if packet is aten.topk and call.args[2:] else -1] = call.args[1]
        return example._replace(shape=tuple(shape), strides=example.dense_strides_for(shape))
    shapes = [type.shape for type in leaves(TensorType, call[1:])]
    shapes += [tuple(arg) for arg in call.args if isinstance(arg, list) and any(type(n) is Symbolic for n in arg)]
    shapes = [shape for shape in shapes if tuple(map(example_of, shape)) == example.shape]
    keeps_shape = torch.Tag.pointwise in getattr(call.op, "tags", ()) or any(
        n in str(call.op) for n in ("backward", "rand")
    )
    if keeps_shape and shapes and all(is_same(shape, shapes[0]) for shape in shapes):
        return example._replace(shape=shapes[0], strides=dense_strides(shapes[0], example.order))
    return example.with_symbols(scope)


def _in_sizes_of_operands(types: Any, call: Call) -> Any:
    """Tries the op at other sizes, to see which of a result's follow an operand's. Every replay checks the outcome."""
    sizes = list(dict.fromkeys(leaves(Symbolic, [[type.shape for type in leaves(TensorType, call[1:])], call[1:]])))
    symbols = sorted({symbol for size in sizes for symbol in size.symbols if type(symbol.example) is int}, key=repr)
    for spread in (2, 0):  # symbols with one example may have to stay equal
        other = {symbol: symbol.example + 1 + spread * place for place, symbol in enumerate(symbols)}

        def moved(size: Any, other: Any = other) -> Any:
            return example_of(substituted(size, other))

        with contextlib.suppress(RuntimeError, IndexError, KeyError, StopIteration):
            seconds = leaves(TensorType, inference.types_without_rule(with_numbers(call, moved), False))
            known = {(example_of(size), moved(size)): size for size in reversed(sizes)}

            def guess(first: TensorType, seconds: Any = seconds, known: Any = known) -> TensorType:
                pairs = zip(first.shape, next(seconds).shape, strict=True)
                shape = tuple(one if one == two else known[one, two] for one, two in pairs)
                return first._replace(shape=shape, strides=first.dense_strides_for(shape))

            return map_leaves(TensorType, guess, types)
    return None


# Literals


def _is_literal(op: Any, fakes: list[FakeTensor]) -> bool:
    if getattr(op, "namespace", None) != "aten" or schema.behaviour(op).is_random:
        return False
    return op is aten.lift_fresh_copy.default or all(fake.memory.is_literal for fake in fakes)


def _fold(op: Any, args: Args, kwargs: Kwargs) -> Any:
    """None when the op fails: that is for the graph to find out."""
    arguments = map_leaves(
        FakeTensor, lambda fake: fake.constant if fake.payload is None else fake.payload, (args, kwargs)
    )
    if not any(True for _ in leaves(Symbolic, arguments)):
        with contextlib.suppress(Exception), torch_private.dispatch_disabled():
            return op(*arguments[0], **arguments[1])
    return None


def _literal(tensor: torch.Tensor) -> FakeTensor:
    fake = FakeTensor.of_type(TensorType.of(tensor), Memory(is_literal=True))
    fake.payload = tensor
    return fake


def _attach_payloads(op: Any, args: Args, kwargs: Kwargs, result: Any) -> bool:
    fakes = list(leaves(FakeTensor, result))
    types = [fake.tensor_type for fake in fakes]
    if not all(type(t.numel) is int and t.numel <= _LARGEST_LITERAL and t.device == CPU for t in types):
        for fake in fakes:  # a large view, of which there will be no payload
            fake.memory.is_literal = False
        return False
    payloads = list(leaves(torch.Tensor, _fold(op, args, kwargs)))
    for fake, payload in zip(fakes, payloads):
        fake.payload = payload
        fake.memory.is_literal = True
    return bool(payloads)
