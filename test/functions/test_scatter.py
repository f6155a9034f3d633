"""Scatters with repeated indices, against NumPy. The CPU takes rows in turn; OpenCL sorts them."""

import numpy as np
import pytest
from oracle import assert_same

import lazygraph as lg

rng = np.random.default_rng(0)
KEYS = {
    "histogram": ((50,), lambda: (rng.integers(-50, 50, 3000),)),
    "embedding": ((20, 700), lambda: (rng.integers(0, 20, (3, 40)),)),
    "narrow rows": ((9, 2, 3), lambda: (rng.integers(0, 9, 120),)),
    "inner pair": ((3, 6, 7), lambda: (..., rng.integers(0, 6, (12, 1)), rng.integers(0, 7, 10))),
    "few": ((4, 5), lambda: (slice(1, None), np.array([2, 2, -3]))),
}


def case(name):
    shape, make = KEYS[name]
    x, key = rng.normal(size=shape).astype(np.float32), make()
    moved = tuple(lg.asarray(at) if isinstance(at, np.ndarray) else at for at in key)
    return x, key, moved, rng.normal(size=x[key].shape).astype(np.float32)


@pytest.mark.parametrize("name", KEYS)
def test_scatter_add_has_the_very_bits_of_add_at(device, name):
    x, key, moved, values = case(name)
    given = lg.asarray(x)
    result = lg.scatter_add(given, moved, values)
    assert_same(given, x)
    np.add.at(x, key, values)
    assert_same(result, x)


@pytest.mark.parametrize("name", KEYS)
def test_the_last_write_wins(device, name):
    x, key, moved, values = case(name)
    target = lg.asarray(x)
    target[moved], x[key] = values, values
    assert_same(target, x)


def test_scatter_add_takes_any_key():
    x = np.arange(12).reshape(3, 4)
    for key in [1, (..., slice(1, 3)), x % 3 == 0, [2, 0], ([1, 1], [0, 0]), []]:
        expected = x.copy()
        np.add.at(expected, key, 5)
        assert_same(lg.scatter_add(x, key, 5), expected)
    with pytest.raises(TypeError, match="scatter_add: a float32 result cannot be stored"):
        lg.scatter_add(x, 0, 0.5)


def test_a_mask_of_size_zero_fits_any_axis():
    x, mask = np.ones((3, 4), np.float32), np.zeros((3, 0), bool)
    target = lg.asarray(x)
    target[lg.asarray(mask)] = 2
    assert_same(target, x)
    assert_same(target[mask], x[mask])


def test_halves_are_added_in_float32(device):
    counts = lg.scatter_add(lg.zeros(50, lg.bfloat16), lg.zeros(3000, int), 1.0)
    assert counts[:2].tolist() == [3008, 0]  # the bfloat16 nearest to 3000


def test_a_bad_index_that_aliases_a_good_one_raises(device):
    x, key, _, values = case("inner pair")
    rows, columns = np.zeros_like(key[1]), np.full_like(key[2], 0)
    rows[0], columns[5] = 1, 7  # [0, 7] lies where [1, 0] does
    result = lg.scatter_add(x, (..., lg.asarray(rows), lg.asarray(columns)), values)
    with pytest.raises(IndexError):
        result.realize()


def test_scatter_add_with_a_run_time_count(device):
    ids, size = rng.integers(0, 5, (2, 100)), lg.variable("size", 0, 100)
    run = lg.jit(lambda ids, n: lg.scatter_add(lg.zeros(5, int), ids[:, :n], 1))
    for n in (100, 33, 0):
        assert_same(run(lg.asarray(ids), size.bind(n)), np.bincount(ids[:, :n].flat, minlength=5))
