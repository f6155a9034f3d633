"""Which buffers are spoilt by an index that was out of range.

A kernel that meets one skips the access and sets its error word. What it computes, and all that is
computed from that, is then marked, and raises when it is read. A new value stays marked until it is
overwritten. Older data that was written in place, such as a model's cache, is usable again once the
error has been raised anywhere.
"""

from __future__ import annotations

import weakref
from typing import Any

from ..schedule import Schedule
from .device import Buffer, Fault


class _Message(str):
    """Every mark that comes from one failure shares this."""

    was_raised = False
    __eq__, __hash__ = object.__eq__, object.__hash__  # two failures may have the same text


alive: set[weakref.ref[_Message]] = set()  # While this is empty, no buffer is marked.


def _current(buffer: Buffer) -> Fault | None:
    fault: Any = buffer.fault
    if fault and not fault.lasting and fault.message.was_raised:
        buffer.fault = None
    return buffer.fault


def report(buffer: Buffer) -> None:
    """Raise if the buffer is marked."""
    fault: Any = _current(buffer)
    if fault:
        fault.message.was_raised = True
        raise IndexError(str(fault.message))


def spread(schedule: Schedule, failed: set[int], buffers: dict[Any, Buffer]) -> None:
    """Mark what a run computed from its failed steps or from marked buffers, and nothing else."""
    marks = {slot: _current(buffer) for slot, buffer in buffers.items() if buffer.fault}
    if not failed and not marks:
        return
    for number, step in enumerate(schedule.steps):
        own = None
        if number in failed:
            own = _Message(f"an index is out of range in kernel {step.name}")
            alive.add(weakref.ref(own, alive.discard))
        reads = {access.slot for access in step.accesses if not access.writes}
        for index, region, _ in (access for access in step.accesses if access.writes):
            slot, old = schedule.slots[index], marks.get(index)
            inherited = next(
                (mark.message for n in reads - {index} if (mark := marks.get(n))), None
            )
            if message := inherited or own:
                is_skipped_write = not inherited and step.is_custom and not slot.is_blank
                lasting = slot.given is None and not is_skipped_write
                marks[index] = old if old and old.lasting else Fault(message, lasting)
            elif index not in reads and step.overwrites(region, slot):
                marks[index] = None
    for slot in marks.keys() & buffers.keys():
        buffers[slot].fault = marks[slot]
