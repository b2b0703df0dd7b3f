"""Python's `random`. Each draw is a node of the graph, and its number is a symbol, as one from `item` is."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

from torchwick.dispatch.schema import Behaviour, TypedOp
from torchwick.errors import NeedsData
from torchwick.frontend.library.interface import CallContext
from torchwick.frontend.library.registry import handles
from torchwick.frontend.objects import numbers
from torchwick.frontend.values import MISSING


def _register(method: Callable[..., Any], name: str) -> None:
    def unknown(args: Any) -> Any:
        raise NeedsData(name)

    op = TypedOp(method, name, unknown, Behaviour(is_random=True, reads_values=True))

    @handles(method)
    def draw(vm: CallContext, stream: Any, *bounds: Any) -> Any:
        is_ordinary = type(stream) is random.Random and vm.heap.tracked(stream) and all(map(numbers.is_number, bounds))
        if not is_ordinary or not vm.plan.is_native or not all(bound > 0 for bound in bounds):
            return MISSING
        return vm.dispatcher.call(op, vm.heap.pin(stream), *bounds)


_register(random.Random.random, "random.random")
_register(vars(random.Random)["_randbelow"], "random.randrange")  # whole, as it draws until a number is in range
