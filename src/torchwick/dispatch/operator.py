"""Operators that are defined and dispatched in Python, and so may take functions as arguments."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from torchwick.dispatch import dispatcher
from torchwick.dispatch.dispatcher import Dispatcher, Layer, Route
from torchwick.dispatch.fake_tensor import FakeTensor, as_fake
from torchwick.dispatch.faking import Faking
from torchwick.dispatch.handler import Args, Kwargs
from torchwick.errors import Error, calling_location, describe
from torchwick.host import torch_private
from torchwick.ir.graph import leaves, map_leaves
from torchwick.ops.primitives import PrimitiveOp, needs_autograd

Implementation = TypeVar("Implementation", bound=Callable[..., Any])
Key = Layer | type

FALLTHROUGH: Any = object()


class _InProgress(threading.local):
    def __init__(self) -> None:
        self.calls: list[tuple[Operator, Any, list[int]]] = []  # each with the step that it is at, and its functions


_in_progress = _InProgress()


class Operator:
    """A function with one implementation for each layer, or class of dispatch mode, that it may meet.

    A call goes to the first active layer that does not fall through. An implementation passes it further down by
    calling the operator again with the same functions.
    """

    ignores_unknown_modes = False

    def __init__(self, name: str) -> None:
        self.name = self.__name__ = name
        self._implementations: dict[Key, Any] = {}
        self._node = PrimitiveOp(self, name)

    def __repr__(self) -> str:
        return f"Operator({self.name!r})"

    def impl(self, key: Key) -> Callable[[Implementation], Implementation]:
        """A decorator. The implementation for a class of mode gets the mode first, and runs with it set aside."""
        if not isinstance(key, Layer) and not (isinstance(key, type) and hasattr(key, "__torch_dispatch__")):
            raise TypeError(f"`{self.name}` takes a torchwick.Layer or a class of dispatch mode, not {key!r}")

        def register(implementation: Implementation) -> Implementation:
            self._implementations[key] = implementation
            return implementation

        return register

    def fallthrough(self, key: Key) -> None:
        """Lets calls pass this layer or mode untouched."""
        if key is Layer.BACKEND:
            raise ValueError(f"`{self.name}` cannot fall through Layer.BACKEND, since no layer lies below it")
        self.impl(key)(FALLTHROUGH)

    def implementation(self, step: Any) -> Any:
        """For a layer or a mode; None when there is none."""
        keys = [step] if isinstance(step, Layer) else type(step).__mro__
        default = FALLTHROUGH if self.ignores_unknown_modes and not isinstance(step, Layer) else None
        return next((self._implementations[key] for key in keys if key in self._implementations), default)

    def missing(self, step: Any) -> tuple[str, str]:
        """The cause and the remedy."""
        key = str(step) if isinstance(step, Layer) else type(step).__name__
        others = "" if step is Layer.BACKEND else f", or call .fallthrough({key})"
        return f"the operator `{self.name}` has no implementation for {key}", f"Add one with .impl({key}){others}."

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        functions = [id(argument) for argument in (*args, *kwargs.values()) if callable(argument)]
        passed = [step for operator, step, given in _in_progress.calls if operator is self and given == functions]
        for step in _active_steps(args, kwargs):
            implementation = self.implementation(step)
            if implementation is FALLTHROUGH or any(step is earlier for earlier in passed):
                continue
            if implementation is None:
                cause, remedy = self.missing(step)
                raise Error(describe(cause, calling_location(), remedy))
            if step is Layer.BACKEND:
                return implementation(*args, **kwargs)
            _in_progress.calls.append((self, step, functions))
            try:
                return self._run(step, implementation, args, kwargs)
            finally:
                _in_progress.calls.pop()
        raise AssertionError("Layer.BACKEND is always active")

    def _run(self, step: Any, implementation: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        if not isinstance(step, Layer):
            with torch_private.modes_set_aside(torch_private.dispatch_modes().index(step) + 1):
                return implementation(step, *args, **kwargs)
        active = dispatcher.innermost()
        if step is Layer.FAKE and active and active.route.tracing:
            return self._record_whole(active, implementation, args, kwargs)
        return implementation(*args, **kwargs)

    def _record_whole(self, active: Dispatcher, implementation: Any, args: Args, kwargs: Kwargs) -> Any:
        """The implementation for fakes gives only types, so the graph gets one node that calls the operator."""
        assert active.route.tracing is not None
        if any(isinstance(held, FakeTensor) for held in _closed_over([*args, *kwargs.values()])) or kwargs:
            cause = f"`{self.name}` is recorded as one node, so it cannot take keywords or close over traced tensors"
            raise Error(describe(cause, calling_location(), "Pass them as positional arguments."))
        with active.rerouted(Route(Faking(frugal=True))):
            result = implementation(*args)
        result = map_leaves(torch.Tensor, lambda tensor: FakeTensor.of_type(as_fake(tensor).tensor_type), result)
        active.route.tracing.record(self._node, args, result)
        return result


def _active_steps(args: Args, kwargs: Kwargs) -> Iterator[Any]:
    if needs_autograd((args, kwargs)):
        yield Layer.AUTOGRAD
    for mode in torch_private.dispatch_modes():
        if isinstance(mode, Dispatcher):
            yield from mode.route.layers
            break
        yield mode
    yield Layer.BACKEND


def _closed_over(arguments: Sequence[Any]) -> Iterator[Any]:
    for argument in arguments:
        for cell in getattr(argument, "__closure__", None) or ():
            yield from leaves(torch.Tensor, cell.cell_contents)
