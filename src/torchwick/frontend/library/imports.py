"""Imports inside a captured function."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from typing import Any

from torchwick.errors import Unsupported, is_installed
from torchwick.frontend.library import ordering
from torchwick.frontend.library.interface import CallContext
from torchwick.frontend.values import ExemptBreak, natively


def import_module(vm: CallContext, name: str, package: str | None = None) -> Any:
    """A first import happens for real: now, if the module cannot notice. The guards then see it in `sys.modules`."""
    name = natively(importlib.util.resolve_name, name, package)
    is_early = name not in sys.modules and (ordering.has_pending_changes(vm) or ordering.may_be_skipped(vm))
    if is_early and not _is_installed(name.partition(".")[0]):
        vm.shadows.get(vm.heap.constant(sys.modules), name)
        raise ExemptBreak(f"`{name}` is imported for the first time", "Import it outside the function.")
    if name not in sys.modules:
        vm.plan.findings.made_for_real.add(name)
    if name in vm.plan.findings.made_for_real:
        vm.heap.guards.prepare(functools.partial(importlib.import_module, name))
    try:
        importlib.import_module(name)
    except Exception as error:
        raise Unsupported(
            f"importing `{name}` raised {type(error).__name__}", "Import it outside the function."
        ) from error
    return vm.shadows.get(vm.heap.constant(sys.modules), name)


def _is_installed(package: str) -> bool:
    """Such a package knows nothing of the program, and is often imported lazily."""
    spec = (
        getattr(sys.modules[package], "__spec__", None) if package in sys.modules else importlib.util.find_spec(package)
    )
    file = spec.origin or "" if spec else ""
    return package in sys.stdlib_module_names or is_installed(file)
