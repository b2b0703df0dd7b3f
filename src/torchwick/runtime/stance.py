"""`set_stance`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torchwick.host import torch_private

DELAYING = ("eager_then_compile", "aot_eager_then_compile")
STANCES = ("default", "force_eager", "eager_on_recompile", "fail_on_recompile", *DELAYING)


class Stance(NamedTuple):
    """PyTorch's own record has these fields too."""

    stance: str
    backend: Any = None


_chosen = _DEFAULT = Stance("default")


def current() -> Stance:
    return (torch_private.pytorchs_stance_setting() or _DEFAULT) if _chosen is _DEFAULT else _chosen


class set_stance:
    """Says, for the whole process, what a compiled callable does. As a context manager or decorator it is undone after.

    Args:
        stance: "default" compiles what it lacks. "force_eager" runs everything eagerly. For a call that it has no code
            for, "eager_on_recompile" runs eagerly and "fail_on_recompile" raises `GuardFailed`. "eager_then_compile"
            and "aot_eager_then_compile" run the first call eagerly, so that the second knows which sizes vary.
        skip_guard_eval_unsafe: accepted for `torch.compiler.set_stance`'s sake. The guards still run.
        force_backend: under "default", takes the place of every `compile`'s own `backend`.
    """

    def __init__(
        self,
        stance: str = "default",
        *,
        skip_guard_eval_unsafe: bool = False,
        force_backend: str | Callable[..., Any] | None = None,
    ) -> None:
        global _chosen
        if stance not in STANCES:
            raise ValueError(f"unknown stance {stance!r}: choose one of {', '.join(map(repr, STANCES))}")
        if force_backend is not None:
            from torchwick.runtime.backends import named_backend  # it loads the compiler

            if stance != "default":
                raise ValueError(f"force_backend needs the stance 'default', not {stance!r}")
            named_backend(force_backend)
        self._earlier = _chosen
        self._own = Stance(stance, force_backend)
        _chosen = _DEFAULT if self._own == _DEFAULT else self._own

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        global _chosen
        _chosen = self._earlier

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        self.__exit__()

        @functools.wraps(function)
        def under_stance(*args: Any, **kwargs: Any) -> Any:
            with set_stance(self._own.stance, force_backend=self._own.backend):
                return function(*args, **kwargs)

        return under_stance
