"""The instructions with which a class body, and the annotations in it, reach the namespace of the class."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torchwick.frontend import protocols
from torchwick.frontend.frames import Frame
from torchwick.frontend.instructions import INSTRUCTIONS, instruction
from torchwick.frontend.values import Raised

if TYPE_CHECKING:
    from torchwick.frontend.interpreter import Interpreter


@instruction
def load_namespace(vm: Interpreter, frame: Frame, _: None) -> None:
    frame.stack.append(frame.namespace)


@instruction
def delete_name(vm: Interpreter, frame: Frame, name: str) -> None:
    try:
        protocols.invoke(vm, frame.namespace, "__delitem__", name)
    except Raised:
        raise Raised(NameError(f"name '{name}' is not defined")) from None


def _load_entry_or(fallback: str, vm: Interpreter, frame: Frame, name: str) -> None:
    try:
        frame.stack.append(protocols.get_item(vm, frame.stack.pop(), name))
    except Raised as raised:
        if not isinstance(raised.error, KeyError):
            raise
        INSTRUCTIONS[fallback](vm, frame, name)


@instruction
def load_entry_or_cell(vm: Interpreter, frame: Frame, name: str) -> None:
    _load_entry_or("load_cell", vm, frame, name)


@instruction
def load_entry_or_global(vm: Interpreter, frame: Frame, name: str) -> None:
    _load_entry_or("load_global", vm, frame, name)
