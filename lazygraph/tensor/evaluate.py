"""Evaluate nodes of the lazy graph, together with whatever their writes would otherwise spoil."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Sequence
from functools import cached_property

from ..ir.uop import EFFECTS, Op, UOp, targets
from ..runtime.cache import Recent
from ..runtime.executable import Executable
from ..schedule import Schedule, schedule
from ..schedule.graph import freeze
from ..settings import settings

# Guards the lazy graph, the caches and the devices. Kernels use every core as it is.
lock = threading.RLock()
os.register_at_fork(
    before=lock.acquire, after_in_parent=lock.release, after_in_child=lock._at_fork_reinit
)  # type: ignore[attr-defined]

_COMPUTING = frozenset({Op.MATH, Op.REDUCE, Op.MATMUL, Op.GATHER, Op.CONCAT})


class _Compiled:
    def __init__(self, made: Schedule) -> None:
        self.schedule = made

    @cached_property
    def executable(self) -> Executable:
        return Executable(self.schedule)


plans: Recent[_Compiled] = Recent(200_000)  # by nodes


def readers(state: UOp, seen: set[UOp]) -> list[UOp]:
    """The nearest live values, and pending writes, that are computed from a state."""
    found, pending = [], [state]
    while pending:
        node = pending.pop()
        for user in node.live_users():
            if user not in seen:
                seen.add(user)
                (found if user.holders or user.op is Op.AFTER else pending).append(user)
    return found


def gather(wanted: Iterable[UOp]) -> tuple[list[UOp], set[UOp]]:
    """The nodes that must be scheduled, in program order, and the outputs among them."""
    outputs = set(wanted)
    found, pending = set(outputs), list(outputs)
    seen: set[UOp] = set()
    while pending:
        node = pending.pop()
        needed = list(node.src)
        if node.op in EFFECTS:
            # A write runs in place, and once. So the old state's readers run now, and every state
            # that the write makes is settled now.
            for state in targets(node.op, node.src, node.arg):
                needed += (extra := readers(state, seen))
                outputs.update(reader for reader in extra if reader.op is not Op.AFTER)
        for other in needed:
            if other not in found:
                found.add(other)
                pending.append(other)

    nodes = sorted(found, key=lambda node: node.serial)
    repeated: set[UOp] = set()  # A value that is still held the second time it is needed is kept.
    for node in nodes:
        if node.recomputed or not repeated.isdisjoint(node.src):
            (outputs if node.holders and node.op in _COMPUTING else repeated).add(node)
    return nodes, outputs


class Evaluation:
    def __init__(self, wanted: Iterable[UOp]) -> None:
        self.nodes, self.outputs = gather(wanted)
        graph, self.variables = freeze(self.nodes, self.outputs)
        key = (graph, settings.planner, settings.verify)
        self._compiled = plans.get(key, lambda: _Compiled(schedule(graph)), len(graph))
        self.schedule = self._compiled.schedule

    @property
    def executable(self) -> Executable:
        return self._compiled.executable

    def run(self, order: Sequence[int] | None = None) -> None:
        executable = self.executable if order is None else Executable(self.schedule, order)
        nodes, slots = self.nodes, self.schedule.slots
        if settings.debug:
            print(f"lazygraph: running {', '.join(step.name for step in self.schedule.steps)}")
        given = [nodes[slots[number].given or 0].buffer for number in executable.given]
        values = {new: old.value or 0 for old, new in self.variables.items()}
        fresh = executable.run(given, values)
        for node in nodes:
            node.recomputed = node.op in _COMPUTING
        for number, buffer in zip(executable.given + executable.fresh, given + fresh):
            if (kept := slots[number].kept) is not None:
                nodes[kept].settle(buffer)
                nodes[kept].recomputed = False


def evaluate(nodes: Iterable[UOp]) -> None:
    with lock:
        if lazy := [node for node in nodes if node.op is not Op.BUFFER]:
            Evaluation(lazy).run()
