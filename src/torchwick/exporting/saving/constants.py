"""Plain values, and the patterns of arguments and results, to and from JSON."""

from __future__ import annotations

import collections
import keyword
import math
import sys
import types
from typing import Any

import torch

from torchwick.exporting.saving.reading import Malformed, field, names, need, of_type, pick, shown
from torchwick.runtime import patterns
from torchwick.runtime.patterns import Branch, Fixed, Pattern, Slot

_DTYPES = """bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float8_e4m3fn float8_e5m2 float16 bfloat16 float32
    float64 complex64 complex128""".split()  # noqa: SIM905
_FORMATS = ("contiguous_format", "preserve_format", "channels_last", "channels_last_3d")
NAMED: dict[str, dict[str, Any]] = {
    "dtype": {name: getattr(torch, name) for name in _DTYPES},
    "memory_format": {name: getattr(torch, name) for name in _FORMATS},
    "layout": {"strided": torch.strided},
    "device": {"cpu": torch.device("cpu")},
    "float": {"inf": math.inf, "-inf": -math.inf, "nan": math.nan},
}
_BUILTIN = (tuple, list, dict, collections.OrderedDict, types.SimpleNamespace, torch.Size)
_BASES = {"tuple": tuple, "list": list, "mapping": dict, "object": object}


def encoded_atom(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if kind is complex:
        return {"complex": [encoded_atom(value.real), encoded_atom(value.imag)]}
    if kind in (float, torch.dtype, torch.memory_format, torch.layout, torch.device):
        name = str(value).removeprefix("torch.")
        if name in NAMED[kind.__name__]:
            return {kind.__name__: name}
    raise Malformed(f"it holds the {kind.__name__} {shown(value)}, which is no number, string, dtype or CPU device")


def named(kind: str, name: Any) -> Any:
    need(type(name) is str and name in NAMED.get(kind, ()), f"it has the unknown {kind[:40]} {shown(name)}")
    return NAMED[kind][name]


def decoded_atom(data: Any) -> Any:
    if type(data) not in (dict, list):
        need(type(data) is not int or -(2**63) <= data < 2**64, "it has an integer of more than 64 bits")
        return data
    need(type(data) is dict and len(data) == 1, f"it has {shown(data)} where a plain value belongs")
    ((kind, content),) = data.items()
    if kind == "complex":
        real, imaginary = (of_type(float, decoded_atom(part)) for part in of_type(list, content))
        return complex(real, imaginary)
    return named(kind, content)


def encoded_pattern(pattern: Pattern, path: str) -> Any:
    if isinstance(pattern, Slot):
        scalar = pattern.scalar
        number = {"number": scalar.kind.__name__, "least": scalar.least, "most": scalar.most} if scalar else {}
        return {"slot": pattern.number, **number}
    if isinstance(pattern, Fixed):
        try:
            return {"fixed": encoded_atom(pattern.value)}
        except Malformed as problem:
            raise Malformed(f"as `{path}` {problem}") from None
    items = [[encoded_atom(key), encoded_pattern(part, f"{path}[{key!r}]")] for key, part in pattern.items.items()]
    attributes = {name: encoded_pattern(part, f"{path}.{name}") for name, part in pattern.attributes.items()}
    optional = {"items": items, "attributes": attributes, "fields": list(pattern.fields), "ordered": pattern.is_ordered}
    return {"kind": pattern.kind, "class": pattern.name} | {key: part for key, part in optional.items() if part}


def decoded_pattern(data: Any, slots: int, depth: int = 0) -> Pattern:
    if "slot" in of_type(dict, data):
        return Slot(pick(range(slots), data["slot"]), _decoded_scalar(data) if "number" in data else None)
    if "fixed" in data:
        return Fixed(decoded_atom(data["fixed"]))
    need(depth < patterns.DEEPEST, f"an argument or a result nests more than {patterns.DEEPEST} deep")
    branch = Branch(field(data, "kind", str), field(data, "class", str), None, fields=names(data, "fields"))
    branch.is_ordered = field(data, "ordered", bool, False)
    need(branch.kind in _BASES, f"it has a container of the unknown kind {shown(branch.kind)}")
    for key, part in field(data, "items", list, []):
        branch.items[decoded_atom(key)] = decoded_pattern(part, slots, depth + 1)
    for name, part in field(data, "attributes", dict, {}).items():
        need(is_name(name) and not name.startswith("__"), f"an object cannot have the attribute {shown(name)}")
        branch.attributes[name] = decoded_pattern(part, slots, depth + 1)
    keys = range(0 if branch.kind == "object" else len(branch.items))
    need(branch.kind == "mapping" or repr(list(branch.items)) == repr(list(keys)), "a container has the wrong keys")
    branch.cls = _present_class(branch)
    return branch


def _decoded_scalar(data: dict[str, Any]) -> patterns.Scalar:
    bounds = data.get("least"), data.get("most")
    is_valid = data["number"] in ("int", "float") and all(type(end) in (int, float, type(None)) for end in bounds)
    need(is_valid, "an argument is a number of an unknown kind")
    return patterns.Scalar(int if data["number"] == "int" else float, *bounds)


def is_name(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name)


def _present_class(branch: Branch) -> type | None:
    """Only a record that is already imported, and only if making and dropping one runs none of its code."""
    module, _, path = branch.name.partition(":")
    found: Any = sys.modules.get(module)
    for name in path.split("."):
        found = vars(found).get(name) if issubclass(type(found), types.ModuleType | type) else None
    if not issubclass(type(found), type) or not issubclass(found, _BASES[branch.kind]):
        return None
    if branch.kind == "object" and found is not types.SimpleNamespace and found.__new__ is not object.__new__:
        return None
    if found in _BUILTIN:
        return found if found is types.SimpleNamespace or not branch.attributes else None
    if (
        not branch.fields
        or patterns.fields_of(found) != branch.fields
        or any("__del__" in vars(cls) for cls in found.__mro__)
    ):
        return None
    if branch.kind == "tuple" and (branch.attributes or len(branch.items) != len(branch.fields)):
        return None
    members = [vars(cls)[name] for cls in found.__mro__ for name in branch.attributes if name in vars(cls)]
    has_setters = any(hasattr(type(m), "__set__") and type(m) is not types.MemberDescriptorType for m in members)
    return None if has_setters or not branch.attributes.keys() <= set(branch.fields) else found
