"""Lower a lone thread's transposing sweep as shuffles of square blocks, in place of gathers."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ..ir.integers import Int, ceil_div, stride
from ..lang.program import Axis, Store, Value
from .emitter import Access, Register, Space
from .products import Stage
from .spread import Spread
from .sweeps import Point, Sweeper


class Turn(NamedTuple):
    """A sweep's sources are contiguous along one axis, and its target along another."""

    value: Value
    read: Axis
    written: Axis


def find_turn(sweeper: Sweeper, root: Stage | Store) -> Turn | None:
    sweep, side = sweeper.layouts.sweeps[root], sweeper.target.vector
    value = root.operand if isinstance(root, Stage) else root.value
    if sweeper.layouts.threads > 1 or value.dtype.itemsize != 4:
        return None
    # Whole blocks are read from tiles and written to them, since only memory has masks.
    tiles = [*sweep.kept, root] if isinstance(root, Stage) else sweep.kept
    ragged = {axis for tile in tiles for axis in tile.axes if sweeper.layouts.padded[axis] % side}
    axes = [axis for axis in root.axes if axis.extent >= side and axis not in ragged]
    sources: list[dict[Axis, int | None]] = [{**sweeper.homes[t].strides} for t in sweep.kept]
    sources += [{axis: stride(load.address, axis) for axis in load.axes} for load in sweep.loads]
    for written in axes:
        if _writes_along(root, written):
            moved = [steps for steps in sources if written in steps and len(steps) > 1]
            for read in axes:
                if moved and all(steps.get(read) == 1 != steps[written] for steps in moved):
                    return Turn(value, read, written)
    return None


def _writes_along(root: Stage | Store, axis: Axis) -> bool:
    return axis is root.axes[-1] if isinstance(root, Stage) else stride(root.address, axis) == 1


def lower_turn(
    sweeper: Sweeper, root: Stage | Store, turn: Turn, target: Callable[[Point], Access]
) -> None:
    (value, read, written), side = turn, sweeper.target.vector
    block = sweeper.array(Space.PRIVATE, value.dtype, side * side)

    def line(number: Int) -> Access:
        point = Point().moved(read, 0, run=side)
        return sweeper.access(block, value.dtype, number * side + point.lane.expr, point)

    others = {a: Spread.covering(a.extent) for a in root.axes if a not in (read, written)}
    counts = [ceil_div(sweeper.valid_count(axis, Point()), side) for axis in (written, read)]
    with sweeper.sweep(others) as outer, sweeper.loop(counts[0]) as i, sweeper.loop(counts[1]) as j:
        with sweeper.loop(side) as n:  # not unrolled, since the value may be a long formula
            point = outer.moved(written, i * side + n).moved(read, j * side, run=side)
            sweeper.store(line(n), sweeper.value(value, point))
        lines = _transposed([sweeper.load(line(number), value.dtype) for number in range(side)])
        for number, lanes in enumerate(lines):
            point = outer.moved(read, j * side + number).moved(written, i * side, run=side)
            sweeper.store(target(point), lanes)


def _transposed(lines: list[Register]) -> list[Register]:
    """Each round of riffles moves one bit of an element's line number into its lane number."""
    emitter, half = lines[0].emitter, len(lines) // 2
    for _ in range(half.bit_length()):
        pairs = zip(lines[:half], lines[half:])
        lines = [emitter.riffle(a, b, first) for a, b in pairs for first in (0, half)]
    return lines
