"""What a compiled callable is told, and what it tells."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from torchwick.host.target import host_has
from torchwick.runtime.foreign import ForeignBackend
from torchwick.runtime.runners import Backend, eager_backend

RECOMPILE_LIMIT = 64


@dataclass(frozen=True)
class Stats:
    """What has happened to a compiled callable so far."""

    compiles: int  # graphs captured
    breaks: int  # places where a graph was split
    eager_calls: int  # calls that ran eagerly because they could not be captured
    kernels: int  # native kernels in all its graphs
    fallbacks: tuple[str, ...]  # the ops that its graphs run on PyTorch's kernels
    loaded: int = field(default=0, compare=False, repr=False)  # of the compiles, those that the disk cache had whole


@dataclass(frozen=True)
class Settings:
    backend: Backend
    fullgraph: bool
    disabled: bool
    recompile_limit: int = RECOMPILE_LIMIT
    dynamic: bool | None = None
    is_transformed: bool = False  # it serves calls under `torch.func`
    is_quiet: bool = False  # what cannot be captured whole runs eagerly, without a word
    is_optional: bool = False  # nobody asked for it, so it never warns, and calls of compiled code stay calls
    foreign: ForeignBackend | None = None  # takes the place of `backend`
    is_forced: bool = False  # its back end comes from the stance
    name: str | None = None  # in place of the callable's own
    in_background: bool = False

    @property
    def is_native(self) -> bool:
        return self.backend is not eager_backend and not self.foreign and host_has(frozenset())


def total_of(parts: Sequence[Stats]) -> Stats:
    return Stats(
        compiles=sum(part.compiles for part in parts),
        breaks=sum(part.breaks for part in parts),
        eager_calls=sum(part.eager_calls for part in parts),
        kernels=sum(part.kernels for part in parts),
        fallbacks=tuple(dict.fromkeys(op for part in parts for op in part.fallbacks)),
        loaded=sum(part.loaded for part in parts),
    )
