"""The builtins and the parts of `itertools` that make iterators."""

from __future__ import annotations

import itertools
from typing import Any

from torchwick.frontend.library.interface import CallContext
from torchwick.frontend.library.registry import handles, handles_each
from torchwick.frontend.objects import attributes, iterators, polyfills, protocols
from torchwick.frontend.objects.plain import by_value
from torchwick.frontend.values import ATOM_TYPES, MISSING, Counted, natively

handles(iter)(protocols.get_iterator)


@handles(next)
def next_item(vm: CallContext, iterator: Any, default: Any = MISSING) -> Any:
    if default is MISSING:
        return protocols.invoke(vm, iterator, "__next__")
    item = protocols.advance(vm, iterator)
    return default if item is MISSING else item


@handles(reversed)
def backwards(vm: CallContext, sequence: Any) -> Any:
    if type(sequence) is tuple or type(sequence) in ATOM_TYPES:
        return natively(reversed, sequence)
    method = attributes.special_method(vm, sequence, "__reversed__")
    return vm.call_polyfill(polyfills.iterate_backwards, sequence) if method is MISSING else vm.call(method)


# Every model uses these two, so they stay native unless they would run the program's code.


@handles(zip)
def zip_items(vm: CallContext, *iterables: Any, strict: Any = False) -> Any:
    sources = tuple(protocols.get_iterator(vm, part) for part in iterables)
    strict = protocols.truth(vm, strict)
    if any(protocols.is_interpreted(vm, source) for source in sources):
        return vm.call(iterators.Zip, sources, strict)
    return zip(*(protocols.for_native_code(vm, source) for source in sources), strict=strict)


@handles(enumerate)
def number_items(vm: CallContext, iterable: Any, start: Any = 0) -> Any:
    start = natively(int.__index__, by_value(vm, start))
    source = protocols.get_iterator(vm, iterable)
    if protocols.is_interpreted(vm, source):
        return vm.call(iterators.Enumerate, source, start)
    return enumerate(protocols.for_native_code(vm, source), start)


_IMITATIONS = {
    kind.original: kind
    for kind in (
        *(iterators.Map, iterators.Starmap, iterators.Filter, iterators.FilterFalse, iterators.TakeWhile),
        *(iterators.DropWhile, iterators.Compress, iterators.Accumulate, iterators.Cycle, iterators.Pairwise),
        *(iterators.ZipLongest, iterators.GroupBy),
    )
}


@handles_each(*_IMITATIONS)
def imitate(kind: Any, vm: CallContext, *args: Any, **kwargs: Any) -> Any:
    return MISSING if kind is map and kwargs else vm.call(_IMITATIONS[kind], *args, **kwargs)


@handles(itertools.chain)
def chain(vm: CallContext, *iterables: Any) -> Any:
    return vm.call(iterators.Chain, iterables)


@handles(vars(itertools.chain)["from_iterable"])
def chain_all(vm: CallContext, cls: type, iterables: Any) -> Any:
    return vm.call(iterators.Chain, iterables) if cls is itertools.chain else MISSING


@handles(itertools.islice)
def slice_items(vm: CallContext, iterable: Any, *bounds: Any) -> Any:
    bounds = by_value(vm, bounds)
    natively(itertools.islice, (), *bounds)  # for its errors
    wanted = slice(*bounds)
    return vm.call(iterators.Slice, protocols.get_iterator(vm, iterable), wanted.start, wanted.stop, wanted.step)


@handles(itertools.tee)
def tee(vm: CallContext, *args: Any) -> Any:
    return vm.call_polyfill(iterators.tee, *args)


# These depend only on their arguments and on how many items were taken.


@handles(itertools.count)
def count(vm: CallContext, *args: Any, **kwargs: Any) -> Any:
    return Counted(itertools.count, by_value(vm, args), by_value(vm, kwargs))


@handles(itertools.repeat)
def repeat(vm: CallContext, item: Any, *args: Any, **kwargs: Any) -> Any:
    return Counted(itertools.repeat, (item, *by_value(vm, args)), by_value(vm, kwargs))


@handles(itertools.product)
def product(vm: CallContext, *iterables: Any, **kwargs: Any) -> Any:
    return Counted(itertools.product, tuple(vm.call(tuple, part) for part in iterables), by_value(vm, kwargs))


@handles_each(itertools.combinations, itertools.combinations_with_replacement, itertools.permutations)
def choose(kind: Any, vm: CallContext, iterable: Any, *args: Any, **kwargs: Any) -> Any:
    return Counted(kind, (vm.call(tuple, iterable), *by_value(vm, args)), by_value(vm, kwargs))
