"""Keeps `import torchwick` short, and knows which sources it has imported."""

from __future__ import annotations

import contextlib
import functools
import gc
import hashlib
import importlib
import os
import pathlib
import time
from collections.abc import Iterator, Mapping
from typing import Any

_PACKAGE = pathlib.Path(__file__).parent.parent
_IMPORTED_AT = time.time()


@functools.cache
def sources_digest() -> str | None:
    """Of their contents, since containers and packages normalise the times of files.

    None if there are no sources, or if an upgrade has replaced one since the import: it is not the code that runs.
    """
    files = []
    for folder, inner, names in os.walk(_PACKAGE):
        inner[:] = sorted(set(inner) - {"__pycache__"})
        files += [folder + os.sep + name for name in sorted(names) if name.endswith(".py")]
    digest = hashlib.sha256()
    try:
        for path in files:
            with open(path, "rb", buffering=0) as file:
                digest.update(hashlib.sha256(file.read()).digest())
                status = os.fstat(file.fileno())  # on Windows, its ctime is when it was made
            if any(_IMPORTED_AT < moment <= time.time() for moment in (status.st_ctime, status.st_mtime)):
                return None
    except OSError:
        return None
    return digest.hexdigest() if files else None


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
        self._namespace = namespace
        self.homes = homes

    def __call__(self, name: str) -> Any:
        if name not in self.homes:
            raise AttributeError(f"module {self._namespace['__name__']!r} has no attribute {name!r}")
        return self._namespace.setdefault(name, self.fetch(name))

    def fetch(self, name: str) -> Any:
        with without_collecting():
            return getattr(importlib.import_module(self.homes[name]), name)
