import itertools
import math

from hypothesis import given
from hypothesis import strategies as st

from torchwick.ir.index import ZERO, Var, combine, locate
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
