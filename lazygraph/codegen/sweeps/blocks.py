"""Lower a product for a lone thread: some rows by a few vectors of columns at a time, in registers.

Each vector of the right operand is loaded once for a whole block of rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from ...ir import dtypes, integers
from ...ir.integers import Int, ceil_div
from ...lang.instructions import ByteDot, Dot, Load, Store
from ...lang.target import Target
from ..emitter import Register, Space
from ..passes.products import Product, plain_load
from ..passes.spread import Spread
from .ahead import Ahead, Stream
from .homes import Home
from .multiply import multiply_add
from .points import Point
from .sweeper import Sweeper

_MOST_ROWS = 12  # of a block


def lower_in_blocks(
    sweeper: Sweeper, dot: Dot, finish: Callable[[Point], None], later: Sequence[Load | Store]
) -> None:
    """`finish` is given each vector of the result soon after it is kept, and accesses `later`.

    If the product has no home, nothing else reads it, and each block takes the last one's place.
    """
    (rows, columns), target = dot.axes, sweeper.target
    run, count = sweeper.layouts.of_sweep[dot][columns].run, sweeper.valid_count(rows, Point())
    if isinstance(dot, ByteDot):
        run, height = min(run, target.quantized_panel), min(target.byte_rows, rows.extent)
    else:
        height = _block_height(target, run * dot.dtype.itemsize, rows.extent, count)
    # The rows that are left over make one block if their number is known, and else one each.
    count = sweeper.pin(integers.maximum(count, 0))
    blocks, rest = sweeper.pin(count // height), sweeper.pin(count % height)
    last = rest if isinstance(rest, int) else 1
    product = _Blocks(sweeper, dot, finish, later, blocks)
    with sweeper.sweep({columns: Spread.covering(columns.extent, run)}) as column:
        with sweeper.loop(blocks) as block:
            product.block(column, block * height, height, block)
        if last:
            with sweeper.loop(rest // last) as row:
                product.block(column, blocks * height + row, last, None)


def _block_height(target: Target, row_bytes: int, extent: int, count: Int) -> int:
    """As many rows as the registers hold, or a few less if that leaves none over."""
    vectors = ceil_div(row_bytes, 4 * target.vector)
    held = max(1, target.block.rows * target.block.vectors // vectors)
    most = min(held, _MOST_ROWS, extent)
    if isinstance(count, int) and count >= 8 * most:  # then a short last block costs little
        return most
    return next((n for n in range(most, (2 * most - 1) // 3, -1) if extent % n == 0), most)


@contextmanager
def _along_depth(sweeper: Sweeper, product: Dot) -> Iterator[Int]:
    """A left operand that lies in runs gets a loop over each, which is then free of divisions."""
    depth, load = product.depth, None if product.left in sweeper.homes else plain_load(product.left)
    count, run = sweeper.valid_count(depth, Point()), load and integers.period(load.address, depth)
    if run and all(integers.divisor(n) % run == 0 for n in (depth.start, depth.stop, depth.extent)):
        with sweeper.loop(count // run) as outer, sweeper.loop(run) as inner:
            yield outer * run + inner
    else:
        with sweeper.loop(count) as k:
            yield k


class _Blocks:
    def __init__(
        self,
        sweeper: Sweeper,
        dot: Dot,
        finish: Callable[[Point], None],
        later: Sequence[Load | Store],
        count: Int,
    ) -> None:
        self.sweeper, self.dot, self.finish, self.later = sweeper, dot, finish, later
        self.is_passing, self.is_single = dot not in sweeper.homes, integers.greatest(count) <= 1
        self.ahead, self.stream = Ahead(sweeper, dot, count), Stream(sweeper, dot, count)

    def block(self, column: Point, first: Int, height: int, number: Int | None) -> None:
        """`height` rows from `first`. A block of those that are left over has no `number`."""
        sweeper, emitter, dot = self.sweeper, self.sweeper.emitter, self.dot
        corners = [column.moved(dot.axes[0], first + row, valid=True) for row in range(height)]
        for corner in corners:
            for access in self.later:
                sweeper.prefetch(access, corner)
        starts = [sweeper.value(dot.initial, corner) for corner in corners]
        variables = [emitter.variable(emitter.splat(start, column.width)) for start in starts]
        for k in self._steps():
            shared, *points = (p.moved(dot.depth, k, valid=True) for p in (column, *corners))
            if not self.is_single and number is not None:
                self.stream.fetch_next_panel(shared, k, number)
                self.ahead.at_step(column, number, height, k)
            totals = self._step(shared, points, list(map(emitter.get, variables)))
            for variable, total in zip(variables, totals):
                emitter.set(variable, total)
        if self.is_passing:
            array = sweeper.memory.array(Space.PRIVATE, dot.dtype, height * column.width)
            home = Home(array, dict(zip(dot.axes, (column.width, 1))), 0, by_register=False)
            sweeper.homes[dot] = replace(home, base=column.lane.expr - home.address(corners[0]))
        for corner, variable in zip(corners, variables):
            sweeper.store(sweeper.tile_access(dot, corner), emitter.get(variable))
        with sweeper.loop(height) as row:
            self.finish(column.moved(dot.axes[0], first + row, valid=True))

    def _steps(self) -> Iterator[Int]:
        """One row waits for the unpacking, which is cheaper if both halves of a byte are seen."""
        sweeper, dot = self.sweeper, self.dot
        if isinstance(dot, ByteDot) and dot.period > 1 and dot.axes[0].extent == 1:
            count = sweeper.valid_count(dot.depth, Point())
            if integers.divisor(count) % 2 == 0:
                with sweeper.loop(count // 2) as pair:
                    yield from (2 * pair, 2 * pair + 1)
                return
        with _along_depth(sweeper, dot) as k:
            yield k

    def _step(self, shared: Point, points: list[Point], totals: list[Register]) -> list[Register]:
        dot, value = self.dot, self.sweeper.value
        if isinstance(dot, Product):
            if self.is_single:
                self.stream.fetch_ahead(shared)
            right = value(dot.right, shared)
            return [multiply_add(dot, t, value(dot.left, p), right) for p, t in zip(points, totals)]
        assert isinstance(dot, ByteDot)
        updated = []
        for point, product, total in zip(points, self._group(dot, shared, points), totals):
            scale = value(dot.right_scale, shared) * value(dot.left_scale, point)
            total = product.to(dtypes.float32).fma(scale, total)
            if dot.minimum is not None:
                total = value(dot.minimum, shared).fma(value(dot.sums, point), total)
            updated.append(total)
        return updated

    def _group(self, dot: ByteDot, shared: Point, points: list[Point]) -> list[Register]:
        """The integer products of one group, for each row."""
        value, emitter = self.sweeper.value, self.sweeper.emitter
        zero = emitter.constant(0, dtypes.int32)
        starts = [zero if dot.minimum else value(dot.sums, point) for point in points]
        products = [emitter.splat(start, shared.width) for start in starts]
        for quad in range(dot.quads.extent):
            if self.is_single:
                self.stream.fetch_ahead(shared, quad)
            right = value(dot.right, shared.moved(dot.quads, quad, valid=True))
            for row, point in enumerate(points):
                left = value(dot.left, point.moved(dot.quads, quad, valid=True))
                products[row] = emitter.dot_quads(products[row], left, right, dot.bits)
        return products
