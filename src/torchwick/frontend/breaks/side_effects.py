"""Writes the function that ends a compiled call: it rebuilds the objects that escape, replays effects, and returns."""

from __future__ import annotations

import collections
import functools
import types
from collections.abc import Callable
from typing import Any

from torchwick.dispatch.fake_tensor import FakeTensor
from torchwick.errors import Unsupported
from torchwick.frontend.breaks import reconstruction
from torchwick.frontend.breaks.interface import CaptureState
from torchwick.frontend.breaks.resuming import Unread
from torchwick.frontend.bytecode.decoder import NULL, Bytecode
from torchwick.frontend.execution import callers
from torchwick.frontend.guards.sources import Source
from torchwick.frontend.library.cached import Uses
from torchwick.frontend.library.objects import EMPTY_AT_FIRST
from torchwick.frontend.objects import numbers
from torchwick.frontend.objects.heap import CELL_CONTENTS, Effect, field_or_missing
from torchwick.frontend.objects.iterators import Imitation
from torchwick.frontend.objects.shadows import FROZEN_DICTS, container_kind
from torchwick.frontend.torch_state.inference import as_inference_tensor
from torchwick.frontend.values import (
    MISSING,
    NATIVE_METHOD_TYPES,
    Choice,
    DeferredCall,
    Output,
    from_parts,
    is_atom,
    is_frozen_class,
    is_permanent,
    parts_of,
)
from torchwick.host import dtensor
from torchwick.host.pysource import FunctionWriter, tuple_of
from torchwick.ir.symint import from_torch

Finish = Callable[[tuple[Any, ...], tuple[Any, ...]], Any]

_FUNCTION_PARTS = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")


class SideEffects:
    """New objects are remade as they were when the capture ended, without `__init__`, keeping identity and cycles."""

    def __init__(self, vm: CaptureState) -> None:
        self._vm = vm
        self._heap = vm.heap
        self._writer = FunctionWriter("finish")
        self._names: dict[int, tuple[str, object]] = {}
        self._unfilled: collections.deque[Callable[[], None]] = collections.deque()
        self._last_steps: list[str] = []
        self.outputs: list[Any] = []  # the graph's: tensors and dynamic numbers
        self.sources: list[Source] = []  # of the tracked objects that it needs

    def build(self, result: Any) -> Finish:
        """The function takes the graph's outputs, and the values of `sources`."""
        for token in self._vm.context.values():
            self._expression(token)
        effects = [self._effect(effect) for effect in self._heap.lasting_effects()]
        returned = self._expression(result)
        while self._unfilled:
            self._unfilled.popleft()()
        if (uses := Uses(self._vm)).calls:
            effects.append(self._call(uses))
        self._writer.lines += [*effects, *self._last_steps, f"return {returned}"]
        return self._writer.build(["outputs", "tracked"])

    def keeps(self, value: object) -> bool:
        return id(value) in self._names

    def _effect(self, effect: Effect) -> str:
        named = ", ".join(f"{name!r}: {self._expression(value)}" for name, value in effect.kwargs.items())
        arguments = [*map(self._expression, effect.args), *([f"**{{{named}}}"] if named else [])]
        return f"{self._writer.constant(effect.function)}({', '.join(arguments)})"

    def _call(self, function: Any, *values: Any) -> str:
        return self._effect(Effect(function, values, {}))

    def _expression(self, value: Any) -> str:
        if id(value) in self._heap.new_classes:
            raise Unsupported(f"the class `{value.__name__}` that the call defined outlives it", "Define it outside.")
        if is_atom(value) or is_permanent(value) or value is NULL or value is MISSING or type(value) is Bytecode:
            self._heap.note_use(*(value if type(value) is tuple else [value]))
            return self._writer.constant(value)
        if id(value) not in self._names:
            code = self._making(value)
            name = f"o{len(self._names)}"
            self._names[id(value)] = name, value
            self._writer.lines.append(f"{name} = {code}")
        return self._names[id(value)][0]

    def _making(self, value: Any) -> str:
        """Mutable objects are made empty, and filled later, when whatever refers back to them has a name."""
        kind = type(value)
        if tracked := value if kind is Unread else self._heap.tracked(value):
            self.sources.append(tracked.source)
            return f"tracked[{len(self.sources) - 1}]"
        if made := self._vm.gradients.stand_in(value) if kind is FakeTensor else kind is DeferredCall and value:
            return self._call(made.function, *made.args)
        if kind is Choice:
            value.demand()
        if dtensor.is_dtensor(value):
            return self._call(dtensor.rewrapped, dtensor.local_of(value), dtensor.spec_of(value))
        if issubclass(kind, FakeTensor | Output) or numbers.is_dynamic(value):
            self.outputs.append(value.tensor if kind is Output else from_torch(value))
            output = f"outputs[{len(self.outputs) - 1}]"
            is_inference = self._vm.modes.is_inference_tensor(self.outputs[-1]) and not self._vm.plan.is_exported
            return f"{self._writer.constant(as_inference_tensor)}({output})" if is_inference else output
        if recipe := reconstruction.recipe_for(self._vm, value):
            if recipe.state is not None:  # an iterator's position, which only makes sense once its list is complete
                self._unfilled.append(
                    lambda: self._last_steps.append(self._call(kind.__setstate__, value, recipe.state))
                )
            return self._call(recipe.function, *recipe.args)
        if kind is tuple:
            return tuple_of(map(self._expression, value))
        if kind is types.MethodType and type(value.__func__) is types.ClassMethodDescriptorType:
            return self._call(value.__func__.__get__, None, value.__self__)
        if kind is types.MethodType:
            is_native = type(value.__func__) in NATIVE_METHOD_TYPES
            return (
                self._call(value.__func__.__get__, value.__self__)
                if is_native
                else self._call(kind, value.__func__, value.__self__)
            )
        if kind in FROZEN_DICTS:
            return self._call(kind, tuple(value.items()))
        self._unfilled.append(functools.partial(self._fill, value))
        if kind is slice or issubclass(kind, tuple):
            return self._call(from_parts, kind, parts_of(value))
        if id(value) in self._heap.wrappers:
            return self._effect(reconstruction.empty_wrapper(self._vm, value))
        if kind is frozenset:
            return self._call(frozenset, tuple(value))
        if kind is types.CellType:
            return self._call(kind)
        if kind is types.FunctionType:
            return self._call(kind, value.__code__, value.__globals__, None, None, value.__closure__)
        if kind is functools.partial:
            return self._effect(Effect(kind, (value.func, *value.args), value.keywords))
        if kind is collections.deque:
            return self._call(kind, (), value.maxlen)
        base = next(cls for cls in kind.__mro__ if is_frozen_class(cls))
        is_ours = kind.__module__.startswith("torchwick.frontend") and not issubclass(kind, Imitation)
        if (
            is_ours
            or base is collections.deque
            or not (base in (*EMPTY_AT_FIRST, collections.defaultdict) or issubclass(base, BaseException))
        ):
            raise Unsupported(
                f"a {kind.__name__.lower()} that the call made outlives it", "Turn it into a list or a tuple."
            )
        return self._call(base.__new__, kind, *(value.args if isinstance(value, BaseException) else ()))

    def _fill(self, value: Any) -> None:
        lines = self._writer.lines
        kind = container_kind(value)

        def do(function: Any, *args: Any) -> None:
            lines.append(self._call(function, value, *args))

        if kind in (dict, collections.OrderedDict):
            for key, item in kind.items(value):
                do(kind.__setitem__, key, item)
        elif kind in (list, set, collections.deque):
            do(set.update if kind is set else kind.extend, tuple(kind.__iter__(value)))
        for field in _fields_of(value):
            if (found := field_or_missing(value, field)) is not MISSING:
                do(field.__set__, found)
        if id(value) in self._vm.tracebacks:
            do(callers.extend_traceback, tuple(self._vm.tracebacks[id(value)][1]))
        if type(value).__dictoffset__:
            namespace = object.__getattribute__(value, "__dict__")
            entries = ", ".join(f"{self._expression(key)}: {self._expression(item)}" for key, item in namespace.items())
            if entries:
                lines.append(f"{self._call(object.__getattribute__, value, '__dict__')}.update({{{entries}}})")


def _fields_of(value: Any) -> list[Any]:
    """The descriptors of the state that is in neither the object's dict nor its items."""
    kind = type(value)
    if kind is types.CellType:
        return [CELL_CONTENTS]
    if kind is types.FunctionType:
        is_lazy = getattr(value, "__annotate__", None) is not None  # then reading annotations would evaluate them
        return [vars(kind)[name] for name in (*_FUNCTION_PARTS, "__annotate__" if is_lazy else "__annotations__")]
    slots = [field for cls in kind.__mro__ if "__slots__" in vars(cls) for field in vars(cls).values()]
    fields = [field for field in slots if type(field) is types.MemberDescriptorType]
    if isinstance(value, collections.defaultdict):
        fields.append(vars(collections.defaultdict)["default_factory"])
    if isinstance(value, BaseException):
        fields += [vars(BaseException)[name] for name in ("__context__", "__cause__", "__suppress_context__")]
    return fields
