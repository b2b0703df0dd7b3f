"""A loop whose tensors grow, as the tokens and the cache of a text generator do. Only the front end makes one."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torchwick.control_flow.agreement import Side, require_agreement, restrided
from torchwick.dispatch.subgraphs import Subgraph, closed
from torchwick.errors import Unsupported
from torchwick.host import interrupts
from torchwick.ir.regions import GrowingLoop
from torchwick.ir.symbolic import Symbolic, example_of, is_same
from torchwick.ir.symint import for_torch, from_torch
from torchwick.ir.types import TensorType, dense_strides
from torchwick.ops import primitives

Steps = tuple[int, ...]  # what each size of a tensor gains in a pass. One that keeps its sizes may have none.
Body = Callable[..., Sequence[Any]]

_EXAMPLE_PASS = 2  # in which no size that grows is 0 or 1
_EXAMPLE_PASSES = 16


def run(body: Body, carried: Sequence[Any], growth: Sequence[Steps]) -> tuple[Any, ...]:
    """The body takes the number of the pass, and what is carried. The first of that says whether to go on."""
    for number in itertools.count():
        if not carried[0]:
            break
        interrupts.let_through()
        carried = body(number, *carried)
    return tuple(carried)


def record(active: Any, body: Body, start: Side, growth: Sequence[Steps]) -> tuple[GrowingLoop, tuple[Any, ...]]:
    """Gives the regions, and the arguments of their node."""
    if active.public or active.route.tracing is None:
        raise Unsupported("a loop whose tensors grow can only be exported or compiled", "")
    root = active.route.tracing.root
    counter = root.add_pass_counter(_EXAMPLE_PASS)

    def after(passes: Any) -> list[TensorType]:
        return [
            _resized(type, lambda size, step: size + step * passes, steps) for type, steps in zip(start.types, growth)
        ]

    part = Subgraph(active, after(counter))
    with part.recording():
        end = Side.returned_by(body, tuple(body(for_torch(counter), *start.rebuilt(part.parameters))))
        wanted = after(counter + 1)
        following = start.with_shapes(dict(enumerate(wanted)))
        require_agreement("the body of this loop changes what it carries", following, end)
        part.results = restrided(end.tensors, wanted)
    graphs, rest = closed({"do": part}, counter)
    if primitives.needs_autograd([start.tensors, rest]):
        raise Unsupported("a loop whose tensors grow needs gradients", "Run it under torch.no_grad().")
    sizes: dict[str, Symbolic] = {}

    def final(size: Any, step: int) -> Any:
        if (key := f"{size} {step}") not in sizes:
            sizes[key] = root.add_loop_size(example_of(size) + step * _EXAMPLE_PASSES, _least(size))
        return sizes[key]

    results = [_resized(type, final, steps) for type, steps in zip(start.types, growth)]
    return GrowingLoop(graphs, results), (*restrided(start.tensors, after(0)), *rest, 0)


def _resized(type: TensorType, change: Callable[[Any, int], Any], steps: Steps) -> TensorType:
    if not any(steps):
        return type
    shape = tuple(change(size, step) if step else size for size, step in zip(type.shape, steps))
    return type._replace(shape=shape, strides=dense_strides(shape, None if type.is_contiguous else type.order))


def _least(size: Any) -> float:
    return int(max(size.bounds[0] if type(size) is Symbolic else size, 0))


def joined_types(active: Any, first: Sequence[TensorType], second: Sequence[TensorType]) -> dict[int, TensorType]:
    """By their places, for those results of a branch whose sides differ in a size that a loop has grown."""
    root = active.route.tracing and active.route.tracing.root
    sizes: dict[str, Symbolic] = {}

    def joined(one: Any, other: Any) -> Any:
        if not is_same(one, other) and (key := f"{one} {other}") not in sizes:
            sizes[key] = root.add_loop_size(example_of(one), min(_least(one), _least(other)))
        return one if is_same(one, other) else sizes[key]

    return {
        place: one._replace(shape=tuple(map(joined, one.shape, other.shape))).contiguous()
        for place, (one, other) in enumerate(zip(first, second))
        if root and (root.has_grown(one) or root.has_grown(other)) and repr(one.shape) != repr(other.shape)
        if one.ndim == other.ndim and one.is_contiguous and other.is_contiguous
    }


def passes_made(start: Iterable[Any], end: Iterable[Any], growth: Sequence[Steps]) -> Any:
    """From the tensors before the loop and after it."""
    old, new, steps = next(each for each in zip(start, end, growth) if any(each[2]))
    dim = next(dim for dim, step in enumerate(steps) if step)
    return for_torch((from_torch(new.shape[dim]) - from_torch(old.shape[dim])) // steps[dim])
