"""Python versions of the iterators that wrap other iterators.

A break can happen in the middle of their `__next__`, and their state can be rebuilt. Neither holds for the native ones.
"""

from __future__ import annotations

import itertools
from typing import Any, ClassVar

_ABSENT: Any = object()


class Imitation:
    original: ClassVar[Any]

    def __init_subclass__(cls, of: Any) -> None:
        cls.original = of

    def __iter__(self) -> Any:
        return self


class Enumerate(Imitation, of=enumerate):
    def __init__(self, source: Any, count: int) -> None:
        self.source, self.count = source, count

    def __next__(self) -> Any:
        item = next(self.source)
        self.count += 1
        return self.count - 1, item


def _one_of_each(sources: tuple[Any, ...], strict: bool) -> tuple[Any, ...]:
    """Indexing needs no iterator, which would cost a split of its own after a break."""
    row: tuple[Any, ...] = ()
    while len(row) < len(sources):
        item = next(sources[len(row)], _ABSENT)
        if item is _ABSENT:
            if strict:
                _require_all_spent(sources, len(row))
            raise StopIteration
        row += (item,)
    return row


def _require_all_spent(sources: tuple[Any, ...], first_spent: int) -> None:
    place = first_spent or 1
    while place < len(sources):
        if first_spent or next(sources[place], _ABSENT) is not _ABSENT:
            others = "argument 1" if place == 1 else f"arguments 1-{place}"
            raise ValueError(f"zip() argument {place + 1} is {'shorter' if first_spent else 'longer'} than {others}")
        place += 1


class Zip(Imitation, of=zip):
    def __init__(self, sources: tuple[Any, ...], strict: bool = False) -> None:
        self.sources, self.strict = sources, strict

    def __next__(self) -> Any:
        return _one_of_each(self.sources, self.strict)


class Map(Imitation, of=map):
    def __init__(self, function: Any, source: Any, /, *more: Any) -> None:
        self.function, self.sources = function, (iter(source), *[iter(other) for other in more])

    def __next__(self) -> Any:
        return self.function(*_one_of_each(self.sources, False))


class Starmap(Imitation, of=itertools.starmap):
    def __init__(self, function: Any, source: Any, /) -> None:
        self.function, self.source = function, iter(source)

    def __next__(self) -> Any:
        return self.function(*next(self.source))


class Filter(Imitation, of=filter):
    keeps = True

    def __init__(self, test: Any, source: Any, /) -> None:
        self.test, self.source = test, iter(source)

    def __next__(self) -> Any:
        while True:
            item = next(self.source)
            if bool(item if self.test is None else self.test(item)) is self.keeps:
                return item


class FilterFalse(Filter, of=itertools.filterfalse):
    keeps = False


class TakeWhile(Imitation, of=itertools.takewhile):
    def __init__(self, test: Any, source: Any, /) -> None:
        self.test, self.source, self.is_open = test, iter(source), True

    def __next__(self) -> Any:
        if self.is_open:
            item = next(self.source)
            if self.test(item):
                return item
            self.is_open = False
        raise StopIteration


class DropWhile(Imitation, of=itertools.dropwhile):
    def __init__(self, test: Any, source: Any, /) -> None:
        self.test, self.source, self.is_open = test, iter(source), False

    def __next__(self) -> Any:
        item = next(self.source)
        while not self.is_open and self.test(item):
            item = next(self.source)
        self.is_open = True
        return item


class Compress(Imitation, of=itertools.compress):
    def __init__(self, data: Any, selectors: Any) -> None:
        self.source, self.selectors = iter(data), iter(selectors)

    def __next__(self) -> Any:
        while True:
            item = next(self.source)
            if next(self.selectors):
                return item


class Accumulate(Imitation, of=itertools.accumulate):
    def __init__(self, iterable: Any, func: Any = None, *, initial: Any = None) -> None:
        self.source, self.function, self.initial, self.total = iter(iterable), func, initial, _ABSENT

    def __next__(self) -> Any:
        item, self.initial = next(self.source) if self.initial is None else self.initial, None
        if self.total is not _ABSENT:
            item = self.total + item if self.function is None else self.function(self.total, item)
        self.total = item
        return item


class Chain(Imitation, of=itertools.chain):
    def __init__(self, iterables: Any) -> None:
        self.rest, self.source = iter(iterables), iter(())

    def __next__(self) -> Any:
        while (item := next(self.source, _ABSENT)) is _ABSENT:
            rest, self.rest, self.source = self.rest, iter(()), iter(())  # a failure here ends the chain
            self.source, self.rest = iter(next(rest)), rest
        return item


class Cycle(Imitation, of=itertools.cycle):
    def __init__(self, source: Any, /) -> None:
        self.source, self.is_first_round = iter(source), True
        self.seen: list[Any] = []

    def __next__(self) -> Any:
        item = next(self.source, _ABSENT)
        if item is _ABSENT:
            self.source, self.is_first_round = iter(self.seen), False
            return next(self.source)
        if self.is_first_round:
            self.seen.append(item)
        return item


class Slice(Imitation, of=itertools.islice):
    def __init__(self, source: Any, start: int | None, stop: int | None, step: int | None) -> None:
        self.source, self.taken, self.wanted, self.stop, self.step = source, 0, start or 0, stop, step or 1

    def __next__(self) -> Any:
        source, self.source = self.source, iter(())  # which is how it stays, unless there is an item
        while self.taken < self.wanted:
            next(source)
            self.taken += 1
        if self.stop is not None and self.taken >= self.stop:
            raise StopIteration
        item = next(source)
        self.source, self.taken, self.wanted = source, self.taken + 1, self.wanted + self.step
        if self.stop is not None and self.wanted > self.stop:
            self.wanted = self.stop
        return item


class Pairwise(Imitation, of=itertools.pairwise):
    def __init__(self, source: Any, /) -> None:
        self.source, self.last = iter(source), _ABSENT

    def __next__(self) -> Any:
        source, self.source = self.source, iter(())  # which is how it stays, unless there is a pair
        pair = next(source) if self.last is _ABSENT else self.last, next(source)
        self.source, self.last = source, pair[1]
        return pair


class ZipLongest(Imitation, of=itertools.zip_longest):
    def __init__(self, *sources: Any, fillvalue: Any = None) -> None:
        self.sources: list[Any] = [iter(source) for source in sources]
        self.filler, self.active = fillvalue, len(sources)

    def __next__(self) -> Any:
        active, self.active = self.active, 0  # which is how it stays, unless there is a row
        row: tuple[Any, ...] = ()
        while active and len(row) < len(self.sources):
            source = self.sources[len(row)]
            item = self.filler if source is None else next(source, _ABSENT)
            if item is _ABSENT:
                item, self.sources[len(row)], active = self.filler, None, active - 1
            row += (item,)
        if not active:
            raise StopIteration
        self.active = active
        return row


class GroupBy(Imitation, of=itertools.groupby):
    def __init__(self, iterable: Any, key: Any = None) -> None:
        self.source, self.function, self.groups = iter(iterable), key, 0
        self.item = self.key = self.group_key = _ABSENT

    def fetch(self) -> None:
        item = next(self.source)
        self.item, self.key = item, item if self.function is None else self.function(item)

    def is_in_group(self) -> bool:
        return self.group_key is not _ABSENT and bool(self.group_key is self.key or self.group_key == self.key)

    def __next__(self) -> Any:
        self.groups += 1
        while self.item is _ABSENT or self.is_in_group():
            self.fetch()
        self.group_key = self.key
        return self.key, Grouper(self)


class Grouper(Imitation, of=type(next(itertools.groupby("a"))[1])):
    def __init__(self, owner: GroupBy) -> None:
        self.owner, self.number = owner, owner.groups

    def __next__(self) -> Any:
        owner = self.owner
        if self.number != owner.groups:
            raise StopIteration
        if owner.item is _ABSENT:
            owner.fetch()
        if not owner.is_in_group():
            raise StopIteration
        item, owner.item = owner.item, _ABSENT
        return item


class Tee(Imitation, of=type(itertools.tee(())[0])):
    def __init__(self, source: Any, link: list[Any]) -> None:
        self.source, self.link = source, link  # empty, or an item and the next link

    def __next__(self) -> Any:
        if not self.link:
            self.link += (next(self.source), [])
        item, self.link = self.link
        return item

    def __copy__(self) -> Tee:
        return Tee(self.source, self.link)


def tee(iterable: Any, count: int = 2, /) -> tuple[Tee, ...]:
    if count < 0:
        raise ValueError("n must be >= 0")
    source = iter(iterable)
    link: list[Any] = []
    return tuple([Tee(source, link) for _ in range(count)])
