"""`quantize`: which weights shrink, and to what."""

from __future__ import annotations

import fnmatch
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from torchwick.ops.quantized import BITS, Format
from torchwick.quantization.uses import Use, guessed_use, uses_in
from torchwick.quantization.weights import DTYPES, QuantizedWeight

logger = logging.getLogger("torchwick")

Model = TypeVar("Model", bound=nn.Module)

_KNOWN = nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d
_LEAST_IMPORTANCE = 0.1  # of a channel, beside the mean, as the examples may not have shown all that it does


class _Place(NamedTuple):
    path: str
    layer: nn.Module
    name: str


class _Choice(NamedTuple):
    places: list[_Place]  # more than one if the weight is tied
    precision: str
    is_transposed: bool
    importance: torch.Tensor | None


def quantize(
    model: Model, precision: str = "int8", *, skip: Iterable[str] = (), examples: Iterable[Any] | None = None
) -> Model:
    """Shrinks the weights of a module's products, convolutions and embeddings in place, and returns the module.

    Args:
        model: a module. Its inputs and outputs keep their dtypes, and its quantized weights are frozen.
        precision: "bfloat16", "int8" or "int4". With "int4", embeddings get 8 bits.
        skip: patterns such as "*.lm_head" for the names of modules or parameters that are to stay as they are.
        examples: tuples of arguments for the model. They show which other parameters it multiplies by, and make "int4"
            more accurate.
    """
    return quantize_with_progress(model, precision, skip, examples, iter)


def quantize_with_progress(
    model: Model, precision: str, skip: Iterable[str], examples: Any, progress: Callable[[Any], Iterable[Any]]
) -> Model:
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize() takes a module, not a {type(model).__name__}")
    if not isinstance(precision, str) or precision not in BITS:
        raise ValueError(f"unknown precision {precision!r}: give one of {', '.join(map(repr, BITS))}")
    choices = list(_choices(model, precision, [skip] if isinstance(skip, str) else list(skip), examples))
    for choice in choices:
        if not _weight_at(choice.places[0]).isfinite().all():
            raise ValueError(f"`{choice.places[0].path}` holds NaN or infinity, so nothing was quantized")
    # One at a time, so that the memory of each old weight can serve the next.
    for places, *form in progress(choices):
        with torch.inference_mode(False), torch.no_grad():
            weight = nn.Parameter(QuantizedWeight.of(_weight_at(places[0]), *form), requires_grad=False)
        for place in places:
            setattr(place.layer, place.name, weight)
    return model


def _weight_at(place: _Place) -> torch.Tensor:
    return place.layer.get_parameter(place.name)


def _choices(model: nn.Module, precision: str, patterns: list[str], examples: Any) -> Iterator[_Choice]:
    places_of: dict[int, list[_Place]] = {}
    for path, parameter in model.named_parameters(remove_duplicate=False):
        layer, _, name = path.rpartition(".")
        places_of.setdefault(id(parameter), []).append(_Place(path, model.get_submodule(layer), name))
    skipped = _skipped(model, patterns)
    uses = {} if examples is None else uses_in(model, examples)
    guess = _guesser()
    for key, places in places_of.items():
        weight = _weight_at(places[0])
        if weight.ndim < 2 or any(place.path in skipped for place in places):
            continue
        use = uses.get(key)
        obstacle = _obstacle(weight, places)
        is_transposed = None if obstacle else use.is_transposed if use else guess(places)
        is_table = any(isinstance(place.layer, nn.Embedding) for place in places)
        own = "int8" if is_table and precision == "int4" else precision
        channels = weight.shape[0 if is_transposed else 1]
        if not obstacle and is_transposed is None:
            obstacle = "no product with it was seen"
        elif not obstacle and weight.ndim > 2 and _wastes_a_group(own, channels):
            own = "bfloat16"  # as for the first layer on an image, which is much of the work
        elif not obstacle and _wastes_a_group(own, channels):
            obstacle = f"its {channels} input channels are too few to fill a group"
        if obstacle:
            logger.info("`%s` is not quantized, as %s", places[0].path, obstacle)
        else:
            yield _Choice(places, own, bool(is_transposed), _importance(use) if use else None)


def _wastes_a_group(precision: str, channels: int) -> bool:
    return Format.of(precision, channels).padded(channels) > 2 * channels


def _skipped(model: nn.Module, patterns: list[str]) -> set[str]:
    """The names of the parameters. A pattern matches a whole name or its last parts, and covers what is inside."""
    paths = [path for path, _ in model.named_parameters(remove_duplicate=False)]
    names = [path for path, _ in model.named_modules(remove_duplicate=False)] + paths
    skipped = set[str]()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"`skip` takes name patterns, not a {type(pattern).__name__}")
        found = [
            name for name in names if fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"*.{pattern}")
        ]
        if not found:
            raise ValueError(f"the `skip` pattern {pattern!r} matches no module or parameter, so nothing was quantized")
        prefixes = tuple(f"{name}." for name in found)
        skipped.update(path for path in paths if f"{path}.".startswith(prefixes))
    return skipped


def _obstacle(weight: torch.Tensor, places: list[_Place]) -> str:
    if isinstance(weight, QuantizedWeight):
        return f"it is {weight.precision} already"
    if type(weight) is not nn.Parameter or weight.layout != torch.strided or weight.is_meta or not weight.numel():
        return "it is no plain tensor with values"
    if weight.dtype not in DTYPES:
        return f"it is {weight.dtype}"
    for _, layer, _ in places:
        if getattr(layer, "groups", 1) != 1 or getattr(layer, "transposed", False):
            return "its convolution is grouped or transposed"
        if isinstance(layer, nn.Embedding) and layer.max_norm is not None:
            return "`max_norm` writes to it"
    return ""


def _guesser() -> Callable[[list[_Place]], bool | None]:
    """Gives a function that says whether a weight is transposed, and None if no product is known to use it."""
    found: dict[Any, Use | None] = {}

    def guess(places: list[_Place]) -> bool | None:
        if any(name == "weight" and isinstance(layer, _KNOWN) for _, layer, name in places):
            return False
        _, layer, name = places[0]
        if _weight_at(places[0]).ndim != 2 or any(layer.children()):
            return None
        key = type(layer), name, _weight_at(places[0]).shape
        if key not in found:
            found[key] = guessed_use(layer, name)
        return use.is_transposed if (use := found[key]) else None

    return guess


def _importance(use: Use) -> torch.Tensor | None:
    share = use.energy / use.energy.mean()
    return share + _LEAST_IMPORTANCE if share.isfinite().all() else None
