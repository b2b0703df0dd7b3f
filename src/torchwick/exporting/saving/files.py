"""Moves bytes to and from what the user names: a path, or a binary file object."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import stat
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

_CHUNK = 2**20  # bytes


def path_or_stream(file: Any, caller: str, method: str) -> str | BinaryIO:
    """`method` is "read" or "write"."""
    if isinstance(file, str | bytes | os.PathLike):
        return os.fsdecode(file)
    if not callable(getattr(file, method, None)):
        raise TypeError(f"{caller}() takes a path or a binary file object, not a {type(file).__name__}")
    if getattr(file, "closed", False):
        raise ValueError(f"{caller}() was given a closed file")
    if _is_text(file):
        remedy = f'Open it with mode "{method[0]}b", or use io.BytesIO.'
        raise TypeError(f"{caller}() needs a binary file, and this one is in text mode\n  {remedy}")
    stream: BinaryIO = file
    return stream


def _is_text(file: Any) -> bool:
    """Wrappers such as `tempfile`'s have no telling class, but pass on the encoding."""
    return isinstance(file, io.TextIOBase) or isinstance(getattr(file, "encoding", None), str)


def name_of(file: str | BinaryIO) -> str:
    name = file if isinstance(file, str) else getattr(file, "name", None)
    return name if isinstance(name, str) and name else f"the {type(file).__name__}"


def chunks(file: BinaryIO, count: int) -> Iterator[bytes]:
    """The next so many bytes, or all that are left. A pipe may give fewer at a time than it is asked for."""
    while count > 0 and (chunk := file.read(min(count, _CHUNK))):
        count -= len(chunk)
        yield chunk


def write_all(file: BinaryIO, parts: Iterable[Any]) -> None:
    """An unbuffered file may take only some of what it is given. A plain object that takes all may return None."""
    for part in parts:
        rest = memoryview(part)
        while rest:
            chunk = bytes(rest[:_CHUNK])
            taken: int | None = file.write(chunk)
            if taken == 0 or (taken is None and isinstance(file, io.RawIOBase)):
                raise BlockingIOError(errno.EAGAIN, "the file takes no more bytes")
            rest = rest[taken or len(chunk) :]
    if hasattr(file, "flush"):
        file.flush()


def replace(path: str, parts: Iterable[Any]) -> None:
    """Whatever happens, `path` holds the old file or the new one, whole."""
    folder, name = os.path.split(path := os.path.realpath(path))
    if os.path.exists(path) and not os.path.isfile(path):
        raise OSError(f"{path} is not a regular file")
    partial = os.path.join(folder, f".{name[:48]}.{os.urandom(6).hex()}.partial")
    try:
        with open(partial, "xb") as file:
            with contextlib.suppress(OSError):
                os.chmod(partial, stat.S_IMODE(os.stat(path).st_mode))
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        raise
    with contextlib.suppress(OSError):  # not every system can flush a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
