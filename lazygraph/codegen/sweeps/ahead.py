"""Fetch what a lone thread's product will read next, a little at each step of the present one.

A product that reads memory only in bursts, between long runs of arithmetic, would wait for each.
"""

from __future__ import annotations

from dataclasses import replace

from ...ir import integers
from ...ir.integers import Int, ceil_div, round_up
from ...lang.axes import at_start, axes_of, in_memory_order, volume
from ...lang.instructions import ByteDot, Dot, Load, Store, Value
from ..passes.prefetch import DISTANCE, LINE, foreseeable
from ..passes.products import Stage, plain_load
from .points import Point
from .sweeper import Sweeper

_FAR = 4096  # bytes ahead, in a stream that runs on from task to task
_SHORT_ROW = 1024  # bytes; such rows are fetched several ahead, and longer ones further along
_USUAL_BLOCKS = 4  # of rows, or more, among which the fetching of the next panel is shared
_MOST_BYTES = 128 << 10  # of a tile; a larger one would push the present one out of the cache


class Stream:
    """A right operand that is read where it lies, as a packed weight is."""

    def __init__(self, sweeper: Sweeper, dot: Dot, blocks: Int) -> None:
        self.sweeper, self.dot = sweeper, dot
        self.load = plain_load(dot.stream if isinstance(dot, ByteDot) else dot.right)
        self.share = 0  # the bytes from one step of the depth to the next
        if self.load and (isinstance(dot, ByteDot) or dot.right not in sweeper.homes):
            steps = integers.stride(self.load.address, dot.depth) or 0
            self.share = max(steps, 0) * self.load.dtype.itemsize
        self.each = sweeper.pin(self.share // integers.maximum(blocks, 1) + 1)

    def fetch_ahead(self, point: Point, quad: int = 0) -> None:
        """For a single block of rows, which runs just behind its prefetches.

        They must come evenly, so each quad of a group of bytes asks for its own part. In bursts of
        a few dozen, the memory gives a third of its rate.
        """
        emitter, dot, share = self.sweeper.emitter, self.dot, self.share
        if self.load is None or not share:
            return
        access = self.sweeper.global_access(self.load, point)
        if not isinstance(dot, ByteDot):
            emitter.prefetch(access, _FAR if share <= _SHORT_ROW else DISTANCE)
            return
        lines, quads = ceil_div(share, LINE), dot.quads.extent
        ahead = _FAR + dot.period * share  # a period's first step may read from its last bytes
        for line in range(lines * quad // quads, lines * (quad + 1) // quads):
            emitter.prefetch(replace(access, width=1), ahead + line * LINE)
            emitter.keep_order()

    def fetch_next_panel(self, point: Point, step: Int, block: Int) -> None:
        """For one of several blocks, each of which asks for a part."""
        sweeper, dot, share = self.sweeper, self.dot, self.share
        if self.load is None or not share:
            return
        access, size = sweeper.global_access(self.load, point), self.load.dtype.itemsize
        if isinstance(dot, ByteDot) or access.width * size == share:  # it is a panel, with no gaps
            usual, depth = round_up(ceil_div(share, _USUAL_BLOCKS), LINE), dot.depth.extent
            ahead = (depth - step) * share + (block * depth + step) * self.each
            access = replace(access, base=access.base + sweeper.index(ahead // size))
            sweeper.emitter.prefetch(replace(access, width=usual // size), 0, is_soon=False)
            if min(share, integers.greatest(self.each)) > usual:
                with sweeper.emitter.when(sweeper.index(self.each) > usual):
                    sweeper.emitter.prefetch(replace(access, width=(share - usual) // size), usual)


class Ahead:
    """What a product would meet in bursts: a tile that it copies, its next rows, its result."""

    def __init__(self, sweeper: Sweeper, dot: Dot, blocks: Int) -> None:
        """`blocks` of rows share each run of columns."""
        self.sweeper, self.dot, self.blocks = sweeper, dot, integers.greatest(blocks)
        loops = sweeper.layouts.sweeps[dot].loops
        later = sweeper.next_task
        if loops:
            later = {loops[-1].counter: loops[-1].counter.expr + 1}
        self.left: Load | None = None  # if it is fetched a block of rows at a time
        self.tiles: dict[Load | Store, Point] = {}  # that are fetched whole, each with its trip
        if isinstance(dot.right, Stage):
            left = None if dot.left in sweeper.homes else _matrix(dot.left)
            if left and integers.stride(left.address, dot.depth) == 1:
                self.left, left = left, None
            # Two tiles of one matrix, as in `x.T @ x`, have mostly the same lines.
            operands = {load.parameter: load for load in (left, _matrix(dot.right)) if load}
            for load in operands.values():
                moves = not later.keys().isdisjoint(integers.leaves(at_start(load.address)))
                if moves and volume(load.axes) * load.dtype.itemsize <= _MOST_BYTES:
                    self.tiles[load] = Point(trips=later)
        if result := _turned_result(sweeper, dot):
            self.tiles[result] = Point()

    def at_step(self, column: Point, block: Int, height: int, step: Int) -> None:
        """Ask for the next block's rows, the next operands, and the result's lines."""
        columns, depth = self.dot.axes[1], self.dot.depth.extent
        if self.left:
            self._fetch(self.left, Point(), (block + 1) * height, step * height, height)
        steps = ceil_div(columns.extent, column.width) * self.blocks * depth
        done = (column.at[columns].offset // column.width * self.blocks + block) * depth + step
        for tile, point in self.tiles.items():
            share = ceil_div(volume(tile.axes), steps)
            self._fetch(tile, point, 0, done * share, share)

    def _fetch(self, access: Load | Store, point: Point, row: Int, start: Int, count: int) -> None:
        """So many elements of a matrix, counting in memory's order from the start of a row."""
        rows, columns = in_memory_order(axes_of(access.address), access.address)
        for offset in range(0, min(count, 2 * LINE), LINE // access.dtype.itemsize):
            down, across = (start + offset) // columns.extent, (start + offset) % columns.extent
            there = point.moved(rows, row + down).moved(columns, across)
            self.sweeper.prefetch(access, there, is_soon=False)


def _turned_result(sweeper: Sweeper, dot: Dot) -> Store | None:
    """A store that transposes the product, and so comes all at once when that is finished."""
    readers = [root for root, sweep in sweeper.layouts.sweeps.items() if dot in sweep.kept]
    for store in foreseeable(readers):
        turns = integers.stride(store.address, dot.axes[0]) == 1
        if isinstance(store, Store) and turns and set(axes_of(store.address)) == set(dot.axes):
            return store
    return None


def _matrix(value: Value) -> Load | None:
    """The matrix in memory that an operand is copied from, if its rows or columns are runs."""
    while isinstance(value, Stage):
        value = value.operand
    load = plain_load(value)
    if load is None or not foreseeable([load]) or len(axes := axes_of(load.address)) != 2:
        return None
    is_linear = all(integers.stride(load.address, axis) is not None for axis in axes)
    return load if is_linear and 1 in (integers.stride(load.address, a) for a in axes) else None
