"""Fetch what a lone thread's product will read next, a little at each step of the present one.

A product that reads memory only in bursts, between long runs of arithmetic, would wait for each.
"""

from __future__ import annotations

from ...ir import integers
from ...ir.integers import Int, ceil_div
from ...lang.axes import at_start, axes_of, in_memory_order, volume
from ...lang.instructions import Dot, Load, Value
from ..passes.prefetch import LINE, foreseeable
from ..passes.products import Stage, plain_load
from .points import Point
from .sweeper import Sweeper

_MOST_BYTES = 128 << 10  # of a tile; a larger one would push the present one out of the cache


class Ahead:
    def __init__(self, sweeper: Sweeper, dot: Dot, blocks: Int) -> None:
        """`blocks` of rows share each run of columns. A packed weight is fetched with no help."""
        self.sweeper, self.dot, self.blocks = sweeper, dot, integers.greatest(blocks)
        loops = sweeper.layouts.sweeps[dot].loops
        self.later = sweeper.next_task
        if loops:
            self.later = {loops[-1].counter: loops[-1].counter.expr + 1}
        self.left: Load | None = None
        self.right: Load | None = None
        if not isinstance(dot.right, Stage):
            return
        left = None if dot.left in sweeper.homes else _matrix(dot.left)
        right = _matrix(dot.right)
        if left and integers.stride(left.address, dot.depth) == 1:
            self.left = left
        if right and volume(right.axes) * right.dtype.itemsize <= _MOST_BYTES:
            moves = not self.later.keys().isdisjoint(integers.leaves(at_start(right.address)))
            self.right = right if moves else None

    def at_step(self, column: Point, block: Int, height: int, step: Int) -> None:
        """Ask for the next block's rows, and the next trip's or task's right operand."""
        columns, depth = self.dot.axes[1], self.dot.depth.extent
        if self.left:
            self._fetch(self.left, Point(), (block + 1) * height, step * height, height)
        if self.right:
            runs = ceil_div(columns.extent, column.width)
            share = ceil_div(volume(self.right.axes), runs * self.blocks * depth)
            done = (column.at[columns].offset // column.width * self.blocks + block) * depth + step
            self._fetch(self.right, Point(trips=self.later), 0, done * share, share)

    def _fetch(self, load: Load, point: Point, row: Int, start: Int, count: int) -> None:
        """So many elements of a matrix, counting in memory's order from the start of a row."""
        rows, columns = in_memory_order(axes_of(load.address), load.address)
        for offset in range(0, min(count, 2 * LINE), LINE // load.dtype.itemsize):
            down, across = (start + offset) // columns.extent, (start + offset) % columns.extent
            there = point.moved(rows, row + down).moved(columns, across)
            self.sweeper.prefetch(load, there, is_soon=False)


def _matrix(value: Value) -> Load | None:
    """The matrix in memory that an operand is copied from, if its rows or columns are runs."""
    while isinstance(value, Stage):
        value = value.operand
    load = plain_load(value)
    if load is None or not foreseeable([load]) or len(axes := axes_of(load.address)) != 2:
        return None
    is_linear = all(integers.stride(load.address, axis) is not None for axis in axes)
    return load if is_linear and 1 in (integers.stride(load.address, a) for a in axes) else None
