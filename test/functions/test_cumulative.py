"""Running sums and products, against NumPy."""

import ml_dtypes
import numpy as np
import pytest
from oracle import assert_same, small_integers

import lazygraph as lg


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((700,), 0), ((40, 5), 1), ((2, 9, 70), 1), ((600, 3), 0), ((2, 70001), 1), ((3, 0), 1)],
)
def test_cumulative_sum(device, shape, axis):
    x = small_integers(0, shape)
    assert_same(lg.cumulative_sum(x, axis), np.cumulative_sum(x, axis=axis))


@pytest.mark.parametrize("shape", [(1100, 40), (300, 130)])
def test_cumulative_sum_down_wide_columns(shape):
    x = small_integers(0, shape)
    assert_same(lg.cumulative_sum(x, 0), np.cumulative_sum(x, axis=0))


def test_cumulative_prod_of_a_long_row(device):
    x = np.random.default_rng(0).choice(np.array([-1, 1, 3], np.int8), 40000)
    assert_same(
        lg.cumulative_prod(x, include_initial=True), np.cumulative_prod(x, include_initial=True)
    )


def test_special_values_reach_only_later_positions(device):
    x = np.ones(700, np.float32)
    x[0], x[300], x[600] = -0.0, np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        assert_same(lg.cumsum(x), np.cumsum(x))


def test_types_of_running_totals(device):
    halves = np.ones(700, ml_dtypes.bfloat16)
    assert_same(lg.cumsum(halves), np.arange(1, 701).astype(halves.dtype))
    flags = np.array([[False, True], [True, False]])
    assert_same(lg.cumsum(flags), np.cumsum(flags))
    assert_same(lg.cumsum(flags, 1, bool), np.cumsum(flags, 1, bool))
    with pytest.raises(ValueError, match="needs an axis"):
        lg.cumulative_sum(flags)


def test_cumulative_sum_with_a_run_time_size(device):
    x, size = small_integers(0, 40000), lg.variable("size", 0, 40000)
    run = lg.jit(lambda x, n: lg.cumulative_sum(x[:n]))
    for n in (40000, 16384, 5, 0):
        assert_same(run(lg.asarray(x), size.bind(n)), np.cumsum(x[:n]))


def test_flattening_run_time_sizes():
    x, width = small_integers(0, (4, 5)), lg.variable("width", 1, 5).bind(3)
    assert_same(lg.cumsum(lg.asarray(x)[:, :width]), np.cumsum(x[:, :3]))


def test_diff():
    x = small_integers(0, (4, 6))
    assert_same(lg.diff(x, 2, 0, 1.5, x[:2]), np.diff(x, 2, 0, np.float32(1.5), x[:2]))
    assert_same(lg.diff(x > 0), np.diff(x > 0))
    assert lg.diff(x, 9).shape == (4, 0)
