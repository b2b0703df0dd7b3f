"""Code that runs only once, such as a cached function's body, runs when it does in eager. Guards run none of it."""

import collections
import functools
import logging
import sys
import types

import numpy
import pytest
import torch
from oracle import assert_compiled, cases, check_scenario, outcome, scenario

import torchwick
from torchwick.frontend.objects import lru_caches

X = torch.arange(3.0)
CACHES = {"cache": functools.cache, "lru_cache": functools.lru_cache, "typed": functools.lru_cache(2, typed=True)}


def test_this_pythons_caches_can_be_read():
    assert lru_caches.can_be_read()


@cases("cached", CACHES)
def test_a_cold_cache_costs_no_compile_and_counts_as_in_eager(cached):
    def observe(wrap):
        built, state = [], types.SimpleNamespace()

        @cached
        def table(size, *, step=1):
            built.append(size)
            return torch.arange(size) * step

        @wrap
        def run(x):
            state.last = x
            return x + table(3) + table(3, step=2) + table(3)

        return [(run(X), table.cache_info()) for _ in range(3)], built

    check_scenario(observe, compiles=1)


@cases("cached", CACHES)
def test_a_cache_that_is_cleared_after_many_calls(cached):
    def observe(wrap):
        settings = {"name": "neg"}
        choose = cached(lambda: settings["name"])
        run = wrap(lambda x: getattr(x, choose())())
        seen = [run(X) for _ in range(40)]
        settings["name"] = "exp"
        seen.append(run(X))
        choose.cache_clear()
        choose()
        return seen, run(X)

    check_scenario(observe, compiles=2)


@cases("numbers", {"interpreted": torch, "native": numpy})
def test_the_body_sees_earlier_writes(numbers):
    def observe(wrap):
        config = types.SimpleNamespace(base=1.0)
        table = functools.cache(lambda: float((numbers.ones(2) * config.base).sum()))

        @wrap
        def run(x):
            config.base = 5.0
            return x + table()

        return run(X), run(X), table()

    check_scenario(observe)


@scenario()
def test_the_body_sees_earlier_writes_to_tensors(wrap):
    weight = torch.ones(3)
    doubled = functools.cache(lambda: weight * 2)
    run = wrap(lambda x: weight.add_(x) + doubled())
    return run(X), run(X)


@scenario()
def test_earlier_reads_do_not_see_the_body(wrap):
    built = []
    helper = functools.cache(lambda: built.append(1))
    run = wrap(lambda x: (x + len(built), helper(), x * len(built)))
    return run(X), run(X)


@scenario()
def test_the_body_draws_in_its_turn(wrap):
    noise = functools.cache(lambda: torch.rand(3))
    run = wrap(lambda x: torch.rand(3) - noise() * torch.rand(3))
    return run(X), run(X)


@scenario()
def test_a_warning_that_is_logged_once_keeps_its_place(wrap):
    logger, seen = logging.Logger("once"), []
    logger.addFilter(lambda record: seen.append(record.msg))
    once = functools.cache(lambda message: logger.warning(message))
    run = wrap(lambda x: (logger.warning("first"), once("second"), x + 1))
    return run(X), run(X), seen


@cases("sizes", {"alternating": (2, 3, 2, 2, 3, 3), "a hit protects its entry": (2, 3, 2, 4, 2, 3, 2, 4, 4, 3)})
@pytest.mark.parametrize("limit", [0, 1, 2])
def test_only_the_programs_calls_fill_and_evict(limit, sizes):
    def observe(wrap):
        built = []

        @functools.lru_cache(limit)
        def noise(size):
            built.append(size)
            return torch.rand(size)

        run = wrap(lambda x: x + noise(x.shape[0]))
        return [run(torch.zeros(size)) for size in sizes], built

    check_scenario(observe)


def test_a_cache_that_always_misses_stops_costing_compiles():
    built = []
    helper = functools.lru_cache(1)(lambda name: built.append(name) or len(name))
    run = torchwick.compile(lambda x: x * helper("a") + helper("bc"))
    for _ in range(6):
        run(X)
    settled = torchwick.stats(run).compiles
    for _ in range(6):
        torch.testing.assert_close(run(X), X + 2)
    assert built == ["a", "bc"] * 12
    assert_compiled(run, compiles=settled)


@scenario()
def test_the_body_does_not_run_on_a_path_that_is_not_taken(wrap):
    built = []
    helper = functools.cache(lambda: built.append(1) or 2)
    run = wrap(lambda x: x * helper() if x.sum() < 0 else x + 1)
    return [(run(x), len(built)) for x in (X, X, -X, X, -X)]


@scenario()
def test_the_body_does_not_run_after_an_op_that_fails(wrap):
    built = []
    helper = functools.cache(lambda: built.append(1) or 2)
    run = wrap(lambda index: X[index] * helper())
    return [(outcome(run, torch.tensor([index])), len(built)) for index in (7, 1, 7)]


@scenario()
def test_a_body_that_raises_runs_once_for_each_call(wrap):
    tried = []

    @functools.cache
    def helper():
        tried.append(1)
        raise KeyError

    run = wrap(lambda x: (x + 1, outcome(helper)))
    return run(X), run(X), tried


@scenario(compiles=1)
def test_a_cached_method_runs_in_the_programs_modes(wrap):
    class Scaled:
        weight = torch.ones(3, requires_grad=True)

        @functools.cache  # noqa: B019
        def scale(self):
            return self.weight * 2

    owner = Scaled()
    run = wrap(torch.inference_mode()(lambda x: x * owner.scale()))
    return run(X), run(X), owner.scale().is_inference()


def test_a_first_import_sees_earlier_writes(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("import sys\nSCALE = sys.modules['late_settings'].scale\n")
    settings = types.SimpleNamespace(scale=1)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "late_settings", settings)

    @torchwick.compile
    def run(x):
        settings.scale = 5
        import imported_late

        return x * imported_late.SCALE

    try:
        torch.testing.assert_close([run(X), run(X)], [X * 5] * 2)
    finally:
        sys.modules.pop("imported_late", None)
    assert_compiled(run)


@scenario(compiles=1)
def test_a_class_that_subscripts_itself_does_so_once_for_each_call(wrap):
    asked = []

    class Table:
        def __class_getitem__(cls, key):
            asked.append(key)
            return key * 2

    run = wrap(lambda x: x * Table[3])
    return run(X), run(X), asked


def test_guards_do_not_fill_a_defaultdict_through_a_proxy():
    table = collections.defaultdict(float, scale=2.0)
    proxy = types.MappingProxyType(table)
    run = torchwick.compile(lambda x: x * proxy.get("scale", 3.0))
    torch.testing.assert_close(run(X), X * 2)
    table.clear()
    torch.testing.assert_close(run(X), X * 3)
    assert not table
    assert_compiled(run)
