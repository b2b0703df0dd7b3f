"""How a native call ends, and what follows when it has not finished."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from typing import Any

import torch

from torchwick.errors import CheckFailed, InternalError, failed_check
from torchwick.host import interrupts
from torchwick.ir.types import TensorType

NEVER = 2**62
WORK_PER_POLL = 500_000_000  # scalar operations between two places where a call can stop for Ctrl-C
_POLL_INTERVAL = 100_000_000  # nanoseconds. A look for Ctrl-C takes the GIL, and may have to wait for it.


class Status(enum.IntEnum):
    """A call that is not done has written to none of its inputs."""

    DONE = 0
    CHECK_FAILED = 1
    INTERRUPTED = 2


class Control:
    """The words through which a loop's machine code is told what to do. See `loops`."""

    FIRST = 0  # pass
    STOP = 1  # it lowers this if the predicate ends the loop
    PREDICATE = 2  # its address, or zero
    WALKS = 3  # a step and a mask for each tensor


def poll_interval() -> int:
    return _POLL_INTERVAL if interrupts.is_main_thread() else NEVER


def before_another_try(status: int, arguments: Iterable[Any]) -> None:
    """Raises, unless the call was stopped for a handler of Ctrl-C that lets the program go on."""
    if status == Status.CHECK_FAILED:
        raise CheckFailed("a check on the data failed")
    _keeping_types(interrupts.handle_ctrl_c, arguments)


def let_ctrl_c_through(arguments: Iterable[Any]) -> None:
    _keeping_types(interrupts.let_through, arguments)


def _keeping_types(handle: Callable[[], None], arguments: Iterable[Any]) -> None:
    tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
    types = list(map(TensorType.of, tensors))
    handle()
    if list(map(TensorType.of, tensors)) != types:
        raise CheckFailed("the handler of Ctrl-C changed the type of a tensor that was in use")


def failure_of_call(error: Exception) -> Exception:
    """Working out a call's sizes and allocating its results can fail as they would in eager. The rest is a bug."""
    if isinstance(error, ArithmeticError | MemoryError | RuntimeError | ValueError):
        return failed_check(error)
    bug = InternalError(f"a native call raised {type(error).__name__}: {error}")
    bug.__cause__ = error
    return bug
