"""`torch.distributed`. Whatever talks to another process is a break, and so runs once, in the program's order."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch.distributed

from torchwick import torch_private
from torchwick.errors import Unsupported
from torchwick.frontend.library.registry import handles, handles_each

if TYPE_CHECKING:
    from torchwick.frontend.interpreter import Interpreter

_QUERIES = ("is_initialized", "get_rank", "get_world_size") if torch.distributed.is_available() else ()


@handles_each(*(getattr(torch.distributed, name) for name in _QUERIES))
def query(function: Any, vm: Interpreter, *args: Any, **kwargs: Any) -> Any:
    return vm.heap.query(function, *args, **kwargs)


@handles(*torch_private.DATA_PARALLEL_STAGES)
def drive_reducer(vm: Interpreter, *args: Any, **kwargs: Any) -> Any:
    """After these breaks the model's result has a real history, so `backward` runs for real, and meets DDP's hooks."""
    raise Unsupported(
        "DistributedDataParallel talks to the other processes before and after its module runs",
        "Compile the model, and leave the rest of the step outside.",
    )
