"""Where a loop nest has got to, as integer expressions of its counters."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from ...ir import integers
from ...ir.integers import Atom, Int, Variable, leaves
from ...lang.axes import Axes, Axis, axes_of
from ..emitter import Register


@dataclass(frozen=True)
class Coordinate:
    offset: Int  # from the start of the axis
    register: Int = 0  # its number among the positions that this thread holds
    valid: bool = False  # known to be before the axis's end, so that it needs no mask


@dataclass
class Point:
    """Where a sweep has got to. It stands for a vector of elements if `lane` has a range."""

    at: dict[Axis, Coordinate] = field(default_factory=dict)
    lane: Variable = field(default=Variable("lane", 0, 0))
    trips: dict[Atom, Int] = field(default_factory=dict)  # loops seen ahead of where they are
    known: dict[Any, Register] = field(default_factory=dict)  # what was already emitted here

    @property
    def width(self) -> int:
        return self.lane.greatest + 1

    def moved(
        self, axis: Axis, offset: Int, register: Int = 0, run: int = 1, valid: bool = False
    ) -> Point:
        """This point with one more axis placed. A `run` above one makes it a vector along that."""
        lane = Variable("lane", 0, run - 1) if run > 1 else self.lane
        within = lane.expr if run > 1 else 0
        coordinate = Coordinate(offset + within, register + within, valid)
        return Point(self.at | {axis: coordinate}, lane, self.trips)

    def afresh(self) -> Point:
        """The same point for an inner block, whose registers must not be used outside it."""
        return Point(self.at, self.lane, self.trips)

    def resolve(self, index: Int) -> Int:
        """An index with each axis replaced by this point's position on it."""

        def position(atom: Atom) -> Int | None:
            if isinstance(atom, Axis):
                return self.resolve(atom.start) + self.at[atom].offset
            return self.trips.get(atom)

        return integers.substitute(index, position)

    def varies(self, index: Int) -> bool:
        """Whether the lanes may differ in a resolved index."""
        offsets = [index, *(self.at[axis].offset for axis in axes_of(index))]
        return any(self.lane in leaves(offset) for offset in offsets)

    def margins(self, axes: Axes, whole: Collection[Axis] = ()) -> Iterator[Int]:
        """Expressions that are all nonnegative just where the point is valid on these axes.

        The `whole` axes are known not to be cut short in this trip.
        """
        for axis in axes:
            if axis in whole and not self.trips:
                yield axis.extent - 1 - self.at[axis].offset
            elif not self.at[axis].valid:
                yield self.resolve(axis.stop - 1 - axis.expr)
                if not integers.is_nonnegative(axis.start + axis.extent - axis.stop):
                    yield axis.extent - 1 - self.at[axis].offset
