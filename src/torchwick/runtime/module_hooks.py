"""Hooks that are put on a compiled module. Its original runs them, and they must still be given the compiled one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class BoundHook:
    """It passes for the hook, since code that removes one often looks for it by its class and attributes."""

    def __init__(self, hook: Callable[..., Any], module: Any) -> None:
        self._hook = hook
        self._module = module

    def __call__(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._hook(self._module, *args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._hook)

    def __getattr__(self, name: str) -> Any:
        if name == "__deepcopy__":
            raise AttributeError(name)
        return getattr(self._hook, name)

    def __eq__(self, other: object) -> bool:
        return self is other or bool(self._hook == other)

    def __hash__(self) -> int:
        return hash(self._hook)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return BoundHook, (self._hook, self._module)


def _registering(name: str) -> Callable[..., Any]:
    def register(self: Any, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        is_pytorchs = type(hook).__module__.startswith("torch.")  # as for pruning, which asks for no identity
        bound = hook if is_pytorchs else BoundHook(hook, self)
        return getattr(self.torchwick_compiler.target, name)(bound, *args, **kwargs)

    return register


class RegistersHooks:
    __slots__ = ()

    register_forward_hook = _registering("register_forward_hook")
    register_forward_pre_hook = _registering("register_forward_pre_hook")
    register_backward_hook = _registering("register_backward_hook")
    register_full_backward_hook = _registering("register_full_backward_hook")
    register_full_backward_pre_hook = _registering("register_full_backward_pre_hook")
