"""Keeps `import torchwick` short."""

from __future__ import annotations

import contextlib
import gc
import importlib
from collections.abc import Iterator, Mapping
from typing import Any


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """An import leaves little garbage, and one full pass over PyTorch's objects takes longer than all of ours."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class LazyNames:
    """A module's `__getattr__`, which imports each name from its home when it is first asked for."""

    def __init__(self, namespace: dict[str, Any], homes: Mapping[str, str]) -> None:
        self._namespace, self.homes = namespace, homes

    def __call__(self, name: str) -> Any:
        if name not in self.homes:
            raise AttributeError(f"module {self._namespace['__name__']!r} has no attribute {name!r}")
        return self._namespace.setdefault(name, self.fetch(name))

    def fetch(self, name: str) -> Any:
        with without_collecting():
            return getattr(importlib.import_module(self.homes[name]), name)
