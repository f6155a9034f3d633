"""Graphs that are deep, wide or full of sharing. Recursion or exponential work would never end."""

import numpy as np
from oracle import assert_same

import lazygraph as lg


def test_a_long_chain(device):
    x = lg.asarray([0.0])
    for _ in range(20_000):
        x = x + 1
    assert x.tolist() == [20_000]


def test_a_wide_stack(device):
    rows = np.arange(16_000).reshape(8000, 2)
    assert_same(lg.stack([lg.asarray(row) for row in rows]), rows)


def test_values_that_are_each_used_twice(device):
    a, b = lg.asarray([1]), lg.asarray([2])
    for _ in range(40):
        a, b = a + b, a - b
    assert (a.item(), b.item()) == (2**20, 2**21)


def test_reshapes_whose_addresses_never_simplify():
    expected, got = np.arange(720), lg.arange(720)
    for shape in [(2, 360), (9, 80), (5, 144), (16, 45)] * 15:
        expected, got = expected.reshape(shape).T, got.reshape(shape).T
    assert_same(got, expected)
