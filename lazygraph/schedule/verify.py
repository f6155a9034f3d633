"""Check a schedule, without the logic that built it.

It works out afresh which buffer each node is and what each kernel touches, and then asks of every
two accesses that could meet whether the graph orders them, and in the program's order. Order is
transitive, so most pairs are settled without being looked at, and the time is about linear.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from functools import cached_property
from itertools import pairwise, product
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from ..errors import CompilerError
from ..ir.region import Region
from ..ir.uop import Op
from .dependencies import Edges, as_digraph
from .graph import Graph, Role, replacements
from .steps import Steps

if TYPE_CHECKING:
    import networkx as nx

_MARGIN = 1 << 24
_WINDOW = 1024  # steps, within which order is looked up rather than searched for


class _Touch(NamedTuple):
    step: int
    regions: list[Region]  # it may touch the bytes that are in all of these
    writes: bool


class _Family(NamedTuple):
    head: _Touch
    members: list[_Family]  # which all precede it


def verify(graph: Graph, made: Steps, edges: Edges) -> None:
    verifier = _Verifier(graph, made, edges)
    verifier.check_states()
    verifier.check_held()
    verifier.check_hazards()
    verifier.check_reuse()


class _Verifier:
    def __init__(self, graph: Graph, made: Steps, edges: Edges) -> None:
        self.graph, self.made, self.edges = graph, made, edges
        self.before = [0] * len(made.steps)  # bit k of a step: the one k earlier must precede it
        for earlier, later in ((n, later) for later, awaited in enumerate(edges) for n in awaited):
            if earlier >= later:
                raise CompilerError(f"kernel {later} is listed before {earlier}, which it needs")
            if later - earlier < _WINDOW:
                bits = (self.before[earlier] | 1) << (later - earlier)
                self.before[later] |= bits & ((1 << _WINDOW) - 1)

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

    def touches_by(self, step: int, slot: int) -> list[_Touch]:
        found, key = self.touches[slot], attrgetter("step")
        return found[bisect_left(found, step, key=key) : bisect_right(found, step, key=key)]

    def plainly_precedes(self, first: _Touch, second: _Touch) -> bool:
        """Exact within the window. Beyond it, only an edge between the two counts."""
        if (distance := second.step - first.step) >= _WINDOW:
            return first.step in self.edges[second.step]
        return distance > 0 and bool(self.before[second.step] >> distance & 1)

    @cached_property
    def digraph(self) -> nx.DiGraph[int]:
        return as_digraph(self.edges)

    def require_order(self, first: _Touch, second: _Touch, place: str) -> None:
        if self.plainly_precedes(first, second):
            return
        import networkx as nx

        if first.step >= second.step or not nx.has_path(self.digraph, first.step, second.step):
            self.fail(first, second, place, "they need an edge")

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
                    for read in self.touches_by(number, slot):
                        if not read.writes and _meet(write, read):
                            fix = f"the write must come {'first' if due > done else 'second'}"
                            self.fail(write, read, f"the same bytes of buffer {slot}", fix)

    def check_held(self) -> None:
        """Data that exists before the run, or is needed after it, is not in the arena."""
        latest = {slot: number for number, slot in sorted(self.made.slot_of.items())}
        # A write can be the last word on a buffer with no state after it, if nothing holds that.
        replaced = replacements(self.graph)
        for number, slot in self.made.slot_of.items():
            node, is_final = self.graph[number], latest[slot] == number and number not in replaced
            held = node.op is Op.BUFFER or (node.role is not Role.INNER and is_final)
            if held and self.made.slots[slot].offset is not None:
                raise CompilerError(f"buffer {slot} outlives the run, but is in the arena")

    def check_hazards(self) -> None:
        """A write adopts the touches that precede it: whatever follows it follows them too."""
        for slot, found in self.touches.items():
            reads: list[_Family] = []  # those that no write has adopted
            writes: list[_Family] = []
            for touch in found:
                if not touch.writes:
                    self.check_against(writes, touch, slot)
                    reads.append(_Family(touch, []))
                    continue
                self.check_against(orphans := writes + reads, touch, slot)
                family, reads, writes = _Family(touch, []), [], []
                for other in orphans:
                    is_earlier = self.plainly_precedes(other.head, touch)
                    own_kind = writes if other.head.writes else reads
                    (family.members if is_earlier else own_kind).append(other)
                writes.append(family)

    def check_against(self, families: list[_Family], second: _Touch, slot: int) -> None:
        pending = list(families)
        while pending:
            first, members = pending.pop()
            is_rival = first.writes or second.writes
            # The members of a family of this very step precede it.
            if is_rival and first.step != second.step and not self.plainly_precedes(first, second):
                if _meet(first, second):
                    self.require_order(first, second, f"the same bytes of buffer {slot}")
                else:
                    pending += members

    def check_reuse(self) -> None:
        """Of two buffers that share memory, one is done with before the other is touched."""
        arenas: dict[Any, dict[int, tuple[int, int]]] = defaultdict(dict)
        for number, found in self.touches.items():  # which are in the order of their first touch
            slot = self.made.slots[number]
            if slot.offset is not None and found:
                arenas[slot.device][number] = slot.offset, slot.offset + slot.nbytes
        for spans in arenas.values():
            cuts = sorted({end for span in spans.values() for end in span})
            tenants = [-1] * len(cuts)  # the last to have the bytes from each cut to the next
            for new, (start, stop) in spans.items():
                low, high = bisect_left(cuts, start), bisect_left(cuts, stop)
                for old in set(tenants[low:high]) - {-1}:
                    self.check_handover(old, new)
                tenants[low:high] = [new] * (high - low)

    def check_handover(self, old: int, new: int) -> None:
        """It is enough that the old buffer's last users precede the new one's first."""
        olds, news = (list({t.step: t for t in self.touches[s]}.values()) for s in (old, new))
        ends = [a for a, b in pairwise(olds) if not self.plainly_precedes(a, b)]
        starts = [
            b
            for a, b in pairwise(news)
            if not (self.plainly_precedes(a, b) or self.plainly_precedes(news[0], b))
        ]
        for end, start in product([*ends, olds[-1]], [news[0], *starts]):
            self.require_order(end, start, f"memory that buffers {old} and {new} share")


def _meet(first: _Touch, second: _Touch) -> bool:
    regions = first.regions + second.regions
    low, high = max(region.start for region in regions), min(region.stop for region in regions)
    if low >= high or any(_interleave(a, b) for a, b in product(first.regions, second.regions)):
        return False
    # Gaps are looked for only in regions that start near their buffer, as a wild index's do not.
    gapped = [r for r in regions if len(r.runs) > 1 and r.start >= -_MARGIN - high]
    return not gapped or bool(np.all([_bytes(r, low, high) for r in gapped], axis=0).any())


def _interleave(first: Region, second: Region) -> bool:
    """Whether they keep to different parts of some period, as two columns of a matrix do."""
    for period, _ in first.runs[1:]:
        near, far = (
            1 + sum(step * (count - 1) for step, count in region.runs if step % period)
            for region in (first, second)
        )
        if near <= (second.start - first.start) % period <= period - far:
            return True
    return False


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
