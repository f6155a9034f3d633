"""Lower a product for a lone thread: some rows by a few vectors of columns at a time, in registers.

Each vector of the right operand is loaded once for a whole block of rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import cycle

from ...ir import dtypes, integers
from ...ir.integers import Int, ceil_div, round_up
from ...lang.axes import left_over
from ...lang.instructions import ByteDot, Dot, Load, Store
from ...lang.target import Target
from ..emitter import Register, Space
from ..passes.products import Method, Product, plain_load
from ..passes.spread import Spread
from .ahead import Ahead, Stream
from .homes import Home
from .multiply import multiply_add
from .points import Point
from .sweeper import Sweeper

_MOST_ROWS = 12  # of a block
_LEAST_SAVING = 50  # more code must save one part in so many of a product's work


def lower_in_blocks(
    sweeper: Sweeper, dot: Dot, finish: Callable[[Point], None], later: Sequence[Load | Store]
) -> None:
    """`finish` is given each vector of the result soon after it is kept, and accesses `later`.

    If the product has no home, nothing else reads it, and each block takes the last one's place.
    """
    columns, target, is_passing = dot.axes[1], sweeper.target, dot not in sweeper.homes
    run = sweeper.layouts.of_sweep[dot][columns].run
    if isinstance(dot, ByteDot):
        run = min(run, target.quantized_panel)
    spread, width = Spread.covering(columns.extent, run), _last_width(target, dot, run)
    count = sweeper.valid_count(columns, Point())
    whole = ceil_div(count, run) if width == run else count // run
    for first, runs, used in ((0, whole, run), (whole, ceil_div(count, run) - whole, width)):
        if runs != 0:
            blocks = _Blocks(sweeper, dot, finish, later, used, is_passing)
            with sweeper.loop(runs) as repeat:
                blocks.down(sweeper.step(Point(), columns, spread, first + repeat))


def _last_width(target: Target, dot: Dot, run: int) -> int:
    """The last run of columns gets blocks of its own, if enough of its vectors would be unused."""
    columns, lanes = dot.axes[1], target.vector * 4 // max(dot.dtype.itemsize, 4)
    rest = left_over(columns, run)
    if not rest or not isinstance(dot, Product) or dot.method is not Method.BLOCKED:
        return run
    width = round_up(rest, lanes)
    return width if (run - width) * _LEAST_SAVING >= integers.greatest(columns.stop) else run


def _block_height(target: Target, dot: Dot, width: int, count: Int) -> int:
    """As many rows as the registers hold, or a few less if that leaves none over."""
    extent, vectors = dot.axes[0].extent, ceil_div(width * dot.dtype.itemsize, 4 * target.vector)
    if isinstance(dot, ByteDot):
        return min(target.byte_rows, extent)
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
    """Those that multiply the first `width` columns of a run."""

    def __init__(
        self,
        sweeper: Sweeper,
        dot: Dot,
        finish: Callable[[Point], None],
        later: Sequence[Load | Store],
        width: int,
        is_passing: bool,
    ) -> None:
        self.sweeper, self.dot, self.finish, self.later = sweeper, dot, finish, later
        self.width, self.is_passing = width, is_passing
        rows = sweeper.valid_count(dot.axes[0], Point())
        self.height = height = _block_height(sweeper.target, dot, width, rows)
        rows = sweeper.pin(integers.maximum(rows, 0))
        self.count, rest = sweeper.pin(rows // height), sweeper.pin(rows % height)
        # The rows that are left over make one block if their number is known, or else one each.
        known = rest if isinstance(rest, int) else left_over(dot.axes[0], height)
        self.short_height = 1 if known is None else known
        self.short_count = rest // self.short_height if self.short_height else 0
        self.is_single = integers.greatest(self.count) <= 1
        self.ahead = Ahead(sweeper, dot, self.count)
        self.stream = Stream(sweeper, dot, self.count + self.short_count)

    def down(self, run: Point) -> None:
        with self.sweeper.loop(self.count) as block:
            self._block(run, block * self.height, self.height, block)
        if self.short_height:
            with self.sweeper.loop(self.short_count) as row:
                first = self.count * self.height + row
                self._block(run, first, self.short_height, self.count + row)

    def _block(self, run: Point, first: Int, height: int, number: Int) -> None:
        """`height` rows from `first`."""
        sweeper, emitter, dot = self.sweeper, self.sweeper.emitter, self.dot
        rows, columns = dot.axes
        # A processor's vectors come only in powers of two.
        part, start = self.width & -self.width, run.at[columns].offset - run.lane.expr
        parts = [Point().moved(columns, start + at, run=part) for at in range(0, self.width, part)]
        corners = [p.moved(rows, first + row, valid=True) for row in range(height) for p in parts]
        for corner in corners:
            for access in self.later:
                sweeper.prefetch(access, corner)
        starts = [sweeper.value(dot.initial, corner) for corner in corners]
        variables = [emitter.variable(emitter.splat(start, part)) for start in starts]
        for k in self._steps():
            shared, points = (
                [p.moved(dot.depth, k, valid=True) for p in ps] for ps in (parts, corners)
            )
            if not self.is_single:
                self.stream.fetch_next_panel(shared[0], k, number)
                if height == self.height:
                    self.ahead.at_step(run, number, height, k)
            totals = self._step(shared, points, list(map(emitter.get, variables)))
            for variable, total in zip(variables, totals):
                emitter.set(variable, total)
        if self.is_passing:
            array = sweeper.memory.array(Space.PRIVATE, dot.dtype, height * run.width)
            home = Home(array, dict(zip(dot.axes, (run.width, 1))), 0, by_register=False)
            sweeper.homes[dot] = replace(home, base=parts[0].lane.expr - home.address(corners[0]))
        for corner, variable in zip(corners, variables):
            sweeper.store(sweeper.tile_access(dot, corner), emitter.get(variable))
        with sweeper.loop(height) as row:
            self.finish(run.moved(rows, first + row, valid=True))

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

    def _step(
        self, parts: list[Point], points: list[Point], totals: list[Register]
    ) -> list[Register]:
        dot, value = self.dot, self.sweeper.value
        if isinstance(dot, Product):
            if self.is_single:
                for part in parts:
                    self.stream.fetch_ahead(part)
            each = zip(totals, points, cycle([value(dot.right, part) for part in parts]))
            return [multiply_add(dot, total, value(dot.left, p), right) for total, p, right in each]
        assert isinstance(dot, ByteDot)
        (shared,), updated = parts, []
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
