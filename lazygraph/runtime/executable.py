"""A schedule with its kernels compiled, ready to run on any buffers of the right sizes."""

from __future__ import annotations

import copy
import time
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from ..ir import integers
from ..ir.origin import Origin
from ..lang.work import measure
from ..schedule import Schedule
from . import faults, profile
from .device import Buffer
from .interrupts import Uninterrupted
from .linking import FrameLayout, Owner, Poison, Table, Transfer, link
from .sharing import shared
from .status import Demand
from .table import HEADER, Failures, rows

Given = Collection[tuple[int, Buffer]]  # slots, each with its buffer


class Frame:
    """The words of a run. Whoever runs often on much the same buffers keeps one of their own."""

    __slots__ = ("array", "buffers", "statuses", "words")

    def __init__(self, array: np.ndarray, buffers: Given, written: Set[int]) -> None:
        self.array, self.buffers = array, buffers
        self.statuses = faults.Statuses.of(buffers, written)
        self.words = self.array.data  # sets one word several times faster than the array does


class Executable:
    def __init__(self, schedule: Schedule, order: Sequence[int] | None = None) -> None:
        self.schedule, self._layout = schedule, FrameLayout(schedule)
        self.fresh = self._layout.fresh
        order = range(len(schedule.steps)) if order is None else order
        self._parts = list(link(schedule, order, self._layout))
        written = {slot for step in schedule.steps for slot in step.written}
        self._written = {slot for slot in written if not schedule.slots[slot].is_temporary}
        self._frame = self.frame(())
        self._demands = [Demand() for _ in self.fresh]
        self._is_asynchronous = any(slot.device.is_asynchronous for slot in schedule.slots)
        self._can_fail = any(isinstance(part, Table) and part.can_fail for part in self._parts)
        self._origins: Sequence[Origin | None] = [None] * len(schedule.graph)
        is_native = [isinstance(part, Table) and not part.collectives for part in self._parts]
        self._is_one_call = is_native == [True]
        # One native call that leaves nothing to note cannot be torn by Ctrl-C.
        self._is_atomic = self._is_one_call and not (self._can_fail or self._is_asynchronous)

    def located(self, origins: Iterable[Origin | None]) -> Executable:
        """One whose errors name these lines. Programs of one structure share all else."""
        if not self._can_fail:
            return self
        located = copy.copy(self)
        located._origins = list(origins)
        return located

    def frame(self, given: Given) -> Frame:
        """A frame that has these slots' buffers already, so that runs need not give them."""
        frame = Frame(self._layout.blank(), given, self._written)
        for slot, buffer in given:
            frame.words[self._layout.addresses[slot]] = buffer.address
        return frame

    def run(
        self, given: Given, values: Mapping[Any, int], frame: Frame | None = None
    ) -> list[Buffer]:
        """Run on the frame's buffers and the given ones. Gives the new ones, `fresh` first."""
        frame = frame or self._frame
        if not self._is_atomic or faults.alive or faults.log or profile.active:
            with Uninterrupted():
                return self._run_parts(frame, given, self._fill(frame, given, values))
        made = self._fill(frame, given, values)
        only: Any = self._parts[0]
        only.device.run(only.kernels, only.words(frame.array), False)
        return made

    def start(self, given: Given, values: Mapping[Any, int], frame: Frame) -> list[Buffer]:
        """Like `run`, but even a CPU may still be at work when this returns."""
        is_shared = shared and any(x.status in shared for _, x in (*frame.buffers, *given))
        if self._is_asynchronous or is_shared or not self._is_one_call or profile.active:
            return self.run(given, values, frame)
        only: Any = self._parts[0]
        with Uninterrupted():
            made = self._fill(frame, given, values)
            run = self._entry([], frame, given, made)
            found = only.device.start(only.kernels, only.words(frame.array), run)
            run.outcomes.append(faults.Outcome(only.steps, found, origins=self._origins))
            self._note(run, made)
            return made

    def _fill(self, frame: Frame, given: Given, values: Mapping[Any, int]) -> list[Buffer]:
        """Complete a frame for one run. Gives the buffers that this has allocated."""
        layout, words, made = self._layout, frame.words, []
        for word, device, nbytes in layout.allocations:
            made.append(buffer := device.allocate(nbytes))
            words[word] = buffer.address
        for slot, buffer in given:
            words[layout.addresses[slot]] = buffer.address
        for value, word in layout.integers.items():
            words[word] = integers.evaluate(value, values)
        return made

    def _run_parts(self, frame: Frame, given: Given, made: list[Buffer]) -> list[Buffer]:
        outcomes: list[faults.Outcome] = []
        buffers: dict[Owner, Buffer] = {}  # most runs never need them
        for part in self._parts:
            if not isinstance(part, Table):
                buffers = buffers or self._buffers(frame, given, made)
                self._move(part, buffers)
                continue
            table = part.words(frame.array)
            if part.collectives:
                statuses = frame.statuses.by_slot | {slot: x.status for slot, x in given}
                relay = faults.Relay(self.schedule, part.collectives, outcomes, statuses)
                faults.Relay.current = relay
            if profile.active:
                found = self._timed(part, table)
            else:
                found = part.device.run(part.kernels, table, part.can_fail)
            if found:
                outcomes.append(faults.Outcome(part.steps, found, origins=self._origins))
            if part.collectives and relay.received:
                outcomes.append(faults.Outcome((), [], relay.received))
        if outcomes or self._is_asynchronous or faults.log or faults.alive:
            self._note(self._entry(outcomes, frame, given, made), made)
        return made

    def _entry(
        self, outcomes: list[faults.Outcome], frame: Frame, given: Given, made: list[Buffer]
    ) -> faults.Run:
        own = faults.Statuses.of((*given, *zip(self.fresh, made)), self._written)
        return faults.Run(self.schedule, outcomes, frame.statuses, own)

    def _note(self, run: faults.Run, made: list[Buffer]) -> None:
        """Bring the buffers' statuses up to date with a run."""
        if self._is_asynchronous:
            for status in (*run.usual.written, *run.own.written):
                status.copy = None
            self._send_results(made)
        faults.record(run)

    def _send_results(self, made: list[Buffer]) -> None:
        """Those that the host has been reading set out now, ahead of whatever is queued next."""
        for buffer, demand in zip(made, self._demands):
            buffer.status.demand = demand
            if demand.runs:
                demand.runs -= 1
                buffer.device.expect_download(buffer)

    def _buffers(self, frame: Frame, given: Given, made: list[Buffer]) -> dict[Owner, Buffer]:
        return dict([*frame.buffers, *given, *zip(self._layout.allocated, made)])

    def _move(self, part: Transfer | Poison, buffers: dict[Owner, Buffer]) -> None:
        nbytes = self.schedule.slots[part.target].nbytes
        if isinstance(part, Poison):
            data = np.full(nbytes, 0xFF, np.uint8)
        else:
            owner, start = self._layout.place(part.source)
            data = buffers[owner].device.download(buffers[owner], start, nbytes)
        owner, start = self._layout.place(part.target)
        buffers[owner].device.upload(buffers[owner], data, start)

    def _timed(self, part: Table, table: np.ndarray) -> Failures:
        failed, times = part.device.time(part.kernels, table)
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
