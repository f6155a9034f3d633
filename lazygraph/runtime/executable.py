"""A schedule with its kernels compiled, ready to run on any buffers of the right sizes.

The steps of one device that follow each other become a table: a row for each, holding its argument
record. Only a *frame* of addresses and run-time integers changes from run to run, and each word of
a table is one word of the frame plus a constant.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from ..ir import integers
from ..ir.integers import Expr, Int
from ..lang.work import measure
from ..schedule import Schedule
from . import profile
from .device import HEADER, Buffer, Device, Fault, Kernel, rows


@dataclass
class _Table:
    device: Device
    steps: list[int]
    kernels: list[Kernel]
    sources: np.ndarray  # the frame's word that each word starts from
    addends: np.ndarray
    can_fail: bool


class Executable:
    _ever_faulted = False

    def __init__(self, schedule: Schedule, order: Sequence[int] | None = None) -> None:
        self.schedule = schedule
        self.order = list(range(len(schedule.steps)) if order is None else order)
        slots = list(enumerate(schedule.slots))
        self.given = [number for number, slot in slots if slot.given is not None]
        self.fresh = [n for n, slot in slots if slot.given is None and slot.kept is not None]
        # The frame: 0, the given and fresh buffers, the arenas, then the integers.
        self._word: dict[Any, int] = {0: 0}
        for key in [*(("slot", n) for n in self.given + self.fresh), *schedule.arenas]:
            self._word[key] = len(self._word)
        self._integers: list[Expr] = []
        self._allocations = [
            (schedule.slots[n].device, schedule.slots[n].nbytes) for n in self.fresh
        ]
        self._allocations += schedule.arenas.items()

        def device_of(number: int) -> Any:
            """Steps with the same answer share a table; a transfer is alone."""
            step = schedule.steps[number]
            return schedule.slots[step.pointers[0][0]].device, step.program is None and number + 1

        self._parts: list[_Table | int] = []
        for (device, _), group in groupby(self.order, device_of):
            steps = list(group)
            self._parts.append(
                self._table(device, steps) if schedule.steps[steps[0]].program else steps[0]
            )

    def _place(self, slot: int) -> tuple[int, int]:
        """The frame's word for a slot's buffer, and the slot's offset in it."""
        held = self.schedule.slots[slot]
        return (
            (self._word["slot", slot], 0)
            if held.offset is None
            else (self._word[held.device], held.offset)
        )

    def _integer(self, value: Int) -> tuple[int, int]:
        if isinstance(value, int):
            return 0, value
        if value not in self._word:
            self._word[value] = len(self._word)
            self._integers.append(value)
        return self._word[value], 0

    def _table(self, device: Device, steps: list[int]) -> _Table:
        words: list[tuple[int, int]] = []
        kernels, can_fail = [], False
        phase: set[int] = set()
        for number in steps:
            step = self.schedule.steps[number]
            assert step.program is not None
            kernels.append(device.kernel(step.program))
            can_fail |= step.program.can_fail
            waits = not phase.isdisjoint(self.schedule.dependencies.pred[number])
            phase = set() if waits else phase
            phase.add(number)
            scalars: dict[Any, Int] = dict(zip(step.program.variables, step.scalars))
            tasks = integers.maximum(integers.substitute(step.program.tasks, scalars.get), 0)
            header = (kernels[-1].entry, tasks, int(waits), len(step.pointers) + len(step.scalars))
            words += map(self._integer, header)
            for slot, offset in step.pointers:
                word, start = self._place(slot)
                words.append((word, start + offset))
            words += map(self._integer, step.scalars)
        sources, addends = np.array(words, np.int64).T.copy()
        return _Table(device, steps, kernels, sources, addends, can_fail)

    def run(self, given: list[Buffer], values: Mapping[Any, int]) -> list[Buffer]:
        """Takes a buffer for each slot in `self.given`, and gives one for each in `self.fresh`."""
        made = [device.allocate(nbytes) for device, nbytes in self._allocations]
        buffers = given + made
        words = [buffer.address for buffer in buffers]
        frame = np.array(
            [0, *words, *[integers.evaluate(n, values) for n in self._integers]], np.int64
        )
        failed = []
        for part in self._parts:
            if isinstance(part, int):
                self._transfer(part, buffers)
                continue
            table = frame[part.sources] + part.addends
            found = (
                self._timed(part, table)
                if profile.active
                else part.device.run(part.kernels, table, part.can_fail)
            )
            failed += [part.steps[row] for row in found]
        if failed or (Executable._ever_faulted and any(buffer.fault for buffer in given)):
            self._spread_faults(set(failed), buffers)
        return made[: len(self.fresh)]

    def _transfer(self, number: int, buffers: list[Buffer]) -> None:
        slots = [slot for slot, _ in self.schedule.steps[number].pointers]
        (target, at), (source, start) = (
            (buffers[word - 1], offset) for word, offset in map(self._place, slots)
        )
        data = source.device.download(source, start, self.schedule.slots[slots[0]].nbytes)
        target.device.upload(target, data, at)

    def _timed(self, part: _Table, table: np.ndarray) -> list[int]:
        failed, times = part.device.time(part.kernels, table)
        words = table.tolist()
        for number, (at, _), seconds in zip(part.steps, rows(words), times):
            step = self.schedule.steps[number]
            assert step.program is not None
            first = at + HEADER + len(step.pointers)
            work = measure(step.program, words[first : first + len(step.scalars)])
            for listener in profile.active:
                listener.record(step.program, step.name, seconds, *work)
        return failed

    def _spread_faults(self, failed: set[int], buffers: list[Buffer]) -> None:
        """Mark what was computed from a kernel that met a bad index, and nothing else."""
        Executable._ever_faulted = True
        outer = dict(zip(self.given + self.fresh, buffers))
        faults = {slot: buffer.fault for slot, buffer in outer.items()}
        for number, step in enumerate(self.schedule.steps):
            causes = [faults.get(access.slot) for access in step.accesses if not access.writes]
            if number in failed:
                causes.append(Fault(f"an index is out of range in kernel {step.name}", True))
            cause = next(filter(None, causes), None)
            for slot, region, writes in step.accesses:
                held = self.schedule.slots[slot]
                if writes and cause:
                    faults[slot] = cause._replace(lasting=held.given is None)
                elif writes and region == (0, ((1, held.nbytes),)):
                    faults[slot] = None
        for slot, buffer in outer.items():
            buffer.fault = faults[slot]
