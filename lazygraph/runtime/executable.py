"""A schedule with its kernels compiled, ready to run on any buffers of the right sizes.

The steps of one device that follow each other become a table: a row for each, holding its argument
record. Only a *frame* of addresses and run-time integers changes from run to run, and each word of
a table is one word of the frame plus a constant.
"""

from __future__ import annotations

import copy
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from ..ir import integers
from ..ir.integers import Expr, Int
from ..ir.origin import Origin
from ..lang.program import Native
from ..lang.work import measure
from ..schedule import Schedule
from ..settings import settings
from . import faults, profile
from .device import HEADER, Buffer, Check, Demand, Device, Failures, Kernel, rows
from .interrupts import Uninterrupted

Given = Collection[tuple[int, Buffer]]  # slots, each with its buffer


@dataclass
class _Table:
    device: Device
    steps: list[int]
    kernels: list[Kernel]
    sources: np.ndarray  # the frame's word that each word starts from
    addends: np.ndarray
    checks: list[Check]
    collectives: list[int]  # among its steps

    def words(self, frame: Frame) -> np.ndarray:
        return frame.array[self.sources] + self.addends


class _Transfer(NamedTuple):
    target: int
    source: int


class _Poison(NamedTuple):
    slot: int


class Frame:
    """The words of a run. Whoever runs often on much the same buffers keeps one of their own."""

    __slots__ = ("array", "buffers", "statuses", "words")

    def __init__(self, size: int, buffers: Given) -> None:
        self.array, self.buffers = np.zeros(size, np.int64), buffers
        self.statuses = {slot: buffer.status for slot, buffer in buffers}
        self.words = self.array.data  # sets one word several times faster than the array does


class Executable:
    def __init__(self, schedule: Schedule, order: Sequence[int] | None = None) -> None:
        self.schedule = schedule
        slots = list(enumerate(schedule.slots))
        self.fresh = [n for n, slot in slots if slot.given is None and slot.kept is not None]
        # What a run allocates: a buffer for each fresh slot, then an arena for each device.
        self._owners: list[Any] = [*self.fresh, *schedule.arenas]
        sizes = [(schedule.slots[n].device, schedule.slots[n].nbytes) for n in self.fresh]
        sizes += schedule.arenas.items()
        # The frame: 0, an address for each of those and each given slot, then the integers.
        given = [number for number, slot in slots if slot.given is not None]
        self._word = {owner: at for at, owner in enumerate([*self._owners, *given], 1)}
        self._allocations = [(word, *size) for word, size in enumerate(sizes, 1)]
        self._integers: dict[Expr, int] = {}
        self._parts = list(self._divide(range(len(schedule.steps)) if order is None else order))
        self._frame = self.frame(())
        accesses = (access for step in schedule.steps for access in step.accesses)
        self._written = {access.slot for access in accesses if access.writes} & self._word.keys()
        self._demands = [Demand() for _ in self.fresh]
        self._is_asynchronous = any(slot.device.is_asynchronous for _, slot in slots)
        self._can_fail = any(isinstance(part, _Table) and part.checks for part in self._parts)
        self._origins: Sequence[Origin | None] = [None] * len(schedule.graph)
        # One native call that leaves nothing to note cannot be torn by Ctrl-C.
        is_plain = [isinstance(x, _Table) and not (x.checks or x.collectives) for x in self._parts]
        self._is_atomic = is_plain == [True] and not self._is_asynchronous

    def located(self, origins: Iterable[Origin | None]) -> Executable:
        """One whose errors name these lines. Programs of one structure share all else."""
        if not self._can_fail:
            return self
        located = copy.copy(self)
        located._origins = list(origins)
        return located

    def _divide(self, order: Sequence[int]) -> Iterator[_Table | _Transfer | _Poison]:
        steps, slots = self.schedule.steps, self.schedule.slots
        freed: dict[int, list[int]] = defaultdict(list)  # the temporaries that a step uses last
        if settings.poison:
            last = {slot: number for number in order for slot, _ in steps[number].pointers}
            for slot, number in last.items():
                freed[number] += [slot] * (slots[slot].offset is not None)
        work: list[int | _Transfer | _Poison] = []
        for number in order:
            step = steps[number]
            work.append(number if step.program else _Transfer(*(s for s, _ in step.pointers)))
            work += map(_Poison, freed.get(number, ()))

        def device_of(item: int | _Transfer | _Poison) -> Device | None:
            return slots[steps[item].pointers[0][0]].device if isinstance(item, int) else None

        for device, group in groupby(work, device_of):
            items: list[Any] = list(group)
            if device is None:
                yield from items
            else:
                yield from (self._table(device, run) for run in self._cut_at_collectives(items))

    def _is_collective(self, number: int) -> bool:
        program = self.schedule.steps[number].program
        return isinstance(program, Native) and program.is_collective

    def _cut_at_collectives(self, steps: list[int]) -> Iterator[list[int]]:
        """A collective must know which rows have failed, and a table tells only when it ends."""
        start, can_fail = 0, False
        for at, number in enumerate(steps):
            if can_fail and self._is_collective(number):
                yield steps[start:at]
                start, can_fail = at, False
            program = self.schedule.steps[number].program
            can_fail |= program is not None and program.can_fail
        yield steps[start:]

    def _place(self, slot: int) -> tuple[Any, int]:
        """The owner of the buffer that a slot lies in, which is itself or a device, and where."""
        held = self.schedule.slots[slot]
        return (slot, 0) if held.offset is None else (held.device, held.offset)

    def _integer(self, value: Int) -> tuple[int, int]:
        if isinstance(value, int):
            return 0, value
        return self._integers.setdefault(value, 1 + len(self._word) + len(self._integers)), 0

    def _table(self, device: Device, steps: list[int]) -> _Table:
        words: list[tuple[int, int]] = []
        kernels: list[Kernel] = []
        checks = []
        phase: set[int] = set()
        for number in steps:
            step = self.schedule.steps[number]
            assert step.program is not None
            if step.program.can_fail:
                checks.append(Check(len(kernels), len(words) + HEADER))
            kernels.append(device.kernel(step.program))
            waits = not phase.isdisjoint(self.schedule.dependencies.pred[number])
            phase = set() if waits else phase
            phase.add(number)
            scalars: dict[Any, Int] = dict(zip(step.program.variables, step.scalars))
            tasks = integers.maximum(integers.substitute(step.program.tasks, scalars.get), 0)
            header = (kernels[-1].entry, tasks, int(waits), len(step.pointers) + len(step.scalars))
            words += map(self._integer, header)
            for slot, offset in step.pointers:
                owner, start = self._place(slot)
                words.append((self._word[owner], start + offset))
            words += map(self._integer, step.scalars)
        sources, addends = np.array(words, np.int64).T.copy()
        collectives = list(filter(self._is_collective, steps))
        return _Table(device, steps, kernels, sources, addends, checks, collectives)

    def frame(self, given: Given) -> Frame:
        """A frame that has these slots' buffers already, so that runs need not give them."""
        frame = Frame(1 + len(self._word) + len(self._integers), given)
        for slot, buffer in given:
            frame.words[self._word[slot]] = buffer.address
        return frame

    def run(
        self, given: Given, values: Mapping[Any, int], frame: Frame | None = None
    ) -> list[Buffer]:
        """Run on the frame's buffers and the given ones. Gives one for each slot in `fresh`."""
        frame = frame or self._frame
        if not self._is_atomic or faults.alive or faults.log or profile.active:
            with Uninterrupted():
                return self._run_parts(frame, given, self._fill(frame, given, values))
        made = self._fill(frame, given, values)
        only: Any = self._parts[0]
        only.device.run(only.kernels, only.words(frame), ())
        return made[: len(self.fresh)]

    def _fill(self, frame: Frame, given: Given, values: Mapping[Any, int]) -> list[Buffer]:
        """Complete a frame for one run. Gives the buffers that this has allocated."""
        words, made = frame.words, []
        for word, device, nbytes in self._allocations:
            made.append(buffer := device.allocate(nbytes))
            words[word] = buffer.address
        for slot, buffer in given:
            words[self._word[slot]] = buffer.address
        for value, word in self._integers.items():
            words[word] = integers.evaluate(value, values)
        return made

    def _run_parts(self, frame: Frame, given: Given, made: list[Buffer]) -> list[Buffer]:
        outcomes: list[faults.Outcome] = []
        buffers: dict[Any, Buffer] = {}  # by owner; most runs never need them
        for part in self._parts:
            if not isinstance(part, _Table):
                buffers = buffers or self._buffers(frame, given, made)
                self._move(part, buffers)
                continue
            table = part.words(frame)
            if part.collectives:
                statuses = frame.statuses | {slot: buffer.status for slot, buffer in given}
                relay = faults.Relay(self.schedule, part.collectives, outcomes, statuses)
                faults.Relay.current = relay
            if profile.active:
                found = self._timed(part, table)
            else:
                found = part.device.run(part.kernels, table, part.checks)
            if found:
                outcomes.append(faults.Outcome(part.steps, found, origins=self._origins))
            if part.collectives and relay.received:
                outcomes.append(faults.Outcome((), [], relay.received))
        del made[len(self.fresh) :]
        if outcomes or self._is_asynchronous or faults.log or faults.alive:
            self._note(outcomes, frame, given, made)
        return made

    def _note(
        self, outcomes: list[faults.Outcome], frame: Frame, given: Given, fresh: list[Buffer]
    ) -> None:
        """Bring the buffers' statuses up to date with a run."""
        others = (*given, *zip(self.fresh, fresh))
        statuses = frame.statuses | {slot: buffer.status for slot, buffer in others}
        for slot in self._written:
            statuses[slot].copy = None
        # A result that the host has been reading sets out now, ahead of whatever is queued next.
        for buffer, demand in zip(fresh, self._demands):
            buffer.status.demand = demand
            if demand.runs:
                demand.runs -= 1
                buffer.device.expect_download(buffer)
        faults.record(self.schedule, outcomes, statuses, self._written)

    def _buffers(self, frame: Frame, given: Given, made: list[Buffer]) -> dict[Any, Buffer]:
        return dict([*frame.buffers, *given, *zip(self._owners, made)])

    def _move(self, part: _Transfer | _Poison, buffers: dict[Any, Buffer]) -> None:
        nbytes = self.schedule.slots[part[0]].nbytes
        if isinstance(part, _Poison):
            data = np.full(nbytes, 0xFF, np.uint8)
        else:
            owner, start = self._place(part.source)
            data = buffers[owner].device.download(buffers[owner], start, nbytes)
        owner, start = self._place(part[0])
        buffers[owner].device.upload(buffers[owner], data, start)

    def _timed(self, part: _Table, table: np.ndarray) -> Failures:
        failed, times = part.device.time(part.kernels, table, part.checks)
        words, began = table.tolist(), time.perf_counter() - sum(times)
        for number, (at, _), seconds in zip(part.steps, rows(words), times):
            step = self.schedule.steps[number]
            assert step.program is not None
            first = at + HEADER + len(step.pointers)
            work = measure(step.program, words[first : first + len(step.scalars)])
            run = profile.Run(step.name, part.device.name, began, seconds, *work)
            for listener in profile.active:
                listener.record(step.program, run)
            began += seconds
        return failed
