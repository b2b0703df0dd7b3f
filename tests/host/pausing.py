"""Stops a compile on another thread at a chosen stage."""

import concurrent.futures
import contextlib
import threading

PATIENCE = 60  # seconds, after which something has hung


@contextlib.contextmanager
def paused(monkeypatch, owner, name, call):
    """Starts `call` on a thread, and holds it at its first use of `owner.name`. Gives its future."""
    reached, released, original = threading.Event(), threading.Event(), getattr(owner, name)

    def pausing(*args, **kwargs):
        if not reached.is_set():
            reached.set()
            assert released.wait(PATIENCE)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, pausing)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        future = pool.submit(call)
        try:
            assert reached.wait(PATIENCE)
            yield future
        finally:
            released.set()
