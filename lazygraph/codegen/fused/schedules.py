"""Divide a formula among tasks, by one of three schedules: map, row reduction, contraction.

Needs: a formula whose folds depend only on a leading part of its domain, the *rows*.
Leaves: a block size for each dimension. The sizes come from the target's table.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from itertools import permutations

from ...ir import dtypes, integers
from ...ir.integers import Int, Variable, ceil_div, greatest, leaves, round_up, stride
from ...lang.target import Target
from ..passes.spread import WARP
from .formula import Decode, Fold, Formula, Read

Domain = tuple[tuple[Variable, Int], ...]
Blocks = list[tuple[Variable, Int, int]]  # a dimension, its size, and how much is taken at a time

_COLUMNS = 64  # side by side in a task that reduces across rows
_CACHED = 1 << 17  # elements of an operand that a core's own cache keeps beside a panel
_FETCHED = 1 << 15  # elements of a tile that is fetched while the one before it is multiplied
_LEAST_RUN = 1 << 17  # elements that a task reads of each weight, if it streams several
_MANY_ROWS = 256
_LEAST_HEIGHT = 32  # of a product's tile, which is halved while there are too few tasks


@dataclass
class Division:
    tasks: Blocks  # the last varies fastest
    loops: Blocks = field(default_factory=list)  # within a task, after its folds
    depth: int = 1  # of one trip round a fold
    uses_dot: bool = False
    has_rows: bool = True  # if not, `dot`'s left operand is a vector


def merge_dimensions(formula: Formula) -> Formula:
    """Make one dimension of two neighbours that every address steps through evenly.

    A product's rows are merged regardless, since a tile of them costs only a division a row.
    """
    for at in reversed(range(1, len(formula.domain))):
        (outer, rows), (inner, columns) = formula.domain[at - 1 : at + 1]
        if not isinstance(columns, int):
            continue
        indices = [formula.address, *(i for term in formula.terms for i in term.indices())]
        is_even = all(_steps_evenly(index, outer, inner, columns) for index in indices)
        if is_even or {outer, inner} <= set(_sides(formula)[0]):
            merged = Variable(outer.name, 0, max(greatest(rows) * columns - 1, 0))
            domain = (
                *formula.domain[: at - 1],
                (merged, rows * columns),
                *formula.domain[at + 1 :],
            )
            formula = replace(_merged(formula, outer, inner, columns, merged.expr), domain=domain)
    return formula


def _steps_evenly(index: Int, outer: Variable, inner: Variable, columns: int) -> bool:
    step = stride(index, inner)
    return step is not None and stride(index, outer) == step * columns


def _merged(formula: Formula, outer: Variable, inner: Variable, columns: int, both: Int) -> Formula:
    def rename(index: Int) -> Int:
        is_even = _steps_evenly(index, outer, inner, columns)
        parts = (0, both) if is_even else (both // columns, both % columns)
        return integers.substitute(index, dict(zip((outer, inner), parts)).get)

    terms = tuple(term.map(rename) for term in formula.terms)
    return replace(formula, terms=terms, address=rename(formula.address))


def _products(formula: Formula) -> list[Fold]:
    return [fold for fold in formula.folds.values() if len(fold.operands) == 2]


def _sides(formula: Formula) -> tuple[list[Variable], list[Variable]]:
    """The dimensions that only a product's left operand has, and those that only its right has."""
    if not (products := _products(formula)):
        return [], []
    left, right = (formula.variables[operand] for operand in products[0].operands)
    rows, columns = left - right, right - left
    return [v for v, _ in formula.domain if v in rows], [
        v for v, _ in formula.domain if v in columns
    ]


def divide(formula: Formula, target: Target) -> Division:
    if not formula.folds:
        division = Division(_squares(formula, target) or _strips(formula, target))
    else:
        division = _contraction(formula, target) or _row_reduction(formula, target)
    if formula.encoding:
        last, whole = formula.domain[-1][0], formula.encoding.format.block
        for blocks in (division.tasks, division.loops):
            blocks[:] = [(v, size, round_up(n, whole) if v == last else n) for v, size, n in blocks]
    return division


def _floor_power_of_two(value: int) -> int:
    return 1 << max(value.bit_length() - 1, 0)


def _spend(domain: Domain, budget: int) -> Blocks:
    """Spend a budget of elements on the dimensions, innermost first."""
    blocks: Blocks = []
    for variable, size in reversed(domain):
        block = max(1, min(greatest(size), budget))
        blocks.insert(0, (variable, size, block))
        budget = _floor_power_of_two(budget // block)
    return blocks


def _squares(formula: Formula, target: Target) -> Blocks | None:
    """For a lone thread's map that transposes, so that it reads and writes whole cache lines."""
    reads = [term.index for term in formula.terms if isinstance(term, Read)]
    wide = [v for v, size in formula.domain if greatest(size) >= target.least_turned]
    for across, along in permutations(wide if target.threads == 1 else (), 2):
        turns = (stride(at, along) == 1 and stride(at, across) not in (0, 1) for at in reads)
        if stride(formula.address, across) == 1 and any(turns):
            # Long reads matter most, so a tile is squarer if some of them run across.
            is_mixed = any(stride(at, across) == 1 and stride(at, along) for at in reads)
            sides = {across: _COLUMNS * (1 + is_mixed), along: _COLUMNS * (1 if is_mixed else 4)}
            return [(v, size, sides.get(v, 1)) for v, size in formula.domain]
    return None


def _strips(formula: Formula, target: Target) -> Blocks:
    """A lone thread takes the whole of a short interleaved dimension, like an image's channels."""
    reads = [term.index for term in formula.terms if isinstance(term, Read)]

    def is_interleaved(dimension: tuple[Variable, Int]) -> bool:
        variable, size = dimension
        steps = ((stride(at, variable), stride(at, formula.domain[-1][0])) for at in reads)
        return target.threads == 1 and greatest(size) < target.vector and (1, size) in steps

    return _spend(tuple(sorted(formula.domain, key=is_interleaved)), target.tiles.map)


def _count(blocks: Blocks) -> int:
    return math.prod(ceil_div(greatest(size), block) for _, size, block in blocks)


def _contraction(formula: Formula, target: Target) -> Division | None:
    """For a product with a matrix on each side, or with a packed one on the right."""
    if not (products := _products(formula)):
        return None
    first, second = products[0].operands
    rows, columns = (side[-1:] for side in _sides(formula))
    packed = any(
        isinstance(read, Decode) or not integers.is_linear(read.index)
        for read in formula.reads[second]
    )
    in_bytes = all(isinstance(formula.terms[operand], Decode) for operand in (first, second))
    if columns and in_bytes and target.threads > 1:
        depth = min(greatest(products[0].index), target.tiles.fold)
        width = max(2, _floor_power_of_two(2 * target.tiles.matvec // (depth * len(products))))
        # While tasks are few they are narrowed, as far as one column for each warp.
        wanted = (columns[0].greatest + 1) // target.tiles.tasks
        while width > max(wanted, target.threads // WARP):
            width //= 2
        blocks = [(v, size, width if v in columns else 1) for v, size in reversed(formula.domain)]
        return Division(blocks, depth=target.tiles.fold, uses_dot=True, has_rows=False)
    if not columns or not (rows or (packed and target.panel > 1)):
        return None

    half = formula.terms[first].dtype in dtypes.HALVES
    height, width, depth = target.tiles.matmul_half if half else target.tiles.matmul
    if target.panel > 1 and any(isinstance(read, Decode) for read in formula.reads[second]):
        height, width, most = target.tiles.matmul_bytes
        depth = most if in_bytes else depth
        if in_bytes and not rows and len(products) > 1:  # memory is slow to change streams
            width *= _floor_power_of_two(_LEAST_RUN // (width * greatest(products[0].index)))
    if target.threads > 1:
        width = _floor_power_of_two(width // len(products))  # they share the registers
    # Neighbouring tasks share a block of the right operand, which is usually the larger.
    grid = _Grid(formula.domain[::-1], rows, columns, height, width)
    if target.threads == 1 and rows and not (half or packed):
        depth = _fit_to_caches(grid, formula, target)
    else:
        grid.shorten(target.tiles.tasks)
    runs = (integers.period(read.index, products[0].variable) for read in formula.reads[first])
    if target.threads == 1 and (run := next(runs, None)) and run <= 2 * depth:
        depth = round_up(depth, run)  # so that each trip takes whole runs of the left operand
    return Division(grid.blocks, depth=depth, uses_dot=True, has_rows=bool(rows))


@dataclass
class _Grid:
    """A product's tasks, while their tile is being chosen."""

    order: Domain
    rows: list[Variable]  # the one dimension that a tile goes down, if there is one
    columns: list[Variable]
    height: int
    width: int

    @property
    def blocks(self) -> Blocks:
        sizes = dict.fromkeys(self.rows, self.height) | dict.fromkeys(self.columns, self.width)
        return [(variable, size, sizes.get(variable, 1)) for variable, size in self.order]

    def shorten(self, tasks: int, least: int = _LEAST_HEIGHT) -> None:
        while _count(self.blocks) < tasks and self.height >= 2 * least:
            self.height //= 2


def _fit_to_caches(grid: _Grid, formula: Formula, target: Target) -> int:
    """For a lone thread that copies each tile of the right operand. Gives the depth of one."""
    product, tiles, (row,), (column,) = _products(formula)[0], target.tiles, grid.rows, grid.columns
    rows, columns, length = row.greatest + 1, column.greatest + 1, greatest(product.index)
    left, right = (formula.reads[operand] for operand in product.operands)
    # Copying a narrow panel of long rows would wait for each row's lines in turn.
    narrow, in_rows = grid.width, all(stride(read.index, column) == 1 for read in right)
    if columns <= 2 * narrow:
        grid.width = 2 * narrow  # so that the left operand is read once
    elif in_rows and tiles.matmul_wide:
        grid.height, grid.width = tiles.matmul_wide.rows, tiles.matmul_wide.columns
        # For more tasks, narrow the tile if the left operand stays in the cache; else shorten it.
        if length * rows > _CACHED:
            grid.shorten(4 * tiles.tasks, least=grid.width // 2 + 1)
        elif _count(grid.blocks) < tiles.tasks:
            grid.width = narrow

    # A shallow tile is fetched in time. A deep one costs less, if many long rows share its wait,
    # or if there are so few that the operands change places.
    is_turned = any(stride(read.index, row) == 1 for read in left)
    is_deep = not is_turned and (rows >= _MANY_ROWS if in_rows else 4 * rows <= narrow)
    shallow = _floor_power_of_two(_FETCHED // min(grid.width, columns))
    depth = tiles.matmul.depth if is_deep else min(shallow, tiles.matmul.depth)

    # One matrix of a batch at a time, and its smaller operand is the one that is read again.
    down, across = _sides(formula)
    sides = [*down, *across] if length * columns <= _CACHED < length * rows else [*across, *down]
    grid.order = tuple(
        sorted(formula.domain, key=lambda d: d[0] in sides and 1 + sides.index(d[0]))
    )
    grid.shorten(tiles.tasks)
    side = 1 if stride(formula.address, column) == 1 else target.vector  # if it transposes
    grid.height = _even_share(rows, grid.height, math.lcm(target.block[0], side))
    return depth


def _even_share(size: int, most: int, unit: int) -> int:
    """A block that cuts a size into as few parts as `most` does, but into equal ones."""
    return round_up(ceil_div(size, ceil_div(size, most)), unit)


def _runs_along(formula: Formula, number: int, fold: Fold) -> bool:
    """Whether the last matrix that a fold reads is contiguous in the dimension that it reduces."""
    matrices = [r for r in formula.reads[number] if set(leaves(r.index)) > {fold.variable}]
    return any(stride(read.index, fold.variable) in (1, -1) for read in matrices[-1:])


def _row_reduction(formula: Formula, target: Target) -> Division:
    tiles, folds = target.tiles, formula.folds
    folded = set().union(*(formula.variables[number] for number in folds))
    split = max((at + 1 for at, (v, _) in enumerate(formula.domain) if v in folded), default=0)
    rows, columns = formula.domain[:split], formula.domain[split:]
    loops = _spend(columns, tiles.fold)
    if rows and not any(_runs_along(formula, *pair) for pair in folds.items()):
        # Long pieces of a few rows at a time, if there are enough of them, stream from memory best.
        share = math.prod(greatest(size) for _, size in rows) // tiles.tasks
        longest = min(greatest(rows[-1][1]), share, tiles.across)
        width = max(round_up(longest, _COLUMNS), _COLUMNS)
        return Division(
            _spend(rows, width), loops, depth=_floor_power_of_two(tiles.fold * 2 // width)
        )

    lengths = [min(greatest(fold.index), tiles.fold) for fold in folds.values()]
    if any(len(fold.operands) == 2 for fold in folds.values()):
        # All of a task's loads are in flight at once, so the fewer tasks the less waiting.
        height = _floor_power_of_two(tiles.matvec // sum(lengths))
        least = max(1, tiles.fold // sum(lengths))
    else:
        work = max(*lengths, min(math.prod(greatest(size) for _, size in columns), tiles.fold))
        height = _floor_power_of_two(tiles.fold // work)  # each pass finds its rows in the cache
        least = height if target.threads == 1 else max(1, target.threads * target.vector // work)
    while height > least and _count(_spend(rows, height)) < tiles.tasks:
        height //= 2
    return Division(_spend(rows, height), loops, depth=tiles.fold)
