"""From Python 3.15, `lazy import` leaves a proxy in a module's namespace, which the name's first use replaces.

The import happens during the capture, for real. That is once, as in eager, and the guards then see only its result.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
import types
from collections.abc import Callable
from typing import Any

from torchwick.errors import Unsupported
from torchwick.frontend.objects.heap import Heap
from torchwick.frontend.values import natively

_PROXY: Any = getattr(types, "LazyImportType", None)


def resolve_global(heap: Heap, namespace: dict[str, Any], name: str) -> None:
    proxy: Any = namespace.get(name)
    if type(proxy) is _PROXY:
        namespace[name] = _imported(heap, namespace, name, proxy.resolve)


def resolve_attribute(heap: Heap, namespace: dict[str, Any], name: str) -> None:
    """For a module's namespace. After `lazy import package.part`, the package has no `part` until it is asked for."""
    if _PROXY is None or name in namespace:
        resolve_global(heap, namespace, name)
        return
    part = f"{namespace.get('__name__')}.{name}"
    pending = tuple(vars(sys)["lazy_modules"]) if "__path__" in namespace else ()
    if any(f"{module}.".startswith(f"{part}.") for module in pending) and importlib.util.find_spec(part):
        _imported(heap, namespace, name, lambda: importlib.import_module(part))


def _imported(heap: Heap, namespace: dict[str, Any], name: str, load: Callable[[], Any]) -> Any:
    if not heap.tracked(namespace):  # nothing is being captured
        return natively(load)
    try:
        return load()
    except Exception as error:  # it may succeed on a later call
        cause = f"the lazy import of `{name}` raised {type(error).__name__}"
        raise Unsupported(cause, "Import it outside the function.") from error
