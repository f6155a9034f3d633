"""Check a schedule, by brute force and without the logic that built it.

It works out afresh which buffer each node is and what each kernel touches, and then asks of every
two accesses that could meet whether the graph orders them, and in the program's order.
"""

from __future__ import annotations

from collections import defaultdict
from itertools import combinations
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..errors import CompilerError
from ..ir.region import Region
from ..ir.uop import Op
from .graph import Graph, Role
from .steps import Steps

if TYPE_CHECKING:
    import networkx as nx


class _Touch(NamedTuple):
    step: int
    region: Region
    writes: bool


def verify(graph: Graph, made: Steps, dependencies: nx.DiGraph[int]) -> None:
    before = [0] * len(made.steps)  # for each step, a bit for each step that must precede it
    for earlier, later in sorted(dependencies.edges, key=lambda edge: edge[1]):
        if earlier >= later:
            raise CompilerError(f"kernel {later} is listed before kernel {earlier}, which it needs")
        before[later] |= before[earlier] | 1 << earlier

    touches: dict[int, list[_Touch]] = defaultdict(list)
    for number, step in enumerate(made.steps):
        whole = Region(0, ((1, made.slots[step.pointers[0][0]].nbytes),))
        accesses = step.program.accesses if step.program else [(0, whole, True), (1, whole, False)]
        for parameter, region, writes in accesses:
            slot, offset = step.pointers[parameter]
            touches[slot].append(_Touch(number, Region(region.start + offset, region.runs), writes))

    def require_order(first: _Touch, second: _Touch, place: str) -> None:
        if not before[second.step] >> first.step & 1:
            a, b = (
                f"kernel {t.step} ({made.steps[t.step].name}) {'writes' if t.writes else 'reads'}"
                for t in (first, second)
            )
            raise CompilerError(f"{a} and {b} {place}, but no edge keeps them in that order")

    _check_states(graph, made, touches)
    _check_held(graph, made)
    for slot, found in touches.items():
        for first, second in combinations(found if any(t.writes for t in found) else [], 2):
            unordered = first.step != second.step and not before[second.step] >> first.step & 1
            if unordered and (first.writes or second.writes) and _meet(first.region, second.region):
                require_order(first, second, f"the same bytes of buffer {slot}")
    placed = [(number, slot) for number, slot in enumerate(made.slots) if slot.offset is not None]
    for (i, a), (j, b) in combinations(placed, 2):
        assert a.offset is not None and b.offset is not None
        if (
            a.device is b.device
            and a.offset < b.offset + b.nbytes
            and b.offset < a.offset + a.nbytes
        ):
            old, new = sorted(
                (touches[i], touches[j]), key=lambda found: [t.step for t in found[:1]]
            )
            for first in old:
                for second in new:
                    require_order(first, second, f"memory that buffers {i} and {j} share")


def _check_states(graph: Graph, made: Steps, touches: dict[int, list[_Touch]]) -> None:
    """A kernel that reads a state runs after the writes that made it, and before the others."""
    for number, step in enumerate(made.steps):
        for state in step.states:
            found = touches[made.slot_of[state]]
            for write in (t for t in found if t.writes and t.step != number):
                made_it = made.steps[write.step].node <= state
                reads = (t.region for t in found if t.step == number and not t.writes)
                if made_it != (write.step < number) and any(_meet(r, write.region) for r in reads):
                    raise CompilerError(
                        f"kernel {number} ({step.name}) reads the wrong state of buffer "
                        f"{made.slot_of[state]}: kernel {write.step} is on the wrong side of it"
                    )


def _check_held(graph: Graph, made: Steps) -> None:
    latest = {slot: number for number, slot in sorted(made.slot_of.items())}
    replaced = {
        node.src[at] for node in graph if node.op is Op.CALL for at in node.arg.program.written
    }
    for number, slot in made.slot_of.items():
        node = graph[number]
        held = node.role is not Role.INNER and latest[slot] == number and number not in replaced
        if made.slots[slot].offset is not None and (held or node.op is Op.BUFFER):
            raise CompilerError(
                f"buffer {slot} holds data that outlives the run, but is in the arena"
            )


def _meet(a: Region, b: Region) -> bool:
    low, high = max(a.start, b.start), min(a.stop, b.stop)
    return low < high and bool(np.any(_bytes(a, low, high) & _bytes(b, low, high)))


def _bytes(region: Region, low: int, high: int) -> np.ndarray:
    marks = np.zeros(high - region.start, bool)
    marks[0] = True
    for step, count in region.runs:
        done = 1
        while done < count and done * step < len(marks):
            shift = min(done, count - done) * step
            marks[shift:] |= marks[:-shift].copy()
            done *= 2
    return marks[low - region.start :]
