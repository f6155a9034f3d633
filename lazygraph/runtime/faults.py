"""Which buffers are spoilt by an index that was out of range.

A kernel that meets one skips the access and sets its error word. What it computes, and all that is
computed from that, is then marked, and raises when it is read. A new value stays marked until it is
overwritten. Older data that was written in place, such as a model's cache, is usable again once the
error has been raised anywhere.

A device may report its error words after the run has returned. That run and those after it then
wait in a log, from which marks are spread in order.

A collective sends data to other processes in the middle of a run, before anything is marked. It
asks a `Relay` whether that data is spoilt, and tells it when what arrives is.
"""

from __future__ import annotations

import os
import weakref
from collections import deque
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from types import MappingProxyType
from typing import ClassVar, NamedTuple

from ..ir.origin import Origin, line_of
from ..ir.uop import Op
from ..lang.instructions import Check, flatten
from ..schedule import Schedule
from ..schedule.steps import Step
from .device import Buffer
from .status import Fault, Status
from .table import Failures

_MOST_LOGGED = 256  # runs; a device may keep its error words until they are asked for


class Message(str):
    """Every mark that comes from one failure shares this."""

    was_raised = False
    error: type[Exception] = IndexError
    __eq__, __hash__ = object.__eq__, object.__hash__  # two failures may have the same text

    @staticmethod
    def of(text: str, error: type[Exception] = IndexError) -> Message:
        message = Message(text)
        message.error = error
        alive.add(weakref.ref(message, alive.discard))
        return message


class Outcome(NamedTuple):
    """Of one table."""

    steps: Sequence[int]  # of its rows
    failures: Failures
    received: Mapping[int, Message] = MappingProxyType({})  # from other processes, by step
    origins: Sequence[Origin | None] = ()  # of the graph's nodes


class Statuses(NamedTuple):
    """Of some of a run's buffers."""

    by_slot: dict[int, Status]
    written: set[Status]

    @staticmethod
    def of(buffers: Iterable[tuple[int, Buffer]], written: Set[int]) -> Statuses:
        by_slot = {slot: buffer.status for slot, buffer in buffers}
        return Statuses(by_slot, set(map(by_slot.__getitem__, by_slot.keys() & written)))


@dataclass(slots=True)
class Run:
    """As a container, it has the statuses of the buffers that it writes."""

    schedule: Schedule
    outcomes: list[Outcome]
    usual: Statuses  # which its frame has, so that a replay need not go through them
    own: Statuses

    def __contains__(self, status: object) -> bool:
        return status in self.own.written or status in self.usual.written


# While both of these are empty, no buffer is marked or about to be.
alive: set[weakref.ref[Message]] = set()
log: deque[Run] = deque()


def _current(status: Status) -> Fault | None:
    fault = status.fault
    if fault and not fault.lasting and fault.message.was_raised:
        status.fault = None
    return status.fault


def report(buffer: Buffer) -> None:
    """Raise if the buffer is marked. This waits for no run after the last that wrote it."""
    runs = [*log]
    while runs and buffer.status not in runs[-1]:
        runs.pop()
    for run in runs:
        _settle(run)
    if _current(buffer.status):
        settle()  # what is queued already has used the data while it was marked
    if fault := _current(buffer.status):
        fault.message.was_raised = True
        raise fault.message.error(str(fault.message))


def record(run: Run) -> None:
    """Log a run, and settle those that need no waiting or have waited for long enough."""
    log.append(run)
    while log and (all(map(_is_known, (oldest := log[0]).outcomes)) or len(log) > _MOST_LOGGED):
        _settle(oldest)


def settle() -> None:
    while log:
        _settle(log[0])


os.register_at_fork(before=settle)  # a child cannot ask the device


def _is_known(outcome: Outcome) -> bool:
    return isinstance(outcome.failures, list) or outcome.failures.is_ready


def _failed_rows(outcome: Outcome) -> list[int]:
    return outcome.failures if isinstance(outcome.failures, list) else outcome.failures.result()


def _settle(run: Run) -> None:
    """The oldest. A signal handler that reads a tensor may do so too, while this waits."""
    has_failed = any([*map(_failed_rows, run.outcomes)])
    if (has_failed or alive) and log and log[0] is run:
        statuses = run.usual.by_slot | run.own.by_slot
        marks = _spread(run.schedule, run.schedule.steps, run.outcomes, statuses)
        for index in marks.keys() & statuses.keys():
            statuses[index].fault = marks[index]
    if log and log[0] is run:
        log.popleft()


def _message(schedule: Schedule, step: Step, origins: Sequence[Origin | None]) -> Message:
    for check in flatten(step.program.body if step.program else []):
        if isinstance(check, Check) and check.refusal:
            return Message.of(check.refusal, ValueError)
    lines = dict.fromkeys(line_of(origins[node]) for node in _indexing(schedule, step))
    where = " or ".join(str(line) for line in lines if line)
    text = f"an index is out of range in kernel {step.name}"
    return Message.of(f"{text}, from {where}" if where else text)


def _indexing(schedule: Schedule, step: Step) -> list[int]:
    """The nodes whose indices a step checks: the gathers that it fuses, and a custom kernel."""
    fused, pending = {step.node}, [step.node]
    while pending:
        sources = {n for n in schedule.graph[pending.pop()].src if n not in schedule.slot_of}
        pending += sources - fused
        fused |= sources
    gathers = {node for node in fused if schedule.graph[node].op is Op.GATHER}
    return sorted(gathers | {step.node} if step.is_custom or not gathers else gathers)


def _spread(
    schedule: Schedule, steps: list[Step], outcomes: list[Outcome], statuses: dict[int, Status]
) -> dict[int, Fault | None]:
    """The slots' marks once a schedule's first steps have run. Those left out have none."""
    failed: dict[int, Outcome] = {}
    received: dict[int, Message] = {}
    for outcome in outcomes:
        failed |= dict.fromkeys((outcome.steps[row] for row in _failed_rows(outcome)), outcome)
        received |= outcome.received
    marks = {slot: _current(status) for slot, status in statuses.items() if status.fault}
    if not failed and not marks and not received:
        return {}
    for number, step in enumerate(steps):
        own = _message(schedule, step, failed[number].origins) if number in failed else None
        reads = {access.slot for access in step.accesses if not access.writes}
        for index in step.written:
            slot, old = schedule.slots[index], marks.get(index)
            inherited = _first_message(marks, reads - {index}) or received.get(number)
            if message := inherited or own:
                is_skipped_write = not inherited and step.is_custom and not slot.is_blank
                is_exchanged = number in received and index in reads  # and so new throughout
                lasting = is_exchanged or (slot.given is None and not is_skipped_write)
                marks[index] = old if old and old.lasting else Fault(message, lasting)
            elif index not in reads and step.overwrites(slot):
                marks[index] = None
    return marks


def _first_message(marks: Mapping[int, Fault | None], slots: Iterable[int]) -> Message | None:
    return next((mark.message for slot in slots if (mark := marks.get(slot))), None)


class Relay:
    """Serves the collectives of the table that is running, each in its turn.

    `outcomes` are those of the run's earlier tables. No row of this one can fail before a
    collective, so they and the faults received since are all that there is to know.
    """

    current: ClassVar[Relay]

    def __init__(
        self,
        schedule: Schedule,
        collectives: Sequence[int],
        outcomes: list[Outcome],
        statuses: dict[int, Status],
    ) -> None:
        settle()  # earlier runs may have spoilt this one's inputs
        self.received: dict[int, Message] = {}
        self._schedule, self._statuses, self._waiting = schedule, statuses, deque(collectives)
        self._outcomes = [*outcomes, Outcome((), [], self.received)]

    def outgoing(self) -> Message | None:
        """What has spoilt the data of the collective whose turn it is, if anything has."""
        if not alive and len(self._outcomes) == 1:  # as nearly always
            return None
        steps, number = self._schedule.steps, self._waiting[0]
        marks = _spread(self._schedule, steps[:number], self._outcomes, self._statuses)
        return _first_message(marks, (x.slot for x in steps[number].accesses if not x.writes))

    def finish(self, incoming: Message | None) -> None:
        """End that collective's turn, with what has spoilt its result."""
        number = self._waiting.popleft()
        if incoming:
            self.received[number] = incoming
