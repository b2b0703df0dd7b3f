"""The back end that `torch.compile(model, backend="torchwick")` finds through its entry point."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torchwick.runtime.api import compile


def backend(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Dynamo's graph is a Python function over PyTorch's, so it is captured like any other, gradients included."""
    _ = module.code  # a lazy module writes its `forward` when this is read
    return compile(module.forward, mode=mode, options=options)
