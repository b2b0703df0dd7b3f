"""The bottom layer: answers each op with fakes of the types that eager would return."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from torchwick.dispatch.fake_tensor import FakeTensor, type_of
from torchwick.dispatch.layers import Args, Dispatcher, Kwargs
from torchwick.dispatch.schema import behaviour, functional_twin, with_written_results
from torchwick.dispatch.stand_ins import types_from_eager
from torchwick.errors import Unsupported
from torchwick.ir.graph import Node, Value, freeze, leaves, map_leaves
from torchwick.ir.scalar import DTYPES
from torchwick.ir.types import CPU, TensorType
from torchwick.ops.table import DECOMPOSITIONS, PRIMITIVES, Call, Declined, aten, require

_MEMO_LIMIT = 20_000
_RESIZING = (aten.resize_, aten.resize_as_, aten.set_)


class Inferred(NamedTuple):
    types: Any
    covered: bool  # the op table knows what this call means


class Faking:
    def handle(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        about = behaviour(op)
        if about.changes_metadata and (op.overloadpacket in _RESIZING or args[0].memory.belongs_to_caller):
            raise Unsupported(f"`{op}` changes the size or layout of a tensor in place", "Use the out-of-place form.")
        types = infer_call(op, args, kwargs).types
        if about.changes_metadata:
            args[0].retype(types)
        memory = args[0].memory if about.is_view else None
        result = map_leaves(TensorType, lambda type: FakeTensor.of_type(type, memory), types)
        return with_written_results(op, args, kwargs, result)


def infer_call(op: Any, args: Args, kwargs: Kwargs) -> Inferred:
    return _infer(Call(op, *map_leaves(FakeTensor, type_of, (args, kwargs))))


def is_covered(node: Node) -> bool:
    return _infer(Call(node.op, *map_leaves(Value, lambda value: value.type, (node.args, node.kwargs)))).covered


_memo: dict[Any, Inferred] = {}


def _infer(call: Call) -> Inferred:
    """Memoised, so a model's repeated layers cost one look-up per op."""
    key = (call.op, freeze(call[1:]), torch.get_default_dtype())
    inferred = _memo.get(key)
    if inferred is None:
        try:
            inferred = Inferred(_types_from_table(call), True)
        except Declined:
            inferred = Inferred(_types_without_rule(call), False)
        if len(_memo) >= _MEMO_LIMIT:
            _memo.clear()
        _memo[key] = inferred
    return inferred


def _has_native_elements(type: TensorType) -> bool:
    return type.dtype in DTYPES and type.device == CPU and not type.conj and not type.neg


def _types_from_table(call: Call) -> Any:
    op, args, kwargs = call
    require(behaviour(op).is_view or all(map(_has_native_elements, leaves(TensorType, call[1:]))))
    if op in PRIMITIVES:
        types = PRIMITIVES[op].rule(call, *args, **kwargs)
    elif op in DECOMPOSITIONS:
        types = _types_from_decomposition(call)
    else:
        twin = functional_twin(op)
        require(twin in PRIMITIVES or twin in DECOMPOSITIONS)
        types = _types_from_table(Call(twin, args, kwargs))
        if not behaviour(op).changes_metadata:
            require((types.shape, types.dtype) == (args[0].shape, args[0].dtype) and not args[0].may_overlap)
            types = args[0]
    require(behaviour(op).is_view or all(map(_has_native_elements, leaves(TensorType, types))))
    return types


def _types_from_decomposition(call: Call) -> Any:
    args, kwargs = map_leaves(TensorType, FakeTensor.of_type, call[1:])
    try:
        with Dispatcher(Faking()):
            return map_leaves(FakeTensor, type_of, DECOMPOSITIONS[call.op](*args, **kwargs))
    except (RuntimeError, IndexError, ValueError) as error:  # a part was rejected, but eager must reject the whole
        raise Declined from error


def _types_without_rule(call: Call) -> Any:
    op = call.op
    masks = any(type.dtype in (torch.bool, torch.uint8) for type in leaves(TensorType, call.args[1:]))
    if behaviour(op).reads_values and (op is not aten.index.Tensor or masks):
        raise Unsupported(
            f"the program needs a tensor's values, through `{op}`",
            "Use torch.where or a mask in place of Python control flow and data-dependent sizes.",
        )
    known = any(key in table for key in (op, functional_twin(op)) for table in (PRIMITIVES, DECOMPOSITIONS))
    return types_from_eager(call, trust_errors=known)
