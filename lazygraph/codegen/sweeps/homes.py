"""How the elements of a kept tile lie in its array."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ...ir import integers
from ...ir.integers import Int, ceil_div, round_up
from ...lang.axes import Axis
from ...lang.instructions import Cell, Value
from ..emitter import Array, Space
from ..passes.layout import Layouts
from ..passes.spread import PANEL, Layout
from .points import Point

_UNALLOCATED = Array("", Space.PRIVATE)


@dataclass
class Home:
    """The memory of a kept tile."""

    array: Array
    strides: dict[Axis, int]
    size: int  # in elements
    by_register: bool  # it holds only this thread's elements
    base: Int = 0  # where it starts in the array, which may hold several copies

    def copy(self, number: Int) -> Home:
        return replace(self, base=number * self.size)

    def address(self, point: Point) -> Int:
        address = self.base
        for axis, step in self.strides.items():
            at = point.at[axis]
            address += (at.register if self.by_register else at.offset) * step
        return address


@dataclass
class Swizzled(Home):
    """A matrix of halves in panels of columns, where row `i` has its runs of eight permuted by `i`.

    Eight rows of one column then lie in different banks, with no padding.
    """

    panel: int = 0  # elements from the start of one to the next
    run: int = 2  # rows are reordered so that a thread's columns of a product come in such runs

    def address(self, point: Point) -> Int:
        column, row = (point.at[axis].offset for axis in self.strides)
        if self.run > 2:
            held = row // (4 * self.run) * self.run + row % self.run
            row = held // 2 * 8 + row // self.run % 4 * 2 + held % 2
        run = integers.exclusive_or(column % PANEL // 8, row % 8)
        return self.base + column // PANEL * self.panel + row * PANEL + run * 8 + column % 8


@dataclass
class Panelled(Home):
    """A matrix in panels of columns, so that a block of a product reads consecutive addresses."""

    panel: int = 0  # elements from the start of one to the next

    def address(self, point: Point) -> Int:
        (columns, _), (rows, run) = self.strides.items()
        column = point.at[columns].offset
        return column // run * self.panel + point.at[rows].offset * run + column % run


def arrange(tile: Value | Cell, layout: Layout, layouts: Layouts, is_shared: bool) -> Home:
    """Where a tile's elements would lie, in an array that is yet to be allocated."""
    # There must be room for every position that is visited, by a sweep or by an early copy.
    padded = {axis: max(layouts.padded[axis], spread.coverage) for axis, spread in layout.items()}
    if is_shared and tile in layouts.swizzled:
        rows, columns = layout
        panel = round_up(padded[rows], 8) * PANEL
        size, run = panel * ceil_div(padded[columns], PANEL), layouts.swizzled[tile]
        return Swizzled(_UNALLOCATED, {columns: 1, rows: PANEL}, size, False, panel=panel, run=run)
    if run := layouts.panelled.get(tile, 0):
        rows, columns = layout
        panel = padded[rows] * run
        size = panel * ceil_div(padded[columns], run)
        return Panelled(_UNALLOCATED, {columns: 1, rows: run}, size, False, panel=panel)
    by_register = layouts.threads > 1 and not is_shared
    strides, size = {}, 1
    for axis, spread in reversed(layout.items()):
        strides[axis] = size
        size *= spread.repeats * spread.run if by_register else padded[axis]
        if is_shared and len(strides) == 1 < len(layout):
            size += 16 // tile.dtype.itemsize  # so that a column's elements lie in many banks
    return Home(_UNALLOCATED, strides, size, by_register)
