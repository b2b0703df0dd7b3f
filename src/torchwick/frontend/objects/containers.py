"""The native methods of lists, tuples, dicts and sets.

A method runs for real on the container's contents, once its arguments are made safe according to their roles.
"""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable
from typing import Any

from torchwick.errors import Unsupported
from torchwick.frontend.objects import polyfills, protocols
from torchwick.frontend.objects.attributes import special_method
from torchwick.frontend.objects.dynamic_keys import DynamicKey, UnreadKeys, fixed
from torchwick.frontend.objects.interface import ObjectSpace
from torchwick.frontend.objects.plain import as_key, by_value, is_plain, note_order
from torchwick.frontend.objects.shadows import CONTAINERS, FROZEN_DICTS, MAPPINGS, container_kind
from torchwick.frontend.values import (
    ATOM_TYPES,
    MISSING,
    Raised,
    from_parts,
    is_atom,
    name_of,
    natively,
    parts_of,
    same_atom,
)
from torchwick.ir.symbolic import apply, example_of
from torchwick.ir.symint import HashableSize, from_torch

Role = Callable[[ObjectSpace, Any], Any]

OWNERS = (*CONTAINERS, tuple, collections.defaultdict)
_MOST_KEYS_COMPARED = 16


def stored(vm: ObjectSpace, value: Any) -> Any:
    return value


def as_position(vm: ObjectSpace, value: Any) -> Any:
    if type(value) is slice:
        return slice(*(as_position(vm, part) for part in parts_of(value)))
    return value if type(value) in ATOM_TYPES else by_value(vm, protocols.invoke(vm, value, "__index__"))


def as_keys(vm: ObjectSpace, iterable: Any) -> list[Any]:
    return [as_key(vm, key) for key in protocols.all_items(vm, iterable)]


def as_members(vm: ObjectSpace, iterable: Any) -> Any:
    """For a set. It takes another set whole, which leaves it in another order than one member at a time does."""
    return as_same_kind(vm, iterable) if type(iterable) in (set, frozenset) else as_keys(vm, iterable)


def as_same_kind(vm: ObjectSpace, other: Any) -> Any:
    """The other operand of `+` or `|`."""
    if container_kind(other):
        contents = vm.shadows.contents(other)
        return container_kind(contents).copy(contents)
    return other if isinstance(other, tuple) else by_value(vm, other)


def as_entries(vm: ObjectSpace, source: Any) -> dict[Any, Any]:
    pairs: Any = protocols.entries(vm, source)
    if pairs is None:
        pairs = [protocols.all_items(vm, pair) for pair in protocols.all_items(vm, source)]
    for pair in pairs:
        as_key(vm, pair[0] if pair else None)
    entries: dict[Any, Any] = natively(dict, pairs)
    return entries


def _table(*groups: tuple[str, tuple[Role, ...]]) -> dict[str, tuple[Role, ...]]:
    return {name: roles for names, roles in groups for name in names.split()}


_SEQUENCE_METHODS = _table(
    ("__iter__ __reversed__ copy clear reverse popleft __getnewargs__", ()),
    ("append appendleft", (stored,)),
    ("__getitem__ __delitem__ pop __mul__ __rmul__ __imul__ rotate", (as_position,)),
    ("insert __setitem__", (as_position, stored)),
    ("extend extendleft __iadd__", (protocols.all_items,)),
    ("__init__", (protocols.all_items, by_value)),
    ("__add__", (as_same_kind,)),
)
_MAPPING_METHODS = _table(
    ("__iter__ __reversed__ keys values items copy clear", ()),
    ("popitem", (by_value,)),
    ("pop setdefault", (as_key, stored)),
    ("move_to_end", (as_key, by_value)),
    ("update __init__ __ior__", (as_entries,)),
    ("__or__ __ror__", (as_same_kind,)),
)
_SET_METHODS = _table(
    ("__iter__ copy clear pop", ()),
    ("add discard remove", (as_key,)),
    ("__init__ update union intersection difference symmetric_difference issubset issuperset", (as_members,)),
    ("isdisjoint intersection_update difference_update", (as_members,)),
    ("__or__ __and__ __sub__ __xor__ __ror__ __rand__ __rsub__ __ior__ __iand__ __isub__ __ixor__", (as_same_kind,)),
    ("__eq__ __ne__ __lt__ __le__ __gt__ __ge__", (as_same_kind,)),
)
_WRITERS = frozenset(
    """__init__ __setitem__ __delitem__ __iadd__ __imul__ __ior__ __iand__ __isub__ __ixor__ add append appendleft clear
    difference_update discard extend extendleft insert intersection_update move_to_end pop popitem popleft remove
    reverse rotate setdefault update""".split()  # noqa: SIM905
)
_FILLERS = ("extend", "extendleft", "__iadd__", "update")
_SEARCHES = {
    "__contains__": polyfills.contains,
    "index": polyfills.index,
    "count": polyfills.count,
    "remove": polyfills.remove,
}
# How many each takes, for the methods whose arguments are looked at here.
_ARGUMENTS = dict.fromkeys(["__getitem__", "__delitem__", "__contains__", "__eq__", "__ne__"], range(1, 2))
_ARGUMENTS |= {"__len__": range(1), "__setitem__": range(2, 3), "get": range(1, 3)}
_BY_VALUE = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__", "__repr__", "__hash__", "index")


def call_method(vm: ObjectSpace, method: Any, container: Any, /, *args: Any, **kwargs: Any) -> Any:
    owner, name = method.__objclass__, method.__name__
    if name == "fromkeys" and args and container in (dict, collections.OrderedDict):
        return natively(container.fromkeys, as_keys(vm, args[0]), *args[1:])
    if not issubclass(type(container), owner):
        raise Raised(TypeError(f"descriptor '{name}' requires a '{owner.__name__}' object"))
    if name in _ARGUMENTS and len(args) not in _ARGUMENTS[name]:
        raise Unsupported(f"`{name_of(method)}` is given {len(args)} arguments")
    if owner is collections.defaultdict:
        return _call_defaultdict(vm, name, container, args, kwargs)
    if (result := _without_copying(vm, owner, name, container, args, kwargs)) is not MISSING:
        return result
    if name in _FILLERS and len(args) == 1 and not kwargs and protocols.is_interpreted(vm, args[0]):
        vm.call_polyfill(polyfills.fill_one_by_one, vm.heap.constant(method), container, *args)
        return container if name == "__iadd__" else None
    methods = (
        _MAPPING_METHODS if owner in MAPPINGS else _SET_METHODS if owner in (set, frozenset) else _SEQUENCE_METHODS
    )
    if name not in methods:
        return _call_comparing(vm, method, container, args, kwargs)
    roles = methods[name]
    if name == "__setitem__" and type(args[0]) is slice:
        roles = (as_position, protocols.all_items)
    # Further arguments take the last role, as in `union(a, b)`.
    args = tuple(roles[min(place, len(roles) - 1)](vm, arg) for place, arg in enumerate(args)) if roles else args
    if owner is collections.OrderedDict and _overrides_items(vm, container):
        if name in ("__init__", "update"):
            return vm.call_polyfill(polyfills.update_by_items, container, list(dict(*args, **kwargs).items()))
        if name not in ("__iter__", "__reversed__", "keys", "values", "items"):
            raise Unsupported(f"`{name_of(method)}` would call Python methods of `{type(container).__name__}`")
    if name in ("__iter__", "pop"):
        note_order(vm, container)
    contents = container if owner is tuple else vm.shadows.contents(container)
    # A copy is of the builtin kind itself, and may have its own version of the method.
    own_method = method if contents is container else getattr(type(contents), name)
    result = natively(own_method, contents, *args, **kwargs)
    if name in _WRITERS:
        vm.shadows.log_write(container, method, *args, **kwargs)
    return container if result is contents else result


def _overrides_items(vm: ObjectSpace, mapping: Any) -> bool:
    names = ("__getitem__", "__setitem__", "__delitem__", "__contains__", "__init__")
    base = collections.OrderedDict
    return any(vm.classes.lookup(type(mapping), name) is not getattr(base, name) for name in names)


def _without_copying(vm: ObjectSpace, owner: type, name: str, container: Any, args: Any, kwargs: Any) -> Any:
    """The methods that leave the rest of a tracked container unguarded. For any other call, MISSING."""
    shadows = vm.shadows
    if owner is tuple or kwargs:
        return len(parts_of(container)) if name == "__len__" else MISSING
    if name == "__len__":
        return shadows.length(container)
    if owner is list and name == "append" and len(args) == 1:
        shadows.append(container, *args)
        return None
    if owner is list and name == "__getitem__" and type(args[0]) is int:
        return shadows.element(container, *args)
    if owner in (set, frozenset) and name == "__contains__":
        return shadows.has_member(container, as_key(vm, *args))
    if owner is dict and name == "keys" and not args and _holds_dynamic_keys(vm, container):
        return UnreadKeys(container, vm.heap.dynamic_keys)
    if owner not in MAPPINGS or name not in ("__getitem__", "__setitem__", "__delitem__", "__contains__", "get"):
        return MISSING
    if type(key := args[0]) is DynamicKey and name not in _WRITERS:
        found = shadows.get_dynamic(container, key)
    else:
        key = as_key(vm, key if name in _WRITERS else _any_like(vm, container, key, name))
        if name == "__setitem__":
            shadows.put(container, key, args[1])
            return None
        found = shadows.get(container, key)
    if name == "__contains__":
        return found is not MISSING
    if found is not MISSING:
        return shadows.put(container, key, MISSING) if name == "__delitem__" else found
    if name == "get":
        return args[1] if args[1:] else None
    if name == "__getitem__" and (fallback := special_method(vm, container, "__missing__")) is not MISSING:
        return vm.call(fallback, key)
    raise Raised(KeyError(fixed(key)))


def _holds_dynamic_keys(vm: ObjectSpace, mapping: Any) -> bool:
    return vm.heap.dynamic_keys.are_among(mapping) and vm.heap.tracked(mapping) is not None


def _any_like(vm: ObjectSpace, mapping: Any, key: Any, method: str) -> Any:
    """For a dynamic int, its example, with a guard only that the answer is the same. Milestones are looked up so."""
    if type(key) is not HashableSize or vm.shadows.length(mapping) > _MOST_KEYS_COMPARED:
        return key
    contents = vm.shadows.contents(mapping)
    number = from_torch(key)
    table = dict(container_kind(contents).items(contents))
    if not all(type(each) is int and is_atom(value) for each, value in table.items()):
        return key
    example = example_of(number)
    if method != "__contains__" and example not in table:
        return key
    alike = [each for each in table if method == "__contains__" or same_atom(table[each], table[example])]
    bool(functools.reduce(functools.partial(apply, "or_"), (apply("eq", number, each) for each in alike), False))
    return example


def _call_comparing(vm: ObjectSpace, method: Any, container: Any, args: Any, kwargs: Any) -> Any:
    """The methods that look inside the elements."""
    owner, name = method.__objclass__, method.__name__
    if owner is list and name == "sort":
        return vm.call_polyfill(polyfills.sort, container, **kwargs)
    contents = from_parts(tuple, parts_of(container)) if owner is tuple else as_same_kind(vm, container)
    if name in _SEARCHES and len(args) == 1 and owner not in MAPPINGS:
        if name != "remove" and is_plain(vm, (contents, args)):
            return natively(getattr(by_value(vm, contents), name), *by_value(vm, args))
        return vm.call_polyfill(_SEARCHES[name], container if name == "remove" else contents, *args)
    if name in ("__eq__", "__ne__") and not isinstance(args[0], (dict, *FROZEN_DICTS) if owner in MAPPINGS else owner):
        return NotImplemented
    if name in ("__eq__", "__ne__") and owner in (list, tuple) and not is_plain(vm, (contents, args)):
        equal = vm.call_polyfill(polyfills.equal_sequences, contents, args[0])
        return equal if name == "__eq__" else operator.not_(equal)
    if name in _BY_VALUE:
        return natively(getattr(by_value(vm, contents), name), *by_value(vm, args))
    raise Unsupported(f"`{name_of(method)}` is native code whose effects are unknown")


def _call_defaultdict(vm: ObjectSpace, name: str, mapping: Any, args: Any, kwargs: Any) -> Any:
    if name == "__missing__":
        return vm.call_polyfill(polyfills.missing_default, mapping, *args)
    if name != "__init__" or vm.heap.tracked(mapping):
        raise Unsupported(f"`defaultdict.{name}` is native code whose effects are unknown")
    vm.heap.write_field(mapping, vars(collections.defaultdict)["default_factory"], args[0] if args else None)
    return call_method(vm, dict.__init__, mapping, *args[1:], **kwargs)
