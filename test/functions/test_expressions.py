"""Random chains of views, arithmetic, reductions, products, joins and gathers, at awkward sizes."""

import random

import numpy as np
import pytest
from oracle import assert_same, open_device, small_integers

import lazygraph as lg

SIZES = [1, 2, 3, 5, 8, 17, 33, 65, 130]


def random_step(choose, shape):
    """A function of a namespace and of an array of this shape, which has two dimensions or more."""
    axis, seed, size = choose.randrange(len(shape)), choose.getrandbits(32), choose.choice(SIZES)
    other = small_integers(seed, [choose.choice([1, n]) for n in shape], np.int32)
    matrix = small_integers(seed, (size, shape[-1]), np.int32)
    picks = np.random.default_rng(seed).integers(-shape[axis], shape[axis], size)
    cuts = tuple(slice(choose.randrange(n) // 2, None, choose.choice([1, 1, 2, -1])) for n in shape)
    order = choose.sample(range(len(shape)), len(shape))
    return choose.choice(
        [
            lambda xp, x: x * xp.asarray(other) + xp.flip(x, axis),
            lambda xp, x: xp.where(x > 0, x % 5, xp.asarray(other)),
            lambda xp, x: x[cuts],
            lambda xp, x: x.transpose(order),
            lambda xp, x: x.reshape([shape[at] for at in order]),
            lambda xp, x: x - x.max(axis, keepdims=True),
            lambda xp, x: x.sum(axis, dtype=x.dtype, keepdims=True),
            lambda xp, x: x + x.argmin(axis, keepdims=True).astype(x.dtype),
            lambda xp, x: x @ xp.asarray(matrix).T,
            lambda xp, x: ((x % 9).astype("f") @ xp.asarray(matrix.T, "f")).astype(x.dtype),
            lambda xp, x: xp.concat([x * x, x], axis=axis),
            lambda xp, x: xp.take(x, xp.asarray(picks), axis=axis),
            lambda xp, x: xp.tril(x, 1),
        ]
    )


@pytest.mark.parametrize(
    ("where", "seed"),
    [("cpu", seed) for seed in range(60)]
    + [("baseline", seed) for seed in range(60, 70)]
    + [("opencl", seed) for seed in range(70, 90)],
)
def test_random_chain(where, seed):
    choose = random.Random(seed)
    expected = small_integers(seed, choose.choices(SIZES, k=choose.randint(2, 3)), np.int32)
    with lg.configure(device=open_device(where), poison=True):
        got = lg.asarray(expected)
        for _ in range(6):
            step = random_step(choose, expected.shape)
            got, expected = step(lg, got), step(np, expected)
        assert_same(got, expected)
