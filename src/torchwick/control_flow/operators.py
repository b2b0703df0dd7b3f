"""`cond`, `while_loop` and `scan`: plain Python in eager, and one node with regions while a graph is captured."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchwick.autograd.regions import OwnGradient, Pull, call_region
from torchwick.control_flow import growing
from torchwick.control_flow.agreement import Side, is_laid_out_as, require_agreement, restrided
from torchwick.control_flow.scan_gradient import Gradients, scan_gradients
from torchwick.control_flow.while_gradient import Operators, while_gradients
from torchwick.dispatch import dispatcher, schema
from torchwick.dispatch.dispatcher import Layer
from torchwick.dispatch.handler import Args
from torchwick.dispatch.operator import Operator
from torchwick.dispatch.replay import Runner, replay_subgraph
from torchwick.dispatch.subgraphs import Subgraph, behaviour_of, closed
from torchwick.dispatch.tracking import tracked_results
from torchwick.errors import Unsupported
from torchwick.host import interrupts
from torchwick.host.torch_private import pytree
from torchwick.ir.regions import Cond, ControlFlow, GrowingLoop, Scan, WhileLoop, item_type
from torchwick.ir.symint import TORCH_NUMBERS
from torchwick.ir.types import TensorType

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
    def captured(*args: Any) -> Any:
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
        operator.impl(layer)(captured)
    for layer in (Layer.AUTOGRAD, Layer.FUNCTIONALIZE):  # their work is done on the captured node
        operator.fallthrough(layer)
    return operator


class ControlFlowOp(schema.TypedOp):
    """Takes a branch or a loop through the dispatch layers. All that it knows comes from its regions."""

    def __init__(self, regions: ControlFlow) -> None:
        super().__init__(self._run, regions.name, self._result_types, behaviour_of(regions))
        self.regions = regions

    @functools.cached_property
    def runners(self) -> Sequence[Runner]:
        """One for each region. They are replays, unless a back end puts its own code here."""
        return list(map(replay_subgraph, self.regions.graphs.values()))

    @property
    def has_own_gradient(self) -> bool:
        """For a loop whose every pass does the same. In any other, which gradients are used depends on the run."""
        if not isinstance(self.regions, Scan | WhileLoop) or self.behaviour.is_random or self.behaviour.writes:
            return False
        return not any(node.subgraphs for node in self.regions.body.nodes)

    def gradients(self, args: Args, wanted: list[int], grads: Gradients) -> OwnGradient | None:
        loop = self.regions
        assert isinstance(loop, Scan | WhileLoop)
        tracked = tracked_results(self, [place in wanted for place in range(len(args))])[: loop.carried]
        in_any_pass = sorted({*wanted, *(place for place, state in enumerate(tracked) if state is not False)})
        if isinstance(loop, WhileLoop):
            return while_gradients(Operators(cond, while_loop, scan), loop, self.runners, args, in_any_pass, grads)
        found = scan_gradients(scan, loop, self.runners[0], args, in_any_pass, grads)
        return OwnGradient(found, dict.fromkeys(found, True))

    def _run(self, *args: Any) -> Any:
        return invoke(self.regions, self.runners, *args)

    def _result_types(self, args: Args) -> tuple[TensorType, ...]:
        return tuple(type._replace(offset=0) for type in self.regions.result_types(args[self.regions.first_input :]))


def invoke(regions: ControlFlow, runners: Sequence[Runner], *args: Any) -> Any:
    """Runs a node through the public operator, so that an outer capture gets a branch or a loop again."""
    if isinstance(regions, Scan):
        return _invoke_scan(regions, runners[0], args)
    if isinstance(regions, GrowingLoop):
        return _invoke_growing(regions, runners[0], args)
    if isinstance(regions, WhileLoop):
        return _invoke_while(regions, runners, args)
    return cond(args[0], runners[0], runners[1], args[1:])


# cond


def _run_cond(pred: Any, true_fn: Function, false_fn: Function, operands: Sequence[Any]) -> Any:
    return true_fn(*operands) if pred else false_fn(*operands)


def _capture_cond(active: Any, pred: Any, true_fn: Function, false_fn: Function, operands: Sequence[Any]) -> Any:
    if _is_known(pred):
        return _run_cond(pred, true_fn, false_fn, operands)
    parts = {"then": Subgraph(active), "else": Subgraph(active)}
    sides = []
    for part, function in zip(parts.values(), (true_fn, false_fn)):
        with part.recording():
            sides.append(Side.returned_by(function, function(*operands)))
    grown = growing.joined_types(active, *(side.types for side in sides))
    require_agreement("the two sides of this `cond` return different results", *(s.with_shapes(grown) for s in sides))
    pairs = enumerate(zip(*(side.types for side in sides)))
    types = [grown.get(n) or (one if is_laid_out_as(one, other) else one.contiguous()) for n, (one, other) in pairs]
    for part, side in zip(parts.values(), sides):
        with part.recording():
            part.results = restrided(
                side.tensors, [own if n in grown else types[n] for n, own in enumerate(side.types)]
            )
    graphs, lifted = closed(parts)
    regions = Cond(graphs, types if grown else None)
    return sides[0].rebuilt(call_region(ControlFlowOp(regions), (pred, *lifted), _cond_backward))


def _cond_backward(op: ControlFlowOp, pull: Pull, args: Args, grads: Args) -> Any:
    """Another cond, whose branches rematerialise and differentiate."""
    branches = [pull(lambda pred, *operands, run=run: run(*operands)) for run in op.runners]
    return cond_operator(args[0], *branches, (*args, *grads))


cond_operator = _operator("torchwick.cond", _run_cond, _capture_cond)


# Loops


def as_carried(result: Any) -> tuple[Any, ...]:
    return tuple(result) if type(result) in (tuple, list) else (result,)


def _entering(carried: Any) -> Side:
    """Every pass must see one layout, and so one that a body can reproduce."""
    side = Side.of("the loop starts with", carried)
    types = [type if type.is_dense else type.contiguous() for type in side.types]
    return Side.of(side.description, side.rebuilt(restrided(side.tensors, types)))


def _body(
    active: Any, types: Sequence[TensorType], first: Sequence[Any], carried: int, record: Callable[[Subgraph], None]
) -> Subgraph:
    """A parameter takes gradients if it does in any pass, or a custom function would lose its backward there.

    Only the front end's bodies are free of effects, and so may be recorded again.
    """
    tracked = [tensor.requires_grad for tensor in first]
    while True:
        body = Subgraph(active, types)
        body.track([] if active.public else tracked)
        with body.recording():
            record(body)
        widened = [before or result.requires_grad for before, result in zip(tracked[:carried], body.results)]
        if widened == tracked[:carried] or active.public or not torch.is_grad_enabled():
            return body
        tracked[:carried] = widened


def _run_while(cond_fn: Function, body_fn: Function, carried: tuple[Any, ...]) -> tuple[Any, ...]:
    while _predicate("while_loop", cond_fn(*carried)):
        interrupts.let_through()
        carried = as_carried(body_fn(*carried))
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
        carried = as_carried(body_fn(*carried))

    def record(body: Subgraph) -> None:
        end = Side.returned_by(body_fn, as_carried(body_fn(*start.rebuilt(body.parameters))))
        require_agreement("the body of this `while_loop` changes what it carries", start, end)
        body.results = restrided(end.tensors, start.types)

    body = _body(active, start.types, start.tensors, len(start.tensors), record)
    graphs, lifted = closed({"while": test, "do": body})
    return start.rebuilt(call_region(ControlFlowOp(WhileLoop(graphs)), (*start.tensors, *lifted)))


def _invoke_while(loop: WhileLoop, runners: Sequence[Runner], args: Args) -> Any:
    test, body = runners
    start = args[: loop.carried]
    rest = args[loop.carried :]
    return while_loop(lambda *carried: test(*carried, *rest)[0], lambda *carried: body(*carried, *rest), start)


while_operator = _operator("torchwick.while_loop", _run_while, _capture_while)


def _capture_growing(active: Any, body: Function, carried: tuple[Any, ...], growth: Sequence[growing.Steps]) -> Any:
    start = _entering(carried)
    loop, args = growing.record(active, body, start, growth)
    return start.rebuilt(call_region(ControlFlowOp(loop), args))


def _invoke_growing(loop: GrowingLoop, run: Runner, args: Args) -> Any:
    rest = args[loop.carried : -1]
    return growing_loop(lambda number, *carried: run(*carried, *rest, number), args[: loop.carried], loop.growth)


growing_loop = _operator("torchwick.growing_loop", growing.run, _capture_growing)


def _as_step(result: Any) -> Any:
    if type(result) not in (tuple, list) or len(result) != 2:
        raise TypeError("the function of scan() must return a pair: the next carry, and this step's result")
    return result


def _run_scan(fn: Function, carry: Any, xs: Any) -> tuple[Any, Any]:
    tensors, structure = pytree.tree_flatten(xs)
    steps = []
    for position in range(tensors[0].shape[0]):
        carry, y = _as_step(fn(carry, pytree.tree_unflatten([tensor[position] for tensor in tensors], structure)))
        steps.append(y)
    return carry, pytree.tree_map(lambda *ys: torch.stack(ys).contiguous() if torch.is_tensor(ys[0]) else ys[0], *steps)


def _capture_scan(active: Any, fn: Function, init: Any, xs: Any) -> Any:
    start = _entering(init)
    sequences = Side.of("", xs)
    count = len(start.tensors)
    items = list(map(item_type, sequences.types))
    step = Side.of("", ())

    def record(body: Subgraph) -> None:
        nonlocal step
        carry, y = _as_step(fn(start.rebuilt(body.parameters[:count]), sequences.rebuilt(body.parameters[count:])))
        end = Side.returned_by(fn, carry)
        step = Side.of("", y)
        require_agreement("the function of this `scan` changes what it carries", start, end)
        body.results = [*restrided(end.tensors, start.types), *step.tensors]

    body = _body(active, [*start.types, *items], [*start.tensors, *sequences.tensors], count, record)
    graphs, lifted = closed({"step": body})
    op = ControlFlowOp(Scan(graphs, count, len(body.parameters)))
    results = call_region(op, (*start.tensors, *sequences.tensors, *lifted))
    return start.rebuilt(results[:count]), step.rebuilt(results[count:])


def _invoke_scan(loop: Scan, run: Runner, args: Args) -> Any:
    def step(carry: Args, x: Args) -> Any:
        results = run(*carry, *x, *args[loop.parameters :])
        return results[: loop.carried], results[loop.carried :]

    carry, ys = scan(step, args[: loop.carried], args[loop.carried : loop.parameters])
    return (*carry, *ys)


scan_operator = _operator("torchwick.scan", _run_scan, _capture_scan)
