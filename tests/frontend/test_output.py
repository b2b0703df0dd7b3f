"""Printing, logging and warnings happen after the graph, but as if they had happened on their own line."""

import contextlib
import contextvars
import functools
import io
import logging
import sys
import traceback
import warnings

import pytest
import torch
from oracle import assert_compiled, assert_same, cases, check_scenario, outcome, scenario

import torchwick

X = torch.arange(3.0)


def check_with_breaks(observe):
    wrapped = []
    got = observe(lambda function: wrapped.append(torchwick.compile(function)) or wrapped[-1])
    assert_same(got, observe(lambda function: function))
    assert_compiled(*wrapped)


class Keeping(logging.Handler):
    def __init__(self):
        super().__init__()
        self.records = []

    def emit(self, record):
        self.records.append(record)


def keeping_logger():
    logger, handler = logging.Logger("kept"), Keeping()
    logger.addHandler(handler)
    return logger, handler.records


class Parts:
    def __init__(self):
        self.parts = []

    def write(self, text):
        self.parts.append(text)


# Printing


@cases("redirect", {"stdout": contextlib.redirect_stdout, "stderr": contextlib.redirect_stderr})
def test_a_redirect_inside_the_call(redirect):
    def observe(wrap):
        inner, outer = io.StringIO(), io.StringIO()

        @wrap
        def run(x):
            print("before")
            with redirect(inner):
                print("out", x + 1)
                print("err", file=sys.stderr)
            print("after")

        with contextlib.redirect_stdout(outer), contextlib.redirect_stderr(outer):
            run(X), run(-X)
        return inner.getvalue(), outer.getvalue()

    check_scenario(observe, compiles=1)


@cases("sink", {"native": io.StringIO, "python": Parts})
def test_a_redirect_to_a_new_sink_that_is_read_at_once(sink):
    def run(x):
        with contextlib.redirect_stdout(sink()) as made:
            print("hidden", x.sum())
            seen = made.getvalue() if sink is io.StringIO else "".join(made.parts)
        return x + 1, seen

    check_with_breaks(lambda wrap: wrap(run)(X))


def test_the_program_reads_what_it_printed():
    def observe(wrap):
        sink = Parts()
        run = wrap(lambda x: (len(sink.parts), print("a", file=sink), x + len(sink.parts)))
        return run(X), run(X)

    check_with_breaks(observe)


@scenario(compiles=1)
def test_arguments_are_shown_as_they_were(wrap):
    logger, stream = logging.Logger("shown"), io.StringIO()
    logger.addHandler(logging.StreamHandler(stream))

    @wrap
    def run(x):
        items = [x + 1]
        print(items, file=stream)
        logger.warning("%s %s", items, x)
        items[0].mul_(2)
        items.append(x.add_(1))

    run(X.clone())
    return stream.getvalue()


def test_a_print_that_fails_stops_the_call():
    x = X.clone()
    run = torchwick.compile(lambda x: (print(1, sep=2), x.add_(1)))
    assert outcome(run, x) is TypeError and x.equal(X)


# Logging


def places(records):
    return [(record.getMessage(), record.pathname, record.funcName, record.lineno) for record in records]


@pytest.mark.parametrize("level", [1, 2, 3])
def test_a_record_names_its_caller(level):
    def observe(wrap):
        logger, records = keeping_logger()

        def helper():
            logger.warning("warning", stacklevel=level)
            logger.log(logging.INFO, "log", stacklevel=level)
            logger.fatal("fatal", stacklevel=level)

        run = wrap(lambda x: (helper(), x + 1))
        run(X), run(X)
        return places(records)

    check_scenario(observe, compiles=1)


@scenario(compiles=1)
def test_a_logged_stack_ends_at_the_line_that_logged(wrap):
    logger, records = keeping_logger()

    def helper():
        logger.warning("here", stack_info=True)

    wrap(lambda x: (helper(), x + 1))(X)
    return records[0].stack_info.splitlines()[-4:]


LOGGINGS = {
    "exception": lambda logger, error: logger.exception("failed"),
    "true": lambda logger, error: logger.info("failed", exc_info=True),
    "instance": lambda logger, error: logger.info("failed", exc_info=error),
    "tuple": lambda logger, error: logger.info("failed", exc_info=sys.exc_info()),
}


@cases("log", LOGGINGS)
def test_a_record_has_the_exception_and_its_traceback(log):
    def observe(wrap):
        logger, records = keeping_logger()

        def fail():
            try:
                raise ValueError("bad batch")
            finally:
                logger.debug("cleaning up")

        @wrap
        def run(x):
            try:
                fail()
            except ValueError as error:
                log(logger, error)
            return x + 1

        run(X), run(X)
        kind, error, passed = records[-1].exc_info
        return places(records), kind, error.args, [tuple(entry) for entry in traceback.extract_tb(passed)]

    check_scenario(observe, compiles=1)


@scenario(compiles=1)
def test_a_record_has_the_callers_exception(wrap):
    logger, records = keeping_logger()
    run = wrap(lambda x: (logger.exception("failed"), x + 1))
    run(X)
    try:
        raise KeyError
    except KeyError:
        run(X)
    return [record.exc_info[0] for record in records]


@scenario(compiles=1)
def test_a_filter_sees_the_context_variables(wrap):
    logger, stage, seen = logging.Logger("tagged"), contextvars.ContextVar("stage", default="none"), []
    logger.addFilter(lambda record: seen.append(stage.get()))

    @wrap
    def run(x):
        token = stage.set("inner")
        logger.info("inside")
        stage.reset(token)
        logger.info("outside")
        return x + 1

    return run(X), seen


def test_levels_and_handlers_that_change_inside_the_call():
    def observe(wrap):
        (logger, records), extra = keeping_logger(), Keeping()

        @wrap
        def run(x):
            logger.disabled = True
            logger.error("disabled")
            logger.disabled = False
            logger.handlers[0].setLevel(logging.ERROR)
            logger.info("too low")
            logger.handlers[0].setLevel(logging.INFO)
            logger.addHandler(extra)
            logger.info("both")
            logger.removeHandler(extra)
            logger.info("one")
            return x + len(records)

        return run(X), run(X), places(records), places(extra.records)

    check_with_breaks(observe)


# Warnings


def shown(caught):
    return [(str(each.message), each.category, each.filename, each.lineno) for each in caught]


@pytest.mark.parametrize("action", ["always", "default", "module", "ignore"])
@pytest.mark.parametrize("level", [1, 2, 3])
def test_a_warning_has_its_line_and_its_registry(level, action):
    def observe(wrap):
        def helper(x):
            warnings.warn("plain", stacklevel=level)
            warnings.warn(FutureWarning("instance"), stacklevel=level)
            warnings.warn(f"sum {x.sum()}", DeprecationWarning, level)

        run = wrap(lambda x: helper(x))
        with warnings.catch_warnings(record=True, action=action) as caught:
            run(X), run(X)
            run(-X)
        return shown(caught)

    check_scenario(observe, compiles=1)


FILTERS = {
    "category": {"category": UserWarning},
    "message": {"message": "do n"},
    "module": {"module": __name__},
    "other category": {"category": FutureWarning},
    "other message": {"message": "never"},
    "other module": {"module": "elsewhere"},
}


@cases("selection", FILTERS)
def test_a_warning_as_an_error_stops_the_call(selection):
    def observe(wrap):
        x, seen = torch.zeros(2), []

        @wrap
        def run(x):
            x.add_(1)
            try:
                warnings.warn("do not", stacklevel=1)
                x.mul_(2)
            finally:
                seen.append(x + 0)

        with warnings.catch_warnings(action="ignore"):
            run(x)
            warnings.filterwarnings("error", **selection)
            return outcome(run, x), x, seen

    check_scenario(observe)


@pytest.mark.parametrize("action", ["always", "ignore", "error"])
def test_catch_warnings_inside_the_call(action):
    def run(x):
        with warnings.catch_warnings(record=True, action=action) as caught:
            raised = outcome(functools.partial(warnings.warn, "inner"))
            x = x + len(caught)
        return x, raised, shown(caught)

    check_with_breaks(lambda wrap: list(map(wrap(run), (X, X))))
