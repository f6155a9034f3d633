"""Lower a lone thread's transposing sweep as shuffles of square blocks, in place of gathers."""

from __future__ import annotations

from collections.abc import Callable
from itertools import permutations
from typing import NamedTuple

from ..ir.dtypes import bool_
from ..ir.integers import Int, ceil_div
from ..lang.program import Axis, Cell, Load, Store, Value, is_contiguous
from .emitter import Access, Register, Space
from .prefetch import foreseeable
from .products import Stage
from .spread import Spread
from .sweeps import Point, Sweeper


class Turn(NamedTuple):
    """Some of a sweep's sources are contiguous along one axis, and its target along another."""

    parts: list[Value]  # that are transposed: the whole value, or else some of its sources
    read: Axis
    written: Axis


def _value(root: Stage | Store) -> Value:
    return root.operand if isinstance(root, Stage) else root.value


def find_turn(sweeper: Sweeper, root: Stage | Store) -> Turn | None:
    sweep, side = sweeper.layouts.sweeps[root], sweeper.target.vector
    if sweeper.layouts.threads > 1:
        return None
    # Whole blocks are read from tiles and written to them, since only memory has masks.
    tiles = [*sweep.kept, root] if isinstance(root, Stage) else sweep.kept
    ragged = {axis for tile in tiles for axis in tile.axes if sweeper.layouts.padded[axis] % side}
    axes = [axis for axis in root.axes if axis.extent >= side and axis not in ragged]

    def runs_along(source: Value | Cell | Store, axis: Axis) -> bool:
        if source is root and isinstance(root, Stage):
            return axis is root.axes[-1]
        if isinstance(source, Store) or (isinstance(source, Load) and source in sweep.loads):
            return is_contiguous(source.address, axis, side)
        return sweeper.homes[source].strides.get(axis) == 1

    for written, read in permutations(axes, 2):
        if not runs_along(root, written):
            continue
        moved = [s for s in (*sweep.kept, *sweep.loads) if written in s.axes and len(s.axes) > 1]
        across = [s for s in moved if runs_along(s, read) and not runs_along(s, written)]
        parts = [source for source in across if isinstance(source, Load)]
        turn = Turn([_value(root)] if len(across) == len(moved) else [*parts], read, written)
        if across and turn.parts and all(part.dtype != bool_ for part in turn.parts):
            return turn
    return None


def lower_turn(
    sweeper: Sweeper, root: Stage | Store, turn: Turn, target: Callable[[Point], Access]
) -> None:
    (parts, read, written), side = turn, sweeper.target.vector
    blocks = {part: sweeper.array(Space.PRIVATE, part.dtype, side * side) for part in parts}
    loads = sweeper.layouts.sweeps[root].loads
    accesses = foreseeable([*loads, root]) if isinstance(root, Store) else []

    def line(part: Value, number: Int) -> Access:
        point = Point().moved(read, 0, run=side)
        return sweeper.access(blocks[part], part.dtype, number * side + point.lane.expr, point)

    def fetch(point: Point, axis: Axis) -> None:
        """The next task's lines, of which each row has too few for the processor to foresee."""
        later = point.moved(written, point.at[written].offset + written.extent)
        for access in accesses:
            if is_contiguous(access.address, axis, side):
                sweeper.prefetch(access, later, is_soon=False)

    others = {a: Spread.covering(a.extent) for a in root.axes if a not in (read, written)}
    counts = [ceil_div(sweeper.valid_count(axis, Point()), side) for axis in (written, read)]
    with sweeper.sweep(others) as outer, sweeper.loop(counts[0]) as i, sweeper.loop(counts[1]) as j:
        with sweeper.loop(side) as n:  # not unrolled, since the value may be a long formula
            point = outer.moved(written, i * side + n).moved(read, j * side, run=side)
            fetch(point, read)
            for part in parts:
                sweeper.store(line(part, n), sweeper.value(part, point))
        for part in parts:
            places = [line(part, number) for number in range(side)]
            lines = _transposed([sweeper.load(place, part.dtype) for place in places])
            for place, lanes in zip(places, lines):
                sweeper.store(place, lanes)
        with sweeper.loop(side) as n:
            point = outer.moved(read, j * side + n).moved(written, i * side, run=side)
            fetch(point, written)
            point.known |= {part: sweeper.load(line(part, n), part.dtype) for part in parts}
            sweeper.store(target(point), sweeper.value(_value(root), point))


def _transposed(lines: list[Register]) -> list[Register]:
    """Each round of riffles moves one bit of an element's line number into its lane number."""
    emitter, half = lines[0].emitter, len(lines) // 2
    for _ in range(half.bit_length()):
        pairs = zip(lines[:half], lines[half:])
        lines = [emitter.riffle(a, b, first) for a, b in pairs for first in (0, half)]
    return lines
