"""How the arguments or the results of a recorded call nest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchwick.ir.structure import Structure, flatten
from torchwick.ir.symint import TORCH_NUMBERS, from_torch


@dataclass
class Nesting:
    """Arguments or results, less the parts that vary: those at `places` among the leaves."""

    structure: Structure
    leaves: list[Any]
    places: list[int]
    keywords: tuple[str, ...] = ()  # of arguments, in the example's order
    ordered: tuple[str, ...] = ()  # those that a call must give in that order too

    @staticmethod
    def split(nested: Any) -> tuple[Nesting, list[Any]]:
        leaves, structure = flatten(nested)
        places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, (torch.Tensor, *TORCH_NUMBERS))]
        fixed = [None if place in places else leaf for place, leaf in enumerate(leaves)]
        return Nesting(structure, fixed, places), [from_torch(leaves[place]) for place in places]

    @property
    def has_objects(self) -> bool:
        return any(self.structure.objects)

    def join(self, dynamic: Sequence[Any]) -> Any:
        leaves = list(self.leaves)
        for place, value in zip(self.places, dynamic):
            leaves[place] = value
        return self.structure.rebuilt(leaves)
