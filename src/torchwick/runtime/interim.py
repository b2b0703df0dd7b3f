"""With the option "background", a capture first runs on PyTorch's kernels. Its native variant then takes that place."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable

from torchwick.frontend.outcomes import Captured
from torchwick.host import background
from torchwick.host.settings import CodeSettings
from torchwick.runtime.backends import native_backend
from torchwick.runtime.faults import Faults
from torchwick.runtime.runners import Tally, eager_backend
from torchwick.runtime.variants import Variant, variant_of

logger = logging.getLogger("torchwick")


def interim_variant(captured: Captured) -> Variant:
    """Its ops are no fallbacks, and so are not counted."""
    return variant_of(captured, captured.check_so_far(), eager_backend(captured.graph, None, Tally()), Tally())


def start_native_variant(
    captured: Captured, faults: Faults, may_append: bool, deliver: Callable[[Variant | None], None]
) -> None:
    """None is delivered if the call must be captured again. After a failure, of which it warns, nothing is."""
    tally = Tally(faults=dataclasses.replace(faults, are_raised=False))  # there is nobody to raise to
    settings = CodeSettings.current()

    def work() -> None:
        try:
            run = native_backend(captured.graph, captured.tape, tally, may_append)
            if tally.compile_backward:
                tally.compile_backward()
        except Exception:  # the warning, where warnings are errors
            logger.exception("`%s` stays on PyTorch's kernels", faults.name)
            return
        is_unchanged = CodeSettings.current() == settings
        deliver(variant_of(captured, captured.make_check(), run, tally) if is_unchanged else None)

    background.start(work, when_lost=lambda: deliver(None))
