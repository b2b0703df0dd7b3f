"""`set_stance`."""

from __future__ import annotations

from torchwick import torch_private

STANCES = ("default", "force_eager", "eager_on_recompile", "fail_on_recompile")

_chosen = "default"


def current() -> str:
    return torch_private.pytorchs_stance() if _chosen == "default" else _chosen


class set_stance:
    """Says, for the whole process, what a compiled callable does. As a context manager it is undone at the end.

    "default" compiles what it lacks. "force_eager" runs everything eagerly. For a call that it has no code for,
    "eager_on_recompile" runs eagerly and "fail_on_recompile" raises `GuardFailed`.
    """

    def __init__(self, stance: str = "default") -> None:
        global _chosen
        if stance not in STANCES:
            raise ValueError(f"unknown stance {stance!r}: choose one of {', '.join(map(repr, STANCES))}")
        self._earlier, _chosen = _chosen, stance

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        global _chosen
        _chosen = self._earlier
