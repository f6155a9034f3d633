"""Which buffers are spoilt by an index that was out of range.

A kernel that meets one skips the access and sets its error word. What it computes, and all that is
computed from that, is then marked, and raises when it is read. A new value stays marked until it is
overwritten. Older data that was written in place, such as a model's cache, is usable again once the
error has been raised anywhere.

A device may report its error words after the run has returned. That run and those after it then
wait in a log, from which marks are spread in order.
"""

from __future__ import annotations

import itertools
import os
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ..lang.instructions import Check, flatten
from ..schedule import Schedule
from ..schedule.steps import Step
from .device import Buffer, Failures, Fault, Later, Status


class _Message(str):
    """Every mark that comes from one failure shares this."""

    was_raised = False
    error: type[Exception] = IndexError
    __eq__, __hash__ = object.__eq__, object.__hash__  # two failures may have the same text


class Outcome(NamedTuple):
    """Of one table."""

    steps: Sequence[int]  # of its rows
    failures: Failures


class _Run(NamedTuple):
    number: int
    schedule: Schedule
    outcomes: list[Outcome]
    statuses: dict[int, Status]  # by slot


# While both of these are empty, no buffer is marked or about to be.
alive: set[weakref.ref[_Message]] = set()
log: deque[_Run] = deque()
_numbers = itertools.count(1)


def _current(status: Status) -> Fault | None:
    fault: Any = status.fault
    if fault and not fault.lasting and fault.message.was_raised:
        status.fault = None
    return status.fault


def report(buffer: Buffer) -> None:
    """Raise if the buffer is marked. This waits for no run after the last that wrote it."""
    while log and log[0].number <= buffer.status.writer:
        _settle_oldest()
    if _current(buffer.status):
        settle()  # what is queued already has used the data while it was marked
    fault: Any = _current(buffer.status)
    if fault:
        fault.message.was_raised = True
        raise fault.message.error(str(fault.message))


def record(
    schedule: Schedule, outcomes: list[Outcome], statuses: dict[int, Status], written: Iterable[int]
) -> None:
    """Log a run, and settle those that need no waiting."""
    log.append(_Run(number := next(_numbers), schedule, outcomes, statuses))
    for slot in written:
        statuses[slot].writer = number
    while log and all(x.is_ready for _, x in log[0].outcomes if isinstance(x, Later)):
        _settle_oldest()


def settle() -> None:
    while log:
        _settle_oldest()


os.register_at_fork(before=settle)  # a child cannot ask the device


def _settle_oldest() -> None:
    run, failed = log[0], set()
    for steps, failures in run.outcomes:
        rows = failures.result() if isinstance(failures, Later) else failures
        failed |= {steps[row] for row in rows}
    if failed or alive:
        _spread(run.schedule, failed, run.statuses)
    log.popleft()


def _message(step: Step) -> _Message:
    for check in flatten(step.program.body if step.program else []):
        if isinstance(check, Check) and check.refusal:
            message = _Message(check.refusal)
            message.error = ValueError
            return message
    return _Message(f"an index is out of range in kernel {step.name}")


def _spread(schedule: Schedule, failed: set[int], statuses: dict[int, Status]) -> None:
    """Mark what a run computed from its failed steps or from marked buffers, and nothing else."""
    marks = {slot: _current(status) for slot, status in statuses.items() if status.fault}
    if not failed and not marks:
        return
    for number, step in enumerate(schedule.steps):
        own = None
        if number in failed:
            own = _message(step)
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
    for index in marks.keys() & statuses.keys():
        statuses[index].fault = marks[index]
