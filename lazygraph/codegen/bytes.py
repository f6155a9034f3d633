"""Lower a product of bytes, for a lone thread: some rows by one panel of weights at a time."""

from __future__ import annotations

from dataclasses import replace

from ..ir import dtypes, integers
from ..ir.integers import Int
from ..lang.program import ByteDot, Load
from .emitter import Register
from .spread import Spread
from .sweeps import Home, Point, Sweeper

_PREFETCH_BYTES = 4096


def lower_byte_dot(sweeper: Sweeper, dot: ByteDot, home: Home) -> None:
    rows, columns = dot.axes
    run = min(sweeper.layouts.of_sweep[dot][columns].run, sweeper.target.quantized_panel)
    count = sweeper.valid_count(rows, Point())
    height = min(sweeper.target.byte_rows, rows.extent)
    with sweeper.sweep({columns: Spread.covering(columns.extent, run)}) as column:
        with sweeper.loop(count // height) as block:
            _rows(sweeper, dot, home, column, block * height, height)
        if count % height != 0:
            with sweeper.loop(count % height) as row:
                _rows(sweeper, dot, home, column, count // height * height + row, 1)


def _rows(
    sweeper: Sweeper, dot: ByteDot, home: Home, column: Point, first: Int, height: int
) -> None:
    emitter, rows = sweeper.emitter, dot.axes[0]
    corners = [column.moved(rows, first + row, valid=True) for row in range(height)]
    starts = [sweeper.value(dot.initial, corner) for corner in corners]
    totals = [emitter.variable(emitter.splat(start, column.width)) for start in starts]
    with sweeper.loop(sweeper.valid_count(dot.depth, Point())) as group:
        shared = column.moved(dot.depth, group, valid=True)
        points = [corner.moved(dot.depth, group, valid=True) for corner in corners]
        if rows.extent == height:
            _prefetch(sweeper, dot, shared)
        products = _group(sweeper, dot, shared, points)
        for point, product, variable in zip(points, products, totals):
            scale = sweeper.value(dot.right_scale, shared) * sweeper.value(dot.left_scale, point)
            total = product.to(dtypes.float32).fma(scale, emitter.get(variable))
            if dot.minimum is not None:
                total = sweeper.value(dot.minimum, shared).fma(
                    sweeper.value(dot.sums, point), total
                )
            emitter.set(variable, total)
    for corner, variable in zip(corners, totals):
        sweeper.store(sweeper.tile_access(dot, corner, home), emitter.get(variable))


def _group(sweeper: Sweeper, dot: ByteDot, shared: Point, points: list[Point]) -> list[Register]:
    """The integer products of one group, for each row."""
    emitter, zero = sweeper.emitter, sweeper.emitter.constant(0, dtypes.int32)
    starts = [zero if dot.minimum else sweeper.value(dot.sums, point) for point in points]
    products = [emitter.splat(start, shared.width) for start in starts]
    for quad in range(dot.quads.extent):
        right = sweeper.value(dot.right, shared.moved(dot.quads, quad, valid=True))
        for row, point in enumerate(points):
            left = sweeper.value(dot.left, point.moved(dot.quads, quad, valid=True))
            products[row] = emitter.dot_quads(products[row], left, right, dot.bits)
    return products


def _prefetch(sweeper: Sweeper, dot: ByteDot, point: Point) -> None:
    assert isinstance(dot.stream, Load)
    share = integers.stride(dot.stream.address, dot.depth) or 0
    access = replace(sweeper.global_access(dot.stream, point), width=share)
    sweeper.emitter.prefetch(access, _PREFETCH_BYTES)
