"""PyTorch's thread-local modes. A program sets them for real while it is captured, and they are put back afterwards."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchwick import torch_private
from torchwick.errors import Unsupported
from torchwick.frontend.heap import Effect, Heap

_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps")
_AUTOCAST_NESTING = {torch.autocast_increment_nesting: 1, torch.autocast_decrement_nesting: -1}

AUTOCAST_FUNCTIONS: tuple[Any, ...] = (
    *(torch.is_autocast_enabled, torch.get_autocast_dtype, torch.is_autocast_cache_enabled),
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


class Modes:
    def __init__(self, heap: Heap) -> None:
        self._heap = heap
        self._grad_enabled = heap.query(torch.is_grad_enabled)
        self.inference: bool = heap.query(torch.is_inference_mode_enabled)
        self.autocast: bool = heap.query(torch_private.any_autocast_enabled)
        for switch in (torch.get_default_dtype, *torch_private.KERNEL_SWITCHES):
            heap.query(switch)
        self._autocast_state, self._nesting, self._used_autocast = _autocast_state(), 0, False
        if self.autocast:
            self._guard_autocast()

    def _guard_autocast(self) -> None:
        guards, self._used_autocast = self._heap.guards, True
        guards.require(f"{guards.constant(_autocast_state)}() == {guards.constant(self._autocast_state)}")

    def call_autocast(self, function: Callable[..., Any], *args: Any) -> Any:
        if args and isinstance(args[0], str) and args[0] not in _AUTOCAST_DEVICES:
            raise Unsupported(f"the program uses autocast for the device '{args[0]}'")
        self._guard_autocast()
        self._nesting += _AUTOCAST_NESTING.get(function, 0)
        return function(*args)

    def set_grad_enabled(self, enabled: bool) -> None:
        if enabled and self.inference:
            raise Unsupported("the program enables gradients inside inference mode")
        torch_private.set_grad_enabled(enabled)

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Inference mode is off meanwhile: it would change how ops arrive, and makes no difference to their results."""
        try:
            with torch.inference_mode(False), torch.set_grad_enabled(self._grad_enabled):
                yield
                if torch.is_grad_enabled() != self._grad_enabled:
                    self._heap.effects.append(Effect(torch_private.set_grad_enabled, (not self._grad_enabled,), {}))
                if self._nesting or _autocast_state() != self._autocast_state:
                    self._heap.effects.append(Effect(_set_autocast_state, (_autocast_state(), self._nesting), {}))
        finally:
            if self._used_autocast:
                _set_autocast_state(self._autocast_state, -self._nesting)
