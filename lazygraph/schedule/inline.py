"""Let kernels recompute a small value that they would otherwise wait for.

Needs: steps. Leaves: fewer of them. A wait for every worker costs more than the small kernel does.

A custom kernel has an elementwise producer spliced into its loads, if it can. Otherwise a large
kernel takes its producer as a prologue: a norm, say, before a product.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator

from ..codegen.fused.formula import Formula
from ..codegen.fused.join import with_producer, with_prologue
from ..ir.integers import greatest
from ..ir.region import Region
from ..lang.axes import volume
from ..lang.instructions import Dot, Load, Loop, Once, Take, flatten, walk
from ..lang.program import Native
from .steps import Step, Steps, accesses_of

_MAX_RESULT = 8 << 10  # bytes of a prologue's, since each worker keeps its own
_MAX_MOVED = 32 << 10  # by a prologue
_MIN_MOVED = 16 << 10  # by the largest kernel that takes it, besides its result
_MAX_PROLOGUES = 2  # of one kernel
_MAX_SPLICED = 1 << 18  # elements that all the spliced loads of a kernel compute


def inline_producers(made: Steps) -> None:
    order, remaining = _Order(made.steps), []
    for number, step in enumerate(made.steps):
        formula, readers = step.formula, order.users[step.result][1:] if step.formula else []
        consumers = [made.steps[reader] for reader in readers]
        is_wanted = formula and consumers and _all_take(consumers, step, formula, made)
        if formula and is_wanted and order.delay(number, readers):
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
        self.postponed: dict[int, float] = {}  # a step's new place, between two of the old ones
        for number, step in enumerate(steps):
            for slot in {slot for slot, _ in step.pointers}:
                self.users[slot].append(number)
            for slot in step.written:
                self.writers[slot].append(number)

    def _passed(self, number: int, last: int) -> Iterator[int]:
        """The steps up to `last` that conflict with this one, were it to run after them."""
        step = self.steps[number]
        written = step.written
        for slot, _ in step.pointers:
            others = self.users[slot] if slot in written else self.writers[slot]
            yield from _between(others, number, last)

    def delay(self, producer: int, readers: list[int]) -> bool:
        """Make it safe for readers to do a producer's work, by postponing writes to its inputs."""
        last, step = readers[-1], self.steps[producer]
        if producer in self.awaited or step.after or not self.postponed.keys().isdisjoint(readers):
            return False
        if len(self.writers[step.result]) > 1:
            return False
        inputs = (self.writers[slot] for slot, _ in step.pointers[1:])
        writes = {write for writers in inputs for write in _between(writers, producer, last)}
        for write in writes:
            is_fixed = write in readers or write in self.awaited
            if is_fixed or list(self._passed(write, last)):
                return False
        self.postponed |= {n: max(self.postponed.get(n, 0), last + 0.5) for n in writes}
        return True


def _between(numbers: list[int], after: int, last: int) -> list[int]:
    return numbers[bisect_right(numbers, after) : bisect_right(numbers, last)]


def _all_take(consumers: list[Step], producer: Step, formula: Formula, made: Steps) -> bool:
    """A producer goes only if every reader can do its work, and that saves enough."""
    if formula.lookups or not made.slots[producer.result].is_temporary:
        return False
    hosts = [step for step in consumers if not _takes_splice(step, producer, formula)]
    beyond = (_moved(step, made) - made.slots[producer.result].nbytes for step in hosts)
    is_worth = not hosts or max(beyond) >= _MIN_MOVED
    return is_worth and all(_takes_prologue(step, producer, made) for step in hosts)


def _moved(step: Step, made: Steps) -> int:
    """The bytes that a step reads and writes."""
    nbytes: Counter[int] = Counter()
    for access in step.accesses:
        nbytes[access.slot] += access.region.nbytes
    return sum(min(count, made.slots[slot].nbytes) for slot, count in nbytes.items())


def _takes_prologue(step: Step, producer: Step, made: Steps) -> bool:
    passed = producer.pointers[0]
    result = made.slots[passed.slot]
    if step.program is None or result.nbytes > _MAX_RESULT or _moved(producer, made) > _MAX_MOVED:
        return False
    pointers = [pointer for pointer in step.pointers if pointer.slot == passed.slot]
    if pointers != [passed] or isinstance(step.program, Native):
        return False
    if len(step.program.parts.prologue) >= _MAX_PROLOGUES:
        return False
    target = result.device.target
    if target.threads == 1:
        return True
    if step.is_custom:  # whose own tiles may fill a small local memory
        return target.local_bytes >= 16 * _MAX_RESULT
    # A product streams both of its operands from memory.
    return not any(isinstance(each, Dot) for each in flatten(step.program.body))


def _takes_splice(step: Step, producer: Step, formula: Formula) -> bool:
    program, dtype = step.program, formula.terms[formula.result].dtype
    is_map = not formula.folds and all(isinstance(size, int) for _, size in formula.domain)
    if program is None or isinstance(program, Native) or not (is_map and step.is_custom):
        return False
    if sum(access.writes for access in producer.accesses) > 1:
        return False  # its pieces may have done without some of the formula's arguments
    elements = 0
    for instruction, within in walk(program.body):
        # A product's or a take's operands must keep every axis, and a prologue has no pointer.
        if isinstance(instruction, Dot | Take | Once):
            return False
        if isinstance(instruction, Load):
            if step.pointers[instruction.parameter.number].slot != producer.result:
                continue
            if instruction.mask is not None or instruction.dtype != dtype:
                return False
            counts = [program.tasks, *(b.counter.stop for b in within if isinstance(b, Loop))]
            elements += volume(instruction.axes) * math.prod(map(greatest, counts))
    return elements <= _MAX_SPLICED


def _join(step: Step, producer: Step, formula: Formula, made: Steps) -> None:
    """Change a consumer so that it takes the producer's inputs, in place of its result."""
    slot, inputs = producer.result, producer.pointers[1:]
    target, nbytes = made.slots[slot].device.target, made.slots[slot].nbytes
    passed = {number: offset for number, (at, offset) in enumerate(step.pointers) if at == slot}
    if _takes_splice(step, producer, formula):
        step.program, places = with_producer(step.program, tuple(passed.items()), formula, target)
    else:
        step.program, places = with_prologue(step.program, min(passed), formula, nbytes, target)
    if step.is_custom:
        limits = [limit for number, limit in enumerate(step.limits) if number not in passed]
        step.limits = (*limits, *(Region.whole(made.slots[at].nbytes) for at, _ in inputs))
    step.pointers = [pointer for pointer in step.pointers if pointer.slot != slot] + inputs
    step.scalars = [(step.scalars + producer.scalars)[place] for place in places]
    step.states = step.states - {producer.node} | producer.states
    step.accesses, step.formula = accesses_of(step, made), None
