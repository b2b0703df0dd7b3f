"""The builtins and the parts of `itertools` that make iterators."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

from torchwick.frontend import attributes, bodies, iterators, protocols
from torchwick.frontend.library.registry import handles, handles_each
from torchwick.frontend.plain import by_value
from torchwick.frontend.values import ATOM_TYPES, MISSING, Counted, natively

if TYPE_CHECKING:
    from torchwick.frontend.interpreter import Interpreter

handles(iter)(protocols.get_iterator)


@handles(next)
def next_item(vm: Interpreter, iterator: Any, default: Any = MISSING) -> Any:
    if default is MISSING:
        return protocols.invoke(vm, iterator, "__next__")
    item = protocols.advance(vm, iterator)
    return default if item is MISSING else item


@handles(reversed)
def backwards(vm: Interpreter, sequence: Any) -> Any:
    if type(sequence) is tuple or type(sequence) in ATOM_TYPES:
        return natively(reversed, sequence)
    method = attributes.special_method(vm, sequence, "__reversed__")
    return vm.call_body(bodies.iterate_backwards, sequence) if method is MISSING else vm.call(method)


# Every model uses these two, so they stay native unless they would run the program's code.


@handles(zip)
def zip_items(vm: Interpreter, *iterables: Any, strict: Any = False) -> Any:
    sources, strict = tuple(protocols.get_iterator(vm, part) for part in iterables), protocols.truth(vm, strict)
    if any(protocols.is_interpreted(vm, source) for source in sources):
        return vm.call(iterators.Zip, sources, strict)
    return zip(*(protocols.for_native_code(vm, source) for source in sources), strict=strict)


@handles(enumerate)
def number_items(vm: Interpreter, iterable: Any, start: Any = 0) -> Any:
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
def imitate(kind: Any, vm: Interpreter, *args: Any, **kwargs: Any) -> Any:
    return MISSING if kind is map and kwargs else vm.call(_IMITATIONS[kind], *args, **kwargs)


@handles(itertools.chain)
def chain(vm: Interpreter, *iterables: Any) -> Any:
    return vm.call(iterators.Chain, iterables)


@handles(vars(itertools.chain)["from_iterable"])
def chain_all(vm: Interpreter, cls: type, iterables: Any) -> Any:
    return vm.call(iterators.Chain, iterables) if cls is itertools.chain else MISSING


@handles(itertools.islice)
def slice_items(vm: Interpreter, iterable: Any, *bounds: Any) -> Any:
    bounds = by_value(vm, bounds)
    natively(itertools.islice, (), *bounds)  # for its errors
    wanted = slice(*bounds)
    return vm.call(iterators.Slice, protocols.get_iterator(vm, iterable), wanted.start, wanted.stop, wanted.step)


@handles(itertools.tee)
def tee(vm: Interpreter, *args: Any) -> Any:
    return vm.call_body(iterators.tee, *args)


# These depend only on their arguments and on how many items were taken.


@handles(itertools.count)
def count(vm: Interpreter, *args: Any, **kwargs: Any) -> Any:
    return Counted(itertools.count, by_value(vm, args), by_value(vm, kwargs))


@handles(itertools.repeat)
def repeat(vm: Interpreter, item: Any, *args: Any, **kwargs: Any) -> Any:
    return Counted(itertools.repeat, (item, *by_value(vm, args)), by_value(vm, kwargs))


@handles(itertools.product)
def product(vm: Interpreter, *iterables: Any, **kwargs: Any) -> Any:
    return Counted(itertools.product, tuple(vm.call(tuple, part) for part in iterables), by_value(vm, kwargs))


@handles_each(itertools.combinations, itertools.combinations_with_replacement, itertools.permutations)
def choose(kind: Any, vm: Interpreter, iterable: Any, *args: Any, **kwargs: Any) -> Any:
    return Counted(kind, (vm.call(tuple, iterable), *by_value(vm, args)), by_value(vm, kwargs))
