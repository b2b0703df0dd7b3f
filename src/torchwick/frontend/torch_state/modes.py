"""PyTorch's thread-local modes. A program sets them for real while it is captured, and they are put back afterwards."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from torchwick.dispatch.tracing import Tracing
from torchwick.errors import Unsupported
from torchwick.frontend.execution.retries import Findings, Retry
from torchwick.frontend.guards.sources import Result, Source
from torchwick.frontend.objects.heap import Effect, Heap, TrackedObject
from torchwick.frontend.torch_state.inference import InferenceTensors
from torchwick.frontend.values import ExemptBreak
from torchwick.host import torch_private
from torchwick.host.settings import flushes_denormals

_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps")
_AUTOCAST_NESTING = {torch.autocast_increment_nesting: 1, torch.autocast_decrement_nesting: -1}
_AUTOCAST_READERS = torch.is_autocast_enabled, torch.get_autocast_dtype, torch.is_autocast_cache_enabled

AUTOCAST_FUNCTIONS: tuple[Any, ...] = (
    *_AUTOCAST_READERS,
    *(torch.set_autocast_enabled, torch.set_autocast_dtype, torch.set_autocast_cache_enabled),
    *(torch.clear_autocast_cache, torch_private.any_autocast_enabled, *_AUTOCAST_NESTING),
)


def _autocast_state() -> Any:
    devices = tuple(
        (torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in _AUTOCAST_DEVICES
    )
    return torch.is_autocast_cache_enabled(), devices


def _set_autocast_state(state: Any, deeper: int) -> None:
    for _ in range(abs(deeper)):
        (torch.autocast_increment_nesting if deeper > 0 else torch.autocast_decrement_nesting)()
    torch.clear_autocast_cache()  # it may hold fakes, or casts from a region that has ended
    torch.set_autocast_cache_enabled(state[0])
    for device, (enabled, dtype) in zip(_AUTOCAST_DEVICES, state[1]):
        torch.set_autocast_enabled(device, enabled)
        torch.set_autocast_dtype(device, dtype)


class WithBlock(NamedTuple):
    """A `with` statement that the program is inside. It cannot outlast the capture."""

    manager: Any
    undo: Callable[[], Any]


class Modes:
    def __init__(self, heap: Heap, tracing: Tracing, findings: Findings) -> None:
        self._heap = heap
        self._tracing = tracing
        self._findings = findings
        self.scopes: list[WithBlock] = []  # innermost last
        self.device: torch.device | None = None  # that of the innermost `with torch.device(...)`
        self._inference_tensors: InferenceTensors | None = None
        self._grad_enabled = heap.query(torch.is_grad_enabled)
        self.inference: bool = heap.query(torch.is_inference_mode_enabled)
        self._caller_in_inference = self.inference
        self.autocast: bool = heap.query(torch_private.any_autocast_enabled)
        for switch in (torch.get_default_dtype, flushes_denormals, *torch_private.KERNEL_SWITCHES):
            heap.query(switch)
        self._autocast_state = _autocast_state()
        self._nesting = 0
        self._used_autocast = False
        if self.autocast:
            self._guard_autocast()

    def _guard_autocast(self) -> None:
        guards = self._heap.guards
        self._used_autocast = True
        guards.equality(Result(guards.constant(_autocast_state), (), ""), self._autocast_state)

    def call_autocast(self, function: Callable[..., Any], *args: Any) -> Any:
        if args and isinstance(args[0], str) and args[0] not in _AUTOCAST_DEVICES:
            raise Unsupported(f"the program uses autocast for the device '{args[0]}'")
        self._guard_autocast()
        if function not in _AUTOCAST_READERS:
            self._heap.journal.cancel()
        self._nesting += _AUTOCAST_NESTING.get(function, 0)
        return function(*args)

    def set_grad_enabled(self, enabled: bool) -> None:
        if enabled and self.inference:
            raise Unsupported("the program enables gradients inside inference mode")
        self._heap.journal.cancel()
        torch_private.set_grad_enabled(enabled)

    # Scopes

    def enter_inference(self, manager: Any, enabled: bool) -> None:
        """It is only noted, for the reason that `borrowed` gives."""
        if self._caller_in_inference and not enabled:
            raise Unsupported("the program leaves the inference mode of its caller")
        outer = self.inference, torch.is_grad_enabled()

        def undo() -> None:
            self.inference = outer[0]
            torch_private.set_grad_enabled(outer[1])

        if self._inference_tensors is None and not self._caller_in_inference:
            self._inference_tensors = InferenceTensors(self._tracing.below, self._heap, lambda: self.inference)
            self._tracing.below = self._inference_tensors
        self.scopes.append(WithBlock(manager, undo))
        self.inference = enabled
        torch_private.set_grad_enabled(not enabled)

    def enter_device(self, device: torch.device) -> None:
        self.scopes.append(WithBlock(device, functools.partial(setattr, self, "device", self.device)))
        self.device = device

    def leave(self, manager: Any) -> None:
        if not self.scopes or self.scopes[-1].manager is not manager:
            raise ExemptBreak("the program leaves a mode that it entered before a break", "")
        self.scopes.pop().undo()

    @property
    def tracks_inference_tensors(self) -> bool:
        return self._inference_tensors is not None

    def is_inference_tensor(self, value: Any) -> bool:
        """Whether eager would give an inference tensor where the graph gives an ordinary one."""
        return self._inference_tensors is not None and self._inference_tensors.includes(value)

    def argument_source(self, tracked: TrackedObject) -> Source:
        """For one of the graph's inputs."""
        return self._inference_tensors.argument_source(tracked) if self._inference_tensors else tracked.source

    @contextlib.contextmanager
    def as_the_program_set_them(self) -> Iterator[None]:
        """For code that runs for real during the capture."""
        with contextlib.ExitStack() as modes:
            modes.enter_context(torch_private.modes_set_aside())
            if self.inference:
                modes.enter_context(torch.inference_mode())
            if self.device is not None:
                modes.enter_context(self.device)
            yield

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Inference mode is off meanwhile: it would change how ops arrive, and makes no difference to their results."""
        try:
            with torch.inference_mode(False), torch.set_grad_enabled(self._grad_enabled):
                try:
                    yield
                    if self.scopes:
                        self._findings.breaks_in_scope = True
                        raise Retry
                finally:
                    while self.scopes:
                        self.scopes.pop().undo()
                if torch.is_grad_enabled() != self._grad_enabled:
                    self._heap.effects.append(Effect(torch_private.set_grad_enabled, (not self._grad_enabled,), {}))
                if self._nesting or _autocast_state() != self._autocast_state:
                    self._heap.effects.append(Effect(_set_autocast_state, (_autocast_state(), self._nesting), {}))
        finally:
            if self._used_autocast:
                _set_autocast_state(self._autocast_state, -self._nesting)
