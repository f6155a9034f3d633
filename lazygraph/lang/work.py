"""How many bytes a run of a tile program moves, and how much arithmetic it does."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from ..ir import dtypes, integers
from ..ir.integers import Int, Ranged
from ..ir.region import Region
from ..ir.scalar import Math
from .axes import Axis, Counter, union
from .instructions import (
    Apply,
    ByteDot,
    Dot,
    Load,
    Loop,
    Reduce,
    Scratch,
    Store,
    When,
    flatten,
    walk,
)
from .program import Native, Program


class _Typical(dict[Any, int]):
    """The variables' values, with each counter half way along. Exact for sums over triangles."""

    def __missing__(self, atom: Ranged) -> int:
        start, stop = (integers.evaluate(end, self) for end in (atom.start, atom.stop))
        return (start + stop - 1) // 2 if isinstance(atom, Counter) else start

    def count(self, atom: Ranged) -> float:
        count = max(integers.evaluate(atom.stop - atom.start, self), 0)
        if not isinstance(atom, Axis):
            return count
        # The mean over the trips, or tasks, of which the last may be short.
        owner = next(
            (a for a in reversed(list(integers.terms(atom.start))) if isinstance(a, Counter)), None
        )
        if owner is None or integers.terms(atom.start)[owner] != atom.extent:
            return min(count, atom.extent)
        whole = integers.evaluate(atom.stop - atom.start + owner.expr * atom.extent, self)
        return min(max(whole, 0) / max(self.count(owner), 1), atom.extent)

    def points(self, atoms: Any) -> float:
        total = 1.0
        for atom in atoms:
            total *= self.count(atom)
        return total


def _ranges(index: Int) -> Iterator[Any]:
    """The axes and counters that an address varies with."""
    for atom in integers.leaves(index):
        if isinstance(atom, Counter | Axis):
            yield atom
            yield from _ranges(atom.start)
        elif isinstance(atom, Ranged):
            for axis in atom.value.axes:  # type: ignore[attr-defined]
                yield from _ranges(axis.expr)


@lru_cache(maxsize=256)
def certain_reads(program: Program) -> list[tuple[int, Region]]:
    """Whole stretches of memory that every run reads, each with its parameter's number."""

    def is_fixed(index: Int) -> bool:
        return all(
            isinstance(atom, Counter | Axis) and isinstance(atom.stop, int) and is_fixed(atom.start)
            for atom in integers.leaves(index)
        )

    found: list[tuple[int, Region]] = []
    for load, within in walk(program.body):
        if not isinstance(load, Load) or load.mask or isinstance(load.parameter, Scratch):
            continue
        if any(isinstance(block, When) for block in within) or not is_fixed(load.address):
            continue
        # A region can reach a little further than the address ever does.
        region, atoms = (
            Region.at(load.address, load.dtype.itemsize),
            set(integers.leaves(load.address)),
        )
        ends = ({atom: getattr(atom, end) for atom in atoms} for end in ("least", "greatest"))
        first, last = sorted(
            integers.evaluate(load.address, at) * load.dtype.itemsize for at in ends
        )
        stretch = Region.whole(last + load.dtype.itemsize - first).shifted(first)
        is_known = any(n == load.parameter.number and r.covers(stretch) for n, r in found)
        if 2 * region.nbytes >= stretch.nbytes and not is_known:
            found.append((load.parameter.number, stretch))
    return found


def grows_with(program: Program, counter: Counter) -> bool:
    """Whether the last of a counter's tasks makes more trips round some loop than the first."""

    def trips(loop: Loop, at: int) -> int:
        stop = loop.counter.stop
        return integers.evaluate(
            stop, {a: a.greatest for a in integers.leaves(stop)} | {counter: at}
        )

    loops = (block for block in flatten(program.body) if isinstance(block, Loop))
    return any(trips(loop, counter.greatest) > trips(loop, 0) for loop in loops)


def measure(program: Program, scalars: list[int]) -> tuple[int, int]:
    """Bytes, with each element counted once however often it is loaded, and operations."""
    if isinstance(program, Native):
        return sum(region.nbytes for _, region, _ in program.accesses), 0
    typical = _Typical(zip(program.variables, scalars))
    moved: dict[tuple[int, bool], float] = defaultdict(float)
    flops = 0.0
    for instruction, within in walk(program.body):
        trips = [*program.grid, *(block.counter for block in within if isinstance(block, Loop))]
        if isinstance(instruction, Load | Store):
            key = instruction.parameter.number, isinstance(instruction, Store)
            moved[key] = max(
                moved[key],
                typical.points(set(_ranges(instruction.address))) * instruction.dtype.itemsize,
            )
        elif isinstance(instruction, Dot):
            steps = 4 * instruction.quads.extent if isinstance(instruction, ByteDot) else 1
            flops += 2 * steps * typical.points([*trips, *instruction.axes, instruction.depth])
        elif isinstance(instruction, Reduce) and instruction.dtype in dtypes.FLOATS:
            flops += typical.points([*trips, *union([instruction.axes, instruction.over])])
        elif isinstance(instruction, Apply) and instruction.dtype in dtypes.FLOATS:
            weight = {Math.CAST: 0, Math.BITCAST: 0, Math.WHERE: 0, Math.FMA: 2}.get(
                instruction.op, 1
            )
            flops += weight * typical.points([*trips, *instruction.axes])
    nbytes = 0.0
    for (number, writes), amount in moved.items():
        nbytes += min(
            amount, sum(r.nbytes for n, r, w in program.accesses if (n, w) == (number, writes))
        )
    return round(nbytes), round(flops)
