"""Where a value that existed before the call comes from, as a small tree.

`net.layers[0]` may be `Item(Item(Field(net, __dict__), "layers"), 0)`. A part that is needed again is wrapped in a
`Variable`, so that it is evaluated once.
"""

from __future__ import annotations

from typing import Any

from torchwick.ir.symbolic import Symbolic


class Source:
    """`code` is a Python expression, which also serves as the identity. `label` is how a person would write it."""

    __slots__ = ("code", "label")
    code: str
    label: str

    def read(self, scope: dict[str, Any]) -> Any:
        """What `code` would give. The scope has the parameters and the variables."""
        return scope[self.code]

    @property
    def is_argument(self) -> bool:
        """Whether it is reached from what the call was given, with no variable on the way."""
        return False


class Parameter(Source):
    """One of the two parameters of the check function."""

    __slots__ = ()

    def __init__(self, name: str, label: str = "") -> None:
        self.code = name
        self.label = label

    @property
    def is_argument(self) -> bool:
        return True


ARGS = Parameter("args")
KWARGS = Parameter("kwargs")


class Constant(Source):
    """The same object in every call."""

    __slots__ = ("value",)

    def __init__(self, value: Any, code: str, label: str = "") -> None:
        self.value = value
        self.code = code
        self.label = label

    def read(self, scope: dict[str, Any]) -> Any:
        return self.value


class Variable(Source):
    __slots__ = ("definition",)

    def __init__(self, name: str, definition: Source) -> None:
        self.definition = definition
        self.code = name
        self.label = definition.label


class Symbol(Variable):
    """A dynamic size or number."""

    __slots__ = ("symbol",)

    def __init__(self, symbol: Symbolic, definition: Source) -> None:
        super().__init__(symbol.text, definition)
        self.symbol = symbol


class Attribute(Source):
    """Of an object whose class is known to have no say in the look-up."""

    __slots__ = ("base", "name")

    def __init__(self, base: Source, name: str, label: str | None = None) -> None:
        self.base = base
        self.name = name
        self.code = f"{base.code}.{name}"
        self.label = f"{base.label}.{name}" if label is None else label

    @property
    def is_argument(self) -> bool:
        return self.base.is_argument

    def read(self, scope: dict[str, Any]) -> Any:
        return getattr(self.base.read(scope), self.name)


class Item(Source):
    __slots__ = ("base", "key")

    def __init__(self, base: Source, key: Constant, label: str) -> None:
        self.base = base
        self.key = key
        self.code = f"{base.code}[{key.code}]"
        self.label = label

    @property
    def is_argument(self) -> bool:
        return self.base.is_argument

    def read(self, scope: dict[str, Any]) -> Any:
        return self.base.read(scope)[self.key.value]


class Field(Source):
    """What a slot or a native descriptor holds. `getter` is the descriptor's `__get__`."""

    __slots__ = ("base", "getter")

    def __init__(self, base: Source, getter: Constant) -> None:
        self.base = base
        self.getter = getter
        self.code = f"{getter.code}({base.code})"
        name = self.descriptor.__name__
        self.label = base.label if name in ("__dict__", "cell_contents") else f"{base.label}.{name}"

    @property
    def descriptor(self) -> Any:
        return self.getter.value.__self__

    def read(self, scope: dict[str, Any]) -> Any:
        return self.getter.value(self.base.read(scope))


class Contents(Source):
    """A tuple of all that a method such as `dict.keys` finds in a container."""

    __slots__ = ("base", "reader")

    def __init__(self, base: Source, reader: Constant, label: str) -> None:
        self.base = base
        self.reader = reader
        self.code = f"tuple({reader.code}({base.code}))"
        self.label = label

    def read(self, scope: dict[str, Any]) -> Any:
        return tuple(self.reader.value(self.base.read(scope)))


class Dimension(Source):
    """One size or stride of a tensor."""

    __slots__ = ("base", "dim", "method")

    def __init__(self, base: Source, method: str, dim: int) -> None:
        self.base = base
        self.method = method
        self.dim = dim
        self.code = f"{base.code}.{method}({dim})"
        self.label = f"{base.label}.{method}({dim})"

    def read(self, scope: dict[str, Any]) -> Any:
        return getattr(self.base.read(scope), self.method)(self.dim)


class Result(Source):
    """Of a function that changes nothing: a reader of its arguments, or a query of some global state."""

    __slots__ = ("arguments", "function", "keywords")

    def __init__(
        self, function: Constant, arguments: tuple[Source, ...], label: str, keywords: Constant | None = None
    ) -> None:
        self.function = function
        self.arguments = arguments
        self.keywords = keywords
        listed = [argument.code for argument in arguments]
        if keywords:
            listed.append(f"**{keywords.code}")
        self.code = f"{function.code}({', '.join(listed)})"
        self.label = label

    def read(self, scope: dict[str, Any]) -> Any:
        keywords = self.keywords.value if self.keywords else {}
        return self.function.value(*[argument.read(scope) for argument in self.arguments], **keywords)


class IsNone(Source):
    __slots__ = ("base",)

    def __init__(self, base: Source) -> None:
        self.base = base
        self.code = f"({base.code} is None)"
        self.label = ""

    def read(self, scope: dict[str, Any]) -> Any:
        return self.base.read(scope) is None
