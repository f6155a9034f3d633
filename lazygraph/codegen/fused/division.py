"""How a formula is divided among tasks: what a schedule decides, and `tiling` carries out."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from ...ir.integers import Int, Variable, ceil_div, floor_power_of_two, greatest
from .formula import Domain

FOLD = 4096  # elements of a reduced axis in one trip of its loop, on every target


class Block(NamedTuple):
    """A dimension, and how much of it is taken at a time."""

    variable: Variable
    size: Int
    extent: int


Blocks = list[Block]


@dataclass
class Division:
    tasks: Blocks  # the last varies fastest
    loops: Blocks = field(default_factory=list)  # within a task, after its folds
    depth: int = 1  # of one trip round a fold
    uses_dot: bool = False
    has_rows: bool = True  # if not, `dot`'s left operand is a vector
    seams: list[int] = field(default_factory=list)  # if the last dimension is taken in pieces


def count_tasks(blocks: Blocks) -> int:
    return math.prod(ceil_div(greatest(size), block) for _, size, block in blocks)


def spend(domain: Domain, budget: int) -> Blocks:
    """Spend a budget of elements on the dimensions, innermost first."""
    blocks: Blocks = []
    for variable, size in reversed(domain):
        block = max(1, min(greatest(size), budget))
        blocks.insert(0, Block(variable, size, block))
        budget = floor_power_of_two(budget // block)
    return blocks
