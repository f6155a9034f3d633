"""Plan a chain of short kernels as one persistent kernel: who runs each, and what to prefetch."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..codegen.emitter import Code
from ..codegen.lower import lower
from ..codegen.opencl.persistent import CHUNK, Persistent, Stream, Turn, teams_for
from ..codegen.opencl.team import TeamEmitter
from ..ir.integers import ceil_div, greatest
from ..ir.region import Region
from ..lang.program import Footprint, Program
from ..lang.work import certain_reads, measure
from .device import Device, Kernel
from .table import HEADER, WAITS, rows

_MIN_ROWS = 8
_MAX_FUNCTIONS = 96  # the driver's compile time grows faster than their number
_MAX_MEAN_BYTES = 32 << 20  # a kernel that moves more than this takes longer than its launch
_LATENCY_BYTES = 16 << 10  # a group could move this much in the least time that a task takes
_AHEAD_BYTES = 26 << 20  # that the L2 cache keeps, of data that is yet to be read


class _Row(NamedTuple):
    kernel: Kernel
    record: int

    def spans(self, words: list[int]) -> Iterator[Footprint]:
        """For each of its accesses, a stretch of this table's addresses that holds it."""
        for number, region, writes in self.kernel.program.accesses:
            start = words[self.record + number] + region.start
            yield Footprint(number, Region.whole(region.stop - region.start).shifted(start), writes)

    @property
    def streamed(self) -> int:
        return sum(region.nbytes for _, region in certain_reads(self.kernel.program))

    @property
    def tasks(self) -> int:
        return greatest(self.kernel.program.tasks)


def chain(
    device: Device, kernels: Sequence[Kernel], table: np.ndarray, units: int
) -> Persistent | None:
    """None if these kernels are better launched one by one."""
    words = table.tolist()
    every = [_Row(kernel, at + HEADER) for kernel, (at, _) in zip(kernels, rows(words))]
    if not _gains(every, units):
        return None
    phases: list[list[_Row]] = []
    for row in every:
        if not phases or words[row.record - HEADER + WAITS]:
            phases.append([])
        phases[-1].append(row)
    codes = {
        program: lower(program, device.target, TeamEmitter(), settled)
        for program, settled in _settled(phases, words).items()
    }
    turns, counts = _turns(phases, codes, units)
    streams = list(_streams(phases, counts, words, units))
    whole = Persistent(list(codes.values()), len(words), turns, streams)
    return whole if whole.local_bytes <= device.target.local_bytes else None


def _turns(
    phases: list[list[_Row]], codes: dict[Program, Code], units: int
) -> tuple[list[Turn], list[int]]:
    """One for each row; and the counter's value at the start of each phase, and at the end."""
    functions, turns, counts = {program: n for n, program in enumerate(codes)}, [], [0]
    for phase in phases:
        given, previous = 0, counts[max(len(counts) - 2, 0)]
        for row, groups in zip(phase, _share_out(phase, codes, units)):
            program = row.kernel.program
            turn = Turn(
                row.record,
                pointers=len(program.parameters),
                function=functions[program],
                first_group=given % units,
                groups=groups,
                opens=previous if codes[program].awaits else 0,
                needed=counts[-1],
            )
            turns.append(turn)
            given += groups
        counts.append(counts[-1] + given)
    return turns, counts


def _gains(every: list[_Row], units: int) -> bool:
    codes = {row.kernel.code for row in every}
    return (
        len(every) >= _MIN_ROWS
        and len(codes) <= _MAX_FUNCTIONS
        and all(code.is_divisible for code in codes)
        and sum(_most_moved(row.kernel.program) for row in every) <= _MAX_MEAN_BYTES * len(every)
        # Otherwise a row's tasks would queue up, where launched they run side by side.
        and all(teams_for(row.kernel.code) > 1 or row.tasks <= units for row in every)
    )


@lru_cache(maxsize=256)
def _most_moved(program: Program) -> int:
    """Bytes. A gather counts for what it takes, and not for all that it could."""
    return measure(program, [variable.greatest for variable in program.variables]).nbytes


def _settled(phases: list[list[_Row]], words: list[int]) -> dict[Program, set[int]]:
    """Each program's parameters that the phase before it never writes, wherever it is called."""
    settled: dict[Program, set[int]] = {}
    for before, phase in pairwise([[], *phases]):
        written = [region for row in before for _, region, writes in row.spans(words) if writes]
        for row in phase:
            program = row.kernel.program
            numbers = settled.setdefault(program, set(range(len(program.parameters))))
            spans = row.spans(words)
            numbers -= {n for n, region, _ in spans if any(map(region.overlaps, written))}
    return settled


def _share_out(phase: list[_Row], codes: dict[Program, Code], units: int) -> list[int]:
    """How many groups each row gets. The next always goes to the row that would finish last."""
    shares, sizes = [1] * len(phase), [(row.tasks, row.streamed) for row in phase]

    def wanting(at: int) -> tuple[float, int]:
        (tasks, streamed), code = sizes[at], codes[phase[at].kernel.program]
        rounds = ceil_div(tasks, shares[at] * teams_for(code))
        latency = _LATENCY_BYTES + len(code.source)  # a long function is slow to run through
        return -(rounds * latency + streamed / shares[at]), at

    waiting = sorted(wanting(at) for at, row in enumerate(phase) if row.tasks > 1)
    for _ in range(units - len(phase)):
        if waiting:
            _, at = heapq.heappop(waiting)
            shares[at] += 1
            if shares[at] < sizes[at][0]:
                heapq.heappush(waiting, wanting(at))
    return shares


def _streams(
    phases: list[list[_Row]], counts: list[int], words: list[int], units: int
) -> Iterator[Stream]:
    """What each phase reads, unless an earlier one wrote it. The smallest come first.

    `counts` has the counter's value at the start of each phase.
    """
    written: set[int] = set()
    starts, fetched, oldest, chunks = [], 0, 0, 0  # `starts` has `fetched` as of each phase
    for number, phase in enumerate(phases):
        reads = [
            (region.nbytes, row.record + parameter, region.start)
            for row in phase
            for parameter, region in certain_reads(row.kernel.program)
            if words[row.record + parameter] not in written and region.stop < 1 << 31
        ]
        share = min(1.0, _AHEAD_BYTES / max(sum(nbytes for nbytes, _, _ in reads), 1))
        starts.append(fetched)
        for whole, pointer, offset in sorted(reads):
            nbytes = int(whole * share)
            for done in range(0, nbytes, _AHEAD_BYTES // 4):
                part = min(nbytes - done, _AHEAD_BYTES // 4)
                fetched += part
                while fetched - starts[oldest] > _AHEAD_BYTES:
                    oldest += 1
                window = counts[oldest], counts[number + 1]
                yield Stream(pointer, offset + done, part, chunks % units, *window)
                chunks += ceil_div(part, CHUNK)
        written |= {words[row.record + n] for row in phase for n in row.kernel.program.written}
