"""What a handler needs from the interpreter."""

from __future__ import annotations

from typing import Any, Protocol

from torchwick.dispatch.dispatcher import Layer
from torchwick.frontend.control_flow.interface import PathRunner
from torchwick.frontend.torch_state.gradients import Gradients
from torchwick.frontend.torch_state.modes import Modes


class CallContext(PathRunner, Protocol):
    """The state that a library function can see or change, besides its arguments."""

    caller_is_handling: bool
    modes: Modes
    operator_calls: list[tuple[Any, Layer, list[int]]]
    cached_calls: list[Any]
    has_custom_functions: bool

    @property
    def gradients(self) -> Gradients: ...
    @property
    def can_spare_a_size_from_data(self) -> bool: ...
    def new_trial(self) -> CallContext: ...
