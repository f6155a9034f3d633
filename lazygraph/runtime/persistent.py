"""Plan a chain of short kernels as one persistent kernel: who runs each, and what to prefetch."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..codegen.opencl.persistent import CHUNK, Persistent, Stream, Turn, teams_for
from ..ir.integers import ceil_div, greatest
from ..lang.work import certain_reads
from .device import HEADER, Kernel, rows

_MIN_ROWS = 8
_MAX_FUNCTIONS = 96  # the driver's compile time grows faster than their number
_MAX_MEAN_BYTES = 32 << 20  # a kernel that moves more than this takes longer than its launch
_LATENCY_BYTES = 16 << 10  # a group could move this much in the least time that a task takes
_AHEAD_BYTES = 20 << 20  # that the L2 cache keeps, of data that is yet to be read


class _Row(NamedTuple):
    kernel: Kernel
    record: int

    @property
    def moved(self) -> int:
        return sum(region.nbytes for _, region, _ in self.kernel.program.accesses)

    @property
    def streamed(self) -> int:
        return sum(region.nbytes for _, region in certain_reads(self.kernel.program))

    @property
    def tasks(self) -> int:
        return greatest(self.kernel.program.tasks)


def chain(
    kernels: Sequence[Kernel], table: np.ndarray, local_bytes: int, units: int
) -> Persistent | None:
    """None if these kernels are better launched one by one."""
    codes = {kernel.code: None for kernel in kernels}
    if len(kernels) < _MIN_ROWS or len(codes) > _MAX_FUNCTIONS:
        return None
    if not all(code.function for code in codes):  # some need a group to themselves
        return None
    words = table.tolist()
    every = [_Row(kernel, at + HEADER) for kernel, (at, _) in zip(kernels, rows(words))]
    if sum(row.moved for row in every) > _MAX_MEAN_BYTES * len(every):
        return None
    if any(teams_for(row.kernel.code) == 1 and row.tasks > units for row in every):
        return None  # its tasks would queue up, where launched they run side by side

    phases: list[list[_Row]] = []
    for row in every:
        phases += [[]] * (not phases or words[row.record - 2])
        phases[-1].append(row)
    functions, turns, counts = {code: n for n, code in enumerate(codes)}, [], [0]
    for phase in phases:
        given = 0
        for row, groups in zip(phase, _share_out(phase, units)):
            turns.append(
                Turn(row.record, functions[row.kernel.code], given % units, groups, counts[-1])
            )
            given += groups
        counts.append(counts[-1] + given)
    program = Persistent(
        list(codes), len(words), turns, list(_streams(phases, counts, words, units))
    )
    return program if program.local_bytes <= local_bytes else None


def _share_out(phase: list[_Row], units: int) -> list[int]:
    """How many groups each row gets. The next always goes to the row that would finish last."""
    shares, sizes = [1] * len(phase), [(row.tasks, row.streamed) for row in phase]

    def wanting(at: int) -> tuple[float, int]:
        (tasks, streamed), code = sizes[at], phase[at].kernel.code
        rounds = ceil_div(tasks, shares[at] * teams_for(code))
        latency = _LATENCY_BYTES + len(code.function)  # a long function is slow to run through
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
