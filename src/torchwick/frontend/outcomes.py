"""What a capture gives."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from torchwick.errors import Unsupported
from torchwick.frontend.guards.fast_path import GuardCheck
from torchwick.frontend.guards.predicates import GuardProgram
from torchwick.frontend.objects.provenance import Provenance
from torchwick.ir.graph import Graph
from torchwick.ir.symbolic import Scope

if TYPE_CHECKING:
    from torchwick.autograd.backward import Tape
    from torchwick.frontend.breaks.side_effects import Finish


@dataclass
class Captured:
    """A piece of a call in three parts: check and fetch, compute, and write back. None leads to the interpreter."""

    guards: GuardProgram  # it fetches the graph's arguments, and `finish`'s
    graph: Graph
    finish: Finish  # returns the call's result, or a `Suspension`
    examples: list[torch.Tensor]  # the graph's inputs in the captured call
    scope: Scope  # of the graph's symbols
    tape: Tape | None  # None unless gradients may be asked for later
    autocast: bool
    speculates: bool  # the graph assumes things about its own results, so another variant may do when it fails
    catches: bool  # the program may be counting on an op to fail
    trains: bool  # it changes weights or their gradients, which must not be left half done
    provenance: Provenance
    broken_by: Unsupported | None = None

    def make_check(self) -> GuardCheck:
        """For when the back end has run, since that may assume more about the symbols."""
        self.scope.on_guard = lambda condition: None
        return self.check_so_far()

    def check_so_far(self) -> GuardCheck:
        return GuardCheck(self.guards.assuming(self.graph.guards))


@dataclass
class GivenUp:
    check: GuardCheck  # passes for the calls that would get as far
    reason: Unsupported
    exits: list[int] = dataclasses.field(default_factory=list)
    desugar_from: int | None = None


@dataclass
class Raises(GivenUp):
    """The program ends in an exception. Eager will raise it, in its own words and after the right effects."""
