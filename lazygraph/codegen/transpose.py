"""Lower a lone thread's transposing copy as shuffles of square blocks, in place of gathers."""

from __future__ import annotations

from ..ir.integers import ceil_div
from .emitter import Register
from .products import Stage, runs_along
from .sweeps import Home, Point, Sweeper


def transposes(sweeper: Sweeper, root: Stage) -> bool:
    if sweeper.layouts.threads > 1 or len(root.axes) != 2:
        return False
    (rows, columns), side = root.axes, sweeper.target.vector
    is_whole = rows.extent % side == sweeper.layouts.padded[columns] % side == 0
    return is_whole and root.dtype.itemsize == 4 and runs_along(root.operand, rows)


def lower_transpose(sweeper: Sweeper, stage: Stage, home: Home) -> None:
    (rows, columns), side = stage.axes, sweeper.target.vector
    counts = [ceil_div(sweeper.valid_count(axis, Point()), side) for axis in (columns, rows)]
    with sweeper.loop(counts[0]) as across, sweeper.loop(counts[1]) as down:
        top, left = down * side, across * side
        points = (Point().moved(columns, left + n).moved(rows, top, run=side) for n in range(side))
        lines = [sweeper.value(stage.operand, point) for point in points]
        for n, line in enumerate(_transposed(lines)):
            point = Point().moved(rows, top + n).moved(columns, left, run=side)
            sweeper.store(sweeper.tile_access(stage, point, home), line)


def _transposed(lines: list[Register]) -> list[Register]:
    """Each round of riffles moves one bit of an element's line number into its lane number."""
    emitter, half = lines[0].emitter, len(lines) // 2
    for _ in range(half.bit_length()):
        pairs = zip(lines[:half], lines[half:])
        lines = [emitter.riffle(a, b, first) for a, b in pairs for first in (0, half)]
    return lines
