"""Compile a schedule's kernels, and lay out the tables that run them.

Needs: a schedule. Leaves: the parts of a run, in order, and the layout of its frame.

The steps of one device that follow each other become a table: a row for each, holding its argument
record. Only a *frame* of addresses and run-time integers changes from run to run, and each word of
a table is one word of the frame, plus an offset if it is a pointer.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from ..ir import integers
from ..ir.integers import Expr, Int
from ..lang.program import Native
from ..schedule import Schedule
from ..schedule.steps import Step
from ..settings import settings
from .device import Device, Kernel

Owner = int | Device  # of a buffer: a slot, or the device whose arena it is


class Place(NamedTuple):
    owner: Owner
    offset: int


class Allocation(NamedTuple):
    word: int  # of the frame, that takes its address
    device: Device
    nbytes: int


class _Word(NamedTuple):
    source: int  # in the frame
    addend: int


class FrameLayout:
    """The addresses of what a run allocates and of what it is given, then its integers."""

    def __init__(self, schedule: Schedule) -> None:
        self._slots = slots = schedule.slots
        self.fresh = [number for number, slot in enumerate(slots) if slot.is_fresh]
        self.allocated: list[Owner] = [*self.fresh, *schedule.arenas]
        given = [number for number, slot in enumerate(slots) if slot.given is not None]
        self.addresses = {owner: word for word, owner in enumerate([*self.allocated, *given])}
        sizes = [(slots[number].device, slots[number].nbytes) for number in self.fresh]
        sizes += schedule.arenas.items()
        self.allocations = [Allocation(word, *size) for word, size in enumerate(sizes)]
        self.integers: dict[Expr, int] = {}  # which are added as the tables ask for them
        self._constants: dict[int, int] = {}  # likewise

    @property
    def size(self) -> int:
        return len(self.addresses) + len(self.integers) + len(self._constants)

    def blank(self) -> np.ndarray:
        """A frame that has only its constants."""
        frame = np.zeros(self.size, np.int64)
        frame[[*self._constants.values()]] = [*self._constants]
        return frame

    def place(self, slot: int) -> Place:
        held = self._slots[slot]
        return Place(slot, 0) if held.offset is None else Place(held.device, held.offset)

    def pointer(self, slot: int, offset: int) -> _Word:
        owner, start = self.place(slot)
        return _Word(self.addresses[owner], start + offset)

    def integer(self, value: Int) -> _Word:
        if isinstance(value, int):
            return _Word(self._constants.setdefault(value, self.size), 0)
        return _Word(self.integers.setdefault(value, self.size), 0)


@dataclass
class Table:
    device: Device
    steps: list[int]
    kernels: list[Kernel]
    sources: np.ndarray  # the frame's word that each word starts from
    addends: np.ndarray | None  # for the offsets of pointers, if any has one
    can_fail: bool
    collectives: list[int]  # among its steps

    def words(self, frame: np.ndarray) -> np.ndarray:
        words = frame[self.sources]
        return words if self.addends is None else words + self.addends


class Transfer(NamedTuple):
    """A copy from one device's slot to another's."""

    target: int
    source: int


class Poison(NamedTuple):
    """Overwrite a temporary after its last use, so that a test can see any later one."""

    target: int


Part = Table | Transfer | Poison


def link(schedule: Schedule, order: Sequence[int], layout: FrameLayout) -> Iterator[Part]:
    steps, slots = schedule.steps, schedule.slots
    poisons = _poisons(schedule, order) if settings.poison else {}
    work: list[int | Transfer | Poison] = []
    for number in order:
        step = steps[number]
        work.append(number if step.program else Transfer(step.result, step.pointers[1].slot))
        work += poisons.get(number, ())

    def device_of(item: int | Transfer | Poison) -> Device | None:
        return slots[steps[item].pointers[0].slot].device if isinstance(item, int) else None

    for device, group in groupby(work, device_of):
        items: list[Any] = list(group)
        if device is None:
            yield from items
        else:
            for numbers in _cut_at_collectives(steps, items):
                yield _table(schedule, device, numbers, layout)


def _poisons(schedule: Schedule, order: Sequence[int]) -> dict[int, list[Poison]]:
    """Those that follow each step."""
    last_use = {slot: number for number in order for slot, _ in schedule.steps[number].pointers}
    found = defaultdict(list)
    for slot, number in last_use.items():
        if schedule.slots[slot].offset is not None:
            found[number].append(Poison(slot))
    return found


def _is_collective(step: Step) -> bool:
    return isinstance(step.program, Native) and step.program.is_collective


def _cut_at_collectives(steps: list[Step], numbers: list[int]) -> Iterator[list[int]]:
    """A collective must know which rows have failed, and a table tells only when it ends."""
    start, can_fail = 0, False
    for at, step in enumerate(steps[number] for number in numbers):
        if can_fail and _is_collective(step):
            yield numbers[start:at]
            start, can_fail = at, False
        can_fail |= step.program is not None and step.program.can_fail
    yield numbers[start:]


def _table(schedule: Schedule, device: Device, numbers: list[int], layout: FrameLayout) -> Table:
    words: list[_Word] = []
    kernels: list[Kernel] = []
    phase: set[int] = set()  # the steps since the last one that waited
    for number in numbers:
        step = schedule.steps[number]
        assert step.program is not None
        kernels.append(device.kernel(step.program))
        waits = not phase.isdisjoint(schedule.edges[number])
        if waits:
            phase.clear()
        phase.add(number)
        words += _row(step, kernels[-1], waits, layout)
    sources, addends = (np.array(column, np.int64) for column in zip(*words))
    collectives = [number for number in numbers if _is_collective(schedule.steps[number])]
    can_fail = any(kernel.program.can_fail for kernel in kernels)
    offsets = addends if addends.any() else None
    return Table(device, numbers, kernels, sources, offsets, can_fail, collectives)


def _row(step: Step, kernel: Kernel, waits: bool, layout: FrameLayout) -> list[_Word]:
    """The words of a `Launch`, and then the argument record."""
    assert step.program is not None
    scalars: dict[Any, Int] = dict(zip(step.program.variables, step.scalars))
    tasks = integers.maximum(integers.substitute(step.program.tasks, scalars.get), 0)
    header = kernel.entry, tasks, int(waits), len(step.pointers) + len(step.scalars)
    return [
        *map(layout.integer, header),
        *(layout.pointer(*pointer) for pointer in step.pointers),
        *map(layout.integer, step.scalars),
    ]
