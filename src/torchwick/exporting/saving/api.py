"""`save` and `load`. The format's code is imported when it is first used."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import torch

from torchwick.errors import Error, LoadError, Unsupported
from torchwick.host import pyruntime, torch_private
from torchwick.runtime.program import Program


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Checking types uses the compiler's tables, and the caller's modes must not colour the weights."""
    with (
        pyruntime.compiling,
        pyruntime.suited_to_compiling(),
        torch.inference_mode(False),
        torch_private.autocast_disabled(),
    ):
        yield


def save(program: Program, path: str | os.PathLike[str] | BinaryIO) -> None:
    """Writes a program to one file, with its weights as they are now.

    Args:
        program: what `export`, `trace` or `load` returned.
        path: a path, where a tracked file is replaced whole or not at all. Or a binary file object, which is written
            from its position and left open.
    """
    import json

    from torchwick.exporting.saving import container, files, operators, programs, reading

    if not isinstance(program, Program):
        raise TypeError(f"save() takes what export, trace or load returns, not a {type(program).__name__}")
    target = files.path_or_stream(path, "save", "write")
    try:
        with _undisturbed():
            document, weights = programs.encoded_program(program)
            text = json.dumps(document, separators=(",", ":"), allow_nan=False).encode()
            programs.decoded_program(reading.parsed(text), weights, operators.ANY_REGISTERED)  # so that it will load
        container.write(target, text, weights)
    except (reading.Malformed, Unsupported) as problem:
        remedy = "Keep to PyTorch's own ops and plain containers of tensors, and use export() for custom functions."
        raise Error(f"the program cannot be saved: {problem}\n  {remedy}") from None


def load(path: str | os.PathLike[str] | BinaryIO, *, allow_ops: Iterable[str] = ()) -> Program:
    """Opens a file that `save` wrote. It imports and runs nothing that the file names.

    Args:
        path: a path, whose weights are mapped. Or a binary file object, which is read from its position to the
            program's end and left open.
        allow_ops: the qualified names, such as "mylib::scale", of the `torch.library` ops that the file may call. This
            process must have registered them.
    """
    from torchwick.exporting.saving import container, files, programs, reading

    allowed = frozenset([allow_ops] if isinstance(allow_ops, str) else allow_ops)
    if not all(isinstance(name, str) and "::" in name for name in allowed):
        raise TypeError(f'`allow_ops` takes qualified names, such as "mylib::scale", not {allow_ops!r}')
    source = files.path_or_stream(path, "load", "read")
    name = files.name_of(source)
    try:
        with torch.inference_mode(False):
            document, weights = container.read(source)
        with _undisturbed():
            return programs.decoded_program(document, weights, allowed)
    except OSError as error:
        raise LoadError(f"{name} cannot be loaded: {error.strerror or error}") from error
    except reading.Malformed as problem:
        raise LoadError(f"{name} cannot be loaded: {problem}\n  {problem.remedy}") from None
    except (Exception, Unsupported) as error:  # a rule or a constructor has refused what the file gave it
        raise LoadError(f"{name} cannot be loaded: it is malformed ({type(error).__name__}: {error})") from error
