"""Every way to turn a function into something that repeats it."""

import io

import torchwick


def reloaded(program):
    torchwick.save(program, file := io.BytesIO())
    file.seek(0)
    return torchwick.load(file)


def _export(function, *args, **kwargs):
    return torchwick.export(function, args, kwargs)


def _trace(function, *args, **kwargs):
    return torchwick.trace(function, kwargs or args)


def _outplace(function, *args, **kwargs):
    return torchwick.trace(function, kwargs or args, force_outplace=True)


def _graph(mode):
    return lambda function, *args, **kwargs: torchwick.make_graph(function, mode=mode)(*args, **kwargs)


def _saved(capture):
    return lambda *args, **kwargs: reloaded(capture(*args, **kwargs))


EXPORTS = {"export": _export, "loaded export": _saved(_export)}
TRACES = {"trace": _trace, "loaded trace": _saved(_trace), "outplace": _outplace, "loaded outplace": _saved(_outplace)}
GRAPHS = {mode: _graph(mode) for mode in ("real", "fake", "symbolic")}
PROGRAMS = EXPORTS | TRACES
ENTRIES = PROGRAMS | GRAPHS
