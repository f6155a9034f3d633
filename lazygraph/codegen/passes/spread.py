"""What a layout is, and its families: vectorised, coalesced, blocked and fragments."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...ir.integers import Int, ceil_div, ceil_power_of_two, log2, round_up
from ...lang.axes import Axes, Axis, left_over
from ...lang.target import Target

WARP = 32
FRAGMENT = 16  # a matrix instruction's rows and depth, and the columns of two of them
WARPGROUP = 4  # warps that share one matrix instruction, with a fragment's rows each
PANEL = 64  # halves in a row of the local memory that a warpgroup multiplies from


@dataclass(frozen=True)
class Digit:
    """Some bits of a thread's number: `thread // stride % size`."""

    size: int = 1
    stride: int = 1

    @staticmethod
    def of(size: int, stride: int) -> Digit:
        """Digits of no bits all get one stride, so that equal layouts compare equal."""
        return Digit(size, stride if size > 1 else 1)

    @property
    def bits(self) -> list[int]:
        """The value of each."""
        return [self.stride << place for place in range(log2(self.size))]

    def read(self, thread: Int) -> Int:
        return thread // self.stride % self.size


class Holder(NamedTuple):
    """Who has a position along one axis."""

    thread: int
    register: int


@dataclass(frozen=True)
class Spread:
    """Position `lane + run * (near + near.size * (repeat + repeats * far))` along one axis.

    A thread holds `repeats` runs of consecutive positions. `near` and `far` tell threads apart.
    """

    repeats: int
    run: int = 1
    near: Digit = Digit()
    far: Digit = Digit()

    @staticmethod
    def covering(extent: int, run: int = 1, near: Digit = Digit(), far: Digit = Digit()) -> Spread:
        return Spread(ceil_div(extent, run * near.size * far.size), run, near, far)

    @property
    def coverage(self) -> int:
        return self.run * self.near.size * self.repeats * self.far.size

    def offset(self, thread: Int, repeat: Int) -> Int:
        """Where one of a thread's runs starts."""
        outer = self.far.read(thread) * self.repeats + repeat
        return (self.near.read(thread) + outer * self.near.size) * self.run

    def holder(self, offset: int) -> Holder:
        rest, lane = divmod(offset, self.run)
        rest, near = divmod(rest, self.near.size)
        far, repeat = divmod(rest, self.repeats)
        return Holder(near * self.near.stride + far * self.far.stride, repeat * self.run + lane)


Layout = dict[Axis, Spread]  # the innermost axis is last, and only it has runs


def project(layout: Layout, axes: Axes) -> Layout:
    return {axis: spread for axis, spread in layout.items() if axis in axes}


def held(layout: Layout) -> int:
    """The elements that each thread has."""
    return math.prod(spread.repeats * spread.run for spread in layout.values())


def thread_bits(layout: Layout) -> list[int]:
    """Those of a thread's number that say which elements it has, lowest first."""
    digits = (digit for spread in layout.values() for digit in (spread.near, spread.far))
    return sorted(bit for digit in digits for bit in digit.bits)


def vectorised(target: Target, order: Axes, itemsize: int = 4, narrows: bool = False) -> Layout:
    """For one thread: runs of several registers, which hide latency without any unrolling.

    A sweep that `narrows` its last run, if it knows how short that is, pads none of them.
    """
    minor, vector, vectors = order[-1], target.vector, target.block.vectors * 4 // max(itemsize, 4)
    run = min(vector * vectors, ceil_power_of_two(minor.extent))
    tolerable = round_up(minor.extent, vector) * 9 // 8  # a longer run may pad by an eighth
    pads = not narrows or left_over(minor, run) is None
    while pads and run > vector and round_up(minor.extent, run) > tolerable:
        run //= 2
    return {axis: Spread.covering(axis.extent, run if axis is minor else 1) for axis in order}


def coalesced(extents: dict[Axis, int], run: int, threads: int, widest: int = WARP) -> Layout:
    """Neighbouring threads take neighbouring runs, then other rows, then the rest of the row."""
    minor = next(reversed(extents))
    runs = ceil_div(extents[minor], run)
    near, used = {}, 1
    for axis, extent in reversed(extents.items()):
        wanted = min(widest, runs) if axis is minor else extent
        near[axis] = Digit.of(min(ceil_power_of_two(wanted), threads // used), used)
        used *= near[axis].size
    far = Digit.of(min(threads // used, ceil_power_of_two(ceil_div(runs, near[minor].size))), used)
    layout = {axis: Spread.covering(extent, 1, near[axis]) for axis, extent in extents.items()}
    return layout | {minor: Spread.covering(extents[minor], run, near[minor], far)}


def blocked(rows: Axis, columns: Axis, run: int, threads: int, is_turned: bool) -> Layout:
    """For a product by multiply-adds, whose pace is that of its loads from local memory.

    If the left operand `is_turned`, a thread has neighbouring rows, and loads several at once.
    Otherwise two threads in a row have the same columns, which halves the time to load those.
    """
    layout = coalesced({rows: rows.extent, columns: columns.extent}, run, threads, WARP // 2)
    down, across = layout[rows], layout[columns]
    if is_turned or down.near.size == 1:
        return layout | {rows: Spread(down.repeats, far=down.near)}
    rest = Digit.of(down.near.size // 2, 2 * across.near.size)
    return {
        rows: replace(down, near=Digit(2, 1), far=rest),
        columns: replace(across, near=Digit.of(across.near.size, 2)),
    }


def fragment_columns(extent: int, warps: Digit, run: int = 2) -> Spread:
    """Four neighbouring threads share each row of a fragment."""
    return Spread.covering(round_up(extent, FRAGMENT * warps.size), run, Digit(4, 1), warps)


def warpgroup_fragments(rows: Axis, columns: Axis, warps: int, run: int) -> Layout:
    """Each warp has one fragment's rows. Spare warpgroups share out whole panels of columns."""
    down = round_up(ceil_div(rows.extent, FRAGMENT), WARPGROUP)
    across = warps // down if columns.extent % (PANEL * warps // down) == 0 else 1
    return {
        rows: Spread(2, 1, Digit(8, 4), Digit(down, WARP)),
        columns: fragment_columns(columns.extent, Digit.of(across, WARP * down), run),
    }


def fragments(rows: Axis, columns: Axis, warps: int, most_down: int) -> Layout:
    """As a matrix instruction leaves its result. Warps go down the rows, and then across."""
    down = min(most_down, ceil_power_of_two(ceil_div(rows.extent, FRAGMENT)))
    across = min(warps // down, ceil_power_of_two(ceil_div(columns.extent, FRAGMENT)))
    height = round_up(rows.extent, FRAGMENT * down)
    return {
        rows: Spread.covering(height, 1, Digit(8, 4), Digit.of(down, WARP)),
        columns: fragment_columns(columns.extent, Digit.of(across, WARP * down)),
    }
