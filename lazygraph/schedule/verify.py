"""Check a schedule, by brute force and without the logic that built it.

It works out afresh which buffer each node is and what each kernel touches, and then asks of every
two accesses that could meet whether the graph orders them, and in the program's order.
"""

from __future__ import annotations

from collections import defaultdict
from itertools import combinations, product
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

    def is_ordered(self, first: _Touch, second: _Touch) -> bool:
        return bool(self.before[second.step] >> first.step & 1)

    def fail(self, first: _Touch, second: _Touch, place: str, fix: str) -> NoReturn:
        raise CompilerError(f"{self.describe(first)} and {self.describe(second)} {place}; {fix}")

    def check_states(self) -> None:
        """A kernel that reads a state runs after the writes that made it, and before the others."""
        steps = self.made.steps
        for number, step in enumerate(steps):
            for state in step.states:
                found = self.touches[slot := self.made.slot_of[state]]
                reads = [touch for touch in found if touch.step == number and not touch.writes]
                writes = (touch for touch in found if touch.writes and touch.step != number)
                for write, read in product(writes, reads):
                    made_it = steps[write.step].node <= state
                    if made_it != (write.step < number) and _meet(write, read):
                        fix = f"the write must come {'first' if made_it else 'second'}"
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
        steps = self.made.steps
        for slot, found in self.touches.items():
            for first, second in combinations(found if any(t.writes for t in found) else [], 2):
                if first.step == second.step or not (first.writes or second.writes):
                    continue
                place = f"the same bytes of buffer {slot}"
                if not self.is_ordered(first, second) and _meet(first, second):
                    self.fail(first, second, place, "they need an edge")
                is_swapped = steps[first.step].node > steps[second.step].node
                if first.writes and second.writes and is_swapped and _meet(first, second):
                    self.fail(first, second, place, "the program has them the other way round")

    def check_reuse(self) -> None:
        """Of two buffers that share memory, one is done with before the other is touched."""
        placed = [
            (number, slot.device, slot.offset, slot.offset + slot.nbytes)
            for number, slot in enumerate(self.made.slots)
            if slot.offset is not None and self.touches[number]
        ]
        placed.sort(key=lambda entry: self.touches[entry[0]][0].step)
        for (old, here, start, stop), (new, there, low, high) in combinations(placed, 2):
            if here is there and start < high and low < stop:
                for first, second in product(self.touches[old], self.touches[new]):
                    if not self.is_ordered(first, second):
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
