"""What is new in Python 3.15. Its syntax is in strings, so that older versions can read this file."""

import importlib
import math
import sys
import uuid

import pytest
import torch
from oracle import assert_same

import torchwick

pytestmark = pytest.mark.skipif(sys.version_info < (3, 15), reason="needs Python 3.15")


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Writes modules into a new package, which `PACKAGE` names in their source, and imports its `main`."""
    monkeypatch.syspath_prepend(tmp_path)

    def make(**sources):
        name = f"package_{uuid.uuid4().hex}"
        (tmp_path / name).mkdir()
        for module, source in {"__init__": "", **sources}.items():
            (tmp_path / name / f"{module}.py").write_text(source.replace("PACKAGE", name))
        importlib.invalidate_caches()
        return importlib.import_module(f"{name}.main")

    return make


def assert_one_graph(function, reference, *args):
    run = torchwick.compile(function, fullgraph=True)
    for _ in range(2):
        assert_same(run(*args), reference(*args))
    stats = torchwick.stats(run)
    assert (stats.compiles, stats.breaks, stats.eager_calls) == (1, 0, 0)


LAZY_IMPORTS = {
    "name": "lazy from PACKAGE.helper import scale\ndef f(x): return scale(x)",
    "module": "lazy import PACKAGE.helper as h\ndef f(x): return h.scale(x)",
    "dotted": "lazy import PACKAGE.helper\ndef f(x): return PACKAGE.helper.scale(x)",
    "siblings": "lazy import PACKAGE.helper\nlazy import PACKAGE.relay\ndef f(x): return PACKAGE.helper.scale(x)",
    "attribute": "from PACKAGE import relay\ndef f(x): return relay.scale(x)",
    "imported inside": "def f(x):\n from PACKAGE.relay import scale\n return scale(x)",
    "listed": "__lazy_modules__ = ['PACKAGE.helper']\nfrom PACKAGE.helper import scale\ndef f(x): return scale(x)",
}


@pytest.mark.parametrize("name", LAZY_IMPORTS)
def test_lazy_import_is_resolved_by_the_capture(name, package):
    main = package(
        main=LAZY_IMPORTS[name], helper="def scale(x): return x * 3", relay="lazy from PACKAGE.helper import scale"
    )
    assert f"{main.__package__}.helper" not in sys.modules
    assert_one_graph(main.f, main.f, torch.randn(3))


def test_lazy_import_that_is_not_reached_stays_lazy(package):
    main = package(main="lazy from PACKAGE.helper import scale\ndef f(x, a): return scale(x) if a else -x", helper="")
    assert_one_graph(main.f, main.f, torch.randn(3), False)
    assert f"{main.__package__}.helper" not in sys.modules


def test_lazy_import_that_fails_raises_where_it_is_used(package):
    source = "lazy import absent_module\ndef f(x):\n try: return absent_module.f(x)\n except ImportError: return x + 1"
    main, x = package(main=source), torch.randn(3)
    run = torchwick.compile(main.f)
    assert_same(run(x), main.f(x))
    assert torchwick.stats(run).breaks == 1


BODIES = {
    "unpacking in a list": "return torch.cat([*pair for pair in [(x, -x), (x * 2,)]])",
    "unpacking in a generator": "return sum(*pair for pair in [(x, -x), (x * 2,)])",
    "unpacking in a dict": "return {**part for part in [{'a': x + 1}, {'b': x * 2}]}",
    "unpacking in a set": "return x * len({*pair for pair in [(1, 2), (2, 3)]})",
    "inlined list and set": "return list(x * n for n in range(3)), set(n % 2 for n in range(5))",
    "integer functions": "return x * math.gcd(12, 18) + math.isqrt(17) + math.comb(4, 2)",
    "sentinel": "return x + 1 if {ABSENT: 1}.get(ABSENT) and FROZEN.get('c', ABSENT) is ABSENT else x",
    "frozendict is read": "return x * FROZEN['a'] + sum(FROZEN.values()) + len(FROZEN) + ('b' in FROZEN)",
    "frozendict is unpacked": "return dict(**FROZEN, c=x + 1), {**FROZEN}",
    "frozendict is made": "made = frozendict({'a': x + 1}, b=[x * 2]); return dict(made), frozendict(c=1)",
    "frozendict is merged": "return x + 1, FROZEN | {'c': 4}, {'c': 4} | FROZEN, FROZEN.copy(), repr(FROZEN)",
    "frozendict is compared": "return x + (FROZEN == frozendict(a=2, b=3)) + 2 * ({'a': 2, 'b': 3} != FROZEN)",
    "frozendict is matched": "match FROZEN:\n  case {'a': a, **rest}: return x * a, rest",
}


@pytest.mark.parametrize("name", BODIES)
def test_construct(name):
    namespace = {"torch": torch, "math": math}
    exec(f"FROZEN, ABSENT = frozendict(a=2, b=3), sentinel('ABSENT')\ndef f(x):\n {BODIES[name]}", namespace)
    assert_one_graph(namespace["f"], namespace["f"], torch.randn(3))


def test_frozendict_is_guarded():
    frozendict = __builtins__["frozendict"]
    run, x = torchwick.compile(lambda x, options: x * options["scale"], fullgraph=True), torch.randn(3)
    for scale in (2, 3, x):
        assert_same(run(x, frozendict(scale=scale)), x * scale)
