"""Estimates of a tile program's work: the bytes that it moves, and the arithmetic that it does."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from ..ir import dtypes, integers
from ..ir.integers import Int, Ranged
from ..ir.region import Region
from ..ir.scalar import Math
from .axes import Axis, Computed, Counter, union
from .instructions import (
    Apply,
    ByteDot,
    Dot,
    Instruction,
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

_OPERATIONS = {Math.CAST: 0, Math.BITCAST: 0, Math.WHERE: 0, Math.FMA: 2}  # the others count as one


class Work(NamedTuple):
    nbytes: int  # each element counts once, however often it is loaded
    flops: int


class Stretch(NamedTuple):
    parameter: int  # its number
    region: Region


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
        counters = [term for term in integers.terms(atom.start) if isinstance(term, Counter)]
        owner = counters[-1] if counters else None
        if owner is None or integers.terms(atom.start)[owner] != atom.extent:
            return min(count, atom.extent)
        whole = integers.evaluate(atom.stop - atom.start + owner.expr * atom.extent, self)
        return min(max(whole, 0) / max(self.count(owner), 1), atom.extent)

    def points(self, atoms: Iterable[Ranged]) -> float:
        return math.prod(map(self.count, atoms))


def _ranges(index: Int) -> Iterator[Ranged]:
    """The axes and counters that an address varies with."""
    for atom in integers.leaves(index):
        if isinstance(atom, Counter | Axis):
            yield atom
            yield from _ranges(atom.start)
        elif isinstance(atom, Computed):
            for axis in atom.value.axes:
                yield from _ranges(axis.expr)


def measure(program: Program, scalars: list[int]) -> Work:
    """Of a run with these values of the variables."""
    if isinstance(program, Native):
        return Work(sum(access.region.nbytes for access in program.accesses), 0)
    typical, flops = _Typical(zip(program.variables, scalars)), 0.0
    for instruction, within in walk(program.body):
        trips = [*program.grid, *(block.counter for block in within if isinstance(block, Loop))]
        flops += typical.points(trips) * _flops(instruction, typical)
    return Work(round(_moved(program, typical)), round(flops))


def _moved(program: Program, typical: _Typical) -> float:
    """Each parameter's largest load and largest store, as far as their regions allow."""
    largest: dict[tuple[int, bool], float] = defaultdict(float)
    for access in flatten(program.body):
        if isinstance(access, Load | Store):
            key = access.parameter.number, isinstance(access, Store)
            nbytes = typical.points(set(_ranges(access.address))) * access.dtype.itemsize
            largest[key] = max(largest[key], nbytes)
    reach: dict[tuple[int, bool], int] = defaultdict(int)
    for parameter, region, writes in program.accesses:
        reach[parameter, writes] += region.nbytes
    return sum(min(nbytes, reach[key]) for key, nbytes in largest.items())


def _flops(instruction: Instruction, typical: _Typical) -> float:
    """Each time that it runs."""
    if isinstance(instruction, Dot):
        steps = 4 * instruction.quads.extent if isinstance(instruction, ByteDot) else 1
        return 2 * steps * typical.points([*instruction.axes, instruction.depth])
    if isinstance(instruction, Reduce) and instruction.dtype in dtypes.FLOATS:
        return typical.points(union([instruction.axes, instruction.over]))
    if isinstance(instruction, Apply) and instruction.dtype in dtypes.FLOATS:
        return _OPERATIONS.get(instruction.op, 1) * typical.points(instruction.axes)
    return 0


def grows_with(program: Program, counter: Counter) -> bool:
    """Whether the last of a counter's tasks makes more trips round some loop than the first."""

    def trips(loop: Loop, at: int) -> int:
        others = {atom: atom.greatest for atom in integers.leaves(loop.counter.stop)}
        return integers.evaluate(loop.counter.stop, others | {counter: at})

    loops = (block for block in flatten(program.body) if isinstance(block, Loop))
    return any(trips(loop, counter.greatest) > trips(loop, 0) for loop in loops)


@lru_cache(maxsize=256)
def certain_reads(program: Program) -> list[Stretch]:
    """Whole stretches of memory of which every run reads at least half."""
    found: list[Stretch] = []
    for load, within in walk(program.body):
        if not isinstance(load, Load) or load.mask or isinstance(load.parameter, Scratch):
            continue
        if any(isinstance(block, When) for block in within) or not _is_fixed(load.address):
            continue
        number, span = load.parameter.number, _span(load)
        is_known = any(other == number and region.covers(span) for other, region in found)
        if 2 * Region.at(load.address, load.dtype.itemsize).nbytes >= span.nbytes and not is_known:
            found.append(Stretch(number, span))
    return found


def _is_fixed(index: Int) -> bool:
    """Whether it goes through the same values in every run."""
    return all(
        isinstance(atom, Counter | Axis) and isinstance(atom.stop, int) and _is_fixed(atom.start)
        for atom in integers.leaves(index)
    )


def _span(load: Load) -> Region:
    """From the first element to the last. The load's own region can reach a little further."""
    atoms, size = set(integers.leaves(load.address)), load.dtype.itemsize
    ends = {atom: atom.least for atom in atoms}, {atom: atom.greatest for atom in atoms}
    first, last = sorted(integers.evaluate(load.address, end) * size for end in ends)
    return Region.whole(last + size - first).shifted(first)
