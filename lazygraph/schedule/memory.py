"""Let temporaries share an arena by lifetime.

Needs: steps and their dependencies. Leaves: an offset for each temporary slot, the size of each
device's arena, and the edges that keep reuse safe in every order that the graph allows.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from typing import Any, NamedTuple

from .dependencies import Edges, add_edge
from .freelist import FreeList, padded
from .steps import Slot, Steps

_UNBOUNDED = 1 << 62
_NOBODY = -1

_Users = dict[int, dict[int, bool]]  # for a slot: the steps that touch it, and whether each writes


class _Handover(NamedTuple):
    """Two slots, of which the new one takes some of the old one's memory."""

    old: int
    new: int


class _Tenants:
    """The slot that last had each byte of an arena."""

    def __init__(self) -> None:
        self.starts, self.slots = [0], [_NOBODY]

    def replace(self, start: int, stop: int, slot: int) -> set[int]:
        """Give these bytes to a slot. Gives the slots that had some of them."""
        first, last = bisect_right(self.starts, start) - 1, bisect_left(self.starts, stop)
        evicted = set(self.slots[first:last]) - {_NOBODY}
        low, high = bisect_left(self.starts, start), bisect_right(self.starts, stop)
        self.slots[low:high] = [slot, self.slots[high - 1]]
        self.starts[low:high] = [start, stop]
        return evicted


def plan_memory(made: Steps, edges: Edges, phases: list[int], reuse: bool) -> dict[Any, int]:
    users = _users_of_temporaries(made)
    arenas: dict[Any, FreeList] = defaultdict(lambda: FreeList(_UNBOUNDED))
    tenants: dict[Any, _Tenants] = defaultdict(_Tenants)
    sizes: dict[Any, int] = defaultdict(int)
    handovers: list[_Handover] = []
    dead: list[Slot] = []
    for number, step in enumerate(made.steps):
        touched = {index: made.slots[index] for index, _ in step.pointers if index in users}
        for index, slot in touched.items():
            if slot.offset is None:
                start = slot.offset = arenas[slot.device].take(padded(slot.nbytes)) or 0
                stop = start + padded(slot.nbytes)
                sizes[slot.device] = max(sizes[slot.device], stop)
                evicted = tenants[slot.device].replace(start, stop, index)
                handovers += [_Handover(old, index) for old in evicted]
            if number == next(reversed(users[index])):
                dead.append(slot)
        # Memory is freed only between phases, so that reuse never makes a step wait longer.
        if reuse and number + 1 < len(phases) and phases[number + 1] != phases[number]:
            for slot in dead:
                arenas[slot.device].give(slot.offset or 0, padded(slot.nbytes))
            dead.clear()
    order_reuse(edges, handovers, users)
    return dict(sizes)


def _users_of_temporaries(made: Steps) -> _Users:
    users: _Users = defaultdict(dict)
    for number, step in enumerate(made.steps):
        written = step.written
        for index, _ in step.pointers:
            if made.slots[index].is_temporary:
                users[index][number] = index in written
    return users


def order_reuse(edges: Edges, handovers: list[_Handover], users: _Users) -> None:
    """The last steps to use a slot precede the first to use the next one in its memory."""
    first, last = {}, {}
    for slot, steps in users.items():
        awaited = {n: edges[n].keys() & steps.keys() for n in steps}
        first[slot] = [n for n in steps if not awaited[n]]
        last[slot] = steps.keys() - set().union(*awaited.values())
    for old, new in handovers:
        for earlier in last[old]:
            for later in first[new]:
                add_edge(edges, earlier, later, "WAW" if users[old][earlier] else "WAR")
