"""What the data model needs from the interpreter."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from torchwick.dispatch.dispatcher import Dispatcher
from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.dispatch.tracing import Tracing
from torchwick.errors import Location
from torchwick.frontend.execution.plan import CapturePlan
from torchwick.frontend.objects.classes import Classes
from torchwick.frontend.objects.generators import Generator
from torchwick.frontend.objects.heap import Heap
from torchwick.frontend.objects.shadows import Shadows


class HeapView(Protocol):
    """Reads and writes objects, leaving guards and effects. It cannot run the program's code."""

    heap: Heap
    shadows: Shadows
    classes: Classes


class Recorder(Protocol):
    """Where tensor ops go."""

    plan: CapturePlan
    heap: Heap
    tracing: Tracing  # of the outermost graph
    dispatcher: Dispatcher

    @property
    def is_in_subgraph(self) -> bool: ...


class GradientFields(Protocol):
    """A tensor's `grad`, `requires_grad` and their kin."""

    def read(self, tensor: FakeTensor, name: str) -> Any: ...
    def set_grad(self, tensor: FakeTensor, gradient: Any) -> None: ...
    def require(self, tensor: FakeTensor, wanted: bool) -> None: ...
    def check_hooks(self) -> None: ...


class ObjectSpace(HeapView, Recorder, Protocol):
    """Any operation on an object may call the program's code, or be a tensor op."""

    selectors: list[Callable[..., Any]]

    @property
    def gradients(self) -> GradientFields: ...
    @property
    def can_stop_short(self) -> bool: ...
    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any: ...
    def call_polyfill(self, polyfill: Any, /, *args: Any, **kwargs: Any) -> Any: ...
    def generator_for(self, value: Any) -> Generator | None: ...
    def user_location(self) -> Location | None: ...
    def count_step(self, count: int = 1) -> None: ...
    def note_tensor_error(self, error: Exception) -> None: ...
