"""Tells the user, once, of a call that runs eagerly, or of a failure in torchwick or in a back end it was given."""

from __future__ import annotations

import logging
from collections.abc import Hashable
from dataclasses import dataclass, field

from torchwick.errors import Error, Location, TraceWarning, Unsupported, describe, warn
from torchwick.host.compatibility import Unavailable, untested_versions

logger = logging.getLogger("torchwick")

# These are meant for the user. A warning is raised when warnings have been made errors.
NOT_FAULTS = (Error, TraceWarning)

_REMEDY = "The logger `torchwick` has the traceback, at level INFO."


@dataclass
class Faults:
    """Those of one compiled callable."""

    name: str = "a graph"
    location: Location | None = None
    are_raised: bool = False
    is_quiet: bool = False
    _told: set[Hashable] = field(default_factory=set)

    def note(self, error: BaseException, consequence: str, culprit: str = "its compile") -> None:
        cause = f"{culprit} failed with {type(error).__name__}: {error}"
        if self.are_raised:
            remedy = f"Without fullgraph=True it {consequence}."
            raise Error(describe(f"`{self.name}` cannot run: {cause}", self.location, remedy)) from error
        level = logging.ERROR if self.is_quiet else logging.INFO
        logger.log(level, "`%s` %s: %s", self.name, consequence, cause, exc_info=error)
        if not self.is_quiet:
            self.warn_once("fault", f"`{self.name}` {consequence}: {cause}", f"{_REMEDY} {untested_versions()}".strip())

    def note_eager_call(self, reason: Unsupported) -> None:
        if isinstance(reason, Unavailable):  # the user has been told, once for the whole process
            return
        cause = f"`{self.name}` runs eagerly: {reason.cause}"
        location = reason.location or self.location
        if not self.is_quiet and self._is_news((reason.cause.partition(";")[0], location)):
            logger.info("%s", describe(cause, location, reason.remedy))
            warn(cause, location, reason.remedy)

    def warn_once(self, kind: str, cause: str, remedy: str = "") -> None:
        if self._is_news(kind):
            warn(cause, self.location, remedy)

    def _is_news(self, subject: Hashable) -> bool:
        is_news = subject not in self._told
        self._told.add(subject)
        return is_news
