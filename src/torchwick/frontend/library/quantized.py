"""Products with quantized weights: our own, and `torch.ao`'s."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from torchwick.autograd.quantized import product_as_one_node
from torchwick.dispatch.dynamic_linear import dynamic_linear, unpacked
from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.frontend.library.interface import CallContext
from torchwick.frontend.library.registry import handles
from torchwick.frontend.objects import tensors
from torchwick.frontend.objects.plain import by_value
from torchwick.frontend.values import MISSING
from torchwick.ops.primitives import needs_autograd

# Every variant shares one copy of a layer's parts. By the id of the packed object, for as long as the codes live.
_unpacked: dict[int, tuple[weakref.ref[Any], Any, Any]] = {}


@handles(product_as_one_node)
def call_product(vm: CallContext, *args: Any) -> Any:
    operands, _ = tensors.operands(vm, product_as_one_node, args[:4], {})
    return tensors.recorded(vm, product_as_one_node, *operands, *by_value(vm, args[4:]))


@handles(*filter(None, [getattr(torch.ops.quantized, "linear_dynamic", None)]))
def call_dynamic_linear(vm: CallContext, x: Any, packed: Any, reduce_range: bool = False) -> Any:
    if type(x) is not FakeTensor or needs_autograd([x]) or not x.is_cpu or type(packed) is not torch.ScriptObject:
        return MISSING
    with vm.modes.as_the_program_set_them():
        parts = _parts_of(vm.heap.pin(packed))
    return tensors.recorded(vm, dynamic_linear, x, bool(by_value(vm, reduce_range)), *parts)


def _parts_of(packed: Any) -> tuple[Any, ...]:
    key = id(packed)
    if key not in _unpacked:
        codes, *rest = unpacked(packed)
        _unpacked[key] = weakref.ref(codes, lambda _: _unpacked.pop(key)), rest, packed
    reference, rest, _ = _unpacked[key]
    return reference(), *rest
