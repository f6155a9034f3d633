"""Rows that a CPU takes in pieces or streams past its caches, against NumPy."""

import numpy as np
import pytest
from oracle import assert_same, open_device, small_integers

import lazygraph as lg
from lazygraph import lang

ROWS, COLUMNS = 250, 301


def stores(x):
    (kernel,) = lg.plan(x).kernels
    return kernel.program.count("store p0,")


@pytest.mark.parametrize(
    ("pieces", "function"),
    [
        (2, lambda xp, x: xp.roll(x, 7, 1) * x),
        (3, lambda xp, x: xp.concat([x[:, :1], -x, x[:, 5:99]], axis=1)[:, ::-1] + 1),
        (3, lambda xp, x: xp.concat([xp.concat([x, x + 2], axis=1), x[::-1]], axis=1)[:, 9:] * 2),
        (2, lambda xp, x: xp.concat([x[:, xp.arange(40) % 3], x], axis=1)),
        (1, lambda xp, x: xp.concat([xp.roll(x, 1, 1), x, xp.roll(x, 2, 1)], axis=1)),
    ],
)
def test_the_parts_of_a_concatenated_row_have_a_loop_each(pieces, function):
    x = small_integers(0, (ROWS, COLUMNS))
    got = function(lg, lg.asarray(x, device="cpu"))
    assert stores(got) == pieces
    assert_same(got, function(np, x))


def test_a_write_in_pieces_mends_what_a_bad_index_spoilt():
    x = lg.asarray(small_integers(0, (ROWS, COLUMNS)), device="cpu")
    spoilt = lg.concat([x[:, lg.asarray([COLUMNS], device="cpu")], x[:, 1:]], axis=1)
    with pytest.raises(IndexError):
        spoilt.realize()
    spoilt[...] = lg.roll(x, 1, 1)
    assert stores(spoilt) == 2
    assert_same(spoilt, np.roll(x.numpy(), 1, 1))


def test_a_kernel_reads_a_few_elements_of_a_row_with_a_part_that_no_piece_has():
    @lg.kernel
    def corner(out, x):
        at = lang.span(len(out))
        out[at] = x[1, at]

    x = lg.asarray(small_integers(0, (ROWS, COLUMNS)), device="cpu")
    inner = lg.concat([x[:, :2] * 5, x], axis=1)
    corner(out := lg.empty(4, device="cpu"), lg.concat([inner, x], axis=1)[:, 2:] + 1)
    assert_same(out, x.numpy()[1, :4] + 1)


@pytest.mark.parametrize("where", ["cpu", "avx2"])
@pytest.mark.parametrize("shape", [(3, 77), (1600, 2000), (1600, 2001)])
def test_ragged_rows_forwards_and_backwards(where, shape):
    x = small_integers(0, shape)
    y = lg.asarray(x, device=open_device(where))
    assert_same(y[:, ::-1] - y, x[:, ::-1] - x)
    expected = np.zeros((shape[0], shape[1] + 16), np.float32)
    out = lg.asarray(expected, device=y.device)
    out[:, -17::-1], expected[:, -17::-1] = y, x
    assert_same(out, expected)
