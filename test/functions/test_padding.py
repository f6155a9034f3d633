"""pad, tile and roll, against NumPy."""

import numpy as np
import pytest
from oracle import assert_same, small_integers

import lazygraph as lg

X = np.arange(12, dtype=np.float32).reshape(3, 1, 4)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
def test_pad_even_past_the_size(device, mode):
    widths = [(0, 0), (1, 1), (9, 5)]
    assert_same(lg.pad(X, widths, mode), np.pad(X, widths, mode))


@pytest.mark.parametrize("mode", ["edge", "reflect", "symmetric", "wrap"])
def test_pad_within_the_size(thorough_device, mode):
    for x, widths in [
        (X, [(2, 1), (0, 0), (1, 3)]),
        (small_integers(0, (300, 290)), [(1, 2), (3, 70)]),
    ]:
        assert_same(lg.pad(x, widths, mode), np.pad(x, widths, mode))


def test_pad_broadcasts_its_widths_and_values():
    for widths, values in [(1, -np.inf), ((0, 2), (7, 8)), ([[1], [0], [2]], [[1], [2], [3]])]:
        expected = np.pad(X, widths, constant_values=values)
        assert_same(lg.pad(X, widths, constant_values=values), expected)
    size = lg.variable("size", 0, 4).bind(3)
    assert lg.pad(lg.ones(4)[:size], (1, 4 - size)).tolist() == [0, 1, 1, 1, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((-1,), "negative"), (([1, 2, 3],), "a pair for each of 3 axes"), ((1, "mean"), "mode must")],
)
def test_pad_refuses(arguments, message):
    with pytest.raises(ValueError, match=f"pad: .*{message}"):
        lg.pad(X, *arguments)


def test_tile_and_roll():
    for counts in (2, (2, 1, 3, 2)):
        assert_same(lg.tile(X, counts), np.tile(X, counts))
    for shift, axis in [(5, None), ((1, -6), (0, 2))]:
        assert_same(lg.roll(X, shift, axis), np.roll(X, shift, axis))
    assert_same(lg.roll(X, lg.variable("shift", -9, 9).bind(-3), 2), np.roll(X, -3, 2))
