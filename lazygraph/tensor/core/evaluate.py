"""Evaluate nodes of the lazy graph, together with whatever their writes would otherwise spoil."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter

from ...ir.uop import EFFECTS, Op, UOp, targets
from ...runtime.cache import Recent
from ...runtime.collector import Uncollected
from ...runtime.executable import Executable
from ...runtime.interrupts import Uninterrupted
from ...schedule import Schedule, schedule
from ...schedule.graph import freeze
from ...settings import settings

# Guards the lazy graph, the caches and the devices. Kernels use every core as it is.
lock = threading.RLock()
os.register_at_fork(
    before=lock.acquire,
    after_in_parent=lock.release,
    after_in_child=lock._at_fork_reinit,  # type: ignore[attr-defined]
)

_COMPUTING = frozenset({Op.MATH, Op.REDUCE, Op.MATMUL, Op.GATHER, Op.CONCAT})


class _Ordering:
    """`lazygraph.testing` sets `choose`, to run every schedule in an order of its choice."""

    choose: Callable[[Schedule], Sequence[int]] | None = None


ordering = _Ordering()


class _Compiled:
    def __init__(self, made: Schedule) -> None:
        self.schedule = made
        self.executable: Executable | None = None  # `lg.plan` compiles nothing until it runs


plans: Recent[_Compiled] = Recent(200_000)  # by nodes
_PLAN_WEIGHT = 200  # more for each plan, since even the smallest keeps machine code alive


def readers(state: UOp, seen: set[UOp]) -> list[UOp]:
    """The nearest live values, and pending writes, that are computed from a state."""
    found: list[UOp] = []
    pending = [state]
    while pending:
        node = pending.pop()
        for user in node.live_users():
            if user not in seen:
                seen.add(user)
                (found if user.holders or user.op is Op.AFTER else pending).append(user)
    return found


def gather(wanted: Iterable[UOp], kept: Iterable[UOp] = ()) -> tuple[list[UOp], set[UOp]]:
    """The nodes that must be scheduled, in program order, and the outputs among them.

    `kept` will be settled whether or not anything holds them, which shields what reads them.
    """
    outputs = set(wanted)
    found, pending = set(outputs), list(outputs)
    seen = set(kept)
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
        with Uncollected():
            self.nodes, self.outputs = gather(wanted)
            graph, self.variables = freeze(self.nodes, self.outputs)
            key = (graph, settings.planner, settings.verify, settings.poison)
            weight = len(graph) + _PLAN_WEIGHT
            self._compiled = plans.get(key, lambda: _Compiled(schedule(graph)), weight)
        self.schedule = self._compiled.schedule
        slots = list(enumerate(self.schedule.slots))
        # The nodes that slots are before the run, and after it.
        self.given = {n: self.nodes[slot.given] for n, slot in slots if slot.given is not None}
        self.kept = {n: self.nodes[slot.kept] for n, slot in slots if slot.kept is not None}

    def compile(self, order: Sequence[int] | None = None) -> Executable:
        if order is None and ordering.choose:
            order = ordering.choose(self.schedule)
        if order is not None:
            executable = Executable(self.schedule, order)
        else:
            executable = self._compiled.executable or Executable(self.schedule)
            self._compiled.executable = executable
        # Not a generator: closing one that never started runs Python, where a Ctrl-C would be lost.
        return executable.located(map(attrgetter("origin"), self.nodes))

    def run(self, executable: Executable) -> None:
        if settings.debug:
            print(f"lazygraph: running {', '.join(step.name for step in self.schedule.steps)}")
        given = {slot: node.buffer for slot, node in self.given.items()}
        values = {new: old.value or 0 for old, new in self.variables.items()}
        writes = [node for node in self.nodes if node.op in EFFECTS or node.op is Op.AFTER]
        # A write that had run, and was still in the graph, would run again.
        with Uninterrupted():
            buffers = given | dict(zip(executable.fresh, executable.run(given.items(), values)))
            for node in self.nodes:
                node.recomputed = node.op in _COMPUTING
            for node in writes:  # even these, since a plan or a traceback can keep them alive
                node.settle(None)
            for slot, node in self.kept.items():
                node.settle(buffers[slot])


def evaluate(nodes: Iterable[UOp]) -> None:
    with lock:
        if lazy := [node for node in nodes if node.op is not Op.BUFFER]:
            evaluation = Evaluation(lazy)
            evaluation.run(evaluation.compile())
