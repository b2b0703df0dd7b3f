"""Finds out which weights a model multiplies by, and which way round, by watching it run."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# The place of the weight among the arguments, which follows the input, and whether its inputs run along its rows.
_PRODUCTS: dict[Any, tuple[int, bool]] = {
    **dict.fromkeys([functional.linear, functional.conv1d, functional.conv2d, functional.conv3d], (1, False)),
    **dict.fromkeys([torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__, torch.mm, torch.Tensor.mm], (1, True)),
    **dict.fromkeys([torch.addmm, torch.Tensor.addmm], (2, True)),
}


@dataclass
class Use:
    is_transposed: bool  # the weight is [C, N]
    energy: torch.Tensor  # for each input channel, the sum of its squares


class _Watching(TorchFunctionMode):
    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        plain = (weight for weight in module.parameters() if type(weight) is torch.nn.Parameter)
        self._weights = {(weight.data_ptr(), weight.numel()): weight for weight in plain}
        self.uses: dict[int, Use] = {}  # by the id of the weight

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        place, is_transposed = _PRODUCTS.get(function, (len(args), False))
        if place < len(args) and not types:
            self._note(args[place - 1], args[place], is_transposed)
        return result

    def _note(self, x: torch.Tensor, operand: torch.Tensor, is_transposed: bool) -> None:
        weight = self._weights.get((operand.data_ptr(), operand.numel()))
        if weight is None or weight.ndim != operand.ndim or weight.ndim < 2 or (is_transposed and weight.ndim > 2):
            return
        is_transposed ^= operand.stride() != weight.stride()
        channels = x.movedim(1 - weight.ndim, -1)
        energy = channels.reshape(-1, channels.shape[-1]).float().square().sum(0)
        use = self.uses.setdefault(id(weight), Use(is_transposed, torch.zeros_like(energy)))
        if use.is_transposed == is_transposed and use.energy.shape == energy.shape:
            use.energy += energy


def uses_in(model: torch.nn.Module, examples: Iterable[Any]) -> dict[int, Use]:
    """By the id of each weight. The model runs in evaluation mode, which changes no statistics."""
    modes = {module: module.training for module in model.modules()}
    watching = _Watching(model)
    try:
        model.eval()
        with torch.no_grad(), torch.random.fork_rng(devices=[]), watching:
            for arguments in examples:
                model(*((arguments,) if isinstance(arguments, torch.Tensor) else arguments))
    finally:
        for module, is_training in modes.items():
            module.training = is_training
    return watching.uses


def guessed_use(layer: torch.nn.Module, name: str) -> Use | None:
    """For a matrix in a layer of an unknown class. A copy of the layer is tried on an input that fits each side."""
    for width in dict.fromkeys(getattr(layer, name).shape):
        with contextlib.suppress(Exception), torch.no_grad(), torch.random.fork_rng(devices=[]):
            trial = copy.deepcopy(layer)
            weight = getattr(trial, name)
            with (watching := _Watching(trial)):
                trial.forward(weight.new_zeros(1, 2, width))
            return watching.uses[id(weight)]
    return None
