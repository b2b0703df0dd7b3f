"""Lowers an op of `ops.masking`. The capture gave its size a symbol, which a read of the count now defines."""

from __future__ import annotations

from typing import Any

from torchwick.dispatch.handler import Args
from torchwick.ir.graph import Node, Value, map_leaves
from torchwick.ir.sizes import known_equal
from torchwick.ir.symbolic import Symbolic
from torchwick.ir.symint import for_torch
from torchwick.ir.types import TensorType
from torchwick.ops import masking
from torchwick.ops.movement import copied_as
from torchwick.ops.table import Call


def counted_size(node: Node) -> Symbolic | None:
    """None where PyTorch's kernel must do. So it is for a count of 0 or 1, which has no symbol."""
    if node.op not in masking.NATIVE_FORMS:
        return None
    call = Call(node.op, *map_leaves(Value, lambda value: value.type, (node.args, node.kwargs)))
    shape = masking.shape_around_count(call)
    if shape is None or not masking.has_native_form(call, [value.type for value in node.inputs]):
        return None
    pairs = list(zip(shape, node.result.type.shape))
    (size,) = (found for known, found in pairs if known is None)
    is_typed = all(known is None or known_equal(known, found) for known, found in pairs)
    return size if is_typed and type(size) is Symbolic and size.is_symbol else None


def by_counting(op: Any, args: Args, wanted: TensorType, count: masking.Count) -> Any:
    return copied_as(masking.NATIVE_FORMS[op](count, *map_leaves(Symbolic, for_torch, args)), wanted)
