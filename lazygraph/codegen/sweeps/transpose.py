"""Lower a lone thread's transposing sweep as shuffles of square blocks, in place of gathers."""

from __future__ import annotations

from collections.abc import Callable
from itertools import permutations
from typing import NamedTuple

from ...ir.dtypes import bool_
from ...ir.integers import Int, ceil_div, minimum
from ...lang.axes import Axis, is_contiguous
from ...lang.instructions import Cell, Dot, Load, Store, Value
from ..emitter import Access, Register, Space
from ..passes.prefetch import foreseeable
from ..passes.products import Stage
from ..passes.spread import Spread
from .points import Coordinate, Point
from .sweeper import Sweeper

_STRIP = 16  # squares at most, which stay in the first cache
_AHEAD = 4096  # elements, by which turned reads are fetched; for the rest, one band is enough


class Turn(NamedTuple):
    """Some of a sweep's sources are contiguous along one axis, and its target along another."""

    parts: list[Value | Cell]  # that are transposed: the whole value, or else some of its sources
    read: Axis
    written: Axis


def _value(root: Stage | Store) -> Value:
    return root.operand if isinstance(root, Stage) else root.value


def find_turn(sweeper: Sweeper, root: Stage | Store) -> Turn | None:
    """None if the sweep does not transpose, or its squares would not fit."""
    sweep, side = sweeper.layouts.sweeps[root], sweeper.target.vector
    # Whole blocks are read from tiles and written to them, since only memory has masks.
    tiles = [*sweep.kept, root] if isinstance(root, Stage) else sweep.kept
    ragged = {axis for tile in tiles for axis in tile.axes if sweeper.layouts.padded[axis] % side}
    axes = [
        axis
        for axis in root.axes
        if axis.extent >= sweeper.target.least_turned and axis not in ragged
    ]

    def runs_along(source: Value | Cell | Store, axis: Axis) -> bool:
        if source is root and isinstance(root, Stage):
            return axis is root.axes[-1]
        if isinstance(source, Store) or (isinstance(source, Load) and source in sweep.loads):
            return is_contiguous(source.address, axis, side)
        return sweeper.homes[source].strides.get(axis) == 1

    for written, read in permutations(axes, 2):
        if not runs_along(root, written):
            continue
        sources = (*sweep.kept, *sweep.loads)
        moved = [source for source in sources if written in source.axes and len(source.axes) > 1]
        across = [s for s in moved if runs_along(s, read) and not runs_along(s, written)]
        turn = Turn([_value(root)] if len(across) == len(moved) else across, read, written)
        if across and all(part.dtype != bool_ for part in turn.parts):
            return turn
    return None


def lower_turn(
    sweeper: Sweeper, root: Stage | Store, turn: Turn, target: Callable[[Point], Access]
) -> None:
    """A store takes a strip of squares at a time, so as to write long pieces of rows."""
    (parts, read, written), side = turn, sweeper.target.vector
    strip = min(ceil_div(written.extent, side), _STRIP) if isinstance(root, Store) else 1
    buffers = {
        part: sweeper.memory.array(Space.PRIVATE, part.dtype, strip * side**2) for part in parts
    }
    sweep = sweeper.layouts.sweeps[root]
    is_fetched = any(isinstance(tile, Dot) for tile in sweep.kept)  # by the product, as it ran
    stores = [] if is_fetched else [root]
    accesses = foreseeable([*sweep.loads, *stores]) if isinstance(root, Store) else []

    def line(part: Value | Cell, square: Int, number: Int) -> Access:
        """A vector of the buffer that holds a part's strip."""
        point = Point().moved(read, 0, run=side)
        address = (square * side + number) * side + point.lane.expr
        return sweeper.access(buffers[part], part.dtype, address, point)

    def fetch(point: Point, axis: Axis) -> None:
        """The lines of a later band, of this task or the next, that run along an axis.

        A whole task's would evict each other from the caches, if rows are a power of two apart.
        """
        bands = ceil_div(_AHEAD, side * written.extent) if axis is read else 1
        count = ceil_div(read.extent, side)
        tasks, there = (band + bands) // count, (band + bands) % count
        at = Coordinate(point.at[read].offset + (there - band) * side)
        trips = {counter: counter.expr + tasks for counter in sweeper.next_task}
        later = Point(point.at | {read: at}, point.lane, trips)
        for access in accesses:
            if is_contiguous(access.address, axis, side):
                sweeper.prefetch(access, later, is_soon=False)

    def read_square(part: Value | Cell, square: Int, corner: Point) -> list[Register]:
        def row(number: Int) -> Register:
            point = corner.moved(written, corner.at[written].offset + number)
            fetch(point, read)
            return sweeper.emitter.splat(sweeper.value(part, point), side)

        if isinstance(part, Load):
            return [row(number) for number in range(side)]
        with sweeper.loop(side) as n:  # not unrolled, since it may be a long formula
            sweeper.store(line(part, square, n), row(n))
        return [sweeper.load(line(part, square, number), part.dtype) for number in range(side)]

    others = {a: Spread.covering(a.extent) for a in root.axes if a not in (read, written)}
    across, down = (ceil_div(sweeper.valid_count(a, Point()), side) for a in (written, read))
    with (
        sweeper.sweep(others) as outer,
        sweeper.loop(ceil_div(across, strip)) as column,
        sweeper.loop(down) as band,
    ):
        squares = minimum(across - column * strip, strip) if strip > 1 else 1
        with sweeper.loop(squares) as square:
            corner = outer.moved(written, (column * strip + square) * side)
            corner = corner.moved(read, band * side, run=side)
            for part in parts:
                places = [line(part, square, number) for number in range(side)]
                lines = _transposed(read_square(part, square, corner))
                for place, lanes in zip(places, lines):
                    sweeper.store(place, lanes)
        with sweeper.loop(side) as n, sweeper.loop(squares) as square:
            point = outer.moved(read, band * side + n)
            point = point.moved(written, (column * strip + square) * side, run=side)
            fetch(point, written)
            point.known |= {part: sweeper.load(line(part, square, n), part.dtype) for part in parts}
            sweeper.store(target(point), sweeper.value(_value(root), point))


def _transposed(lines: list[Register]) -> list[Register]:
    """Each round of riffles moves one bit of an element's line number into its lane number."""
    emitter, half = lines[0].emitter, len(lines) // 2
    riffles = [[at + n // 2 + n % 2 * len(lines) for n in range(len(lines))] for at in (0, half)]
    for _ in range(half.bit_length()):
        pairs = zip(lines[:half], lines[half:])
        lines = [emitter.permute(a, b, lanes) for a, b in pairs for lanes in riffles]
    return lines
