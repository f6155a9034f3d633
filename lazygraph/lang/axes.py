"""The integers that vary within a tile program, and what an index made of them looks like.

Axes have identity, so tiles combine by axis and not by dimension number, and an axis knows where
its valid positions end.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from ..ir import integers
from ..ir.integers import Int, Ranged, Variable

if TYPE_CHECKING:
    from .instructions import Value


class Counter(Ranged):
    """The number of a task, or of a trip round a loop."""


class Axis(Ranged):
    """`extent` positions from `start`, of which those before `stop` are valid."""

    def __init__(self, start: Int, stop: Int, extent: int) -> None:
        super().__init__(start, stop)
        self.extent = extent
        self.greatest = min(self.greatest, integers.greatest(start) + extent - 1)

    @property
    def ceilings(self) -> list[Int]:
        return [self.stop - 1, self.start + (self.extent - 1)]


class Computed(Ranged):
    """An integer tile that is used as an index."""

    def __init__(self, value: Value, start: Int, stop: Int) -> None:
        super().__init__(start, stop)
        self.value = value


Axes = tuple[Axis, ...]


def union(groups: Iterable[Iterable[Axis]]) -> Axes:
    return tuple(dict.fromkeys(axis for group in groups for axis in group))


def left_over(axis: Axis, unit: int) -> int | None:
    """The positions after the last whole unit, if that is known and only the last tile has any."""
    count = axis.stop - axis.start
    rest, is_last = count % unit, integers.greatest(count) <= axis.extent
    return rest if isinstance(rest, int) and (is_last or axis.extent % unit == 0) else None


def volume(axes: Axes) -> int:
    return math.prod(axis.extent for axis in axes)


def axes_of(index: Int) -> Axes:
    return union(
        atom.value.axes if isinstance(atom, Computed) else [atom]
        for atom in integers.leaves(index)
        if isinstance(atom, Axis | Computed)
    )


def at_start(index: Int) -> Int:
    """An index with each axis taken apart, into where it starts and a fresh axis from zero."""
    parts = {axis: axis.start + Axis(0, axis.extent, axis.extent).expr for axis in axes_of(index)}
    return integers.substitute(index, parts.get)


def _run_start(address: Int, axis: Axis, run: int) -> Int | None:
    """The address of any run's first position, if the rest of it follow one by one."""
    runs, lane = Variable("run", 0, (axis.extent - 1) // run), Variable("lane", 0, run - 1)
    moved = integers.substitute(address, {axis: axis.start + runs.expr * run + lane.expr}.get)
    return moved - lane.expr if integers.stride(moved, lane) == 1 else None


def is_contiguous(address: Int, axis: Axis, run: int) -> bool:
    """Whether each run of so many positions, from the start of an axis on, is one in memory."""
    return _run_start(address, axis, run) is not None


def is_aligned_run(address: Int, axis: Axis, run: int) -> bool:
    """Whether those runs also start at multiples of their length."""
    start = _run_start(address, axis, run)
    return start is not None and integers.divisor(at_start(start)) % run == 0


def in_memory_order(axes: Axes, address: Int) -> Axes:
    """The same axes, with the one along which the address is contiguous, if any, last."""
    return tuple(sorted(axes, key=lambda axis: integers.stride(address, axis) == 1))


def values_in(index: Int) -> Iterator[Value]:
    return (atom.value for atom in integers.leaves(index) if isinstance(atom, Computed))
