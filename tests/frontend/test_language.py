"""One small function per construct, run by CPython and by the interpreter."""

import abc
import collections
import contextlib
import dataclasses
import enum
import functools
import itertools
import math
import operator
import typing

import pytest
import torch
from oracle import check, logged

CONSTRUCTS = []


def construct(function):
    CONSTRUCTS.append(function)
    return function


@construct
def branches_on_shapes(x):
    if x.ndim == 1 and not x.shape[0] > 5:
        x = x[None] if 1 < len(x) <= 4 else x
    elif x is None or x.numel():
        return None
    return x + (0 or x.size(-1))


@construct
def loops(x):
    for step in range(10):
        if step % 2:
            continue
        if step > 5:
            break
        x = x + step
    else:
        x = -x
    while x.shape[0] > 1:
        x = x[::2] + x[1::2]
    return x


@construct
def unpacking(x):
    first, *middle, (last, _) = [*x[:3], (x[3], 0)]
    return {**{"first": first}, "middle": middle, "last": last}, (*middle, *"ab")  # noqa: PIE800


@construct
def comprehensions(x):
    return [x * i + j for i in range(3) if i for j in range(i)], {n: x[n] for n in (0, 2)}, {n % 2 for n in range(5)}


@construct
def arguments(x):
    def function(a, b=2, /, c=3, *rest, d, e=5, **extra):
        return a * b + c, rest, d, e, extra

    return function(x, d=1), function(x, 1, 2, 3, 4, d=0, a=9), function(*[x], **{"d": 4, "c": 0})  # noqa: PIE804


@construct
def closures(x):
    total = x

    def add(amount):
        nonlocal total
        total = total + amount

    for function in [lambda n=n: add(n) for n in range(3)]:
        function()
    return total


@construct
def recursion(x):
    def power(n):
        return x if n == 1 else power(n // 2) * power(n - n // 2)

    return power(5)


@construct
def generators(x):
    def inner():
        received = yield x
        yield x + received
        return "result"

    def outer():
        yield (yield from inner())

    running = outer()
    return next(running), running.send(2), list(running), sum(row * 2 for row in x)


@construct
def exceptions(x):
    trail = []
    try:
        try:
            {}["key"]
        except (IndexError, KeyError) as error:
            raise ValueError("outer") from error
        finally:
            trail.append("finally")
    except ValueError as error:
        trail += [str(error), type(error.__cause__)]
    else:
        trail.append("else")
    return x + 1, trail


@construct
def context_managers(x):
    trail = []
    with contextlib.suppress(ZeroDivisionError), logged(trail) as depth:
        x = x + depth
        x = x + 1 // 0
    with contextlib.ExitStack() as stack:
        stack.enter_context(logged(trail))
        return x, trail


@construct
def strings(x):
    return x + 1, f"{x.shape!r:>20} {math.pi:.2f} {x.dtype}", "-".join(map(str, x.shape)).upper(), "%d" % 3  # noqa: UP031


class Shape(abc.ABC):
    sides = 0

    def __init__(self, size):
        self._size = size

    @property
    def size(self):
        return self._size

    @size.setter
    def size(self, size):
        self._size = size.abs()

    @abc.abstractmethod
    def area(self):
        return self.size

    @classmethod
    def unit(cls):
        return cls(torch.ones(()))

    @staticmethod
    def twice(value):
        return 2 * value


class Square(Shape):
    sides = 4

    def area(self):
        return super().area() ** 2

    @functools.cached_property
    def perimeter(self):
        return self.size * self.sides

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return name

    def __radd__(self, other):
        return other + self.area()

    def __getitem__(self, position):
        return self.size[range(2)[position]]

    def __call__(self):
        return self.twice(self.size)


@construct
def classes(x):
    square = Square(x)
    square.size = -x
    tests = isinstance(square, Shape | int), issubclass(Square, Shape), hasattr(square, "_missing"), callable(square)
    return 1 + square, square(), list(square), square.perimeter, square.colour, Square.unit().area(), tests


@dataclasses.dataclass
class Batch:
    values: torch.Tensor
    tags: list = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True, slots=True)
class Options:
    scale: int = 2


class Pair(typing.NamedTuple):
    left: torch.Tensor
    right: int = 1


class Mode(enum.Enum):
    ADD = 1
    MULTIPLY = 2


@construct
def records(x):
    batch = dataclasses.replace(Batch(x), values=x * Options().scale)
    batch.tags.append(Mode.ADD.name)
    return (
        batch,
        Pair(x)._replace(right=Mode(2).value),
        Mode["ADD"] is Mode.ADD,
        x.max(0).values,
        Options() == Options(2),
    )


@construct
def builtins(x):
    rows = list(x)
    ordered = sorted(enumerate(rows), key=lambda pair: -pair[0])
    return (
        ordered,
        list(zip(reversed(rows), "ab")),
        max(3, 4),
        min([], default=0),
        any(map(callable, rows)),
        divmod(7, 2),
    )


@construct
def standard_library(x):
    counts, queue = collections.defaultdict(list), collections.deque([x], maxlen=2)
    for key, value in itertools.product("ab", range(2)):
        counts[key].append(x + value)
        queue.append(value)
    total = functools.reduce(operator.add, itertools.chain.from_iterable(counts.values()))
    return total, list(queue), functools.partial(torch.add, alpha=2)(x, x), operator.itemgetter(1, 0)(x), math.sqrt(2)


@construct
def local_imports(x):
    from math import tau

    import torch.nn.functional as functional

    return functional.relu(x) * tau


@pytest.mark.parametrize("function", CONSTRUCTS, ids=lambda function: function.__name__)
def test_construct(function):
    check(function, torch.randn(4))
