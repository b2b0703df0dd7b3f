"""What `torch.optim` and gradient clipping need besides ordinary Python."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch.autograd.profiler import record_function

from torchwick import torch_private
from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.frontend import tensors
from torchwick.frontend.library.registry import handles

if TYPE_CHECKING:
    from torchwick.frontend.interpreter import Interpreter


@handles(torch_private.OPTIMIZER_READS_NUMBER)
def read_number(vm: Interpreter, value: Any) -> Any:
    """A step count stays in the graph, with the precision that it has as a Python float."""
    return tensors.recorded(vm, value.double) if type(value) is FakeTensor else value


@handles(record_function.__enter__)
def enter_label(vm: Interpreter, label: Any) -> Any:
    """A part of a graph has no time of its own to show in a profile."""
    return label


@handles(record_function.__exit__)
def leave_label(vm: Interpreter, label: Any, *exception: Any) -> None:
    return None


@handles(torch_private.GROUPS_TENSORS)
def group_tensors(vm: Interpreter, lists: Any, with_indices: Any) -> Any:
    return vm.call_body(_grouped, lists, with_indices)


def _grouped(lists: list[list[torch.Tensor]], with_indices: bool) -> dict[Any, Any]:
    """Sorts parallel lists by the device and dtype of the first one's tensors."""
    positions: dict[Any, list[int]] = {}
    for position, tensor in enumerate(lists[0]):
        positions.setdefault((tensor.device, tensor.dtype), []).append(position)
    return {
        key: ([[part[place] for place in places] if part else [] for part in lists], places if with_indices else [])
        for key, places in positions.items()
    }
