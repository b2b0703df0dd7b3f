"""Finds out from the program's frames whether it asks `query is key`, or goes through its `**kwargs` in order.

CPython tells nobody of either. So a frame whose bytecode could do so is taken to, with the values that it holds.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Collection, Iterator
from types import CodeType, FrameType
from typing import Any

import torch

from torchwick.errors import Location, is_library
from torchwick.runtime.unseen.bytecode import facts_about, value_in

_PYTORCH = os.path.dirname(torch.__file__) + os.sep


def is_pytorchs(code: CodeType) -> bool:
    """PyTorch compares tensors only to save work, as attention does to project once, so either answer is right."""
    return code.co_filename.startswith(_PYTORCH)


class Onlooker:
    def __init__(self, keywords: Collection[str], on_test: Callable[[Any, Any, Location], None]) -> None:
        """`on_test` is given each pair of objects that may be compared, possibly many times."""
        self._keywords = keywords
        self._on_test = on_test
        self._outermost = sys._getframe(1)
        self._identified: dict[int, Any] = {}
        self._plain: dict[int, CodeType] = {}  # code with nothing to look at; by id, since it is slow to hash
        self.ordered: set[str] = set()  # the keywords whose order may count

    def look_around(self) -> None:
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self._outermost:
            if id(frame.f_code) not in self._plain:
                self._look(frame)
            frame = frame.f_back

    @contextlib.contextmanager
    def at_every_call(self) -> Iterator[None]:
        """Also sees functions that run no op, at the price of slower Python. A debugger's own hook still runs."""
        outer = sys.gettrace()
        sys.settrace(hook := functools.partial(self._on_event, outer))
        try:
            yield
        finally:
            if sys.gettrace() in (hook, None):
                sys.settrace(outer)

    def _on_event(self, outer: Any, frame: FrameType, event: str, arg: Any) -> Any:
        """A function that compares is followed line by line, since a loop gives its variables new values."""
        code = frame.f_code
        inner = outer(frame, event, arg) if outer else None
        if code is torch.Tensor.__hash__.__code__ and frame.f_back and not is_library(frame.f_back.f_code.co_filename):
            self._note_identified([frame.f_locals.get("self")], frame.f_back.f_code)
        if is_library(code.co_filename):
            return inner
        self._look(frame)
        facts = facts_about(code)
        return functools.partial(self._on_event, inner) if facts.compared or facts.identified else inner

    def _look(self, frame: FrameType) -> None:
        code = frame.f_code
        if is_library(code.co_filename) or not any(facts_about(code)):
            self._plain[id(code)] = code
            return
        compared, identified, keywords = facts_about(code)
        for left, right in compared:
            self._on_test(value_in(frame, left), value_in(frame, right), _start_of(code))
        self._note_identified([value_in(frame, operand) for operand in identified], code)
        if keywords and type(given := frame.f_locals.get(keywords)) is dict:
            ours = given.keys() & self._keywords
            self.ordered |= ours if len(ours) > 1 else set()

    def _note_identified(self, found: list[Any], code: CodeType) -> None:
        """Any two tensors whose `id` or hash is taken may be compared by that."""
        for tensor in found:
            if issubclass(type(tensor), torch.Tensor) and id(tensor) not in self._identified:
                for other in self._identified.values():
                    self._on_test(tensor, other, _start_of(code))
                self._identified[id(tensor)] = tensor


def _start_of(code: CodeType) -> Location:
    return Location(code.co_filename, code.co_firstlineno)
