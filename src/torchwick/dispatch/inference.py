"""The types of a call's results: from the op table where it has a rule, and otherwise from PyTorch's kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from torchwick.dispatch import devices
from torchwick.dispatch.collectives import require_first_order
from torchwick.dispatch.dispatcher import Dispatcher, Route
from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.dispatch.handler import Args, Kwargs
from torchwick.dispatch.schema import TypedOp, behaviour, functional_twin, is_custom, without_out
from torchwick.dispatch.stand_ins import types_from_eager, types_of_custom_op, types_without_memory
from torchwick.errors import NeedsData
from torchwick.host import torch_private
from torchwick.ir.graph import Node, Value, freeze, leaves, map_leaves
from torchwick.ir.scalar import DTYPES
from torchwick.ir.sizes import exact_quotient
from torchwick.ir.symbolic import Symbolic
from torchwick.ir.symint import for_torch, type_of
from torchwick.ir.types import CPU, TensorType
from torchwick.ops import primitives, strides
from torchwick.ops.foreach import per_tensor
from torchwick.ops.table import DECOMPOSITIONS, PRIMITIVES, Call, Declined, Kind, aten, none_negative, require

_MEMO_LIMIT = 20_000
_DECLINED: Any = object()
_MAY_MIX_DEVICES = (aten.copy_.default, aten.index.Tensor, aten.index_put_.default, aten.index_put.default)
_PUTS = (aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)

_memo: dict[Any, Any] = {}


def call_of(op: Any, args: Args, kwargs: Kwargs) -> Call:
    return Call(op, *map_leaves(torch.Tensor, type_of, (args, kwargs)))


def covers(op: Any, args: Args, kwargs: Kwargs) -> bool:
    """Whether the op table knows what this call means."""
    return _covered_types(call_of(op, args, kwargs)) is not _DECLINED


def is_covered(node: Node) -> bool:
    call = Call(node.op, *map_leaves(Value, lambda value: value.type, (node.args, node.kwargs)))
    return _covered_types(call) is not _DECLINED


def is_covered_but_for_a_number(call: Call) -> bool:
    """Whether the op table would cover the call if its plain numbers had other values, as when one overflows."""
    op, args, kwargs = call
    if isinstance(op, primitives.PrimitiveOp) or any(True for _ in leaves(Symbolic, (args, kwargs))):
        return False
    parameters = torch_private.schema(op).arguments
    numbers = {parameter.name for parameter in parameters if "number" in str(parameter.type)}

    def harmless(name: str, value: Any) -> Any:
        return type(value)(1) if name in numbers and type(value) in (int, float) else value

    args = tuple(harmless(parameter.name, value) for parameter, value in zip(parameters, args))
    kwargs = {name: harmless(name, value) for name, value in kwargs.items()}
    return _covered_types(Call(op, args, kwargs)) is not _DECLINED


def infer(call: Call, without_rule: Callable[[Call], Any]) -> Any:
    if isinstance(call.op, TypedOp):
        return call.op.type_rule(call.args)
    types = _covered_types(call)
    if types is not _DECLINED:
        return types
    op, args, _ = call
    if op is aten.as_strided.default and len(args[1]) == len(args[2]):
        # It may reach past its operand, into storage that a stand-in would not have.
        offset = args[0].offset if len(args) < 4 or args[3] is None else args[3]
        if none_negative(*args[1], *args[2], offset):
            return args[0].viewed(args[1], args[2], offset - args[0].offset)
    if viewed := _between_real_and_complex(op, args):
        return viewed
    if op in _PUTS and any(type.dtype is torch.bool for type in leaves(TensorType, args[1])) and args[2].ndim:
        # Whether the values fit depends on the mask, of which a stand-in knows nothing.
        return args[0] if behaviour(op).writes else strides.like(args[0], None, None)
    return without_rule(call)


def _between_real_and_complex(op: Any, args: Args) -> TensorType | None:
    """Such a view is no plain window, but its sizes can stay symbolic."""
    if op not in (aten.view_as_real.default, aten.view_as_complex.default) or args[0].conj or args[0].neg:
        return None
    x: TensorType = args[0]
    if op is aten.view_as_real.default and x.dtype in (torch.complex64, torch.complex128):
        steps = *(2 * stride for stride in x.strides), 1
        return x._replace(dtype=x.dtype.to_real(), shape=(*x.shape, 2), strides=steps, offset=2 * x.offset)
    halves = [exact_quotient(number, 2) for number in (*x.strides[:-1], x.offset)]
    is_pair = x.dtype in (torch.float32, torch.float64) and x.shape[-1:] == (2,) and x.strides[-1] == 1
    if op is aten.view_as_complex.default and is_pair and not any(half is None for half in halves):
        return x._replace(dtype=x.dtype.to_complex(), shape=x.shape[:-1], strides=tuple(halves[:-1]), offset=halves[-1])
    return None


def decomposition_of(op: Any) -> Callable[..., Any] | None:
    return DECOMPOSITIONS.get(op) or per_tensor(op)


def _memoised(compute: Callable[..., Any], call: Call, *options: Any) -> Any:
    """So that a model's repeated layers cost one look-up per op."""
    key = (compute, call.op, freeze(call[1:]), torch.get_default_dtype(), *options)
    if call.op is aten.mkldnn_rnn_layer.default:  # it has one more result then
        key += (torch.is_grad_enabled(),)
    found = _memo.get(key, _memo)
    if found is _memo:
        found = compute(call, *options)
        if len(_memo) >= _MEMO_LIMIT:
            _memo.clear()
        _memo[key] = found
    return found


# From the table


def _covered_types(call: Call) -> Any:
    op = call.op
    is_known = (
        op in PRIMITIVES
        or decomposition_of(op)
        or (not isinstance(op, primitives.PrimitiveOp) and behaviour(op).writes)
    )
    return _memoised(_try_table, call) if is_known else _DECLINED


def _try_table(call: Call) -> Any:
    try:
        return _types_from_table(call)
    except Declined:
        return _DECLINED


def _has_native_elements(type: TensorType) -> bool:
    return type.dtype in DTYPES and type.device == CPU and not type.conj and not type.neg


def _types_from_table(call: Call) -> Any:
    op, args, kwargs = call
    given = list(leaves(TensorType, call[1:]))
    require(all(type.layout is torch.strided for type in given))
    require(behaviour(op).is_view or all(map(_has_native_elements, given)))
    if op in PRIMITIVES:
        types = PRIMITIVES[op].rule(call, *args, **kwargs)
    elif decomposition := decomposition_of(op):
        types = _types_from_decomposition(decomposition, call)
    elif twin := without_out(op):
        require(twin in PRIMITIVES and PRIMITIVES[twin].kind is Kind.POINTWISE)
        types = _types_from_table(Call(twin, args, {k: v for k, v in kwargs.items() if k != "out"}))
        out = kwargs["out"]
        require((types.shape, types.dtype) == (out.shape, out.dtype) and not out.may_overlap)
        types = out
    else:
        twin = functional_twin(op)
        require(twin in PRIMITIVES or twin in DECOMPOSITIONS)
        types = _types_from_table(Call(twin, args, kwargs))
        if not behaviour(op).changes_metadata:
            require((types.shape, types.dtype) == (args[0].shape, args[0].dtype) and not args[0].may_overlap)
            types = args[0]
    require(behaviour(op).is_view or all(map(_has_native_elements, leaves(TensorType, types))))
    return types


class _TableOnly:
    """A decomposition covers a call only if the table covers all its parts."""

    def handle(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        types = _covered_types(call_of(op, args, kwargs))
        require(types is not _DECLINED)
        return kwargs.get("out", args[0]) if behaviour(op).writes else map_leaves(TensorType, FakeTensor.of_type, types)


def _types_from_decomposition(decomposition: Callable[..., Any], call: Call) -> Any:
    args, kwargs = map_leaves(TensorType, FakeTensor.of_type, map_leaves(Symbolic, for_torch, call[1:]))
    with Dispatcher(Route(_TableOnly()), takes_every_op=True):
        try:
            return map_leaves(FakeTensor, type_of, decomposition(*args, **kwargs))
        except (RuntimeError, IndexError, ValueError) as error:  # a part was rejected, but eager must reject the whole
            raise Declined from error


# Without a rule


def types_without_rule(call: Call, frugal: bool) -> Any:
    """For static sizes. `frugal` forbids large stand-ins, which costs exactness about the strides of large results."""
    op, args, _ = call
    if op is primitives.random_state:
        return TensorType.of(primitives.random_state.run())
    if op in (primitives.expect, primitives.set_random_state, require_first_order):
        return None
    masks = any(type.dtype in (torch.bool, torch.uint8) for type in leaves(TensorType, args[1:]))
    if behaviour(op).reads_values and not is_custom(op) and (op is not aten.index.Tensor or masks):
        raise NeedsData(op)
    return _memoised(_types_from_kernels, call, frugal)


def _types_from_kernels(call: Call, frugal: bool) -> Any:
    if is_custom(call.op):
        return types_of_custom_op(call)
    known = any(key in table for key in (call.op, functional_twin(call.op)) for table in (PRIMITIVES, DECOMPOSITIONS))
    if frugal:
        return types_without_memory(call, trust_errors=known)
    return types_from_eager(call, trust_errors=known)


# Other devices


def is_elsewhere(call: Call, frugal: bool) -> bool:
    """Whether the call involves a device on which it must not be tried."""
    named = [*leaves(torch.device, call[1:]), *(type.device for type in leaves(TensorType, call[1:]))]
    return any(device.type not in ("cpu", "meta") and (frugal or devices.is_absent(device.type)) for device in named)


def types_elsewhere(call: Call, on_cpu: Callable[[Call], Any]) -> Any:
    """The CPU's answer, on the device that eager would use."""
    op, args, kwargs = call
    given = list(leaves(TensorType, (args, kwargs)))
    present = list(dict.fromkeys(type.device for type in given if type.ndim or type.device != CPU)) or [CPU]
    if len(present) > 1 and op not in _MAY_MIX_DEVICES:
        listed = " and ".join(map(str, present))
        raise RuntimeError(f"Expected all tensors to be on the same device, but `{op}` was given {listed}")
    device = args[0].device if op in _MAY_MIX_DEVICES else next(leaves(torch.device, (args, kwargs)), present[0])
    moved = map_leaves(torch.device, lambda _: CPU, map_leaves(TensorType, lambda t: t._replace(device=CPU), call[1:]))
    return map_leaves(TensorType, lambda type: type._replace(device=device), on_cpu(Call(op, *moved)))


def moved_type(call: Call) -> TensorType | None:
    """The type of a conversion between any dtypes and devices, which needs no stand-in."""
    op, args, kwargs = call
    if op not in (aten._to_copy.default, primitives.move, primitives.convert):
        return None
    device, dtype = next(leaves(torch.device, call[1:]), args[0].device), next(leaves(torch.dtype, call[1:]), None)
    if (args[0].device.type == "meta" and device.type != "meta") or kwargs.get("pin_memory"):
        return None
    try:
        require(kwargs.get("layout") in (None, args[0].layout) and args[0].layout is torch.strided)
        return strides.like(args[0], dtype, kwargs.get("memory_format"))._replace(device=device)
    except Declined:
        return None
