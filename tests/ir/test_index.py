import itertools
import math
import operator

from hypothesis import given
from hypothesis import strategies as st

from torchwick.ir.index import ZERO, Var, combine, locate
from torchwick.ir.symbolic import Scope, substituted
from torchwick.ir.types import dense_strides

VARIABLES = (Var("a", 5), Var("b", 4), Var("c", 3))

formulas = st.recursive(
    st.integers(0, len(VARIABLES) - 1).map(lambda n: lambda values: values[n]),
    lambda inner: st.one_of(
        st.builds(lambda f, g: lambda values: f(values) + g(values), inner, inner),
        st.builds(lambda f, n: lambda values: f(values) + n, inner, st.integers(-9, 9)),
        st.builds(lambda f, n: lambda values: f(values) * n, inner, st.integers(-4, 12)),
        st.builds(lambda f, n: lambda values: f(values) // n, inner, st.integers(1, 12)),
        st.builds(lambda f, n: lambda values: f(values) % n, inner, st.integers(1, 12)),
    ),
    max_leaves=8,
)


@given(formulas)
def test_simplified_indices_agree_with_python_and_stay_in_bounds(formula):
    index = formula([var.index for var in VARIABLES])
    for values in itertools.product(*(range(var.extent) for var in VARIABLES)):
        number = index.substitute({var: ZERO + value for var, value in zip(VARIABLES, values)})
        assert not number.terms
        assert index.low <= number.constant == formula(values) <= index.high


@given(st.lists(st.integers(2, 7), min_size=1, max_size=4))
def test_splitting_and_joining_cancel(shape):
    flat, strides = Var("i", math.prod(shape)).index, dense_strides(shape)
    assert combine(locate(flat, shape, strides), strides) is flat
    point = tuple(Var(f"i{dim}", size).index for dim, size in enumerate(shape))
    assert locate(combine(point, strides), shape, strides) == point


def _symbolic_sizes():
    """Two symbols, and a list that any guard on them lands in."""
    guards = []
    scope = Scope(guards.append)
    return scope.symbol(3, low=2), scope.symbol(5, low=2), guards


def _evaluated(index, values):
    def of_atom(atom):
        if isinstance(atom, Var):
            return values[atom]
        return _evaluated(atom.dividend, values) // substituted(atom.divisor, values)

    terms = (of_atom(atom) * substituted(factor, values) for atom, factor in index.terms)
    return substituted(index.constant, values) + sum(terms)


steps = st.tuples(st.sampled_from(["add", "sub", "mul", "floordiv", "mod"]), st.integers(0, 7), st.booleans())


@given(st.lists(steps, max_size=5), st.integers(2, 5), st.integers(2, 5))
def test_symbolic_indices_hold_for_every_size_and_leave_no_guard(program, first, second):
    def run(n, m, i, j):
        result, sizes = i * m + j, [2, 3, n, m, n * m, m + 1, 2 * m + 2, n * m + n]
        for name, size, adds in program:
            result = getattr(operator, name)(result, sizes[size]) + (j if adds else 0)
        return result

    n, m, guards = _symbolic_sizes()
    rows, columns = Var("i", n), Var("j", m)
    index, sizes = run(n, m, rows.index, columns.index), {n: first, m: second}
    low, high = substituted(index.low, sizes), substituted(index.high, sizes)
    for i, j in itertools.product(range(first), range(second)):
        assert low <= _evaluated(index, sizes | {rows: i, columns: j}) == run(first, second, i, j) <= high
    assert not guards


def test_splitting_and_joining_symbolic_sizes_cancel():
    n, m, guards = _symbolic_sizes()
    shape = (n, 3, m + 1, 4)
    flat, strides = Var("i", math.prod(shape)).index, dense_strides(shape)
    assert combine(locate(flat, shape, strides), strides) is flat
    point = tuple(Var(f"i{dim}", size).index for dim, size in enumerate(shape))
    assert locate(combine(point, strides), shape, strides) == point
    assert not guards
