"""The constructs whose bytecode differs most between Python versions, run by CPython and by the interpreter."""

import collections
import collections.abc
import dataclasses
import enum
import functools
import sys
import types

import pytest
import torch
from oracle import assert_same, cases, check, scenario

import torchwick
from torchwick.frontend.bytecode import decoder

CONSTRUCTS = {}


def construct(function):
    CONSTRUCTS[function.__name__] = function
    return function


def failure_of(function, *args):
    try:
        function(*args)
    except Exception as error:
        return type(error)


# Patterns


@dataclasses.dataclass
class Point:
    x: object
    y: object = 0


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


class Row(collections.abc.Sequence):
    def __len__(self):
        return 3

    def __getitem__(self, position):
        return (7, 8, 9)[position]


class Table(collections.abc.Mapping):
    def __len__(self):
        return 2

    def __iter__(self):
        return iter(("op", "by"))

    def __getitem__(self, key):
        return {"op": "scale", "by": 3}[key]


def classify(subject):
    match subject:
        case None | True:
            return "singleton"
        case torch.Tensor(shape=[size], dtype=torch.float32):
            return "vector", size
        case torch.Tensor():
            return "tensor"
        case int(number) if number > 5:
            return "large", number
        case bytes():
            return "text"
        case []:
            return "empty"
        case [only]:
            return "one", classify(only)
        case [int(7), *_, last]:
            return "from seven", last
        case (first, *middle, last):
            return "many", first, middle, last
        case {"op": "scale", "by": factor, **rest}:
            return "scale", factor, rest
        case {Colour.BLUE: [inner, _]}:
            return "nested", inner
        case {}:
            return "mapping", len(subject)
        case Point(int(0), y=0):
            return "origin"
        case Point(Point(x, _), y) | Point(x=[x], y=y):
            return "point", x, y
        case Point(z=_):
            return "never"
        case 0 | "zero" | -1.5 as literal:
            return "literal", literal
        case Colour.RED:
            return "value"
        case _:
            return "other"


@construct
def simple_patterns(x):
    return x + 1, [classify(subject) for subject in (None, True, 0, "zero", -1.5, 3, 9, "ab", b"", *Colour, x, x[0])]


@construct
def sequence_patterns(x):
    subjects = [], (x,), [x, 1, 2, 3], (7, x), x[None].shape, range(4), Row(), collections.deque([1, 2]), {1}
    return x + 1, [classify(subject) for subject in subjects]


@construct
def mapping_patterns(x):
    scale = {"op": "scale", "by": x, "more": 1}
    subjects = scale, {"op": "scale"}, {Colour.BLUE: (x, 0)}, collections.defaultdict(list), Table()
    return x + 1, [classify(subject) for subject in subjects], scale


@construct
def class_patterns(x):
    return x + 1, [classify(subject) for subject in (Point(0), Point(Point(x), 2), Point([x], 3), Point(1))]


@construct
def faulty_patterns(x):
    names = types.SimpleNamespace(one="a", other="a")

    def two_positions(cls, subject):
        match subject:
            case cls(_, _):
                pass

    def repeated_attribute():
        match Point(1):
            case Point(_, x=_):
                pass

    def repeated_key():
        match {"a": 1, "b": 2}:
            case {names.one: _, names.other: _}:
                pass

    class Listed:
        __match_args__ = ["a", "b"]  # noqa: RUF012

    class Numbered:
        __match_args__ = (1, 2)

    pairs = (len, 1), (int, 1), (Row, Row()), (Listed, Listed()), (Numbered, Numbered()), (Point, Point(1))
    failures = [failure_of(two_positions, *pair) for pair in pairs]
    return x + 1, failures, failure_of(repeated_attribute), failure_of(repeated_key)


@scenario()
def test_patterns_guard_what_they_read(wrap):
    run, x = wrap(lambda x, subject: (x + 1, classify(subject))), torch.ones(2)
    items, options, point = [1], {"op": "scale"}, Point(0)
    seen = [run(x, subject) for subject in (items, options, point)]
    items.append(2)
    options["by"], point.x = 2, [5]
    return seen, [run(x, subject) for subject in (items, options, point)]


@scenario(compiles=2)
def test_registering_a_sequence_is_guarded(wrap):
    class Late:
        __len__, __getitem__ = Row.__len__, Row.__getitem__

    run, x, late = wrap(lambda x, subject: (x + 1, classify(subject))), torch.ones(2), Late()
    before = run(x, late)
    collections.abc.Sequence.register(Late)
    return before, run(x, late)


@scenario(compiles=2)
def test_match_args_are_guarded(wrap):
    class Pair:
        __match_args__, left, right = ("left",), 1, 2

    @wrap
    def run(x, pair):
        match pair:
            case Pair(amount):
                return x + amount

    x, pair = torch.ones(2), Pair()
    before = run(x, pair)
    Pair.__match_args__ = ("right",)
    return before, run(x, pair)


# Class bodies


@construct
def class_bodies(x):
    scale, shadowed = 2, "outer"

    class Local:
        """Documented."""

        factor: int = scale
        declared: float
        if scale:
            conditional: "str" = "yes"
        shadowed = "inner"
        seen = shadowed
        scratch = [scale * step for step in range(3)]  # noqa: RUF012
        total = sum(scratch)
        del scratch

        def apply(self, value):
            self.last = value * self.factor
            return self.last, shadowed

    facts = Local.seen, Local.total, hasattr(Local, "scratch"), Local.__doc__, Local.__qualname__
    return Local().apply(x), facts, Local.__annotations__, getattr(Local, "__static_attributes__", None)


@construct
def class_namespace_comes_before_cells(x):
    def define(amount):
        class Local:
            before = amount
            names = [amount for amount in "ab"]  # noqa: C416, RUF012
            after = amount

        return Local.before, Local.names, Local.after

    def delete_twice():
        class Local:
            name = 1
            del name
            del name  # noqa: F821

    return define(x + 1), failure_of(delete_twice)


@construct
def class_cells(x):
    class Base:
        def apply(self, value, times=1):
            return value * times

    class Derived(Base):
        def apply(self, value):
            inherited = super().apply
            return inherited(value) + super().apply(value, times=2) + super(Derived, self).apply(value)  # noqa: UP008

        def nest(self):
            class Inner:
                outer = __class__

                def own(self):
                    return __class__

            return Inner.outer.__name__, Inner().own().__name__

    return Derived().apply(x), Derived().nest()


# Comprehensions


@construct
def comprehensions_keep_their_variables(x):
    item = "kept"
    rows = [[item * other for other in range(2)] for item in x]
    late = [function() for function in [lambda: step for step in range(3)]]  # noqa: B023
    doubled = [last := 2 * step for step in range(3)]
    return item, rows, late, doubled, last


@construct
def comprehensions_restore_variables_after_errors(x):
    step = x + 1
    try:
        return [1 // step for step in (1, 0)]
    except ZeroDivisionError:
        return step


@construct
def comprehensions_shadow_free_variables(x):
    def inner():
        return [x for x in range(2)], x + 1  # noqa: C416

    return inner()


@construct
def builtins_over_generator_expressions(x):
    shadowing = (lambda any: any(step for step in range(3)))(list)
    return tuple(row + 1 for row in x), any(n > 1 for n in range(9)), all(n < 1 for n in range(9)), shadowing


# Strings, slices and calls


@construct
def formatted_strings(x):
    width, word = 8, "é"
    return x + 1, f"{word}", f"{word!s}{word!r}{word!a}", f"{1.5:{width}.{width - 6}f}|{word!r:^{width}}|{width=}"


@construct
def slices(x):
    items, stop = [0, 1, 2, 3], 2
    items[1:stop] = "ab"
    items[:1] += [9]
    del items[::3]
    return x[:stop], x[1:], x[::stop], +x[..., 1:3], items


@construct
def unpacked_calls(x):
    def collect(*args, **kwargs):
        return args, kwargs

    return collect(*x), collect(**{"a": x + 1}), collect(0, *"ab", b=1, **{"c": 2}), x.add(*[x], alpha=2)  # noqa: PIE804


UNREWRITTEN = {}  # pytest rewrites the assertions of this file
exec("def insist(condition): assert condition, 'message'", UNREWRITTEN)


@construct
def assertions(x):
    insist = UNREWRITTEN["insist"]
    return x + 1, failure_of(insist, 1), failure_of(insist, 0)


# Generators and `with`


@construct
def delegation(x):
    def failing():
        yield x
        raise KeyError

    def echo():
        return (yield (yield 0))

    def outer():
        yield from (1, 2)
        try:
            yield from failing()
        except KeyError:
            yield "caught"
        yield (yield from echo())

    running = outer()
    return [next(running) for _ in range(5)], running.send(x + 1), running.send("last"), list(running)


@construct
def stop_iteration_in_a_generator(x):
    def leaking():
        yield next(iter(()))

    return x + 1, failure_of(list, leaking())


class Recorder:
    def __init__(self, trail, swallows=False):
        self.trail, self.swallows = trail, swallows

    def __enter__(self):
        self.trail.append("enter")
        return self.trail, len(self.trail)

    def __exit__(self, kind, error, traceback):
        self.trail.append(kind)
        return self.swallows


@construct
def ways_out_of_with(x):
    trail = []
    for step in range(3):
        with Recorder(trail) as (_, depth):
            if step == 0:
                continue
            break
    with Recorder(trail, swallows=True), Recorder(trail):
        raise KeyError
    with Recorder(trail), torch.no_grad():
        return x + depth, trail


# Annotations


@construct
def annotated_functions(x):
    kind = torch.Tensor

    def scale(value: kind, factor: "int" = 2, *, shift: float = 0.5) -> kind:
        result: kind = value * factor + shift
        return result

    @functools.wraps(scale)
    def wrapper(value):
        return scale(value)

    return wrapper(x), scale.__annotations__, wrapper.__annotations__


@scenario(compiles=1)
def test_annotated_function_outlives_the_call(wrap):
    @wrap
    def make(x):
        kind, y = int, x + 1

        def add(amount: kind = 1) -> torch.Tensor:
            return y + amount

        return add

    add = make(torch.ones(2))
    return add(), add.__annotations__


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
@scenario(compiles=1)
def test_lazy_annotations_stay_unevaluated(wrap):
    @wrap
    def make(x):
        def add(amount: undefined):  # noqa: F821
            return x + amount

        return x + 1, add

    y, add = make(torch.ones(2))
    return y, add(1)


ANNOTATION = int


def test_annotations_are_guarded(monkeypatch):
    def annotations(x):
        def function(value: ANNOTATION): ...

        class Local:
            value: ANNOTATION

        return x + 1, function.__annotations__, Local.__annotations__

    run, x = torchwick.compile(annotations, fullgraph=True), torch.ones(2)
    assert_same(run(x), annotations(x))
    monkeypatch.setitem(globals(), "ANNOTATION", float)
    assert_same(run(x), annotations(x))


@cases("function", CONSTRUCTS)
def test_construct(function):
    check(function, torch.randn(4))


# What the decoder does not know


def assert_runs_eagerly(function, message):
    run, x = torchwick.compile(function), torch.randn(4)
    with pytest.warns(torchwick.TraceWarning, match=message):
        assert_same(run(x), function(x))


def test_unknown_version_runs_eagerly(monkeypatch):
    monkeypatch.setattr(decoder, "VERSION", (3, 99))
    assert_runs_eagerly(lambda x: x + 1, "Python 3.99")


def test_unknown_opcode_runs_eagerly(monkeypatch):
    monkeypatch.delitem(decoder._TRANSLATIONS, "UNARY_NEGATIVE")
    assert_runs_eagerly(lambda x: -x, "UNARY_NEGATIVE")


def test_unknown_opcode_that_is_not_reached():
    def function(x):
        try:
            x = x + 1
        except* ValueError:
            x = x - 1
        return x

    check(function, torch.randn(4))
