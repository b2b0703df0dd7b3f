"""How another process gets its own copy of something that cannot be pickled, such as a builtin of machine code."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any, TypeVar

Made = TypeVar("Made")

GENERATED_FILE = "<torchwick"  # how the name of the file of a generated function starts

_recipes: dict[int, tuple[Any, Callable[..., Any], tuple[Any, ...]]] = {}


def made_by(value: Made, function: Callable[..., Any], *args: Any) -> Made:
    """For a value that lasts as long as the process."""
    _recipes[id(value)] = value, function, args
    return value


def recipe_for(value: Any) -> tuple[Callable[..., Any], tuple[Any, ...]] | None:
    found = _recipes.get(id(value))
    return found and found[1:]


def is_generated(function: Any) -> bool:
    return type(function) is types.FunctionType and function.__code__.co_filename.startswith(GENERATED_FILE)
