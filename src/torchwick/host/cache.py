"""The disk cache: byte strings by key. Whatever goes wrong with it costs a recompile, and nothing else.

An entry is a checksum of its key and data, and then the data. It appears by a rename, so it is whole or absent.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import pathlib
import re
import stat
import sys
import tempfile

_DEFAULT_MEGABYTES = 256
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_OUR_NAMES = re.compile(r"[0-9a-f]{64}|partial-\w+")
_SCANS_PER_FILL = 16

_unscanned_bytes: float = float("inf")  # written since the folder was last measured


def folder() -> pathlib.Path:
    chosen = os.environ.get("TORCHWICK_CACHE_DIR")
    if not chosen:
        import platformdirs

        chosen = platformdirs.user_cache_dir("torchwick", appauthor=False)
    return pathlib.Path(chosen, "code")


def limit() -> int:
    """In bytes. Zero turns the cache off."""
    megabytes = os.environ.get("TORCHWICK_CACHE_MB", "")
    return (int(megabytes) if megabytes.isdecimal() else _DEFAULT_MEGABYTES) * 10**6


def _is_private(status: os.stat_result) -> bool:
    """The entries are code that will be run, so nobody else may have been able to write them.

    On Windows a status shows neither owner nor rights. There the user's own folders are private from the start.
    """
    if sys.platform == "win32":
        return True
    return status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _path(key: str) -> pathlib.Path:
    return folder() / hashlib.sha256(key.encode()).hexdigest()


def _checksum(path: pathlib.Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()


def fetch(key: str) -> bytes | None:
    with contextlib.suppress(OSError):
        path = _path(key)
        if not limit() or not _is_private(path.parent.stat()) or not path.is_file():
            return None
        with path.open("rb") as file:
            stored = file.read(limit()) if _is_private(os.fstat(file.fileno())) else b""
        if stored[:_CHECKSUM_BYTES] == _checksum(path, data := stored[_CHECKSUM_BYTES:]):
            with contextlib.suppress(OSError):
                os.utime(path)
            return data
    return None


def keep(key: str, data: bytes) -> None:
    global _unscanned_bytes
    if len(data) >= limit():
        return
    with contextlib.suppress(OSError):
        path = _path(key)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_private(path.parent.stat()):
            return
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix="partial-", delete=False) as file:
            file.write(_checksum(path, data) + data)
        os.replace(file.name, path)
    _unscanned_bytes += len(data)
    if _unscanned_bytes > limit() / _SCANS_PER_FILL:
        _unscanned_bytes = 0
        shrink_to(limit() - limit() // _SCANS_PER_FILL)


def entries() -> list[tuple[float, int, pathlib.Path]]:
    """When each was last used, its size and its path, oldest first. What a killed process left counts too."""
    found = []
    with contextlib.suppress(OSError):
        for path in folder().iterdir():
            with contextlib.suppress(OSError):
                if _OUR_NAMES.fullmatch(path.name):
                    found.append(((status := path.lstat()).st_mtime, status.st_size, path))
    return sorted(found)


def shrink_to(size: int) -> None:
    present = entries()
    total = sum(entry[1] for entry in present)
    for _, entry_size, path in present:
        if size and total <= size:
            return
        with contextlib.suppress(OSError):
            path.unlink()
        total -= entry_size
