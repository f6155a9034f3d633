"""What lowering decides, as seen in a kernel's source. Nothing here is built or run."""

import re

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
