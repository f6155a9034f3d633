"""A kernel as a function for one *team* of a persistent kernel's threads.

A team does what a work-group of the launched kernel would, so the bits are the same. The names in
capitals are macros, which `persistent` defines for each function.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ...ir.dtypes import DType, int64, uint32
from ...ir.integers import round_up
from ...lang.target import HOPPER_TILES
from ..emitter import Array, Code, Register, Space
from .nvidia import NvidiaEmitter

_TEAMS_BARRIER = 15  # each team has one of its own too, numbered from 1


class TeamEmitter(NvidiaEmitter):
    def __init__(self) -> None:
        super().__init__(is_gpu=True)
        self._awaits = self._is_in_prologue = False
        self._common = 0  # bytes

    def allocate(self, space: Space, dtype: DType, count: int) -> Array:
        """What a prologue needs is in common memory, since some teams have none of their own."""
        if space is Space.PRIVATE or (space is Space.LOCAL and not self._is_in_prologue):
            return super().allocate(space, dtype, count)
        nbytes, is_own = round_up(count * dtype.itemsize, 128), space is Space.LOCAL
        array = Array(f"(common + {self._common} + team * {nbytes * is_own})", Space.LOCAL)
        self._common += nbytes * (HOPPER_TILES.teams if is_own else 1)
        return array

    # The record is in local memory, and registers are scarce, so a word is read when it is needed.

    def pointer(self, word: int) -> Array:
        return Array(f"((global uchar *)word_of(record, {word}))", Space.GLOBAL)

    def argument(self, word: int) -> Register:
        return Register(self, (f"word_of(record, {word})",), int64, 1)

    @contextmanager
    def tasks(self, count: Register) -> Iterator[Register]:
        with super().tasks(count) as number:
            # Hide that these never change, or all that follows from them is held across the loop.
            self.line('__asm__ volatile("" : "+r"(thread), "+r"(record));')
            yield number

    def barrier(self) -> None:
        self.asm("bar.sync %0, %1", [], ['"r"(team + 1)', '"n"(THREADS)'], memory=True)

    @contextmanager
    def among_teams(self, count: Register) -> Iterator[Register]:
        self._is_in_prologue = True
        with self.counting("team", count, "TEAMS") as trip:
            yield trip
        self._is_in_prologue = False
        self.asm(f"bar.sync {_TEAMS_BARRIER}, %0", [], ['"n"(TEAMS * THREADS)'], memory=True)

    def await_inputs(self) -> None:
        self._awaits = True
        self.line("meet_keeper();")

    def pinned(self, value: Register) -> Register:
        for word in value.view(uint32).code if value.dtype.itemsize == 4 else ():
            self.line(f'__asm__ volatile("" :: "r"({word}));')
        return value

    def finish(self, name: str, threads: int) -> Code:
        header = [
            f"// {name}",
            "KERNEL(int first, int step, int team, int thread, uint record,",
            "       local uchar *common, local uchar *scratch, global int *error) {",
        ]
        function = "\n".join([*header, *self.entry, *self.lines, "}"])
        return Code(function, threads, self.scratch, common=self._common, awaits=self._awaits)
