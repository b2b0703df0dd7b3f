"""On a system that torchwick has not run on, a child process tries native code first, where a crash costs nothing."""

from __future__ import annotations

import functools
import os
import platform
import subprocess
import sys

import torch

from torchwick.host import cache
from torchwick.host.importing import sources_digest

PASSED = "passed"
_PATIENCE = 120  # seconds

is_the_child = False


def is_needed() -> bool:
    return sys.platform != "linux" and not is_the_child


@functools.cache
def outcome(target: str, is_asked_anew: bool = False) -> str:
    """`PASSED`, or what went wrong. A child that could give no verdict is tried again by the next process."""
    key = f"self-test {sources_digest()} {sys.version} {torch.__version__} {platform.platform()} {target}"
    if not is_asked_anew and (stored := cache.fetch(key)):
        return stored.decode()
    try:
        found = _verdict()
    except subprocess.TimeoutExpired:
        return f"it took over {_PATIENCE} s"
    except OSError as error:
        return f"it cannot run: {error}"
    cache.keep(key, found.encode())
    return found


def _verdict() -> str:
    if getattr(sys, "frozen", False) or not sys.executable:  # that would start the application again
        raise OSError("this process has no Python to start")
    settings = {"PYTHONPATH": os.pathsep.join(sys.path), "TORCHWICK_CACHE_MB": "0", "TORCHWICK_DUMP": ""}
    child = subprocess.run(
        [sys.executable, "-P", "-X", "utf8", "-m", "torchwick.runtime.self_test"],
        env=os.environ | settings,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=_PATIENCE,
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
    )
    last_words = child.stderr.strip().splitlines()[-1:]
    return PASSED if child.returncode == 0 else ": ".join([f"it ended with code {child.returncode}", *last_words])
