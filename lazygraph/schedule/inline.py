"""Let kernels recompute a small value that they would otherwise wait for.

Needs: steps. Leaves: fewer of them. A wait for every worker costs more than the small kernel does.

A large graph kernel takes its producer as a prologue: a norm, say, before a product. A custom
kernel has an elementwise producer spliced into its loads.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator

from ..codegen.formula import Formula
from ..codegen.join import with_producer, with_prologue
from ..ir.integers import greatest
from ..ir.region import Region
from ..lang.program import Dot, Load, Loop, Native, Once, Take, volume, walk
from .steps import Step, Steps, accesses_of

_MAX_RESULT = 8 << 10  # bytes of a prologue's, since each worker keeps its own
_MAX_MOVED = 32 << 10  # by a prologue
_MIN_MOVED = 16 << 10  # by the kernel that takes it, besides its result
_MAX_SPLICED = 1 << 18  # elements that all the spliced loads of a kernel compute


def inline_producers(made: Steps) -> None:
    order, remaining = _Order(made.steps), []
    for number, step in enumerate(made.steps):
        formula = step.formula
        readers = order.users[step.pointers[0][0]][1:] if formula else []
        consumers = [made.steps[other] for other in readers]
        wanted = formula and readers and _all_take(consumers, step, formula, made)
        if formula and wanted and order.delay(number, readers):
            for consumer in consumers:
                _join(consumer, step, formula, made)
        else:
            remaining.append(number)
    made.keep(sorted(remaining, key=lambda number: order.postponed.get(number, number)))


class _Order:
    """Which steps touch each slot, in the order that they came in."""

    def __init__(self, steps: list[Step]) -> None:
        self.steps, self.awaited = steps, {earlier for step in steps for earlier in step.after}
        self.users: dict[int, list[int]] = defaultdict(list)
        self.writers: dict[int, list[int]] = defaultdict(list)
        self.postponed: dict[int, float] = {}
        for number, step in enumerate(steps):
            for slot in {slot for slot, _ in step.pointers}:
                self.users[slot].append(number)
            for slot in {access.slot for access in step.accesses if access.writes}:
                self.writers[slot].append(number)

    def _passed(self, number: int, last: int) -> Iterator[int]:
        """The steps up to `last` that conflict with this one, were it to run after them."""
        step = self.steps[number]
        written = {access.slot for access in step.accesses if access.writes}
        for slot, _ in step.pointers:
            others = self.users[slot] if slot in written else self.writers[slot]
            yield from others[bisect_right(others, number) : bisect_right(others, last)]

    def delay(self, producer: int, readers: list[int]) -> bool:
        """Make it safe for readers to do a producer's work, by postponing writes to its inputs."""
        last, step = readers[-1], self.steps[producer]
        if producer in self.awaited or step.after or not self.postponed.keys().isdisjoint(readers):
            return False
        if len(self.writers[step.pointers[0][0]]) > 1:
            return False
        inputs = (self.writers[slot] for slot, _ in step.pointers[1:])
        writes = {n for w in inputs for n in w[bisect_right(w, producer) : bisect_right(w, last)]}
        for write in writes:
            is_fixed = write in readers or write in self.awaited
            if is_fixed or list(self._passed(write, last)):
                return False
        self.postponed |= {n: max(self.postponed.get(n, 0), last + 0.5) for n in writes}
        return True


def _all_take(consumers: list[Step], producer: Step, formula: Formula, made: Steps) -> bool:
    if formula.lookups or not made.slots[producer.pointers[0][0]].is_temporary:
        return False
    return all(
        _takes_splice(step, producer, formula)
        if step.is_custom
        else _takes_prologue(step, producer, made)
        for step in consumers
    )


def _moved(step: Step) -> int:
    return sum(access.region.nbytes for access in step.accesses)


def _takes_prologue(step: Step, producer: Step, made: Steps) -> bool:
    passed = producer.pointers[0]
    result = made.slots[passed[0]]
    if step.program is None or result.nbytes > _MAX_RESULT or _moved(producer) > _MAX_MOVED:
        return False
    # A group's `dot` needs local memory itself, and copies to it from global memory only.
    excluded = (Once, Dot) if result.device.target.threads > 1 else Once
    return (
        [pointer for pointer in step.pointers if pointer[0] == passed[0]] == [passed]
        and _moved(step) - result.nbytes >= _MIN_MOVED
        and not any(isinstance(instruction, excluded) for instruction, _ in walk(step.program.body))
    )


def _takes_splice(step: Step, producer: Step, formula: Formula) -> bool:
    program, dtype = step.program, formula.terms[formula.result].dtype
    is_map = not formula.folds and all(isinstance(size, int) for _, size in formula.domain)
    if program is None or isinstance(program, Native) or not is_map:
        return False
    elements = 0
    for instruction, within in walk(program.body):
        if isinstance(instruction, Dot | Take):  # whose operands must keep every axis
            return False
        if isinstance(instruction, Load):
            if step.pointers[instruction.parameter.number][0] != producer.pointers[0][0]:
                continue
            if instruction.mask is not None or instruction.dtype != dtype:
                return False
            counts = [program.tasks, *(b.counter.stop for b in within if isinstance(b, Loop))]
            elements += volume(instruction.axes) * math.prod(map(greatest, counts))
    return elements <= _MAX_SPLICED


def _join(step: Step, producer: Step, formula: Formula, made: Steps) -> None:
    slot, inputs = producer.pointers[0][0], producer.pointers[1:]
    target, nbytes = made.slots[slot].device.target, made.slots[slot].nbytes
    passed = {number: offset for number, (at, offset) in enumerate(step.pointers) if at == slot}
    if step.is_custom:
        step.program, places = with_producer(step.program, tuple(passed.items()), formula, target)
        limits = [limit for number, limit in enumerate(step.limits) if number not in passed]
        step.limits = (*limits, *(Region.whole(made.slots[at].nbytes) for at, _ in inputs))
    else:
        step.program, places = with_prologue(step.program, min(passed), formula, nbytes, target)
    step.pointers = [pointer for pointer in step.pointers if pointer[0] != slot] + inputs
    step.scalars = [(step.scalars + producer.scalars)[place] for place in places]
    step.states = step.states - {producer.node} | producer.states
    step.accesses, step.formula = accesses_of(step, made), None
