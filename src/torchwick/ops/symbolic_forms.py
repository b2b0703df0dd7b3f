"""PyTorch's composite functions whose C++ would fix every size, in a form that leaves them symbolic.

Each declines before it records anything.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torchwick.host import torch_private
from torchwick.ir.scalar import FLOATS
from torchwick.ops.table import aten, require

RESIZERS = [
    getattr(space, name)
    for space in torch_private.OPERATOR_NAMESPACES
    for name in dir(space)
    if name.lstrip("_").startswith("upsample_")
]


def _resize(name: str, x: Tensor, plane: Any, *options: Any) -> Any:
    """The last option is the scales, where `plane` is None."""
    require(len(options) == (1 if "nearest" in name else 2))
    *aligns_corners, scales = options
    given = scales if plane is None else plane
    require((plane is None) != (scales is None) and isinstance(given, list | tuple) and len(given) == x.ndim - 2)
    require(f"{len(given)}d" in name and not torch.are_deterministic_algorithms_enabled())
    if plane is None:
        scales = list(map(float, scales))
        plane = [n * int(by) if by.is_integer() else torch.sym_int(n * by) for n, by in zip(x.shape[2:], scales)]
    return getattr(aten, name).default(x, list(plane), *aligns_corners, *(scales or ()))


def _stft(x: Tensor, size: int, hop: int | None, length: int | None, window: Tensor | None, *options: Any) -> Any:
    normalized, onesided, is_complex, *alignment = options
    hop = size // 4 if hop is None else hop
    length = size if length is None else length
    require(is_complex and not any(alignment) and x.dtype in FLOATS[:2] and x.ndim in (1, 2) and x.numel())
    require(window is not None and window.dtype == x.dtype and window.shape == (length,))
    assert window is not None
    require(hop > 0 and 0 < length <= size <= x.shape[-1] and onesided in (None, True))
    before = (size - length) // 2
    frames = x.unfold(-1, size, hop) * functional.pad(window, (before, size - length - before))
    return torch.fft.rfft(frames.contiguous(), norm="ortho" if normalized else None).mT


def _max_pool1d(x: Tensor, size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> Tensor:
    require(x.ndim == 3 and x.shape[1] > 1 and x.is_contiguous() and x.dtype in FLOATS)
    settings = [[n] if isinstance(n, int) else list(n) for n in (size, stride or size, padding, dilation)]
    require(all(len(setting) == 1 for setting in settings))
    in_a_row = [[neutral, *setting] for neutral, setting in zip((1, 1, 0, 1), settings)]
    return torch.max_pool2d(x.unsqueeze(2), *in_a_row, ceil_mode).squeeze(2)  # type: ignore[call-arg,arg-type]


def _diff(x: Tensor, n: int = 1, dim: int = -1) -> Tensor:
    require(n == 1 and x.dtype != torch.bool and -x.ndim <= dim < x.ndim and x.shape[dim] > 1)
    return x.narrow(dim, 1, x.shape[dim] - 1) - x.narrow(dim, 0, x.shape[dim] - 1)


SYMBOLIC_FORMS: dict[Any, Callable[..., Any]] = {
    torch_private.native_stft: _stft,
    torch.max_pool1d: _max_pool1d,
    torch.diff: _diff,
    Tensor.diff: _diff,
    **{function: functools.partial(_resize, function.__name__) for function in RESIZERS},
}
