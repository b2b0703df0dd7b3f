"""`torch.distributed`. A collective that is waited for at once is an op of the graph.

Whatever else talks to another process is a break. Either way it runs once, in the program's order, and never during a
capture.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch.distributed

from torchwick.dispatch.collectives import Collective
from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.errors import Unsupported
from torchwick.frontend.library.interface import CallContext
from torchwick.frontend.library.registry import handles, handles_each
from torchwick.frontend.objects import numbers, tensors
from torchwick.frontend.objects.plain import snapshot
from torchwick.frontend.values import MISSING, natively
from torchwick.host import torch_private
from torchwick.ir.graph import leaves, map_leaves
from torchwick.ir.symint import type_of
from torchwick.ir.types import TensorType
from torchwick.ops import primitives

_QUERIES = ("is_initialized", "get_rank", "get_world_size") if torch.distributed.is_available() else ()
# Each writes to its first argument.
_COLLECTIVES = """all_reduce broadcast reduce all_gather all_gather_into_tensor all_gather_single reduce_scatter_tensor
    reduce_scatter_single all_to_all_single""".split()  # noqa: SIM905


@handles_each(*(getattr(torch.distributed, name) for name in _QUERIES))
def query(function: Any, vm: CallContext, *args: Any, **kwargs: Any) -> Any:
    return vm.heap.query(function, *args, **kwargs)


@handles_each(*(getattr(torch.distributed, name) for name in _COLLECTIVES if hasattr(torch.distributed, name)))
def exchange(function: Any, vm: CallContext, /, *args: Any, **kwargs: Any) -> Any:
    """The graph calls the same function on copies, so it suits a process that runs eagerly."""

    def leaf(value: Any) -> Any:
        if not (type(value) is FakeTensor or numbers.is_dynamic(value) or vm.heap.tracked(value)):
            raise Unsupported(f"a collective is given a `{type(value).__name__}` that was made during the call")
        return value if type(value) is FakeTensor else vm.heap.pin(numbers.fixed(value))

    given = snapshot(vm, dict(natively(inspect.signature(function).bind, *args, **kwargs).arguments), leaf)
    operands = list(leaves(torch.Tensor, given))
    written = list(leaves(torch.Tensor, next(iter(given.values()))))
    is_plain = all(type(tensor) is FakeTensor and tensor.is_contiguous() for tensor in operands)
    if not (vm.plan.keeps_collectives and is_plain) or given.get("async_op") or primitives.needs_autograd(operands):
        return MISSING
    vm.heap.tie_to_process("a process group")
    call = functools.partial(_on_copies, function, map_leaves(torch.Tensor, type_of, given), len(written))
    op = Collective(function.__name__, call, lambda types: tuple(x.contiguous() for x in types[: len(written)]))
    for target, result in zip(written, tensors.recorded(vm, op, *operands)):
        tensors.recorded(vm, vm.dispatcher.call(primitives.data, target).copy_, result)  # autograd sees no write
    return None


def _on_copies(function: Any, arguments: dict[str, Any], written: int, *operands: torch.Tensor) -> Any:
    results = [tensor.clone(memory_format=torch.contiguous_format) for tensor in operands[:written]]
    given = iter([*results, *(tensor.contiguous() for tensor in operands[written:])])
    function(**map_leaves(TensorType, lambda _: next(given), arguments))
    return tuple(results)


@handles(*torch_private.DATA_PARALLEL_STAGES)
def drive_reducer(vm: CallContext, *args: Any, **kwargs: Any) -> Any:
    """After these breaks the model's result has a `grad_fn`, so `backward` runs for real, and meets DDP's hooks."""
    raise Unsupported(
        "DistributedDataParallel talks to the other processes before and after its module runs",
        "Compile the model, and leave the rest of the step outside.",
    )
