"""The layer that notices when a program seeds a generator or restores its state, and has a replay do the same.

Neither passes the dispatcher, so each draw first compares the state with the one that the last draw left. Seeding may
give the very state that there was, so that one is marked, in bits that never reach a random number.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from torchwick.dispatch import schema
from torchwick.dispatch.handler import Args, Handler, Kwargs
from torchwick.dispatch.tracing import Tracing
from torchwick.errors import Unsupported
from torchwick.host import torch_private
from torchwick.ir.graph import Node, Value, leaves
from torchwick.ir.types import TensorType
from torchwick.ops.primitives import PrimitiveOp

# In a state, the low bytes of the Mersenne Twister's first word. It has been drawn, and only its top bit is used again.
_SPENT = slice(24, 27)
_WORD_COUNT = 624
_SEED = slice(0, 8)
_WORDS = slice(24, 24 + 8 * _WORD_COUNT)
_MOST_RENEWALS = 20_000  # of the words, by which another thread may have drawn ahead
_REMEDY = "Seed it outside the captured function, or with manual_seed()."


@PrimitiveOp
def manual_seed(generator: torch.Generator, seed: int) -> None:
    generator.manual_seed(seed)


@PrimitiveOp
def get_state(generator: torch.Generator) -> torch.Tensor:
    return generator.get_state()


@PrimitiveOp
def set_state(generator: torch.Generator, state: torch.Tensor) -> None:
    generator.set_state(state)


OPS = (manual_seed, get_state, set_state)


@dataclass
class _GeneratorState:
    """A state that a generator was left in."""

    generator: torch.Generator
    marked: bytes
    earlier: list[Node]
    saved: Value | None = None  # once the program has gone back to it


@dataclass
class Seeding:
    below: Handler
    tracing: Tracing
    _moments: dict[bytes, _GeneratorState] = field(default_factory=dict)
    _covered: dict[bytes, bytes] = field(default_factory=dict)  # by each mark
    _latest: dict[int, _GeneratorState] = field(default_factory=dict)  # by generator
    _changes: list[tuple[list[Node], Node]] = field(default_factory=list)  # each with the nodes before it
    new_generators: list[torch.Generator] = field(default_factory=list)  # that the program seems to have made

    def start(self, generators: Iterable[torch.Generator]) -> None:
        for generator in {_key(each): each for each in (torch.default_generator, *generators)}.values():
            if generator.device.type == "cpu":
                self._mark(generator)

    def handle(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        is_custom = getattr(op, "namespace", "aten") != "aten"  # it may draw without saying so
        if not (is_custom or schema.behaviour(op).is_random):
            return self.below.handle(op, args, kwargs)
        generator = next(leaves(torch.Generator, (args, kwargs)), torch.default_generator)
        if generator.device.type != "cpu":
            return self.below.handle(op, args, kwargs)
        if self._catch_up(generator) and isinstance(op, schema.TypedOp):
            raise Unsupported("a generator is seeded inside a branch or a loop that draws, or just before it", _REMEDY)
        result = self.below.handle(op, args, kwargs)
        self._mark(generator)
        return result

    def finish(self) -> None:
        """Puts the changes into the graph. A custom function's nodes may have given way to one meanwhile."""
        for moment in self._latest.values():
            self._catch_up(moment.generator)
        nodes = self.tracing.graph.nodes
        kept = set(nodes)
        additions = list[tuple[int, Node]]()
        for moment in self._moments.values():
            if moment.saved is not None:
                place = len(kept.intersection(moment.earlier)) + (not kept.issuperset(moment.earlier))
                additions.append((place, Node(get_state, (moment.generator,), {}, moment.saved)))
        additions += [(len(kept.intersection(earlier)), node) for earlier, node in self._changes]
        for place, node in sorted(additions, key=lambda addition: addition[0])[::-1]:
            nodes.insert(place, node)

    def remove_marks(self) -> None:
        for generator in (moment.generator for moment in self._latest.values()):
            if (state := _state_of(generator))[_SPENT] in self._covered:
                _give_state(generator, _with_spent(state, self._covered[state[_SPENT]]))

    def _mark(self, generator: torch.Generator) -> None:
        state = _state_of(generator)
        spent = self._covered.get(state[_SPENT], state[_SPENT])  # a mark lasts until the words are renewed
        mark = ((int.from_bytes(spent) + len(self._moments) + 1) % 2**24).to_bytes(3)
        self._covered[mark] = spent
        moment = _GeneratorState(generator, _with_spent(state, mark), list(self.tracing.graph.nodes))
        self._moments[moment.marked] = self._latest[_key(generator)] = moment
        _give_state(generator, moment.marked)

    def _catch_up(self, generator: torch.Generator) -> bool:
        """Says whether the program has changed the state."""
        state = _state_of(generator)
        latest = self._latest.get(_key(generator))
        seed = generator.initial_seed()
        if latest is not None and state == latest.marked:
            return False
        if moment := self._moments.get(state):
            moment.saved = moment.saved or Value(TensorType.dense(torch.uint8, [len(state)]))
            node = Node(set_state, (generator, moment.saved), {}, None)
        elif state == _state_of(torch.Generator().manual_seed(seed)):
            node = Node(manual_seed, (generator, seed), {}, None)
            self.new_generators += [generator] if latest is None else []
        elif latest is None or (threading.active_count() > 1 and _may_follow(state, latest.marked)):
            return False  # it was in use before, or another thread has drawn from it
        else:
            raise Unsupported("the program gives a generator a state from outside the call", _REMEDY)
        node.location = self.tracing.locate()
        self._changes.append((list(self.tracing.graph.nodes), node))
        return True


def _key(generator: Any) -> int:
    """The default generator reaches an op as another Python object."""
    return torch_private.address_of(generator)


def _may_follow(state: bytes, earlier: bytes) -> bool:
    """Whether drawing leads from the earlier state to this one."""
    generator = torch.Generator()
    _give_state(generator, earlier)
    for _ in range(_MOST_RENEWALS if state[_SEED] == earlier[_SEED] else 0):
        if _state_of(generator)[_WORDS] == state[_WORDS]:
            return True
        with torch_private.modes_set_aside(), torch_private.functions_disabled():
            torch.rand(_WORD_COUNT, generator=generator, dtype=torch.float32)
    return False


def _with_spent(state: bytes, spent: bytes) -> bytes:
    return state[: _SPENT.start] + spent + state[_SPENT.stop :]


def _state_of(generator: torch.Generator) -> bytes:
    with torch_private.modes_set_aside(), torch_private.functions_disabled():
        return generator.get_state().numpy().tobytes()


def _give_state(generator: torch.Generator, state: bytes) -> None:
    with torch_private.modes_set_aside(), torch_private.functions_disabled():
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
