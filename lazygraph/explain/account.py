"""Put a schedule into words.

Needs: a schedule, and where the user's program made each node. Leaves: records of plain text.
"""

from __future__ import annotations

import linecache
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..ir.integers import log2
from ..ir.origin import Line, Origin, line_of
from ..ir.region import Region
from ..ir.uop import EFFECTS, Op
from ..schedule import Schedule
from ..schedule.freelist import padded
from ..schedule.graph import Node
from ..schedule.steps import Access, Slot, Step

_UNSEEN = frozenset({Op.VIEW, Op.CONST, Op.COPY})  # they cost nothing inside a kernel
_FOLDS = {"ADD": "sum", "MUL": "prod"}
_HAZARDS = {"RAW": (True, False), "WAR": (False, True), "WAW": (True, True)}  # which side writes


@dataclass
class Statement:
    place: str
    text: str


@dataclass
class Touch:
    buffer: int
    text: str


@dataclass
class Wait:
    kernel: int
    kind: str
    reason: str


@dataclass
class KernelAccount:
    name: str
    device: str
    fused: str
    statements: list[Statement]
    reads: list[Touch]
    writes: list[Touch]
    waits: list[Wait]


@dataclass
class BufferAccount:
    number: int
    type: str
    nbytes: int
    size: str
    role: str  # input, updated, result or temporary
    device: str
    offset: int | None  # in the arena
    users: list[int]


@dataclass
class Account:
    summary: str
    kernels: list[KernelAccount]
    buffers: list[BufferAccount]


def give_account(schedule: Schedule, origins: Sequence[Origin | None]) -> Account:
    teller, steps = _Teller(schedule, origins), schedule.steps
    distinct = len({step.program for step in steps})
    summary = (
        f"{_counted(len(steps), 'kernel')} ({distinct:,} distinct), "
        f"{_counted(sum(map(len, schedule.edges)), 'edge')}; "
        f"allocates {size_of(schedule.peak_bytes)}, "
        f"of which temporaries share {size_of(sum(schedule.arenas.values()))}"
    )
    return Account(summary, list(map(teller.kernel, range(len(steps)))), list(teller.buffers()))


def size_of(nbytes: int) -> str:
    power = min(log2(nbytes) // 10, 3)
    return f"{nbytes / 1024**power:,.4g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _printable(text: str) -> str:
    """A terminal would obey the control characters in a user's text."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


class _Teller:
    def __init__(self, schedule: Schedule, origins: Sequence[Origin | None]) -> None:
        self.schedule, self.graph, self.origins = schedule, schedule.graph, origins
        self.first_step: dict[int, int] = {}  # of each node that has any
        self.accesses: list[dict[int, list[Access]]] = []  # of each step, by slot
        for number, step in enumerate(schedule.steps):
            self.first_step.setdefault(step.node, number)
            self.accesses.append(defaultdict(list))
            for access in step.accesses:
                self.accesses[-1][access.slot].append(access)
        # A temporary that a STORE is staged in has no node of its own.
        self.contents = {slot: self.graph[node] for node, slot in schedule.slot_of.items()}

    def kernel(self, number: int) -> KernelAccount:
        step = self.schedule.steps[number]
        is_staged = self.first_step[step.node] != number  # an earlier step has done the computing
        nodes = [step.node] if is_staged else self._computed(step)
        counts = Counter(_operation(self.graph[node]) for node in nodes)
        lines = dict.fromkeys(line_of(self.origins[node]) for node in nodes)
        edges = sorted(self.schedule.edges[number].items())
        return KernelAccount(
            step.name,
            self.schedule.slots[step.pointers[0][0]].device.name,
            ", ".join(name + f" ({count})" * (count > 1) for name, count in counts.items()),
            [_statement(line) for line in lines if line],
            self._touches(number, writes=False),
            self._touches(number, writes=True),
            [
                Wait(earlier, kind, self._reason(earlier, number, kind))
                for earlier, kinds in edges
                for kind in sorted(kinds)
            ],
        )

    def _computed(self, step: Step) -> list[int]:
        """The operations between a step's root and what it finds in memory, in program order."""
        found, pending = {step.node}, [step.node]
        while pending:
            node = self.graph[pending.pop()]
            for source in node.src[node.op is Op.STORE :]:  # a STORE does not read its target
                op = self.graph[source].op
                is_given = op in EFFECTS or op in (Op.BUFFER, Op.EMPTY, Op.AFTER)
                if not (is_given or source in found or source in self.first_step):
                    found.add(source)
                    pending.append(source)
        return sorted(n for n in found if self.graph[n].op not in _UNSEEN) or [step.node]

    def _touches(self, number: int, writes: bool) -> list[Touch]:
        return [
            Touch(slot, self._name(slot, regions))
            for slot, accesses in sorted(self.accesses[number].items())
            if (regions := [access.region for access in accesses if access.writes == writes])
        ]

    def _name(self, slot: int, regions: list[Region]) -> str:
        """A buffer, and the span of its elements that the regions lie in unless that is all."""
        start, stop = min(r.start for r in regions), max(r.stop for r in regions)
        has_gaps = sum(region.nbytes for region in regions) < stop - start
        if stop - start == self.schedule.slots[slot].nbytes and not has_gaps:
            return f"b{slot}"
        size = self.contents[slot].dtype.itemsize if slot in self.contents else 1
        return f"b{slot}[{start // size}:{-(-stop // size)}]{'*' * has_gaps}"

    def _reason(self, earlier: int, later: int, kind: str) -> str:
        if kind not in _HAZARDS:
            return "explicit"
        before, after = self.accesses[earlier], self.accesses[later]
        common = sorted(before.keys() & after.keys())
        met = [
            f"b{slot}"
            for slot in common
            if any(
                (first.writes, second.writes) == _HAZARDS[kind]
                and first.region.overlaps(second.region)
                for first in before[slot]
                for second in after[slot]
            )
        ]
        if met:
            return f"{'reads' if kind == 'RAW' else 'overwrites'} {', '.join(met)}"
        slots = self.schedule.slots
        for new in after if kind != "RAW" else ():
            for old in before:
                if old != new and _share_memory(slots[old], slots[new]):
                    return f"b{new} reuses b{old}"
        return f"too many accesses to compare in {', '.join(f'b{slot}' for slot in common)}"

    def buffers(self) -> Iterator[BufferAccount]:
        users: dict[int, list[int]] = defaultdict(list)
        for number, accesses in enumerate(self.accesses):
            for index in accesses:
                users[index].append(number)
        written = {a.slot for step in self.schedule.steps for a in step.accesses if a.writes}
        for index in sorted(users):
            slot, node = self.schedule.slots[index], self.contents.get(index)
            if slot.given is not None:
                role = "updated" if index in written else "input"
            else:
                role = "temporary" if slot.is_temporary else "result"
            yield BufferAccount(
                index,
                f"{node.dtype}{list(node.shape)}" if node else "bytes",
                slot.nbytes,
                size_of(slot.nbytes),
                role,
                slot.device.name,
                slot.offset,
                users[index],
            )


def _operation(node: Node) -> str:
    match node.op:
        case Op.MATH:
            return node.arg.name.lower()
        case Op.REDUCE:
            return _FOLDS.get(node.arg.op.name, node.arg.op.name.lower())
        case Op.CALL:
            return node.arg.program.name
    return node.op.name.lower()


def _statement(line: Line) -> Statement:
    """Pages get passed around, so a file's folder is left out."""
    text = linecache.getline(line.file, line.number).strip().expandtabs(1)
    return Statement(_printable(f"{os.path.basename(line.file)}:{line.number}"), _printable(text))


def _share_memory(old: Slot, new: Slot) -> bool:
    if old.offset is None or new.offset is None or old.device is not new.device:
        return False
    return -padded(new.nbytes) < new.offset - old.offset < padded(old.nbytes)
