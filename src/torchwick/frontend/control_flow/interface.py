"""What a branch or a loop on a tensor needs from the interpreter."""

from __future__ import annotations

from typing import Any, Protocol

from torchwick.frontend.control_flow.merging import Merges
from torchwick.frontend.execution.frames import Frame
from torchwick.frontend.execution.machine import Machine
from torchwick.frontend.objects.interface import ObjectSpace


class PathRunner(ObjectSpace, Machine, Protocol):
    """Runs copies of a frame."""

    merges: Merges
    context: dict[Any, Any]

    def chain(self) -> list[Frame]: ...
