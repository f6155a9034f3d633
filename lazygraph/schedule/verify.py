"""Check a schedule, by brute force and without the logic that built it.

It works out afresh which buffer each node is and what each kernel touches, and then asks of every
two accesses that could meet whether the graph orders them, and in the program's order.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from itertools import combinations, pairwise
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import numpy as np

from ..errors import CompilerError
from ..ir.region import Region
from ..ir.uop import Op
from .graph import Graph, Role
from .steps import Steps

if TYPE_CHECKING:
    import networkx as nx

_MARGIN = 1 << 24


class _Touch(NamedTuple):
    step: int
    regions: list[Region]  # it may touch the bytes that are in all of these
    writes: bool


def verify(graph: Graph, made: Steps, dependencies: nx.DiGraph[int]) -> None:
    verifier = _Verifier(graph, made, dependencies)
    verifier.check_states()
    verifier.check_held()
    verifier.check_hazards()
    verifier.check_reuse()


class _Verifier:
    def __init__(self, graph: Graph, made: Steps, dependencies: nx.DiGraph[int]) -> None:
        self.graph, self.made = graph, made
        self.before = [0] * len(made.steps)  # for each step, a bit for each that must precede it
        for earlier, later in sorted(dependencies.edges, key=lambda edge: edge[1]):
            if earlier >= later:
                raise CompilerError(f"kernel {later} is listed before {earlier}, which it needs")
            self.before[later] |= self.before[earlier] | 1 << earlier

        self.touches: dict[int, list[_Touch]] = defaultdict(list)  # by slot
        for number, step in enumerate(made.steps):
            whole = [Region.whole(made.slots[slot].nbytes) for slot, _ in step.pointers]
            transfer = [(0, whole[0], True), (1, whole[0], False)]
            for parameter, region, writes in step.program.accesses if step.program else transfer:
                slot, offset = step.pointers[parameter]
                limits = [whole[parameter], *step.limits[parameter : parameter + 1]]
                self.touches[slot].append(_Touch(number, [region.shifted(offset), *limits], writes))

    def describe(self, touch: _Touch) -> str:
        name = self.made.steps[touch.step].name
        return f"kernel {touch.step} ({name}) {'writes' if touch.writes else 'reads'}"

    def unordered(self, others: list[_Touch], steps: int, touch: _Touch) -> list[_Touch]:
        """Those of the others that have their bit in `steps`, and may not precede the touch."""
        loose = steps & ~self.before[touch.step]
        return [other for other in others if loose >> other.step & 1] if loose else []

    def fail(self, first: _Touch, second: _Touch, place: str, fix: str) -> NoReturn:
        raise CompilerError(f"{self.describe(first)} and {self.describe(second)} {place}; {fix}")

    def check_states(self) -> None:
        """Writes are in program order, and each read is after just those that made its state."""
        steps = self.made.steps
        writes = {slot: [t for t in found if t.writes] for slot, found in self.touches.items()}
        for slot, found in writes.items():
            for first, second in pairwise(found):
                if steps[first.step].node > steps[second.step].node:
                    self.fail(first, second, f"buffer {slot}", "the program has them reversed")
        for number, step in enumerate(steps):
            for state in step.states:
                found = writes.get(slot := self.made.slot_of[state], [])
                done = bisect_left(found, number, key=lambda write: write.step)
                due = bisect_right(found, state, key=lambda write: steps[write.step].node)
                for write in found[min(done, due) : max(done, due)]:
                    for read in self.touches[slot]:
                        if read.step == number and not read.writes and _meet(write, read):
                            fix = f"the write must come {'first' if due > done else 'second'}"
                            self.fail(write, read, f"the same bytes of buffer {slot}", fix)

    def check_held(self) -> None:
        """Data that exists before the run, or is needed after it, is not in the arena."""
        latest = {slot: number for number, slot in sorted(self.made.slot_of.items())}
        for number, slot in self.made.slot_of.items():
            node = self.graph[number]
            held = node.op is Op.BUFFER or (node.role is not Role.INNER and latest[slot] == number)
            if held and self.made.slots[slot].offset is not None:
                raise CompilerError(f"buffer {slot} outlives the run, but is in the arena")

    def check_hazards(self) -> None:
        for slot, found in self.touches.items():
            readers = writers = 0  # a bit for each step so far
            for second in found:
                rivals = (writers | readers if second.writes else writers) & ~(1 << second.step)
                for first in self.unordered(found, rivals, second):
                    if (first.writes or second.writes) and _meet(first, second):
                        place = f"the same bytes of buffer {slot}"
                        self.fail(first, second, place, "they need an edge")
                writers |= second.writes << second.step
                readers |= (not second.writes) << second.step

    def check_reuse(self) -> None:
        """Of two buffers that share memory, one is done with before the other is touched."""
        placed = [
            (number, slot.device, slot.offset, slot.offset + slot.nbytes)
            for number, slot in enumerate(self.made.slots)
            if slot.offset is not None and self.touches[number]
        ]
        placed.sort(key=lambda entry: self.touches[entry[0]][0].step)
        users = {slot: sum({1 << t.step for t in found}) for slot, found in self.touches.items()}
        for (old, here, start, stop), (new, there, low, high) in combinations(placed, 2):
            if here is there and start < high and low < stop:
                for second in self.touches[new]:
                    for first in self.unordered(self.touches[old], users[old], second):
                        place = f"memory that buffers {old} and {new} share"
                        self.fail(first, second, place, "they need an edge")


def _meet(first: _Touch, second: _Touch) -> bool:
    regions = first.regions + second.regions
    low, high = max(region.start for region in regions), min(region.stop for region in regions)
    if low >= high:
        return False
    # Gaps are looked for only in regions that start near their buffer, as a wild index's do not.
    gapped = [r for r in regions if len(r.runs) > 1 and r.start >= -_MARGIN - high]
    return not gapped or bool(np.all([_bytes(r, low, high) for r in gapped], axis=0).any())


def _bytes(region: Region, low: int, high: int) -> np.ndarray:
    """Which bytes from `low` to `high` are in a region. Each run smears the marks further."""
    marks = np.zeros(high - region.start, bool)
    marks[0] = True
    for step, count in region.runs:
        done = 1
        while done < count and done * step < len(marks):
            shift = min(done, count - done) * step
            marks[shift:] |= marks[:-shift].copy()
            done *= 2
    return marks[low - region.start :]
