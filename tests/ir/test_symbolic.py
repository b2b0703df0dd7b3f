import itertools

from hypothesis import given
from hypothesis import strategies as st

from torchwick.ir.symbolic import FUNCTIONS, Scope, apply, example_of

formulas = st.recursive(
    st.one_of(
        st.integers(0, 1).map(lambda n: lambda sizes: sizes[n]), st.integers(-3, 6).map(lambda n: lambda sizes: n)
    ),
    lambda inner: st.one_of(
        st.builds(
            lambda op, f, g: lambda sizes: apply(op, f(sizes), g(sizes)),
            st.sampled_from(["add", "sub", "mul", "min", "max"]),
            inner,
            inner,
        ),
        st.builds(
            lambda op, f, g: lambda sizes: apply(op, f(sizes), apply("max", g(sizes), 1)),
            st.sampled_from(["floordiv", "mod"]),
            inner,
            inner,
        ),
    ),
    max_leaves=7,
)


def evaluate(number, sizes):
    return eval(repr(number), FUNCTIONS | {"s0": sizes[0], "s1": sizes[1]})


@given(formulas, formulas)
def test_expressions_and_their_guards_hold_at_other_sizes(first, second):
    guards = []
    scope = Scope(guards.append)
    symbols = scope.symbol(5, low=2), scope.symbol(3, low=2)
    left, right = first(symbols), second(symbols)
    assert not guards and example_of(left) == first((5, 3))
    verdicts = left < right, left == right
    for sizes in itertools.product((2, 3, 4, 7, 12), repeat=2):
        assert evaluate(left, sizes) == first(sizes)
        if all(evaluate(guard, sizes) for guard in guards):
            assert verdicts == (first(sizes) < second(sizes), first(sizes) == second(sizes))


def test_common_shape_arithmetic_needs_no_guard():
    guards = []
    scope = Scope(guards.append)
    rows, columns = scope.symbol(5, low=2), scope.symbol(3, low=2)
    assert rows * columns * 12 // (4 * columns) == 3 * rows
    assert (2 * rows + 3) // 2 == rows + 1
    assert rows * columns > columns != 1
    assert rows * columns % rows == 0
    assert not guards
