"""Lower a group's product: step by step in registers, or on the fragments of a warp or four."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from ...ir import dtypes
from ...ir.integers import Int, ceil_div
from ...ir.scalar import Math
from ...lang.axes import Axis
from ...lang.instructions import Value
from .. import arithmetic
from ..emitter import Access, Array, Register, Space
from ..group_emitter import Slice, Totals
from ..passes.products import Method, Product
from ..passes.spread import FRAGMENT, WARP, WARPGROUP
from .homes import Home, Swizzled
from .points import Point
from .sweeper import Sweeper

_STEPS = 16  # of the depth, in one trip of a product's loop
_LEFT, _RIGHT = 0, 1  # an operand's side, which is also the place of its axis in the product


@contextmanager
def lower_product(sweeper: Sweeper, product: Product, home: Home) -> Iterator[None]:
    """The block is for work that the product does not depend on, which it may overlap."""
    with _totals(sweeper, product, home) as held:
        if product.method is Method.BLOCKED:
            yield
            _step_by_step(sweeper, product, held)
        elif product.method is Method.MMA:
            yield
            _on_fragments(sweeper, product, held)
        else:
            totals = start_product(sweeper, product, held)
            yield
            sweeper.group.await_products(0, totals)


def _step_by_step(sweeper: Sweeper, product: Product, totals: Home) -> None:
    """Unrolled, so that operands which lie along the depth are loaded several steps at once."""
    depth, layout = product.depth, sweeper.layouts.of_sweep[product]
    # Where there are fragments, the operands have zeros past the depth's end.
    count = depth.extent if sweeper.target.mma else sweeper.valid_count(depth, Point())
    steps = math.gcd(count, _STEPS) if isinstance(count, int) else 1
    with sweeper.loop(count // steps) as outer, sweeper.loop(steps, unroll=True) as inner:
        start = Point().moved(depth, outer * steps + inner, valid=True)
        with sweeper.sweep(layout, start) as point:
            left, right = (sweeper.value(side, point) for side in (product.left, product.right))
            total = sweeper.tile_access(product, point, totals)
            sweeper.store(total, multiply_add(product, sweeper.emitter.load(total), left, right))


def multiply_add(product: Product, total: Register, left: Register, right: Register) -> Register:
    if product.method is Method.PAIRED:
        return total.emitter.dot_pairs(total, left, right)
    if product.dtype in dtypes.FLOATS:
        return left.fma(right, total)
    term = arithmetic.compute(Math.MUL, [left, right], product.dtype, product.dtype)
    return arithmetic.compute(Math.ADD, [total, term], product.dtype, product.dtype)


@contextmanager
def _totals(sweeper: Sweeper, product: Product, home: Home) -> Iterator[Home]:
    """Registers that start as the initial value, and end up as the product."""
    layout = sweeper.layouts.of_sweep[product]
    totals = home if home.by_register else sweeper.memory.allocate(product, private=True)
    with sweeper.sweep(layout) as point:
        initial = sweeper.value(product.initial, point)
        sweeper.store(sweeper.tile_access(product, point, totals), initial)
    yield totals
    if totals is not home:
        with sweeper.sweep(layout) as point:
            total = sweeper.emitter.load(sweeper.tile_access(product, point, totals))
            sweeper.store(sweeper.tile_access(product, point, home), total)


def start_product(sweeper: Sweeper, product: Product, held: Home) -> Totals:
    """Let the warpgroups add the product to what these registers hold."""
    (rows, columns), depth = product.axes, product.depth
    layout, steps = sweeper.layouts.of_sweep[product], ceil_div(depth.extent, FRAGMENT)
    width = layout[columns].coverage // layout[columns].far.size

    def slices(operand: Value, free: Axis, first: Int) -> list[Slice]:
        home = sweeper.homes[operand]
        assert isinstance(home, Swizzled)
        corners = (Point().moved(free, first).moved(depth, k * FRAGMENT) for k in range(steps))
        transposed = home.strides[free] == 1
        return [Slice(sweeper.tile_access(operand, at), transposed, home.panel) for at in corners]

    lefts: list[Slice] | Array
    if sweeper.homes[product.left].by_register:
        lefts = sweeper.emitter.allocate(Space.PRIVATE, dtypes.uint32, steps * 4)
        with sweeper.loop(steps, unroll=True) as k:
            for n, word in enumerate(_fragments(sweeper, product, _LEFT, 0, k)):
                sweeper.store(sweeper.access(lefts, dtypes.uint32, k * 4 + n, Point()), word)
    else:
        group = layout[rows].far.read(sweeper.thread) // WARPGROUP
        lefts = slices(product.left, rows, group * WARPGROUP * FRAGMENT)
    rights = slices(product.right, columns, layout[columns].far.read(sweeper.thread) * width)
    totals = Totals(held.array, width)
    sweeper.group.multiply_async(product.left.dtype, totals, lefts, rights)
    return totals


def _on_fragments(sweeper: Sweeper, product: Product, totals: Home) -> None:
    """Each warp takes its tiles 16 by 16: `k` counts along the depth, `m` down and `n` across."""
    emitter, (rows, columns), depth = sweeper.group, product.axes, product.depth
    layout = sweeper.layouts.of_sweep[product]
    down, across = layout[rows], layout[columns]
    lefts = emitter.allocate(Space.PRIVATE, dtypes.uint32, down.repeats * 2)

    def total(point: Point) -> Access:
        return sweeper.tile_access(product, point, totals)

    def left(m: Int) -> list[Access]:
        return [sweeper.access(lefts, dtypes.uint32, m * 4 + word, Point()) for word in range(4)]

    def multiply(m: Int, n: Int, right: list[Register]) -> None:
        """One instruction, which leaves a thread two rows of two columns."""
        rows_held = [Point().moved(rows, 0, m * 2 + i) for i in range(2)]
        places = [total(row.moved(columns, 0, n * 2 + j)) for row in rows_held for j in range(2)]
        a, before = ([emitter.load(place) for place in group] for group in (left(m), places))
        for place, after in zip(places, emitter.mma(product.left.dtype, a, right, before)):
            emitter.store(place, after)

    with sweeper.loop(ceil_div(depth.extent, FRAGMENT), unroll=True) as k:
        with sweeper.loop(down.repeats // 2, unroll=True) as m:
            for place, word in zip(left(m), _fragments(sweeper, product, _LEFT, m, k)):
                emitter.store(place, word)
        with sweeper.loop(across.repeats // 2, unroll=True) as n:
            right = _fragments(sweeper, product, _RIGHT, n, k)
            with sweeper.loop(down.repeats // 2, unroll=True) as m:
                multiply(m, n * 2, right[:2])
                multiply(m, n * 2 + 1, right[2:])


def _fragments(sweeper: Sweeper, product: Product, side: int, tile: Int, k: Int) -> list[Register]:
    """A 16 by 16 tile of an operand, as four words a thread.

    They come in the order that the instruction takes them, or they would have to be moved.
    """
    operand, free, depth = (product.left, product.right)[side], product.axes[side], product.depth
    home = sweeper.homes[operand]
    if home.by_register:
        return _fragments_in_registers(sweeper, product, tile, k)
    # It is loaded as four matrices of 8 by 8, and each thread of the warp names a row of one.
    spread, lane = sweeper.layouts.of_sweep[product][free], sweeper.thread % WARP
    first = spread.far.read(sweeper.thread) * (spread.coverage // spread.far.size) + tile * FRAGMENT
    halves = lane // 8 % 2 * 8, lane // 16 * 8
    at = {free: first + halves[side], depth: k * FRAGMENT + halves[1 - side]}
    transposed = home.strides[free] == 1
    at[depth if transposed else free] += lane % 8
    point = Point().moved(free, at[free]).moved(depth, at[depth])
    return sweeper.group.load_fragments(sweeper.tile_access(operand, point), transposed)


def _fragments_in_registers(
    sweeper: Sweeper, product: Product, tile: Int, k: Int
) -> list[Register]:
    """Of a left operand that an earlier product left in the right threads already."""
    words = []
    for half, row in ((0, 0), (0, 1), (1, 0), (1, 1)):
        point = Point().moved(product.axes[0], 0, tile * 2 + row)
        pair = (point.moved(product.depth, 0, k * 4 + half * 2 + j) for j in range(2))
        low, high = (sweeper.read(product.left, at).to(dtypes.uint32) for at in pair)
        words.append(low | (high << 16))
    return words
