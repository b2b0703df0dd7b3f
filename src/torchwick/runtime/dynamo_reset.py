"""Hears of `torch.compiler.reset`, which tells each back end that Dynamo knows. Dynamo is not imported for this."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from torchwick.host import torch_private


class ResetListener:
    """The reset may be what first imports Dynamo. So this is also a finder of no modules, which sees that import."""

    def __init__(self, reset: Callable[[], None]) -> None:
        self.reset = reset
        self._awaits_import = False

    def listen(self) -> None:
        """Each reset forgets the back ends, so this comes before each compile."""
        self._register()
        if self._awaits_import and self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, *arguments: Any, **options: Any) -> None:
        if self._awaits_import:
            self._register()

    def _register(self) -> None:
        backends = torch_private.dynamos_backends()
        self._awaits_import = backends is None
        if backends is not None:
            backends[id(self)] = self
