"""Writes to older objects happen once per call, in order, with real tensors."""

import contextlib
import io
import logging
import warnings

import torch
from oracle import scenario

X = torch.arange(3.0)
LAST = None


@scenario(compiles=1)
def test_attributes_items_globals_and_cells(wrap):
    class Box:
        __slots__ = ("__dict__", "slot")

    box, table, cell = Box(), {"old": 0}, None

    @wrap
    def run(x):
        global LAST
        nonlocal cell
        LAST = box.slot = table["new"] = x + 1
        cell = box.plain = [LAST, x]
        table["temporary"] = 0
        del table["temporary"]

    seen = []
    for x in (X, -X):
        run(x)
        seen.append((LAST, cell, dict(table), box.slot is LAST, box.plain is cell, cell[1] is x))
    return seen


@scenario()
def test_list_methods(wrap):
    items = [X, 1]

    @wrap
    def run():
        items.append(items[0] * 2)
        items.reverse()
        items[1:2] = [7, 8]
        return items.pop()

    return run(), run(), items


@scenario(compiles=1)
def test_new_objects_keep_identity_and_cycles_and_are_new_each_time(wrap):
    made = []

    class Link:
        def __init__(self, value):
            made.append("init")
            self.value, self.next = value, self

    @wrap
    def run(x):
        link = Link(x + 1)
        return link, [link]

    (first, listed), (second, _) = run(X), run(-X)
    return first.value, second.value, first.next is first, listed[0] is first, first is second, made


@scenario(compiles=1)
def test_a_returned_closure_holds_real_tensors(wrap):
    @wrap
    def run(x):
        doubled = x * 2
        return lambda y: doubled + y

    return run(X)(1), run(-X)(2)


@scenario(compiles=1)
def test_printing_logging_and_warnings(wrap):
    logger, stream = logging.Logger("effects"), io.StringIO()
    logger.addHandler(logging.StreamHandler(stream))

    @wrap
    def run(x):
        print("shape", x.shape)
        logger.warning("size %d", x.numel())
        warnings.warn("careful", stacklevel=1)
        print("done")
        return x + 1

    with contextlib.redirect_stdout(stream), warnings.catch_warnings(record=True, action="always") as caught:
        results = run(X), run(X)
    return results, stream.getvalue(), [(str(warning.message), warning.lineno) for warning in caught]
