"""How a native call ends, and what follows when it has not finished."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import Any

import torch

from torchwick.errors import CheckFailed, InternalError, failed_check
from torchwick.host import interrupts
from torchwick.ir.types import TensorType

NEVER = 2**62
_POLL_INTERVAL = 100_000_000  # nanoseconds. A look for Ctrl-C takes the GIL, and may have to wait for it.


class Status(enum.IntEnum):
    """A call that is not done has written to none of its inputs."""

    DONE = 0
    CHECK_FAILED = 1
    INTERRUPTED = 2


def poll_interval() -> int:
    return _POLL_INTERVAL if interrupts.is_main_thread() else NEVER


def before_another_try(status: int, arguments: Iterable[Any]) -> None:
    """Raises, unless the call was stopped for a handler of Ctrl-C that lets the program go on."""
    if status == Status.CHECK_FAILED:
        raise CheckFailed("a check on the data failed")
    tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
    types = list(map(TensorType.of, tensors))
    interrupts.handle_ctrl_c()
    if list(map(TensorType.of, tensors)) != types:
        raise CheckFailed("the handler of Ctrl-C changed the type of a tensor that was in use")


def failure_of_call(error: Exception) -> Exception:
    """Working out a call's sizes and allocating its results can fail as they would in eager. The rest is a bug."""
    if isinstance(error, ArithmeticError | MemoryError | RuntimeError | ValueError):
        return failed_check(error)
    bug = InternalError(f"a native call raised {type(error).__name__}: {error}")
    bug.__cause__ = error
    return bug
