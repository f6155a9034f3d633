"""Divide a formula among tasks, by one of three schedules: map, row reduction, contraction.

Needs: a formula whose folds depend only on a leading part of its domain, the *rows*.
Leaves: a block size for each dimension. The sizes come from the target's table.
"""

from __future__ import annotations

import math
from itertools import permutations

from ...ir.integers import Int, Variable, floor_power_of_two, greatest, leaves, round_up, stride
from ...lang.target import Target
from ..passes.spread import WARP
from .contraction import contraction
from .division import FOLD, Block, Blocks, Division, count_tasks, spend
from .formula import Domain, Fold, Formula, Read
from .seams import find_seams

# The length of a row, in a tile that a lone thread transposes. Three lines are quicker than four.
_READ, _WRITTEN = 256, 48
_WHOLE = 1 << 14  # elements of such a tile, if it has whole rows of the result
_SHALLOW = 64  # a fold of no more, as over a window, has its results transposed as a map's are


def divide(formula: Formula, target: Target) -> Division:
    if not formula.folds:
        division = _map(formula, target)
    else:
        division = contraction(formula, target) or _row_reduction(formula, target)
    if formula.encoding:  # a block is rounded as a whole, so no tile may end inside one
        last, whole = formula.domain[-1][0], formula.encoding.format.block
        for blocks in (division.tasks, division.loops):
            blocks[:] = [
                Block(variable, size, round_up(extent, whole) if variable == last else extent)
                for variable, size, extent in blocks
            ]
    return division


def _map(formula: Formula, target: Target) -> Division:
    if squares := _squares(formula, target):
        return Division(squares)
    strips = _strips(formula, target)
    if strips and (seams := find_seams(formula, strips[-1], target)):
        return Division(strips[:-1], seams=seams)
    return Division(strips)


def _squares(formula: Formula, target: Target) -> Blocks | None:
    """For a kernel that transposes, so that it reads and writes whole cache lines."""
    reads = [term.index for term in formula.terms if isinstance(term, Read)]
    least = target.least_turned if target.threads == 1 else WARP
    wide = [v for v, size in formula.domain if greatest(size) >= least]
    for across, along in permutations(wide, 2):
        turns = (stride(at, along) == 1 and stride(at, across) not in (0, 1) for at in reads)
        if stride(formula.address, across) == 1 and any(turns):
            sides = {across: WARP, along: WARP}
            if target.threads == 1:  # long reads matter most, but short rows are written whole
                width, height = (greatest(dict(formula.domain)[v]) for v in (across, along))
                is_short = width <= _READ and width * min(height, _READ) <= _WHOLE
                sides = {across: _READ if is_short else _WRITTEN, along: _READ}
            return [Block(v, size, sides.get(v, 1)) for v, size in formula.domain]
    return None


def _strips(formula: Formula, target: Target) -> Blocks:
    """A lone thread takes the whole of a short interleaved dimension, like an image's channels."""
    reads = [term.index for term in formula.terms if isinstance(term, Read)]

    def is_interleaved(dimension: tuple[Variable, Int]) -> bool:
        variable, size = dimension
        if target.threads > 1 or greatest(size) >= target.vector:
            return False
        last = formula.domain[-1][0]
        return any(stride(at, variable) == 1 and stride(at, last) == size for at in reads)

    return spend(tuple(sorted(formula.domain, key=is_interleaved)), target.tiles.map)


def _runs_along(formula: Formula, number: int, fold: Fold) -> bool:
    """Whether the last matrix that a fold reads is contiguous in the dimension that it reduces."""
    matrices = [r for r in formula.reads[number] if set(leaves(r.index)) > {fold.variable}]
    return any(stride(read.index, fold.variable) in (1, -1) for read in matrices[-1:])


def _across_rows(formula: Formula, results: Domain, loops: Blocks, target: Target) -> Division:
    """For a fold that goes down the columns of a matrix, with a result for each."""
    if target.threads == 1 and not loops:  # its vectors follow what it reads, not its results
        is_shallow = all(greatest(fold.index) <= _SHALLOW for fold in formula.folds.values())
        if is_shallow and (squares := _squares(formula, target)):
            return Division(squares, depth=_SHALLOW)
        reads = [read.index for number in formula.folds for read in formula.reads[number]]
        results = tuple(sorted(results, key=lambda d: sum(stride(at, d[0]) == 1 for at in reads)))
    # Long pieces of a few rows at a time, if there are enough of them, stream from memory best.
    tiles, (_, innermost) = target.tiles, results[-1]
    share = math.prod(greatest(size) for _, size in results) // tiles.tasks
    width = max(round_up(min(greatest(innermost), share, tiles.across), tiles.band), tiles.band)
    return Division(spend(results, width), loops, depth=floor_power_of_two(FOLD * 2 // width))


def _row_reduction(formula: Formula, target: Target) -> Division:
    """A task folds some rows, and then loops over the columns that use their totals."""
    tiles, folds = target.tiles, formula.folds
    folded = set().union(*(formula.variables[number] for number in folds))
    split = max((at + 1 for at, (v, _) in enumerate(formula.domain) if v in folded), default=0)
    rows, columns = formula.domain[:split], formula.domain[split:]
    loops = spend(columns, FOLD)
    if rows and not any(_runs_along(formula, *pair) for pair in folds.items()):
        return _across_rows(formula, rows, loops, target)

    lengths = [min(greatest(fold.index), FOLD) for fold in folds.values()]
    if formula.products:
        # All of a task's loads are in flight at once, so the fewer tasks the less waiting.
        height = floor_power_of_two(tiles.matvec // sum(lengths))
        least = max(1, FOLD // sum(lengths))
    else:
        work = max(*lengths, min(math.prod(greatest(size) for _, size in columns), FOLD))
        height = floor_power_of_two(FOLD // work)  # each pass finds its rows in the cache
        least = height if target.threads == 1 else max(1, target.threads * target.vector // work)
    while height > least and count_tasks(spend(rows, height)) < tiles.tasks:
        height //= 2
    return Division(spend(rows, height), loops, depth=FOLD)
