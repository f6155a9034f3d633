"""Lower a lone thread's sums of products of a few rows with many, when both lie along the sum.

Taken one at a time, each would load both of its operands and then add up a vector's lanes. A block
of them shares the loads, and has its lanes added up together.
"""

from __future__ import annotations

import math

from ...ir import integers
from ...ir.integers import ceil_div, ceil_power_of_two, log2
from ...lang.instructions import Reduce
from ..emitter import Register
from ..passes.products import FEW_ROWS
from ..passes.spread import Spread
from .homes import Home
from .points import Point
from .reduce import factors_of
from .sweeper import Sweeper

_MOST_COLUMNS = 4  # of a block; each is a stream of its own


def are_inner_products(sweeper: Sweeper, root: Reduce) -> bool:
    if len(root.axes) != 2 or len(root.over) != 1 or root.operand in sweeper.homes:
        return False
    (rows, columns), (depth,), layout = root.axes, root.over, sweeper.layouts.of_sweep[root]
    return (
        [set(factor.axes) for factor in factors_of(root)] == [{rows, depth}, {columns, depth}]
        and list(layout) == [rows, columns, depth]
        and layout[depth].run >= sweeper.target.vector
        and rows.extent <= FEW_ROWS
    )


def lower_inner_products(sweeper: Sweeper, root: Reduce, home: Home) -> None:
    (rows, columns), (depth,), (left, right) = root.axes, root.over, factors_of(root)
    emitter, lanes = sweeper.emitter, sweeper.target.vector * 4 // root.dtype.itemsize
    width = math.gcd(max(lanes // ceil_power_of_two(rows.extent), 1), _MOST_COLUMNS, columns.extent)
    count, zero = sweeper.valid_count(columns, Point()), emitter.constant(0, root.dtype)
    with sweeper.loop(ceil_div(count, width)) as block:
        # Past the end, the last column is taken again.
        taken = [integers.minimum(block * width + n, count - 1) for n in range(width)]
        totals = [emitter.variable(emitter.splat(zero, lanes)) for _ in range(rows.extent * width)]
        with sweeper.sweep({depth: Spread.covering(depth.extent, lanes)}) as point:
            valid = sweeper.validity(root.over, point)
            rights = [sweeper.value(right, point.moved(columns, at, valid=True)) for at in taken]
            for row in range(rows.extent):
                a = sweeper.value(left, point.moved(rows, row))
                for b, total in zip(rights, totals[row * width :]):
                    updated = a.fma(b, so_far := emitter.get(total))
                    emitter.set(total, updated if valid is None else valid.select(updated, so_far))
        sums = _sums_of_lanes([emitter.get(total) for total in totals])
        for row in range(rows.extent):
            place = Point().moved(rows, row).moved(columns, block * width, run=width)
            vector, first = divmod(row * width, lanes)
            part = emitter.part(sums[vector], first, width)
            sweeper.store(sweeper.tile_access(root, place, home), part)


def _sums_of_lanes(vectors: list[Register]) -> list[Register]:
    """Vectors whose lanes are the sums of these, in order. Each round adds neighbouring lanes."""
    emitter, lanes = vectors[0].emitter, vectors[0].width
    evens, odds = (list(range(first, 2 * lanes, 2)) for first in (0, 1))
    for _ in range(log2(lanes)):
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]])
        vectors = [emitter.permute(a, b, evens) + emitter.permute(a, b, odds) for a, b in pairs]
    return vectors
