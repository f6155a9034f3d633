"""The schedule of a product: a task for each tile of the result, and a loop over the depth.

The tile starts as the target's table gives it, and is then fitted to the operands' shapes.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from ...ir import dtypes, integers
from ...ir.integers import (
    Variable,
    ceil_div,
    floor_power_of_two,
    greatest,
    is_linear,
    round_up,
    stride,
)
from ...lang.target import ProductTile, Target
from ..passes.spread import FRAGMENT, WARP
from .division import FOLD, Block, Blocks, Division, count_tasks
from .formula import Decode, Domain, Formula

_CACHED = 1 << 17  # elements of an operand that a core's own cache keeps beside a panel
_FETCHED = 1 << 15  # elements of a tile that is fetched while the one before it is multiplied
_LEAST_RUN = 1 << 17  # elements that a task reads of each weight, if it streams several
_MANY_ROWS = 256  # of the left operand, that make it worth waiting for a deep tile of the right
_LEAST_HEIGHT = 32  # of a product's tile, which is halved while there are too few tasks


def contraction(formula: Formula, target: Target) -> Division | None:
    """None unless the product has a matrix on each side, or a packed one on the right."""
    rows, columns = (side[-1:] for side in formula.sides)
    if not columns:
        return None
    if target.threads > 1 and _is_in_bytes(formula):
        return _row_of_bytes(formula, target)
    product, is_alone = formula.products[0], target.threads == 1
    left, right = (formula.reads[operand] for operand in product.operands)
    is_packed = any(isinstance(read, Decode) or not is_linear(read.index) for read in right)
    if not rows and not (is_packed and target.panel > 1):
        return None

    height, width, depth = _tile_from_table(formula, target)
    # Neighbouring tasks share a block of the right operand, which is usually the larger.
    grid = _Grid(formula.domain[::-1], rows, columns, height, width)
    if not is_alone:
        depth *= _fit_to_processors(grid, target)
        if not _is_in_halves(formula):
            grid.heighten(target.processors)
    elif rows and not (is_packed or _is_in_halves(formula)):
        depth = _fit_to_caches(grid, formula, target)
    else:
        grid.shorten(target.tiles.tasks)
    run = integers.period(left[0].index, product.variable) if left else None
    if is_alone and run and run <= 2 * depth:
        depth = round_up(depth, run)  # so that each trip takes whole runs of the left operand
    return Division(grid.blocks, depth=depth, uses_dot=True, has_rows=bool(rows))


def _is_in_bytes(formula: Formula) -> bool:
    return all(isinstance(formula.terms[at], Decode) for at in formula.products[0].operands)


def _is_in_halves(formula: Formula) -> bool:
    return formula.terms[formula.products[0].operands[0]].dtype in dtypes.HALVES


def _row_of_bytes(formula: Formula, target: Target) -> Division:
    """A group's task multiplies one row of rounded inputs by a few columns of each weight."""
    tiles, products, column = target.tiles, formula.products, formula.sides.columns[-1]
    depth = min(greatest(products[0].index), FOLD)
    width = max(2, floor_power_of_two(2 * tiles.matvec // (depth * len(products))))
    # While tasks are few they are narrowed, as far as one column for each warp.
    while width > max((column.greatest + 1) // tiles.tasks, target.threads // WARP):
        width //= 2
    blocks = [Block(v, size, width if v == column else 1) for v, size in reversed(formula.domain)]
    return Division(blocks, depth=FOLD, uses_dot=True, has_rows=False)


def _tile_from_table(formula: Formula, target: Target) -> ProductTile:
    tiles, products = target.tiles, formula.products
    height, width, depth = tiles.matmul_half if _is_in_halves(formula) else tiles.matmul
    weights = formula.reads[products[0].operands[1]]
    if target.panel > 1 and any(isinstance(read, Decode) for read in weights):
        height, width = tiles.matmul_bytes.rows, tiles.matmul_bytes.columns
        if _is_in_bytes(formula):
            depth = tiles.matmul_bytes.depth
            if not formula.sides.rows and len(products) > 1:  # memory is slow to change streams
                width *= floor_power_of_two(_LEAST_RUN // (width * greatest(products[0].index)))
    if target.threads > 1:
        width = floor_power_of_two(width // len(products))  # they share the registers
    return ProductTile(height, width, depth)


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
        return [Block(variable, size, sizes.get(variable, 1)) for variable, size in self.order]

    def shorten(self, tasks: int, least: int = _LEAST_HEIGHT) -> None:
        """Halve the tile's height until there are so many tasks."""
        while count_tasks(self.blocks) < tasks and self.height >= 2 * least:
            self.height //= 2

    def heighten(self, processors: int) -> None:
        """By half, if then no processor has a second task."""
        taller = replace(self, height=self.height * 3 // 2)
        fits = count_tasks(taller.blocks) <= processors < count_tasks(self.blocks)
        if fits and taller.height % FRAGMENT == 0:
            self.height = taller.height


def _fit_to_processors(grid: _Grid, target: Target) -> int:
    """Halve a group's tile while tasks are few. Gives how much deeper it can then be."""
    (row,), (column,), room = grid.rows, grid.columns, grid.height + grid.width

    def sides() -> tuple[int, int]:
        height, width = min(grid.height, row.greatest + 1), min(grid.width, column.greatest + 1)
        return round_up(height, FRAGMENT), round_up(width, FRAGMENT)

    while count_tasks(grid.blocks) < target.tiles.tasks and max(sides()) > FRAGMENT:
        height, width = sides()
        if height >= width:
            grid.height //= 2
        else:
            grid.width //= 2
    return min(floor_power_of_two(room // sum(sides())), target.tiles.deeper)


def _fit_to_caches(grid: _Grid, formula: Formula, target: Target) -> int:
    """For a lone thread that copies each tile of the right operand. Gives the depth of one."""
    product, tiles, (row,), (column,) = formula.products[0], target.tiles, grid.rows, grid.columns
    rows, columns, length = row.greatest + 1, column.greatest + 1, greatest(product.index)
    left, right = (formula.reads[operand] for operand in product.operands)
    # Copying a narrow panel of long rows would wait for each row's lines in turn.
    narrow, in_rows = grid.width, all(stride(read.index, column) == 1 for read in right)
    deepest = tiles.matmul.depth
    if columns <= 2 * narrow:
        grid.width = 2 * narrow  # so that the left operand is read once
    elif in_rows and tiles.matmul_wide:
        grid.height, grid.width, deepest = tiles.matmul_wide
        # For more tasks, narrow the tile if the left operand stays in the cache; else shorten it.
        if length * rows > _CACHED:
            grid.shorten(4 * tiles.tasks, least=grid.width // 2 + 1)
        elif count_tasks(grid.blocks) < tiles.tasks:
            grid.width = narrow

    # A shallow tile is fetched in time. A deep one costs less, if many long rows share its wait,
    # or if there are so few that the operands change places.
    is_turned = any(stride(read.index, row) == 1 for read in left)
    is_deep = not is_turned and (rows >= _MANY_ROWS or (not in_rows and 4 * rows <= narrow))
    shallow = floor_power_of_two(_FETCHED // min(grid.width, columns))
    depth = deepest if is_deep else min(shallow, deepest)

    # One matrix of a batch at a time, and its smaller operand is the one that is read again.
    down, across = formula.sides
    sides = [*down, *across] if length * columns <= _CACHED < length * rows else [*across, *down]
    sizes = dict(formula.domain)
    batch = [variable for variable in sizes if variable not in sides]
    grid.order = tuple((variable, sizes[variable]) for variable in (*batch, *sides))
    grid.shorten(tiles.tasks)
    side = 1 if stride(formula.address, column) == 1 else target.vector  # if it transposes
    grid.height = _even_share(rows, grid.height, math.lcm(target.block.rows, side))
    return depth


def _even_share(size: int, most: int, unit: int) -> int:
    """A block that cuts a size into as few parts as `most` does, but into equal ones."""
    return round_up(ceil_div(size, ceil_div(size, most)), unit)
