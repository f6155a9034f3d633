"""A CPU's products of a few rows with a transposed matrix, which it sums in blocks."""

import numpy as np
import pytest
from oracle import assert_same, open_device, small_integers

import lazygraph as lg


@pytest.mark.parametrize(
    ("where", "dtype", "rows"),
    [
        ("cpu", lg.float32, 3),
        ("cpu", lg.float16, 7),
        ("cpu", lg.float64, 2),
        ("avx2", lg.float32, 5),
        ("baseline", lg.float32, 8),
    ],
    ids=str,
)
def test_ragged_edges_ignore_what_lies_beyond(where, dtype, rows):
    limits = (rows, 83, 70)
    for sizes in [limits, (rows - 1, 33, 65), (1, 1, 1), (2, 0, 3), (2, 16, 0)]:
        m, k, n = (lg.variable(v, 0, most).bind(s) for v, most, s in zip("mkn", limits, sizes))
        a, b = (np.full((count, 83), np.nan, dtype) for count in (rows, 70))
        left, right = a[: sizes[0], : sizes[1]], b[: sizes[2], : sizes[1]]
        left[...], right[...] = small_integers(0, left.shape), small_integers(1, right.shape)
        x, y = (lg.asarray(array, device=open_device(where)) for array in (a, b))
        expected = (left.astype(float) @ right.T.astype(float)).astype(dtype)
        assert_same((x[:m, :k] @ y[:n, :k].T).numpy(), expected)
