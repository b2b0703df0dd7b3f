"""Where the objects that a capture rests on have come from."""

import dataclasses
from dataclasses import dataclass


@dataclass
class Provenance:
    """What it takes to decide whether a capture would hold in another process. The sets are of ids."""

    tracked: set[int] = dataclasses.field(default_factory=set)
    read_natively: set[int] = dataclasses.field(default_factory=set)  # without guards on their contents
    members: dict[int, tuple[type, str]] = dataclasses.field(default_factory=dict)  # of immutable classes
    ties_to_process: str | None = None  # what it has used that only this process has
