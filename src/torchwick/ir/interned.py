"""Hash-consing: equal expressions are one object, so comparing and memoising them costs a pointer."""

from __future__ import annotations

import weakref
from typing import Any

from torchwick.host import interrupts

_live: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()


class Interned(type):
    """Calling a class of this metaclass twice with equal arguments gives the same instance."""

    def __call__(cls, *fields: Any) -> Any:
        key = (cls, *fields)
        instance = _live.get(key)
        if instance is None:
            interrupts.safe_point()  # every stage of the back end comes by here
            made = super().__call__(*fields)
            instance = _live.setdefault(key, made)  # a compile in the background may have been first
        return instance
