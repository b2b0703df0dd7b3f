"""`cond`, `while_loop` and `scan`: plain Python in eager, and one node with subgraphs while a graph is captured."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchwick import interrupts
from torchwick.dispatch import dispatcher
from torchwick.dispatch.agreement import Side, is_laid_out_as, require_agreement, restrided
from torchwick.dispatch.differentiating import Pull, call_region
from torchwick.dispatch.dispatcher import Args, Layer
from torchwick.dispatch.operator import Operator
from torchwick.dispatch.replay import Runner
from torchwick.dispatch.subgraphs import Staged, Subgraph, stage
from torchwick.errors import Unsupported
from torchwick.ir.symint import TORCH_NUMBERS, type_of
from torchwick.torch_private import pytree

Function = Callable[..., Any]


def cond(pred: Any, true_fn: Function, false_fn: Function, operands: Sequence[Any] = ()) -> Any:
    """`true_fn(*operands) if pred else false_fn(*operands)`, in a form that a graph can keep.

    `pred` is a bool or a tensor of one element. The functions must return the same structure and types.
    """
    if not isinstance(operands, tuple | list):
        raise TypeError(f"the operands of cond() must be a tuple or a list, not a {type(operands).__name__}")
    _require_functions("cond", true_fn, false_fn)
    return cond_operator(_predicate("cond", pred), true_fn, false_fn, operands)


def while_loop(cond_fn: Function, body_fn: Function, carried: Sequence[Any]) -> tuple[Any, ...]:
    """`while cond_fn(*carried): carried = body_fn(*carried)`. The body must keep the structure and types."""
    if not isinstance(carried, tuple | list):
        raise TypeError(f"while_loop() carries a tuple or a list, not a {type(carried).__name__}")
    _require_functions("while_loop", cond_fn, body_fn)
    result: tuple[Any, ...] = while_operator(cond_fn, body_fn, tuple(carried))
    return result


def scan(fn: Function, init: Any, xs: Any) -> tuple[Any, Any]:
    """Runs `carry, y = fn(carry, x)` for each `x` along the first dimension of `xs`. Gives the last carry, and each
    `y` stacked."""
    _require_functions("scan", fn)
    tensors = pytree.tree_leaves(xs)
    if not tensors or not all(isinstance(tensor, torch.Tensor) and tensor.ndim for tensor in tensors):
        raise TypeError("scan() goes over one or more tensors, each of at least one dimension")
    if any(tensor.shape[0] != tensors[0].shape[0] for tensor in tensors) or tensors[0].shape[0] == 0:
        raise ValueError(
            f"scan() needs tensors of one length above zero, and got {[len(tensor) for tensor in tensors]}"
        )
    result: tuple[Any, Any] = scan_operator(fn, init, xs)
    return result


def _require_functions(name: str, *functions: Any) -> None:
    for function in functions:
        if not callable(function):
            raise TypeError(f"{name}() takes functions, and was given a {type(function).__name__}")


def _predicate(name: str, pred: Any) -> Any:
    if not isinstance(pred, (torch.Tensor, bool, int, float, *TORCH_NUMBERS)):
        raise TypeError(f"the predicate of {name}() must be a bool or a tensor, not a {type(pred).__name__}")
    if isinstance(pred, torch.Tensor) and pred.numel() != 1:
        raise ValueError(f"the predicate of {name}() must have one element, and has the shape {tuple(pred.shape)}")
    return pred


def _is_known(pred: Any) -> bool:
    return isinstance(pred, bool | int | float)


def _operator(name: str, run: Function, capture: Function) -> Operator:
    def staged(*args: Any) -> Any:
        active = dispatcher.innermost()
        assert active is not None
        try:
            return capture(active, *args)
        except Unsupported as reason:
            if active.public:
                raise reason.for_user() from None
            raise

    operator = Operator(name)
    operator.ignores_unknown_modes = True
    operator.impl(Layer.BACKEND)(run)
    for layer in (Layer.TRACE, Layer.FAKE):
        operator.impl(layer)(staged)
    for layer in (Layer.AUTOGRAD, Layer.FUNCTIONALIZE):  # their work is done on the staged node
        operator.fallthrough(layer)
    return operator


# cond


def _run_cond(pred: Any, true_fn: Function, false_fn: Function, operands: Sequence[Any]) -> Any:
    return true_fn(*operands) if pred else false_fn(*operands)


def _capture_cond(active: Any, pred: Any, true_fn: Function, false_fn: Function, operands: Sequence[Any]) -> Any:
    if _is_known(pred):
        return _run_cond(pred, true_fn, false_fn, operands)
    parts, sides = {"then": Subgraph(active), "else": Subgraph(active)}, []
    for part, function in zip(parts.values(), (true_fn, false_fn)):
        with part.recording():
            sides.append(Side.returned_by(function, function(*operands)))
    require_agreement("the two sides of this `cond` return different results", *sides)
    types = [one if is_laid_out_as(one, other) else one.contiguous() for one, other in zip(*(s.types for s in sides))]
    for part, side in zip(parts.values(), sides):
        with part.recording():
            part.results = restrided(side.tensors, types)
    staged, args = stage("torchwick.cond", parts, [pred], invoke_cond, types)
    return sides[0].rebuilt(call_region(staged, args, _cond_backward))


def invoke_cond(branches: Sequence[Runner], args: Args) -> Any:
    return cond(args[0], branches[0], branches[1], args[1:])


def _cond_backward(staged: Staged, pull: Pull, args: Args, grads: Args) -> Any:
    """Another cond, whose branches recompute and differentiate."""
    branches = [pull(lambda pred, *operands, run=run: run(*operands)) for run in staged.runners]
    return cond_operator(args[0], *branches, (*args, *grads))


cond_operator = _operator("torchwick.cond", _run_cond, _capture_cond)


# Loops


def _as_carried(result: Any) -> tuple[Any, ...]:
    return tuple(result) if type(result) in (tuple, list) else (result,)


def _entering(carried: Any) -> Side:
    """Every pass must see one layout, and so one that a body can reproduce."""
    side = Side.of("the loop starts with", carried)
    types = [type if type.is_dense else type.contiguous() for type in side.types]
    return Side.of(side.description, side.rebuilt(restrided(side.tensors, types)))


def _run_while(cond_fn: Function, body_fn: Function, carried: tuple[Any, ...]) -> tuple[Any, ...]:
    while _predicate("while_loop", cond_fn(*carried)):
        interrupts.let_through()
        carried = _as_carried(body_fn(*carried))
    return carried


def _capture_while(active: Any, cond_fn: Function, body_fn: Function, carried: tuple[Any, ...]) -> Any:
    while True:
        start = _entering(carried)
        test = Subgraph(active, start.types)
        with test.recording():
            test.results = [_predicate("while_loop", cond_fn(*start.rebuilt(test.parameters)))]
        if not _is_known(test.results[0]):
            break
        if not test.results[0]:  # Python alone decides, so the loop is unrolled
            return carried
        carried = _as_carried(body_fn(*carried))
    body = Subgraph(active, start.types)
    with body.recording():
        end = Side.returned_by(body_fn, _as_carried(body_fn(*start.rebuilt(body.parameters))))
        require_agreement("the body of this `while_loop` changes what it carries", start, end)
        body.results = restrided(end.tensors, start.types)
    count, parts = len(start.tensors), {"while": test, "do": body}
    invoke = functools.partial(invoke_while, count)
    return start.rebuilt(
        call_region(*stage("torchwick.while_loop", parts, start.tensors, invoke, start.types, range(count)))
    )


def invoke_while(count: int, parts: Sequence[Runner], args: Args) -> Any:
    (test, body), rest = parts, args[count:]
    return while_loop(lambda *carried: test(*carried, *rest)[0], lambda *carried: body(*carried, *rest), args[:count])


while_operator = _operator("torchwick.while_loop", _run_while, _capture_while)


def _as_step(result: Any) -> Any:
    if type(result) not in (tuple, list) or len(result) != 2:
        raise TypeError("the function of scan() must return a pair: the next carry, and this step's result")
    return result


def _run_scan(fn: Function, carry: Any, xs: Any) -> tuple[Any, Any]:
    (tensors, structure), steps = pytree.tree_flatten(xs), []
    for position in range(tensors[0].shape[0]):
        carry, y = _as_step(fn(carry, pytree.tree_unflatten([tensor[position] for tensor in tensors], structure)))
        steps.append(y)
    return carry, pytree.tree_map(lambda *ys: torch.stack(ys).contiguous() if torch.is_tensor(ys[0]) else ys[0], *steps)


def _capture_scan(active: Any, fn: Function, init: Any, xs: Any) -> Any:
    start, sequences = _entering(init), Side.of("", xs)
    count = len(start.tensors)
    body = Subgraph(
        active, [*start.types, *(type.viewed(type.shape[1:], type.strides[1:]) for type in sequences.types)]
    )
    with body.recording():
        carry, y = _as_step(fn(start.rebuilt(body.parameters[:count]), sequences.rebuilt(body.parameters[count:])))
        end, step = Side.returned_by(fn, carry), Side.of("", y)
        require_agreement("the function of this `scan` changes what it carries", start, end)
        body.results = [*restrided(end.tensors, start.types), *step.tensors]
    length = type_of(sequences.tensors[0]).shape[0]
    types = [*start.types, *(type._replace(shape=(length, *type.shape)).contiguous() for type in step.types)]
    invoke = functools.partial(invoke_scan, count, len(body.parameters))
    results = call_region(*stage("torchwick.scan", {"step": body}, [*start.tensors, *sequences.tensors], invoke, types))
    return start.rebuilt(results[:count]), step.rebuilt(results[count:])


def invoke_scan(count: int, parameters: int, parts: Sequence[Runner], args: Args) -> Any:
    def step(carry: Args, x: Args) -> Any:
        results = parts[0](*carry, *x, *args[parameters:])
        return results[:count], results[count:]

    carry, ys = scan(step, args[:count], args[count:parameters])
    return (*carry, *ys)


scan_operator = _operator("torchwick.scan", _run_scan, _capture_scan)
