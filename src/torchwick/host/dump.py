"""With `TORCHWICK_DUMP=folder`, each compile gets a folder there, and each of its stages a numbered text file."""

from __future__ import annotations

import contextlib
import contextvars
import itertools
import os
import pathlib
import re
from collections.abc import Callable, Iterator

from torchwick import errors

_LONGEST_NAME = 60

_compile_numbers = itertools.count(1)


class _Folder:
    def __init__(self, name: str) -> None:
        safe_name = re.sub(r"[^\w.]+", "", name)[-_LONGEST_NAME:]
        self.path = pathlib.Path(os.environ["TORCHWICK_DUMP"], f"{os.getpid()}-{next(_compile_numbers):03}-{safe_name}")
        self.file_numbers = itertools.count(1)


_current: contextvars.ContextVar[_Folder | None] = contextvars.ContextVar("dump", default=None)


def is_wanted() -> bool:
    return bool(os.environ.get("TORCHWICK_DUMP"))


@contextlib.contextmanager
def compile_of(name: str) -> Iterator[None]:
    """A compile inside another is a part of it."""
    token = _current.set(_current.get() or (_Folder(name) if is_wanted() else None))
    try:
        yield
    finally:
        _current.reset(token)


def write(file: str, make_text: Callable[[], str]) -> None:
    if (folder := _current.get()) is None:
        return
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        (folder.path / f"{next(folder.file_numbers):02}-{file}").write_text(make_text() + "\n", encoding="utf-8")
    except OSError as error:
        _current.set(None)
        errors.warn(f"TORCHWICK_DUMP cannot be written to: {error}", errors.calling_location(), "Name another folder.")
