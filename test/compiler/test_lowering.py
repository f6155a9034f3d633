"""What lowering decides, as seen in a kernel's source."""

import re

import numpy as np
import pytest
from oracle import open_device

import lazygraph as lg
from lazygraph import lang


@lg.kernel
def biased_products(out, a, b, bias, is_masked):
    rows, columns = map(lang.span, out.shape)
    total = lang.carry(0.0, rows, columns)
    for t in lang.range(a.shape[0]):
        depth = lang.span(a.shape[2])
        start = total + bias.load(t, rows, columns, mask=rows >= t if is_masked else None)
        total.set(lang.dot(a[t, rows, depth], b[t, columns, depth], start))
    out[rows, columns] = total


def test_a_load_too_large_to_copy_ahead_costs_no_local_memory():
    """A masked load is never considered for copying, so it shows what the rest needs."""
    device = open_device("fragments")

    def local_memory(is_masked):
        out, bias = (lg.empty(shape, device=device) for shape in [(128, 144), (2, 128, 144)])
        a, b = (lg.empty((2, rows, 64), lg.bfloat16, device) for rows in (128, 144))
        biased_products(out, a, b, bias, is_masked)
        return re.search(r"scratch\[(\d+)\]", lg.plan(out).kernels[-1].source)[1]

    assert local_memory(is_masked=False) == local_memory(is_masked=True)


def test_a_tile_under_a_twin_axis_stays_in_registers():
    @lg.kernel
    def renames(out, x):
        i, j = map(lang.span, x.shape)
        k = lang.twin(j)
        out[i, k] = lang.take(x[i, j] + 1, j, k)

    out, x = (lg.empty((12, 44), device=open_device("fragments")) for _ in range(2))
    renames(out, x)
    assert "barrier" not in lg.plan(out).kernels[-1].source


def test_an_operand_with_odd_rows_is_still_copied_ahead():
    def local_memory(depth):
        a = lg.empty((1024, depth), device=open_device("fragments"))
        return re.search(r"scratch\[(\d+)\]", lg.plan(a @ a.T).kernels[-1].source)[1]

    assert local_memory(777) == local_memory(776)


@pytest.mark.parametrize(
    "move",
    [
        lambda x: x.swapaxes(0, 1).reshape(20, -1),
        lambda x: x.T.ravel(),
        lambda x: x.repeat(2, 1).repeat(2, 2),
        lambda x: x.reshape(6, 4, 5, 2, 20).transpose(1, 3, 0, 2, 4).reshape(8, -1),
    ],
)
def test_a_reshape_that_moves_data_gathers_nothing(move):
    x = np.arange(4800, dtype=np.float32).reshape(6, 20, 40)
    moved = move(lg.asarray(x, device="cpu")) + 1
    assert not any("masked.gather" in kernel.source for kernel in lg.plan(moved).kernels)
    np.testing.assert_array_equal(moved.numpy(), move(x) + 1)
