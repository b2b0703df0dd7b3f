"""The state that PyTorch's optimizers give a weight in its first step, made before that step.

With it the first step is like every other, and needs no capture of its own.
"""

from __future__ import annotations

import collections
import types
from collections.abc import Callable
from typing import Any

import torch

from torchwick.host import torch_private

State = dict[str, Any]


def present_or_first(states: dict[Any, State], weight: torch.Tensor, group: State, gather: Callable[..., Any]) -> State:
    """It changes nothing. `gather` is the optimizer's method that lists a group's tensors, and makes what they lack."""
    if (present := states.get(weight)) is not None:
        return present
    if group.get("differentiable"):
        return {}
    if gather is torch_private.SGD_GATHERS:
        return _first_velocity(weight, group)
    twin = weight.detach()
    twin.grad = weight.detach()
    optimizer = types.SimpleNamespace(state=collections.defaultdict(dict))
    gather(optimizer, group | {"params": [twin]}, *([] for _ in range(gather.__code__.co_argcount - 2)))
    return optimizer.state[twin]  # type: ignore[no-any-return]


def _first_velocity(weight: torch.Tensor, group: State) -> State:
    """SGD's first step copies the gradient. Adding it to a negative zero gives the same bits."""
    is_like_the_others = not group["dampening"] and not group["fused"]
    return {"momentum_buffer": torch.full_like(weight, -0.0)} if is_like_the_others else {}
