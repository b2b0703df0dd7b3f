"""What happens on a release of PyTorch, Python or llvmlite that lacks something which torchwick relies on.

Each private name is looked up once, together with the feature that needs it:

    keeps_graph = find("torch._C._autograd._get_current_graph_task_keep_graph", Feature.SPEED, lambda: True)

If the name is gone, the last argument takes its place. Without one, a placeholder does, which raises `Unavailable` when
it is called; the stages take a slower path for that, as for any `Unsupported`. The next capture then gives one warning
for all that is missing.
"""

from __future__ import annotations

import contextlib
import enum
import platform
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from torchwick import errors
from torchwick.errors import Error, Unsupported


class Feature(enum.Enum):
    """Each value says what becomes of a program without the feature."""

    CAPTURE = "compiled callables run eagerly, and nothing else can be captured"
    NATIVE_CODE = "compiled graphs run on PyTorch's kernels"
    NATIVE_BACKWARD = "graphs with gradients run on PyTorch's kernels"
    SOME_STEPS = "the steps that need it run eagerly, or on PyTorch's kernels"
    SAVING_HOOKS = "calls under `checkpoint` or other hooks for saved tensors run eagerly"
    TRANSFORMS = "whatever uses `torch.func` runs eagerly"
    CUSTOM_OPS = "ops from `torch.library` run outside the graph"
    TOOLKIT = "`make_graph`, `trace` and `FakeMode` cannot be used"
    EXPORT = "modules cannot be exported or loaded"
    PROFILING = "profiles do not name compiled calls"
    DYNAMO = "some of `torch.compiler`'s controls do not reach torchwick"
    SPEED = "some calls take more time or memory"


class Dependency(NamedTuple):
    name: str
    module: str | None  # None for Python itself
    oldest: tuple[int, int]  # of the tested versions
    newest: tuple[int, int]

    @property
    def version(self) -> str:
        if self.module is None:
            return platform.python_version()
        return str(getattr(sys.modules.get(self.module), "__version__", "(of unknown version)"))

    @property
    def is_newer_than_tested(self) -> bool:
        return tuple(map(int, re.findall(r"\d+", self.version)[:2])) > self.newest

    @property
    def advice(self) -> str:
        tested = " to ".join(f"{major}.{minor}" for major, minor in sorted({self.oldest, self.newest}))
        return f"This torchwick is tested with {self.name} {tested}. Upgrade torchwick, or use a tested {self.name}."


PYTORCH = Dependency("PyTorch", "torch", (2, 13), (2, 16))
PYTHON = Dependency("Python", None, (3, 11), (3, 15))
LLVMLITE = Dependency("llvmlite", "llvmlite", (0, 50), (0, 50))


class Loss(NamedTuple):
    feature: Feature
    dependency: Dependency
    cause: str  # with the version, as in "PyTorch 2.17.0 has no `torch._C._is_tracing`"

    def __str__(self) -> str:
        return f"{self.cause}, so {self.feature.value}"


class Unavailable(Unsupported, Error):
    """A step needs a feature that is lost. Where there is no slower path, it reaches the user as an `Error`."""

    @staticmethod
    def through(loss: Loss) -> Unavailable:
        return Unavailable(str(loss), loss.dependency.advice)


_losses: dict[Feature, Loss] = {}  # the first for each feature
_told: set[tuple[Feature, Dependency]] = set()
_untold: list[Loss] = []

ABSENT: Any = object()


def resolve(path: str, root: Any = None) -> Any:
    """What a dotted path names, or `ABSENT`. Nothing is imported. With a `root`, that stands for the first part."""
    parts = path.split(".")
    found = sys.modules.get(parts[0], ABSENT) if root is None else root
    for count, part in enumerate(parts[1:], 2):
        found = sys.modules.get(".".join(parts[:count])) or getattr(found, part, ABSENT)
    return found


def find(path: str, feature: Feature, substitute: Any = ABSENT, *, root: Any = None) -> Any:
    """What PyTorch has at a dotted path. If it has nothing, the feature is lost."""
    found = resolve(path, root)
    if found is not ABSENT:
        return found
    loss = note_missing(path, feature)
    return Placeholder(loss) if substitute is ABSENT else substitute


def find_all(feature: Feature, *paths: str) -> tuple[Any, ...]:
    """Those that are there."""
    found = (find(path, feature, None) for path in paths)
    return tuple(value for value in found if value is not None)


class Placeholder:
    """Stands for a function or an op that is gone. Each attribute is another, as an op's overloads must be."""

    def __init__(self, loss: Loss) -> None:
        self._loss = loss

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise Unavailable.through(self._loss)

    def __getattr__(self, name: str) -> Placeholder:
        if name.startswith("_"):
            raise AttributeError(name)
        setattr(self, name, member := Placeholder(self._loss))
        return member


def note_missing(path: str, feature: Feature) -> Loss:
    loss = Loss(feature, PYTORCH, f"PyTorch {PYTORCH.version} has no `{path}`")
    _losses.setdefault(feature, loss)
    _note(loss)
    return loss


def _note(loss: Loss) -> None:
    if (loss.feature, loss.dependency) not in _told:
        _told.add((loss.feature, loss.dependency))
        _untold.append(loss)


def is_lost(feature: Feature) -> bool:
    return feature in _losses


def require(feature: Feature) -> None:
    if feature in _losses:
        raise Unavailable.through(_losses[feature])


def warn_of_losses() -> None:
    """Gives one warning for all that the user has not been told of."""
    losses = _untold[:]
    _untold[:] = []
    if losses:
        advice = " ".join(dict.fromkeys(loss.dependency.advice for loss in losses))
        errors.warn("; ".join(map(str, losses)), errors.calling_location(), advice)


def _unavailable(feature: Feature, dependency: Dependency, cause: str) -> Unavailable:
    """Warns, the first time, of a loss that shows only in use. Gives the exception to raise."""
    loss = Loss(feature, dependency, cause)
    _note(loss)
    warn_of_losses()
    return Unavailable.through(loss)


def unknown_bytecode(version: tuple[int, int]) -> Unavailable:
    return _unavailable(
        Feature.CAPTURE, PYTHON, f"torchwick cannot read the bytecode of Python {version[0]}.{version[1]}"
    )


@contextlib.contextmanager
def using_llvmlite() -> Iterator[None]:
    """A missing name is llvmlite's doing. IR that it rejects is our own fault, unless it is newer than any tested."""
    try:
        yield
    except (Error, errors.TraceWarning):
        raise
    except Exception as error:
        if not (isinstance(error, AttributeError | ImportError) or LLVMLITE.is_newer_than_tested):
            raise
        first_line = str(error).partition("\n")[0]
        cause = f"llvmlite {LLVMLITE.version} fails with {type(error).__name__} ({first_line})"
        raise _unavailable(Feature.NATIVE_CODE, LLVMLITE, cause) from error


def untested_versions() -> str:
    """For a warning about a fault, of which they are a likely cause."""
    newer = [dependency for dependency in (PYTORCH, PYTHON, LLVMLITE) if dependency.is_newer_than_tested]
    return " ".join(f"{dependency.name} {dependency.version} is newer than any tested." for dependency in newer)
