"""Imports inside a captured function."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING, Any

from torchwick.errors import Unsupported
from torchwick.frontend.values import natively

if TYPE_CHECKING:
    from torchwick.frontend.interpreter import Interpreter


def import_module(vm: Interpreter, name: str, package: str | None = None) -> Any:
    """A first import happens now, for real. That is once, as in eager, and the guards then see it in `sys.modules`."""
    name = natively(importlib.util.resolve_name, name, package)
    try:
        importlib.import_module(name)
    except Exception as error:
        raise Unsupported(
            f"importing `{name}` raised {type(error).__name__}", "Import it outside the function."
        ) from error
    return vm.shadows.get(vm.heap.constant(sys.modules), name)
