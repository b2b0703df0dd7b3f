"""Tidies labels, the names by which a person knows a value, such as `self._modules.fc._parameters.weight`."""

from __future__ import annotations

import re

_PASSED_THROUGH = re.compile(r"\._(?:modules|parameters|buffers)(?=\.)|^[\w.<>]*__globals__\.")
_PLUMBING = re.compile(r"^$|^\.|^_|__|\.keys\b|\(\)$|\.stack\[|^exception$|_hooks\b|\._(modules|parameters|buffers)\b")
_ON_THE_STACK = re.compile(r"(.*)\.stack(\[\d+\])+")


def plain_label(label: str) -> str:
    return _PASSED_THROUGH.sub("", label)


def is_plumbing(label: str) -> bool:
    """Whether it names a part of Python's or PyTorch's machinery, and nothing that the user wrote."""
    return bool(_PLUMBING.search(label))


def quoted(label: str) -> str:
    pending = _ON_THE_STACK.fullmatch(label)
    return f"an intermediate value in `{pending[1]}`" if pending else f"`{label}`"
