"""`torch.distributed`. Whatever talks to another process is a break, and so runs once, in the program's order."""

from __future__ import annotations

from typing import Any

import torch.distributed

from torchwick.errors import Unsupported
from torchwick.frontend.library.interface import CallContext
from torchwick.frontend.library.registry import handles, handles_each
from torchwick.host import torch_private

_QUERIES = ("is_initialized", "get_rank", "get_world_size") if torch.distributed.is_available() else ()


@handles_each(*(getattr(torch.distributed, name) for name in _QUERIES))
def query(function: Any, vm: CallContext, *args: Any, **kwargs: Any) -> Any:
    return vm.heap.query(function, *args, **kwargs)


@handles(*torch_private.DATA_PARALLEL_STAGES)
def drive_reducer(vm: CallContext, *args: Any, **kwargs: Any) -> Any:
    """After these breaks the model's result has a `grad_fn`, so `backward` runs for real, and meets DDP's hooks."""
    raise Unsupported(
        "DistributedDataParallel talks to the other processes before and after its module runs",
        "Compile the model, and leave the rest of the step outside.",
    )
