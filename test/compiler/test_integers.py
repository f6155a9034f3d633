"""The bounded integer algebra and strided views, against plain ints and NumPy's strides."""

import itertools
import operator
import random

import numpy as np
import pytest

from lazygraph.ir import integers
from lazygraph.ir.integers import Ranged, Variable
from lazygraph.ir.view import View, unravel

A, B, C = Variable("a", 0, 7), Variable("b", -3, 4), Variable("c", 1, 3)
POINTS = [
    dict(zip((A, B, C), point))
    for point in itertools.product(*(range(v.least, v.greatest + 1) for v in (A, B, C)))
]


def expression(choose, depth):
    """A random expression, and what plain ints give at each point."""
    if depth == 0:
        if choose.random() < 0.25:
            return (number := choose.randint(-9, 20)), np.full(len(POINTS), number)
        variable = choose.choice([A, B, C])
        return variable.expr, np.array([point[variable] for point in POINTS])
    left, lefts = expression(choose, depth - 1)
    right, rights = expression(choose, choose.randrange(depth))
    kind = choose.choice(["scaled", "scaled", "divided", "divided", "other"])
    factor = choose.choice([1, 2, 3, 4, 6, 8, 16])
    if kind == "scaled":
        factor *= choose.choice([1, 1, -1])
        return left * factor + right, lefts * factor + rights
    if kind == "divided":
        op = choose.choice([operator.floordiv, operator.mod])
        if integers.least(right) < 1:
            right = rights = factor
        return op(left, right), op(lefts, rights)
    ours, theirs = choose.choice(
        [
            (operator.mul, np.multiply),
            (integers.minimum, np.minimum),
            (integers.maximum, np.maximum),
        ]
    )
    return ours(left, right), theirs(lefts, rights)


def values(value):
    return np.array([integers.evaluate(value, point) for point in POINTS])


@pytest.mark.parametrize("seed", range(4))
def test_simplifying_keeps_values_and_all_that_is_claimed_holds(seed):
    choose = random.Random(seed)
    for _ in range(400):
        value, expected = expression(choose, choose.randint(1, 4))
        assert (values(value) == expected).all(), value
        assert integers.least(value) <= expected.min(), value
        assert integers.greatest(value) >= expected.max(), value
        assert not integers.is_nonnegative(value - int(expected.min()) - 1), value
        factor = integers.divisor(value)
        assert not (expected % factor if factor else expected).any(), value
        if (step := integers.stride(value, A)) is not None:
            assert (np.diff(expected.reshape(8, -1), axis=0) == step).all(), value
        swapped = integers.substitute(value, {A: 7 - A.expr, C: 2}.get)
        assert (values(swapped).reshape(8, 8, 3) == expected.reshape(8, 8, 3)[::-1, :, 1:2]).all()


def test_digits_come_apart():
    address = A.expr * 12 + (B.expr + 3) + 4
    assert (address // 12, address % 12) == (A.expr, B.expr + 7)
    assert address // 24 == A.expr // 2


def test_proofs_follow_symbolic_ends():
    size = Variable("n", 0, 100).expr
    position = Ranged(0, size).expr
    assert integers.is_nonnegative(size - 1 - position)
    assert not integers.is_nonnegative(size - 2 - position)
    assert integers.is_nonnegative(size - 1 - Ranged(0, size * 4).expr // 4)
    assert not integers.is_nonnegative(size - 1 - Ranged(0, size * 4 + 1).expr // 4)
    assert integers.is_nonnegative(size - integers.minimum(size, A.expr))


def test_a_divisor_that_turns_out_zero_gives_zero():
    size = Variable("n", 0, 5)
    for value in (A.expr // size.expr, A.expr % size.expr):
        assert integers.substitute(value, {size: 0}.get) == 0
        assert integers.substitute(value, {size: 0, A: 3}.get) == 0
        assert integers.evaluate(value, {size: 0, A: 3}) == 0


def test_reshape_is_a_view_just_where_numpys_is():
    choose = random.Random(0)
    for _ in range(1500):
        base = np.arange(4 * 6 * 4).reshape(4, 6, 4)
        cuts = [slice(None), slice(None), slice(2), slice(None, None, 2), slice(None, None, -1)]
        array = base[tuple(choose.choice([*cuts, slice(1, 2)]) for _ in range(3))]
        array = array.transpose(choose.choice([(0, 1, 2), (0, 1, 2), (1, 0, 2), (2, 0, 1)]))
        view = View.strided(array.shape, [step // 8 for step in array.strides], int(array.flat[0]))
        shape, rest = [], array.size
        for _ in range(choose.randrange(4)):
            shape.append(choose.choice([n for n in range(1, rest + 1) if rest % n == 0]))
            rest //= shape[-1]
        expected = array.reshape(*shape, rest)
        reshaped = view.reshape(expected.shape)
        assert (reshaped is not None) == np.shares_memory(expected, base)
        at = choose.randrange(array.size)
        assert view.locate(at) == array.flat[at]
        if reshaped is not None:
            assert reshaped.address(unravel(at, reshaped.shape)) == array.flat[at]
